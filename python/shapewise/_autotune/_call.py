"""One call's arguments by name, and the key that they make."""

import enum
import inspect
import numbers
import platform
from collections.abc import Collection, Hashable
from typing import Any

from .._native import TuningKey
from ._arrays import library_of
from ._recipe import stable_text
from ._timers import device_name

_MOST_KEYS = 4096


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
        self._keyed = frozenset([*(key or ()), self._rest])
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
                (name, _look(value))
                for name, value in named.items()
                if name in keyed or library_of(value)
            ]
        )
        key = self._keys.get(look)
        if key is None:
            if len(self._keys) >= _MOST_KEYS:
                self._keys.clear()
            key = self._keys[look] = self._make({**self._defaults, **named}, compiler)
        return key

    def _make(self, items: dict[str, Any], compiler: str) -> TuningKey:
        sizes: list[tuple[str, int]] = []
        layouts, values = [], []
        tools = {compiler or f"python {'.'.join(platform.python_version_tuple()[:2])}"}

        def add(name: str, value: Any, is_key: bool, is_exact: bool) -> None:
            if library := library_of(value):
                layouts.append((name, library.element(value), library.strides(value)))
                if is_key or self._key is None:
                    sizes.extend((f"{name}[{axis}]", n) for axis, n in enumerate(value.shape))
                if not compiler:
                    tools.add(f"{library.name} {library.module.__version__}")
            elif isinstance(value, list | tuple):
                for at, item in enumerate(value):
                    add(f"{name}[{at}]", item, is_key, is_exact)
            elif is_key and _is_size(value) and not is_exact:
                sizes.append((name, int(value)))
            elif is_key:
                values.append((name, stable_text(value)))

        items = {name: one for name, one in items.items() if name in self._keyed or library_of(one)}
        for name in sorted(items):
            add(name, items[name], name in (self._key or ()), name in self._exact)
        device = device_name(accelerator(items))
        return TuningKey(sizes, layouts, values, device, ", ".join(sorted(tools)))


def accelerator(named: dict[str, Any]) -> Any:
    """The device of the first tensor that is not on the CPU, or `None`."""
    for value in named.values():
        for item in value if isinstance(value, list | tuple) else (value,):
            library = library_of(item)
            if library and library.name == "torch" and item.device.type not in ("cpu", "meta"):
                return item.device
    return None


def _is_size(value: Any) -> bool:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool | enum.Enum)
    return is_integer and abs(int(value)) < 1 << 63


def _look(value: Any) -> Hashable:
    """What tells values with different keys apart, as cheaply as it can be had."""
    if type(value) is int:
        return value
    if library := library_of(value):
        if library.name == "numpy":
            return value.dtype, value.shape, value.strides
        return value.dtype, value.shape, library.strides(value), value.device
    if isinstance(value, list | tuple):
        return tuple(map(_look, value))
    return repr(value)
