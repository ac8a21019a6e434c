"""What a class leads to, when code that is not traced can reach it."""

import enum
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

from ..._pytorch import state, subclasses
from . import _additions, _data, _parts
from ._authors import Author, Trust, is_of_program, module_of
from ._kinds import ATOMS, own, slots, text_of_atom

_OF_A_MEMBER = ("_name_", "_value_", "_sort_order_", "_inverted_", "__objclass__")
_ABOUT_A_CLASS = re.compile(
    r"_abc_impl"
    r"|__(dict|weakref|doc|module|annotat\w+|slotnames|firstlineno|classdictcell|dataclass_\w+)__"
)
_ABOUT_AN_ENUM = re.compile(r"_value2member_map_|_(all_bits|flag_mask|singles_mask|inverted)_")


class Classes:
    """Those that one walk meets."""

    def __init__(self, trust: Trust, additions: _additions.Search) -> None:
        self._trust, self._additions = trust, additions

    def contents(self, kind: type) -> Iterator[Any]:
        yield self._trust.name_of(kind)
        is_programs = is_of_program(module := module_of(kind))
        yield None if is_programs else self._trust.version_of(kind.__module__)
        if module and is_programs and _parts.has_native_code(kind):
            self._trust.leaves_out(f"the native code of {kind.__name__}")
        yield from subclasses.sharding_rules(kind)
        if self._trust.is_within_program or is_programs:
            yield from sorted(
                f"{it.__module__}.{it.__qualname__}"
                for it in _parts.registered_with(kind)
                if is_programs or is_of_program(module_of(it)) or _may_be_given(it)
            )
            if (node := state.tree_registry().get(kind)) is not None:
                with self._trust.within(Author.RELEASE if is_programs else Author.PACKAGE):
                    yield tuple(node)[1:] if is_programs else "a node of a tree"
        if issubclass(kind, torch.nn.Module):
            yield state.global_hooks()
        if not self._trust.enters(module):
            # PyTorch makes subclasses of the program's classes, as for a parametrization.
            homes = ((it, module_of(it)) for it in kind.__mro__)
            yield from (it for it, home in homes if home and self._trust.enters(home))
            self._additions.holders += kind.__mro__ if self._trust.is_within_program else ()
            yield from subclasses.flags_of(kind)
        else:
            with self._trust.within(self._trust.author_of(module)):
                yield from (type(kind), *kind.__bases__)
                yield from _parts.notes_on(kind) if is_programs else ()
                for name, member in list(vars(kind).items()):
                    is_noted = issubclass(kind, enum.Enum) and _ABOUT_AN_ENUM.fullmatch(name)
                    if not (is_noted or _ABOUT_A_CLASS.fullmatch(name)):
                        is_native = type(member) is types.WrapperDescriptorType
                        is_own = is_native and member.__objclass__ is kind
                        yield from (name, member.__name__ if is_own else member)

    def member(self, value: Any) -> Iterator[Any]:
        """Of an enum, whether Python's or an extension's."""
        kind = type(value)
        yield from ((value._name_, value._value_) if issubclass(kind, enum.Enum) else [str(value)])
        yield from (kind.__qualname__, text_of_atom(value) if issubclass(kind, ATOMS) else None)
        if self._trust.enters(module_of(kind)):
            yield {name: it for name, it in own(value).items() if name not in _OF_A_MEMBER}
            yield from (*slots(value), *(_data.of(value) if _data.is_data(value) else ()))
            yield kind


def _may_be_given(kind: type) -> bool:
    """Whether the compiler may hand untraced code such an object. The imports of a compile register
    other classes with Python's abstract ones."""
    return issubclass(kind, torch.Tensor | torch.fx.Node) or kind.__module__ == "builtins"
