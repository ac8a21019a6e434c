"""Stored code: what lets a restart, on any host, trace nothing and compile nothing.

The first level is the frame: Dynamo's bytecode, with conditions that stand for its guards. The
second is what Inductor made of the frame's graph, which serves alone where a frame cannot be
stored.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .... import _log
from ...._native import CodeEvent, Cure
from ..._model.compilation import Extra, Graph, Steps
from ..._pytorch import backend, patching, products, startup, state, tables
from ..._pytorch.patching import Feature
from . import _keys, _products, _surroundings
from ._cache import best_effort
from ._graph_code import GraphCode, Piece, joined, pieces_and_glue
from ._keys import of_compiler
from ._leases import SECONDS_BETWEEN_LOOKS, Turn, longest_build
from ._products import Address, Collector, Owner, Packed, Product, build_whole, foreign_part
from ._reasons import NotStorable, changed_setting

if TYPE_CHECKING:
    from ._lookup import Lookup
    from ._saving import Saver

# Besides the feature itself: what `--background` makes and stores a graph's code with.
__all__ = [
    "SECONDS_BETWEEN_LOOKS",
    "Address",
    "GraphCode",
    "NotStorable",
    "Owner",
    "Packed",
    "Piece",
    "Product",
    "StoredCode",
    "Turn",
    "best_effort",
    "build_whole",
    "foreign_part",
    "joined",
    "longest_build",
    "of_compiler",
    "pieces_and_glue",
    "prepare_worker",
]


def prepare_worker() -> None:
    _keys.follow(reuses_code=True)
    _products.turn_on()


class StoredCode(Steps):
    """The first level's modules name parts of the newest tracers, so they are imported late."""

    title = "stored code"
    _collector: Collector | None = None
    # Why the frame can be neither loaded nor stored. Then it has no lookup and no saver.
    _obstacle = NotStorable("its trace could not be read")
    _lookup: "Lookup | None" = None
    _saver: "Saver | None" = None

    @property
    def _is_wanted(self) -> bool:
        this = self.this
        return this.settings.reuses_code and this.call.is_plain and not this.lockstep

    def explain(self) -> None:
        tables.begin_compile()
        startup.import_compiler_if_patched()
        if not self._is_wanted:
            return
        products.watch_triton()
        try:
            with startup.collector_paused():
                self._settings = self._read_settings()
                from ._lookup import Lookup
        except NotStorable as reason:
            self._obstacle = reason.with_traceback(None)
        else:
            self._lookup = Lookup(self.this, self._settings)

    def load(self) -> Any:
        if (lookup := self._lookup) is None:
            return None
        if self.this.call.entries and backend.raises_on_recompile():
            return None
        with best_effort("loading stored code"), startup.collector_paused():
            if (result := lookup.load()) is not None:
                self._note(CodeEvent.Loaded)
                return result
        if lookup.suspect is None:
            if self.this.call.is_at_limit:
                return self.fall_back("it has reached the recompile limit")
            _log.logger.info("%s is traced: %s", self.this.function, lookup.miss)
        return None

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        self._collector = None
        if self.this.settings.reuses_code and patching.is_on(Feature.STORED_FRAMES):
            from ..._pytorch import caches

            caches.forget_classes()
            caches.forget_fakes(self._lookup and self._settings)
        if self._lookup is None:
            return contextlib.nullcontext()
        from ._saving import Saver

        # An earlier try may have made imports too.
        earlier = self._saver.recording.imports if self._saver else {}
        imports = {it.module: it.before for it in self._lookup.imports} | earlier
        self._saver = Saver(self.this, self._settings, imports, self._lookup.constants)
        return self._saver.recording.watching()

    def plan(self, graph: Graph, module: Any) -> None:
        if self._saver is not None:
            self._saver.recording.graph.take(module, self.this.options)

    @contextlib.contextmanager
    def building(self, graph: Graph) -> Iterator[None]:
        paused = self._saver.recording.paused() if self._saver else contextlib.nullcontext()
        with paused, self._collecting():
            yield

    def _collecting(self) -> contextlib.AbstractContextManager[Any]:
        this = self.this
        # PyTorch's own caches get whole keys even where nothing is stored.
        _keys.follow(reuses_code=this.settings.reuses_code)
        if not self._is_wanted:
            return contextlib.nullcontext()
        owner = Owner(this.session, this.function, this.options)
        self._collector = Collector(owner, wants_functions=self._lookup is not None)
        this.product_of = self._collector.product_of
        return self._collector.collecting(builds_backward=this.may_use(Extra.EARLY_BACKWARD))

    def used_extra(self) -> Extra | None:
        has_built = self._collector is not None and self._collector.has_built_backward
        return Extra.EARLY_BACKWARD if has_built else None

    def fall_back(self, reason: str) -> Any:
        result = self._lookup and self._lookup.reserve.install(self.this.title, reason)
        if result is not None:
            self.this.graph, self.this.graphs = None, 0
            self._note(CodeEvent.Loaded)
        return result

    def stand_in(self) -> Any:
        return self._lookup and self._lookup.reserve.stand_in()

    @classmethod
    def reset(cls) -> None:
        products.reset()

    def traced(self, translator: Any) -> None:
        if self._saver is not None:
            with best_effort("storing compiled code"):
                self._saver.take_trace(translator)

    def store(self, result: Any) -> None:
        """Stores the frame if it can be, and puts on record why it was traced."""
        this, lookup, saver = self.this, self._lookup, self._saver
        if not self._is_wanted:
            return
        is_checked = lookup is not None and lookup.suspect is not None and self._check(result)
        if result is None and this.uncompiled is None:
            return
        obstacle: NotStorable | None = self._obstacle
        # A patch that failed during the trace has missed some of it.
        if saver is not None and patching.is_on(Feature.STORED_FRAMES):
            with best_effort("storing compiled code"):
                try:
                    self._require_same_settings(saver)
                    saver.save(result, self._collector)
                    obstacle = None
                except NotStorable as reason:
                    _log.logger.debug("%s", reason, exc_info=reason.__cause__)
                    obstacle = NotStorable(str(reason), reason.cure)
        if obstacle is not None:
            _log.logger.info("%s is not stored: %s", this.function, obstacle)
            self._note(CodeEvent.Unstored, str(obstacle), obstacle.cure)
        elif lookup is not None and not is_checked:
            self._note(CodeEvent.Missed, str(lookup.miss), lookup.miss.cure)
        if self._collector is not None and self._collector.has_waited:
            self._note(CodeEvent.Awaited)
        if self._collector is not None and self._collector.has_unpacked:
            self._note(CodeEvent.Carried)

    def _require_same_settings(self, saver: "Saver") -> None:
        """A pass may write to what it can reach, and a load would not. A frame that imports a
        module has a question about the settings instead."""
        may_differ = saver.recording.graph.meets_added_code and not saver.recording.imports
        if may_differ and (now := self._read_settings()) != self._settings:
            change = changed_setting(self._settings, now)
            raise NotStorable(f"{change} while it was being compiled", Cure.MoveOut)

    def _check(self, result: Any) -> bool:
        """Compares the trace with the frame that would have been loaded."""
        from . import _checker

        assert self._lookup is not None and self._lookup.suspect is not None
        suspect, title, outline = self._lookup.suspect, self.this.title, None
        if self._saver is not None:
            with best_effort("checking stored code"):
                outline = self._saver.outline(result)
        event, detail = _checker.compare(suspect.outline, outline)
        self._note(event, detail)
        if event == CodeEvent.Differed:
            _log.warn_once(f"the stored code of {title} is wrong and was dropped: {detail}")
            with best_effort("dropping stored code"):
                suspect.drop()
        else:
            outcome = f"is not checked: {detail}" if detail else "is as tracing gives it"
            _log.logger.info("the stored code of %s %s", self.this.function, outcome)
        return True

    def _note(self, event: CodeEvent, reason: str = "", cure: Cure = Cure.Unknown) -> None:
        self.this.code_events.append((event, reason, cure))

    def _read_settings(self) -> dict[str, str]:
        if not patching.turn_on(Feature.STORED_FRAMES):
            releases = patching.releases_of(Feature.STORED_FRAMES)
            raise NotStorable(f"that needs PyTorch {releases}", Cure.UseRelease)
        if sys.version_info < (3, 11):
            raise NotStorable("that needs Python 3.11 or later", Cure.UseRelease)
        from ..._pytorch import circumstances

        call = self.this.call
        if (name := backend.name_of_backend(call.backends[-1])) is None:
            raise NotStorable("its backend is not Inductor", Cure.UseInductor)
        if obstacle := circumstances.obstacle_to(call):
            raise NotStorable(obstacle, Cure.TurnOff)
        more = {
            "--specialize": name,
            "fullgraph": bool(call.arguments["one_graph"]),
            "DDP's bucket size": state.bucket_bytes(call.backends),
        }
        options = self.this.options | getattr(call.backends[-1], "kwargs", {})
        return _surroundings.settings(circumstances.process_state() | more, options)
