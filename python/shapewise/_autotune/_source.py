"""What stands for a Python callable's source: its code, and that of the functions it names."""

import functools
import types
from collections.abc import Iterator
from typing import Any

from ..torch._fingerprint import body


def source_of(function: Any) -> str:
    """The same in every process, whatever the comments, line numbers and paths."""
    return "\n".join(_describe(function, set()))


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, types.FunctionType):
        yield from _function(value, seen)
    elif isinstance(value, functools.partial):
        yield from map(_constant, (*value.args, *value.keywords.values()))
        yield from _describe(value.func, seen)
    elif inner := getattr(value, "__func__", None) or getattr(value, "__wrapped__", None):
        yield from _describe(inner, seen)
    elif isinstance(type(value).__call__, types.FunctionType):
        yield from _describe(type(value).__call__, seen)
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__)


def _function(function: types.FunctionType, seen: set[int]) -> Iterator[str]:
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield from map(_constant, defaults)
    for cell in function.__closure__ or ():
        try:
            held = cell.cell_contents
        except ValueError:
            continue
        yield from _describe(held, seen) if callable(held) else [_constant(held)]
    yield str(body(function.__code__))
    for code in codes(function.__code__):
        for name in code.co_names:
            named = function.__globals__.get(name)
            if callable(named) and _package(named) == _package(function):
                yield from _describe(named, seen)


def codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and all that is defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)


def _constant(value: Any) -> str:
    return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]
