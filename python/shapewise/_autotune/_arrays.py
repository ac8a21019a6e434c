"""NumPy's arrays and PyTorch's tensors behind one interface. Neither library is imported first."""

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

from .._native import seeded_bytes

_BLOCK_WORDS = 1 << 15
_DEVICE_BLOCK = 1 << 24
_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class NumPy:
    name = "numpy"

    def __init__(self, module: Any) -> None:
        self.module = module

    def is_plain(self, array: Any) -> bool:
        """Whether its bytes, shape and strides say all there is to say about it."""
        return (
            type(array) in (self.module.ndarray, self.module.memmap) and not array.dtype.hasobject
        )

    def as_plain(self, array: Any) -> Any:
        """Its values in a plain array, or `None` if they cannot be had."""
        filled = self.module.asarray(array.filled() if hasattr(array, "filled") else array)
        return filled if self.is_plain(filled) else None

    def element(self, array: Any) -> str:
        return str(array.dtype)

    def strides(self, array: Any) -> Sequence[int]:
        return [stride // (array.itemsize or 1) for stride in array.strides]

    def place(self, array: Any) -> tuple[object, int, Sequence[int]]:
        """Its address space, its address, and its strides in bytes."""
        return "numpy", array.ctypes.data, array.strides

    def raw(self, array: Any, address: int, size: int) -> Any:
        """The bytes at `address`, which `array` keeps alive."""
        return self.module.frombuffer((ctypes.c_char * size).from_address(address), "uint8")

    def allocate(self, raw: Any, size: int) -> Any:
        return self.module.empty(size, "uint8")

    def view(self, array: Any, raw: Any, offset: int) -> Any:
        """An array laid out like `array`, in `raw`."""
        view = self.module.ndarray(array.shape, array.dtype, raw, offset, array.strides)
        view.flags.writeable = array.flags.writeable
        return view

    def are_equal(self, left: Any, right: Any) -> bool:
        """For two runs of bytes of one length. Comparing in blocks ends at the first difference."""
        words = len(left) // 8 * 8
        ours, theirs = left[:words].view("uint64"), right[:words].view("uint64")
        blocks = (slice(at, at + _BLOCK_WORDS) for at in range(0, len(ours), _BLOCK_WORDS))
        return bytes(left[words:]) == bytes(right[words:]) and all(
            (ours[block] == theirs[block]).all() for block in blocks
        )

    def clone(self, array: Any) -> Any:
        return array.copy()

    def dense(self, array: Any) -> Any:
        """Its elements in order, with no gaps, in the host's memory."""
        return self.module.ascontiguousarray(array)

    def from_bytes(self, data: bytes, element: str, shape: Sequence[int], device: Any) -> Any:
        return self.module.frombuffer(bytearray(data), element).reshape(shape)


class Torch(NumPy):
    name = "torch"

    def is_plain(self, array: Any) -> bool:
        torch = self.module
        return (
            type(array) in (torch.Tensor, torch.nn.Parameter)
            and array.layout is torch.strided
            and not (array.is_meta or array.is_nested or array.is_quantized)
            and not (array.is_conj() or array.is_neg())
        )

    def as_plain(self, array: Any) -> Any:
        # A subclass that wraps other tensors has no memory of its own.
        if array.is_meta or array.is_nested or hasattr(array, "__tensor_flatten__"):
            return None
        dense = array.dequantize() if array.is_quantized else array.detach().to_dense()
        plain = dense.resolve_conj().resolve_neg().as_subclass(self.module.Tensor)
        return plain if self.is_plain(plain) and plain.data_ptr() else None

    def element(self, array: Any) -> str:
        return str(array.dtype).removeprefix("torch.")

    def strides(self, array: Any) -> Sequence[int]:
        return array.stride() if array.layout is self.module.strided else ()

    def place(self, array: Any) -> tuple[object, int, Sequence[int]]:
        space = (array.device, array.untyped_storage().data_ptr())
        return space, array.data_ptr(), [stride * array.itemsize for stride in array.stride()]

    def raw(self, array: Any, address: int, size: int) -> Any:
        storage = array.untyped_storage()
        empty = self.module.empty(0, dtype=self.module.uint8, device=array.device)
        return empty.set_(storage, address - storage.data_ptr(), (size,))

    def allocate(self, raw: Any, size: int) -> Any:
        return raw.new_empty(size)

    def view(self, array: Any, raw: Any, offset: int) -> Any:
        start = (raw.storage_offset() + offset) // array.itemsize
        view = self.module.empty(0, dtype=array.dtype, device=array.device)
        view.set_(raw.untyped_storage(), start, array.shape, array.stride())
        # Only a leaf's copy may be one, since a leaf that needs a gradient cannot change in place.
        return view.requires_grad_(array.requires_grad and array.is_leaf)

    def are_equal(self, left: Any, right: Any) -> bool:
        """On a GPU a comparison allocates as much as it reads, so this too goes in blocks."""
        blocks = (slice(at, at + _DEVICE_BLOCK) for at in range(0, len(left), _DEVICE_BLOCK))
        return all(self.module.equal(left[block], right[block]) for block in blocks)

    def clone(self, array: Any) -> Any:
        return array.detach().clone()

    def dense(self, array: Any) -> Any:
        return array.detach().cpu().contiguous()

    def from_bytes(self, data: bytes, element: str, shape: Sequence[int], device: Any) -> Any:
        dtype = getattr(self.module, element)
        if not data:
            return self.module.empty(shape, dtype=dtype, device=device)
        return self.module.frombuffer(bytearray(data), dtype=dtype).reshape(shape).to(device)


_libraries: dict[type, NumPy | None] = {}


def library_of(value: Any) -> NumPy | None:
    """The library that `value` is an array of, if any."""
    kind = type(value)
    if kind not in _libraries:
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if numpy and issubclass(kind, numpy.ndarray):
            _libraries[kind] = NumPy(numpy)
        else:
            _libraries[kind] = Torch(torch) if torch and issubclass(kind, torch.Tensor) else None
    return _libraries[kind]


def real_element(element: str) -> str:
    """A complex number is two real ones."""
    return _COMPLEX_PARTS.get(element, element)


class Seeded:
    """Makes arrays of seeded values: `seeded(shape, dtype)`. Each differs from the one before.

    A PyTorch dtype or a `device` gives a tensor, and anything else a NumPy array.
    """

    def __init__(self) -> None:
        self._seed = 0

    def __call__(
        self, shape: int | Sequence[int], dtype: Any = "float32", device: Any = None
    ) -> Any:
        if device is not None or type(dtype).__module__ == "torch":
            import torch

            return self.make(Torch(torch), shape, str(dtype).removeprefix("torch."), device)
        import numpy

        return self.make(NumPy(numpy), shape, str(numpy.dtype(dtype)), None)

    def make(self, library: NumPy, shape: int | Sequence[int], element: str, device: Any) -> Any:
        shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        count = math.prod(shape) * (2 if element in _COMPLEX_PARTS else 1)
        if min(shape, default=0) < 0 or count >= 1 << 40:
            raise ValueError(f"shape: no array of {shape} can be made")
        self._seed += 1
        data = seeded_bytes(real_element(element), count, self._seed)
        return library.from_bytes(data, element, shape, device)
