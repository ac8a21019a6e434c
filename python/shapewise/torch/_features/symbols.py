"""Keeps a symbol of ours from changing a result.

Each use of a symbol is checked against a list while it is traced. A listed use gets guards on its
range. Any other is reported to the session, and if that pins something, the trace starts again.
"""

import contextlib
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ..._native import Attempt, Origin, UnlistedUse
from .._model import causes, traces
from .._model.compilation import Steps
from .._pytorch import carried, patching, python_uses, switches, symbols, traced
from .._pytorch.patching import Feature, Original

# Dynamo gives a frame up after 100. From here on, all our symbols are pinned at once.
_MOST_RESTARTS = 24
# The recursion limit as it was before each trace that is under way.
_limits: list[int] = []


class _Check:
    """Of one try at a trace."""

    def __init__(self, trace: traces.Trace, attempt: Attempt, output: Any) -> None:
        self._trace, self._attempt = trace, attempt
        # A guard of ours could fail on one rank alone, which would then wait for the others.
        self.watcher = symbols.Watcher(output, may_guard=not trace.is_in_lockstep)
        self._reported = 0
        self.is_worth_another_try = False
        self._unchecked: set[symbols.Quantity] = set()

    def pin_new_uses(self) -> bool:
        """Says whether the trace must start again."""
        uses, self._reported = self.watcher.uses[self._reported :], len(self.watcher.uses)
        return self._pin(uses)

    def finish(self) -> bool:
        """The same at the trace's end, when it is known which symbols equal which."""
        self.watcher.catch_up()
        if self._pin(self.watcher.uses):
            return True
        # Stored code is loaded by other processes, in which any of its symbols may be ours.
        remedied = self._attempt.remedied()
        guards_all = bool(self._trace.job.settings.reuses_code or remedied.sources)

        def is_ours(origins: Collection[Origin]) -> bool:
            return Origin.Shapewise in origins or (guards_all and Origin.Process in origins)

        for needed in self.watcher.ranges.values():
            if is_ours(set(map(self._trace.origin, self.watcher.quantities(needed.node)))):
                symbols.guard(needed)
        if switches.leaves_symbols_unguarded():
            self._unchecked |= self._trace.varied()
        self._trace.unchecked = self._unchecked
        origins = self._trace.take_symbols(self.watcher.free_quantities())
        if is_ours(origins) or remedied.is_past_limit:
            # The graph serves calls for which stock PyTorch would trace, and see the hooks.
            symbols.guard_hooks(self.watcher.output)
        return False

    def _pin(self, uses: Sequence[symbols.Use]) -> bool:
        found: dict[tuple[symbols.Quantity, bool], symbols.Stack] = {}
        for node, stack, is_for_all in {
            (it.node, it.is_for_all_values): it for it in uses
        }.values():
            for quantity in self.watcher.quantities(node):
                found.setdefault((quantity, is_for_all), stack)
        self._unchecked |= {it for it, _ in found if self._trace.origin(it) == Origin.Process}
        unlisted = [
            UnlistedUse(source=name, dimension=dim, line=_line(stack), is_for_all_values=is_for_all)
            for ((name, dim), is_for_all), stack in found.items()
        ]
        has_ignored = self._trace.ignore_marks(it for it, _ in found)
        return (bool(unlisted) and self._attempt.pin(unlisted)) or has_ignored


def _line(stack: symbols.Stack) -> str:
    return "{}:{}".format(*(causes.users_line(stack, "", ()) or stack[-1]))


def _check_of(output: Any) -> _Check | None:
    if output.root_tx is None:
        return None
    trace = traces.of(output.root_tx)
    check: _Check | None = trace.check
    return check if check is not None and check.watcher.output.root_tx is output.root_tx else None


def _restart(trace: traces.Trace) -> patching.Intended:
    trace.restarts += 1
    if trace.restarts == _MOST_RESTARTS:
        trace.pin_all()
    trace.check = None
    return patching.Intended(symbols.restart(trace.translator))


def before_instruction(translator: Any) -> None:
    if (check := _check_of(translator.output)) is None:
        trace = traces.of(translator)
        if trace.attempt is None:
            return
        check = trace.check = _Check(trace, trace.attempt, translator.output)
    check.watcher.before_instruction(translator)
    if check.watcher.uses and check.pin_new_uses():
        raise _restart(traces.of(translator))


def before_call(translator: Any, fn: Any, args: Any, kwargs: Any) -> None:
    if _limits and not args and python_uses.reads_recursion_limit(translator, fn):
        # Dynamo compiles the answer in.
        with contextlib.suppress(RecursionError):
            sys.setrecursionlimit(_limits[0])
    if (check := _check_of(translator.output)) is not None:
        check.watcher.before_call(translator, fn, args, kwargs)
        if check.watcher.uses and check.pin_new_uses():
            raise _restart(traces.of(translator))


def before_handler(translator: Any, /, *_: Any, **__: Any) -> None:
    if (check := _check_of(translator.output)) is not None:
        check.watcher.before_handler(translator)
        if check.pin_new_uses():
            raise _restart(traces.of(translator))


def read_marks(original: Original, e: Any, tx: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    """The parameters have PyTorch's names: `e` is the tensor, and `tx` the translator."""
    marked = carried.dimensions(e)
    hidden = marked and traces.of(tx).take_marks(traced.name_of(source), marked)
    with carried.hiding(e, hidden) if hidden else contextlib.nullcontext():
        return original(e, tx, source, *args, **kwargs)


def after_symbol(_: None, variable: Any, /, *__: Any, **___: Any) -> None:
    if (check := _check_of(variable.proxy.tracer.output_graph)) is not None:
        check.watcher.after_symbol(variable)


def after_node(node: Any, tracer: Any, /, *_: Any, **__: Any) -> None:
    if (check := _check_of(tracer.output_graph)) is not None:
        check.watcher.after_node(node)


def before_cleanup(output: Any) -> None:
    """A try that ends unfinished may have failed, or broken the graph, at an unlisted use."""
    if (check := _check_of(output)) is not None:
        check.watcher.catch_up()
        if check.pin_new_uses():
            check.is_worth_another_try = True
            symbols.forget_graph_breaks(output.root_tx)


def end_trace(trace: traces.Trace) -> None:
    """A trace that was not followed from end to end may have no symbol of ours."""
    check, trace.check, trace.unchecked = trace.check, None, None
    if trace.attempt is None:
        return
    if check is not None and patching.is_on(Feature.SYMBOLS):
        with patching.contained(Feature.SYMBOLS):
            if check.finish():
                raise _restart(trace)
            return
    if trace.pin_all():
        raise _restart(trace)


class Symbols(Steps):
    title = "the check of its symbols"

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        # The patches add two frames to the dozen that the tracer needs for each inlined call.
        _limits.append(limit := sys.getrecursionlimit())
        sys.setrecursionlimit(raised := min(limit + limit // 4, 2**31 - 1))
        try:
            yield
        finally:
            _limits.pop()
            if sys.getrecursionlimit() == raised:
                sys.setrecursionlimit(limit)

    def recover(self) -> bool:
        check, self.this.trace.check = self.this.trace.check, None
        return check is not None and check.is_worth_another_try
