"""The conditions on the custom operators that a graph calls."""

from typing import NamedTuple

from ...._native import Cure
from ..._fingerprint import long_digest
from ..._pytorch import declarations, extensions, operators, state
from . import _reach
from ._authors import Author
from ._graph_facts import GraphFacts
from ._reasons import Mismatch, NotStorable


class Operator(NamedTuple):
    call: operators.Call
    # Whether the program's code is handed the call, and so may choose another overload.
    may_move: bool
    # Whether only the compile has met it, so that there is no sample of the call.
    is_inserted: bool
    digest: str


def record(graph: GraphFacts) -> list[Operator]:
    known, may_move = [(it, False) for it in graph.operator_calls()], graph.may_move_calls()
    known += ((operators.Call(it, None), True) for it in graph.inserted_operators())
    try:
        return [Operator(it, may_move, new, _digest(it, may_move, new)) for it, new in known]
    except operators.Unknowable as reason:
        raise NotStorable(str(reason)) from reason


def check(stored: list[Operator]) -> None:
    for call, may_move, is_inserted, digest in stored:
        try:
            is_same = _digest(call, may_move, is_inserted) == digest
        except (operators.Unknowable, NotStorable, AttributeError):
            is_same = False
        if not is_same:
            parts = "schema, fake kernel, gradient or decomposition"
            raise Mismatch(f"the {parts} of {call.name} has changed", 1 << 21, Cure.RunAgain)


def _digest(call: operators.Call, may_move: bool, is_inserted: bool) -> str:
    lines, reached, watcher = operators.ask(call)
    if is_inserted:
        return _reach.of(reached[0], differentiates=True).whole(f"a rule for {call.name}")
    # The compile's tensors are not quite the sample's, and may lead into another branch.
    sampled = [*reached, *watcher.called]
    own_kernels = [*watcher.programs.values()]
    reach = _reach.of(own_kernels, enters_packages=False, sampled=sampled, author=Author.PROGRAM)
    lines.append(reach.whole(f"a kernel or the gradient of {call.name}"))
    # What a package's kernels read from outside the process shows in their answer.
    formulas = [it for operator in reached for it in declarations.formulas(operator)]
    is_asked = call.arguments is not None
    asked = [*watcher.kernels.values(), *formulas] if is_asked else []
    lines.append(_reach.of(asked, differentiates=True).digest)
    for operator in dict.fromkeys(reached):
        own = (it.entry for it in extensions.rules_of(operator) if _is_for(it.operator, operator))
        unasked = () if is_asked else formulas
        rules = [*declarations.of(operator), *own, *unasked]
        reach = _reach.of(rules, differentiates=True, sampled=reached)
        lines.append(reach.whole(f"a rule for {operator}"))
    if may_move:
        family = state.overloads(state.family_of(reached[0]))
        others = _reach.of([it for it in family if it not in reached], differentiates=True)
        lines.append(others.whole(f"another overload of {call.name}"))
    return long_digest(lines)


def _is_for(key: object, operator: object) -> bool:
    return key is operator or key is state.family_of(operator)
