"""What kind of thing a Python value is, and what it holds. No code of the program's is run."""

import collections
import contextlib
import contextvars
import datetime
import decimal
import functools
import gc
import logging
import math
import pickle
import re
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._ordered_set import OrderedSet

from ..._fingerprint import long_digest
from ..._pytorch import layers, ranks

_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
# The tracer compares these by their values, with a guard on their types alone.
COMPARED = (datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, decimal.Decimal)
ATOMS = (int, float, complex, str, bytes, bytearray)
_KEYS: type = type({}.keys())
COLLECTIONS: tuple[type, ...] = (tuple, list, collections.deque, _KEYS, OrderedSet, set, frozenset)
# An object of these is no more than its attributes.
_ONLY_HOLD = (object, types.SimpleNamespace, threading.local)
_PICKLING = ("__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__getattr__")
# Each is no more than these attributes.
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel", "__doc__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    layers.CACHED: ("__wrapped__",),
    slice: ("start", "stop", "step"),
    re.Pattern: ("pattern", "flags"),
    re.Match: ("re", "string", "regs", "pos", "endpos"),
    logging.Logger: ("name",),
    contextvars.ContextVar: ("name",),
}


def text_of(plain: Any) -> str:
    """`repr` refuses a long integer, and leaves out the sign of a NaN."""
    if type(plain) is float and math.isnan(plain):
        return f"nan {math.copysign(1, plain)}"
    if type(plain) is complex:
        return f"complex({text_of(plain.real)}, {text_of(plain.imag)})"
    return hex(plain) if type(plain) is int else repr(plain)


def text_of_atom(value: Any) -> str:
    """Of one of `ATOMS`, whatever its subclass would show."""
    plain = next(it for it in type(value).__mro__ if it.__module__ == "builtins")
    if plain in (float, complex):
        return text_of(vars(plain)["__pos__"](value))
    return str(vars(plain)["__repr__"](value))


def beside_contents(value: Any) -> Iterator[Any]:
    """Its own attributes, and its fields in C, such as a deque's `maxlen`."""
    kind: Any = type(value)
    yield from (part for item in attributes(value).items() for part in item)
    for field in _native_fields(kind):
        with contextlib.suppress(Exception):
            # A number's `real` is a number again.
            yield None if type(found := field.__get__(value)) is kind else found


@functools.lru_cache(maxsize=1024)
def _native_fields(kind: Any) -> list[Any]:
    members = (it for base in kind.__mro__ if not can_change(base) for it in vars(base).items())
    kinds = (types.GetSetDescriptorType, types.MemberDescriptorType)
    return [it for name, it in members if type(it) in kinds and not name.startswith("__")]


def is_plain(value: Any) -> bool:
    return type(value) in _PLAIN


def has_state(value: Any) -> bool:
    """Whether it can have attributes of its own, or a class that can change."""
    kind = type(value)
    if issubclass(kind, type):
        return can_change(value)
    if issubclass(kind, tuple):
        return bool(kind.__dictoffset__)
    is_cached = kind.__module__ == "typing" and kind.__name__ not in ("NewType", "TypeVar")
    return bool(kind.__dictoffset__ or can_change(kind)) and not is_cached


def is_opaque(value: Any) -> bool:
    """Whether it holds more than its `__dict__` shows."""
    kind = type(value)
    if is_plain(value) or issubclass(kind, torch.Tensor):
        return False
    return not kind.__dictoffset__ or _native_base(kind) not in _ONLY_HOLD


def has_native_state(value: Any) -> bool:
    """Whether it has attributes or slots of its own, and holds more than those."""
    kind = type(value)
    return bool(kind.__dictoffset__ or has_slots(kind)) and _native_base(kind) not in _ONLY_HOLD


def _native_base(kind: type) -> type:
    return next(it for it in kind.__mro__ if not can_change(it) or "pybind11" in it.__name__)


def items_of(mapping: Any) -> list[tuple[Any, Any]]:
    """In the order in which it iterates, with none of a subclass's methods run."""
    for kind in (collections.OrderedDict, dict):
        if issubclass(type(mapping), kind):
            return list(kind.items(mapping))
    return list(mapping.items())


def members_of(collection: Any) -> list[Any]:
    """The same for one of `COLLECTIONS`."""
    kind: Any = next(it for it in COLLECTIONS if issubclass(type(collection), it))
    return list(kind.__iter__(collection) if can_change(type(collection)) else collection)


def length_of(value: Any) -> int:
    """Of what it holds, whatever a subclass makes of that."""
    kind: Any = next((it for it in (dict, *COLLECTIONS) if issubclass(type(value), it)), None)
    return len(value) if kind is None else int(kind.__len__(value))


def fields_of_wrapper(value: Any) -> list[Any]:
    """Of an instance of one of `WRAPPERS`. Any other value has none."""
    base = next((it for it in type(value).__mro__ if it in WRAPPERS), object)
    return [getattr(value, name) for name in WRAPPERS.get(base, ())]


def stored_under(holder: Any, name: str | int) -> Iterator[Any]:
    """What an object keeps under a name or an index, whatever its class answers for that."""
    if type(name) is int and issubclass(type(holder), tuple | list) and can_change(type(holder)):
        yield from members_of(holder)[name:][:1]
    yield from (it for key, it in slots(holder) if key == name)
    if name in (members := attributes(holder)):
        yield members[name]


def magnitude(value: Any) -> str:
    """The tracer makes a symbol only of a finite number, and arithmetic on a constant needs no
    guard, but may overflow."""
    kind = type(value)
    if kind is int:
        return str(value.bit_length() > 63)
    if kind in (torch.Tensor, torch.nn.Parameter) and not value.dim() and value.is_cpu:
        # Its storage may have been freed.
        is_read = value.dtype == torch.float64 and value.untyped_storage().nbytes()
        with torch.utils._python_dispatch._disable_current_modes():
            return magnitude(value.item()) if is_read else ""
    return float.__repr__(value) if issubclass(kind, float) and not math.isfinite(value) else ""


def behind(proxy: Any) -> Any:
    """The mapping that a `MappingProxyType` shows."""
    return gc.get_referents(proxy)[0]


def has_slots(kind: type) -> bool:
    return any(vars(it).get("__slots__") for it in kind.__mro__)


def slots(value: Any) -> Iterator[tuple[str, Any]]:
    """The name and the value of each that is set."""
    for base in (it for it in type(value).__mro__ if vars(it).get("__slots__")):
        for name, slot in vars(base).items():
            with contextlib.suppress(AttributeError):
                is_slot = type(slot) is types.MemberDescriptorType
                yield from [(name, slot.__get__(value))] if is_slot else ()


def state_of(value: Any) -> Any:
    """All that an object holds, or `None` if it does not tell. Its pickle shows that, unless its
    class has methods of its own for pickles, which may write, or leave something out."""
    if layers.has_added_method(kind := type(value), _PICKLING):
        return (own(value), [*slots(value)]) if _native_base(kind) in _ONLY_HOLD else None
    try:
        reduced = object.__reduce_ex__(value, 2)
    except Exception:
        return None
    return reduced if type(reduced) is str else reduced[1:3]


def has_uuid(kind: type) -> bool:
    """Whether it is a pass or the like, which tells Inductor for itself what it depends on."""
    return any("uuid" in vars(it) for it in kind.__mro__ if it.__module__.startswith("torch."))


def text_of_uuid(uuid: Any) -> str:
    """Inductor goes by its pickle too, since a `repr` may round or leave parts out."""
    return long_digest([pickle.dumps(uuid).hex()])


def is_native_enum(kind: type) -> bool:
    return hasattr(kind, "__members__") and "pybind11" in type(kind).__name__


def can_change(kind: type) -> bool:
    return bool(kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE)


def value_of(variable: contextvars.ContextVar[Any]) -> Any:
    """`...` if it has neither a value nor a default."""
    try:
        return variable.get()
    except LookupError:
        return ...


def is_its_repr(value: Any) -> bool:
    kind = type(value)
    is_of_numbers = kind.__name__ in ("finfo", "iinfo") or kind.__module__ == "numpy.dtypes"
    is_named = kind.__name__ == "_tuplegetter" or kind is torch.FunctionSchema
    return issubclass(kind, COMPARED) or ranks.is_placement(value) or is_of_numbers or is_named


def own_repr(value: Any) -> str:
    """Of what `is_its_repr`, whatever a subclass of one of `COMPARED` would show."""
    kinds = (it for it in COMPARED if it is not datetime.tzinfo)
    kind: Any = _native_base(type(value)) if issubclass(type(value), (*kinds,)) else type(value)
    return str(kind.__repr__(value))


def is_annotation(value: Any) -> bool:
    kind = type(value)
    is_alias = kind in (types.GenericAlias, types.UnionType)
    return is_alias or kind.__module__ in ("typing", "annotationlib")


def parts_of_annotation(value: Any) -> list[Any]:
    """The classes and values inside one such as `list[int]`."""
    if not is_annotation(value):
        return []
    names = ["__origin__", "__args__", "__metadata__", "__bound__", "__supertype__"]
    names += ["__constraints__", "__covariant__", "__contravariant__", "__forward_arg__"]
    return [_evaluated(value, it) for it in (*names, "__value__", "__default__", "__type_params__")]


def label_of(value: Any, name: str) -> Any:
    """A name, the documentation or the annotations of a function or a class."""
    if not issubclass(type(value), type):
        return _evaluated(value, name)
    own = vars(value)
    if name != "__annotations__":
        return type.__getattribute__(value, name)
    # From Python 3.14, they are computed at their first use.
    is_lazy = name not in own and own.get("__annotate_func__") is not None
    return _evaluated(value, name) if is_lazy else own.get(name, own.get("__annotations_cache__"))


def _evaluated(value: Any, name: str) -> Any:
    """What is computed at its first use may name a class that only a type checker imports."""
    try:
        return getattr(value, name, None)
    except Exception as error:
        return type(error)


def attributes(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def own(value: Any) -> Any:
    """Its attributes, as this thread sees them."""
    if issubclass(type(value), threading.local):
        return threading.local.__getattribute__(value, "__dict__")
    return attributes(value)
