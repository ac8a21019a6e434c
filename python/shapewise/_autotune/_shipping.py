"""Sends a Triton kernel and a launch's arguments to a worker.

A kernel travels by value, with the globals that it names: importing its module again would run the
program's own code. Tensors travel as their type and alignment.
"""

import builtins
import importlib
import io
import linecache
import marshal
import pickle
import sys
import types
from typing import Any

from triton.runtime.jit import JITFunction

from ._source import codes

_JIT_OPTIONS = (
    "version",
    "do_not_specialize",
    "do_not_specialize_on_alignment",
    "debug",
    "noinline",
)


def pack(kernel: Any, target: Any, args: list[Any], kwargs: dict[str, Any]) -> bytes:
    stream = io.BytesIO()
    args = [_pointer_for_dtype(kernel, at, value) for at, value in enumerate(args)]
    kwargs = {name: _pointer_for_dtype(kernel, name, value) for name, value in kwargs.items()}
    _Pickler(stream).dump((kernel, kernel.cache_key, kernel.repr(None), target, args, kwargs))
    return stream.getvalue()


class Pointer:
    """All that Triton reads of a tensor when it compiles."""

    def __init__(self, dtype: str, address: int, storage_bytes: int) -> None:
        self.dtype, self._address, self._storage_bytes = dtype, address, storage_bytes

    def data_ptr(self) -> int:
        return self._address

    def ptr_range(self) -> int:
        return self._storage_bytes


def _pointer_for_dtype(kernel: Any, which: int | str, value: Any) -> Any:
    is_constant = any(one.is_constexpr and which in (one.num, one.name) for one in kernel.params)
    is_dtype = type(value).__name__ == "dtype"
    return Pointer(str(value), 0, 0) if is_dtype and not is_constant else value


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, JITFunction):
            return _reduce_kernel(value)
        if not isinstance(value, type | Pointer) and hasattr(type(value), "data_ptr"):
            size = value.untyped_storage().nbytes() if hasattr(value, "untyped_storage") else 0
            return Pointer, (str(value.dtype), value.data_ptr(), size)
        return NotImplemented


def _reduce_kernel(kernel: Any) -> Any:
    function = kernel.fn
    if function.__module__.startswith("triton."):
        return _find, (function.__module__, function.__name__)
    code = function.__code__
    names = {name for one in codes(code) for name in one.co_names}
    used = {
        name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())
    }
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    scope = {**used, "__name__": function.__module__}
    details = {name: getattr(function, name) for name in ("__qualname__", "__annotations__")}
    details.update(__defaults__=function.__defaults__, __kwdefaults__=function.__kwdefaults__)
    options = {name: getattr(kernel, name) for name in _JIT_OPTIONS}
    # `shapewise.triton.specialize` makes classes that exist only in this process.
    kind = next(one for one in type(kernel).__mro__ if _is_tritons(one))
    lines = linecache.getlines(code.co_filename, function.__globals__)
    return _rebuild_kernel, (
        kind,
        marshal.dumps(code),
        lines,
        scope,
        cells,
        details,
        options,
    )


def _is_tritons(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__.startswith("triton.") and getattr(module, kind.__name__, None) is kind


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _rebuild_kernel(
    kind: Any,
    marshalled: bytes,
    lines: list[str],
    scope: dict[str, Any],
    cells: list[Any],
    details: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    code = marshal.loads(marshalled)
    # Triton reads the source, whose file may have changed since, or be a notebook's cell.
    linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    closure = tuple(map(types.CellType, cells))
    function = types.FunctionType(code, {**scope, "__builtins__": builtins}, closure=closure)
    for name, value in details.items():
        setattr(function, name, value)
    return kind(function, **options)
