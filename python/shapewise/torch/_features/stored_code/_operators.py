"""The conditions on the custom operators that a graph calls."""

from typing import NamedTuple

from ...._native import Cure
from ..._fingerprint import long_digest
from ..._pytorch import declarations, extensions, layers, operators
from . import _reach
from ._bytecode import nested
from ._reasons import Mismatch, NotStorable


class Operator(NamedTuple):
    call: operators.Call
    digest: str


def record(calls: list[operators.Call]) -> list[Operator]:
    try:
        return [Operator(it, _digest(it)) for it in calls]
    except operators.Unknowable as reason:
        raise NotStorable(str(reason)) from reason


def check(stored: list[Operator]) -> None:
    for call, digest in stored:
        try:
            is_same = _digest(call) == digest
        except (operators.Unknowable, NotStorable, AttributeError):
            is_same = False
        if not is_same:
            parts = "schema, fake kernel, gradient or decomposition"
            raise Mismatch(f"the {parts} of {call.name} has changed", 1 << 21, Cure.RunAgain)


def _digest(call: operators.Call) -> str:
    lines, reached, kernels, in_backward = operators.ask(call)
    # A gradient may have other strides than the sample, and lead into another branch. So may an
    # input, if a kernel asks for more than its sizes and strides.
    names = {name for it in kernels for code in nested(it) for name in code.co_names}
    is_inexact = any(map(operators.BEYOND_A_SAMPLE.search, names))
    for part, codes in (("the gradient", in_backward), ("a kernel", kernels if is_inexact else ())):
        own_kernels = [kernels[it] for it in codes if layers.is_of_program(it.co_filename)]
        reach = _reach.of(own_kernels, enters_packages=False, sampled=reached)
        reach.whole(f"{part} of {call.name}")
    # What these read from outside the process shows in their answer.
    formulas = [it for operator in reached for it in declarations.formulas(operator)]
    is_asked = call.arguments is not None
    asked = [*kernels.values(), *formulas] if is_asked else []
    lines.append(_reach.of(asked, differentiates=True).digest)
    for operator in dict.fromkeys(reached):
        own = (it.value for it in extensions.found() if _is_for(it.operator, operator))
        unasked = () if is_asked else formulas
        rules = [*declarations.of(operator), *own, *unasked]
        reach = _reach.of(rules, differentiates=True, sampled=reached)
        lines.append(reach.whole(f"a rule for {operator}"))
    return long_digest(lines)


def _is_for(key: object, operator: object) -> bool:
    return key is operator or key is getattr(operator, "overloadpacket", operator)
