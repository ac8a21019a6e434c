"""Keeps out of a restart the imports that only a compile needs, which take longer than all else
that loading stored code does. For the releases that store frames."""

import contextlib
import gc
import importlib.util
import io
import pickle
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch._decomp
import torch._dynamo
import torch._inductor.config

from .._fingerprint import long_digest
from . import postponed
from .patching import Original

_KERNELS_IMPORT = "from torch._inductor.select_algorithm import extern_kernels\n"
_KERNEL = re.compile(r"\bextern_kernels\.(\w+)")
_IMPORT = re.compile(r"^from torch\._inductor\.(async_compile|runtime\.\w+) import .*", re.M)
_DECOMPOSITIONS = "torch._inductor.decomposition", "select_decomp_table"
# A call of an operator that is neither ATen's nor Inductor's.
_OTHER_CALL = re.compile(r"torch\.ops\.(?!aten\b|inductor|prims\b)\w+\.\w+\.\w+\(")
# The public modules that come with the compiler. Of a private package, any may.
_LATE = {"torch.export.pt2_archive", "torch.nn.attention.flex_attention"}
_LATE |= {
    f"torch.utils.{it}" for it in ("cpp_extension", "flop_counter", "mkldnn", "module_tracker")
}
_LATE |= {f"torch.ao.quantization.{it}" for it in ("backend_config", "fx")}
_LATE |= {f"torch.fx.experimental.{it}" for it in ("optimization", "validator")}
_LATE |= {"torch.fx.passes.fake_tensor_prop", "torch.distributed.tensor.experimental"}
COMPILER = "torch._inductor.compile_fx"
# Each call of a graph asks a module that imports much of the compiler, and is idle until loaded.
_NOT_RECORDING = types.SimpleNamespace(RECORD_GRAPH_EXECUTION=False)
# Programs name these after they have imported only the package.
_OF_PYTHON = ("concurrent.futures.process", "multiprocessing.synchronize")
# The compiler's tables take functions from these as it is imported.
_HOLDERS: list[Any] = [*map(vars, (torch, torch.nn.functional, torch._C._nn))]
_HOLDERS.append(torch._decomp.decomposition_table)
# What each had when stock PyTorch would have imported the compiler. Empty until then.
_when_due: list[dict[Any, Any]] = []


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """An import makes many objects and frees few, and each full collection reads all of PyTorch."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def get_compiler_config(original: Original, backend: Any) -> Any:
    """`torch.compile` imports all of Inductor at once, only to copy its settings."""
    config = torch._inductor.config
    if not _when_due:
        _when_due.extend(map(dict, _HOLDERS))
        for module in _OF_PYTHON:
            importlib.import_module(module)
    if not backend.config.keys() <= config._config.keys():
        return original(backend)
    with config.patch(backend.config):
        uncopied = {name: getattr(config, name) for name in config._save_config_ignore}
        return config.get_serializable_config_copy() | uncopied


def import_compiler_if_patched() -> None:
    """Has it see PyTorch's functions as they were when its import was due."""
    if COMPILER in sys.modules:
        return
    with contextlib.ExitStack() as undo:
        is_patched = False
        for holder, members in zip(_HOLDERS, _when_due, strict=False):
            for name, then in members.items():
                if (now := holder.get(name, then)) is not then and callable(then):
                    is_patched = True
                    undo.callback(holder.update, {name: now})
                    holder[name] = then
        if is_patched:
            importlib.import_module(COMPILER)


def get_compiler_fn(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    with collector_paused():
        postponed.import_their_users()
        return original(*args, **kwargs)


def precompile_kernels(original: Original, /, *args: Any) -> Any:
    """Inductor imports the class of Triton's kernels only to look for its instances."""
    return original(*args) if "torch._inductor.runtime.triton_heuristics" in sys.modules else None


def submodule(package: types.ModuleType, name: str) -> Any:
    """PyTorch and programs name modules that they take to have been imported with the compiler."""
    path = f"{package.__name__}.{name}"
    caller = sys._getframe(1).f_code.co_filename
    if path == "torch._inductor.debug" and caller.endswith("output_code.py"):
        return _NOT_RECORDING
    is_private = package.__name__.startswith("torch._") and not name.startswith("__")
    is_due = _when_due or package is torch._inductor
    if not (is_due and (is_private or path in _LATE) and importlib.util.find_spec(path)):
        raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")
    import_compiler_if_patched()
    return importlib.import_module(path)


def register_operators(space: Any, name: str) -> None:
    """The same for the public operators that come with it."""
    if _when_due and space.name == "quantized_decomposed" and not name.startswith("__"):
        importlib.import_module("torch.ao.quantization.fx._decomposed")


def is_compiler_unused() -> bool:
    """Otherwise the program may have replaced a function that generated code calls."""
    return "torch._inductor.select_algorithm" not in sys.modules


def is_plain(source: str) -> bool:
    """Whether a graph's code needs no more of Inductor than other names for PyTorch's functions."""
    rest = _IMPORT.sub("", source.replace(_KERNELS_IMPORT, "")).partition("\ndef get_args(")[0]
    rest = _OTHER_CALL.sub("", without_comments(rest))
    # The checks of an operator's results have its name in quotes.
    needs_more = re.search(r"torch\._inductor|(?<!')torch\.ops\.(?!aten\b)|triton", rest)
    return not (own_kernels_in(source) or needs_more)


def own_kernels_in(source: str) -> list[str]:
    """Those of Inductor's table that are more than PyTorch's functions of the same names."""
    from torch._inductor.select_algorithm import extern_kernels

    names = extern_kernels_in(source)
    return [it for it in names if getattr(extern_kernels, it, 0) is not getattr(torch, it, None)]


def extern_kernels_in(source: str) -> list[str]:
    return sorted({*_KERNEL.findall(source)})


def without_comments(source: str) -> str:
    return re.sub(r"^\s*#.*", "", source, flags=re.M)


def read_plain_graph(content: bytes) -> Any:
    return _PlainUnpickler(io.BytesIO(content)).load()


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == _DECOMPOSITIONS:
            # An entry names this among its compile's arguments, and running it needs none.
            return lambda: getattr(importlib.import_module(module), name)()
        return super().find_class(module, name)


class PlainGraph:
    """Stands for what loads a graph in AOTAutograd's entry, where its code `is_plain`."""

    def __init__(self, graph: Any, replaced: Any) -> None:
        names = extern_kernels_in(graph.source_code)
        # A later patch of `torch` does not reach Inductor's own table either.
        table = ", ".join(f"{it}=torch.{it}" for it in names)
        kernels = f"import torch, types\nextern_kernels = types.SimpleNamespace({table})\n"
        code = graph.source_code.replace(_KERNELS_IMPORT, kernels)
        # The key names the file that the code is written to.
        graph.source_code, graph.cache_key = code, f"c{long_digest([code])}"
        vars(self).update(vars(replaced))
        self._graph = graph

    def load(self, _: Any) -> Any:
        return self._graph

    def post_compile(self, graph: Any, settings: dict[str, Any]) -> Any:
        constants = importlib.import_module(
            "torch._inductor.output_code"
        ).CompiledFxGraphConstants()
        graph.after_deserialization(constants)
        graph.post_compile([], constants, settings)
        return torch._dynamo.disable(graph) if settings["is_backward"] else graph
