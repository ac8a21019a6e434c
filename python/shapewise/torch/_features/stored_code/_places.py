"""Names the objects that a question is about, so that another process finds their counterparts."""

import enum
import sys
from types import FunctionType, MethodDescriptorType, MethodType, WrapperDescriptorType
from typing import Any, NamedTuple

from ..._pytorch.notes import NOTHING
from ..._pytorch.watcher import Closure
from . import _bytecode, _kinds
from ._describe import Describer

_NATIVE_METHODS = (MethodDescriptorType, WrapperDescriptorType)


class Met(NamedTuple):
    place: int


class NotMet(Exception):
    pass


def encode(value: Any, describer: Describer) -> Any:
    kind = type(value)
    if _kinds.is_plain(value):
        return value
    if kind is Closure:
        value = next((it for it in describer.met if _runs(it, value)), NOTHING)
    if id(value) in describer.places:
        return Met(describer.places[id(value)])
    if kind in (tuple, list):
        return kind(encode(it, describer) for it in value)
    if kind is dict:
        return {encode(k, describer): encode(v, describer) for k, v in value.items()}
    if kind is MethodType:
        return _Bound(*encode((value.__func__, value.__self__), describer))
    if kind in _NATIVE_METHODS and vars(value.__objclass__).get(value.__name__) is value:
        return _Member(encode(value.__objclass__, describer), value.__name__)
    if issubclass(kind, tuple) and hasattr(kind, "_fields") and kind is not Closure:
        return _Record(*encode((kind, tuple(tuple.__iter__(value))), describer))
    if kind is not FunctionType and _has_standard_name(value):
        return value
    raise NotMet


class _Bound(NamedTuple):
    function: Any
    owner: Any


class _Member(NamedTuple):
    kind: Any
    name: str


class _Record(NamedTuple):
    kind: Any
    fields: Any


def decode(value: Any, describer: Describer) -> Any:
    kind = type(value)
    if kind is Met:
        return describer.met[value.place]
    if kind is _Member:
        return vars(decode(value.kind, describer))[value.name]
    if kind in (_Bound, _Record):
        parts = decode(tuple(value), describer)
        return MethodType(*parts) if kind is _Bound else tuple.__new__(*parts)
    if kind in (tuple, list):
        return kind(decode(it, describer) for it in value)
    if kind is dict:
        return {decode(k, describer): decode(v, describer) for k, v in value.items()}
    return value


def _runs(function: Any, frame: Closure) -> bool:
    if type(function) is not FunctionType or function.__code__ is not frame.code:
        return False
    cells = zip(frame.code.co_freevars, function.__closure__ or (), strict=True)
    has_cells = all(
        it not in frame.free or cell.cell_contents is frame.free[it] for it, cell in cells
    )
    return has_cells and function.__globals__ is frame.globals


def is_standard(value: Any) -> bool:
    """Whether it is code or a constant of Python's, PyTorch's or NumPy's."""
    if type(value) is FunctionType:
        return _bytecode.comes_with_releases(value.__code__) or package_of(value) == "numpy"
    is_constant = issubclass(type(value), enum.Enum) or hasattr(type(value), "__members__")
    is_constant = is_constant or package_of(type(value)) == "numpy"
    is_class = issubclass(type(value), type)
    return (is_class or is_constant or callable(value)) and is_standard_package(
        package_of(value if is_class else type(value))
    )


def _has_standard_name(value: Any) -> bool:
    if value is type(None):
        return True
    if not (issubclass(type(value), type) or type(value) is type(len)):
        return False
    module = sys.modules.get(str(getattr(value, "__module__", None)))
    is_found = _kinds.attributes(module).get(value.__qualname__) is value
    return is_found and is_standard_package(package_of(value))


def package_of(value: Any) -> str:
    return str(getattr(value, "__module__", None)).partition(".")[0]


def is_standard_package(name: str) -> bool:
    return name in ("torch", "numpy") or name in sys.stdlib_module_names
