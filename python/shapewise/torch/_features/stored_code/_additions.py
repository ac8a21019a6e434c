"""What the program has put on the objects of others, or has wrapped in theirs."""

import enum
import functools
import re
import types
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..._pytorch import declarations, layers, replacements, state, untraced
from ..._pytorch.declarations import Hidden
from ._authors import is_of_program, module_of
from ._kinds import attributes, is_plain

# A logger's cache, the numbers that Dynamo and autograd give a function, and an enum's tables.
_NO_SETTING = re.compile(r"_cache|_(torchdynamo|autograd)_\w+_id|.*_")


class Search:
    """That of one walk."""

    def __init__(self) -> None:
        #: What the walk describes only in part, as it does PyTorch's own objects.
        self.holders: list[Any] = []
        self._sought: set[str] = set()
        self._found: set[tuple[int, str]] = set()

    def unseen(self, names: set[str], is_thorough: bool) -> Iterator[tuple[str, Any]]:
        """The attributes that code with those names may read, and that no earlier call gave."""
        found: list[tuple[Any, str, Any]] = []
        holders = {id(it): it for it in (*[torch.Tensor] * bool(names), *self.holders)}
        for holder in holders.values():
            simple = _simple_names(holder) if is_thorough else set()
            found += ((holder, *it) for it in _settings_of(holder, names | simple))
        if is_thorough and (new := names - self._sought):
            self._sought |= new
            found += _anywhere(new)
        for holder, name, value in found:
            if (id(holder), name) not in self._found:
                self._found.add((id(holder), name))
                yield name, value


def holds_programs_code(wrapper: Any) -> bool:
    """Whether it is, or is made of, a function or a callable object of the program's."""
    if type(wrapper) is functools.partial:
        parts = (wrapper.func, *wrapper.args, *wrapper.keywords.values())
        return any(map(holds_programs_code, parts))
    if type(wrapper) in (types.MethodType, staticmethod, classmethod):
        return holds_programs_code(wrapper.__func__)
    for it in layers.added_within(wrapper):
        if type(it) is not FunctionType:
            it = it.func if type(it) is functools.partial else type(it).__call__
        if type(it) is FunctionType and layers.is_of_program(it.__code__.co_filename):
            return True
    return False


def _settings_of(holder: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    """Its attributes of those names, other than the code that it came with. Python calls a special
    method with no mention of its name."""
    is_instance = not issubclass(type(holder), type)
    own = attributes(holder) if is_instance else vars(holder)
    names = {it for it in names & own.keys() if not it.startswith("__")}
    if state.is_operator(holder):
        # It keeps its caches, and each overload that has been named.
        names -= declarations.usual_attributes()
        names = {it for it in names if not state.is_operator(own[it])}
    names |= {it for it in own if it.startswith("__") and holds_programs_code(own[it])}
    for name in sorted(names):
        is_whole = not _is_code(value := own[name]) or (is_instance and callable(value))
        if untraced.uses_state(value):
            yield name, Hidden(f"{name}()")
        elif is_whole or (value := put_there(name, value)) is not None:
            yield name, value


def _simple_names(holder: Any) -> set[str]:
    """Those of its attributes that look like settings. Code in another walk may name them."""
    if issubclass(type(holder), type) and holder.__module__.startswith("sympy."):
        # SymPy fills its classes from sets, in an order that differs by process.
        return set()
    own = (it for it in attributes(holder).items() if not _NO_SETTING.fullmatch(it[0]))
    return {name for name, it in own if _is_simple(it)}


def _is_simple(value: Any, depth: int = 4) -> bool:
    """Whether it is the program's, or is made of plain values."""
    kind = type(value)
    if kind is types.SimpleNamespace:
        return _is_simple(vars(value), depth)
    if kind in (tuple, list, set, frozenset, dict):
        members = value.items() if kind is dict else value
        return bool(depth and value) and all(_is_simple(it, depth - 1) for it in members)
    is_named = issubclass(kind, enum.Enum) or state.is_operator(value)
    is_own = is_of_program(module_of(kind))
    return is_plain(value) or is_named or is_own or holds_programs_code(value)


def unless_shipped(path: str, value: Any) -> list[Any]:
    """What stands for an attribute of a module, which is nothing for the module's own code."""
    found = put_there(path.rpartition(".")[2], value) if _is_code(value) else value
    return [] if found is None and _is_code(value) else [found]


def _is_code(value: Any) -> bool:
    return callable(value) or hasattr(type(value), "__get__") or type(value) is ModuleType


def put_there(name: str, code: Any) -> Any:
    """What stands for an attribute of a module or a class of Python's or PyTorch's. `None` if it
    has evidently come with them."""
    inner = layers.inside_method(code)
    label = getattr(inner, "__name__", None)
    if label is None and not callable(inner) and type(inner).__module__.startswith("torch."):
        return None
    is_made = label is None or type(inner) is functools.partial
    is_made |= label != name and state.is_operator(inner)
    if is_made or is_of_program(module_of(type(inner))) or replacements.is_outsider(name, inner):
        return code
    # Their own code has other names too, and is not followed.
    return None if label == name else f"{getattr(inner, '__module__', '')}.{label}"


def _anywhere(names: set[str]) -> Iterator[tuple[Any, str, Any]]:
    """What code with those names may find on the objects that the compiler hands it, each with its
    holder. The last are the program's rules for taking apart the classes of others."""
    unusual = names - declarations.usual_attributes()
    for it in (it for it in declarations.named_operators() if not unusual.isdisjoint(vars(it))):
        yield from ((it, f"{it}.{name}", value) for name, value in _settings_of(it, unusual))
    for kind in untraced.given_classes():
        for name, value in _settings_of(kind, names):
            is_own = name.startswith("cache") and not _is_simple(value)
            if not (is_own or type(value) is Hidden):
                yield kind, f"{kind.__name__}.{name}", value
    for title, it in untraced.targets():
        yield from ((it, f"{title}.{name}", value) for name, value in _settings_of(it, names))
    for kind, node in state.tree_registry().items():
        rules = tuple(node)[1:]
        if not is_of_program(module_of(kind)) and any(map(holds_programs_code, rules)):
            yield kind, f"{kind.__module__}.{kind.__qualname__}", rules
