"""One trace of one frame: which function it is, and where the session takes its observations."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from ... import _log, _process
from ..._native import Attempt, CodeId, Origin
from .._pytorch import dynamo, patching, settings, switches
from . import identities

# An input's source, and a dimension if it is one of its sizes.
Quantity = tuple[str, int | None]


def open_job() -> _process.Job:
    """The job that PyTorch's settings name now."""
    return _process.job(settings.as_variables())


def leave_to_pytorch(subject: str, error: Exception) -> None:
    _log.warn_of(error, f"{subject} is left to PyTorch and not stored", kind="left to PyTorch")


class Trace:
    # Whether any graph of this process has a symbol that stock PyTorch would not have.
    _has_added_symbols: ClassVar[bool] = False

    def __init__(self, frame: dynamo.Frame) -> None:
        self.code = frame.code
        self._translator: Callable[[], Any] = lambda: None
        #: False under `dynamic=False`.
        self.is_automatic = True
        #: Whether all ranks must compile alike.
        self.is_in_lockstep = False
        #: The sources that the tracer has asked about.
        self.inputs: set[str] = set()
        #: Follows the uses of symbols in the present try, and how often it has ended one.
        self.check: Any = None
        self.restarts = 0
        #: The sizes and numbers that are symbols in stock PyTorch too, and have an unlisted use.
        #: `None` if the uses are not known.
        self.unchecked: set[Quantity] | None = None
        #: Those that are symbols though the program has not asked for it.
        self.unasked: set[Quantity] = set()
        #: The sizes that the graph which made their tensor has marked as dynamic.
        self.carried: set[Quantity] = set()
        self._uncarried: set[Quantity] = set()
        self._has_pinned_all = False
        #: What it was told of each, and the most that it is to be told, where that is given.
        self.answers: dict[str, tuple[Any, Any, Any]] = {}
        self.repeated_answers: dict[str, tuple[Any, Any, Any]] = {}
        #: `None` if the function could not be named.
        self.attempt: Attempt | None = None
        try:
            self._caller = identities.caller_of(frame)
            own, shared = identities.code_ids(frame, self._caller)
            #: The records that the compile may turn out to belong to.
            self.records: tuple[CodeId, ...] = (own, shared) if self._caller.holders else (own,)
            self.job = open_job()
            self.attempt = Attempt(self.job.session, *self.records)
            # A graph with symbols has its backward pass compiled early.
            needed = (patching.Feature.SYMBOLS, patching.Feature.RETAINED_GRAPHS)
            if not all(map(patching.is_on, needed)) or switches.leaves_symbols_unguarded():
                self.pin_all()
        except Exception as error:
            leave_to_pytorch(self.code.co_name, error)

    @property
    def translator(self) -> Any:
        """Dynamo makes a new one each time it restarts."""
        return self._translator()

    def origin(self, quantity: Quantity) -> Origin:
        """A carried mark does not say which graph has left it, so it may be any graph's."""
        assert self.attempt is not None
        origin = self.attempt.origin(*quantity)
        if origin == Origin.Process or quantity not in self.carried:
            return origin
        return Origin.Shapewise if Trace._has_added_symbols else Origin.Process

    def varied(self) -> set[Quantity]:
        """The inputs' sizes and numbers that stock PyTorch has made dynamic by itself."""
        found = {*self.carried}
        for source, (_, sizes, _) in self.answers.items():
            dimensions = range(len(sizes)) if type(sizes) is tuple else ()
            found |= {(source, it) for it in (None, *dimensions)}
        return {it for it in found if self.origin(it) == Origin.Process}

    def take_symbols(self, quantities: Iterable[Quantity]) -> set[Origin]:
        """Those of the frame's graph. Returns their origins."""
        origins = {it: self.origin(it) for it in quantities}
        self.unasked = {it for it, origin in origins.items() if origin != Origin.Program}
        Trace._has_added_symbols |= Origin.Shapewise in origins.values()
        return set(origins.values())

    def take_loaded_symbols(self, unasked: Iterable[Quantity]) -> None:
        Trace._has_added_symbols |= any(self.origin(it) != Origin.Process for it in unasked)

    def take_marks(self, source: str, dimensions: set[int]) -> set[int]:
        """Returns the carried marks that are to be ignored."""
        hides_all = self._has_pinned_all and Trace._has_added_symbols
        hidden = {it for it in dimensions if hides_all or (source, it) in self._uncarried}
        self.carried -= {(source, it) for it in hidden}
        self.carried |= {(source, it) for it in dimensions - hidden}
        return hidden

    def ignore_marks(self, quantities: Iterable[Quantity]) -> bool:
        """Of those that may come from a symbol of ours. Says whether to trace again."""
        ours = {it for it in self.carried & {*quantities} if self.origin(it) == Origin.Shapewise}
        self._uncarried |= ours
        self.carried -= ours
        return bool(ours)

    def pin_all(self) -> bool:
        """Leaves the trace only the symbols of stock PyTorch, and says whether that is news."""
        if self.attempt is None or self._has_pinned_all:
            return False
        self._has_pinned_all = True
        return self.attempt.pin(None)

    def read_guards(self) -> None:
        """Tells the session whether tracing has left a guard on the caller. By the time that a
        compile returns, Dynamo has cleared the guards."""
        if self.attempt is not None and self.inputs and self._caller.holders:
            is_guarded = dynamo.guards_any(self.translator, self._caller.holders)
            self.attempt.set_caller_guarded(is_guarded)


class _Thread(threading.local):
    of_frame: Trace | None = None
    # For tracing that does not go through Dynamo's compile of a frame, such as export's.
    outside: Trace | None = None
    outside_root: Callable[[], Any] = staticmethod(lambda: None)


_thread = _Thread()


@contextlib.contextmanager
def of_frame(frame: dynamo.Frame) -> Iterator[Trace]:
    end_outside_trace()
    trace, outer = Trace(frame), _thread.of_frame
    _thread.of_frame = trace
    try:
        yield trace
    finally:
        _thread.of_frame = outer
        # A translator holds the call's inputs.
        trace._translator, trace.check = lambda: None, None
        if trace.attempt is not None:
            # Whatever ended it early, Ctrl-C included, it has left no graph.
            trace.attempt.abandon()


def is_in_frame() -> bool:
    return _thread.of_frame is not None


def of(translator: Any) -> Trace:
    """The trace that `translator` is part of."""
    root = dynamo.root_translator(translator)
    trace = _thread.of_frame
    if trace is not None and trace.translator is root:
        return trace
    if trace is not None and trace.code is root.f_code:
        trace._translator = lambda: root
    elif (trace := _thread.outside) is not None and _thread.outside_root() is root:
        return trace
    else:
        keep_outside_trace()
        trace = _thread.outside = Trace(dynamo.frame_of(root))
        # Its end is not known, so it must not keep the translator alive.
        trace._translator = _thread.outside_root = weakref.ref(root)
    trace.is_automatic = dynamo.is_automatic_dynamic_on()
    return trace


def keep_outside_trace() -> None:
    if _thread.outside is not None and _thread.outside.attempt is not None:
        _thread.outside.attempt.keep()


def end_outside_trace() -> None:
    keep_outside_trace()
    _thread.outside = None
