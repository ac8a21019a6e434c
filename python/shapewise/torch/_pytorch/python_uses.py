"""The list of what traced Python may do with a symbol.

Dynamo traces a symbol with other code than a constant, and that code does not always mean what
Python means: `"{}".format(s)` gives the symbol's name, and `(s > 4) is True` is false. So each
instruction and call is unlisted, unless it only moves a value, runs code that is traced in its
turn, or becomes a node of the graph, which `graph_uses.py` checks.
"""

import collections
import enum
import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.variables import LazyVariableTracker, SymNodeVariable, VariableTracker

from . import origins


class Verdict(NamedTuple):
    # The operands in which no symbol may be, at any depth.
    unlisted: Sequence[Any] = ()
    # Whether the same goes for every symbol that is made, returned or yielded while it runs.
    is_opaque: bool = False
    # Whether it can read a tensor's sizes unseen, so that those count too.
    reads_sizes: bool = False
    # The operands of which it tells the bounds, if they depend on a tensor's data.
    bounded: Sequence[Any] = ()


Rule = Callable[..., Verdict]
LISTED = Verdict()
_NUMBERS = (int, float, bool)
_SEQUENCES = (list, tuple, collections.deque)
_HEAP_TYPE = 1 << 9


def kind_of(variable: Any) -> type:
    """The Python type that a variable stands for. A lazy one is not made to add its guards."""
    variable = variable.unwrap()
    if issubclass(type(variable), LazyVariableTracker):
        return type(variable._cache.value)
    try:
        kind = variable.python_type()
    except Exception:
        return object
    return kind if isinstance(kind, type) else object


def _is(variable: Any, *kinds: type) -> bool:
    return issubclass(kind_of(variable), kinds)


def _is_a(variable: Any, *class_names: str) -> bool:
    """By name, since each release has classes that others lack."""
    return any(base.__name__ in class_names for base in type(variable).__mro__)


def _listed(*_: Any) -> Verdict:
    return LISTED


def _unlisted(*operands: Any) -> Verdict:
    return Verdict(operands, is_opaque=True)


def _not_of_a_number(value: Any, *_: Any) -> Verdict:
    return Verdict([value]) if _is(value, *_NUMBERS) else LISTED


def _truth(value: Any) -> Verdict:
    return Verdict([value]) if _is(value, float) else LISTED


def _identity(left: Any, right: Any) -> Verdict:
    return Verdict([left, right]) if _is(left, *_NUMBERS) and _is(right, *_NUMBERS) else LISTED


def _operation(*operands: Any) -> Verdict:
    """Arithmetic or a comparison. On numbers and tensors it becomes a node."""
    is_node = all(kind_of(it) in _NUMBERS or _is(it, torch.Tensor) for it in operands)
    return (
        LISTED if is_node or all(_is(it, *_SEQUENCES) for it in operands) else _unlisted(*operands)
    )


def _product(left: Any, right: Any) -> Verdict:
    if _is(left, *_SEQUENCES) or _is(right, *_SEQUENCES):
        return Verdict([it for it in (left, right) if not _is(it, *_SEQUENCES)])
    return _operation(left, right)


def _subscript(container: Any, key: Any, *_: Any) -> Verdict:
    """The tracer guards on the value of a list's index. A key's hash or a slice it gets wrong."""
    is_index = kind_of(container) in (list, tuple, torch.Size) and kind_of(key) is int
    return LISTED if is_index or _is(container, torch.Tensor) else Verdict([key])


def _membership(item: Any, container: Any) -> Verdict:
    if kind_of(item) is int and _are_integers(vars(container.unwrap()).get("items")):
        return LISTED if kind_of(container) in (list, tuple) else _unlisted(item, container)
    return Verdict([item]) if _is(container, Mapping) else _unlisted(item, container)


def _extreme(*operands: Any) -> Verdict:
    """`min` or `max`. Of an integer and a float, the tracer always makes a float."""
    items = vars(operands[0].unwrap()).get("items") if len(operands) == 1 else operands
    return LISTED if _are_integers(items) else _unlisted(*operands)


def _are_integers(items: Any) -> bool:
    return isinstance(items, list | tuple) and all(kind_of(it) is int for it in items)


def _conversion(*operands: Any) -> Verdict:
    is_node = len(operands) == 1 and kind_of(operands[0]) in (int, float)
    return LISTED if is_node else _unlisted(*operands)


def _mapping(function: Any, *iterables: Any) -> Verdict:
    is_traced = _is_traced(_realized(function))
    return LISTED if is_traced else Verdict(iterables, is_opaque=True, reads_sizes=True)


# These move values, or steer the trace by other means than a symbol. Calls come to `of_call`.
_MOVES = (
    *("LOAD_FAST", "LOAD_CONST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_SMALL_INT"),
    *("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT", "LOAD_SUPER_ATTR", "LOAD_SPECIAL"),
    *("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR", "DELETE_FAST", "DELETE_ATTR"),
    *("DELETE_DEREF", "MAKE_", "SET_FUNCTION_ATTRIBUTE", "COPY", "SWAP", "ROT_", "DUP_TOP"),
    *("POP_TOP", "POP_ITER", "PUSH_", "NOP", "NOT_TAKEN", "CACHE", "RESUME", "EXTENDED_ARG"),
    *("BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE", "BUILD_CONST_KEY_MAP", "BUILD_STRING", "LIST_"),
    *("DICT_", "UNPACK_", "GET_ITER", "GET_LEN", "FOR_ITER", "END_", "JUMP_FORWARD", "JUMP_BACK"),
    *("JUMP_ABSOLUTE", "RETURN_", "YIELD_", "GET_YIELD_FROM_ITER", "SEND", "GEN_START", "IMPORT_"),
    *("CALL", "PRECALL", "KW_NAMES", "SETUP_", "BEFORE_WITH", "WITH_", "POP_BLOCK", "POP_EXCEPT"),
    *("RAISE_VARARGS", "RERAISE", "CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH"),
)
# By the start of an instruction's name: how many values it takes from the stack, and its rule.
_INSTRUCTIONS: dict[str, tuple[int, Rule]] = {
    "POP_JUMP_": (1, _truth),
    "JUMP_IF_": (1, _truth),
    "TO_BOOL": (1, _truth),
    "UNARY_NOT": (1, _truth),
    "UNARY_": (1, _operation),
    "LOAD_ATTR": (1, _not_of_a_number),
    "LOAD_METHOD": (1, _not_of_a_number),
    "IS_OP": (2, _identity),
    "CONTAINS_OP": (2, _membership),
    "COMPARE_OP": (2, _operation),
    "BINARY_SUBSCR": (2, _subscript),
    "DELETE_SUBSCR": (2, _subscript),
    "STORE_SUBSCR": (2, _subscript),
    "BINARY_SLICE": (
        3,
        lambda sliced, *ends: LISTED if _is(sliced, torch.Tensor) else Verdict(ends),
    ),
    "STORE_SLICE": (
        3,
        lambda sliced, *ends: LISTED if _is(sliced, torch.Tensor) else Verdict(ends),
    ),
    "BINARY_MULTIPLY": (2, _product),
    "BINARY_": (2, _operation),
    "INPLACE_": (2, _operation),
    "MAP_ADD": (2, lambda key, _: Verdict([key])),
    "SET_": (1, _unlisted),
    "CONVERT_VALUE": (1, _unlisted),
    "FORMAT_SIMPLE": (1, _unlisted),
    "FORMAT_WITH_SPEC": (2, _unlisted),
}
# What `BINARY_OP` stands for, by its argument, where that is not plain arithmetic.
_BINARY: dict[int, Rule] = {5: _product, 18: _product, 26: _subscript}


@functools.cache
def of_instruction(name: str, argument: int | None) -> tuple[int | None, Rule] | None:
    """How many values it takes, or `None` for all, and its rule. `None` if it only moves them."""
    if name.startswith(_MOVES):
        return None
    if name == "BINARY_OP":
        return 2, _BINARY.get(argument or 0, _operation)
    if name == "BUILD_MAP":
        return 2 * (argument or 0), lambda *items: Verdict(items[::2])
    if name == "BUILD_SET":
        return argument, _unlisted
    if name == "FORMAT_VALUE":
        return 1 + bool((argument or 0) & 4), _unlisted
    rules = (rule for start, rule in _INSTRUCTIONS.items() if name.startswith(start))
    return next(rules, (None, _unlisted))


# Variables whose call is traced, or becomes a node.
_TRACED = (
    *("BaseUserFunctionVariable", "PolyfilledFunctionVariable", "NNModuleVariable"),
    *("TorchHigherOrderOperatorVariable", "AutogradFunctionApplyVariable", "TritonKernelVariable"),
)
_BUILTINS: dict[Any, Rule] = {
    **dict.fromkeys((len, isinstance, issubclass, type, callable, super, vars, print), _listed),
    **dict.fromkeys((tuple, list, dict, slice, zip, reversed, iter, next, sum, all, any), _listed),
    **dict.fromkeys((torch.Size, collections.OrderedDict, types.SimpleNamespace), _listed),
    **dict.fromkeys((functools.partial, math.prod), _listed),
    **dict.fromkeys((getattr, hasattr, setattr, id), _not_of_a_number),
    **dict.fromkeys((int, float, math.ceil, math.floor, math.sqrt), _conversion),
    **dict.fromkeys((abs, operator.neg, operator.add, operator.sub, operator.floordiv), _operation),
    **dict.fromkeys((operator.eq, operator.ne, operator.lt, operator.le), _operation),
    **dict.fromkeys((operator.gt, operator.ge), _operation),
    **dict.fromkeys((min, max), _extreme),
    **dict.fromkeys((map, filter), _mapping),
    bool: _truth,
    enumerate: lambda _, *start: Verdict(start),
    operator.mul: _product,
    operator.getitem: _subscript,
}
# Methods of containers and of `object`, which hold a value as it is.
_HOLDING = {"append", "extend", "copy", "clear", "items", "keys", "values", "update", "numel"}
_HOLDING |= {"__new__", "__init__", "__post_init__", "__setattr__", "__getattribute__", "__iter__"}
_HOLDING |= {"__getattr__", "__len__", "_asdict", "_replace"}
# The same, but for their first argument, which is a key or an index.
_KEYED = {"get", "pop", "setdefault", "insert", "__getitem__", "__setitem__", "__contains__"}
_ABOUT_SYMBOLS = {"statically_known_true", "statically_known_false", "has_static_value"}
_ABOUT_SYMBOLS |= {"optimization_hint", "guarding_hint_or_throw"}
_GUARDS_IF_IT_CAN = {"guard_or_false", "guard_or_true", "guard_size_oblivious"}
_NOT_HOLDERS = (*_NUMBERS, complex, str, bytes, set, frozenset, enum.Enum)


def of_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Verdict:
    function = _realized(function)
    if _is_a(function, "FunctoolsPartialVariable"):
        return of_call(function.func, [*function.args, *args], {**function.keywords, **kwargs})
    if vars(function).get("is_constant"):
        # Under `assume_constant_result` it runs once, on the real tensors.
        return Verdict([function, *args, *kwargs.values()], is_opaque=True, reads_sizes=True)
    value, owner = _callable_of(function), vars(function).get("obj")
    if _is_a(function, "TorchInGraphFunctionVariable") and _goes_by_bounds(value):
        given = [*args, *kwargs.values()]
        return (_unlisted(*given) if asks_about_symbols(value) else LISTED)._replace(bounded=given)
    rule = _BUILTINS.get(value) if type(value) in (type, types.BuiltinFunctionType) else None
    if rule is not None and (rule is _listed or not kwargs):
        try:
            return rule(*args)
        except (TypeError, IndexError):  # It was called with too few or too many.
            pass
    elif _is_traced(function):
        return LISTED
    elif (method := _method_of(function)) is not None:
        owner, rest = (owner, args) if owner is not None or not args else (args[0], args[1:])
        if owner is not None and not _is(owner, *_NOT_HOLDERS):
            if _is(owner, torch.Tensor) or method in _HOLDING or _runs_python(owner, method):
                return LISTED
            if method in _KEYED:
                return Verdict(rest[:1])
    return _unlisted(function, *args, *kwargs.values())


def asks_about_symbols(function: Any) -> bool:
    """Whether its answer for a symbol may differ from that for the symbol's value."""
    return getattr(function, "__name__", None) in _ABOUT_SYMBOLS


def _goes_by_bounds(function: Any) -> bool:
    return asks_about_symbols(function) or getattr(function, "__name__", None) in _GUARDS_IF_IT_CAN


def may_make_iterator(function: Any) -> bool:
    function = _realized(function)
    value = _callable_of(function)
    return value is map or value is filter or _is_a(function, "ItertoolsVariable")


def reads_recursion_limit(translator: Any, function: Any) -> bool:
    """Other than in Python's library, where it only bounds a loop."""
    is_read = vars(_realized(function)).get("fn") is sys.getrecursionlimit
    return is_read and not origins.is_of_releases(translator.f_code.co_filename)


def _realized(function: Any) -> Any:
    """Builds a lazy variable, as the call of it is about to."""
    try:
        return function.realize()
    except Exception:  # The tracer is about to meet the same error.
        return function


def _callable_of(function: Any) -> Any:
    if _is_a(function, "BuiltinVariable", "BaseBuiltinVariable", "TypeVariable"):
        return function.as_python_constant()
    return vars(function).get("value", vars(function).get("fn"))


def _is_traced(function: Any) -> bool:
    if _is_a(function, *_TRACED):
        return not vars(function).get("is_constant")
    value = _callable_of(function)
    if _is_a(function, "LambdaVariable"):
        return getattr(value, "__name__", "") == "_dataclasses_fields_lambda"
    if _is_a(function, "SkipFunctionVariable"):
        # It breaks the graph, and so gets real numbers. One that is written in C may be folded.
        return isinstance(value, types.FunctionType)
    if _is_a(function, "TorchInGraphFunctionVariable"):
        is_pythons = getattr(value, "__module__", None) in ("math", "_operator", "builtins")
        return not (is_pythons or asks_about_symbols(value))
    if isinstance(value, type):
        return bool(value.__flags__ & _HEAP_TYPE) and not issubclass(value, _NOT_HOLDERS)
    is_object = _is_a(function, "UserDefinedObjectVariable")
    return is_object and _has_python_method(type(value), "__call__")


def _method_of(function: Any) -> str | None:
    fields = vars(function)
    name = fields.get("name", getattr(fields.get("descriptor"), "__name__", None))
    return name if isinstance(name, str) else None


def _runs_python(owner: Any, method: str) -> bool:
    owner = owner.unwrap()
    if _is_a(owner, "AutogradFunctionVariable", "AutogradFunctionContextVariable"):
        return True
    kind = kind_of(owner.objvar if _is_a(owner, "SuperVariable") else owner)
    return not issubclass(kind, (dict, *_SEQUENCES)) and _has_python_method(kind, method)


def _has_python_method(kind: type, name: str) -> bool:
    found = (vars(base)[name] for base in kind.__mro__ if name in vars(base))
    return isinstance(next(found, None), types.FunctionType)


def parts(output: Any, variables: Sequence[Any]) -> Iterator[Any]:
    """These variables and all that they hold, with the attributes that were set while tracing."""
    found: list[Any] = []
    seen: dict[int, Any] = {}
    VariableTracker.visit(found.append, list(variables), seen)
    while found:
        yield (variable := found.pop())
        if attributes := output.side_effects.store_attr_mutations.get(variable):
            VariableTracker.visit(found.append, list(attributes.values()), seen)


def node_of(variable: Any, *, with_sizes: bool) -> Any:
    """The graph's node for a variable that is a symbol, or `with_sizes` a tensor; else `None`."""
    variable = variable.unwrap() if issubclass(type(variable), VariableTracker) else variable
    is_symbol = issubclass(type(variable), SymNodeVariable)
    return (
        variable.proxy.node
        if is_symbol or (with_sizes and _is_a(variable, "TensorVariable"))
        else None
    )
