"""Values of `ctypes` and other handles on memory that Python does not manage."""

import ctypes
import mmap
from collections.abc import Iterator
from typing import Any

C_VALUES = (ctypes.Array, ctypes.Structure, ctypes.Union, ctypes._SimpleCData)
_C_POINTERS = (ctypes._Pointer, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p)
_BY_REFERENCE = type(ctypes.byref(ctypes.c_int()))
HANDLES = (*C_VALUES, *_C_POINTERS, _BY_REFERENCE, mmap.mmap)


def leads_elsewhere(value: Any) -> bool:
    """Whether a write through `value`, or through a copy of it, could reach the caller's memory."""
    if isinstance(value, mmap.mmap):
        with memoryview(value) as view:
            return not view.readonly
    if isinstance(value, _BY_REFERENCE):
        return True
    if not isinstance(value, HANDLES):
        return False
    return any(isinstance(part, _C_POINTERS) and any(bytes(part)) for _, part in fields(value, ""))


def fields(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The numbers, arrays of numbers and pointers that make up a value of `ctypes`."""
    kind = type(value)
    if isinstance(value, ctypes.Structure | ctypes.Union):
        declared = (one for base in kind.__mro__ for one in vars(base).get("_fields_", ()))
        for name, inner, *_ in declared:
            part = inner.from_buffer(value, getattr(kind, name).offset)
            yield from fields(part, f"{path}.{name}")
    elif isinstance(value, ctypes.Array) and not _is_number(kind._type_):
        for at in range(len(value)):
            part = kind._type_.from_buffer(value, at * ctypes.sizeof(kind._type_))
            yield from fields(part, f"{path}[{at}]")
    else:
        yield path, value


def is_pointer(value: Any) -> bool:
    return isinstance(value, _C_POINTERS)


def _is_number(kind: Any) -> bool:
    if issubclass(kind, ctypes.Array):
        return _is_number(kind._type_)
    return issubclass(kind, ctypes._SimpleCData) and not issubclass(kind, _C_POINTERS)
