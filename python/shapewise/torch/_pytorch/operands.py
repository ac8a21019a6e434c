"""What a call that the tracer runs itself can learn from its operands, beside their values.

That is the order of a set, an address, which copies are one object, and what the text of an object
shows. Any such call can, unless it is listed here. For the releases that store frames.
"""

import collections
import enum
import functools
import logging
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from types import BuiltinFunctionType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any

import torch
from torch._dynamo import variables
from torch.utils._ordered_set import OrderedSet

from . import origins
from .notes import NOTHING, Locals, Trace, is_literal, real, realized, source_of
from .python_uses import kind_of

#: Equal values of these may be one object in one process, and two in the next.
COPIED = (tuple, str, bytes, int, float, complex, frozenset, range, slice, torch.device, MethodType)
_MADE_ANEW = (tuple, frozenset, range, slice, functools.partial, torch.Tensor, MethodType)
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_CONTAINERS: tuple[Any, ...] = (list, tuple, set, frozenset, dict)

# The tracer goes on into these, or hands their arguments to another variable.
_LEAD_ON = re.compile(
    r"User|Module|Partial|Lazy|Generator|Super|Wrapp|AutogradFunction|Descriptor"
    r"|^GetAttrVariable|CallMethod|BoundBuiltin|InstructionTranslator"
)
# These keep an operand, seek it, or ask about its type or its length.
_KEEP = re.compile(
    r"len|bool|not|truth|type|id|hash|isinstance|is_?tensor|callable|(get|has|set)attr|is|is_not"
    r"|(get|set|del)item|contains|eq|ne|(frozen)?set|append|insert|get|setdefault|pop|discard|remove"
    r"|keyerror"
)
# The same for sets. A result may be a set again, which is known by its members.
_OF_SETS = re.compile(r"[lg][te]|[ir]?(or|and|xor|sub)")
# These go through an operand, and keep what is in it.
_COPY = re.compile(
    r"list|tuple|dict|extend|update|fromkeys|zip|enumerate|iter|next|reversed|map|filter|copy"
    r"|deepcopy|any|all|init|new"
)
# A `__hash__` may do these to hashes, and its result still looks like one.
_MIXES = re.compile(r"[ir]?(xor|add|sub|mul)")
_PRINT = re.compile(r"str|repr|ascii|format(_map)?")
_CODE = re.compile(r"encode|decode|str|bytes|bytearray")
_OWN_CODECS = re.compile(r"(?i)utf-?8|ascii|latin-?1|strict|ignore|replace|surrogate(escape|pass)")
_FIELD_WITH_A_PATH = re.compile(r"\{[^{}:!]*[.\[]")


def called(trace: Trace, at: Locals) -> None:
    """For each `call_function` and `call_method` of the tracer's."""
    callee = realized(at.get("self"))
    if not (given := [*at.get("args", ()), *at.get("kwargs", {}).values()]):
        _refuse_addresses(trace, [callee])
        return
    function, kind = real(callee), type(callee).__name__
    is_stand_in = kind == "PolyfilledFunctionVariable"
    if _LEAD_ON.search(kind) or (is_stand_in and not callee.can_constant_fold_through()):
        return
    # Some builtins have a class of variable to themselves.
    name = at.get("name") or getattr(function, "__name__", kind.removesuffix("BuiltinVariable"))
    name = str(name).strip("_").lower()
    if any(_kind(it) is OrderedSet for it in (callee, *given)):
        trace.iterated += map(members, filter(_is_set, (callee, *given)))
    if name in ("extend", "fromkeys", "iadd"):
        # These take a dict's keys with no guard.
        sourced = (source_of(it) for it in given if _is_variable(it) and _kind(it) in _DICTS)
        trace.absent += ((it, NOTHING) for it in sourced if it is not None)
    if name in ("is", "is_not", "id"):
        _identified(trace, at["tx"], given)
    elif not (_KEEP.fullmatch(name) or _is_set(callee)):
        _computed(trace, name, [callee] * ("name" in at) + given, at.get("tx"))


def _computed(trace: Trace, name: str, given: Sequence[Any], translator: Any) -> None:
    first = kind_of(given[0]) if _is_variable(given[0]) else object
    is_copy = _COPY.fullmatch(name) or (name in ("add", "iadd") and first in (list, tuple))
    within = given if is_copy else list(_within(given, set()))
    if _PRINT.fullmatch(name) or (name.endswith("mod") and issubclass(first, str | bytes)):
        printed(trace, given)
    elif not _OF_SETS.fullmatch(name):
        trace.iterated += map(members, filter(_is_set, within))
    if not (is_copy or (_MIXES.fullmatch(name) and _is_hashing(translator))):
        _refuse_addresses(trace, within)
    texts = [it if type(it) is str else "" for it in map(_value, given)]
    _require_plain_fields(trace, texts[:2] if name.startswith("format") else ())
    if _CODE.fullmatch(name) and not all(map(_OWN_CODECS.fullmatch, filter(None, texts[1:]))):
        trace.refuse("uses a codec that a program can register")


def _refuse_addresses(trace: Trace, operands: Iterable[Any]) -> None:
    numbers = (it for it in map(_value, operands) if type(it) is int)
    if trace.addresses and not trace.addresses.isdisjoint(numbers):
        trace.refuse("computes with id() or hash(), which differ by process")


def sought_in_range(trace: Trace, at: Locals) -> None:
    _refuse_addresses(trace, filter(_is_variable, at.values()))


def sorted_by(trace: Trace, at: Locals, _: Any) -> None:
    _refuse_addresses(trace, _within(at.get("keys", ()), set()))


def has_tensor(given: Iterable[Any]) -> bool:
    return any(issubclass(_kind(it), torch.Tensor) for it in _within(given, set()))


def formatted(trace: Trace, at: Locals) -> None:
    printed(trace, [*at["sym_args"], *at["sym_kwargs"].values()])
    _require_plain_fields(trace, [at["format_string"]])


def _require_plain_fields(trace: Trace, formats: Iterable[str]) -> None:
    if any(map(_FIELD_WITH_A_PATH.search, formats)):
        trace.refuse("reads an attribute or an item inside a format string")


def printed(trace: Trace, given: Iterable[Any]) -> None:
    """The text of a module or a logger shows attributes that have no source."""
    for it in _within(given, set()):
        if _is_set(it) and len(members(it)) > 1:
            trace.refuse("makes text of a set, whose order differs by process")
        elif issubclass(type(value := _value(it)), ModuleType | logging.Logger):
            trace.readings.append((repr, (value,), {}))
        elif type(value) is int and value in trace.addresses:
            trace.refuse("makes text of id() or hash(), which differ by process")
        elif _shows_its_address(value):
            trace.refuse(f"makes text of a {type(value).__name__}, which shows its address")
        elif "pybind11" in type(type(value)).__name__:
            trace.readings += ((show, (value,), {}) for show in (repr, str))


def _shows_its_address(value: Any) -> bool:
    kind: Any = type(value)
    is_native = all(type(it) is WrapperDescriptorType for it in (kind.__repr__, kind.__str__))
    if kind is MethodType:
        return _shows_its_address(value.__self__)
    is_shown = is_native and not (value is NOTHING or issubclass(kind, (*_CONTAINERS, str)))
    return is_shown and kind is not int and " at 0x" in repr(value)


def iterated(trace: Trace, at: Locals) -> None:
    trace.iterated += map(members, filter(_is_set, [at["self"]]))


def members(holder: Any) -> list[Any]:
    """Of a set. Those that the tracer makes anew are `NOTHING`, unless they are literals."""
    found = map(_whole, _parts(holder))
    return [it if type(it) is not tuple or is_literal(it) else NOTHING for it in found]


def _whole(part: Any) -> Any:
    if _kind(part) is tuple:
        return tuple(map(_whole, _parts(part)))
    is_made_anew = issubclass(_kind(part), _MADE_ANEW) and not issubclass(_kind(part), enum.Enum)
    return NOTHING if is_made_anew else _value(part)


def _identified(trace: Trace, translator: Any, given: Sequence[Any]) -> None:
    kind, *others = map(kind_of, given)
    is_copied = issubclass(kind, COPIED) and not issubclass(kind, bool | enum.Enum)
    is_copied |= kind is BuiltinFunctionType and all(map(_is_bound, given))
    code = translator.f_code
    # The stand-ins for Python's library call what the program gives them.
    is_given = "polyfills" in code.co_filename and translator.current_instruction.opname != "IS_OP"
    is_programs = is_given or not origins.is_of_releases(code.co_filename)
    if is_copied and is_programs and all(it is kind for it in others):
        trace.refuse(f"asks whether two {kind.__name__}s are one object")


def _is_bound(variable: Any) -> bool:
    owner = getattr(_value(variable), "__self__", NOTHING)
    return not (owner is None or issubclass(type(owner), ModuleType))


def _is_hashing(translator: Any) -> bool:
    """What a `__hash__` makes of other hashes is noted when it returns."""
    while translator is not None and translator.f_code.co_name != "__hash__":
        translator = getattr(translator, "parent", None)
    return translator is not None


def _is_variable(value: Any) -> bool:
    return issubclass(type(value), variables.VariableTracker)


def _kind(operand: Any) -> type:
    return kind_of(operand) if _is_variable(operand) else type(operand)


def _is_set(operand: Any) -> bool:
    return issubclass(_kind(operand), set | frozenset)


def _value(operand: Any) -> Any:
    """The real object, whether or not it has a variable yet, or `NOTHING`."""
    if not _is_variable(operand := realized(operand)):
        return operand
    is_lazy = issubclass(type(operand), variables.LazyVariableTracker)
    return vars(operand._cache).get("value", NOTHING) if is_lazy else real(operand)


def _within(given: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    for it in given:
        if id(it) not in seen:
            seen.add(id(it))
            yield it
            yield from _within(_parts(it), seen)


def _parts(operand: Any) -> Iterator[Any]:
    """What a container holds, as variables or as real objects."""
    own = vars(operand) if _is_variable(operand := realized(operand)) else {}
    # Before 2.16, the variable of a container's subclass holds that of the container.
    own = vars(own["_base_vt"]) if own.get("_base_vt") is not None else own
    if type(items := own.get("items")) is dict:
        yield from map(operator.attrgetter("vt"), items)
        yield from () if _is_set(operand) else items.values()
    elif "keywords" in own:
        yield from (own["func"], *own["args"], *own["keywords"].values())
    elif _is_variable(own.get("dv_dict")):
        yield own["dv_dict"]
    else:
        value: Any = items if type(items) is list else _value(operand)
        for kind in (it for it in _CONTAINERS if issubclass(type(value), it)):
            yield from kind.__iter__(value)
        yield from dict.values(value) if issubclass(type(value), dict) else ()
