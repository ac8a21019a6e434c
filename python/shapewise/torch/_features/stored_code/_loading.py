"""Checks a stored frame against a call, and puts it in Dynamo's cache in the place of a compile."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from ...._native import CodeId, Cure, FrameStateSizeEntry, Origin, Symbol
from ..._model import timing
from ..._model.compilation import Compilation, Graph
from ..._pytorch import backend, caches, carried, frames, inputs, installing, optimizers, rules
from ..._pytorch.constants import Constants
from ..._pytorch.dynamo import CompileCall
from ..._pytorch.modes import unseen
from . import _operators, _questions, _reasons
from ._conditions import Scope
from ._lines import Moves
from ._reasons import Mismatch
from ._stored_frame import Body, Compiled, Import, Named, Optimizer, Packed

FAILS_A_GUARD = "the call fails a guard of its stored code"


class Candidate:
    def __init__(self, call: CompileCall, content: bytes, constants: Constants) -> None:
        self._call, self.packed, self._constants = call, Packed(content), constants

    @unseen()
    def check(self, settings: dict[str, str], repeated: list[Import]) -> Body:
        """Raises `Mismatch` unless tracing the call would give this frame's code. The imports that
        it repeats on the way are added to `repeated`."""
        self._check_program(nearness=1)
        head = self.head = self.packed.head()
        if settings != head.settings:
            raise Mismatch(_reasons.changed_setting(head.settings, settings), 0)
        for step in head.imports:
            self._import(step, repeated)
            if (step.module in sys.modules) != step.has_succeeded:
                raise Mismatch(f"the import of {step.module} ends in another way", 2)
        with contextlib.ExitStack() as undo:
            for used in head.optimizers:
                self._prepare(used, undo)
            return self._check_conditions()

    def _prepare(self, used: Optimizer, undo: contextlib.ExitStack) -> None:
        optimizer, name = None, _reasons.name_of(used.source.name)
        scope = Scope(self._call.frame, self.head.conditions)
        with contextlib.suppress(LookupError, AttributeError):
            optimizer = scope.read(used.source)
        if not isinstance(optimizer, torch.optim.Optimizer) or (
            used.starts and not optimizers.can_start_again(optimizer)
        ):
            raise Mismatch(f"{name} is another kind of optimizer", 2)
        undo.enter_context(optimizers.restored_on_error(optimizer))
        outcome = None
        with contextlib.suppress(Exception):
            outcome = optimizers.prepare(optimizer, used.starts)
        if outcome != used.outcome:
            raise Mismatch(f"{name} has other weights, gradients or state", 2)

    def _check_conditions(self) -> Body:
        head = self.head
        sizes = head.conditions.guards.on_shapes
        operators = functools.partial(_operators.check, head.operators)
        self._scope = head.conditions.check(self._call.frame, self._constants, sizes, operators)
        body = self.packed.body(Named.of(self._call.frame.code, self._scope.describer))
        read = self._scope.read
        marks = inputs.static_addresses(map(read, head.static_addresses), [*map(read, body.marked)])
        for (source, stored), mark in zip(head.static_addresses.items(), marks, strict=True):
            if mark != stored:
                name = _reasons.name_of(source.name)
                raise Mismatch(f"{name} has another mark for a static address", 1 << 19)
        if head.operators or _questions.may_have_effects(head.conditions.questions):
            # The program's code has run, and the trace would have read what that has left.
            again = operators if _questions.has_constants(head.conditions.questions) else None
            head.conditions.check(self._call.frame, self._constants, sizes, again)
        return body

    def check_symbols(self, body: Body, this: Compilation) -> None:
        """A symbol with an unlisted use may run only where stock PyTorch has it too."""
        if not (isinstance(compiled := body.outcome, Compiled) and compiled.unchecked):
            return
        self._observe(compiled, this)
        for source, dimension in compiled.unchecked:
            if this.trace.origin((source, dimension)) != Origin.Process:
                reason = f"{_reasons.name_of(source)} is pinned here, and was stored as a symbol"
                raise Mismatch(reason, 1 << 19, Cure.RunAgain)

    def _check_program(self, nearness: int) -> None:
        if change := self.packed.program.change():
            raise Mismatch(change, nearness, Cure.RunAgain)

    def _import(self, step: Import, repeated: list[Import]) -> None:
        """A trace of this call would get as far, and then import the same."""
        sizes = [it for it in self.head.conditions.guards.on_shapes if "['__import_" not in it]
        step.before.check(self._call.frame, self._constants, sizes)
        if step.module in sys.modules:
            return
        try:
            step.before.modes.call_aside(importlib.import_module, step.module)
        except ImportError:
            return
        repeated.append(step)
        self._check_program(nearness=2)

    def passes_guards(self, body: Body) -> bool:
        if isinstance(body.outcome, frames.Skip):
            return True
        conditions = self.head.conditions
        self._add_aliases()
        guards, added, code = conditions.guards, self._globals(), self._call.frame.code
        return bool(
            installing.install(self._call, code, guards, added, conditions.builtins, is_trial=True)
        )

    def _globals(self) -> dict[str, Any]:
        conditions = self.head.conditions
        return {name: self._scope[name] for name in (conditions.builtins, *conditions.held)}

    def _add_aliases(self) -> None:
        aliases = {alias: self._scope[alias] for alias in self.head.conditions.aliases}
        for alias, name in self.head.conditions.aliases.items():
            if not rules.is_module_as_traced(name, aliases[alias]):
                raise Mismatch(f"the module {name} has been replaced", 2)
        self._call.frame.globals.update(aliases)  # type: ignore[attr-defined]

    def install(
        self, body: Body, this: Compilation, function: CodeId, retire: Callable[[], None] | None
    ) -> Any:
        """Returns what Dynamo's compile would. `retire` is called if the code is to be traced."""
        code = self._call.frame.code
        moves = Moves(body.lines, code)
        if isinstance(body.outcome, frames.Skip):
            result = body.outcome.result()
        else:
            result = self._install(body.outcome, moves, this, function, retire)
        inputs.mark_static(map(self._scope.read, body.marked))
        caches.fill(body.tables)
        this.uncompiled = it = body.uncompiled
        if it is not None and it.line is not None and it.line[0] == body.lines.file:
            this.uncompiled = it._replace(line=(code.co_filename, moves.line(it.line[1])))
        return result

    def _install(
        self,
        body: Compiled,
        moves: Moves,
        this: Compilation,
        function: CodeId,
        retire: Callable[[], None] | None,
    ) -> Any:
        head, call, frame = self.head, self._call, self._call.frame
        is_retired = False

        def retrace() -> None:
            nonlocal is_retired
            if retire is not None:
                retire()
                is_retired = True

        def is_wanted(_: Any) -> bool:
            # The program may have ruled out compiles since it was retired.
            return not (is_retired and backend.is_compiling_allowed() and not is_capturing())

        def is_capturing() -> bool:
            return head.site is not None and timing.is_capturing(head.site.device)

        added = self._globals()
        if body.graph_name is not None:
            graph = Graph(head.site, head.hint, body.compile_nanos)
            if head.graph is not None:
                graph.code = head.graph.load(this, function, body.compile_nanos, retrace)
                graph.code = head.graph.holding(graph.code, self._scope.read)
                this.wrap(graph)
            added[body.graph_name] = installing.graph_function(graph.code, body.wrappers)
        for name, (line, *rest) in body.resumes.items():
            rest = [moves.code(it) if type(it) is CodeType else it for it in rest]
            added[name] = installing.resume_function(frame, name, (moves.line(line), *rest))
        self._add_aliases()
        code = moves.code(body.code)
        has_variants = head.graph and any(it.variants for it in head.graph.pieces.values())
        guards, builtins = head.conditions.guards, head.conditions.builtins
        installed = installing.install(
            call, code, guards, added, builtins, is_wanted if has_variants else None
        )
        if installed is None:
            raise Mismatch(FAILS_A_GUARD, 1 << 20, Cure.RunAgain)
        self._observe(body, this)
        this.trace.take_loaded_symbols(body.unasked)
        symbols = [
            Symbol(source=name, dimension=dim, pinned_at=at) for name, dim, at in body.symbols
        ]
        this.attempt.traced(symbols, body.is_whole)
        return installed

    @unseen()
    def _observe(self, body: Compiled, this: Compilation) -> None:
        """Tells the session what tracing this call would have."""
        for source in self.head.static_addresses:
            this.trace.take_marks(source.name, carried.dimensions(self._scope.read(source)))
        for source in body.inputs:
            value = self._scope.read(source)
            if isinstance(value, torch.Tensor):
                this.attempt.observe(
                    source.name, FrameStateSizeEntry.tensor(value.shape, value.stride())
                )
            elif type(value) in (int, float):
                this.attempt.observe(source.name, FrameStateSizeEntry.scalar(value))
