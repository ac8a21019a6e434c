"""Makes a compiled frame again in another process. For the releases that store frames."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any

import torch
import torch._dynamo
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo import convert_frame, guards, output_graph, utils
from torch._dynamo.code_context import code_context
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._guards import Guard, GuardsSet

from . import circumstances, configuration
from .dynamo import CompileCall, Frame
from .frames import Guards, Wrappers
from .guards import RETIRED

_numbers = itertools.count()


def fresh_name(name: str) -> str:
    """Dynamo and its users tell what a global is for by how its name starts."""
    return f"{name}_stored_{next(_numbers)}"


def resume_function(frame: Frame, name: str, arguments: tuple[Any, ...]) -> Any:
    """The global through which the frame goes on after a graph break."""
    if type(code := arguments[1]) is CodeType:
        # It is that of a comprehension.
        torch._dynamo.eval_frame.skip_code(code)
    else:
        code = ContinueExecutionCache.lookup(frame.code, *arguments)
        if (module := code_context.get_context(frame.code).get("orig_graphmodule")) is not None:
            code_context.get_context(code)["orig_graphmodule"] = module
    scope: Any = frame.globals
    if code.co_freevars:
        # Dynamo would trace a function of ours that did this.
        return functools.partial(FunctionType, code, scope, name, None)
    return FunctionType(code, scope, name)


def graph_function(compiled: Callable[..., Any] | None, wrappers: Wrappers) -> Any:
    """The global through which the frame calls its graph."""
    graph = compiled or output_graph.noop_graph_call

    if wrappers.function_modes:
        graph = _under(utils.temporarily_clear_torch_function_mode_stack, graph)
    if wrappers.subclass_overrides:
        graph = _under(torch._C.DisableTorchFunctionSubclass, graph)
    return torch._dynamo.disable(graph)


def _under(context: Callable[[], Any], graph: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        with context():
            return graph(*arguments)

    return run


def install(
    call: CompileCall,
    code: CodeType,
    stored: Guards,
    installed: Mapping[str, Any],
    builtins: str,
    is_wanted: Callable[[Any], bool] | None = None,
    *,
    is_trial: bool = False,
) -> Any:
    """Builds the guards on the values that are there now, with `is_wanted` as one more. If the call
    passes them, this returns what Dynamo's compile would, and else `None`. A trial leaves no
    trace, and returns `True` in that place."""
    from torch._dynamo.types import GuardedCode, wrap_guarded_code
    from torch.fx.experimental.symbolic_shapes import _ShapeGuardsHelper
    from torch.utils._ordered_set import OrderedSet

    frame, named = call.frame, call.arguments
    rebuilt = [
        Guard(origin, functools.partial(make, **check.options) if check.options else make)
        for origin, checks in stored.checks.items()
        for check in checks
        for make in [getattr(guards.GuardBuilder, check.kind)]
    ]
    fields = output_graph.OutputGraphGuardsState.__dataclass_fields__
    newer = {
        "compile_on_one_rank": configuration.names_no_device(),
        "fx_annotation": circumstances.annotation(),
    }
    guarded = output_graph.OutputGraphGuardsState(
        local_scope=frame.locals,
        global_scope=frame.globals,
        torch_function_mode_stack=utils.get_torch_function_mode_stack(),
        guard_on_key_order=set(stored.ordered),
        input_source_to_sizes_strides=stored.layouts,
        dual_level=torch.autograd.forward_ad._current_level,
        functorch_layers=[],
        current_device=torch.utils._device.CURRENT_DEVICE,
        global_state_guard=GlobalStateGuard(),
        _guards=GuardsSet(OrderedSet(rebuilt)),
        _aotautograd_guards=stored.on_aliases,
        skip_guards_check=True,
        name_of_builtins_dict_key_in_fglobals=builtins,
        **{name: it for name, it in newer.items() if name in fields},
    )
    shapes = _ShapeGuardsHelper(stored.on_shapes)
    with contextlib.ExitStack() as undo:
        cleanups = [utils.CleanupHook.create(frame.globals, *it) for it in installed.items()]
        for cleanup in cleanups:
            undo.callback(cleanup)
        checker = guards.CheckFunctionManager(
            frame.code,
            output_graph.OutputGraphCommon(guarded),
            named["cache_entries"],
            named["hooks"].guard_fail_fn,
            shape_code_parts=guards.ShapeCodeParts(shapes, shapes, None, True, []),
        )
        if not checker.guard_manager.check(frame.locals):
            return None
        if is_trial:
            return True
        undo.pop_all()
    if is_wanted is not None:
        checker.guard_manager.root.add_lambda_guard(is_wanted, [RETIRED], None)
    utils.CleanupManager.instance[code] = cleanups
    utils.orig_code_map[code] = frame.code
    convert_frame.output_codes.add(code)
    region = f"Torch-Compiled Region: {named['compile_id']}"
    return wrap_guarded_code(GuardedCode(code, checker.guard_manager, named["compile_id"], region))
