"""Sees every Python function that runs during a trace. For the releases that store frames.

It is a profile function, since that misses nothing: neither a handler of Dynamo's that nobody has
read, nor a function of the user's that Dynamo runs in place of tracing it.
"""

import builtins
import contextlib
import dis
import functools
import gc
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ... import _log
from ..._native import Cure
from . import (
    acts,
    effects,
    kernels_run,
    layers,
    notes,
    observers,
    operands,
    operators,
    origins,
    replacements,
    subclasses,
)
from .modes import Modes
from .notes import NOTHING, Call, Trace
from .patching import Original

_TRACER = tuple(
    os.path.join(origins.TORCH, "_dynamo", name)
    for name in ("variables" + os.sep, "symbolic_convert.py")
)
# Whatever these call, and be it the user's code, has no bearing on the traced code.
_ASIDE = {"Logger._log", "_showwarnmsg", "updatecache", "getmodule", "find_spec"}
_ASIDE |= {"Module._named_members", "Module.named_parameters", "Module.named_buffers"}
_ASIDE |= {f"CompilationCallbackHandler.run_{it}_callbacks" for it in ("start", "end")}
_ASIDE |= {"OutputGraph.add_fqn_info_for_inlined_modules"}
_ASIDE |= {"get_and_maybe_log_recompilation_reasons"}
# Python calls these. From 3.14 the second makes annotations, which are conditions where read.
_UNASKED = ("__del__", "__annotate__")
_FOR_MESSAGES = ("__repr__", "__str__", "debug_repr")
# The tracer calls these for its own ends, as often as it likes.
_PROBES = ("__getattribute__", "__getattr__", "__hash__")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_RETURNS = {dis.opmap[it] for it in ("RETURN_VALUE", "RETURN_CONST") if it in dis.opmap}

Step = Callable[["_Watcher", FrameType], None]
# What to do when a function begins, by the address of its code, which `_kept` keeps from reuse.
_steps: dict[int, Step | None] = {}
_kept: list[CodeType] = []


class Closure(NamedTuple):
    """What a running frame shows of its function."""

    code: CodeType
    globals: dict[str, Any]
    free: dict[str, Any]


class _Watcher:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.thread, self.is_on = trace, threading.get_ident(), False
        # The frames whose ends are awaited, each with what to do then. While `aside` counts any,
        # nothing is looked at.
        self.awaited: list[tuple[FrameType | None, Callable[[Any], None] | None]] = [(None, None)]
        self.aside, self.runs_an_operator = 0, False
        self.seen: set[tuple[Any, ...]] = set()
        # These are part of the tracer, and the settings say what they can read.
        self.patches = {id(it.__code__) for _, it in replacements.tracer_patches()}
        self.hook = self._make_hook()

    @functools.cached_property
    def methods_of_tensors(self) -> set[int]:
        return subclasses.methods()

    def _make_hook(self) -> Callable[[FrameType, str, Any], None]:
        awaited, step_of = self.awaited, _steps.get

        def hook(frame: FrameType, event: str, result: Any) -> None:
            try:
                if event == "call":
                    step = step_of(id(frame.f_code), _first_step)
                    if step is not None and not self.aside:
                        step(self, frame)
                    elif step is _first_step and self.runs_an_operator:
                        _in_an_operator(self, frame)
                elif event == "return" and frame is awaited[-1][0]:
                    awaited.pop()[1](result)  # type: ignore[misc]
            except Exception:
                _log.logger.debug("a trace could not be watched", exc_info=True)
                self.trace.refuse_as("its trace could not be read", Cure.Unknown)

        return hook

    def start(self) -> None:
        if sys.getprofile() is None:
            self.is_on = True
            sys.setprofile(self.hook)
        else:
            self.trace.refuse_as("a Python profiler is running", Cure.TurnOff)

    def stop(self) -> bool:
        """Says whether it was on."""
        was_on, self.is_on = self.is_on, False
        if sys.getprofile() is self.hook:
            sys.setprofile(None)
        elif was_on:
            self.trace.refuse_as("a Python profiler was started", Cure.TurnOff)
        return was_on

    def look_away(self, frame: FrameType, then: Callable[[Any], None] = lambda _: None) -> None:
        def resume(result: Any) -> None:
            self.aside -= 1
            then(result)

        self.aside += 1
        self.awaited.append((frame, resume))

    def collecting(self, phase: str, _: Any) -> None:
        """The garbage collector runs finalizers wherever it happens to start."""
        if threading.get_ident() == self.thread:
            self.aside = self.aside + 1 if phase == "start" else max(self.aside - 1, 0)


class _Local(threading.local):
    watcher: _Watcher | None = None


_local = _Local()


@contextlib.contextmanager
def watching(trace: Trace) -> Iterator[None]:
    outer, watcher = _local.watcher, _Watcher(trace)
    _local.watcher = watcher
    gc.callbacks.append(watcher.collecting)
    watcher.start()
    try:
        yield
    finally:
        watcher.stop()
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(watcher.collecting)
        _local.watcher = outer
        # Its hook refers to it, and the cycle would keep the call's inputs alive.
        watcher.awaited.clear()
        vars(watcher).clear()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    watcher = _local.watcher
    was_on = watcher is not None and watcher.stop()
    try:
        yield
    finally:
        if watcher is not None and was_on:
            watcher.start()


def fold(original: Original, translator: Any, function: Any, *rest: Any) -> Any:
    """Dynamo calls a function under `assume_constant_result`, which may be one of Python's."""

    def noted(*args: Any, **kwargs: Any) -> Any:
        if (watcher := _local.watcher) is None:
            return function(*args, **kwargs)
        with paused():
            result, modes, trace = NOTHING, Modes.now(), watcher.trace
            try:
                result = trace.constants.result(function, args, kwargs)
            finally:
                trace.folded.append(Call(function, args, kwargs, result, "", modes))
            if fault := trace.constants.fault:
                trace.refuse(f"has a constant that {fault}")
            if not trace.is_in_known_modes():
                trace.refuse("has a constant inside a with block that a check could not enter")
        return result

    return original(translator, noted, *rest)


def _first_step(watcher: _Watcher, frame: FrameType) -> None:
    code = frame.f_code
    step = _step_for(code, frame.f_globals)
    # Code that is made at run time has no end of objects.
    if step is not _ran and (code.co_name != "<module>" and "<eval" not in code.co_filename):
        _steps[id(code)] = step
        _kept.append(code)
    if step is not None:
        step(watcher, frame)


def _step_for(code: CodeType, scope: dict[str, Any]) -> Step | None:
    path, name, module = code.co_filename, code.co_qualname, scope.get("__name__")
    if path.startswith("<") and not path.startswith("<frozen "):
        # What Dynamo evaluates, and what FX and `namedtuple` generate, reads only its arguments.
        is_generated = name == "<module>" or path.startswith(("<eval_with_key", "<lambdify"))
        if is_generated or str(module).startswith("namedtuple_"):
            return None
        path = str(scope.get("__file__"))
    if not origins.is_of_releases(path):
        if code is getattr(builtins.__import__, "__code__", None) or code.co_name in _UNASKED:
            return _Watcher.look_away
        return None if str(module).partition(".")[0] in origins.DEPENDENCIES else _ran
    is_tracer = path.startswith(_TRACER)
    if name in _ASIDE or (is_tracer and code.co_name in _FOR_MESSAGES):
        return _Watcher.look_away
    if name == "_find_and_load":
        return _importing
    if name == "CheckFunctionManager.__init__":
        return _finished
    if name == "run_node":
        return _computing
    if name in ("ABCMeta.__instancecheck__", "ABCMeta.__subclasscheck__"):
        return _judging
    first, last = observers.AT_START.get(name), observers.AT_END.get(name)
    if is_tracer and first is None:
        if (handler := acts.handler_in(code)) and (act := acts.objection_to(handler)):
            return lambda watcher, _: watcher.trace.refuse(act)
        if observers.takes_a_name(code):
            first = observers.looked_up
        elif code.co_name == "call_function":
            first = operands.called
    return functools.partial(_observe, first, last) if first or last else None


def _observe(first: Any, last: Any, watcher: _Watcher, frame: FrameType) -> None:
    trace = watcher.trace
    if first is not None:
        first(trace, frame.f_locals)
    if last is not None:
        watcher.awaited.append((frame, lambda result: last(trace, frame.f_locals, result)))


def _finished(watcher: _Watcher, _: FrameType) -> None:
    """The guards ask nothing that the tracer has not."""
    watcher.stop()


def _computing(watcher: _Watcher, frame: FrameType) -> None:
    """A custom operator's fake kernel is asked again in another way."""
    at, watcher.trace.has_computed = frame.f_locals, True
    if operators.is_custom(target := getattr(at.get("node"), "target", None)):
        if target not in watcher.trace.operators:
            watcher.trace.before_untraced(target)
        watcher.trace.operators.setdefault(target, {}).setdefault(Modes.now())
        watcher.trace.operands[at["node"]] = operators.layouts(at["args"], at["kwargs"])
        if operators.runs_its_body(at["args"], at["kwargs"]):
            watcher.trace.refuse(f"has the tracer run {target} on constants")
        watcher.runs_an_operator = True
        watcher.look_away(frame, lambda _: setattr(watcher, "runs_an_operator", False))


def _in_an_operator(watcher: _Watcher, frame: FrameType) -> None:
    """For the kernels that PyTorch does not hand out."""
    is_programs = layers.is_of_program(frame.f_code.co_filename)
    if is_programs and (key := kernels_run.key_of(frame)) not in watcher.seen:
        watcher.seen.add(key)
        for it in kernels_run.code_behind(frame):
            watcher.trace.before_untraced(it)


def _judging(watcher: _Watcher, frame: FrameType) -> None:
    if frame.f_back is not None and frame.f_back.f_code.co_filename.startswith(_TRACER):
        observers.judged(watcher.trace, frame.f_locals)


def _importing(watcher: _Watcher, frame: FrameType) -> None:
    caller, name = frame.f_back, frame.f_locals["name"]
    while caller is not None and caller.f_code.co_filename.startswith("<frozen importlib"):
        caller = caller.f_back
    watcher.look_away(frame)
    if caller is not None and caller.f_code.co_name == "IMPORT_NAME" and name not in sys.modules:
        watcher.trace.before_import(watcher.trace, caller.f_locals["self"], name)


def _ran(watcher: _Watcher, frame: FrameType) -> None:
    """Code of the user's begins. It will be called again, so what it calls does not matter."""
    code, at, trace = frame.f_code, frame.f_locals, watcher.trace
    if id(code) in watcher.patches:
        return None
    if id(code) in watcher.methods_of_tensors:
        # A question covers all that the class can read.
        if code.co_argcount:
            first = at[code.co_varnames[0]]
            trace.before_untraced(first if issubclass(type(first), type) else type(first))
        return watcher.look_away(frame)
    if code.co_flags & _RESUMABLE:
        trace.refuse(f"has the tracer run the generator {code.co_qualname}")
        return watcher.look_away(frame)
    names = iter(code.co_varnames)
    args = tuple(at[next(names)] for _ in range(code.co_argcount))
    kwargs = {name: at[name] for _ in range(code.co_kwonlyargcount) for name in [next(names)]}
    args += at[next(names)] if code.co_flags & inspect.CO_VARARGS else ()
    kwargs |= at[next(names)] if code.co_flags & inspect.CO_VARKEYWORDS else {}
    free = {name: at[name] for name in code.co_freevars if name in at}
    values = (*args, *kwargs.values(), *free.values())
    modes = Modes.now()
    key = (id(code), modes, *kwargs, *(it if type(it) is str else id(it) for it in values))
    # A signal's handler gets the frame that it interrupts.
    if key in watcher.seen or any(type(it) is FrameType for it in args):
        return watcher.look_away(frame)
    watcher.seen.add(key)
    function, where, name = Closure(code, frame.f_globals, free), notes.where(), code.co_qualname

    def ended(result: Any) -> None:
        result = result if code.co_code[frame.f_lasti] in _RETURNS else NOTHING
        if result is NOTHING and code.co_name not in _PROBES:
            trace.refuse(f"has the tracer run {name}, which raises")
        trace.calls.append(Call(function, args, kwargs, result, where, modes))

    if code.co_name not in _PROBES:
        effects.follow(frame, lambda: trace.refuse(f"has the tracer run {name}, which writes"))
    return watcher.look_away(frame, ended)
