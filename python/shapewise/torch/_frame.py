"""One compile of one frame: tells the session why it happens and what comes of it, loads stored
code in its place if there is any, and applies the remedies and retries that the session asks
for."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .. import _log, _process
from .._native import Compile, FrameStateSizeEntry, Miss
from . import _causes, _identity, _subject
from ._graph_compile import GraphCompile
from ._internals import autograd, backend, dynamo, guards, switches, traced
from ._scope import Scope

if TYPE_CHECKING:
    from ._reuse import Reuse

# The files that each frame's graphs went through, by Dynamo's number for the frame.
_traced_files: collections.defaultdict[int, set[str]] = collections.defaultdict(set)


def start_afresh() -> None:
    _traced_files.clear()


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """A release that has changed what we read costs detail in the record, and never the compile."""
    try:
        yield
    except Exception as error:
        _log.logger.debug("a compile could not be read", exc_info=True)
        message = f"the record of compiles lacks detail: {type(error).__name__}: {error}"
        _log.warn_once(message, kind="record")


class FrameCompile:
    def __init__(self, call: dynamo.CompileCall, scope: Scope, compile: Compile) -> None:
        self._call, self._scope, self._compile = call, scope, compile
        self._title = scope.code.co_name
        self._lockstep: str | None = None
        self._limit: int | None = None
        # Where the sources that a remedy made symbols are among the graph's inputs.
        self._watched: list[int] = []
        self.reuse: Reuse | None = None
        self._graph: GraphCompile | None = None
        self._wants_same_results = False
        # Set once the backend has failed under a hint, or at what is compiled only to be stored.
        self._is_plain = False

    def run(self) -> Any:
        with recording():
            self._begin()
        self._discount()
        if self.reuse is not None and (result := self.reuse.load()) is not None:
            with _process.saving():
                self._compile.succeeded()
            return result
        failure = None
        while True:
            self._graph = None
            try:
                with (
                    dynamo.reusing_collective(dynamo.collective_of(self._scope.translator)),
                    self.reuse.tracing() if self.reuse else contextlib.nullcontext(),
                ):
                    result = self._call()
            except Exception as error:
                cause = dynamo.backend_failure(error)
                if cause is not None and not self._is_plain and self._has_meddled():
                    self._is_plain = True
                    continue
                retry = self._retry_after(error, is_in_backend=cause is not None)
                if retry == "no":
                    raise
                if retry == "with less":
                    cause = cause or error
                    failure = failure or f"{type(cause).__name__}: {cause}".splitlines()[0]
            else:
                if not self._compile._has_regressed() or self._compile._failed("tracing") == "no":
                    break
            self._discount()
        if failure is not None:
            _log.warn_once(
                f"{self._title} does not compile with what the profile made dynamic ({failure}); "
                "it was compiled without that, as it will be until it is edited or forgotten"
            )
        if self.reuse is not None:
            self.reuse.save(result, self._graph)
        self._watch(result)
        with _process.saving():
            self._compile.succeeded()
        return result

    def _begin(self) -> None:
        call, subject = self._call, _subject.subject_of(self._call.frame)
        self._title = subject.titles[0]
        is_automatic, options = dynamo.is_automatic_dynamic_on(), call.backend_options
        self._lockstep = switches.lockstep_setting(options)
        self._wants_same_results = backend.wants_same_results(options)
        settings, is_ordinary = _process.settings(), not (call.is_export or call.is_saved)
        may_remedy = is_automatic and not self._lockstep and not call.is_export
        limit = switches.default_recompile_limit() if may_remedy else None
        misses = [self._miss(failure, subject) for failure in guards.failures(call.arguments)]
        with _process.saving():
            self._compile._in_frame(
                keys=(call.frame_number, call.graph_number, subject.instance),
                freed=_subject.take_freed(),
                misses=misses,
                names=(*subject.titles, subject.wrapped_place),
                is_automatic=is_automatic,
                may_use_symbols=may_remedy and not switches.rules_out_symbols(options),
                graphs_left=call.graphs_left,
                lockstep_setting=self._lockstep,
                is_evidence=settings.counts_traffic
                and is_ordinary
                and not (self._lockstep or self._wants_same_results),
                forbids_expiry=bool(self._lockstep or not settings.counts_traffic),
            )
        self._limit = limit
        if settings.reuses_code and is_ordinary and not self._lockstep:
            from ._reuse import Reuse

            self.reuse = Reuse(call, self._scope, self._compile, self._wants_same_results)

    def _discount(self) -> None:
        graphs = self._call.counted_graphs
        self._call.discount(self._compile._uncounted_graphs(graphs, self._limit))

    def _has_meddled(self) -> bool:
        was_steered = self._graph is not None and self._graph.was_steered
        return was_steered or (self.reuse is not None and self.reuse.has_hurried_backward)

    def _miss(self, failure: guards.Failure, subject: _subject.Subject) -> Miss:
        cause = _causes.read(failure)
        files = _traced_files[self._call.frame_number]
        line = _causes.users_line(failure.stack, failure.text, files) or _causes.calling_line()
        return Miss(
            failure.graph,
            failure.guards_passed,
            cause._replace(source=_identity.text(cause.source)),
            line and (_identity.text(line[0]), line[1]),
            bool(subject.instance) and cause.source.startswith(subject.instance_source),
        )

    def _retry_after(self, error: Exception, *, is_in_backend: bool) -> str:
        outcome = self._call.outcome(error)
        stage = "tracing" if not is_in_backend else "lockstep" if self._lockstep else "backend"
        retry = self._compile._failed(stage)
        if retry == "no":
            with _process.saving():
                self._compile._give_up(
                    outcome, type(dynamo.backend_failure(error) or error).__name__
                )
        return retry

    def count_graph(self) -> None:
        self._compile._count_graph()

    def wants_integer(self, source: str, value: int) -> bool:
        with recording():
            return self._compile._observe_constant(source, FrameStateSizeEntry.scalar(value))
        return False

    def wants_weight(self, source: str, tensor: Any) -> bool:
        with recording():
            sizes = tensor.shape
            if all(type(size) is int for size in sizes):
                entry = FrameStateSizeEntry.tensor(sizes, tensor.stride())
                return self._compile._observe_constant(source, entry)
        return False

    def compile_graph(self, graph: Any, compile: Callable[[], Any]) -> Any:
        self._watched = []
        self._scope.read_guards()
        may_count = not (self._call.is_export or self._call.is_saved)
        self._graph = this = GraphCompile(self._compile, self._compile._function(), may_count)
        with contextlib.ExitStack() as stack:
            with recording():
                may_hint = not (self._is_plain or self._lockstep or self._call.is_export)
                this.prepare(graph, may_hint=may_hint, is_frozen=self._wants_same_results)
                if remedied := self._compile._remedied():
                    positions = traced.input_positions(graph)
                    self._watched = [positions[it] for it in remedied if it in positions]
                if self._compile._has_remedy():
                    # A failure of the backward pass must show while the compile can be retried.
                    autograd.allow_retained_graphs()
                    stack.enter_context(backend.backward_at_once())
            if self.reuse is not None:
                stack.enter_context(self.reuse.compiling(may_hurry=not self._is_plain))
            compiled = this.run(compile)
        if self.reuse is not None:
            self.reuse.take_code(compiled)
        with recording():
            return this.counted(compiled)
        return compiled

    def read_trace(self) -> None:
        """Must follow a compile's success, while Dynamo still has the trace."""
        if (translator := self._scope.translator) is None:
            return
        with recording():
            files = _traced_files[self._call.frame_number]
            files |= traced.files(translator)
            symbols = [
                (_identity.text(source), dimension, pin and _place(pin, files))
                for source, dimension, pin in traced.symbols(translator)
            ]
            self._compile._set_symbols(symbols, traced.is_whole(translator))
            if self.reuse is not None:
                self.reuse.take_trace(translator, symbols, traced.is_whole(translator))

    def _watch(self, result: Any) -> None:
        """Has the graph's calls say how many values its symbols take, to tell whether they pay."""
        name, scope = traced.graph_global(result), self._call.frame.globals
        if self._watched and name in scope and isinstance(scope, dict) and not self._call.is_saved:
            scope[name] = self._compile._watch(scope[name], self._watched)


def _place(pin: traced.Pin, files: set[str]) -> str:
    line = _causes.users_line([pin.frame] if pin.frame else [], f"# {pin.comment}", files)
    return "" if line is None else _identity.text(f"{line[0]}:{line[1]}")
