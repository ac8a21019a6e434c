"""Follows the tensors that are made of symbols and constants alone.

Inductor computes their elements as it compiles. It casts a constant and wraps it round, and does
neither to a symbol: `torch.tensor(n).bool()` stays `n`, and `torch.tensor(n).float()` an integer.
"""

import re
from typing import Any, NamedTuple

import torch

from .graph_uses import name_of, symbols_in, value_of, values_in

# Whose elements a call reads, where that is not every tensor's.
_SKIPS_THE_FIRST = re.compile(r"\w+_like|new_\w+|fill|zero|copy|setitem")
_READS_THE_FIRST = re.compile(r"to|\w+_as")
# Inductor computes nothing ahead for these.
_UNKNOWN = re.compile(r"rand\w*|empty\w*|multinomial|argm(in|ax)")
# Nor for these, unless their operands are constants.
_ENDS = re.compile(r"eq|ne|[lg][te]|log(2|10|1p)?|exp|r?sqrt|sin|cos")
_COMPUTES = re.compile(r"[ir]?(add|sub|mul|pow|neg|square|cumsum|sum|prod|lshift)\w*")


class _Made(NamedTuple):
    symbols: frozenset[Any] = frozenset()
    # Then an element may be past the range that its symbols are guarded for.
    is_computed: bool = False
    # Its elements go by their places, as in `arange`, so static code has no constant either.
    is_a_range: bool = False


class _Call(NamedTuple):
    node: Any
    name: str
    # The symbols that it takes as elements.
    values: list[Any]
    # The tensors that it reads and that hold no data.
    parts: list[tuple[Any, _Made]]
    reads_no_data: bool

    def result(self) -> _Made | None:
        """`None` if Inductor does not compute it ahead."""
        own = {*self.values}.union(*(it.symbols for _, it in self.parts))
        is_a_range = self.name == "arange" or any(it.is_a_range for _, it in self.parts)
        if _UNKNOWN.fullmatch(self.name) or (_ENDS.fullmatch(self.name) and (own or is_a_range)):
            return None
        if is_a_range and self.name == "getitem":
            own.update(symbols_in(self.node.all_input_nodes))
        computes = _COMPUTES.fullmatch(self.name) or any(it.is_computed for _, it in self.parts)
        return _Made(frozenset(own), bool(computes and own), is_a_range)

    def lost_as(self, dtype: torch.dtype, is_computed: bool) -> set[Any]:
        uniform = [(it, made) for it, made in self.parts if made.symbols and not made.is_a_range]
        symbols = {symbol for _, made in uniform for symbol in made.symbols}
        if dtype.is_floating_point or dtype.is_complex:
            values = [it for it in self.values if type(value_of(it)) is torch.SymInt]
            factors = len(values) + sum(it != _Made() for _, it in self.parts)
            overflows = self.reads_no_data and _multiplies(self.node, self.name, factors)
            return symbols.union(values) if overflows else set()
        dtypes = {it.dtype for it, _ in uniform}
        if any(it.is_floating_point for it in dtypes):
            return symbols
        holds_it = dtypes == {dtype} or dtype is torch.int32
        return set() if dtype is torch.int64 or (holds_it and not is_computed) else symbols


class Casts:
    def __init__(self) -> None:
        # By storage, which views and the inputs of subgraphs share. Each is kept with its entry.
        self._made: dict[int, tuple[Any, _Made]] = {}

    def lost_in(self, node: Any) -> set[Any]:
        """The symbols whose cast a call may lose. It must get every call, in the graph's order."""
        name = name_of(node) or ""
        # A subclass's override would get each look at a tensor.
        with torch._C.DisableTorchFunction():
            if not (results := _tensors(node.args[0] if name == "setitem" else node)):
                return set()
            tensors = _read_by(node, name)
            parts = [(it, made) for it in tensors if (made := self._of(it)) is not None]
            call = _Call(node, name, values_in(node), parts, len(parts) == len(tensors))
            if (made := call.result()) is None:
                return set()
            for result in results:
                if call.reads_no_data:
                    self._add(result, made)
                elif self._of(result) == _Made():
                    # Data has been written into it.
                    del self._made[_storage_of(result)]
            return call.lost_as(results[0].dtype, made.is_computed)

    def _of(self, tensor: Any) -> _Made | None:
        if (found := self._made.get(_storage_of(tensor))) is None:
            return None
        is_one = tensor.layout != torch.strided or tensor.is_nested or _has_one_element(tensor)
        return found[1]._replace(is_a_range=False) if is_one else found[1]

    def _add(self, tensor: Any, made: _Made) -> None:
        known = self._made.get(key := _storage_of(tensor), (None, made))[1]
        is_computed, is_a_range = map(max, known[1:], made[1:])
        self._made[key] = tensor, _Made(known.symbols | made.symbols, is_computed, is_a_range)


def _has_one_element(tensor: Any) -> bool:
    """It may be repeated. No guard is added."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return all((type(a) is int and a == 1) or (type(b) is int and b == 0) for a, b in steps)


def _tensors(node: Any) -> list[Any]:
    value = value_of(node)
    return [*filter(torch.is_tensor, value if isinstance(value, tuple | list) else [value])]


def _read_by(node: Any, name: str) -> list[Any]:
    """One that is given twice is there twice."""
    if name == "mul" and any(type(it) is int and it == 0 for it in node.args):
        return []
    tensors: list[Any] = []
    named = [it for key, it in node.kwargs.items() if key != "out"]
    torch.fx.node.map_arg((node.args, named), lambda it: tensors.extend(_tensors(it)))
    if _READS_THE_FIRST.fullmatch(name):
        return tensors[:1]
    return tensors[1:] if _SKIPS_THE_FIRST.fullmatch(name) else tensors


def _storage_of(tensor: Any) -> int:
    try:
        return int(tensor.untyped_storage()._cdata)
    except RuntimeError:
        # It is sparse, or is wrapped by a transform.
        return id(tensor)


def _multiplies(node: Any, name: str, factors: int) -> bool:
    """Whether it makes a product of integers that stand for floats, which can overflow."""
    if name in ("pow", "ipow", "float_power"):
        exponents = (*node.args[1:], node.kwargs.get("exponent"))
        return any(type(it) in (int, float) and it >= 2 for it in exponents)
    return name == "square" or (name in ("mul", "multiply") and factors > 1)
