"""The operations on numbers that raise for some values. For the releases that store frames.

The tracer runs one on the values that its symbols have in this call, and adds no guard. So the
code that it gives for a divisor of 8 passes its guards for 0, where a trace would have raised.
"""

import math
import operator
import re
from typing import Any

import torch

from .frames import as_guard
from .graph_uses import SYMBOLS, value_of
from .notes import Locals, Trace

_SIGNS = {"truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "lshift": "<<", "rshift": ">>"}
_TEMPLATES: dict[Any, str] = {
    getattr(operator, start + name): f"({{}}) {sign} ({{}})"
    for name, sign in _SIGNS.items()
    for start in ("", "i")
}
_TEMPLATES |= {pow: "pow({}, {})", divmod: "divmod({}, {})", math.pow: "math.pow({}, {})"}
_OF_MATH = re.compile(r"(?:_?sym_)?(sqrt|log2|a?(?:sin|cos|tan)h?)")


def computed(trace: Trace, at: Locals, result: Any) -> None:
    node = at["node"]
    if node.op != "call_function" or (template := _template(node.target)) is None:
        return
    operands = [*map(value_of, node.args)]
    are_numbers = all(isinstance(it, (*SYMBOLS, int, float)) for it in operands)
    if result is None:
        trace.refuse("has arithmetic that raised")
    elif are_numbers and None not in (texts := [*map(_text, operands)]):
        trace.computations[template.format(*texts)] = None


def _template(target: Any) -> str | None:
    if found := _OF_MATH.fullmatch(getattr(target, "__name__", "")):
        return f"math.{found[1]}({{}})"
    return _TEMPLATES.get(target)


def _text(operand: Any) -> str | None:
    """`None` if it depends on data, and so the tracer has no value to run it on."""
    if not isinstance(operand, torch.SymInt | torch.SymFloat | torch.SymBool):
        return repr(operand)
    expression, shapes = operand.node.expr, operand.node.shape_env
    has_sources = all(map(shapes.var_to_sources.get, expression.free_symbols))
    return as_guard(expression, shapes) if has_sources else None
