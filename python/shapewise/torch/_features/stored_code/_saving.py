"""Makes a stored frame of one try at a compile, or says why there can be none."""

import contextlib
import sys
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch

from ...._native import Cure
from ..._model.causes import Uncompiled
from ..._model.compilation import Compilation, Graph
from ..._pytorch import caches, frames, inputs, optimizers, sources
from ..._pytorch.constants import Constants
from ..._pytorch.modes import unseen
from . import _lookup, _operators, _stored_frame
from ._checker import Outline
from ._conditions import Conditions, Facts
from ._graph_code import GraphCode
from ._lines import Lines
from ._products import Collector
from ._program import Program
from ._reasons import NotStorable
from ._recording import Recording
from ._stored_frame import Body, Compiled, Head, Import, Optimizer


class _Saved(NamedTuple):
    draft: _stored_frame.Draft
    generality: int
    has_rank: bool


class Saver:
    def __init__(
        self,
        this: Compilation,
        settings: dict[str, str],
        imports: dict[str, Conditions],
        constants: Constants,
    ) -> None:
        self._this, self._settings, self._frame = this, settings, this.call.frame
        self.recording = Recording(self._frame, imports, constants, self._take_end)
        self._uses = caches.uses()
        self._traced: frames.Traced | None = None
        # For a trace that ended with no code: how, and its stored frame or why there is none.
        self._skip: frames.Skip | None = None
        self._skipped: _Saved | NotStorable = NotStorable("its trace could not be read")
        self._error: str | None = None

    def take_trace(self, translator: Any) -> None:
        if self._skip is None:
            self._traced = frames.Traced(translator)

    @unseen()
    def _take_end(self, translator: Any, error: BaseException) -> None:
        """Dynamo is about to clear a trace that has raised."""
        self._skip = skip = frames.Skip.of(translator, error)
        self._error = frames.error_in_tracing(error)
        if skip is None:
            return
        traced = frames.Traced(translator)
        if self.recording.trace.has_read_sizes():
            traced.keep_shape_guards(translator)
        else:
            traced.forget_sizes()
            traced.keep_shape_guards(translator, of_sizes=False)
        self._this.uncompiled = Uncompiled.of(error)
        try:
            self._skipped = self._pack(traced, skip, *self.recording.conditions(traced))
        except NotStorable as reason:
            self._skipped = NotStorable(str(reason), reason.cure)

    def outline(self, result: Any) -> Outline | None:
        code = frames.code_in(result)
        if code is not None and self._traced is not None:
            return self.recording.outline(self._this, self._traced, code)
        if code is None and self._skip is not None:
            return Outline.of_skip(self._skip)
        return Outline.of_error(self._error) if result is None and self._error else None

    def save(self, result: Any, collector: Collector | None) -> None:
        this, code = self._this, frames.code_in(result)
        built = this.graph if code is not None and collector is not None else None
        graph = (
            GraphCode.of(built.built, collector)
            if collector and built and not built.later
            else None
        )
        saved = self._skipped if code is None else self._pack_code(code, built)
        if isinstance(saved, NotStorable):
            raise NotStorable(str(saved), saved.cure)
        cache = _lookup.cache_of(this, this.function, has_rank=saved.has_rank)
        variants = getattr(built and built.built, "description", None)
        pins_object = self._traced.guards.pins_object if self._traced else None

        def finish(graph: GraphCode | None, guards: list[str]) -> None:
            if graph is not None and not all(map(pins_object, graph.held)):  # type: ignore[arg-type]
                raise NotStorable("its graph holds a tensor as a constant", Cure.MoveOut)
            slot, content = saved.draft.finish(graph, guards)
            cache.save(slot, saved.generality, content)

        def finish_later(graph: GraphCode, guards: list[str]) -> None:
            pieces = {name: it._replace(variants=variants) for name, it in graph.pieces.items()}
            with contextlib.suppress(NotStorable):
                finish(graph._replace(pieces=pieces).checked(), guards)

        if built is not None and built.later is not None:
            built.later.when_stored(finish_later)
        else:
            finish(graph, [])

    @unseen()
    def _pack_code(self, code: CodeType, graph: Graph | None) -> _Saved:
        this, frame, traced, trace = self._this, self._frame, self._traced, self.recording.trace
        if traced is None or this.symbols is None:
            raise NotStorable("its trace could not be read")
        if this.trace.unchecked is None:
            raise NotStorable("the uses of its symbols could not be checked")
        self.recording.require_same_switches()
        if _sets_in(code.co_consts) - _sets_in(frame.code.co_consts):
            raise NotStorable("it keeps a set, whose order a copy may not have", Cure.MoveOut)
        # Dynamo's bytecode takes a module from the program's globals where it finds it there.
        loaded = frames.globals_loaded(code) - traced.installed - traced.imports.keys()
        for name in sorted(it for it in loaded if isinstance(frame.globals.get(it), ModuleType)):
            trace.read.setdefault(frames.GlobalSource(name), True)
        conditions, facts = self.recording.conditions(traced)
        resumes = {it: trace.resumes[it] for it in sorted(traced.installed & trace.resumes.keys())}
        if any(arguments[0] is not frame.code for arguments in resumes.values()):
            raise NotStorable("it resumes inside another function")
        names = [name for name in traced.installed if name.startswith("__compiled_fn")]
        if len(names) > 1 or (names and not graph and not frames.is_idle(frame.globals[names[0]])):
            raise NotStorable("its graph did not go through Inductor alone")
        if any(name in guard for name in conditions.held for guard in traced.guards.on_shapes):
            raise NotStorable("a guard on its shapes names an object by its address")
        origins = [it.source for it in conditions.on_sources]
        known = {*map(sources.global_of, origins), *conditions.names[0], *frames.builtins_of(frame)}
        if unknown := loaded - known:
            raise NotStorable(f"its code needs {min(unknown)}, which only tracing makes")
        compiled = Compiled(
            code,
            names[0] if names else None,
            traced.wrappers,
            {name: arguments[1:] for name, arguments in resumes.items()},
            [it for it in origins if it.name in this.trace.inputs],
            [(it.source, it.dimension, it.pinned_at) for it in this.symbols],
            sorted(this.trace.unchecked, key=repr),
            sorted(this.trace.unasked, key=repr),
            this.is_whole,
            this.graph.nanos if this.graph else 0,
        )
        return self._pack(traced, compiled, conditions, facts)

    def _pack(
        self,
        traced: frames.Traced,
        outcome: Compiled | frames.Skip,
        conditions: Conditions,
        facts: Facts,
    ) -> _Saved:
        this, frame, recording = self._this, self._frame, self.recording
        trace, read = recording.trace, sources.Values(frame, frame.globals)
        origins = {it.source: None for it in conditions.on_sources}
        marked = [it for it in trace.marked if it in origins]
        tensors = [it for it in origins if it in traced.guards.layouts]
        tensors = [it for it in tensors if isinstance(read(it), torch.Tensor)]
        marks = inputs.static_addresses(map(read, tensors), [*map(read, marked)])
        head = Head(
            self._settings,
            [
                Import(before, name, name in sys.modules)
                for name, before in recording.imports.items()
            ],
            [
                Optimizer(source, starts, optimizers.prepare(read(source), starts))
                for source, starts in trace.optimizers.items()
            ],
            conditions,
            _operators.record(recording.graph),
            this.graph.site if this.graph else None,
            this.graph.hint if this.graph else None,
            dict(zip(tensors, marks, strict=True)),
        )
        is_caller_guarded = this.function == this.trace.records[0]
        body = Body(
            outcome,
            this.uncompiled,
            Lines.of(frame.code),
            marked,
            is_caller_guarded,
            caches.used_since(self._uses) + [caches.CASTS] * recording.graph.has_autocast_block(),
        )
        added = [traced.builtins_name, *conditions.held]
        if isinstance(outcome, Compiled):
            outline = recording.outline(this, traced, outcome.code)
            added += filter(None, [outcome.graph_name, *outcome.resumes])
        else:
            outline = Outline.of_skip(outcome)
        named, addresses = _stored_frame.Named.of(frame.code, facts.describer), trace.addresses
        draft = _stored_frame.Draft(Program.loaded(), head, body, outline, added, named, addresses)
        return _Saved(draft, _stored_frame.generality(body), facts.describer.has_rank)


def _sets_in(constants: tuple[Any, ...]) -> set[int]:
    own = {id(it) for it in constants if type(it) is frozenset and len(it) > 1}
    return own.union(*(_sets_in(it) for it in constants if type(it) is tuple))
