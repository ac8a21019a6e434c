"""Stored code: what lets a restart, on any host, trace nothing and compile nothing.

The first level is the frame: Dynamo's bytecode, with conditions that stand for its guards. The
second is what Inductor made of the frame's graph, which serves alone where a frame cannot be
stored.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ... import _log, _process
from ..._native import CodeId, Compile, NoCode
from .._fingerprint import long_digest
from .._graph_compile import GraphCompile
from .._internals import backend, dynamo, startup, state
from .._scope import Scope
from . import _surroundings
from ._cache import Cache, harmless
from ._describe import Doubt, code_digest
from ._graph_code import GraphCode
from ._products import Collector, Product

_MOST_REMEMBERED_BYTES = 64 << 20
_FOR_A_TRIAL = "a hot shape is due for a trial, which needs the graph"

# The frames that this process has read, by name, and those that it is to trace again.
_contents: dict[str, bytes] = {}
_retired: set[str] = set()


class Reuse:
    """One compile of one frame."""

    def __init__(
        self, call: dynamo.CompileCall, scope: Scope, compile: Compile, is_frozen: bool
    ) -> None:
        self._call, self._scope, self._compile, self._is_frozen = call, scope, compile, is_frozen
        self._collector: Collector | None = None
        self._settings: dict[str, str] = {}
        self._obstacle: str | None = "it could not be read"
        self._miss = ""
        with harmless("loading stored code"):
            try:
                self._settings = self._read_settings()
                self._obstacle = None
            except Doubt as doubt:
                self._obstacle = str(doubt)
        self._begin_try()

    def _begin_try(self) -> None:
        self._inputs: set[str] = set()
        self._trace: Any = None
        self._traced: Any = None
        self._compiled: Any = None

    @property
    def has_hurried_backward(self) -> bool:
        return self._collector is not None and self._collector.has_hurried_backward

    @property
    def translator(self) -> Any:
        return self._trace and self._trace.translator

    def load(self) -> Any:
        """What Dynamo's compile would return, or `None` if no stored frame serves the call."""
        if self._obstacle is not None or self._call.is_at_limit:
            return None
        misses: list[tuple[int, str]] = [(-100, "its stored code could not be loaded")]
        with harmless("loading stored code"), startup.collector_paused():
            for function, cache, name in self._candidates(misses):
                try:
                    result = self._load(function, cache, name)
                except NoCode as miss:
                    misses.append((1 << 30, miss.args[0]))
                except Doubt as doubt:
                    misses.append((doubt.args[1], doubt.args[0]))
                else:
                    self._compile._note_code("loaded", "")
                    return result
        self._miss = max(misses)[1]
        _log.logger.info("%s is traced: %s", self._scope.function, self._miss)
        return None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self._begin_try()
        if self._obstacle is not None:
            yield
            return
        from .._internals import unguarded

        with unguarded.watching() as self._trace:
            yield

    @contextlib.contextmanager
    def compiling(self, *, may_hurry: bool) -> Iterator[None]:
        function, options = self._compile._function(), self._call.backend_options
        self._collector = Collector(function, options, wants_functions=self._obstacle is None)
        with self._collector.collecting(may_hurry=may_hurry):
            yield

    def note_input(self, source: str) -> None:
        self._inputs.add(source)

    def product_of(self, compiled: Any) -> Product | None:
        return self._collector.product_of(compiled) if self._collector else None

    def take_code(self, compiled: Any) -> None:
        self._compiled = compiled

    def take_trace(self, translator: Any, symbols: list[Any], is_whole: bool) -> None:
        if self._obstacle is None:
            from .._internals import frames

            with harmless("storing compiled code"):
                self._traced = frames.Traced(translator), symbols, is_whole

    def save(self, result: Any, graph: GraphCompile | None) -> None:
        """Stores the frame if it can be, and puts on record why it was traced."""
        if getattr(result, "guarded_code", None) is None:
            return
        obstacle = self._obstacle or "it could not be read"
        with harmless("storing compiled code"):
            try:
                if self._obstacle is None and self._traced is not None:
                    self._save(result, graph)
                    obstacle = ""
            except Doubt as doubt:
                obstacle = str(doubt)
                if doubt.__cause__ is not None:
                    _log.logger.debug("%s", obstacle, exc_info=True)
        if obstacle:
            _log.logger.info("%s is not stored: %s", self._scope.function, obstacle)
        self._compile._note_code(*(("unstored", obstacle) if obstacle else ("missed", self._miss)))
        if self._collector is not None and self._collector.has_unpacked:
            self._compile._note_code("carried", "")

    def _read_settings(self) -> dict[str, str]:
        if not dynamo.stores_frames():
            raise Doubt("frames are stored only on PyTorch 2.16")
        from .._internals import frames

        call = self._call
        if (name := backend.name_of_backend(call.backends[-1])) is None:
            raise Doubt("its backend is not Inductor")
        if obstacle := frames.obstacle_to(call):
            raise Doubt(obstacle)
        chosen = call.backends[-1]
        options = getattr(chosen, "config", None) or getattr(chosen, "kwargs", {})
        more = {
            "--specialize": name,
            "an option of torch.compile": [dict(options), bool(call.arguments["one_graph"])],
            "DDP's bucket size": state.bucket_bytes(call.backends),
        }
        return _surroundings.settings(frames.process_state() | more)

    def _cache(self, function: CodeId, *, has_rank: bool) -> Cache:
        rank = str(dynamo.rank()) if has_rank and dynamo.rank() is not None else ""
        return Cache(function, long_digest(["frame", code_digest(self._call.frame.code), rank]))

    def _candidates(self, misses: list[tuple[int, str]]) -> Iterator[tuple[CodeId, Cache, str]]:
        for function in self._scope.records:
            for has_rank in (True, False) if dynamo.rank() is not None else (False,):
                cache = self._cache(function, has_rank=has_rank)
                try:
                    yield from ((function, cache, name) for name in cache.find())
                except NoCode as miss:
                    misses.append((miss.args[1] - 50, miss.args[0]))

    def _load(self, function: CodeId, cache: Cache, name: str) -> Any:
        from ._loading import Candidate, Misfit

        if name in _retired:
            raise Misfit(_FOR_A_TRIAL, 1 << 29)
        if name not in _contents:
            if sum(map(len, _contents.values())) > _MOST_REMEMBERED_BYTES:
                _contents.clear()
            _contents[name] = cache.load(name)
        try:
            candidate = Candidate(self._call, _contents[name])
            body = candidate.check(self._settings)
        except Misfit:
            raise
        except Exception as error:
            _log.logger.debug("a stored frame could not be checked", exc_info=True)
            raise Misfit("something that its stored code names is gone", 1) from error
        self._compile._set_caller_guarded(body.is_caller_guarded)
        site, hint = candidate.head.site, candidate.head.hint
        hint = hint if _process.settings().gives_hints else None
        if site and not self._is_frozen and (reason := self._compile._outdates(site, hint)):
            raise Misfit(reason, 1 << 29)
        result = candidate.install(body, self._compile, function, lambda: _retired.add(name))
        cache.keep(name, _generality(body.symbols))
        return result

    def _save(self, result: Any, graph: GraphCompile | None) -> None:
        from . import _saving

        traced, symbols, is_whole = self._traced
        function, collector = self._compile._function(), self._collector
        code = (
            GraphCode.of(self._compiled, collector)
            if collector and self._compiled is not None
            else None
        )
        outcome = _saving.Outcome(
            result.guarded_code.code,
            self._trace,
            traced,
            code,
            graph,
            self._inputs,
            symbols,
            is_whole,
            function == self._scope.records[0],
        )
        saved = _saving.pack(self._call.frame, self._settings, outcome)
        cache = self._cache(function, has_rank=saved.has_rank)
        cache.save(saved.slot, _generality(symbols), saved.content)


def _generality(symbols: list[tuple[str, int | None, str | None]]) -> int:
    return sum(pinned_at is None for _, _, pinned_at in symbols)
