"""Notices that the program's untraced code has changed what it reads.

A condition describes that as the compile has left it, and a load would compare it with what the
next process has before any compile.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...._native import Cure
from ..._pytorch import extensions, state, subclasses
from . import _additions, _reach
from ._authors import has_programs_class
from ._reasons import NotStorable


class Beginnings:
    def __init__(self) -> None:
        self._digests: dict[int, tuple[Any, str]] = {}

    def note(self, value: Any) -> None:
        """For a class, a callable, an operator or a subclass's tensor, before its code runs."""
        if id(value) not in self._digests:
            self._digests[id(value)] = value, _digest(value)

    def require_unchanged(self) -> None:
        for value, digest in self._digests.values():
            if digest != _digest(value):
                name = getattr(value, "__qualname__", f"a {type(value).__name__}")
                name = f"a rule for {value}" if state.is_operator(value) else name
                raise NotStorable(f"{name} changes what it reads, as it is compiled", Cure.MoveOut)


def _digest(value: Any) -> str:
    if issubclass(type(value), torch.Tensor):
        is_wrapper = subclasses.is_wrapper(value)
        return _reach.roughly(subclasses.insides(value)[0]).digest if is_wrapper else ""
    if state.is_operator(value) and state.foreign_operator(value):
        parts = tree_leaves(extensions.all_of(value))
        return "".join(map(_digest, filter(_additions.holds_programs_code, parts)))
    is_programs = has_programs_class(value) or _additions.holds_programs_code(value)
    return _reach.of_own_state(value) if is_programs else ""
