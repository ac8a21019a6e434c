"""Makes f-strings right for the integers that a profile turns into symbols.

Dynamo 2.8 to 2.16 formats a symbol's value as a string, so `f"{n:03}"` pads on the wrong side and
`f"{n:03d}"` fails. In 2.11 the result of formatting an argument is the integer itself.
"""

from typing import Any

_CONVERSION_FLAGS = 0x03


def repair() -> None:
    """Does nothing on a release that formats symbols in another way."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
        from torch._dynamo.variables.lazy import LazySymNodeFormatString, LazyVariableTracker
        from torch._dynamo.variables.tensor import SymNodeVariable

        stock = Translator._format_value
    except (ImportError, AttributeError):
        return

    class Formatted(LazySymNodeFormatString):  # type: ignore[misc]
        """Guards on the value only if the text is used, which an assertion's rarely is."""

        is_converted = False

        def __repr__(self) -> str:
            value = self.sym_node_var.evaluate_expr()
            template: str = self.fmt_var.as_python_constant()
            return template.format(str(value) if self.is_converted else value)

    def _format_value(translator: Any, specification: Any, flags: int) -> Any:
        if not isinstance(translator.stack[-1], SymNodeVariable):
            return stock(translator, specification, flags)
        text = Formatted(translator.pop(), specification)
        text.is_converted = bool(flags & _CONVERSION_FLAGS)
        return translator.push(LazyVariableTracker.create(text, source=None))

    Translator._format_value = _format_value
