"""What the program has put on the objects of others, or has wrapped in theirs."""

import functools
import types
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..._pytorch import declarations, layers, replacements, state, untraced
from ..._pytorch.declarations import Hidden
from ._authors import is_of_program, module_of
from ._kinds import attributes, is_plain


def holds_programs_code(wrapper: Any) -> bool:
    """Whether it is, or is made of, a function or a callable object of the program's."""
    if type(wrapper) is functools.partial:
        return any(
            map(holds_programs_code, (wrapper.func, *wrapper.args, *wrapper.keywords.values()))
        )
    if type(wrapper) in (types.MethodType, staticmethod, classmethod):
        return holds_programs_code(wrapper.__func__)
    for it in layers.added_within(wrapper):
        if type(it) is not FunctionType:
            it = it.func if type(it) is functools.partial else type(it).__call__
        if type(it) is FunctionType and layers.is_of_program(it.__code__.co_filename):
            return True
    return False


def settings_of(holder: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    """Its attributes of those names, other than the code that it came with. Python calls a special
    method with no mention of its name."""
    is_instance = not issubclass(type(holder), type)
    own = attributes(holder) if is_instance else vars(holder)
    names = {it for it in names & own.keys() if not it.startswith("__")}
    names |= {it for it in own if it.startswith("__") and holds_programs_code(own[it])}
    for name in sorted(names):
        kind = type(value := own[name])
        is_code = callable(value) or hasattr(kind, "__get__") or issubclass(kind, ModuleType)
        is_whole = not is_code or (is_instance and callable(value))
        if untraced.reads_state(value):
            yield name, Hidden(f"{name}()")
        elif is_whole or (value := put_there(name, value)) is not None:
            yield name, value


def simple_names(holder: Any) -> set[str]:
    """Those of its attributes that look like settings. Code in another walk may name them."""
    # A logger's is a cache, and an enum keeps its tables under such names.
    own = (it for it in attributes(holder).items() if it[0] != "_cache" and it[0][-1:] != "_")
    return {name for name, it in own if _is_simple(it)}


def _is_simple(value: Any, depth: int = 4) -> bool:
    """Whether it is the program's, or is made of plain values."""
    kind = type(value)
    if kind is types.SimpleNamespace:
        return _is_simple(vars(value), depth)
    if kind in (tuple, list, set, frozenset, dict):
        members = value.items() if kind is dict else value
        return bool(depth and value) and all(_is_simple(it, depth - 1) for it in members)
    return is_plain(value) or holds_programs_code(value)


def put_there(name: str, code: Any) -> Any:
    """What stands for an attribute of a module or a class of Python's or PyTorch's. `None` if it
    came with them."""
    inner = code.__func__ if type(code) in (staticmethod, classmethod) else code
    is_made = issubclass(type(inner), torch.nn.Module | functools.partial)
    if is_made or replacements.is_outsider(name, code):
        return code
    # Their own code has other names too, and is not followed.
    label = getattr(inner, "__name__", name)
    return None if label == name else f"{getattr(inner, '__module__', '')}.{label}"


def anywhere(names: set[str]) -> Iterator[tuple[Any, str, Any]]:
    """What code with those names may find on the objects that the compiler hands it, each with its
    holder. The last are the program's rules for taking apart the classes of others."""
    yield from declarations.added_attributes(names)
    for kind, added in sorted(untraced.classes_with(names), key=lambda it: repr(it[0])):
        yield from ((kind, f"{kind.__name__}.{it}", vars(kind)[it]) for it in sorted(added))
    for kind, node in state.tree_registry().items():
        rules = tuple(node)[1:]
        if not is_of_program(module_of(kind)) and any(map(holds_programs_code, rules)):
            yield kind, f"{kind.__module__}.{kind.__qualname__}", rules
