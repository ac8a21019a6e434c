"""Finds the uses of a set that can tell its order. For the releases that store frames.

Any call that gets a set can, unless it is listed here.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch._dynamo import variables

from .notes import Trace, real, realized
from .python_uses import kind_of

# A result of these may be a set again, which is known by its members.
_FREE_OF_ORDER = re.compile(
    r"(__)?(len|bool|not_|truth|type|id|hash|isinstance|callable|(get|has|set)attr|(get|set)item"
    r"|contains|eq|ne|[lg][te]|is_(not)?|[ir]?(or|and|xor|sub)_?|(frozen)?set|append|insert|get"
    r"|setdefault|pop|is_?tensor)(__)?"
)
# The tracer goes on into these, or hands their arguments to another variable.
_LEAD_ON = re.compile(
    r"User|Module|Partial|Polyfilled|Lazy|Generator|Super|Wrapp|AutogradFunction|Descriptor"
    r"|^GetAttrVariable|CallMethod|BoundBuiltin|InstructionTranslator"
)


def is_set(variable: Any) -> bool:
    is_variable = issubclass(type(variable), variables.VariableTracker)
    return is_variable and issubclass(kind_of(variable), set | frozenset)


def members(variable: Any) -> list[Any]:
    if issubclass(type(variable := realized(variable)), variables.LazyVariableTracker):
        return list(variable.peek_value())
    # Before 2.16, the variable of a subclass holds that of a set.
    return [_member(key.vt) for key in (vars(variable).get("_base_vt") or variable).items]


def called(trace: Trace, at: Mapping[str, Any]) -> None:
    """For each `call_function` and `call_method` of the tracer's."""
    if not (given := [it for it in at.get("args", ()) if is_set(it)]):
        return
    callee = realized(at.get("self"))
    name = at.get("name") or getattr(real(callee), "__name__", "")
    if not (is_set(callee) or _LEAD_ON.search(type(callee).__name__)):
        _went_through(trace, () if _FREE_OF_ORDER.fullmatch(name) else given)


def iterated(trace: Trace, at: Mapping[str, Any]) -> None:
    _went_through(trace, filter(is_set, [at["self"]]))


def _went_through(trace: Trace, given: Iterable[Any]) -> None:
    trace.iterated += map(members, given)


def _member(variable: Any) -> Any:
    if type(variable) is variables.TupleVariable and variable.is_python_constant():
        value = variable.as_python_constant()
        if variables.ConstantVariable.is_literal(value):
            return value
    return real(variable)
