"""The calls of `assume_constant_result` functions that one compile makes."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .modes import Modes


class _Made(NamedTuple):
    call: tuple[Any, ...]
    result: Any


class Constants:
    """Such a function may count or draw. So each call is made once, however many stored frames are
    checked before the trace."""

    def __init__(self) -> None:
        self._made: list[_Made] = []
        self._unused: list[_Made] = []

    def rewind(self) -> None:
        """A check or a trace begins."""
        self._unused = list(self._made)

    def result(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        call = Modes.now(), function, [*map(type, (*args, *kwargs.values()))], args, kwargs
        for at, made in enumerate(self._unused):
            # Tensors have no plain answer to a comparison.
            with contextlib.suppress(Exception):
                if made.call == call:
                    return self._unused.pop(at).result
        self._made.append(_Made(call, function(*args, **kwargs)))
        return self._made[-1].result


def snapshot(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """Equal for the same objects in the same containers."""
    kind = next((it for it in (list, tuple, set, dict) if issubclass(type(value), it)), None)
    if kind is None or id(value) in outer:
        return id(value)
    parts: Any = dict.items(value) if kind is dict else kind.__iter__(value)
    return [snapshot(it, (*outer, id(value))) for it in parts]
