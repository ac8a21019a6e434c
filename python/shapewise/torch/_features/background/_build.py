"""One graph on its way through the worker, and the code that comes of it."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from .... import _log, _process
from ...._native import BuildState, CodeId, Session, note_build
from ..._model.compilation import Code
from ..._pytorch import products, startup, tables
from .. import stored_code
from ._messages import Built, Failed, Request


class Origin(NamedTuple):
    """The compile that a graph comes from."""

    session: Session
    function: CodeId
    title: str
    # Dynamo's numbers for the frame and for the graph.
    numbers: tuple[int, int]
    options: dict[str, Any]
    stores_code: bool


class Build:
    def __init__(self, origin: Origin, request: Request, patience: float) -> None:
        self.origin, self.request, self.patience = origin, request, patience
        self.outcome: Built | Failed | None = None
        self.has_ended = threading.Event()
        #: A variant's graph already has code, so it comes last and an exit does not wait for it.
        self.is_variant = False
        self.is_dropped = False
        self.seconds_lost = 0.0
        #: Each is called on the queue's thread, with the stored pieces and the added guards.
        self.when_stored: list[Callable[[dict[str, stored_code.Piece], Built], None]] = []
        self.addresses: dict[str, stored_code.Address] = {}
        # Not yet on record.
        self.nanos = self.uncompiled_calls = 0
        self._recorded: tuple[BuildState, str] | None = None

    @functools.cached_property
    def owner(self) -> stored_code.Owner:
        return stored_code.Owner(self.origin.session, self.origin.function, self.origin.options)

    def end(self, outcome: Built | Failed) -> None:
        title = self.origin.title
        if isinstance(outcome, Failed):
            _log.logger.info("%s is compiled again, because %s", title, outcome.reason)
        else:
            _log.logger.info("%s is built", title)
            if self.origin.stores_code:
                with stored_code.best_effort("storing compiled code"):
                    self._store(outcome)
        self.outcome, self.request = outcome, self.request._replace(graph=b"", scene=b"")
        self.has_ended.set()

    def _store(self, built: Built) -> None:
        for name, (packed, _) in built.pieces.items():
            self.addresses[name] = packed.save(self.owner, built.tables)
        pieces = built.pieces.items()
        stored = {name: stored_code.Piece(self.addresses[name], None, it[1]) for name, it in pieces}
        while self.when_stored:
            self.when_stored.pop()(stored, built)

    def load(self) -> Code | None:
        """In a call of the job's, under the compile lock. `None` if the outcome is a failure."""
        if not isinstance(built := self.outcome, Built):
            return None
        start = time.perf_counter_ns()
        try:
            with startup.collector_paused():
                code = self._load(built)
        except Exception as error:
            _log.logger.debug("built code could not be loaded", exc_info=error)
            self.outcome, code = Failed(f"its code did not load ({type(error).__name__})"), None
        else:
            self.outcome = built._replace(pieces={})
        with _process.saving():
            nanos = time.perf_counter_ns() - start
            self.origin.session._add_compile_time(*self.origin.numbers, nanos)
        return code

    def _load(self, built: Built) -> Code:
        tables.begin_compile()
        if not all(table.is_in_effect() for table in built.tables):
            raise RuntimeError("Inductor's decompositions or lowerings are not the worker's")
        loaded = {}
        for name, (packed, is_unwrapped) in built.pieces.items():
            parts = products.Parts.read(packed.content)
            if absent := next((it for it in parts.operators if not it.register()), None):
                raise RuntimeError(f"its code calls {absent.name}, which only the worker has")
            if self.origin.stores_code:
                self.owner.load_tunings(packed.purpose, parts)
            loaded[name] = products.load(parts, self.origin.options), is_unwrapped
        tables.end_load()
        return stored_code.joined(loaded, built.glue)

    def report(self) -> bool:
        """Puts on record what is new, and says whether its state was."""
        state = BuildState.Dropped if self.is_dropped else BuildState.Unfinished
        reason = self.outcome.reason if isinstance(self.outcome, Failed) else ""
        # A variant's figures are added to those of its graph, which is built.
        if self.is_variant or isinstance(self.outcome, Built):
            state = BuildState.Built
        elif reason:
            state = BuildState.Failed
        with _process.saving():
            nanos, calls, is_new = (
                self.nanos,
                self.uncompiled_calls,
                (state, reason) != self._recorded,
            )
            if nanos or calls or is_new:
                note_build(self.origin.session, self.origin.numbers, state, reason, nanos, calls)
            self.nanos, self._recorded = self.nanos - nanos, (state, reason)
            self.uncompiled_calls -= calls
        return is_new
