"""Looks through wrappers, to tell code that was added from what Python and PyTorch ship."""

import contextlib
import enum
import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from . import origins

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = {"site-packages", "dist-packages"}
CACHED: Any = type(functools.cache(len))
_WRAPPERS = (FunctionType, CACHED)
_INNER: dict[type, str] = {staticmethod: "__func__", classmethod: "__func__", property: "fget"}
_INNER |= dict.fromkeys(
    (functools.cached_property, functools.partialmethod, functools.singledispatchmethod), "func"
)
_SHOWN = (type(None), bool, int, float, str, torch.dtype)
_OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_SHOWN_TOO = (enum.Enum, *_OPERATORS)
# The entries of tables that are no more than their fields.
_OF_FIELDS = {"InplaceableOp", "_SingleDimStrategyInfo", "RuntimeSchemaInfo"}
_OF_FIELDS |= {"elementwise_type_promotion_wrapper"}
# Inductor's own wrappers lie this deep around a lowering or a pattern's handler.
_DEPTH = 5


def of(function: Any) -> Iterator[Any]:
    """It, and what it wraps."""
    for _ in range(16):
        yield function
        if type(function) is functools.partial:
            function = function.func
        elif type(function) is staticmethod:
            function = function.__func__
        elif type(function) in _WRAPPERS and hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        else:
            return


def inside_method(member: Any) -> Any:
    """The function that one of Python's descriptors runs, or else the member itself."""
    return getattr(member, _INNER[type(member)]) if type(member) in _INNER else member


def is_added(function: Any) -> bool:
    for layer in of(function):
        if type(layer) is FunctionType:
            if is_added_file(layer.__code__.co_filename) or has_other_globals(layer):
                return True
        elif type(layer) is MethodType and _is_programs_method(layer.__func__):
            return True
        else:
            owner = layer.__self__ if type(layer) is MethodType else layer
            kind = owner if issubclass(type(owner), type) else type(owner)
            if kind.__module__.partition(".")[0] not in ("torch", "builtins", "functools"):
                return True
    return False


def has_other_globals(function: FunctionType) -> bool:
    """Whether it is a copy of a module's function. A module that has been imported afresh, or that
    takes another's name, has a spec of its own."""
    scope = function.__globals__
    home = sys.modules.get(scope.get("__name__", ""))
    if type(home) is not ModuleType or (own := vars(home)) is scope:
        return False
    return "__spec__" not in scope or scope["__spec__"] is own.get("__spec__")


def is_programs_function(value: Any) -> bool:
    """The compiler's modules import functions from other packages, and generate some."""
    if type(value) is not FunctionType:
        return False
    is_generated = str(value.__globals__.get("__name__")).startswith("torch.")
    return not is_generated and is_of_program(value.__code__.co_filename)


def _is_programs_method(function: Any) -> bool:
    """Inductor makes those of `ops` with `exec`, in no module."""
    return is_programs_function(function) and "__name__" in function.__globals__


def has_added_method(kind: type, names: tuple[str, ...]) -> bool:
    methods = (vars(base).get(name) for base in kind.__mro__ for name in names)
    return any(type(it) is FunctionType and is_added(it) for it in methods)


def added_within(function: Any, depth: int = _DEPTH) -> list[Any]:
    """The added functions that it is, or that it holds in closures and arguments."""
    if type(function) not in (*_WRAPPERS, functools.partial):
        return [function] if callable(function) and _is_added_callable(function) else []
    if type(function) is FunctionType and is_added_file(function.__code__.co_filename):
        return [function]
    inner = [it for part in _parts(function) if depth for it in added_within(part, depth - 1)]
    # A partial's arguments are for the added function.
    return [function] if inner and type(function) is functools.partial else inner


def outline(function: Any, depth: int = _DEPTH) -> str:
    """Tells apart what a program can make of PyTorch's own functions, with no code of its own."""
    if is_shown(function):
        return str(function)
    if type(function).__name__ in _OF_FIELDS:
        function = (*vars(function).values(),)
    parts = [outline(it, depth - 1) for it in _contents(function) if depth]
    keywords = [*function.keywords] if type(function) is functools.partial else ""
    # Inductor's `ops` makes a function for any name that it is asked, and warns of it.
    has_any = hasattr(type(function), "__getattr__")
    name = (inspect.getattr_static if has_any else getattr)(function, "__qualname__", None)
    home = function.__module__ if type(function) is FunctionType else ""
    return f"{home} {name if type(name) is str else type(function).__name__}{keywords}{parts}"


def is_shown(value: Any) -> bool:
    """Whether its text says all about it."""
    return type(value) in _SHOWN or issubclass(type(value), _SHOWN_TOO)


def held(function: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """It, and all in its closures, arguments and containers, other than inside added functions."""
    yield function
    if depth and not (type(function) is FunctionType and is_added(function)):
        yield from (it for part in _contents(function) for it in held(part, depth - 1))


def _contents(value: Any) -> Iterable[Any]:
    if type(value) is list and all(issubclass(type(it), _OPERATORS) for it in value):
        # A lowering's wrapper lists the operators that it is for.
        return ()
    if type(value) is dict:
        return value.items()
    return value if isinstance(value, tuple | list) else _parts(value)


def _is_added_callable(value: Any) -> bool:
    """Inductor's closures hold classes and enums of other packages too."""
    return not issubclass(type(value), type) and is_added(value)


def _parts(function: Any) -> Iterator[Any]:
    if type(function) is functools.partial:
        yield from (function.func, *function.args, *function.keywords.values())
    elif type(function) is FunctionType:
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                yield cell.cell_contents
    elif type(function) in _WRAPPERS:
        yield function.__wrapped__


@functools.cache
def is_added_file(path: str) -> bool:
    is_pythons = path.startswith(_PYTHON) and "-packages" not in path
    return not (is_pythons or path.startswith((origins.TORCH, _OURS)))


@functools.cache
def is_of_program(path: str) -> bool:
    """As against Python, and the packages that are installed, which their versions stand for."""
    return is_added_file(path) and _INSTALLED.isdisjoint(path.split(os.sep))
