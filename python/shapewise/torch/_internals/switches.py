"""The switches of PyTorch's that the remedies turn, and those that rule remedies out."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.source import UnspecializedBuiltinNNModuleSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import builder
from torch.utils import _config_module

from . import hints
from .dynamo import COUNTED_GRAPHS, missing_name, stores_frames
from .traced import name_of

INTEGERS = "the remedy for module integers"
WEIGHTS = "the remedy for weights"
ALLOWANCE = "the allowance past the recompile limit"
HINTS = "tuning for the traffic's sizes"
FRAMES = "loading stored code without tracing"
_NEEDED = {
    INTEGERS: {"torch._dynamo.variables.builder": ["is_int_specialization_case"]},
    WEIGHTS: {
        "torch._dynamo.variables.builder": [
            "_automatic_dynamic",
            "tensor_always_has_static_shape",
            "is_dynamic_source",
        ]
    },
    ALLOWANCE: {
        "torch._dynamo.cache_size": [f"CacheSizeRelevantForFrame.{COUNTED_GRAPHS}"],
        "torch._dynamo.config": ["recompile_limit", "fail_on_recompile_limit_hit"],
        "torch.utils._config_module": ["_UNSET_SENTINEL"],
    },
}
_WEIGHT_PARAMETERS = ["e", "tx", "source", "static_shapes"]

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


@functools.cache
def lacking() -> dict[str, str]:
    """Each feature that this release lacks a switch for, with the switch."""
    found = {remedy: name for remedy, names in _NEEDED.items() if (name := missing_name(names))}
    if WEIGHTS not in found:
        parameters = list(inspect.signature(builder._automatic_dynamic).parameters)
        if parameters[:4] != _WEIGHT_PARAMETERS:
            found[WEIGHTS] = "the parameters of torch._dynamo.variables.builder._automatic_dynamic"
    if name := hints.lacking():
        found[HINTS] = name
    if not stores_frames():
        found[FRAMES] = "the tracer of 2.16"
    return found


def hook_constants(
    *, integer: Callable[[str, int], bool], weight: Callable[[Any, str, Any], bool]
) -> None:
    """Asks, of each module integer and weight that Dynamo would keep constant, whether to treat it
    as any other input. A list of sources, `mark_static` and `specialize_int` are obeyed as ever."""
    if INTEGERS not in lacking():
        stock_integer = builder.is_int_specialization_case

        def is_int_specialization_case(value: Any, source: Any) -> Any:
            is_constant = stock_integer(value, source)
            is_attribute = is_constant and _is_of_ordinary_module(source)
            return is_constant and not (is_attribute and integer(name_of(source), value))

        builder.is_int_specialization_case = is_int_specialization_case

    if WEIGHTS not in lacking():
        stock_tensor = builder._automatic_dynamic

        @functools.wraps(stock_tensor)
        def _automatic_dynamic(
            e: Any, tx: Any, source: Any, static_shapes: bool, *args: Any, **kwargs: Any
        ) -> Any:
            if static_shapes and _is_weight(e, source) and weight(tx, name_of(source), e):
                static_shapes = False
            return stock_tensor(e, tx, source, static_shapes, *args, **kwargs)

        builder._automatic_dynamic = _automatic_dynamic


def _guard_source(source: Any) -> Any:
    # A method up to 2.9.
    return source.guard_source() if callable(source.guard_source) else source.guard_source


def _is_of_ordinary_module(source: Any) -> bool:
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


def _is_weight(tensor: Any, source: Any) -> bool:
    return bool(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not _guard_source(source).is_specialized_nn_module()
        and builder.tensor_always_has_static_shape(tensor, True, source)[0]
        and not builder.is_dynamic_source(name_of(source))
    )


def default_recompile_limit() -> int | None:
    """The limit, unless the program has chosen it or has asked for an error at it."""
    config = torch._dynamo.config
    if ALLOWANCE in lacking() or config.fail_on_recompile_limit_hit:
        return None
    chosen = config._config["recompile_limit"].user_override
    # A context variable in the newest releases.
    chosen = chosen.get() if isinstance(chosen, contextvars.ContextVar) else chosen
    return int(config.recompile_limit) if chosen is _config_module._UNSET_SENTINEL else None


def lockstep_setting(backend_options: dict[str, Any]) -> str | None:
    """The setting under which all ranks must compile alike, if there is one and this is a rank."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    for config, name in _LOCKSTEP if distributed.get_world_size() > 1 else ():
        if backend_options.get(name, name in config._config and getattr(config, name)):
            return name
    return None


def rules_out_symbols(backend_options: dict[str, Any]) -> bool:
    """Unbacked symbols lack guards, and freezing compiles a module's weights in."""
    is_freezing = backend_options.get("freezing", torch._inductor.config.freezing)
    return bool(is_freezing or torch._dynamo.config.automatic_dynamic_shapes_mark_as != "dynamic")
