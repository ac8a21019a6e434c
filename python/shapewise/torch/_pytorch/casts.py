"""Follows the tensors that are made of symbols and constants alone.

Inductor computes their elements as it compiles. It casts a constant and wraps it round, and does
neither to a symbol: `torch.tensor(n).bool()` stays `n`.
"""

import re
from typing import Any, NamedTuple

import torch

from .graph_uses import name_of, value_of, values_in

# These read only the layout of their first tensor.
_REPLACES = re.compile(r"\w+_like|new_\w+|fill|zero|copy|setitem")
# Inductor computes nothing ahead for these.
_ENDS = re.compile(r"arange|rand\w*|empty\w*|eq|ne|[lg][te]")
_KEEPS = re.compile(
    r"to|int|long|type|view|reshape|expand|repeat|(un)?squeeze|getitem|clone|contiguous|detach|cat"
    r"|stack|pad|(as_|new_|scalar_)?tensor|(new_)?full(_like)?|fill|copy|setitem"
)


class _Made(NamedTuple):
    symbols: frozenset[Any] = frozenset()
    # Then an element may be past the range that its symbols are guarded for.
    is_computed: bool = False


class Casts:
    def __init__(self) -> None:
        self._made: dict[Any, _Made] = {}

    def take(self, node: Any) -> None:
        """For each call, as it is added to the graph."""
        tensors = [it for it in node.all_input_nodes if torch.is_tensor(value_of(it))]
        if _REPLACES.fullmatch(name := name_of(node) or ""):
            tensors = tensors[1:]
        if _ENDS.fullmatch(name) or not all(it in self._made for it in tensors):
            return
        parts = [self._made[it] for it in tensors]
        symbols = frozenset(values_in(node)).union(*(it.symbols for it in parts))
        is_computed = not _KEEPS.fullmatch(name) or any(it.is_computed for it in parts)
        self._made[node] = _Made(symbols, bool(symbols) and is_computed)
        if symbols and _writes(node):
            self._made[node.args[0]] = self._made[node]

    def lost_in(self, node: Any) -> set[Any]:
        """The symbols whose cast the call may lose, once it has its value."""
        given = [it for it in node.all_input_nodes if self._made.get(it, _Made()).symbols]
        if not given or _ENDS.fullmatch(name := name_of(node) or ""):
            return set()
        result = value_of(node.args[0] if _writes(node) else node)
        if not torch.is_tensor(result) or result.is_floating_point():
            return set()
        is_kept = _KEEPS.fullmatch(name) and not any(self._made[it].is_computed for it in given)
        is_wide = result.dtype is torch.int64 or (result.dtype is torch.int32 and is_kept)
        kinds = {getattr(value_of(it), "dtype", result.dtype) for it in given}
        if (is_kept and kinds == {result.dtype}) or (
            is_wide and not any(it.is_floating_point for it in kinds)
        ):
            return set()
        return {symbol for it in given for symbol in self._made[it].symbols}


def _writes(node: Any) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    is_in_place = name == "setitem" or (name.endswith("_") and not name.endswith("__"))
    return is_in_place and bool(node.args) and isinstance(node.args[0], torch.fx.Node)
