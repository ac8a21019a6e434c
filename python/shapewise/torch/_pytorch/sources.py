"""Reads the values that Dynamo's sources name. For the releases that store frames."""

import functools
import inspect
from collections.abc import Collection, Mapping
from types import CodeType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch._dynamo import guards, source
from torch._guards import Source

from . import layers, ranks, state
from .dynamo import Frame

# Guards on the state of the process, and on shapes, whose sources have no value.
_SOURCELESS = (source.GlobalStateSource, source.ShapeEnvSource)
_ITEMS = (source.GetItemSource, source.DictGetItemSource)


def has_value(origin: Source) -> bool:
    return not isinstance(origin, _SOURCELESS) and not source.is_constant_source(origin)


def is_argument(origin: Source) -> bool:
    return type(origin) is source.LocalSource and bool(origin.is_input)


def place_of(origin: Source) -> tuple[Source, Any] | None:
    """The object of which it is an attribute or an item, and the name or the index."""
    if isinstance(origin, source.AttrSource):
        return origin.base, origin.member
    is_item = type(origin) in _ITEMS and type(origin.index) in (int, str)
    return (origin.base, origin.index) if is_item else None


def global_of(origin: Source) -> str | None:
    """The global that a source starts at."""
    while isinstance(origin, torch._guards.ChainedSource):
        origin = origin.base
    return getattr(origin, "global_name", None)


class Values:
    """The values of sources in a frame, with `scope` for its globals.

    A fallback such as `__getattr__` may write. If `allowed` is given, no other source gets one.
    """

    def __init__(
        self, frame: Frame, scope: Mapping[str, Any], allowed: Collection[Source] | None = None
    ) -> None:
        self._allowed = allowed
        #: The sources that have needed a fallback.
        self.fallbacks: list[Source] = []
        self._scope = {"L": frame.locals, "G": scope}
        self._helpers = {**guards.SYMPY_INTERP, **guards._get_closure_vars()}
        self._known: dict[Source, Any] = {}

    def __call__(self, origin: Source) -> Any:
        if type(origin).get_value is not torch._guards.ChainedSource.get_value:
            return origin.get_value(self._scope, self._helpers, self._known)
        if (value := self._known.get(origin, self)) is self:
            if _falls_back(origin, holder := self(origin.base)):
                if self._allowed is not None and origin not in self._allowed:
                    raise LookupError(origin.name)
                self.fallbacks.append(origin)
            self._helpers["base"] = holder
            step = _compiled(origin._name_template)
            value = self._known[origin] = eval(step, self._scope, self._helpers)
        return value

    def exists(self, origin: Source) -> bool:
        try:
            self(origin)
        except Exception:
            return False
        return True

    def is_class_at_some_place(self, origin: Source) -> bool:
        """In a registry or a set, whose order differs by process."""
        if isinstance(origin, source.NonSerializableSetGetItemSource):
            return self.exists(origin) and issubclass(type(self(origin)), type)
        is_key = isinstance(origin, source.ConstDictKeySource)
        return is_key and state.is_registry(self(origin.base))

    def is_within_a_fake_group(self, origin: Source) -> bool:
        """The tracer goes through the `__getattribute__` of a process group's stand-in, and takes
        that for the group's own."""
        while isinstance(origin, torch._guards.ChainedSource):
            origin, member = origin.base, getattr(origin, "member", None)
            if member == "__getattribute__" and self.exists(origin):
                return ranks.is_group(self(origin)) or ranks.is_mesh(self(origin))
        return False

    def holds(self, expression: str) -> bool:
        return bool(eval(expression, {**self._scope, **self._helpers}))

    def can_compute(self, expression: str) -> bool:
        try:
            return self.holds(f"[{expression}]")
        except Exception:
            return False


@functools.lru_cache(maxsize=4096)
def _compiled(template: str) -> CodeType:
    """Dynamo would compile it anew for each source, and a model's layers repeat a few."""
    return compile(template.format("base"), "<source>", "eval")


def argument_at(origin: Source, frame: Frame) -> Any:
    """An argument or an item of one, if reading that runs no code of the user's. Else `None`."""
    if type(origin) is source.LocalSource:
        return frame.locals.get(origin.local_name)
    if type(origin) in (source.GetItemSource, source.DictGetItemSource):
        holder, key = argument_at(origin.base, frame), origin.index
        if type(holder) is dict and type(key) in (str, int):
            return holder.get(key)
        if type(holder) in (list, tuple) and type(key) is int and 0 <= key < len(holder):
            return holder[key]
    return None


def _falls_back(origin: Any, holder: Any) -> bool:
    """Whether reading the source would run a `__getattr__` of the program's, or a `__missing__`."""
    kind = type(holder)
    if isinstance(origin, source.AttrSource):
        hook = getattr(kind, "__getattr__", None)
        if issubclass(kind, ModuleType):
            # A package's only loads a part of it, as the first process's compile may have done.
            code = getattr(vars(holder).get("__getattr__", hook), "__code__", None)
            is_own = code is not None and layers.is_of_program(code.co_filename)
            return is_own and inspect.getattr_static(holder, origin.member, origin) is origin
        if hook is None or not layers.is_added(hook):
            return False
        name, bases = origin.member, holder.__mro__ if issubclass(kind, type) else ()
        for members in map(vars, (*bases, *kind.__mro__)):
            if name in members and type(members[name]) is not MemberDescriptorType:
                return False
        try:
            object.__getattribute__(holder, name)
        except AttributeError:
            return True
    elif hasattr(kind, "__missing__") and issubclass(kind, dict) and hasattr(origin, "index"):
        return not (isinstance(origin.index, Source) or dict.__contains__(holder, origin.index))
    return False
