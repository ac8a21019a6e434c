"""One call's arguments by name, and the key that they make."""

import dataclasses
import enum
import inspect
import numbers
import platform
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

from .._native import TuningKey
from ._arrays import library_of
from ._nesting import ATOMS, leaves
from ._recipe import stable_text
from ._timers import device_name

_MOST_KEYS = 4096
_DEEPEST = 4
# Every call pays for the search, so a collection that starts with this many others has no array.
_PATIENCE = 16


class Parameters:
    """Names the arguments of one function, and says which of them make the key."""

    def __init__(
        self, signature: inspect.Signature, key: Collection[str] | None, exact: Collection[str]
    ) -> None:
        """`exact` names integers whose near values have nothing in common."""
        every = signature.parameters.values()
        by_place = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self._positional = [one.name for one in every if one.kind in by_place]
        self._rest = next((one.name for one in every if one.kind is one.VAR_POSITIONAL), "*")
        self._defaults = {
            one.name: one.default
            for one in every
            if one.name in (key or ()) and one.default is not one.empty
        }
        self._key, self._exact = key, exact
        self._keyed = frozenset(key or ())
        self._keys: dict[Hashable, TuningKey] = {}

    def name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._positional, args, strict=False))
        if len(args) > len(named):
            named[self._rest] = args[len(named) :]
        named.update(kwargs)
        return named

    def spread(self, named: dict[str, Any], count: int) -> tuple[list[Any], dict[str, Any]]:
        """Undoes `name`, for a call that had `count` positional arguments."""
        kwargs = dict(named)
        args = [kwargs.pop(name) for name in self._positional[:count]]
        if count > len(args):
            args += kwargs.pop(self._rest)
        return args, kwargs

    def key(self, named: dict[str, Any], compiler: str) -> TuningKey:
        keyed = self._keyed
        look = tuple(
            [
                (name, _look(value) if name in keyed else _arrays(value))
                for name, value in named.items()
                if name in keyed or type(value) not in ATOMS
            ]
        )
        key = self._keys.get(look)
        if key is None:
            if len(self._keys) >= _MOST_KEYS:
                self._keys.clear()
            key = self._keys[look] = self._make({**self._defaults, **named}, compiler)
        return key

    def traced_key(
        self, named: dict[str, Any], compiler: str, example: Callable[[Any], Any]
    ) -> TuningKey:
        """The key of the call that is being traced. `example` gives a symbol's value in it."""
        items = {name: example(value) for name, value in named.items()}
        return self._make({**self._defaults, **items}, compiler, example)

    def _make(
        self, items: dict[str, Any], compiler: str, number: Callable[[Any], int] = int
    ) -> TuningKey:
        sizes: list[tuple[str, int]] = []
        layouts, values = [], []
        tools = {compiler or f"python {'.'.join(platform.python_version_tuple()[:2])}"}

        def add(name: str, value: Any, is_key: bool, is_exact: bool, depth: int = 0) -> None:
            if library := library_of(value):
                strides = list(map(number, library.strides(value)))
                layouts.append((name, library.element(value), strides))
                if is_key or self._key is None:
                    sizes.extend((f"{name}[{at}]", number(n)) for at, n in enumerate(value.shape))
                if not compiler:
                    tools.add(f"{library.name} {library.module.__version__}")
            elif _is_opened(value, is_key, depth):
                is_record = not isinstance(value, list | tuple)
                if is_key and is_record:
                    values.append((name, type(value).__qualname__))
                for step, member in _members(value, depth):
                    path = f"{name}[{str(step).replace('[', '(').replace(']', ')')}]"
                    add(path, member, is_key, is_exact or is_record, depth + 1)
            elif is_key and _is_size(value) and not is_exact:
                sizes.append((name, int(value)))
            elif is_key:
                values.append((name, stable_text(value)))

        for name in sorted(items):
            add(name, items[name], name in (self._key or ()), name in self._exact)
        device = device_name(accelerator(items))
        return TuningKey(sizes, layouts, values, device, ", ".join(sorted(tools)))


def accelerator(named: dict[str, Any]) -> Any:
    """The device of the first tensor that is not on the CPU, or `None`."""
    for name, value in named.items():
        for _, item in leaves(value, name):
            library = library_of(item)
            if library and library.name == "torch" and item.device.type not in ("cpu", "meta"):
                return item.device
    return None


def _is_size(value: Any) -> bool:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool | enum.Enum)
    return is_integer and abs(int(value)) < 1 << 63


def _members(value: Any, depth: int) -> Iterable[tuple[Any, Any]]:
    """What a sequence, a dict or a dataclass, such as a tensor descriptor, holds."""
    if depth < _DEEPEST:
        if isinstance(value, list | tuple):
            return enumerate(value)
        if isinstance(value, dict):
            return value.items()
        if dataclasses.is_dataclass(type(value)):
            return [(it.name, getattr(value, it.name, None)) for it in dataclasses.fields(value)]
    return ()


def _arrays(value: Any, depth: int = 0) -> Hashable:
    """The look of the arrays in `value`, which is false if it holds none."""
    if library := library_of(value):
        if library.name == "numpy":
            return value.dtype, value.shape, value.strides
        return value.dtype, value.shape, library.strides(value), value.device
    found = []
    for count, (step, member) in enumerate(_members(value, depth)):
        if type(member) not in ATOMS and (look := _arrays(member, depth + 1)):
            found.append((step, look))
        elif count >= _PATIENCE and not found:
            break
    return tuple(found)


def _look(value: Any, depth: int = 0) -> Hashable:
    """What tells a key's values apart, as cheaply as it can be had."""
    if type(value) is int:
        return value
    if library_of(value):
        return _arrays(value)
    if _is_opened(value, True, depth):
        return type(value), *[(at, _look(one, depth + 1)) for at, one in _members(value, depth)]
    return repr(value)


def _is_opened(value: Any, is_key: bool, depth: int) -> bool:
    """Whether its members enter the key one by one."""
    is_sequence = is_key and isinstance(value, list | tuple) and depth < _DEEPEST
    return is_sequence or bool(_arrays(value, depth))
