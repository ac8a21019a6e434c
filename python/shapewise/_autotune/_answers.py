"""Turns what a trial computed into the parts that the tuner compares."""

import array
import numbers
from collections.abc import Iterable
from typing import Any

from .._native import Elements
from ._arrays import library_of, real_element
from ._foreign import C_VALUES, fields, is_pointer

_TYPECODES = {"f": "float32", "d": "float64"}


# The last part of each name.
Recent = dict[str, Elements]


def parts(found: Iterable[tuple[str, Any]], recent: Recent) -> list[Elements]:
    """`found` holds leaves with their paths. A leaf that is already a part is kept."""
    result = []
    scalars: dict[str, list[Any]] = {}
    texts: dict[str, list[str]] = {}
    for path, leaf in found:
        library = library_of(leaf)
        if library and not library.is_plain(leaf):
            leaf = library.as_plain(leaf)
            library = library_of(leaf)
        if isinstance(leaf, Elements):
            result.append(leaf)
        elif library and leaf.ndim > 0:
            result.append(array_part(path, leaf, recent))
        elif isinstance(leaf, (bytes, bytearray, array.array, memoryview, *C_VALUES)):
            result += [_buffer(*field) for field in fields(leaf, path) if not is_pointer(field[1])]
        elif library or isinstance(leaf, numbers.Complex) or type(leaf).__module__ == "numpy":
            if hasattr(leaf, "dtype") and hasattr(leaf, "item"):
                result.append(precision(str(leaf.dtype).removeprefix("torch.")))
                leaf = leaf.item()
            if isinstance(leaf, numbers.Complex):
                pair = isinstance(leaf, complex)
                scalars.setdefault(path, []).extend([leaf.real, leaf.imag] if pair else [leaf])
        elif isinstance(leaf, str):
            texts.setdefault(path, []).append(leaf)
    result += [_numbers(path, values) for path, values in scalars.items()]
    return result + [Elements(path, "uint8", ascii(all_).encode()) for path, all_ in texts.items()]


def array_part(path: str, leaf: Any, recent: Recent) -> Elements:
    """Most configs give the same bytes, and then share them, so that they compare at once."""
    library = library_of(leaf)
    assert library is not None
    element, name = real_element(library.element(leaf)), f"{path} {tuple(leaf.shape)}"
    dense = library.dense(leaf)
    address = library.place(dense)[1]
    part = Elements.copied(name, element, address, dense.nbytes, recent.get(name))
    recent[name] = part
    return part


def precision(element: str) -> Elements:
    """A part that only says how coarse the arithmetic was."""
    return Elements("", real_element(element), b"")


def _buffer(path: str, leaf: Any) -> Elements:
    view = memoryview(leaf)
    return Elements(path, _TYPECODES.get(view.format.lstrip("<@="), "uint8"), bytes(view))


def _numbers(path: str, values: list[Any]) -> Elements:
    if not all(isinstance(value, int) for value in values):
        return Elements(path, "float64", array.array("d", map(float, values)).tobytes())
    try:
        return Elements(path, "int64", array.array("q", values).tobytes())
    except OverflowError:
        return Elements(path, "uint8", " ".join(map(hex, values)).encode())
