"""Walks and rebuilds the containers and plain objects that hold a call's arrays."""

import array
import collections
import copy
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

from ._arrays import library_of

_ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})


def leaves(value: Any, path: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """All that `value` holds. Numbers and strings take the path of their container."""
    children = _children(value)
    if children is None:
        yield path, value
    elif id(value) not in within:
        for step, child in children.items():
            if type(child) in _ATOMS:
                yield path, child
            else:
                yield from leaves(child, f"{path}[{step!r}]", (*within, id(value)))


def rebuilt(value: Any, replace: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """A copy with each array replaced. What was one object stays one, by way of `done`."""
    if type(value) in _ATOMS:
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
        slots = twin if isinstance(value, list | dict | collections.deque) else vars(twin)
        for step, child in children.items():
            slots[step] = rebuilt(child, replace, done)
    done[id(value)] = twin
    return twin


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    # Other objects may own files or connections, so only those that hold arrays are copied.
    fields = getattr(value, "__dict__", None)
    if not isinstance(fields, dict) or library_of(value) or hasattr(type(value), "__del__"):
        return None
    is_code = callable(value) or isinstance(value, types.ModuleType)
    return fields if not is_code and any(map(library_of, fields.values())) else None


def _copy_of_leaf(value: Any) -> Any:
    if isinstance(value, bytearray | array.array | set):
        return copy.copy(value)
    if isinstance(value, memoryview) and not value.readonly and value.nbytes:
        return memoryview(bytearray(value)).cast(value.format, value.shape)  # type: ignore[call-overload]
    kind = type(value)
    if kind is random.Random or kind.__module__.startswith("numpy.random"):
        return copy.deepcopy(value)
    if (kind.__module__.partition(".")[0], kind.__name__) == ("torch", "Generator"):
        return kind(value.device).set_state(value.get_state())
    return value
