"""The settings of PyTorch's. Each is part of the key of stored code, unless it is listed here."""

import contextlib
import functools
import hashlib
import importlib
import locale
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Set
from typing import Any

import torch
import torch._inductor.config
import torch._inductor.utils
import torch.backends.opt_einsum
import torch.utils.checkpoint
from torch.nn.modules import module as nn_module
from torch.utils._pytree import tree_flatten

from ... import _log
from . import layers
from .options import setting

#: Why a setting leaves compiled code as it is, with a pattern for the names of those that do.
#: A variable of the environment is matched in lower case, and without its prefix.
LEFT_OUT = {
    "it says where files or profiles are kept": (
        r"job_id|pgo(_extra_\w+)?|\w+_pgo|(\w+\.)?(cache|debug|base|dump|proton_output)_dir(_root)?"
        r"|global_cache_dir|memory_budget_pareto_dir|home|(\w+\.)?\w*remote_cache\w*|redis_\w+"
        r"|enable_remote_autograd_cache"
    ),
    "it says what is logged or reported": (
        r"trace\.(?!provenance)[\w.]+|repro_(?!after)\w+|log_\w+|verbose\w*|\w+_logging_file|warnAlways"
        r"|backcompat_\w+_warn|value_trace|thread_name"
    ),
    "it says when, or by how many processes, a graph is compiled": (
        r"worker_\w+|compile_threads|quiesce_\w+|force_non_lazy_backward_lowering"
    ),
    "it says where a compiler is, and a host that loads code needs none": (
        r"cpp\.cxx|(cpp\.)?vec_isa_ok|(ptxas|ptxas_blackwell|libcuda|cuobjdump|nvdisasm)_path"
        r"|(\w+\.)?(cutlass|ck)_dir"
    ),
    "the contents of the file are in the key": r"libdevice_path",
    "it belongs to Triton Inference Server, or to a service of that name": (
        r"server_\w+|(\w+_)?(service_host|service_port|port)(_\w+)?"
    ),
    "it is about one run of a backward pass": r"graph_exec_group",
    "only TorchScript reads it": r"graph_executor_optimize|tracing_state",
}
#: Every module of settings. A test compares this with the installed PyTorch.
MODULES = (
    "torch.compiler.config",
    "torch._dynamo.config",
    "torch._export.config",
    "torch._functorch.config",
    "torch._inductor.config",
    "torch._inductor.config_comms",
    "torch.distributed.config",
    "torch.fx.experimental._config",
    "torch.utils.serialization.config",
)
_ANY_LEFT_OUT = re.compile("|".join(LEFT_OUT.values()))
# The variables that the compilers read for themselves, and not through a setting.
VARIABLE = re.compile(
    r"(?:TORCHINDUCTOR|INDUCTOR|TRITON|AMDGCN)_(\w+)|TENSORIFY_PYTHON_SCALARS"
    r"|PYTORCH_\w+_LIMIT|PTXAS_OPTIONS|DISABLE_(?:PTXAS|LLVM)_OPT|TORCH_CUDA_ARCH_LIST"
    r"|TORCH_BISECT_\w+|TORCHDYNAMO_DEBUG_FUNCTION|FX_PATCH_GETITEM|_SPLITTER_\w+|TORCH_TNT_IN_USE"
    r"|PYTORCH_DDP_USE_SIDE_STREAM|PYTORCH_ROCM_ARCH|HSA_OVERRIDE_GFX_VERSION|FLYDSL_GPU_ARCH"
    # ATen reads these as it chooses a kernel, and so a layout, or as it takes an operator apart.
    r"|PYTORCH_MIOPEN_\w+|TORCH_(CUDNN|MKLDNN|ROCM|LINEAR|DISABLE_FUNCTIONALIZATION)_\w+"
)
# The compile calls what these hold. Dynamo's settings only name functions.
_MAY_HOLD_PASSES = ("torch._inductor.", "torch._functorch.")
_SHOWS_IN_ATEN = re.compile(r"pre_grad_custom_pass|custom_partitioner_fn|torch\._functorch\.")
PRECISIONS = [
    ("generic", "all"),
    *((it, op) for it in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def settings(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """By the name that a message gives each. `options` are those of `torch.compile`."""
    for config, names in _configs():
        for name, title in names:
            yield title, getattr(config, name)
    yield from native_settings()
    # Its other two values differ only in whether the compiler is tried first.
    yield "the use of vector instructions", torch._inductor.config.cpp.vec_isa_ok is not False
    # Constants are folded in this mode, which PyTorch has no getter for.
    yield "the flushing of denormals", sys.float_info.min / 2 == 0
    for name in list(os.environ):
        if (found := VARIABLE.fullmatch(name)) and not _is_left_out(name, (found[1] or "").lower()):
            yield f"the variable {name}", os.environ.get(name)
    partitions = vars(torch._inductor.utils).get("_unstable_customized_partition_wrapper")
    yield "the wrapper of partitions", getattr(partitions, "wrapper", None) is not None
    yield "Triton's libdevice", _libdevice(options)


def native_settings() -> Iterator[tuple[str, Any]]:
    _settle_attention_order()
    for name, read in flags():
        title = f"PyTorch's {name}"
        try:
            yield title, repr(read())
        except RuntimeError:
            # The old getters of precision refuse once the new setters were used.
            yield title, None
    if precision := getattr(torch._C, "_get_fp32_precision_getter", None):
        yield "the precision of float32", repr([precision(*it) for it in PRECISIONS])


def named(names: Set[str]) -> Iterator[str]:
    """The settings with one of the names, those that are left out of the key too."""
    for config, _ in _configs() if names else ():
        for name in sorted(it for it in config._config if it.rpartition(".")[2] in names):
            value = getattr(config, name)
            parts = sorted(value, key=str) if type(value) in (set, frozenset) else value
            leaves, structure = tree_flatten(parts)
            yield f"{name} {[layers.outline(it, depth=0) for it in leaves]} {structure}"


def objects_in_tracers_settings() -> list[tuple[str, Any]]:
    """The tracer asks with no guard whether what it meets is one of these. Each has its setting."""
    config, names = next(it for it in _configs() if it[0] is torch._dynamo.config)
    values = ((name, getattr(config, name)) for name, _ in names)
    tables = (it for it in values if isinstance(it[1], set | frozenset | list | tuple | dict))
    return [(name, it) for name, table in tables for it in table if callable(it)]


def tracer_settings() -> Iterator[tuple[str, Any]]:
    """Those whose whole effect shows in the ATen graph."""
    yield "the hooks on all modules", [len(getattr(nn_module, f"_global{it}")) for it in _HOOKS]
    yield "the fast path of attention", torch.backends.mha.get_fastpath_enabled()
    einsum = torch.backends.opt_einsum
    yield "the path of einsum", repr((einsum.is_available(), einsum.enabled, einsum.strategy))
    yield "the fallback of vmap", torch._C._functorch._is_vmap_fallback_enabled()
    yield "the replay of views", torch._C._is_view_replay_enabled()
    yield "forward-mode gradients", torch._C._is_fwd_grad_enabled()
    yield "the detection of anomalies", torch.is_anomaly_enabled()
    switches = (it for it in vars(torch.utils.checkpoint).items() if type(it[1]) is bool)
    yield "the switches of checkpoints", repr(sorted(switches))
    allowed = torch._C._autograd._saved_tensors_hooks_is_enabled()
    yield "hooks on saved tensors", "allowed" if allowed else "forbidden"
    ignored = torch.utils.checkpoint.SAC_IGNORED_OPS
    yield "SAC_IGNORED_OPS", repr(sorted(it for it in map(str, ignored) if it.startswith("aten.")))
    yield "the default dtypes of NumPy's functions", _numpy_dtypes()
    yield "the current device", current_device()
    yield "the most digits of an integer", getattr(sys, "get_int_max_str_digits", int)()
    yield "the locale of numbers", locale.setlocale(locale.LC_NUMERIC)
    yield "the filters of warnings", _filters_that_raise()


def _numpy_dtypes() -> str:
    """The first use takes them from the settings, unless the program has set them."""
    config, module = torch._dynamo.config, sys.modules.get("torch._numpy._dtypes_impl")
    usual = (getattr(config, f"numpy_default_{it}") for it in ("float", "complex", "int"))
    chosen = getattr(module, "_default_dtypes", None)
    return repr(list(chosen or (getattr(torch, it) for it in usual)))


def _filters_that_raise() -> str:
    """What warns as it is traced does not warn in stored code. Imports add filters of their own, so
    they count only where one makes errors of PyTorch's or the program's warnings."""
    kinds = (UserWarning, FutureWarning, DeprecationWarning, RuntimeWarning)
    errors = tuple(it[2] for it in warnings.filters if it[0] == "error")
    homes = (getattr(sys.modules.get(it.__module__), "__file__", None) for it in errors)
    counts = any(issubclass(it, errors) for it in kinds)
    counts |= any(map(layers.is_of_program, filter(None, homes)))
    return repr(warnings.filters) if counts else ""


def may_hold_passes(title: str) -> bool:
    return title.startswith(_MAY_HOLD_PASSES)


def shows_in_aten(title: str) -> bool:
    """Whether a pass under this setting has run by the time that Inductor gets its graph."""
    return bool(_SHOWS_IN_ATEN.search(title))


def has_early_pass(options: Mapping[str, Any]) -> bool:
    return bool(setting(options, "pre_grad_custom_pass"))


def names_no_device() -> bool:
    """Whether code asks for the current device as it runs, and so serves every device of a host."""
    return bool(getattr(torch.compiler.config, "compile_on_one_rank", False))


@functools.cache
def _is_left_out(title: str, name: str) -> bool:
    if not _ANY_LEFT_OUT.fullmatch(name):
        return False
    reason = next(reason for reason, names in LEFT_OUT.items() if re.fullmatch(names, name))
    _log.logger.debug("%s is not in the key of stored code: %s", title, reason)
    return True


@functools.cache
def _configs() -> list[tuple[Any, list[tuple[str, str]]]]:
    found = []
    for module in MODULES:
        # An older release lacks some.
        with contextlib.suppress(ImportError):
            config = importlib.import_module(module)
            # A deprecated name stands for another or does nothing, and warns when it is read.
            entries = getattr(config, "_config", {}).items()
            names = (name for name, it in entries if not getattr(it, "deprecated", False))
            titles = ((name, f"{module}.{name}") for name in names)
            found.append((config, [it for it in titles if not _is_left_out(it[1], it[0])]))
    return found


@functools.cache
def flags() -> list[tuple[str, Any]]:
    """The flags in C++: all that can be both read and set, such as those of `torch.backends`."""
    found = []
    for name in dir(torch._C):
        flag = name.removeprefix("_get_")
        is_flag = flag.endswith("_enabled") or hasattr(torch._C, f"_set_{flag}")
        is_flag |= flag.startswith("deterministic_")
        if flag != name and is_flag and not _is_left_out(f"PyTorch's {flag}", flag):
            try:
                getattr(torch._C, name)()
            except TypeError:
                # It asks about a tensor or a mode.
                continue
            except RuntimeError:
                pass
            found.append((flag, getattr(torch._C, name)))
    return found


def current_device() -> int:
    """Dynamo traces `device="cuda"` to it. Asking must not start the device."""
    if not torch.accelerator.is_available():
        return 0
    module = torch.get_device_module(torch.accelerator.current_accelerator())
    is_started = getattr(module, "is_initialized", lambda: True)()
    return int(torch.accelerator.current_device_index()) if is_started else 0


def _settle_attention_order() -> None:
    """On some GPUs PyTorch reorders the attention kernels when it first chooses one. A trace does
    that and a load does not, so without this the order would depend on what ran before."""
    if torch.cuda.is_initialized():
        _choose_attention_once()


@functools.cache
def _choose_attention_once() -> None:
    # It has reordered them by the time that it finds none for so empty an input.
    with contextlib.suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.utils._python_dispatch._disable_current_modes():
            empty = torch.empty(0, 1, 1, 8, device="cuda")
            torch._fused_sdp_choice(empty, empty, empty)


def _libdevice(options: Mapping[str, Any]) -> str:
    """The library of GPU mathematics that Triton links in, unless it is the one that it ships."""
    path = os.environ.get("TRITON_LIBDEVICE_PATH")
    names = ("eager_numerics.use_pytorch_libdevice", "emulate_precision_casts")
    wants_toolkits = (setting(options, it) for it in names)
    if path is None and torch.cuda.is_initialized() and any(wants_toolkits):
        from torch.utils.cpp_extension import CUDA_HOME

        path = os.path.join(CUDA_HOME or "", "nvvm", "libdevice", "libdevice.10.bc")
    return _file_digest(path) if path else ""


@functools.lru_cache(maxsize=8)
def _file_digest(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return hashlib.blake2b(file.read(), digest_size=16).hexdigest()
    return ""
