"""Follows a trace, and finds where it uses a symbol in a way that is not on the two lists."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from . import casts, graph_uses, python_uses, traced
from .graph_uses import Range
from .python_uses import Verdict

Quantity = tuple[str, int | None]
# The traced frames as files and lines, innermost last.
Stack = list[tuple[str, int]]


class Use(NamedTuple):
    node: Any
    stack: Stack
    # False if the use is listed, and this value is outside its range.
    is_for_all_values: bool = True


class Watcher:
    """For one of Dynamo's tries at a frame. Until a symbol has appeared, it judges nothing."""

    def __init__(self, output: Any, *, may_guard: bool) -> None:
        self.output, self._may_guard = output, may_guard
        #: The unlisted uses so far.
        self.uses: list[Use] = []
        #: The ranges that the listed ones need.
        self.ranges: dict[tuple[Any, int, int], Range] = {}
        # What each translator is in the middle of, and the line that it is on.
        self._doing: dict[Any, functools.partial[Verdict]] = {}
        self._lines: dict[Any, int] = {}
        # The generators whose values go to an unlisted use, by their translators.
        self._feeding: set[Any] = set()
        self._nodes: list[tuple[Any, Stack]] = []
        self._casts = casts.Casts()
        # The calls that came before the first symbol.
        self._earlier = collections.deque[Any]()
        self._has_symbols = False
        # The translators whose instruction has made a symbol, which a lazy operand may have become.
        self._to_review: set[Any] = set()

    def before_instruction(self, translator: Any) -> None:
        self.catch_up()
        self._doing.pop(translator, None)
        if translator.instruction_pointer is None:
            return
        instruction = translator.instructions[translator.instruction_pointer]
        self._lines[translator] = instruction.starts_line or translator.lineno
        if entry := python_uses.of_instruction(instruction.opname, instruction.arg):
            count, rule = entry
            operands = translator.stack[0 if count is None else len(translator.stack) - count :]
            self._begin(translator, functools.partial(rule, *operands))
        elif self._has_symbols and instruction.opname in ("RETURN_VALUE", "YIELD_VALUE"):
            callers = self.output._current_tx[-2:-1]
            if translator in self._feeding or any(map(self._is_opaque, callers)):
                self._refuse(Verdict(translator.stack[-1:]), translator)

    def before_call(self, translator: Any, function: Any, args: Any, kwargs: Any) -> None:
        judge = functools.partial(python_uses.of_call, function, args, kwargs)
        self._begin(translator, judge)
        # An iterator that is made now can take the symbols that come later.
        if not self._has_symbols and python_uses.may_make_iterator(function):
            self._refuse(judge(), translator)

    def before_handler(self, translator: Any) -> None:
        """An instruction has raised. With a symbol for an operand, it may not be Python's error."""
        self.catch_up()
        for operand in self._doing[translator].args if translator in self._doing else ():
            if (node := python_uses.node_of(operand, with_sizes=False)) is not None:
                self.uses.append(Use(node, self._stack(translator), is_for_all_values=False))

    def after_symbol(self, variable: Any) -> None:
        translator = self.output.current_tx
        self._has_symbols = True
        self._to_review.add(translator)
        if self._is_opaque(translator):
            self.uses.append(Use(variable.proxy.node, self._stack(translator)))

    def after_node(self, node: Any) -> None:
        if not self.output.shape_env.var_to_sources:
            self._earlier += [node] * node.op.startswith("call")
            return
        if node.op.startswith("call"):
            self._nodes.append((node, self._stack(self.output.current_tx)))
        elif node.op == "placeholder" and self.output._current_tx:
            # A tensor's sizes can be read with no variable made for them.
            self._has_symbols = True
            self._to_review.add(self.output.current_tx)

    def catch_up(self) -> None:
        """Judges what the last instruction has left. A node gets its value after it is made."""
        while self._to_review:
            if (translator := self._to_review.pop()) in self._doing:
                self._refuse(self._doing[translator](), translator)
        while self._nodes:
            while self._earlier:
                self._casts.lost_in(self._earlier.popleft())
            node, stack = self._nodes.pop(0)
            self.uses += [Use(symbol, stack) for symbol in self._casts.lost_in(node)]
            try:
                for needed in graph_uses.ranges(node):
                    self._require(needed, stack)
            except graph_uses.Unlisted as unlisted:
                self.uses += [Use(symbol, stack) for symbol in unlisted.args]

    def quantities(self, node: Any) -> set[Quantity]:
        """The inputs' sizes and numbers that a node's value comes from, or is known to equal."""
        shapes, own = self.output.shape_env, set(_symbols_behind(node))
        if not own:
            return set()
        free = {it for symbol in own for it in shapes.replace(symbol).free_symbols}
        return {
            traced.quantity_of(source)
            for symbol, sources in shapes.var_to_sources.items()
            if symbol in own or free & shapes.replace(symbol).free_symbols
            for source in sources
        }

    def free_quantities(self) -> set[Quantity]:
        """The inputs' sizes and numbers that are still symbols."""
        shapes = self.output.shape_env
        return {
            (source, dimension)
            for symbol, source, dimension in traced.symbol_sources(shapes)
            if not shapes.replace(symbol).is_number
        }

    def _begin(self, translator: Any, judge: "functools.partial[Verdict]") -> None:
        self._doing[translator] = judge
        if self._has_symbols:
            self._refuse(judge(), translator)

    def _is_opaque(self, translator: Any) -> bool:
        return translator in self._doing and self._doing[translator]().is_opaque

    def _refuse(self, verdict: Verdict, translator: Any) -> None:
        for part in python_uses.parts(self.output, verdict.unlisted) if verdict.unlisted else ():
            if (node := python_uses.node_of(part, with_sizes=verdict.reads_sizes)) is not None:
                self.uses.append(Use(node, self._stack(translator)))
            elif (generator := vars(part).get("inline_tracer")) is not None:
                self._feeding.add(generator)
        asked = (python_uses.node_of(it, with_sizes=False) for it in verdict.bounded)
        if any(free_unbacked_symbols(graph_uses.value_of(it)) for it in asked if it is not None):
            # The count of what `nonzero` finds has a bound only if the input's sizes are constants.
            inputs = self.output.root_tracer.graph.find_nodes(op="placeholder")
            self.uses += [Use(it, self._stack(translator)) for it in inputs]

    def _require(self, needed: Range, stack: Stack) -> None:
        value = needed.value
        if free_unbacked_symbols(value):
            # It depends on a tensor's data, and so is a symbol in stock PyTorch too.
            return
        if not self._may_guard:
            self.uses += [] if _is_always_so(needed) else [Use(needed.node, stack)]
        elif not needed.least <= value.node.hint <= needed.most:
            self.uses.append(Use(needed.node, stack, is_for_all_values=False))
        elif not _is_always_so(needed):
            self.ranges.setdefault((value.node.expr, needed.least, needed.most), needed)

    def _stack(self, translator: Any) -> Stack:
        stack = []
        while translator is not None:
            line = self._lines.get(translator, translator.lineno)
            stack.append((translator.f_code.co_filename, line))
            translator = getattr(translator, "parent", None)
        return stack[::-1]


def _is_always_so(needed: Range) -> bool:
    """A tensor's own size is as good a size as any, however large."""
    number = needed.value.node
    if not (number.expr.is_Symbol and needed.least <= 2 and needed.most == Range(None).most):
        return bool(number.expr.is_number)
    sources: Sequence[Any] = number.shape_env.var_to_sources.get(number.expr, ())
    return needed.least == 0 and any(traced.quantity_of(it)[1] is not None for it in sources)


def _symbols_behind(node: Any) -> Iterator[Any]:
    """An expression forgets a symbol that has been replaced, so the operands are asked too."""
    pending, seen = [node], {node}
    while pending:
        value = graph_uses.value_of(node := pending.pop())
        for number in value.shape if isinstance(value, torch.Tensor) else [value]:
            if isinstance(number, graph_uses.SYMBOLS):
                yield from getattr(number.node._expr, "free_symbols", ())
        operands = set(graph_uses.symbols_in(node.all_input_nodes)) - seen
        pending += operands
        seen |= operands


def guard(needed: Range) -> None:
    """Has the graph serve only the calls in which the range holds."""
    value = needed.value
    bool(value >= needed.least)
    bool(value <= needed.most)


def guard_hooks(output: Any) -> None:
    """Dynamo leaves out its guards that modules have no hooks."""
    for it in list(output.guards):
        if it.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            install_guard(it.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def forget_graph_breaks(translator: Any) -> None:
    """Dynamo expects its next try to take the same path, which it may not with a symbol less."""
    translator.speculation_log.clear()


def restart(translator: Any) -> Exception:
    """The error that has Dynamo trace the frame again."""
    forget_graph_breaks(translator)
    restart: Exception = torch._dynamo.exc.RestartAnalysis(restart_reason="a symbol was pinned")
    return restart
