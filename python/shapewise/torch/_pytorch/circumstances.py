"""The state of the process around a compile. For the releases that store frames."""

import json
import sys
from typing import Any

import torch
import torch._dynamo
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo import convert_frame, utils

from . import configuration, ranks, state
from .dynamo import CompileCall
from .frames import IS_2_16
from .options import setting
from .switches import suppresses_guards

_OVERRIDES = ("backend", "inductor_config", "dynamo_config")


def annotation() -> Any:
    return (
        torch.fx.traceback._get_current_annotation()
        if IS_2_16
        else torch.fx.traceback.get_current_meta().get("custom")
    )


def obstacle_to(call: CompileCall) -> str | None:
    """Why its frame can be neither loaded nor stored, whatever it does."""
    autograd, handler = torch._dynamo.compiled_autograd, torch._dynamo.callback_handler
    forbidding = sys.modules.get("torch.compiler._no_compile")
    overrides = (getattr(torch._dynamo.config, f"debug_{it}_override", "") for it in _OVERRIDES)
    name = getattr(call.backends[-1], "name", None)
    is_wrapped = setting(call.backend_options, "wrap_inductor_compiled_regions")
    sees_data = torch._functorch.config.fake_tensor_propagate_real_tensors
    bisector = sys.modules.get("torch._inductor.compiler_bisector")
    reasons = {
        "it is called under skip_data()": state.skips_data(),
        "the program has the tracer compute on real inputs": sees_data,
        "the program has forbidden compiles": forbidding and forbidding.is_compilation_forbidden(),
        "the compiler is being bisected": bisector and bisector.CompilerBisector.bisection_enabled,
        "the program has the minifier check each graph": torch._dynamo.config.repro_after,
        "the program overrides the backend for some graphs": any(overrides),
        "it is wrapped as a region with a name": is_wrapped and name,
        "the program filters its guards": call.arguments["hooks"].guard_filter_fn,
        "the program has callbacks on compiles": handler.start_callbacks or handler.end_callbacks,
        "the program suppresses the guards on sizes": suppresses_guards(),
        "the program overrides the use of CUDA graphs": utils._get_cudagraph_override(),
        "the program has a hook on bytecode": convert_frame._bytecode_hooks,
        "it is a graph of compiled autograd": autograd.in_compiled_autograd_region,
        "the program has turned guards on modules off": not torch._dynamo.config.guard_nn_modules,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def process_state() -> dict[str, Any]:
    """What the guards with no source expect, and what the guards on tensors are built under."""
    hooks = torch._functorch._aot_autograd.utils
    # Only C++ depends on the count of threads, and the graph's code says whether it has any.
    modes = json.loads(GlobalStateGuard().__getstate__()) | {"num_threads": None}
    named = {name: str(it) for name, it in state.global_state().items() if name != "threads"}
    return (
        named
        | _unkeyed_switches()
        | {
            "a setting of autocast or of precision": repr(modes),
            "error_on_graph_break": utils._get_error_on_graph_break(),
            "the dispatcher's state": [
                torch._C._dispatch_tls_local_include_set().raw_repr(),
                torch._C._dispatch_tls_local_exclude_set().raw_repr(),
                torch.autograd.forward_ad._current_level,
                torch._C._functorch.get_dynamic_layer_stack_depth(),
                hooks.saved_tensors_hooks_are_inlineable(hooks.top_saved_tensors_hooks()),
            ],
            "compiled autograd": torch._dynamo.compiled_autograd.compiled_autograd_enabled,
            "the hooks on saved tensors": "on" if hooks.top_saved_tensors_hooks() else "off",
            "the stack of function modes": [
                type(it) for it in utils.get_torch_function_mode_stack()
            ],
            "the current mesh": ranks.current_mesh(),
            "the graph's annotation": annotation(),
        }
    )


def switches() -> dict[str, Any]:
    """Those that compiled code may set only as it is compiled."""
    casts = {it: torch.get_autocast_dtype(it) for it in torch._C._autocast_supported_devices()}
    flags = dict(configuration.native_settings())
    # Dynamo sets this one for the length of a compile.
    flags.pop("PyTorch's torch_function_state", None)
    return _unkeyed_switches() | flags | casts


def _unkeyed_switches() -> dict[str, Any]:
    return {
        "the switch for saved tensors": torch._C._autograd._saved_tensors_hooks_is_enabled(),
        "the switch for requires_grad_()": torch._C._functorch.get_inplace_requires_grad_allowed(),
        "DTensor's tracker of random numbers": ranks.tracker_of_draws(),
    }
