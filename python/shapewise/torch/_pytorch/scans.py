"""Goes through PyTorch's loaded modules and their tables, and remembers what it found."""

import functools
import sys
from collections.abc import Callable, Mapping
from operator import is_
from types import ModuleType
from typing import Any, cast

from . import layers

COMPILER = tuple(f"torch._{it}" for it in ("inductor", "functorch", "decomp", "refs", "prims"))
# The other parts of PyTorch that run untraced as a graph is turned into ATen's operators.
_INNER = """
    distributed.tensor distributed._functional_collectives distributed.device_mesh nested masked
    nn._reduction nn.modules.utils nn.grad nn.attention signal utils.checkpoint _tensor _lowrank
    _linalg_utils _higher_order_ops _subclasses _meta_registrations _library fx
    _dynamo.backends
"""
INNER = tuple(f"torch.{it}" for it in _INNER.split())
# By a table's address and a test: its keys and values when it was last read, and those that passed.
_selections: dict[tuple[int, Any], tuple[list[Any], list[tuple[Any, Any]]]] = {}
# By its address: a function, and the added ones that it holds.
_searched: dict[int, tuple[Any, list[Any]]] = {}


def select(table: Mapping[Any, Any], is_wanted: Callable[[Any], bool]) -> list[tuple[Any, Any]]:
    return _remembered((id(table), is_wanted.__code__), table, lambda _, it: is_wanted(it))


def entries(table: Any, is_wanted: Callable[[Any, Any], bool]) -> list[tuple[Any, Any]]:
    """Of a dict or a list."""
    return items(table, table if type(table) is dict else dict(enumerate(table)), is_wanted)


def items(
    owner: Any, table: Mapping[Any, Any], is_wanted: Callable[[Any, Any], bool]
) -> list[tuple[Any, Any]]:
    return _remembered((id(owner), is_wanted.__code__), table, is_wanted)


def _remembered(
    key: tuple[int, Any], table: Mapping[Any, Any], is_wanted: Callable[[Any, Any], bool]
) -> list[tuple[Any, Any]]:
    """Every frame asks about thousands of entries, which seldom change."""
    contents = [*table, *table.values()]
    before, selected = _selections.get(key, ([], []))
    if len(before) != len(contents) or not all(map(is_, before, contents)):
        selected = [it for it in list(table.items()) if is_wanted(*it)]
        _selections[key] = contents, selected
    return selected


def members(module: Any) -> dict[str, Any]:
    """Of anything in `sys.modules`. A lazy module loads itself when it is asked for anything."""
    if issubclass(type(module), ModuleType):
        return cast(dict[str, Any], object.__getattribute__(module, "__dict__"))
    return getattr(module, "__dict__", {})


def modules(prefix: str | tuple[str, ...]) -> list[tuple[str, ModuleType]]:
    loaded = select(sys.modules, lambda it: type(it) is ModuleType and _is_pytorchs(it))
    return [(name, it) for name, it in loaded if name.startswith(prefix)]


def _is_pytorchs(module: ModuleType) -> bool:
    name = str(vars(module).get("__name__"))
    # The code that Inductor generates is loaded under this name.
    return name.startswith("torch.") and ".compile_tasks." not in name


@functools.cache
def classes_of(module: ModuleType) -> list[type]:
    members = (it for it in vars(module).values() if issubclass(type(it), type))
    return [it for it in members if it.__module__ == module.__name__]


def added_within(function: Any) -> list[Any]:
    if (known := _searched.get(id(function))) is None:
        known = _searched[id(function)] = function, layers.added_within(function)
    return known[1]
