"""Splits a launch into its shape and its signature, and makes a launch of them again.

The shape is the integers that we specialize. The signature is all else that Triton compiles by:
pointer types and alignment, constexprs and options. It is stored as JSON with the traffic, so a
process that has launched nothing can still compile the kernel.

Whatever tells signatures apart here must also do so in `python/src/kernel/look.rs`.
"""

import json
from collections import namedtuple
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import _native
from . import _internals
from ._internals import Parameter

# A tag, then what it needs. It is hashable, and but for element types it is JSON.
Description = tuple[Any, ...]
Signature = tuple[tuple[Description, ...], tuple[tuple[str, Description], ...]]

_SHAPE: Description = ("shape",)
_FLOAT: Description = ("float", "0.0")
_BOOL: Description = ("bool", False)
_ALIGNMENT = 16


def split(
    parameters: Sequence[Parameter], values: Sequence[Any], options: dict[str, Any]
) -> tuple[Signature, list[int]]:
    shape = []
    described = []
    for parameter, value in zip(parameters, values, strict=True):
        is_free = parameter.is_free and not parameter.is_constexpr
        if is_free and type(value) is int and -(2**63) <= value < 2**63:
            described.append(_SHAPE)
            shape.append(value)
        else:
            described.append(describe(value, parameter))
    named = tuple([(name, _constant(options[name])) for name in sorted(options)]) if options else ()
    return (tuple(described), named), shape


def describe(value: Any, parameter: Parameter | None) -> Description:
    """What the signature holds of a value that is no part of the shape. `None` is for an option."""
    if parameter is None or parameter.is_constexpr:
        return _constant(value)
    return _argument(value, parameter)


def shape_parameters(parameters: Sequence[Parameter], signature: Signature) -> list[str]:
    return [own.name for own, kind in zip(parameters, signature[0], strict=True) if kind is _SHAPE]


def encode(signature: Signature) -> str:
    return json.dumps(signature, default=str, separators=(",", ":"))


def _constant(value: Any) -> Description:
    kind = type(value)
    if kind is int or kind is bool or kind is str or value is None:
        return (kind.__name__, value)
    if kind is float:
        return ("float", repr(value))
    if isinstance(value, tuple):
        return ("tuple", _fields(value), tuple(map(_constant, value)))
    if _internals.is_constexpr(value):
        return ("constexpr", _constant(value.value))
    return _internals.reference_to(value) or ("opaque", kind.__qualname__)


def _argument(value: Any, parameter: Parameter) -> Description:
    if hasattr(value, "data_ptr"):
        return ("pointer", value.dtype, value.data_ptr() % _ALIGNMENT == 0)
    if isinstance(value, bool):
        return _BOOL
    if isinstance(value, int):
        return ("int", _of_same_class(value, parameter))
    if isinstance(value, float):
        return _FLOAT
    if isinstance(value, tuple):
        return ("tuple", _fields(value), tuple([_argument(item, parameter) for item in value]))
    if _internals.is_descriptor(value):
        return ("descriptor", value.base.dtype, tuple(map(int, value.block_shape)))
    return _constant(value)


def _of_same_class(value: int, parameter: Parameter) -> int:
    """One integer for all those that Triton compiles the same code for."""
    if value == 1 and parameter.keeps_one:
        return 1
    width = 0 if -(2**31) <= value < 2**31 else 2**32 if value < 2**63 else 2**63
    return width if value % _ALIGNMENT == 0 and parameter.keeps_alignment else width + 3


def _fields(value: tuple[Any, ...]) -> tuple[str, ...]:
    fields = getattr(value, "_fields", None)
    return () if fields is None else (type(value).__name__, *fields)


@dataclass(frozen=True)
class _Pointer:
    """Stands in for a tensor in a compile."""

    dtype: str
    is_aligned: bool

    def data_ptr(self) -> int:
        return 0 if self.is_aligned else 1

    def ptr_range(self) -> int:
        return 0


def rebuild(encoded: str, shape: Sequence[int], kernel: Any) -> tuple[list[Any], dict[str, Any]]:
    """Arguments and options that Triton compiles as it would the launches that were recorded."""
    integers = iter(shape)

    def value(description: list[Any]) -> Any:
        match description:
            case ["shape"]:
                return next(integers)
            case ["int" | "bool" | "str" | "NoneType", plain]:
                return plain
            case ["float", text]:
                return float(text)
            case ["pointer", dtype, is_aligned]:
                return _Pointer(dtype, is_aligned)
            case ["descriptor", dtype, block_shape]:
                return _internals.descriptor(_Pointer(dtype, True), block_shape)
            case ["tuple", [], items]:
                return tuple(map(value, items))
            case ["tuple", [name, *fields], items]:
                return namedtuple(name, fields)(*map(value, items))
            case ["constexpr", inner]:
                return _internals.constexpr(value(inner))
            case ["opaque", name]:
                raise _native.Error(f"an argument of type {name} cannot be kept in a profile")
        return _internals.referred_to(description, kernel)

    arguments, options = json.loads(encoded)
    return list(map(value, arguments)), {name: value(option) for name, option in options}
