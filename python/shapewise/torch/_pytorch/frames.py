"""A compiled frame as Dynamo leaves it, and making one again in another process.

What Dynamo assumes without a guard differs from release to release, so this is used only on those
whose tracer has been read for it.
"""

import collections
import contextlib
import dis
import functools
import gc
import itertools
import json
import re
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo import convert_frame, exc, guards, output_graph, source, utils
from torch._dynamo.code_context import code_context
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._guards import Guard, GuardsSet, Source
from torch.fx.experimental.symbolic_shapes import ShapeGuardPythonPrinter

from . import configuration, dynamo, patching, state
from .dynamo import CompileCall, Frame
from .guards import RETIRED

AttributeSource, GlobalSource, TypeSource = (
    source.AttrSource,
    source.GlobalSource,
    source.TypeSource,
)
_SIZE = re.compile(r"\.(size|stride|storage_offset)\(")
_HANDED_ON = ("_checkpoint_context_fn", "_dynamo_bypassing_wrapper_fn")
_OVERRIDES = ("backend", "inductor_config", "dynamo_config")
_IS_2_16 = patching.Releases(16, 16).hold_here()


class Check(NamedTuple):
    """One of Dynamo's guards, less the value that it expects."""

    kind: str
    options: dict[str, Any]

    @classmethod
    def of(cls, guard: Guard) -> "Check":
        options = dict(getattr(guard.create_fn, "keywords", {}))
        # The guard finds the tensor at its source.
        options.pop("value", None)
        return cls(guard.create_fn_name(), options)


class Guards(NamedTuple):
    checks: dict[Source, list[Check]]
    # Each tensor's sizes and strides, with `None` for a symbol.
    layouts: dict[Source, dict[str, Any]]
    ordered: list[Source]
    on_shapes: list[str]
    on_aliases: list[Any]
    # Those that Dynamo has left out, and that are conditions all the same.
    implied: dict[Source, list[Check]]

    def on(self, origin: Source) -> list[Check]:
        return self.checks.get(origin, []) + self.implied.get(origin, [])

    def pins_object(self, origin: Source | None) -> bool:
        """Whether a call passes only if the source has the very object that it has now."""
        return any(it.kind == "ID_MATCH" for it in self.checks.get(origin, ()))


class Wrappers(NamedTuple):
    """What Dynamo turns off round a graph, because it has traced that into the graph."""

    function_modes: bool
    subclass_overrides: bool


class Skip(NamedTuple):
    """Dynamo's decision to run a function uncompiled for the rest of the process."""

    # What it does with the function's frames, and with those that they call.
    actions: tuple[int, int]
    applies_to_code: bool

    @classmethod
    def of(cls, translator: Any, error: BaseException) -> "Skip | None":
        given_up = dynamo.given_up(error)
        if translator.one_graph or translator.error_on_graph_break:
            return None
        if given_up is None and type(error) is not exc.SkipFrame:
            return None
        strategy = getattr(error, "frame_exec_strategy", None) if given_up else None
        strategy = strategy or ConvertFrameReturn().frame_exec_strategy
        actions = int(strategy.cur_action), int(strategy.recursive_action)
        return cls(actions, getattr(error, "apply_to_code", True))

    def result(self) -> Any:
        """What Dynamo's compile would return."""
        strategy = FrameExecStrategy(*map(FrameAction, self.actions))
        return ConvertFrameReturn(strategy, self.applies_to_code)


def error_in_tracing(error: BaseException) -> str | None:
    """The type of an error that ends a trace for good, unless the backend has raised it."""
    is_passing = isinstance(error, exc.RestartAnalysis) or dynamo.backend_failure(error)
    return None if is_passing else type(error).__name__


def code_in(result: Any) -> CodeType | None:
    return getattr(getattr(result, "guarded_code", None), "code", None)


def handed_on(module: Any) -> list[Any]:
    """The functions that a graph has for AOTAutograd to run, such as the one that chooses what a
    checkpoint saves, and all that each is bound to."""
    notes = (getattr(it, "meta", {}) for it in module.modules())
    found = [it[name] for it in notes for name in _HANDED_ON if name in it]
    seen: dict[int, Any] = {}
    for it in found:
        if id(it) not in seen:
            seen[id(it)] = it
            if type(it) is functools.partial:
                found += [it.func, it.args, it.keywords]
            elif type(it) is MethodType:
                found += [it.__func__, it.__self__]
            elif issubclass(type(it), tuple | list | set | frozenset | dict | collections.deque):
                found += gc.get_referents(it)
    return list(seen.values())


_numbers = itertools.count()


class Traced:
    """A trace as far as it has got. Must be made while Dynamo still has it."""

    def __init__(self, translator: Any) -> None:
        output = translator.output
        self.codes: list[CodeType] = list(output.tracing_context.traced_code)
        self.installed: set[str] = set(output.installed_globals)
        self.builtins_name: str = output.name_of_builtins_dict_key_in_fglobals
        self.imports = {k: v for k, v in output.import_sources.items() if k not in self.installed}
        self.wrappers = Wrappers(
            _IS_2_16 and bool(output.torch_function_mode_stack),
            output.torch_function_subclass_inlined,
        )
        self.obstacle = _obstacle_in(output)
        layouts = {
            origin: {
                name: guards.convert_to_concrete_values(it[name]) for name in ("size", "stride")
            }
            for origin, it in output.input_source_to_sizes_strides.items()
        }
        self.sizes = {
            origin.name: repr([tuple(it["size"]), tuple(it["stride"])])
            for origin, it in output.input_source_to_sizes_strides.items()
        }
        ordered = sorted(output.guard_on_key_order, key=lambda origin: origin.name)
        self.guards = Guards({}, layouts, ordered, [], list(output.aotautograd_guards), {})
        for guard in sorted(output.guards, key=Guard.sort_key):
            check = Check.of(guard)
            if getattr(guard.create_fn, "args", ()):
                self.obstacle = f"its guard {check.kind} has arguments that are not understood"
            if check.kind == "SHAPE_ENV":
                self.guards.on_shapes.extend(guard.code_list or ())
            self.guards.checks.setdefault(guard.originating_source, []).append(check)

    def keep_shape_guards(self, translator: Any, *, of_sizes: bool = True) -> None:
        """For a trace that has ended before Dynamo wrote them out."""
        shapes = translator.output.shape_env
        printer = ShapeGuardPythonPrinter({}, lambda it: it.name, shapes.var_to_sources)
        texts = (printer.doprint(it.expr) for it in shapes.guards)
        self.guards.on_shapes.extend(it for it in texts if of_sizes or not _SIZE.search(it))

    def forget_sizes(self) -> None:
        for layout in self.guards.layouts.values():
            layout.update({name: [None] * len(it) for name, it in layout.items()})


def _obstacle_in(output: Any) -> str | None:
    reasons = {
        "it is traced inside a transform of torch.func": output.functorch_layers,
        "it has hooks that need compiled autograd": output.backward_state,
        "it has hooks on saved tensors": output.saved_tensors_hooks_subgraph_names,
        "it passes objects such as streams on": _has_user_objects(output),
        "it has specializations that are compiled later": output.shape_env.specializations,
        "it sets the data of an input that has a dynamic size": _has_unguarded_symbols(output),
        "it overrides the use of CUDA graphs": output.cudagraph_annotation,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _has_unguarded_symbols(output: Any) -> bool:
    """Dynamo writes guards on the symbols of only those tensors that it still tracks."""
    tracked = {it.source for it in output.tracked_fakes}
    layouts = output.input_source_to_sizes_strides.items()
    untracked = (it for origin, it in layouts if not _is_within(origin, tracked))
    return any(type(n) is not int for it in untracked for n in (*it["size"], *it["stride"]))


def _is_within(origin: Any, origins: set[Source]) -> bool:
    return origin in origins or (hasattr(origin, "base") and _is_within(origin.base, origins))


def _has_user_objects(output: Any) -> bool:
    found = output.user_objects.needs_pre_graph_store if _IS_2_16 else output_graph.has_user_objects
    return bool(found())


def _annotation() -> Any:
    return (
        torch.fx.traceback._get_current_annotation()
        if _IS_2_16
        else torch.fx.traceback.get_current_meta().get("custom")
    )


def obstacle_to(call: CompileCall) -> str | None:
    autograd, handler = torch._dynamo.compiled_autograd, torch._dynamo.callback_handler
    forbidding = sys.modules.get("torch.compiler._no_compile")
    overrides = (getattr(torch._dynamo.config, f"debug_{it}_override", "") for it in _OVERRIDES)
    wraps, name = "wrap_inductor_compiled_regions", getattr(call.backends[-1], "name", None)
    is_wrapped = call.backend_options.get(wraps, getattr(torch._inductor.config, wraps, False))
    sees_data = torch._functorch.config.fake_tensor_propagate_real_tensors
    bisector = sys.modules.get("torch._inductor.compiler_bisector")
    reasons = {
        "it is called under skip_data()": state.skips_data(),
        "the program has the tracer compute on real inputs": sees_data,
        "the program has forbidden compiles": forbidding and forbidding.is_compilation_forbidden(),
        "the compiler is being bisected": bisector and bisector.CompilerBisector.bisection_enabled,
        "the program overrides the backend for some graphs": any(overrides),
        "it is wrapped as a region with a name": is_wrapped and name,
        "the program filters its guards": call.arguments["hooks"].guard_filter_fn,
        "the program has callbacks on compiles": handler.start_callbacks or handler.end_callbacks,
        "the program has a hook on bytecode": convert_frame._bytecode_hooks,
        "it is a graph of compiled autograd": autograd.in_compiled_autograd_region,
        "the program has turned guards on modules off": not torch._dynamo.config.guard_nn_modules,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def globals_loaded(code: CodeType) -> set[str]:
    own = {it.argval for it in dis.get_instructions(code) if it.opname == "LOAD_GLOBAL"}
    return own.union(*(globals_loaded(it) for it in code.co_consts if isinstance(it, CodeType)))


def process_state() -> dict[str, Any]:
    """What the guards with no source expect, and what the guards on tensors are built under."""
    hooks = torch._functorch._aot_autograd.utils
    # Only C++ depends on the count of threads, and the graph's code says whether it has any.
    modes = json.loads(GlobalStateGuard().__getstate__()) | {"num_threads": None}
    named = {name: str(it) for name, it in state.global_state().items() if name != "threads"}
    return named | {
        "a setting of autocast or of precision": repr(modes),
        "error_on_graph_break": utils._get_error_on_graph_break(),
        "the dispatcher's state": [
            torch._C._dispatch_tls_local_include_set().raw_repr(),
            torch._C._dispatch_tls_local_exclude_set().raw_repr(),
            torch.autograd.forward_ad._current_level,
            torch._C._functorch.get_dynamic_layer_stack_depth(),
            hooks.saved_tensors_hooks_are_inlineable(hooks.top_saved_tensors_hooks()),
        ],
        "the hooks on saved tensors": "on" if hooks.top_saved_tensors_hooks() else "off",
        "the stack of function modes": [type(it) for it in utils.get_torch_function_mode_stack()],
        "the graph's annotation": _annotation(),
    }


def switches() -> list[bool]:
    """Those that compiled code may set only as it is compiled."""
    return [
        torch._C._autograd._saved_tensors_hooks_is_enabled(),
        torch._C._functorch.get_inplace_requires_grad_allowed(),
    ]


def fresh_name(name: str) -> str:
    """Dynamo and its users tell what a global is for by how its name starts."""
    return f"{name}_stored_{next(_numbers)}"


def builtins_of(frame: Frame) -> Any:
    return output_graph.get_builtins_dict(frame.globals)


def resume_function(frame: Frame, name: str, arguments: tuple[Any, ...]) -> Any:
    """The global through which the frame goes on after a graph break."""
    code = ContinueExecutionCache.lookup(frame.code, *arguments)
    if (module := code_context.get_context(frame.code).get("orig_graphmodule")) is not None:
        code_context.get_context(code)["orig_graphmodule"] = module
    scope: Any = frame.globals
    if code.co_freevars:
        # Dynamo would trace a function of ours that did this.
        return functools.partial(FunctionType, code, scope, name, None)
    return FunctionType(code, scope, name)


def is_idle(function: Any) -> bool:
    """Whether this is the global for a graph that does nothing, which no backend has seen."""
    idle = getattr(output_graph, "noop_graph_call", None)
    return torch._dynamo.eval_frame.innermost_fn(function) is idle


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
    newer = {"compile_on_one_rank": configuration.names_no_device(), "fx_annotation": _annotation()}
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
