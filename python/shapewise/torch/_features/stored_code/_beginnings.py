"""Notices that the program's untraced code has changed what it reads.

A condition describes that as the compile has left it, and a load would compare it with what the
next process has before any compile.
"""

from typing import Any

from ...._native import Cure
from . import _additions, _reach
from ._authors import is_of_program, module_of
from ._reasons import NotStorable


class Beginnings:
    def __init__(self) -> None:
        self._digests: dict[int, tuple[Any, str]] = {}

    def note(self, code: Any) -> None:
        """For a class or a callable, before it runs."""
        if id(code) not in self._digests:
            is_class = issubclass(type(code), type)
            homes = map(module_of, code.__mro__) if is_class else ()
            is_programs = any(map(is_of_program, homes)) or _additions.holds_programs_code(code)
            self._digests[id(code)] = code, _digest(code) if is_programs else ""

    def require_unchanged(self) -> None:
        for code, digest in self._digests.values():
            if digest and digest != _digest(code):
                name = getattr(code, "__qualname__", "a function that it hands on")
                raise NotStorable(f"{name} changes what it reads, as it is compiled", Cure.MoveOut)


def _digest(code: Any) -> str:
    return _reach.of(code, differentiates=True).digest
