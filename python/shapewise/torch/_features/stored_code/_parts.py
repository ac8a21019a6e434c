"""Takes Python's objects apart, and runs none of their code."""

import abc
import collections
import contextlib
import dis
import enum
import functools
import gc
import itertools
import re
import sys
import types
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

from ..._pytorch import layers, origins
from ._bytecode import nested
from ._kinds import can_change, has_slots, is_plain

_SINKS = (list, set, int, dict, collections.deque, collections.Counter, collections.defaultdict)
_NATIVE_METHODS = {BuiltinFunctionType, types.MethodWrapperType, types.WrapperDescriptorType}
_NATIVE_METHODS |= {types.MethodDescriptorType, types.ClassMethodDescriptorType}
# The flags by which `match` takes an object for a sequence or a mapping, as `ABC.register` can ask.
_MATCHED_AS = 1 << 5 | 1 << 6
# The names that Python 3.14 has for two instructions.
_OLDER_NAMES = {"LOAD_SMALL_INT": "LOAD_CONST", "[]": "BINARY_SUBSCR"}
_ADDITION = re.compile(r"@ ((append|add|extend)(?! __)|LOAD_CONST \+= @) ")
_ADDITION_TO_AN_ENTRY = re.compile(r"@ LOAD_CONST BINARY_SUBSCR LOAD_CONST \+= STORE_SUBSCR ")


def free_variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents


def is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return is_plain(value) or issubclass(type(value), enum.Enum)


def is_under_its_name(value: Any) -> bool:
    """For a function or a class that does not come with Python or PyTorch."""
    if type(value) is BuiltinFunctionType or not layers.is_added(value):
        return True
    found = sys.modules.get(str(value.__module__))
    for name in value.__qualname__.split("."):
        found = (vars(found) if issubclass(type(found), type | ModuleType) else {}).get(name)
    return found is value


def is_native_method(value: Any) -> bool:
    return type(value).__name__.endswith("_descriptor")


def has_native_code(kind: type) -> bool:
    """Whether an extension has made it. Python gives any class a `__dict__` and a `__weakref__`."""
    members = (it for name, it in vars(kind).items() if name not in ("__dict__", "__weakref__"))
    native = (it for it in members if type(it) in (*_NATIVE_METHODS, types.GetSetDescriptorType))
    owners = (getattr(it, "__objclass__", None) or it.__self__ for it in native)
    return not can_change(kind) or any(it is kind for it in owners)


def is_method_of_others(value: Any) -> bool:
    """Whether it has been taken from a class of Python's or PyTorch's, or from such an object."""
    if type(value) is FunctionType:
        is_method = re.fullmatch(r"\w+\.[a-z_]*[a-z]", value.__qualname__)
        return bool(is_method) and value.__code__.co_filename.startswith(origins.TORCH)
    return type(value) in _NATIVE_METHODS and "." in value.__qualname__


def notes_on(kind: type) -> Iterator[Any]:
    if issubclass(kind, enum.Enum):
        # A union of flags gets an entry when it is first made.
        by_value = kind._value2member_map_.items()
        yield [(key, it._name_) for key, it in by_value if it._name_ in kind._member_map_]
    yield from (kind.__name__, kind.__flags__ & _MATCHED_AS)
    # `dataclasses.replace` goes by these.
    for field in vars(kind).get("__dataclass_fields__", {}).values():
        yield from (field.name, field.init, repr(field._field_type))


def singletons_of(cached: Any) -> list[Any]:
    """What a cached function with no argument has returned, if its callers can change that."""
    function = cached.__wrapped__
    if type(function) is not FunctionType:
        return []
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
    if parameters[: len(parameters) - len(function.__defaults__ or ())] not in ((), ("cls",)):
        return []
    # The cache has no attribute for its results. A bounded one holds them beside its table.
    held = [it for it in gc.get_referents(cached) if it is not vars(cached)]
    if cached.cache_info().maxsize is None:
        held = [it for table in held if type(table) is dict for it in table.values()]
    return [it for it in held if _is_mutable(it)]


def _is_mutable(value: Any) -> bool:
    kind = type(value)
    if kind is dict:
        return not any(type(it).__name__ == "_lru_list_elem" for it in value.values())
    if issubclass(kind, type | FunctionType | ModuleType | enum.Enum | torch.Tensor):
        return False
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return kind in (list, set) or (bool(kind.__dictoffset__ or has_slots(kind)) and not is_frozen)


def as_read(code: types.CodeType, name: str, value: Any) -> Any:
    """A log or a counter that the code only adds to has no bearing on what the code does."""
    if type(value) not in _SINKS:
        return value
    rest = _ADDITION.sub("", "".join(_uses(it, name) for it in nested(code)))
    rest, entries_added_to = _ADDITION_TO_AN_ENTRY.subn("", rest)
    if "@" in rest:
        return value
    return _as_counts(value) if entries_added_to else type(value)


def _as_counts(table: Any) -> Any:
    """Adding to an entry fails if there is none, and runs the code of one that is no number."""
    if (kind := type(table)) in (int, set):
        return kind
    is_dict = issubclass(kind, dict)
    if not all(type(it) in (int, float) for it in (table.values() if is_dict else table)):
        return table
    factory = int if kind is collections.Counter else getattr(table, "default_factory", None)
    return kind, factory or ([*table] if is_dict else len(table))


@functools.lru_cache(maxsize=4096)
def compares_addresses(code: types.CodeType) -> bool:
    """Other than with a constant such as `None`."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    tests = (it.opname == "IS_OP" and last.opname != "LOAD_CONST" for last, it in pairs)
    return "id" in code.co_names or any(tests)


@functools.lru_cache(maxsize=4096)
def _uses(code: types.CodeType, name: str) -> str:
    """The instructions as text, with `@` for the name."""
    words = []
    for it in dis.get_instructions(code):
        if it.opname != "LOAD_CONST" and it.argval == name:
            words.append("@")
        elif it.opname in ("LOAD_ATTR", "LOAD_METHOD", "BINARY_OP"):
            words.append(str(it.argval) if it.opname != "BINARY_OP" else it.argrepr)
        elif it.opname not in ("COPY", "SWAP", "EXTENDED_ARG"):
            words.append(it.opname)
    return " ".join([*(_OLDER_NAMES.get(it, it) for it in words), ""])


def registered_with(kind: type) -> list[type]:
    """The classes that `ABC.register` has made its subclasses."""
    if not issubclass(type(kind), abc.ABCMeta):
        return []
    own = [it for ref in vars(abc)["_get_dump"](kind)[0] if (it := ref()) is not None]
    below: list[type] = [*own, *type.__subclasses__(kind)]
    return [*own, *(it for inner in below for it in registered_with(inner))]


def registrations_among(values: list[Any]) -> Iterator[str]:
    """For each abstract class among them, the places of those that are registered with it."""
    places = {id(it): at for at, it in enumerate(values)}
    for kind in (it for it in values if issubclass(type(it), abc.ABCMeta)):
        yield repr(sorted({places[id(it)] for it in registered_with(kind) if id(it) in places}))
