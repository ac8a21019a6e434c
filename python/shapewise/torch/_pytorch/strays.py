"""The added functions and objects that lie anywhere within Inductor's modules and classes."""

import collections
import enum
import functools
import itertools
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch.utils._ordered_set import OrderedSet

from . import layers, replacements, scans

_DEPTH = 6
_SEQUENCES = (list, tuple, collections.deque)
_SETS = (set, frozenset, OrderedSet)
_CODE = (FunctionType, MethodType, functools.partial, type, layers.CACHED)
_INDUCTOR = "torch._inductor."
# The classes that keep what earlier compiles have built.
_KEEPS_CODE = re.compile("Cache|Compile|Bundler")
# Every key has what these hold in another way.
_READ_APART = {"PatternEntry", "PatternExpr", "InplaceableOp"}
# What these hold is called as a graph runs.
_READ_APART |= {"KernelNamespace", "CUDAGraphWrapper"}


class _Role(enum.Enum):
    """Of the instances of a class."""

    NONE = enum.auto()
    HOLDER = enum.auto()
    CODE = enum.auto()
    ADDED = enum.auto()


# By the address of a class.
_roles: dict[int, tuple[type, _Role]] = {}
# Each compile meets thousands of these: the classes with no role, and the compiler's own code.
_inert: set[int] = set()
_shipped: dict[int, Any] = {}


def found(known: Collection[Any]) -> Iterator[tuple[str, list[Any], Any]]:
    """Each with its name, and the way from there. What is in the `known` tables is left out."""
    seen = {id(it) for it in known}
    for title, owner in _owners():
        for name, value in scans.items(owner, vars(owner), _is_searched):
            # `replacements.py` finds what can be called.
            if _is_added_object(value):
                yield f"{title}.{name}", [], value
            else:
                for way, it in _within(value, _DEPTH, seen):
                    yield f"{title}.{name}", way, it


def _owners() -> Iterator[tuple[str, Any]]:
    for title, module in scans.modules(_INDUCTOR):
        yield title, module
        yield from ((f"{title}.{it.__name__}", it) for it in _classes_with_tables(module))


@functools.cache
def _classes_with_tables(module: ModuleType) -> list[type]:
    classes = (it for it in scans.classes_of(module) if not _KEEPS_CODE.search(it.__name__))
    return [it for it in classes if any(_is_searched(*member) for member in vars(it).items())]


def _is_searched(name: str, value: Any) -> bool:
    is_holder = _role(type(value)) is _Role.HOLDER
    return not name.startswith("__") and (is_holder or _is_added_object(value))


def _is_added_object(value: Any) -> bool:
    return _role(type(value)) is _Role.ADDED and not callable(value)


def _within(holder: Any, depth: int, seen: set[int]) -> list[tuple[list[Any], Any]]:
    if id(holder) in seen or not depth:
        return []
    seen.add(id(holder))
    steps, parts = _parts(holder)
    found: list[tuple[list[Any], Any]] = []
    if not _inert.issuperset(map(id, map(type, parts))):
        for step, it in zip(steps, parts, strict=False):
            if id(type(it)) in _inert or id(it) in _shipped:
                continue
            if (role := _role(type(it))) is _Role.HOLDER:
                found += (([step, *way], part) for way, part in _within(it, depth - 1, seen))
            elif role is _Role.ADDED or (role is _Role.CODE and _is_added_code(it)):
                found.append(([step], it))
    return found


def _is_added_code(code: Any) -> bool:
    if not (is_added := replacements.is_outsider("", code)) and type(code) in (FunctionType, type):
        _shipped[id(code)] = code
    return is_added


def _parts(holder: Any) -> tuple[Iterable[Any], list[Any]]:
    """The step that leads to each, and each."""
    kind = type(holder)
    if issubclass(kind, _SEQUENCES):
        return itertools.count(), [*holder]
    if kind in _SETS:
        return itertools.repeat(None), [*holder]
    table = holder if issubclass(kind, dict) else vars(holder)
    return [*table], [*table.values()]


def _role(kind: type) -> _Role:
    if (known := _roles.get(id(kind))) is None:
        known = _roles[id(kind)] = kind, _find_role(kind)
        _inert.update([id(kind)] * (known[1] is _Role.NONE))
    return known[1]


def _find_role(kind: type) -> _Role:
    """The compiler holds objects of other packages too, such as templates."""
    if issubclass(kind, _CODE):
        return _Role.CODE
    home = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    is_programs = kind.__module__ == "__main__" or layers.is_of_program(home.get("__file__") or "")
    is_derived = any(str(it.__module__).startswith(_INDUCTOR) for it in kind.__mro__)
    if (is_programs or is_derived) and replacements.is_outsider("", kind):
        return _Role.ADDED
    is_apart = any(it.__name__ in _READ_APART for it in kind.__mro__)
    is_open = is_derived and kind.__dictoffset__ and not is_apart
    is_container = issubclass(kind, (dict, *_SEQUENCES)) or kind in _SETS
    return _Role.HOLDER if is_open or is_container else _Role.NONE
