"""Carries out what the cost rule decides: compiles variants, times calls, saves verdicts."""

import collections
import contextlib
import re
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ... import _autosave, _log, _process
from ..._native import CodeId, Dispatcher
from .. import _adapter
from .._internals import backend
from . import _environment, _timing
from ._graph import Graph, find_dimensions
from ._timing import Stopwatch

Shape = tuple[int, ...]

_SHORTAGE = re.compile(
    r"\[Errno \d+\]|MemoryError|TimeoutError|BrokenProcessPool|Killed signal|No space left"
    r"|[Oo]ut of memory|allocate memory"
)

_live: "weakref.WeakSet[_Dispatcher]" = weakref.WeakSet()


def compile_with_variants(
    module: Any, inputs: Sequence[Any], inductor: backend.Inductor
) -> Callable[..., Any]:
    """Compiles the generic graph now, since Inductor adds to Dynamo's guards as it goes."""
    function = _adapter.current_function()
    graph = None
    try:
        if function is not None and (dimensions := find_dimensions(module)):
            graph = Graph(module, dimensions, inductor)
    except Exception as error:
        _warn_of_no_variants(function, error)
    start = time.perf_counter_ns()
    generic = inductor.compile(module, inputs)
    compile_nanos = time.perf_counter_ns() - start
    if function is None or graph is None:
        return generic
    try:
        return _dispatcher(function, graph, generic, inductor, compile_nanos)
    except Exception as error:
        _warn_of_no_variants(function, error)
        return generic


def _dispatcher(
    function: CodeId,
    graph: Graph,
    generic: Callable[..., Any],
    inductor: backend.Inductor,
    compile_nanos: int,
) -> Callable[..., Any]:
    if not _timing.can_time(graph.device):
        _log.warn_once(f"calls on {graph.device} cannot be timed, so they get no static variants")
        return generic
    if graph.obstacle:
        _log.logger.info("%s gets no static variants: %s", function, graph.obstacle)
    session = _adapter.session()
    dispatcher = _Dispatcher(
        session,
        function,
        generic,
        fingerprint=graph.fingerprint,
        dimensions=[dimension.name for dimension in graph.dimensions],
        probes=[(dimension.position, dimension.read) for dimension in graph.dimensions],
        # No verdict is ever stored for an empty environment, so none is found.
        environment="" if graph.obstacle else _environment.describe(graph.device, inductor.options),
        operations=graph.operations,
        compile_nanos=compile_nanos,
        hot_after=_process.settings().hot_after,
        forbids_trials=bool(graph.obstacle or torch.are_deterministic_algorithms_enabled()),
        is_on_device=graph.device.type != "cpu",
        may_recompute=backend.saved_tensor_hooks if graph.needs_grad else None,
    )
    dispatcher.attach(function, graph)
    if hasattr(generic, "serialize"):
        # PyTorch's precompile saves what the backend returned.
        vars(dispatcher)["serialize"] = generic.serialize
    _live.add(dispatcher)
    _autosave.keep_saving(session)
    return dispatcher


class _Timed(NamedTuple):
    """A call whose time may not be known yet. Without an arm it is traffic, else a sample."""

    shape: Shape
    watches: list[Stopwatch]
    weight: int
    arm: int | None


class _Dispatcher(Dispatcher):
    def attach(self, function: CodeId, graph: Graph) -> None:
        self._function = function
        self._graph = graph
        # Makes one step of looking at the pins, choosing the code and adding a pin.
        self._lock = threading.RLock()
        # Activation checkpointing can recompute a call for as long as its unpack hook lives.
        self._pins: dict[Shape, weakref.WeakSet[Any]] = {}
        self._pins_at_sweep = 0
        self._is_pinned_for_good = False
        self._timed: collections.deque[_Timed] = collections.deque()

    def forked(self) -> None:
        self._lock = threading.RLock()
        self._timed.clear()
        _autosave.keep_saving(_process.session())

    def attend(self, shape: Shape, arguments: tuple[Any, ...], weight: int) -> Any:
        device = self._graph.device
        is_capturing = _timing.is_capturing(device)
        if not is_capturing:
            self.collect()
        hooks = backend.saved_tensor_hooks() if self._graph.needs_grad else None
        action, arm, code = self._choose(shape, arguments, hooks, is_capturing)
        # A recomputation is cut short, and its backward pass never runs.
        is_sample = action == "time" and not (hooks and backend.is_in_backward())
        if is_capturing or not (weight or is_sample):
            self.record(shape, 0)
            return code(*arguments)

        watch = Stopwatch(device)
        outputs = code(*arguments)
        watch.stop()
        timed = self._timed
        if weight:
            timed.append(_Timed(shape, [watch], weight, None))
        else:
            self.record(shape, 0)
        if is_sample:
            _timing.time_backward(
                outputs if isinstance(outputs, list | tuple) else [outputs],
                device,
                lambda more: timed.append(_Timed(shape, [watch, *more], 1, arm)),
            )
        self.collect()
        return outputs

    def collect(self, *, is_last: bool = False) -> None:
        """Hands over the times that are known by now, and saves the verdicts that they lead to."""
        verdicts = []
        with self._lock:
            while self._timed and all(watch.is_ready() for watch in self._timed[0].watches):
                shape, watches, weight, arm = self._timed.popleft()
                nanos = weight * sum(watch.nanos() for watch in watches)
                if arm is None:
                    self.record(shape, nanos)
                elif verdict := self.sample(shape, arm, nanos):
                    verdicts.append(verdict)
            if is_last:
                verdicts += self.conclude()
        for verdict in verdicts:
            _log.logger.info("%s: %s", self._function, verdict)
        if verdicts:
            _process.publish()

    def _choose(
        self, shape: Shape, arguments: tuple[Any, ...], hooks: Any, is_capturing: bool
    ) -> tuple[str, int, Callable[..., Any]]:
        may_compile = not is_capturing
        while True:
            with self._lock:
                action, arm = self._step(shape)
                if action == "compile" and not backend.is_compiling_allowed():
                    may_compile = False
                if not (may_compile and action.startswith("compile")):
                    if hooks:
                        self._pin(shape, hooks[1])
                    code = self.code(arm)
                    self.drop_losers()
                    return action, arm, code
            # While one thread compiles a variant for a trial, the others go on without it.
            may_compile = backend.compile_lock.acquire(blocking=action == "compile winner")
            if may_compile:
                try:
                    self._compile(shape, arguments)
                finally:
                    backend.compile_lock.release()

    def _step(self, shape: Shape) -> tuple[str, int]:
        has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_pinned = self._is_pinned_for_good or bool(self._pins.get(shape))
        return self.step(shape, is_pinned, has_peers)

    def _pin(self, shape: Shape, unpack_hook: Any) -> None:
        try:
            self._pins.setdefault(shape, weakref.WeakSet()).add(unpack_hook)
        except TypeError:
            self._is_pinned_for_good = True
        if len(self._pins) > 2 * self._pins_at_sweep + 16:
            self._pins = {shape: hooks for shape, hooks in self._pins.items() if hooks}
            self._pins_at_sweep = len(self._pins)

    def _compile(self, shape: Shape, arguments: tuple[Any, ...]) -> None:
        with self._lock:
            if not self._step(shape)[0].startswith("compile"):
                return
        _log.logger.info("%s: compiling a static variant for %s", self._function, list(shape))
        start = time.perf_counter_ns()
        try:
            variant = self._graph.compile_for(arguments)
        except Exception as error:
            self.failed(shape, time.perf_counter_ns() - start, _may_pass(error))
            _log.logger.debug("the compile failed", exc_info=True)
            _log.warn_once(
                f"the static variant of {self._function} for {list(shape)} does not compile "
                f"({_first_line(error)}); the generic graph stays in use",
                kind=f"variant of {self._function}",
            )
            _process.publish()
        else:
            self.compiled(shape, variant, time.perf_counter_ns() - start)


def _conclude() -> None:
    for dispatcher in list(_live):
        # A device that has failed refuses to be asked about its events.
        with contextlib.suppress(RuntimeError):
            dispatcher.collect(is_last=True)


def _warn_of_no_variants(function: CodeId | None, error: Exception) -> None:
    _log.logger.debug("the graph could not be read", exc_info=True)
    _log.warn_once(f"{function} gets no static variants ({_first_line(error)})", kind="no variants")


def _may_pass(error: Exception) -> bool:
    """Whether the machine was at fault, and not the graph. Inductor wraps causes in its text."""
    return isinstance(error, OSError | MemoryError) or bool(
        _SHORTAGE.search(_first_line(error) + str(error))
    )


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


_process.before_finish(_conclude)
