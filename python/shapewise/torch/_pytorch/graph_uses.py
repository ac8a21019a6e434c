"""The list of what a graph may do with a symbol, and over which range.

Compiled code computes with symbols in C's integers, and casts them to a tensor's dtype, where
Python's integers have no limit. So each listed operation comes with the ranges in which the two
agree. Those become guards.
"""

import functools
import inspect
import math
import operator
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch._decomp

from . import state, tables

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Triton computes indices in 32 bits.
_MOST = 2**31 - 1
# And it divides integers as float32.
_MOST_IN_A_QUOTIENT = 2**24
_MOST_IN_FLOAT16 = 65_504
_MOST_EXPONENT = 8
_OWN_PACKAGES = ("torch", "einops", "builtins", "_operator", "math")
_OWN_OPERATORS = re.compile(r"(aten|prims|inductor|profiler|fsdp|_?c10d\w*|_dtensor|streams)::")
# The higher-order operators whose Python has been traced, or is a Triton kernel.
_OF_SUBGRAPHS = re.compile(
    r"cond|while_loop|map_impl|scan|associative_scan|invoke_subgraph|wrap\w*|\w+_checkpoint"
    r"|autograd_function_apply|flex_attention|triton_kernel_wrapper_\w+|dynamo_bypassing_wrapper"
)


class Range(NamedTuple):
    """An integer, and the ends between which it must stay."""

    node: Any
    least: int = -_MOST
    most: int = _MOST
    # If the node's value is a tensor: the integer, which comes from its sizes.
    of_sizes: Any = None

    @property
    def value(self) -> Any:
        return value_of(self.node) if self.of_sizes is None else self.of_sizes


class Unlisted(Exception):
    """Its arguments are the nodes of the symbols that are used so. A tensor's is for its sizes."""


def value_of(operand: Any) -> Any:
    return operand.meta.get("example_value") if isinstance(operand, torch.fx.Node) else operand


def symbols_in(operand: Any) -> list[Any]:
    nodes: list[Any] = []
    torch.fx.node.map_arg(operand, nodes.append)
    return [node for node in nodes if isinstance(value_of(node), SYMBOLS)]


def ranges(node: Any) -> list[Range]:
    """For any call. It has no value if the tracer failed at it."""
    if _runs_foreign_python(node):
        raise Unlisted(*node.all_input_nodes)
    if node.target is getattr and node.args[1] == "_base":
        # AOTAutograd takes a size of the base for that of the view.
        raise Unlisted(node)
    if not symbols_in(node.all_input_nodes):
        return _counts(node)
    operands = [*node.args, *node.kwargs.values()]
    if all(isinstance(value_of(it), (*SYMBOLS, int, float)) for it in operands) and (
        rule := _ON_NUMBERS.get(node.target)
    ):
        found = rule(*node.args)
        if found is None:
            raise Unlisted(*symbols_in(operands))
        return [it for it in [*found, Range(node)] if isinstance(it.value, torch.SymInt)]
    places = [*enumerate(node.args), *node.kwargs.items()]
    found = [it for place, operand in places for it in _as_argument(node, place, operand)]
    return found + _counts(node)


def _result_of(node: Any) -> Any:
    value = value_of(node)
    return next(iter(value), None) if isinstance(value, tuple | list) else value


def _runs_foreign_python(node: Any) -> bool:
    """Whether code that is not PyTorch's runs on the node's symbols, and no instruction shows."""
    for kind in (type(value_of(it)) for it in node.all_input_nodes):
        if issubclass(kind, torch.Tensor) and _package_of(kind) != "torch":
            return True
    target = node.target
    if isinstance(target, torch._ops.HigherOrderOperator):
        return not _OF_SUBGRAPHS.fullmatch(state.shipped_name(target))
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        name = str(target).replace(".", "::", 1)
        if _OWN_OPERATORS.match(name):
            return False
        # A custom operator's kernel gets real numbers. Its gradient and its decomposition do not.
        is_one = isinstance(target, torch._ops.OpOverload)
        overloads = [target] if is_one else [getattr(target, it) for it in target.overloads()]
        has_gradient = bool(getattr(_result_of(node), "requires_grad", True))
        return has_gradient or any(map(_is_taken_apart, overloads))
    return node.op == "call_function" and _package_of(target) not in _OWN_PACKAGES


def _is_taken_apart(operator: Any) -> bool:
    """By a composite kernel, a decomposition, or a rule for a mode, as a `triton_op` is."""
    decompositions = tables.loaded(tables.DECOMPOSITIONS).values()
    entry = torch._library.simple_registry.singleton.find(operator.name())
    return (
        operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        or any(operator in it for it in (torch._decomp.decomposition_table, *decompositions))
        or bool(
            entry.torch_dispatch_rules._data or operator.python_key_table or operator.py_kernels
        )
    )


def _package_of(value: Any) -> str:
    owner = value if hasattr(value, "__module__") else getattr(value, "__objclass__", type(value))
    return str(owner.__module__).partition(".")[0]


def _counts(node: Any) -> list[Range]:
    """A reduction's gradient may divide by the count of elements, as `mean`'s does. That is cast to
    the tensor's dtype, and in float16 it can become infinite."""
    result, found = _result_of(node), []
    for operand in node.all_input_nodes if isinstance(result, torch.Tensor) else ():
        value = value_of(operand)
        is_half = isinstance(value, torch.Tensor) and value.dtype is torch.float16
        if is_half and _size_symbols(value) - _size_symbols(result):
            count = value.numel() // torch.sym_max(result.numel(), 1)
            found += [Range(operand, 0, _MOST_IN_FLOAT16, count)] * isinstance(count, torch.SymInt)
    return found


def _size_symbols(tensor: Any) -> set[Any]:
    sizes = (it.node.expr for it in tensor.shape if isinstance(it, torch.SymInt))
    return {symbol for size in sizes for symbol in size.free_symbols}


def _are_integers(*operands: Any) -> bool:
    values = [value_of(it) for it in operands]
    return all(type(it) is torch.SymInt or (type(it) is int and abs(it) <= _MOST) for it in values)


def _is_of_integers(operand: Any) -> bool:
    """Whether it is a float that was computed from integers. Such a float is always positive."""
    return type(value_of(operand)) is torch.SymFloat and operand.target in _ON_NUMBERS


def _of_integers(*operands: Any) -> list[Range] | None:
    return [_keeping_sign(it) for it in operands] if _are_integers(*operands) else None


def _keeping_sign(operand: Any) -> Range:
    value = value_of(operand)
    hint = value.node.hint if isinstance(value, torch.SymInt) else value
    return Range(operand, -_MOST, -1) if hint is not None and hint < 0 else Range(operand, 0)


def _exactly(*operands: Any) -> list[Range] | None:
    return [Range(it) for it in operands] if _are_integers(*operands) else None


def _in_floats(*operands: Any) -> list[Range] | None:
    """Sums, products and quotients of positive numbers differ from Python's only by rounding."""
    constants = [it for it in operands if not isinstance(it, torch.fx.Node)]
    nodes = [it for it in operands if isinstance(it, torch.fx.Node)]
    if all(1e-9 <= it <= 1e9 for it in constants) and all(
        _are_integers(it) or _is_of_integers(it) for it in nodes
    ):
        return [Range(it, 1, _MOST_IN_A_QUOTIENT) for it in nodes]
    return None


def _sum_or_product(*operands: Any) -> list[Range] | None:
    return _exactly(*operands) or _in_floats(*operands)


def _quotient(dividend: Any, divisor: Any) -> list[Range] | None:
    if not _are_integers(dividend, divisor) or (type(divisor) is int and divisor < 1):
        return None
    return [_keeping_sign(dividend), Range(divisor, 1)]


def _power(base: Any, exponent: Any) -> list[Range] | None:
    if type(exponent) not in (int, float) or abs(exponent) > _MOST_EXPONENT:
        return None
    is_natural = type(exponent) is int and exponent >= 0
    return _exactly(base) if is_natural and _are_integers(base) else _in_floats(base)


def _rounded(operand: Any) -> list[Range] | None:
    """A float must be one step from integers, since SymPy reorders a longer computation. It also
    prints only 15 digits of a constant."""
    if _are_integers(operand):
        return [Range(operand)]
    if not (_is_of_integers(operand) and operand.target in (operator.truediv, operator.mul)):
        return None
    is_short = (type(it) is float and float(f"{it:.15g}") == it for it in operand.args)
    return [] if all(map(operator.or_, is_short, map(_are_integers, operand.args))) else None


def _comparison(*operands: Any) -> list[Range] | None:
    """It is decided by a guard, which Python evaluates."""
    values = [value_of(it) for it in operands]
    return [] if all(type(it) in (torch.SymInt, int) for it in values) else None


def _logic(*operands: Any) -> list[Range] | None:
    return [] if all(type(value_of(it)) in (torch.SymBool, bool) for it in operands) else None


_ON_NUMBERS: dict[Any, Any] = {
    **dict.fromkeys((operator.add, operator.iadd, operator.mul, operator.imul), _sum_or_product),
    **dict.fromkeys((operator.sub, operator.isub, operator.neg, operator.pos), _exactly),
    **dict.fromkeys((torch.sym_max, torch.sym_min, operator.index), _exactly),
    **dict.fromkeys((abs, operator.abs), _of_integers),
    **dict.fromkeys(
        (operator.floordiv, operator.ifloordiv, operator.mod, operator.imod), _quotient
    ),
    **dict.fromkeys((operator.truediv, torch.sym_float, math.sqrt, torch._sym_sqrt), _in_floats),
    **dict.fromkeys((torch.sym_int, math.ceil, math.floor, math.trunc), _rounded),
    **dict.fromkeys((operator.eq, operator.ne, operator.lt, operator.le), _comparison),
    **dict.fromkeys((operator.gt, operator.ge), _comparison),
    **dict.fromkeys((operator.and_, operator.or_, torch.sym_not), _logic),
    operator.not_: lambda it: _logic(it) if not _are_integers(it) else [],
    operator.pow: _power,
}

# The operations in which a symbol may be a value, which is cast to the tensors' dtype.
_ARITHMETIC = {"add", "sub", "mul", "truediv", "div"}
_OF_VALUES = _ARITHMETIC | {"eq", "ne", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max"}
_OF_VALUES |= {"clip"}
_OF_VALUES |= {"arange", "full", "full_like", "new_full", "fill", "masked_fill", "where", "setitem"}
_OF_VALUES |= {"tensor", "as_tensor", "new_tensor", "scalar_tensor"}
_DIVISIONS = {"floordiv", "floor_divide", "mod", "remainder"}
_CHECKS = {"_check", "_check_with", "_check_value", "_check_is_size", "_assert", "_assert_scalar"}
# The parameters of PyTorch's Python functions that are sizes.
_SIZES = {"size", "sizes", "shape", "output_size", "split_size", "split_size_or_sections"}
_WIDE_FLOATS = (torch.float32, torch.float64)
_AS_INTEGERS = {"int", "List[int]", "Optional[int]", "Optional[List[int]]"}


def _as_argument(node: Any, place: int | str, operand: Any) -> Iterator[Range]:
    name = name_of(node)
    for symbol in symbols_in(operand):
        kind, declared = type(value_of(symbol)), _declared_types(node, name, place)
        if kind is torch.SymBool and (name in _CHECKS or declared == {"bool"}):
            continue
        if kind is torch.SymInt and _is_a_size(node, name, place, declared):
            yield _keeping_sign(symbol)
        elif name in ("clamp", "clip") and torch.bool in _dtypes(node):
            # Inductor promotes the tensor for an integer, and not for a symbol.
            raise Unlisted(symbol)
        elif kind is torch.SymInt and name in _OF_VALUES:
            yield Range(symbol, *_exact_integers(node))
        elif kind is torch.SymInt and name in _DIVISIONS and place == 1:
            yield Range(symbol, 1, _exact_integers(node)[1])
        elif not (kind is torch.SymFloat and _takes_a_float(node, name, place, symbol)):
            raise Unlisted(symbol)


def values_in(node: Any) -> list[Any]:
    """The symbols that become elements of a tensor in a call."""
    if (
        not symbols_in(node.all_input_nodes)
        or (name := name_of(node)) not in _OF_VALUES | _DIVISIONS
    ):
        return []
    places = (*enumerate(node.args), *node.kwargs.items())
    return [
        symbol
        for place, operand in places
        for symbol in symbols_in(operand)
        if not _is_a_size(node, name, place, _declared_types(node, name, place))
    ]


def name_of(node: Any) -> str | None:
    """Of a method, or a function of PyTorch's or Python's. In-place forms have the plain name."""
    if node.op == "call_method":
        return str(node.target).strip("_")
    target = getattr(node.target, "overloadpacket", node.target)
    module, name = str(getattr(target, "__module__", "")), str(getattr(target, "__name__", ""))
    if module == "_operator":
        return name[1:] if name[1:] in _ARITHMETIC | _DIVISIONS else name
    is_own = module.partition(".")[0] == "torch" or isinstance(target, type(torch.Tensor.view))
    is_custom = module.startswith("torch._ops.") and module != "torch._ops.aten"
    return name.removesuffix("_") if is_own and not is_custom else None


def _is_a_size(node: Any, name: str | None, place: int | str, declared: set[str]) -> bool:
    target = node.target
    if name in ("getitem", "setitem"):
        return place == 1
    if name in ("Size", "sym_sum", *_CHECKS) or isinstance(target, torch._ops.HigherOrderOperator):
        # A higher-order operator hands it to a subgraph, whose nodes are checked too.
        return True
    if str(getattr(target, "__module__", "")).partition(".")[0] == "einops":
        return isinstance(place, str)
    if name is not None and inspect.isfunction(target):
        parameters = list(inspect.signature(target).parameters)
        if (place if isinstance(place, str) else "".join(parameters[place:][:1])) in _SIZES:
            return True
    return bool(declared & _AS_INTEGERS) and not any(
        "float" in it or "number" in it for it in declared
    )


def _declared_types(node: Any, name: str | None, place: int | str) -> set[str]:
    """The types that the overloads of the node's operator declare at a place."""
    family = getattr(node.target, "overloadpacket", node.target)
    if not isinstance(family, torch._ops.OpOverloadPacket):
        family = getattr(torch.ops.aten, name or "", None) or getattr(
            torch.ops.aten, f"{name}_", None
        )
    return _types_at(family, place) if isinstance(family, torch._ops.OpOverloadPacket) else set()


@functools.lru_cache(maxsize=1024)
def _types_at(family: Any, place: int | str) -> set[str]:
    found = set()
    for schema in (it for it in family._schemas.values() if "Tensor" in str(it)):
        if isinstance(place, str):
            found |= {str(it.type) for it in schema.arguments if it.name == place}
            continue
        positional = [str(it.type) for it in schema.arguments if not it.kwarg_only]
        # A list of sizes can be given as several arguments.
        is_spread = place >= len(positional) and positional[-1:] == ["List[int]"]
        found.update(positional[-1:] if is_spread else positional[place:][:1])
    return found


def _dtypes(node: Any) -> set[Any]:
    values = [value_of(it) for it in (node, *node.all_input_nodes)]
    return {it.dtype for it in values if isinstance(it, torch.Tensor)}


def _exact_integers(node: Any) -> tuple[int, int]:
    """The integers that every dtype of an operation holds exactly. A mask has no say."""
    least, most = -_MOST, _MOST
    dtypes = _dtypes(node)
    for dtype in dtypes - {torch.bool} or dtypes:
        if dtype is torch.bool:
            low, high = 0, 1
        elif dtype.is_floating_point or dtype.is_complex:
            high = int(2 / torch.finfo(dtype).eps)
            low = -high
        else:
            low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        least, most = max(least, low), min(most, high)
    return least, most


def _takes_a_float(node: Any, name: str | None, place: int | str, symbol: Any) -> bool:
    """An input that is a float becomes a tensor only in these operations. In any other it is
    compiled in, and then AOTAutograd's cache serves the graph for other values."""
    commutes = place == 0 and (name in ("add", "mul") or _is_of_integers(symbol))
    is_plain = name in _ARITHMETIC and not node.kwargs and (place == 1 or commutes)
    dtypes = _dtypes(node)
    return is_plain and bool(dtypes) and all(dtype in _WIDE_FLOATS for dtype in dtypes)
