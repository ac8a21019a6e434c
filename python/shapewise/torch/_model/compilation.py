"""The context that goes through the steps of a compile, and the steps that a feature can take."""

import contextlib
import dataclasses
import enum
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol, TypeVar

import torch

from ... import _log, _process
from ..._native import Attempt, CodeEvent, CodeId, Cure, Failure, Outcome, Report, Symbol
from .._pytorch import backend, dynamo, patching, switches
from . import traces
from .causes import Uncompiled
from .sites import Site

Code = Callable[..., Any]
Answer = TypeVar("Answer")
Feature = TypeVar("Feature", bound="Steps")
Made = TypeVar("Made", bound=tuple[Code, Any])


class Extra(enum.Enum):
    """What we have the backend do that stock PyTorch would not, in the order that it is dropped."""

    HINT = "tuning for the traffic's sizes"
    EARLY_BACKWARD = "compiling its backward pass ahead of use"

    @property
    def key(self) -> str:
        """Under which the profile remembers that it has failed."""
        return f"{self.name.lower()} {torch.__version__}"


@dataclasses.dataclass
class Graph:
    """A graph on its way through the backend, or one that was loaded."""

    # `None` if it has no symbols.
    site: Site | None = None
    # The shape that it is tuned for.
    hint: list[int] | None = None
    nanos: int = 0
    # How many operations it has, and how many elements those compute, where speed is at stake.
    work: tuple[int, int] | None = None
    # What the backend returned, if it ran.
    built: Any = None
    # What the frame calls, once the features have wrapped it.
    code: Any = None
    # Present if the backend has left the build to a worker.
    later: "Later | None" = None


class Product(Protocol):
    """A graph's code in the store, beside which its variants are stored, each with a recipe."""

    def load_variant(self, wanted: object) -> tuple[Code, Any] | None: ...

    def save_variant(self, wanted: object, make: Callable[[], Made]) -> Made: ...

    def note_variant(self, wanted: object, address: Any, recipe: Any) -> None: ...


class Variant(Protocol):
    """A variant that a worker builds."""

    def has_ended(self) -> bool: ...

    def load(self) -> tuple[Code, list[str], Any] | None:
        """Its code, the guards that the build has added, and its address in the store if any.
        `None` if it is to be compiled in the caller."""


class Later(Protocol):
    """A graph that a worker builds."""

    @property
    def is_built(self) -> bool: ...

    @property
    def product(self) -> Product | None: ...

    def start_variant(self, module: Any, inputs: Sequence[Any], inductor: Any) -> Variant: ...

    def when_stored(self, take: Callable[[Any, list[str]], None]) -> None:
        """`take` gets where the code is stored, and the guards that the build has added."""


@dataclasses.dataclass
class LoadedPiece:
    """Stored code that had variants when it was stored."""

    code: Code
    nanos: int
    product: Product
    # What the dispatcher said of itself then.
    description: Any
    # Has the function traced at its next call.
    retrace: Callable[[], None]


class Steps:
    """One feature's part in one compile. It overrides the steps that it has work in."""

    title: ClassVar[str]

    def __init__(self, this: "Compilation") -> None:
        self.this = this

    def explain(self) -> None:
        """Before anything is loaded or traced."""

    def load(self) -> Any:
        """What Dynamo's compile would return, or `None` to have the frame traced."""

    def restore(self, piece: LoadedPiece) -> None:
        """May wrap the code of a piece that is being loaded."""

    def tracing(self) -> AbstractContextManager[Any]:
        """Surrounds each try of Dynamo's compile."""
        return contextlib.nullcontext()

    def plan(self, graph: Graph, module: Any) -> None:
        """Before the backend, which consumes the module."""

    def building(self, graph: Graph) -> AbstractContextManager[Any]:
        """Surrounds the backend."""
        return contextlib.nullcontext()

    def used_extra(self) -> Extra | None:
        """What it has had the backend do in this try."""
        return None

    def recover(self) -> bool:
        """After a try: whether it has removed why that gave no code, so that another is due."""
        return False

    def fall_back(self, reason: str) -> Any:
        """After a try that gave no code: what Dynamo's compile would have returned, or `None`."""

    def stand_in(self) -> Any:
        """For a graph that is built later: a compile's result that can serve until then."""

    def wrap(self, graph: Graph) -> None:
        """May wrap the code of a graph that was built or loaded."""

    def traced(self, translator: Any) -> None:
        """After a try has succeeded, while Dynamo still has the trace."""

    def store(self, result: Any) -> None:
        """After the last try. `result` is `None` if that has raised."""

    def committed(self, result: Any) -> None:
        """After the session has saved the compile, before Dynamo gets its result."""

    @classmethod
    def reset(cls) -> None:
        """Dynamo has dropped its graphs."""


class Compilation:
    def __init__(self, call: dynamo.CompileCall, trace: traces.Trace, attempt: Attempt) -> None:
        self.call, self.trace, self.attempt = call, trace, attempt
        self.session, self.settings = trace.job
        self.title = call.frame.code.co_name
        self.options = call.backend_options
        #: The setting under which all ranks must compile alike, if one is on.
        self.lockstep = switches.lockstep_setting(self.options)
        trace.is_in_lockstep = self.lockstep is not None
        self.wants_same_results = backend.wants_same_results(self.options)
        #: For each try that failed in the backend: the extra that was dropped, and the error.
        self.dropped: list[tuple[Extra | None, str]] = []
        #: The stored form of what the backend has just built.
        self.product_of: Callable[[Code], Product | None] = lambda _: None
        #: The attributes of the called module in which it differs from an earlier graph's.
        self.differing: set[str] = set()
        #: What the compile gave, if Dynamo gets a stand-in for now.
        self.successor: Any = None
        # For the record.
        self.graphs = 0
        self.code_events: list[tuple[CodeEvent, str, Cure]] = []
        self._features: list[Steps] = []
        self.begin_try()

    def begin_try(self) -> None:
        self.graph: Graph | None = None
        #: `None` if the trace could not be read.
        self.symbols: list[Symbol] | None = None
        self.is_whole = False
        #: Why and where the tracer gave up the function, or a part that the function checkpoints.
        self.uncompiled: Uncompiled | None = None
        #: Where the graph's calls are counted.
        self.counted: Site | None = None

    @property
    def function(self) -> CodeId:
        return self.attempt.function

    def feature(self, kind: type[Feature]) -> Feature | None:
        return next((it for it in self._features if type(it) is kind), None)

    def each(self, step: Callable[[Steps], Answer]) -> list[Answer]:
        return list(self._answers(step))

    def first(self, step: Callable[[Steps], Answer | None]) -> Answer | None:
        return next((answer for answer in self._answers(step) if answer is not None), None)

    @contextlib.contextmanager
    def within(self, step: Callable[[Steps], AbstractContextManager[Any]]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self.each(lambda feature: stack.enter_context(step(feature)))
            yield

    def wrap(self, graph: Graph) -> None:
        self.each(lambda feature: feature.wrap(graph))

    def restore(self, piece: LoadedPiece) -> Code:
        self.each(lambda feature: feature.restore(piece))
        return piece.code

    def may_use(self, extra: Extra) -> bool:
        is_dropped = any(it is extra for it, _ in self.dropped)
        return not (is_dropped or self.attempt.has_failed_extra(extra.key))

    def drop_an_extra(self, error: str) -> bool:
        """After the backend has failed: says whether a try with less of ours is due."""
        used = self.each(lambda feature: feature.used_extra())
        if (extra := next((it for it in Extra if it in used), None)) is None:
            return False
        # A full disk fails a backend too, and must not cost the function its stored code for good.
        is_proven = extra is Extra.HINT or bool(self.dropped)
        self.dropped.append((extra if is_proven else None, error))
        return True

    def report(self) -> Report:
        is_counted = patching.is_on(patching.Feature.GRAPH_COUNT)
        built = self.graph is not None and self.graph.built is not None
        return Report(
            graphs=self.graphs if is_counted else int(built),
            code=self.code_events,
            uncompiled=self.uncompiled and (self.uncompiled.reason, self.uncompiled.place),
            site=self.counted,
            work=self.graph.work if self.graph else None,
        )

    def commit(self, result: Any) -> None:
        if self.uncompiled is not None and not dynamo.has_code(result):
            return self.give_up(Outcome.GivenUp, "")
        with _process.saving():
            return self.attempt.succeeded(self.report())

    def give_up(self, outcome: Outcome, error: str) -> None:
        with _process.saving():
            self.attempt.give_up(Failure(outcome=outcome, error=error), self.report())

    def _answers(self, step: Callable[[Steps], Answer]) -> Iterator[Answer]:
        """A feature whose step fails takes no more part in this compile, and the others go on."""
        for feature in list(self._features):
            try:
                yield step(feature)
            except patching.Intended:
                raise
            except Exception as error:
                self._features.remove(feature)
                news = f"{self.title} is compiled without {feature.title}, which failed"
                _log.warn_of(error, news, kind=feature.title)


class _Thread(threading.local):
    current: Compilation | None = None


_thread = _Thread()


@contextlib.contextmanager
def identify(
    call: dynamo.CompileCall, features: Sequence[type[Steps]]
) -> Iterator[Compilation | None]:
    """Gives `None` for a function that cannot be named, which is left to PyTorch."""
    with traces.of_frame(call.frame) as trace:
        this = None if trace.attempt is None else Compilation(call, trace, trace.attempt)
        if this is not None:
            this._features = [feature(this) for feature in features]
        outer, _thread.current = _thread.current, this
        try:
            yield this
        finally:
            _thread.current = outer
            if this is not None:
                # The features refer to it, and the cycle would keep the call's inputs alive.
                vars(this).clear()


def current() -> Compilation | None:
    """The compile that this thread is in."""
    return _thread.current


def of(translator: Any) -> Compilation | None:
    """The same, unless `translator` belongs to a trace that was started inside it."""
    this = _thread.current
    return this if this is not None and traces.of(translator) is this.trace else None
