"""The calls of `assume_constant_result` functions that one compile makes."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch

from . import effects
from .modes import Modes, unseen

_KNOWN_BY_TEXT = (int, float, complex, str, bytes, range, slice, torch.device)


class _Made(NamedTuple):
    key: tuple[Any, ...]
    # It is kept, so that the addresses in the key are not used again.
    call: tuple[Any, ...]
    result: Any
    error: Exception | None
    # As the call has left them.
    generators: "_Generators"


class Constants:
    """Such a function may count. So each call is made once, however many stored frames are checked
    before the trace."""

    def __init__(self) -> None:
        self._made: list[_Made] = []
        self._unused: list[_Made] = []
        # Whether a call has returned something that can be changed.
        self._has_lent = False
        #: What the latest call has done that a load could not repeat.
        self.fault: str | None = None

    def rewind(self) -> None:
        """A check or a trace begins."""
        self._unused, self._has_lent = list(self._made), False

    def result(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        call, before = (function, tuple(args), dict(kwargs)), _Generators.now()
        key, self.fault = (Modes.now(), _snapshot(call), before), None
        at = next((at for at, it in enumerate(self._unused) if it.key == key), None)
        made = self._make(key, call) if at is None else self._unused.pop(at)
        if made.generators != before:
            self.fault = "draws a number"
            made.generators.restore()
        if self._has_lent:
            # Conditions describe each result as it is once the trace has ended.
            self.fault = "may change what another has returned"
        self._has_lent |= _can_change(made.result)
        if made.error is not None:
            raise made.error
        return made.result

    def _make(self, key: tuple[Any, ...], call: tuple[Any, ...]) -> _Made:
        (function, args, kwargs), result, error = call, None, None
        with effects.calls_to_the_tracer() as asked:
            try:
                result = function(*args, **kwargs)
            except Exception as raised:
                error = raised
        made = _Made(key, call, result, error, _Generators.now())
        # A check cannot stand in for the trace in these, so that makes the call again.
        if asked:
            self.fault = "asks the tracer about itself"
        elif key[:2] != (Modes.now(), _snapshot(call)):
            self.fault = "sets a mode or changes its arguments"
        else:
            self._made.append(made)
        return made


class _Generators(NamedTuple):
    of_python: Any
    # Of the CPU, and of the current device if that has started.
    of_torch: list[list[int]]

    @classmethod
    def now(cls) -> "_Generators":
        with _without_modes():
            holders = [torch, *[torch.cuda] * torch.cuda.is_initialized()]
            return cls(random.getstate(), [it.get_rng_state().tolist() for it in holders])

    def restore(self) -> None:
        random.setstate(self.of_python)
        with _without_modes():
            for holder, numbers in zip((torch, torch.cuda), self.of_torch, strict=False):
                holder.set_rng_state(torch.tensor(numbers, dtype=torch.uint8, device="cpu"))


@contextlib.contextmanager
def _without_modes() -> Iterator[None]:
    with unseen(), torch.utils._python_dispatch._disable_current_modes():
        yield


@contextlib.contextmanager
def draws_undone() -> Iterator[None]:
    """For a check. The trace that follows one gets the same numbers."""
    before = _Generators.now()
    try:
        yield
    finally:
        before.restore()


def _can_change(result: Any) -> bool:
    if type(result) is tuple:
        return any(map(_can_change, result))
    return type(result) not in (type(None), bool, torch.dtype, *_KNOWN_BY_TEXT)


def _snapshot(call: tuple[Any, ...]) -> list[Any]:
    """Equal for the same objects in the same containers."""
    pending: list[Any] = [call]
    parts: list[Any] = []
    places: dict[int, int] = {}
    for value in pending:
        kind = type(value)
        holder = next((it for it in (list, tuple, set, dict) if issubclass(kind, it)), None)
        if kind in _KNOWN_BY_TEXT:
            parts.append((kind, hex(value) if kind is int else repr(value)))
        elif holder is None and kind is not MethodType:
            parts.append(id(value))
        elif holder in (list, dict) and id(value) in places:
            parts.append(f"#{places[id(value)]}")
        else:
            places[id(value)] = len(parts)
            inner = _members(value, holder)
            pending += inner
            parts.append((id(kind), len(inner)))
    return parts


def _members(value: Any, holder: Any) -> list[Any]:
    if holder is None:
        return [value.__func__, value.__self__]
    return [*(dict.items(value) if holder is dict else holder.__iter__(value))]
