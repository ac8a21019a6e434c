"""A compiled frame as Dynamo leaves it.

What Dynamo assumes without a guard differs from release to release, so this is used only on those
whose tracer has been read for it.
"""

import collections
import dis
import functools
import gc
import re
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch._dynamo import exc, guards, output_graph, source
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._guards import Guard, Source
from torch.fx.experimental.symbolic_shapes import ShapeGuardPythonPrinter

from . import dynamo, patching
from .dynamo import Frame

AttributeSource, GlobalSource, TypeSource = (
    source.AttrSource,
    source.GlobalSource,
    source.TypeSource,
)
_SIZE = re.compile(r"\.(size|stride|storage_offset)\(")
_HANDED_ON = ("_checkpoint_context_fn", "_dynamo_bypassing_wrapper_fn")
IS_2_16 = patching.Releases(16, 16).hold_here()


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


class Traced:
    """A trace as far as it has got. Must be made while Dynamo still has it."""

    def __init__(self, translator: Any) -> None:
        output = translator.output
        self.codes: list[CodeType] = list(output.tracing_context.traced_code)
        self.installed: set[str] = set(output.installed_globals)
        self.builtins_name: str = output.name_of_builtins_dict_key_in_fglobals
        self.imports = {k: v for k, v in output.import_sources.items() if k not in self.installed}
        #: The globals that hold a module of Python's or one of its names, each with a source.
        self.of_library: dict[str, Source] = {}
        for name in (it for it in self.installed if it.startswith("___module_")):
            self._take_from_library(name, output.global_scope[name])
        self.wrappers = Wrappers(
            IS_2_16 and bool(output.torch_function_mode_stack),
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

    def _take_from_library(self, name: str, value: Any) -> None:
        """Before 2.16, Dynamo's bytecode gets `itertools`, `iter` and the like in this way."""
        is_module = isinstance(value, ModuleType)
        module = value.__name__ if is_module else value.__module__
        origin = GlobalSource(alias := f"__import_{module}")
        self.imports[alias] = module
        self.of_library[name] = origin if is_module else AttributeSource(origin, value.__name__)

    def keep_shape_guards(self, translator: Any, *, of_sizes: bool = True) -> None:
        """For a trace that has ended before Dynamo wrote them out."""
        shapes = translator.output.shape_env
        texts = [as_guard(it.expr, shapes) for it in shapes.guards]
        # It takes each dynamic size to be at least 2, with no guard of its own.
        least = ((it, bounds.lower) for it, bounds in shapes.var_to_range.items())
        texts += (
            f"{as_guard(it, shapes)} >= {lower}"
            for it, lower in least
            if it in shapes.var_to_sources and lower >= 2
        )
        self.guards.on_shapes.extend(it for it in texts if of_sizes or not _SIZE.search(it))

    def forget_sizes(self) -> None:
        for layout in self.guards.layouts.values():
            layout.update({name: [None] * len(it) for name, it in layout.items()})


def as_guard(expression: Any, shapes: Any) -> str:
    """In Python, with each symbol named by its source."""
    printer = ShapeGuardPythonPrinter({}, lambda it: it.name, shapes.var_to_sources)
    return str(printer.doprint(expression))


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
    found = output.user_objects.needs_pre_graph_store if IS_2_16 else output_graph.has_user_objects
    return bool(found())


def storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def globals_loaded(code: CodeType) -> set[str]:
    own = {it.argval for it in dis.get_instructions(code) if it.opname == "LOAD_GLOBAL"}
    return own.union(*(globals_loaded(it) for it in code.co_consts if isinstance(it, CodeType)))


def builtins_of(frame: Frame) -> Any:
    return output_graph.get_builtins_dict(frame.globals)


def only_takes_a_null(value: Any) -> bool:
    """Whether it is the function that Dynamo's bytecode calls to get one off the stack."""
    return type(value) is FunctionType and value.__qualname__.startswith("PyCodegen.pop_null.")


def is_idle(function: Any) -> bool:
    """Whether this is the global for a graph that does nothing, which no backend has seen."""
    idle = getattr(output_graph, "noop_graph_call", None)
    return torch._dynamo.eval_frame.innermost_fn(function) is idle
