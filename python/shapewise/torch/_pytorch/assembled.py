"""What a program has made of PyTorch's own parts, with no function of its own, and has put into one
of the compiler's tables."""

import functools
import re
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from . import layers, state

_SHIPPED_SPACES = re.compile(
    r"aten|(rng)?prims|_?quantized(_decomposed)?|sparse|mkl|mkldnn|onednn|fsdp|symm_mem|streams"
    r"|_(c10d|dtensor|inductor|native|test|torch)\w*"
)
_OF_THE_COMPILER = re.compile(r"torch\._(inductor|prims|refs|decomp|functorch|higher_order|ops)")
_BOUND_TO = (type(None), ModuleType, type, torch.enable_grad, torch.no_grad)


class _Searched(NamedTuple):
    rule: Any
    chosen: list[Any]
    # Whether it holds a function of one of Inductor's passes.
    is_of_a_pass: bool


# By the rule's address.
_searched: dict[int, _Searched] = {}


def is_added_operator(operator: Any) -> bool:
    """A rule for one is the program's choice, even if it is a function of PyTorch's."""
    if not state.is_custom_operator(operator):
        return False
    space = str(getattr(operator, "namespace", None) or str(operator).partition(".")[0])
    names = (it.name() for it in state.overloads(operator))
    return not _SHIPPED_SPACES.fullmatch(space) or any(map(state.is_defined_by_others, names))


def parts_of(rule: Any) -> list[Any]:
    """Those that none of PyTorch's own rules holds, and that `layers.outline` does not show."""
    return _search(rule).chosen


def has_no_author(handlers: list[Any]) -> bool:
    """Each of Inductor's patterns holds a function that was written for it."""
    return not any(_search(it).is_of_a_pass for it in handlers)


def _search(rule: Any) -> _Searched:
    if (known := _searched.get(id(rule))) is None:
        held = [*layers.held(rule)]
        homes = (str(it.__globals__.get("__name__")) for it in held if type(it) is FunctionType)
        is_of_a_pass = any(it.startswith("torch._inductor.fx_passes.") for it in homes)
        known = _searched[id(rule)] = _Searched(rule, [*filter(_is_chosen, held)], is_of_a_pass)
    return known


def _is_chosen(part: Any) -> bool:
    kind = type(part)
    if kind in (MethodType, BuiltinFunctionType):
        owner = type(part.__self__)
        return not (issubclass(owner, _BOUND_TO) or _OF_THE_COMPILER.match(owner.__module__))
    if kind is functools.partial:
        given = (*part.args, *part.keywords.values())
        return not all(callable(it) or layers.is_shown(it) for it in given)
    if state.is_operator(part):
        return is_added_operator(part)
    is_object = callable(part) and not issubclass(kind, type | FunctionType)
    is_object &= kind.__module__ not in ("builtins", "functools")
    return is_object and not _OF_THE_COMPILER.match(kind.__module__)
