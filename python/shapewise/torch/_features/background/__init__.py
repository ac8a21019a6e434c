"""`--background`: a call traces its graph and runs it uncompiled, while a worker builds it.

The worker gives what stored code keeps of a graph, so this is the one feature that builds on
another. Its modules name parts of the newest releases, and are imported late.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from .... import _log, _process
from ...._native import BuildState, note_build
from ..._model import compilation, sites
from ..._model.compilation import Code, Graph, Steps
from ..._pytorch import backend, dynamo, patching, threads
from ..._pytorch.patching import Feature, Original
from .. import stored_code

if TYPE_CHECKING:
    from ._deferred import Deferred
    from ._routes import Frame

# A build takes about this many times as long as its trace.
_BUILD_PER_TRACE = 5


def in_inductor(original: Original, wrapper: Any, module: Any, inputs: Any, **kwargs: Any) -> Any:
    """Takes the graphs of `torch.compile`'s default backend."""
    if not backend.is_default_backend(wrapper):
        return original(wrapper, module, inputs, **kwargs)
    inductor = backend.Inductor(wrapper, kwargs)
    return compile(module, inputs, inductor, lambda: original(wrapper, module, inputs, **kwargs))


def in_ddp(original: Original, optimizer: Any, module: Any, inputs: Any, **kwargs: Any) -> Any:
    """Takes a graph before DDP's optimizer cuts it, so that all pieces switch at once."""
    if (feature := _current()) is not None:
        buckets = optimizer.bucket_bytes_cap, optimizer.first_bucket_cap
        if (code := feature.defer_whole(module, inputs, kwargs, buckets)) is not None:
            return code
    return original(optimizer, module, inputs, **kwargs)


def compile(
    module: Any, inputs: Sequence[Any], inductor: backend.Inductor, build: Callable[[], Code]
) -> Code:
    feature = _current()
    return (feature and feature.defer(module, inputs, inductor)) or build()


def successor_for(call: dynamo.CompileCall) -> Any:
    """What Dynamo's compile gave earlier, if its graph has been built since and fits the call."""
    frame = Background.frames.get(call.frame_number)
    for it in frame.successors if frame else ():
        result, deferred = it
        if threads.fits(call, result) and deferred.load():
            frame.successors.remove(it)  # type: ignore[union-attr]
            threads.count_no_compile(call)
            return result
    return None


def _current() -> "Background | None":
    this = compilation.current()
    feature = None if this is None else this.feature(Background)
    return feature if feature is not None and feature.is_wanted else None


class Background(Steps):
    title = "building in the background"
    #: By Dynamo's number for the frame.
    frames: ClassVar[dict[int, "Frame"]] = {}
    is_wanted = False
    _deferred: "Deferred | None" = None
    # Why this try's graph is compiled in the caller.
    _obstacle: str | None = None

    @property
    def frame(self) -> "Frame":
        from ._routes import Frame

        return self.frames.setdefault(self.this.call.frame_number, Frame())

    def explain(self) -> None:
        this = self.this
        self.is_wanted = this.settings.background is not None and this.call.is_plain
        self.is_wanted &= patching.is_on(Feature.BACKGROUND)

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        self._deferred, self._start = None, time.perf_counter_ns()
        self._obstacle = self._of_frame = self._obstacle_to_frame() if self.is_wanted else None
        return contextlib.nullcontext()

    def plan(self, graph: Graph, module: Any) -> None:
        # A backend can have Dynamo start again, and then gets another graph.
        self._obstacle = self._of_frame

    def _obstacle_to_frame(self) -> str | None:
        from . import _exit, _queue

        this = self.this
        if not backend.name_of_backend(this.call.backends[-1]):
            return "its backend is not Inductor"
        if this.lockstep:
            return f"all ranks must compile alike under {this.lockstep}"
        if this.wants_same_results:
            return "the program asks for deterministic results"
        if this.settings.verifies_code:
            return "--verify-code compares whole compiles"
        if self.frame.obstacle:
            return self.frame.obstacle
        workers, exit_wait = this.settings.background or (1, 0.0)
        _queue.limit_workers(workers)
        _exit.prepare(exit_wait)
        (queue := _queue.of_process()).expect()
        return queue.obstacle

    def defer_whole(
        self, module: Any, inputs: Sequence[Any], keywords: Any, buckets: tuple[int, int]
    ) -> Code | None:
        wrapper = self.this.call.backends[-1]
        if self._obstacle is None and backend.name_of_backend(wrapper) != "inductor":
            self._obstacle = "static variants need the pieces that DDP cuts its graph into"
        if self._obstacle is not None:
            return None
        return self.defer(module, inputs, backend.Inductor(wrapper, keywords), buckets)

    def defer(
        self,
        module: Any,
        inputs: Sequence[Any],
        inductor: backend.Inductor,
        buckets: tuple[int, int] | None = None,
    ) -> Code | None:
        """`None` if the graph is to be compiled in the caller."""
        from ..._pytorch import checkpoints, shipping, tables, uncompiled
        from . import _requests, _routes
        from ._build import Build, Origin
        from ._deferred import Deferred
        from ._repeats import Repeats

        this, frame = self.this, self.frame
        if self._obstacle is not None or this.graph is None or self._deferred is not None:
            return None
        code, is_random = this.call.frame.code, uncompiled.draws_random_numbers(module)
        repeats = Repeats(
            (code.co_filename, code.co_name, code.co_firstlineno), is_random=is_random
        )
        is_pinned = any(it.is_pinned for it in list(frame.deferred))
        if repeats.must_be_compiled(checkpoints.around(), is_frame_pinned=is_pinned):
            self._obstacle = _routes.REPEATED
            return None
        has_variants = backend.name_of_backend(this.call.backends[-1]) == "shapewise"
        records = backend.records_device_graphs(inductor.options, sites.device_of(module))
        if (has_variants or records) and shipping.has_float_symbols(module):
            self._obstacle = "under variants or CUDA graphs, its floats must be settled by a trace"
            return None
        try:
            request, symbols = _requests.make(module, inputs, inductor, buckets)
        except shipping.CannotTravel as reason:
            self._obstacle = str(reason)
            return None
        numbers = this.call.frame_number, this.call.graph_number
        options = inductor.options | backend.options_for_loading(inductor.options)
        tables.copy_decompositions(options)
        stores_code = this.settings.reuses_code
        origin = Origin(this.session, this.function, this.title, numbers, options, stores_code)
        build = Build(origin, request, stored_code.longest_build(module, options))
        deferred = self._deferred = Deferred(module, build, symbols, repeats, frame.deferred)
        this.graph.later = _Later(deferred, backend.held_sources(module))
        this.graph.nanos = _BUILD_PER_TRACE * (time.perf_counter_ns() - self._start)
        return deferred

    def committed(self, result: Any) -> None:
        this = self.this
        if not (self.is_wanted and dynamo.has_code(result)):
            return
        from . import _queue
        from ._routes import Route

        frame, deferred = self.frame, self._deferred if this.graph or this.successor else None
        if self._obstacle is not None and this.graph and this.graph.built is not None:
            self._note_obstacle(self._obstacle)
        frame.obstacle = None
        if deferred is not None and this.successor is not None:
            Route(this.call, this.successor, frame, deferred)
            Route(this.call, result, frame, None).successor = deferred
            threads.offer(this.call, this.successor)
            frame.successors.append((this.successor, deferred))
        elif frame.deferred:
            Route(this.call, result, frame, deferred)
        if deferred is not None:
            for earlier in list(frame.deferred):
                if earlier is not deferred and sites.covers(deferred.layouts, earlier.layouts):
                    # If it still gets calls, the next of them asks for its build again.
                    earlier.build.is_dropped = earlier.build.outcome is None
            _queue.of_process().add(deferred.build)

    def _note_obstacle(self, reason: str) -> None:
        this = self.this
        _log.logger.info("%s is compiled in the caller, because %s", this.title, reason)
        numbers = this.call.frame_number, this.call.graph_number
        with _process.saving():
            note_build(this.session, numbers, BuildState.InCaller, reason, 0, 0)

    @classmethod
    def reset(cls) -> None:
        if cls.frames:
            from . import _queue

            cls.frames.clear()
            if (queue := _queue.running()) is not None:
                queue.clear()


class _Later:
    """What the other features see of a graph that is built in the background."""

    def __init__(self, deferred: "Deferred", held: list[Any]) -> None:
        self._deferred, self._held = deferred, held

    @property
    def is_built(self) -> bool:
        return self._deferred.is_built

    @property
    def product(self) -> compilation.Product | None:
        return self._deferred.product

    def start_variant(self, module: Any, inputs: Sequence[Any], inductor: Any) -> Any:
        return self._deferred.start_variant(module, inputs, inductor)

    def when_stored(self, take: Callable[[Any, list[str]], None]) -> None:
        held, symbols = self._held, self._deferred.symbols

        def pass_on(pieces: dict[str, stored_code.Piece], built: Any) -> None:
            take(stored_code.GraphCode(pieces, built.glue, held), symbols.in_frame(built.guards))

        self._deferred.build.when_stored.append(pass_on)
