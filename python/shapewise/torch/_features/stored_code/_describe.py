"""Describes a Python value so that the description means the same in another process.

Within one process Dynamo can guard a function or a class by its address, and can take for granted
that its contents stay. In the next process the same name may stand for other contents. So here a
function is its bytecode, defaults and closure, and a class is those of its members that the traced
code could have looked up. What cannot be described raises `NotStorable`.
"""

import collections
import contextvars
import copyreg
import dataclasses
import decimal
import enum
import functools
import importlib.metadata
import importlib.util
import inspect
import random
import re
import sys
import types
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from ...._native import Cure
from ..._fingerprint import long_digest
from ..._pytorch import layers, ranks, state, triton_kernels
from ._bytecode import Names, code_digest, comes_with_releases, nested, new_globals, odd_builtins
from ._kinds import (
    ATOMS,
    COLLECTIONS,
    attributes,
    behind,
    beside_contents,
    can_change,
    fields_of_wrapper,
    has_state,
    has_uuid,
    is_annotation,
    is_its_repr,
    is_opaque,
    is_plain,
    items_of,
    label_of,
    members_of,
    own_repr,
    parts_of_annotation,
    state_of,
    text_of,
    text_of_atom,
    text_of_uuid,
    value_of,
)
from ._reasons import NotStorable

_MOST_VALUES = 200_000
_NATIVE = (
    types.BuiltinFunctionType,
    types.MethodWrapperType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
_METHODS = (FunctionType, staticmethod, classmethod, functools.partial)
_TOLD_APART = (FunctionType, type, float, complex)
_SHOWN_IN_PART = (tuple, list, dict, set, frozenset, collections.deque)
# The tracer runs the special methods of these in place of tracing them.
_RUN_NATIVELY = (type, enum.Enum, int, float, str)
_RUN_FOR_A_CLASS = ("__class_getitem__", "__subclasshook__")
_OF_ENUMS = ("_missing_", "_boundary_", "_flag_mask_", "_all_bits_", "_numeric_repr_")
# They are filled in lazily, or say where and how the class was written.
_NO_BEARING = re.compile(
    r"__(dict|weakref|doc|annotat\w+|slotnames|firstlineno|static_attributes|classdictcell)__"
)


class Describer:
    """A description depends on what was described before it, so the order must be the same."""

    def __init__(self, names: Names | None = None) -> None:
        self._names = names or Names()
        # The object is kept so that its address is not used again.
        self._known: dict[int, tuple[Any, str]] = {}
        self._count = 0
        #: The objects with an identity, in the order in which they were met. Descriptions include
        #: their places in this list, so equal descriptions give the same list in another process.
        self.met: list[Any] = []
        self.places: dict[int, int] = {}
        #: The addresses of those whose contents no loose description and no attribute shows.
        self.opaque: set[int] = set()
        #: The code objects that the descriptions cover.
        self.codes: list[CodeType] = []
        #: Whether a description is this rank's alone.
        self.has_rank = False

    def exactly(self, value: Any) -> str:
        """For a value that was compiled in: an object's attributes count too."""
        return self.of(value, True)

    def loosely(self, value: Any) -> str:
        """For one that was only at hand: Dynamo reads an object's attributes through sources."""
        return self.of(value, False)

    def number(self, value: Any) -> str:
        if (place := self.places.setdefault(id(value), len(self.met))) == len(self.met):
            self.met.append(value)
        return str(place)

    def number_inner_code(self, code: CodeType) -> None:
        """A function that the traced code makes has that very code."""
        for inner in list(nested(code))[1:]:
            self.number(inner)

    def instance(self, value: Any) -> str:
        """An object's class, and what Dynamo takes for granted about an object of that class."""
        kind = type(value)
        parts = [self.of(kind, False)]
        if has_state(value):
            parts.append(self.number(value))
        if kind.__dictoffset__ and not issubclass(kind, type | ModuleType | torch.Tensor):
            own = attributes(value).keys()
            mentioned, bases = own & self._names.mentioned, [vars(it) for it in kind.__mro__]
            parts += sorted(it for it in mentioned if any(it in base for base in bases))
            marks = sorted(own & state.TRACERS_OWN_LOOKUPS)
            parts += (f"{it} {_mark(attributes(value)[it])}" for it in marks)
        if issubclass(kind, torch.nn.Module):
            parts.append(str(state.hooks_of(value)))
        if kind.__name__ == "ndarray":
            # The tracer makes it so.
            parts.append(str(value.flags.writeable))
            # It gives up on an array that it cannot make a tensor of.
            steps = (it < 0 or it % max(value.itemsize, 1) for it in value.strides)
            parts.append(f"{value.dtype.str} {any(steps)}")
        elif kind is types.GeneratorType:
            parts.append(inspect.getgeneratorstate(value))
        elif kind is dataclasses.Field:
            parts.append(f"{value.name} {value._field_type}")
        return " ".join(parts)

    def of(self, value: Any, is_exact: bool) -> str:
        kind = type(value)
        if is_plain(value):
            # A container finds a NaN only by its identity.
            return text_of(value) + ("" if value == value else self.number(value))
        self._count += 1
        if self._count > _MOST_VALUES:
            raise NotStorable("it depends on too many objects")
        is_named = kind in (FunctionType, CodeType) or issubclass(kind, type | ModuleType)
        key = id(value) if is_named or is_exact else -id(value)
        if key not in self._known:
            self._known[key] = value, f"cycle {len(self._known)}"
            parts = self._named(value) if is_named else self._unnamed(value, is_exact)
            self._known[key] = value, long_digest(list(parts))
        return self._known[key][1]

    def _named(self, value: Any) -> Iterator[str]:
        if type(value) is CodeType:
            self.codes += nested(value)
            self.number_inner_code(value)
            # Its number tells it from an equal one, so `codes` is the same list in every process.
            yield from (code_digest(value), value.co_name, self.number(value))
            return
        yield self.number(value)
        if type(value) is FunctionType:
            yield from self._function(value)
        elif issubclass(type(value), type):
            yield from self._class(value)
        else:
            yield from (
                _module_name(attributes(value).get("__name__")),
                self.number(attributes(value)),
            )

    def _function(self, function: FunctionType) -> Iterator[str]:
        code = function.__code__
        yield from (_module_name(function.__globals__.get("__name__")), function.__qualname__)
        # Which functions and modules share their globals decides the sources of those.
        yield self.number(function.__globals__)
        if comes_with_releases(code):
            yield f"{code.co_name} {code.co_firstlineno}"
            yield from self._reading(function)
        else:
            yield self.loosely(code)
            yield from new_globals(code, function.__globals__, self._names.unbound)
            yield str(state.is_skipped(code.co_filename))
            # A relative import starts at the package.
            yield str(function.__globals__.get("__package__") or "")
            yield from map(self.loosely, odd_builtins(function))
        yield from map(self.loosely, (function.__defaults__, function.__kwdefaults__))
        # Dynamo's decorators leave their marks here.
        marks = sorted(name for name in vars(function) if "dynamo" in name or "script" in name)
        yield from (name for name in marks if vars(function)[name] is True)
        yield self.loosely(vars(function).get("_torchdynamo_inline"))
        for cell in function.__closure__ or ():
            yield self.number(cell)
            try:
                contents = cell.cell_contents
            except ValueError:
                yield "unbound"
            else:
                yield self.loosely(contents)

    def _class(self, kind: type) -> Iterator[str]:
        yield f"{_module_name(kind.__module__)} {kind.__qualname__} {kind.__name__}"
        if (node := state.tree_registry().get(kind)) is not None:
            # PyTorch's own entries for these come with its release.
            yield "" if kind in (tuple, list, dict) else self.loosely(tuple(node)[1:])
        if opacity := state.opacity_of(kind):
            yield self.loosely(opacity)
            for name in opacity[0]:
                _refuse_cached(kind, name, inspect.getattr_static(kind, name, None))
        yield self.loosely(copyreg.dispatch_table.get(kind))
        if not can_change(kind):
            return
        yield from map(self.loosely, (type(kind), *kind.__bases__, *kind.__mro__[1:]))
        members = vars(kind)
        for name in sorted(name for name in members if type(name) is str):
            is_special = name.startswith("__") and name.endswith("__")
            # Python's `enum` runs untraced.
            is_special |= issubclass(kind, enum.Enum) and name in _OF_ENUMS
            # The tracer calls the methods of these with no source.
            is_named = name in self._names.mentioned or (
                issubclass(kind, torch.autograd.Function) and type(members[name]) in _METHODS
            )
            if (is_special or is_named) and not _NO_BEARING.fullmatch(name):
                yield from (name, self.loosely(members[name]))
                is_run = issubclass(kind, _RUN_NATIVELY) or name in _RUN_FOR_A_CLASS
                if is_special and is_run:
                    _refuse_cached(kind, name, members[name])
        for name in sorted(self._names.mentioned & {"__annotations__", "__doc__"}):
            yield self.loosely(
                (members.get(name) if name == "__doc__" else label_of(kind, name)) or None
            )
        if issubclass(kind, enum.Enum):
            # A member that is looked up by its value has no source.
            yield self.loosely(list(kind._member_map_.items()))
            # A union of flags gets an entry when it is first made.
            named = kind._member_map_
            by_value = kind._value2member_map_.items()
            yield self.exactly([(key, it._name_) for key, it in by_value if it._name_ in named])
            others = (it for _, it in by_value if it._name_ not in named)
            yield self.loosely([attributes(it) for it in others if not _is_plain_union(it)])

    def _unnamed(self, value: Any, is_exact: bool) -> Iterator[str]:
        kind = type(value)
        describe = functools.partial(self.of, is_exact=is_exact)
        yield self.instance(value)
        if state.is_registry(value):
            # Each class's own entry is part of that class.
            return
        if issubclass(kind, _SHOWN_IN_PART) or is_its_repr(value):
            yield from map(self.loosely, beside_contents(value))
        if issubclass(kind, ATOMS):
            yield text_of_atom(value)
        if fields := fields_of_wrapper(value):
            yield from map(self.loosely, fields)
            if kind is contextvars.ContextVar:
                yield str(value_of(value) is not ...)
        elif issubclass(kind, _NATIVE):
            yield f"{getattr(value, '__module__', '')} {value.__qualname__}"
            yield self.loosely(owner := getattr(value, "__self__", None))
            # Two such methods are equal only if they are of one object.
            yield "" if owner is None else self.number(owner)
            yield from self._reading(value)
        elif issubclass(kind, enum.Enum):
            yield from (str(value._name_), self.exactly(value._value_))
        elif kind is types.MappingProxyType:
            is_dict = issubclass(type(mapping := behind(value)), dict)
            yield describe(mapping) if is_dict else self.exactly(mapping)
        elif issubclass(kind, dict):
            yield from (describe(part) for item in items_of(value) for part in item)
        elif issubclass(kind, COLLECTIONS) and not issubclass(kind, set | frozenset):
            yield from map(describe, members_of(value))
        elif issubclass(kind, set | frozenset):
            # The order of a set differs between processes, so no member may depend on another.
            apart = ((Describer(self._names), it) for it in members_of(value))
            members = [(describer.of(it, is_exact), describer) for describer, it in apart]
            for digest, describer in sorted(members, key=lambda it: it[0]):
                # Two functions, classes or NaNs can be alike, and only one of them in the set.
                named = (it for it in describer.met if issubclass(type(it), _TOLD_APART))
                yield from (digest, *map(self.number, named))
        elif issubclass(kind, ATOMS):
            return
        elif is_its_repr(value):
            yield own_repr(value)
            if issubclass(kind, decimal.Decimal):
                yield repr(sorted(str(k) for k, it in decimal.getcontext().traps.items() if it))
        elif triton_kernels.is_kernel(value):
            # A question covers all that it can read.
            return
        elif (operator := state.operator_of(value)) is not None:
            yield str(operator)
        elif state.is_operator(value) or is_annotation(value) or _is_of_types(kind):
            yield str(value) if kind is not types.SimpleNamespace else describe(vars(value))
            yield from map(self.loosely, parts_of_annotation(value))
        elif kind is types.GeneratorType:
            # The tracer traces one that has not started, with its arguments compiled in.
            if inspect.getgeneratorstate(value) == inspect.GEN_CREATED:
                frame = value.gi_frame
                yield from (self.loosely(value.gi_code), self.number(frame.f_globals))
                yield from new_globals(value.gi_code, frame.f_globals, self._names.unbound)
                yield self.exactly(sorted(frame.f_locals.items()))
        elif issubclass(kind, weakref.ref):
            yield self.loosely(weakref.ref.__call__(value))
        elif ranks.is_group(value) or ranks.is_mesh(value):
            yield self.groups(value)
            yield self.number(ranks.root_of(value)) if ranks.is_mesh(value) else ""
        elif is_exact or (dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen):  # type: ignore[attr-defined]
            yield from self._contents(value)
        elif is_opaque(value):
            self.opaque.add(id(value))
            yield self.number(value)

    def groups(self, *others: Any) -> str:
        """The world's process groups and these others, with this process's place in each."""
        self.has_rank = True
        return ranks.facts(*others)

    def _contents(self, value: Any) -> Iterator[str]:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            yield repr([*state.tensor_traits(value), value.shape, value.stride()])
        elif kind.__module__.partition(".")[0] == "numpy" and not hasattr(value, "__len__"):
            yield repr(value)
        elif has_uuid(kind):
            yield text_of_uuid(value.uuid())
        elif hasattr(kind, "__members__") or kind is torch._C.DispatchKeySet:
            yield str(value)
        elif not issubclass(kind, torch.nn.Module | torch.optim.Optimizer):
            # The tracer reads the attributes of those two through sources.
            if (held := state_of(value)) is None:
                raise NotStorable(f"it depends on a {kind.__name__}, which has no name")
            yield self.exactly(held)

    def _reading(self, function: Any) -> Iterator[str]:
        """What a function of PyTorch's reads of the process, where Dynamo compiles that in."""
        if function is getattr(torch.distributed, "get_world_size", None):
            yield repr(ranks.process_groups(with_rank=False))
        elif function is not getattr(torch.distributed, "get_rank", None) and state.is_folded(
            function
        ):
            try:
                yield repr(function())
            except Exception as error:
                yield type(error).__name__
        elif getattr(function, "__module__", "") == "torch.distributed.distributed_c10d":
            yield self.groups()


def _mark(value: Any) -> Any:
    """As much of an attribute as the tracer goes by when it looks for one of its own."""
    return bool(value) if is_plain(value) else attributes(value).get("_torchdynamo_disable")


def _refuse_cached(kind: type, name: str, member: Any) -> None:
    """For a method that the tracer runs in place of tracing it."""
    function = member.__func__ if type(member) in (staticmethod, classmethod) else member
    found = list(layers.of(function))
    if any(type(it) is layers.CACHED for it in found) and layers.is_added(found[-1]):
        reason = f"{kind.__name__}.{name} has a cache, which hides its calls"
        raise NotStorable(reason, Cure.MoveOut)


def _is_plain_union(member: enum.Enum) -> bool:
    return isinstance(member, enum.Flag) and all(it.endswith("_") for it in attributes(member))


def refuse_if_unrepeatable(value: Any) -> None:
    """Dynamo compiles in what these return, with no guard that another process could check."""
    for function in (importlib.util.find_spec, importlib.metadata.version):
        if value is function:
            raise NotStorable(
                f"it calls {function.__name__}(), whose answer is this host's alone", Cure.MoveOut
            )
    owner = value.__self__ if type(value) in (types.MethodType, types.BuiltinMethodType) else value
    if issubclass(type(owner), random.Random):
        raise NotStorable(
            "it draws from Python's random generator, whose state is this process's", Cure.MoveOut
        )


def _module_name(name: object) -> str:
    """With the version of its package, whose functions a graph may call untraced."""
    if name in ("__main__", "__mp_main__"):
        return "__main__"
    package = sys.modules.get(str(name).partition(".")[0])
    return f"{name} {attributes(package).get('__version__', '')}"


def _is_of_types(kind: type) -> bool:
    """A class that `make_dataclass` has made may name that module too."""
    return kind.__module__ == "types" and not can_change(kind)
