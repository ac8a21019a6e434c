"""What untraced code can read of containers, tensors and arrays."""

import collections
import enum
import os
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..._pytorch.declarations import Hidden
from ._kinds import (
    ATOMS,
    COLLECTIONS,
    behind,
    is_its_repr,
    items_of,
    members_of,
    own_repr,
    text_of_atom,
)

_MOST_ELEMENTS = 4096
_HOLDERS = (dict, types.MappingProxyType, weakref.ref, *COLLECTIONS, *ATOMS)
_FUNCTIONS_OF_NUMPY = ("ufunc", "_ArrayFunctionDispatcher")


def is_data(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, _HOLDERS) or is_its_repr(value):
        return True
    return _is_numpys(kind) and (kind.__name__ in _FUNCTIONS_OF_NUMPY or hasattr(value, "itemsize"))


def of(value: Any) -> Iterator[Any]:
    """The contents of what `is_data`."""
    kind = type(value)
    if kind is types.MappingProxyType:
        yield behind(value)
    elif issubclass(kind, dict):
        yield from (part for item in items_of(value) for part in item)
        yield value.default_factory if issubclass(kind, collections.defaultdict) else None
    elif issubclass(kind, COLLECTIONS):
        yield from members_of(value)
        yield value.maxlen if issubclass(kind, collections.deque) else None
        yield behind(value) if issubclass(kind, type({}.keys())) else None
    elif issubclass(kind, weakref.ref):
        yield weakref.ref.__call__(value)
    elif issubclass(kind, ATOMS) and not _is_numpys(kind):
        yield text_of_atom(value)
    elif not _is_numpys(kind):
        yield own_repr(value)
    elif kind.__name__ in _FUNCTIONS_OF_NUMPY:
        is_made = value.__name__.endswith("(vectorized)")
        yield Hidden("the function within a ufunc") if is_made else value.__name__
    elif getattr(value, "nbytes", 0) > 8 * _MOST_ELEMENTS:
        yield Hidden("a large array")
    elif hasattr(value, "tolist"):
        yield from (str(value.dtype), value.shape, value.strides, value.tolist())
    else:
        # It is a dtype.
        yield str(value)


def of_tensor(tensor: Any) -> Iterator[Any]:
    is_real = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
    if not is_real or tensor.layout != torch.strided or tensor.numel() > _MOST_ELEMENTS:
        yield Hidden("a large tensor")
        return
    with torch.utils._python_dispatch._disable_current_modes():
        values = repr(tensor.tolist())
    yield from (type(tensor), values, tensor.dtype, tensor.device, tensor.requires_grad)
    yield from (tensor.shape, tensor.stride(), tensor.storage_offset())
    yield {name: it for name, it in vars(tensor).items() if not name.startswith("_dynamo")}


def hashes_alike(value: Any) -> bool:
    """In each process, so that a set of such values has the same order too."""
    if issubclass(kind := type(value), tuple | frozenset):
        return all(map(hashes_alike, members_of(value)))
    if issubclass(kind, int | float):
        return True
    is_seeded = os.environ.get("PYTHONHASHSEED", "random") not in ("", "random")
    return is_seeded and issubclass(kind, str | bytes | enum.Enum)


def _is_numpys(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "numpy"
