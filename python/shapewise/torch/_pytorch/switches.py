"""The switches of PyTorch's that the remedies turn, and those that rule remedies out."""

from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
import torch.fx.experimental._config
from torch._dynamo.source import UnspecializedBuiltinNNModuleSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import builder
from torch.fx.experimental.symbolic_shapes import TLS

from . import patching, settings
from .options import setting
from .traced import name_of

# Under these, compiling calls collectives or reorders them. Those that a release lacks are off.
_LOCKSTEP = (
    (torch._dynamo.config, "enable_compiler_collectives"),
    (torch._functorch.config, "_sync_decision_cross_ranks"),
    (torch._functorch.config, "_sync_cache_decision_cross_ranks"),
    (torch._functorch.config, "_broadcast_rank0_decision"),
    (torch._inductor.config, "distributed_max_autotune_gemm"),
    (torch._inductor.config, "reorder_for_compute_comm_overlap"),
    (torch._inductor.config, "aten_distributed_optimizations.enable_overlap_scheduling"),
    (torch._inductor.config, "aten_distributed_optimizations.spmd_check"),
)


def _guard_source(source: Any) -> Any:
    # A method up to 2.9.
    return source.guard_source() if callable(source.guard_source) else source.guard_source


def is_of_ordinary_module(source: Any) -> bool:
    """Not of one whose class is marked static, to which Dynamo gives the source of a built-in."""
    kind = _guard_source(source)
    if not kind.is_unspecialized_builtin_nn_module():
        return bool(kind.is_unspecialized_nn_module())
    while source is not None and not isinstance(source, UnspecializedBuiltinNNModuleSource):
        source = getattr(source, "base", None)
    output = InstructionTranslator.current_tx().output
    try:
        module = eval(name_of(source), {"L": output.local_scope, "G": output.global_scope})
    except Exception:
        return False
    return not getattr(type(module), "_dynamo_marked_static", False)


def is_weight(tensor: Any, source: Any) -> bool:
    return bool(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and all(type(size) is int for size in tensor.shape)
        and not _guard_source(source).is_specialized_nn_module()
        and builder.tensor_always_has_static_shape(tensor, True, source)[0]
        and not builder.is_dynamic_source(name_of(source))
    )


def default_recompile_limit() -> int | None:
    """The limit, unless the program has chosen it or has asked for an error at it."""
    config = torch._dynamo.config
    if not patching.is_on(patching.Feature.ALLOWANCE) or config.fail_on_recompile_limit_hit:
        return None
    return None if settings.is_chosen(config, "recompile_limit") else int(config.recompile_limit)


def lockstep_setting(backend_options: dict[str, Any]) -> str | None:
    """The setting under which all ranks must compile alike, if there is one and this is a rank."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    for config, name in _LOCKSTEP if distributed.get_world_size() > 1 else ():
        if backend_options.get(name, name in config._config and getattr(config, name)):
            return name
    return None


def wants_device_graphs(backend: Any, backend_options: dict[str, Any]) -> bool:
    """CUDA graphs record once for each value of an integer input."""
    is_on = setting(backend_options, "triton.cudagraphs")
    return bool(is_on or getattr(backend, "compiler_name", None) == "cudagraphs")


def rules_out_symbols(backend_options: dict[str, Any]) -> bool:
    """Freezing compiles a module's weights in."""
    return bool(setting(backend_options, "freezing")) or leaves_symbols_unguarded()


def leaves_symbols_unguarded() -> bool:
    """Whether the tracer may assume a thing of a symbol, or assert it, where it would guard it."""
    config = torch._dynamo.config
    return bool(
        config.automatic_dynamic_shapes_mark_as != "dynamic"
        or config.prefer_deferred_runtime_asserts_over_guards
        or torch.fx.experimental._config.backed_size_oblivious
        or suppresses_guards()
    )


def suppresses_guards() -> bool:
    return bool(getattr(TLS, "suppress_guards", False))
