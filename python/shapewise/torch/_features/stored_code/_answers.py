"""The answer to each kind of question, as lines of text that mean the same in every process."""

import builtins
import itertools
import os
import re
import sys
from collections.abc import Callable
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch

from ..._pytorch import configuration, inputs, rules, state, subclasses
from ..._pytorch.constants import Constants, draws_undone
from ..._pytorch.modes import Modes
from ..._pytorch.notes import NOTHING
from . import _kinds, _places, _reach, _surroundings
from ._authors import Author
from ._describe import Describer
from ._reasons import NotStorable

ATTRIBUTE_HOOKS = ("__getattribute__", "__getattr__")
_LABELS = {"__name__", "__qualname__", "__module__", "__doc__", "__annotations__"}


def settings() -> list[str]:
    return [f"{title} {it}" for title, it in sorted(_surroundings.settings({}, {}).items())]


def _settings_now(_: Describer) -> list[str]:
    try:
        return settings()
    except NotStorable:
        return []


def _attributes(
    describer: Describer, value: Any, names: list[str], is_unguarded: bool, is_listed: bool
) -> list[str]:
    kind, own = type(value), _kinds.own(value)
    if issubclass(kind, type):
        # Its description has the members.
        parts = [describer.loosely(value)]
        parts += [
            describer.loosely(_kinds.label_of(value, it) or None) for it in names if it in _LABELS
        ]
        if is_unguarded and "__dict__" in names:
            parts.append(describer.loosely({k: v for k, v in vars(value).items() if k[:2] != "__"}))
        if "__subclasses__" in names:
            parts.append(describer.loosely(type.__subclasses__(value)))
        return parts + (_members_of(value) if is_listed else [])
    is_function = kind is FunctionType
    parts = [describer.loosely(own.get("__getattr__"))] if issubclass(kind, ModuleType) else []
    for name in names:
        is_label = is_function and name in _LABELS
        found = _kinds.label_of(value, name) if is_label else _find(value, name, own)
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
    is_code = callable(value) and _places.is_standard_package(_places.package_of(kind))
    is_data = not (is_code or issubclass(kind, ModuleType) or kind in _kinds.WRAPPERS)
    if is_unguarded and is_data:
        parts.append(describer.loosely({k: v for k, v in own.items() if k != "_inverted_"}))
    return parts


def _members_of(kind: type) -> list[str]:
    return [name for base in kind.__mro__ for name in vars(base) if name != "__slotnames__"]


def _find(value: Any, name: str, own: Any) -> Any:
    """An object's own attribute. No code of its class is run, but a module's `__getattr__` is."""
    if name in own:
        return own[name]
    lookup = None
    for base in type(value).__mro__:
        members = base.__dict__
        if type(members.get(name)) is GetSetDescriptorType and base is not torch._C.TensorBase:
            return outcome_of(members[name].__get__, (value,), {}) is not NOTHING or NOTHING
        if name in members and type(members[name]) is not MemberDescriptorType:
            return NOTHING
        if lookup is None and type(members.get("__getattribute__")) is WrapperDescriptorType:
            lookup = members["__getattribute__"]
    try:
        return lookup(value, name)  # type: ignore[misc]
    except Exception:
        return NOTHING


def _call(describer: Describer, function: Any, args: Any, kwargs: Any) -> list[str]:
    return of_result(describer, function, args, outcome_of(function, args, kwargs), False)


def _fold(describer: Describer, function: Any, args: Any, kwargs: Any) -> list[str]:
    return of_result(describer, function, args, outcome_of(function, args, kwargs), True)


def of_constant(
    describer: Describer, constants: Constants, modes: Modes, function: Any, args: Any, kwargs: Any
) -> list[str]:
    if modes.others != Modes.now().others:
        return ["in modes that cannot be entered"]
    with draws_undone():
        result = modes.call_aside(outcome_of, constants.result, (function, args, kwargs), {})
    if constants.fault:
        return [constants.fault]
    return of_result(describer, function, args, result, True)


def outcome_of(function: Any, args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception:
        return NOTHING


def of_result(
    describer: Describer, function: Any, args: Any, result: Any, is_exact: bool
) -> list[str]:
    if result is NOTHING:
        return ["raises"]
    if function.__name__ in ATTRIBUTE_HOOKS and len(args) == 2 and not is_exact:
        # What the traced code reads of these has a source.
        own = _kinds.attributes(args[0])
        if result is own or result is own.get(args[1], NOTHING):
            return ["its own"]
    return [describer.of(result, is_exact)]


def of_rules(describer: Describer, function: Any) -> list[str]:
    return [repr(rules.of(function)), describer.loosely(rules.stand_in(function))]


def _builtins(describer: Describer, names: list[str]) -> list[str]:
    """Dynamo guards those that it can call."""
    found = [vars(builtins).get(name, "none") for name in names]
    return ["" if callable(it) else describer.loosely(it) for it in found]


def named_in_settings(describer: Describer) -> list[str]:
    """Which of the frame's objects they are, where the settings say only what they are like."""
    lines = []
    for setting, it in configuration.objects_in_tracers_settings():
        parts = (it.__self__, it.__func__) if type(it) is MethodType else (it,)
        lines.append(f"{setting} {[describer.places.get(id(part)) for part in parts]}")
    return sorted(lines)


def _cells(_: Describer, cells: list[Any]) -> list[str]:
    return [str(outcome_of(getattr, (it, "cell_contents"), {}) is NOTHING) for it in cells]


def _import(_: Describer, module: str, names: Any) -> list[str]:
    """A program makes an import fail by a `None` among the modules, or by a hook."""
    parents = itertools.accumulate(module.split("."), "{}.{}".format)
    paths = (*parents, *(f"{module}.{it}" for it in names or ()))
    blocked = [it for it in paths if sys.modules.get(it, NOTHING) is None]
    return [*blocked, type(builtins.__import__).__name__]


def _inputs(_: Describer, tensors: list[Any], needs: inputs.Needs) -> list[str]:
    return [repr(inputs.facts(tensors, needs))]


def joint_reach(tensors: list[Any], handed_on: list[Any]) -> _reach.Reach:
    """Only one walk over all can tell that a subclass's code holds an object of the metadata, or
    which of its like objects a policy is bound to."""
    together = [(type(it), subclasses.insides(it)[0]) for it in tensors]
    return _reach.of([*together, *handed_on], enters_packages=False, author=Author.PROGRAM)


BY_ASK: dict[str, Callable[..., list[str]]] = {
    "attributes": _attributes,
    "call": _call,
    "fold": _fold,
    "contents": lambda describer, it: [describer.exactly(it)] if id(it) in describer.opaque else [],
    "value": lambda describer, value: [describer.exactly(value)],
    "builtins": _builtins,
    "rules": of_rules,
    "operators": lambda _, path, names: [repr(state.operators_in(path, names))],
    "reach": lambda _, value: [_reach.of(value, differentiates=True).digest],
    "joint": lambda _, *about: [joint_reach(*about).digest],
    "inputs": _inputs,
    "groups": lambda describer, *names: [describer.groups(*names)],
    "cells": _cells,
    "import": _import,
    "named": named_in_settings,
    "seed": lambda _: [os.environ.get("PYTHONHASHSEED", "")],
    "settings": _settings_now,
}
