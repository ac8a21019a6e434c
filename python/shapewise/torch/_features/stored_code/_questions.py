"""What the tracer asked of real objects with no guard, in a form that can be asked again.

A question names an object by its place among those that a `Describer` has met. So it is asked after
the conditions on sources have held, and of the objects that correspond to the first process's.
"""

import builtins
import enum
import functools
import inspect
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import torch

from ...._native import Cure
from ..._fingerprint import long_digest
from ..._pytorch import configuration, inputs, state
from ..._pytorch.constants import Constants
from ..._pytorch.modes import Modes
from ..._pytorch.notes import NOTHING, Call, Trace
from ..._pytorch.watcher import Closure
from . import _bytecode, _describe, _kinds, _reach, _surroundings
from ._describe import Describer
from ._reasons import NotStorable

_ATTRIBUTE_HOOKS = ("__getattribute__", "__getattr__")
_NAMED = (type, FunctionType, MethodType, ModuleType, tuple, list, dict)
_FIXED = ("builtins", "torch", "typing")
_LABELS = {"__name__", "__qualname__", "__module__", "__doc__", "__annotations__"}


class Met(NamedTuple):
    place: int


class Question(NamedTuple):
    ask: str
    about: tuple[Any, ...]
    answer: str
    # What to say if the answer is another.
    change: str
    # For a call of the program's code.
    modes: Modes | None = None


class _NotMet(Exception):
    pass


class _Pending(NamedTuple):
    ask: str
    about: tuple[Any, ...]
    change: str
    # Why the frame cannot be stored if the question cannot be, or `None` if it may be dropped.
    refusal: str | None = None
    call: Call | None = None


def changed(
    questions: Sequence[Question], describer: Describer, constants: Constants
) -> str | None:
    """Stops at the first other answer, so nothing is run that tracing would not run."""
    constants.rewind()
    for question in questions:
        about = _decode(question.about, describer)
        if question.modes is None:
            answer = _ASKS[question.ask](describer, *about)
        elif question.ask == "constant":
            answer = _constant(describer, constants, question.modes, *about)
        else:
            outcome = question.modes.call(_outcome, *about)
            answer = _result(describer, about[0], about[1], outcome, False)
        if long_digest(answer) != question.answer:
            return question.change
    return None


def record(
    trace: Trace,
    describer: Describer,
    unsourced: dict[int, tuple[Any, bool]],
    tensors: tuple[list[Any], inputs.Needs],
    untraced: Sequence[Any],
    name_of: Callable[[Any], str],
) -> list[Question]:
    """`unsourced` are the objects that the tracer read with no guard, each with whether it may
    have made that object itself. `untraced` are those whose code the compiler runs. Any of them
    that no source leads to was made by another."""
    goes_by_hashes = trace.goes_by_hashes or any(it[1:] for it in trace.iterated)
    pending = [
        _Pending("builtins", (sorted(trace.unbound),), "a builtin that it uses has changed"),
        _Pending("inputs", (tensors[0], tuple(tensors[1])), _OTHER_INPUTS, "it has odd inputs"),
        *_of_attributes(trace, unsourced, name_of),
        *_of_types(trace),
        # A set that the traced code has made may have come out in the order of its hashes.
        *[_Pending("seed", (), "PYTHONHASHSEED has changed")] * goes_by_hashes,
        _Pending("cells", (list(trace.cells),), "a variable of its closure is newly set, or gone"),
        *(_Pending("import", it, f"the import of {it[0]} has changed") for it in trace.statements),
        *(_Pending("fold", it, f"{it[0].__name__}() has another result") for it in trace.readings),
        *(_of_call("call", it) for it in trace.calls),
        *(_of_call("constant", it) for it in trace.folded),
        *(_Pending("value", (it,), f"{name_of(it)} has another value") for it in trace.compared),
        *(
            _Pending("contents", (it,), f"{name_of(it)} has another value")
            for it in {id(it.value): it.value for it in trace.held() if it.source is None}.values()
            if _kinds.is_opaque(it) and not issubclass(type(it), _NAMED)
        ),
        *(
            _Pending("reach", (it,), f"{name_of(it)}, or what it reads, has changed")
            for it in untraced
        ),
        *_of_handed_on(trace, name_of),
    ]
    questions: dict[str, Question] = {}
    # An answer may describe an object that another question is about.
    while True:
        waiting = []
        for it in pending:
            try:
                about = _encode(it.about, describer)
            except _NotMet:
                waiting.append(it)
                continue
            modes = it.call and it.call.modes
            key = repr((it.ask, about, modes, len(questions) if it.ask == "constant" else None))
            if key not in questions:
                answer = long_digest(_first_answer(it, about, describer))
                questions[key] = Question(it.ask, about, answer, it.change, modes)
        if len(waiting) == len(pending):
            break
        pending = waiting
    if named := _named_in_settings(describer):
        change = "a setting of the tracer names another function or class"
        questions["named"] = Question("named", (), long_digest(named), change)
    if refusal := next((it.refusal for it in waiting if it.refusal), None):
        raise NotStorable(refusal, Cure.MoveOut)
    return list(questions.values())


def may_have_effects(questions: Sequence[Question]) -> bool:
    """Whether asking runs code of the program's, other than the tracer's own lookups."""
    return any(it.modes is not None and it.ask != "lookup" for it in questions)


def of_settings() -> Question:
    """For a frame that imports a module, and so may be compiled under other settings than those
    that it began with."""
    change = "a module that it imports leaves the compiler with other settings or passes"
    return Question("settings", (), long_digest(_settings()), change)


def _settings() -> list[str]:
    return [f"{title} {it}" for title, it in sorted(_surroundings.settings({}, {}).items())]


def _settings_now(_: Describer) -> list[str]:
    try:
        return _settings()
    except NotStorable:
        return []


_OTHER_INPUTS = "an input has another history, or lies elsewhere in its storage"


def _first_answer(pending: _Pending, about: tuple[Any, ...], describer: Describer) -> list[str]:
    about = _decode(about, describer)
    if pending.ask == "reach":
        return [_reach.of(about[0], differentiates=True).whole(pending.change.partition(", or")[0])]
    if pending.call is None:
        return _ASKS[pending.ask](describer, *about)
    return _result(describer, about[0], about[1], pending.call.result, pending.ask == "constant")


def _of_attributes(
    trace: Trace, unsourced: dict[int, tuple[Any, bool]], name_of: Callable[[Any], str]
) -> Iterator[_Pending]:
    held = {address: value for address, (value, _) in (*trace.asked.items(), *unsourced.items())}
    for address, value in (held | trace.listed).items():
        is_fixed = type(value).__module__ in _FIXED and not _kinds.has_state(value)
        names = sorted(trace.asked[address][1]) if address in trace.asked else []
        if names and (path := state.path_of_operators(value)):
            yield _Pending("operators", (path, names), f"torch.ops.{path} has other operators")
        is_operator = state.is_operator(value)
        if is_fixed or state.is_operator_family(value) or state.is_placement(value):
            continue
        is_unguarded, is_listed = address in unsourced and not is_operator, address in trace.listed
        if is_operator and not names:
            continue
        refusal = None
        if is_unguarded:
            _describe.refuse_if_unrepeatable(value)
            if not (unsourced[address][1] or _is_standard(value)):
                refusal = f"it reads {name_of(value)}, which no guard or class leads to"
        change = f"{name_of(value)} has other attributes"
        yield _Pending("attributes", (value, names, is_unguarded, is_listed), change, refusal)


def _of_handed_on(trace: Trace, name_of: Callable[[Any], str]) -> Iterator[_Pending]:
    for it in trace.handed_on:
        if (callable(it) or _kinds.has_state(it)) and not state.is_operator(it):
            # The parts of the first two are among the others.
            is_moot = type(it) in (functools.partial, MethodType) or _is_standard(it)
            refusal = None if is_moot else f"it makes {name_of(it)}, which then runs untraced"
            yield _Pending("reach", (it,), f"{name_of(it)}, or what it reads, has changed", refusal)


def _of_types(trace: Trace) -> Iterator[_Pending]:
    for value, kind, judge in trace.type_tests:
        change = f"{kind.__name__} has joined or left {judge.__name__}"
        refusal = f"it asks whether {kind.__name__}, which no guard leads to, is a {judge.__name__}"
        # Such a class may have no name, as that of generators has not.
        is_moot = kind.__module__ == "builtins" and _is_standard(judge)
        yield _Pending("call", (issubclass, (kind, judge), {}), change, "" if is_moot else refusal)
        if value is not NOTHING and _kinds.has_state(value):
            # An object that the tracer made has nothing but its class.
            yield _Pending("call", (isinstance, (value, judge), {}), change)
    for kind, judge in trace.own_tests.values():
        if not (_is_standard(kind) and _is_standard(judge)):
            change = f"{kind.__name__} has joined or left {judge.__name__}"
            yield _Pending("call", (issubclass, (kind, judge), {}), change)


def _of_call(ask: str, call: Call) -> _Pending:
    function = call.function
    name = function.code.co_qualname if type(function) is Closure else function.__name__
    code = function.code if type(function) is Closure else getattr(function, "__code__", None)
    place = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
    refusal = f"the tracer ran {name}{place}, which cannot be called again{call.where}"
    method = name.rpartition(".")[2]
    # The tracer probes objects that it has only made, and looks objects up in tables of its own.
    # What the traced code does with these methods is traced.
    is_probe = ask == "call" and (
        method in (*_ATTRIBUTE_HOOKS, "__hash__")
        or (method == "__eq__" and callable(call.args[-1]))
    )
    about = (function, call.args, call.kwargs) if method != "__hash__" else (NOTHING,)
    ask = "lookup" if is_probe else ask
    return _Pending(ask, about, f"{name} has another result", None if is_probe else refusal, call)


def _attributes(
    describer: Describer, value: Any, names: list[str], is_unguarded: bool, is_listed: bool
) -> list[str]:
    kind, own = type(value), _kinds.own(value)
    if issubclass(kind, type):
        # Its description has the members.
        parts = [describer.loosely(value)]
        parts += [describer.loosely(_label(value, it)) for it in names if it in _LABELS]
        if is_unguarded and "__dict__" in names:
            parts.append(describer.loosely({k: v for k, v in vars(value).items() if k[:2] != "__"}))
        if "__subclasses__" in names:
            parts.append(describer.loosely(type.__subclasses__(value)))
        return parts + (_members_of(value) if is_listed else [])
    is_function = kind is FunctionType
    parts = [describer.loosely(own.get("__getattr__"))] if issubclass(kind, ModuleType) else []
    for name in names:
        found = getattr(value, name) if is_function and name in _LABELS else _find(value, name, own)
        if found is NOTHING:
            is_module = issubclass(kind, torch.nn.Module)
            parts.append(str(is_module and state.holders_of(value, name)))
        else:
            is_code = callable(found) and not issubclass(type(found), torch.nn.Module)
            is_shown = is_unguarded or is_function or is_code
            parts.append(describer.loosely(found) if is_shown else "has")
    if is_listed:
        is_module = issubclass(kind, ModuleType)
        # Dynamo adds globals of its own.
        is_added = re.compile(r"__.*(?<!__)").fullmatch
        parts.append(repr([it for it in own if not (is_module and is_added(it))]))
        parts += _members_of(kind)
    is_code = callable(value) and _is_standard_package(_package(kind))
    is_data = not (is_code or issubclass(kind, ModuleType) or kind in _kinds.WRAPPERS)
    if is_unguarded and is_data:
        parts.append(describer.loosely({k: v for k, v in own.items() if k != "_inverted_"}))
    return parts


def _members_of(kind: type) -> list[str]:
    return [name for base in kind.__mro__ for name in vars(base) if name != "__slotnames__"]


def _label(kind: type, name: str) -> Any:
    return vars(kind).get(name) if name == "__annotations__" else type.__getattribute__(kind, name)


def _find(value: Any, name: str, own: Any) -> Any:
    """An object's own attribute. No code of its class is run, but a module's `__getattr__` is."""
    if name in own:
        return own[name]
    lookup = None
    for base in type(value).__mro__:
        members = base.__dict__
        if type(members.get(name)) is GetSetDescriptorType and base is not torch._C.TensorBase:
            return _outcome(members[name].__get__, (value,), {}) is not NOTHING or NOTHING
        if name in members and type(members[name]) is not MemberDescriptorType:
            return NOTHING
        if lookup is None and type(members.get("__getattribute__")) is WrapperDescriptorType:
            lookup = members["__getattribute__"]
    try:
        return lookup(value, name)  # type: ignore[misc]
    except Exception:
        return NOTHING


def _call(describer: Describer, function: Any, args: Any, kwargs: Any) -> list[str]:
    return _result(describer, function, args, _outcome(function, args, kwargs), False)


def _fold(describer: Describer, function: Any, args: Any, kwargs: Any) -> list[str]:
    return _result(describer, function, args, _outcome(function, args, kwargs), True)


def _constant(
    describer: Describer, constants: Constants, modes: Modes, function: Any, args: Any, kwargs: Any
) -> list[str]:
    if modes.others != Modes.now().others:
        return ["in modes that cannot be entered"]
    result = modes.call_aside(_outcome, constants.result, (function, args, kwargs), {})
    return _result(describer, function, args, result, True)


def _outcome(function: Any, args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception:
        return NOTHING


def _result(
    describer: Describer, function: Any, args: Any, result: Any, is_exact: bool
) -> list[str]:
    if result is NOTHING:
        return ["raises"]
    if function.__name__ in _ATTRIBUTE_HOOKS and len(args) == 2 and not is_exact:
        # What the traced code reads of these has a source.
        own = _kinds.attributes(args[0])
        if result is own or result is own.get(args[1], NOTHING):
            return ["its own"]
    return [describer.exactly(result) if is_exact else describer.loosely(result)]


def _builtins(describer: Describer, names: list[str]) -> list[str]:
    """Dynamo guards those that it can call."""
    found = [vars(builtins).get(name, "none") for name in names]
    return ["" if callable(it) else describer.loosely(it) for it in found]


def _named_in_settings(describer: Describer) -> list[str]:
    """Which of the frame's objects they are, where the settings say only what they are like."""
    lines = []
    for setting, it in configuration.objects_in_tracers_settings():
        parts = (it.__self__, it.__func__) if type(it) is MethodType else (it,)
        lines.append(f"{setting} {[describer.places.get(id(part)) for part in parts]}")
    return sorted(lines)


def _cells(_: Describer, cells: list[Any]) -> list[str]:
    return [str(_outcome(getattr, (it, "cell_contents"), {}) is NOTHING) for it in cells]


def _import(_: Describer, module: str, names: Any, level: int) -> list[str]:
    """A program makes an import fail by a `None` among the modules, or by a hook."""
    parents = itertools.accumulate(module.split("."), "{}.{}".format)
    paths = (*parents, *(f"{module}.{it}" for it in names or ()))
    parts = [str(sys.modules.get(it, NOTHING) is None) for it in paths]
    if not inspect.isbuiltin(hook := builtins.__import__):
        found = NOTHING if level else _outcome(hook, (module, {}, None, names, 0), {})
        parts.append(str(_kinds.attributes(found).get("__name__")))
    return parts


def _inputs(_: Describer, tensors: list[Any], needs: inputs.Needs) -> list[str]:
    return [repr(inputs.facts(tensors, needs))]


_ASKS: dict[str, Callable[..., list[str]]] = {
    "attributes": _attributes,
    "call": _call,
    "fold": _fold,
    "contents": lambda describer, it: [describer.exactly(it)] if id(it) in describer.opaque else [],
    "value": lambda describer, value: [describer.exactly(value)],
    "builtins": _builtins,
    "operators": lambda _, path, names: [repr(state.operators_in(path, names))],
    "reach": lambda _, value: [_reach.of(value, differentiates=True).digest],
    "inputs": _inputs,
    "cells": _cells,
    "import": _import,
    "named": _named_in_settings,
    "seed": lambda _: [os.environ.get("PYTHONHASHSEED", "")],
    "settings": _settings_now,
}


def _encode(value: Any, describer: Describer) -> Any:
    kind = type(value)
    if _kinds.is_plain(value):
        return value
    if kind is Closure:
        value = next((it for it in describer.met if _runs(it, value)), NOTHING)
    if id(value) in describer.places:
        return Met(describer.places[id(value)])
    if kind in (tuple, list):
        return kind(_encode(it, describer) for it in value)
    if kind is dict:
        return {_encode(k, describer): _encode(v, describer) for k, v in value.items()}
    if kind is MethodType:
        return _Bound(*_encode((value.__func__, value.__self__), describer))
    if issubclass(kind, tuple) and hasattr(kind, "_fields") and kind is not Closure:
        return _Record(*_encode((kind, tuple(tuple.__iter__(value))), describer))
    if kind is not FunctionType and _has_standard_name(value):
        return value
    raise _NotMet


class _Bound(NamedTuple):
    function: Any
    owner: Any


class _Record(NamedTuple):
    kind: Any
    fields: Any


def _decode(value: Any, describer: Describer) -> Any:
    kind = type(value)
    if kind is Met:
        return describer.met[value.place]
    if kind in (_Bound, _Record):
        parts = _decode(tuple(value), describer)
        return MethodType(*parts) if kind is _Bound else tuple.__new__(*parts)
    if kind in (tuple, list):
        return kind(_decode(it, describer) for it in value)
    if kind is dict:
        return {_decode(k, describer): _decode(v, describer) for k, v in value.items()}
    return value


def _runs(function: Any, frame: Closure) -> bool:
    if type(function) is not FunctionType or function.__code__ is not frame.code:
        return False
    cells = zip(frame.code.co_freevars, function.__closure__ or (), strict=True)
    has_cells = all(
        it not in frame.free or cell.cell_contents is frame.free[it] for it, cell in cells
    )
    return has_cells and function.__globals__ is frame.globals


def _is_standard(value: Any) -> bool:
    """Whether it is code or a constant of Python's, PyTorch's or NumPy's."""
    if type(value) is FunctionType:
        return _bytecode.comes_with_releases(value.__code__) or _package(value) == "numpy"
    is_constant = issubclass(type(value), enum.Enum) or hasattr(type(value), "__members__")
    is_constant = is_constant or _package(type(value)) == "numpy"
    is_class = issubclass(type(value), type)
    return (is_class or is_constant or callable(value)) and _is_standard_package(
        _package(value if is_class else type(value))
    )


def _has_standard_name(value: Any) -> bool:
    if value is type(None):
        return True
    if not (issubclass(type(value), type) or type(value) is type(len)):
        return False
    module = sys.modules.get(str(getattr(value, "__module__", None)))
    is_found = _kinds.attributes(module).get(value.__qualname__) is value
    return is_found and _is_standard_package(_package(value))


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", None)).partition(".")[0]


def _is_standard_package(name: str) -> bool:
    return name in ("torch", "numpy") or name in sys.stdlib_module_names
