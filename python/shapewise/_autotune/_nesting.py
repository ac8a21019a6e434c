"""Walks and rebuilds the containers and plain objects that hold a call's arrays."""

import array
import collections
import copy
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any

from ._arrays import library_of
from ._foreign import C_VALUES, HANDLES, leads_elsewhere

ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})
_CONTAINERS = (list, tuple, dict, collections.deque)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_BUFFERS = (bytearray, array.array, memoryview, *C_VALUES)
_DEEPEST_ARRAY = 4


def leaves(value: Any, path: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """All that `value` holds. Numbers and strings take the path of their container."""
    children = _children(value)
    if children is None:
        yield path, value
    elif id(value) not in within:
        for step, child in children.items():
            if type(child) in ATOMS:
                yield path, child
            else:
                yield from leaves(child, f"{path}[{step!r}]", (*within, id(value)))


def rebuilt(value: Any, replace: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """A copy with each array replaced. What was one object stays one, by way of `done`."""
    if type(value) in ATOMS:
        return value
    if id(value) in done:
        return done[id(value)]
    children = _children(value)
    if children is None:
        twin = replace(value) if library_of(value) else _copy_of_leaf(value)
    elif isinstance(value, tuple):
        items = [rebuilt(child, replace, done) for child in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        twin = value if is_same else getattr(value, "_make", type(value))(items)
    else:
        twin = done[id(value)] = copy.copy(value)
        put: Any = operator.setitem if isinstance(value, _CONTAINERS) else object.__setattr__
        for step, child in children.items():
            if (new := rebuilt(child, replace, done)) is not child:
                put(twin, step, new)
    done[id(value)] = twin
    return twin


def _children(value: Any) -> dict[Any, Any] | None:
    # A copy would release what the original owns.
    if hasattr(type(value), "__del__"):
        return None
    children = _members(value)
    is_data = isinstance(value, (*_CONTAINERS, types.SimpleNamespace)) or is_dataclass(value)
    # Other objects may own files or connections, so only those that hold arrays are copied.
    return children if is_data or _holds_arrays(value, _DEEPEST_ARRAY) else None


def _members(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, _CONTAINERS):
        return value if isinstance(value, dict) else dict(enumerate(value))
    if isinstance(value, (*_CODE, *HANDLES)) or library_of(value):
        return None
    # A module's weights are too large to copy unasked.
    if isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ())):
        return None
    attributes = getattr(value, "__dict__", None)
    slots = {
        name: getattr(value, name)
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, slot in vars(kind).items()
        if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name)
    }
    return {**attributes, **slots} if isinstance(attributes, dict) else slots or None


def _holds_arrays(value: Any, depth: int) -> bool:
    members = (_members(value) or {}).values() if depth else ()
    others = (member for member in members if type(member) not in ATOMS)
    return any(_is_array(member) or _holds_arrays(member, depth - 1) for member in others)


def _is_array(value: Any) -> bool:
    return bool(library_of(value)) or isinstance(value, _BUFFERS) or leads_elsewhere(value)


def _copy_of_leaf(value: Any) -> Any:
    if isinstance(value, bytearray | array.array | set):
        return copy.copy(value)
    if isinstance(value, memoryview) and not value.readonly and value.nbytes:
        return memoryview(bytearray(value)).cast(value.format, value.shape)  # type: ignore[call-overload]
    kind = type(value)
    if leads_elsewhere(value) or _holds_arrays(value, _DEEPEST_ARRAY):
        raise ValueError(f"a trial could write to the memory of its {kind.__name__}")
    if isinstance(value, C_VALUES):
        return kind.from_buffer_copy(value)
    if kind is random.Random or kind.__module__.startswith("numpy.random"):
        return copy.deepcopy(value)
    if (kind.__module__.partition(".")[0], kind.__name__) == ("torch", "Generator"):
        return kind(value.device).set_state(value.get_state())
    if isinstance(value, Iterator):
        raise ValueError(f"a trial would use up its {kind.__name__}")
    return value
