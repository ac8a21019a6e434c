"""The calls of `assume_constant_result` functions that one compile makes."""

import random
from collections.abc import Callable, Mapping, Sequence
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from .modes import Modes

_KNOWN_BY_TEXT = (int, float, complex, str, bytes, range, slice, torch.device)
# How far into a result's attributes a change is noticed.
_DEPTH = 3


class _Made(NamedTuple):
    key: tuple[Any, ...]
    # It is kept, so that the addresses in the key are not used again.
    call: tuple[Any, ...]
    result: Any
    error: Exception | None


class Constants:
    """Such a function may count. So each call is made once, however many stored frames are checked
    before the trace."""

    def __init__(self) -> None:
        self._made: list[_Made] = []
        self._unused: list[_Made] = []
        self._returned: list[tuple[Any, Any]] = []
        #: What the latest call has done that a load could not repeat.
        self.fault: str | None = None

    def rewind(self) -> None:
        """A check or a trace begins."""
        self._unused, self._returned = list(self._made), []

    def result(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        call = function, tuple(args), dict(kwargs)
        key, self.fault = (Modes.now(), _snapshot(call)), None
        at = next((at for at, it in enumerate(self._unused) if it.key == key), None)
        made = self._make(key, call) if at is None else self._unused.pop(at)
        if made.error is not None:
            raise made.error
        self._returned.append((made.result, _snapshot(made.result, _DEPTH)))
        return made.result

    def has_changed_a_result(self) -> bool:
        """Conditions describe each result as it is once the trace has ended."""
        return any(_snapshot(it, _DEPTH) != then for it, then in self._returned)

    def _make(self, key: tuple[Any, ...], call: tuple[Any, ...]) -> _Made:
        (function, args, kwargs), generators = call, _generators()
        try:
            made = _Made(key, call, function(*args, **kwargs), None)
        except Exception as error:
            made = _Made(key, call, None, error)
        # A check undoes these or does them to copies, so the trace must make the call again.
        if key[0] != Modes.now() or generators != _generators():
            self.fault = "draws a number or sets a mode"
        elif key[1] != _snapshot(call):
            self.fault = "changes its arguments"
        else:
            self._made.append(made)
        return made


def _generators() -> list[Any]:
    """Those that a compile sets back as it ends."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        on_devices = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
        return [random.getstate(), *(it.tolist() for it in (torch.get_rng_state(), *on_devices))]


def _snapshot(value: Any, depth: int = 0, outer: tuple[int, ...] = ()) -> Any:
    """Equal for the same objects in the same containers, and in attributes down to `depth`."""
    kind = type(value)
    if kind in _KNOWN_BY_TEXT:
        return kind, hex(value) if kind is int else repr(value)
    if id(value) in outer:
        return outer.index(id(value))
    holder = next((it for it in (list, tuple, set, dict) if issubclass(kind, it)), None)
    if holder is not None:
        parts: Any = dict.items(value) if holder is dict else holder.__iter__(value)
    elif kind is MethodType:
        parts = value.__func__, value.__self__
    elif depth and kind.__dictoffset__ and not issubclass(kind, type | ModuleType):
        parts, depth = [id(value), object.__getattribute__(value, "__dict__")], depth - 1
    else:
        return id(value)
    return id(kind), [_snapshot(it, depth, (*outer, id(value))) for it in parts]
