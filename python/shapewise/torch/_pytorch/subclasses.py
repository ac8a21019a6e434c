"""Tensor subclasses, whose methods the compiler runs on fake tensors in place of tracing them."""

import enum
import gc
import pickle
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._fingerprint import long_digest
from . import layers

_PLAIN = (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
_NAMED: tuple[type, ...] = (type, FunctionType, BuiltinFunctionType, enum.Enum, type(None))
_NAMED += (torch.dtype, torch.layout, torch.memory_format)
_NAMED += (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_EXPLICIT = "ExplicitRedistributionContext"
# Copies of DTensor's tables of rules as they were last seen, and their digest.
_RULES: dict[str, Any] = {}


def classes_of(values: Iterable[Any]) -> Iterator[type]:
    """Of the tensors among `values`, and of those that they wrap."""
    for value in values:
        if isinstance(value, tuple | list):
            yield from classes_of(value)
        elif isinstance(value, torch.Tensor) and type(value) not in _PLAIN:
            yield type(value)
            if is_traceable_wrapper_subclass(value):
                yield from classes_of(getattr(value, it) for it in value.__tensor_flatten__()[0])


def code_of(values: Iterable[Any]) -> Iterator[Any]:
    """The same, and the functions and classes in their metadata."""
    for value in values:
        if isinstance(value, torch.Tensor) and type(value) not in _PLAIN:
            yield type(value)
            if is_traceable_wrapper_subclass(value):
                names, metadata = value.__tensor_flatten__()
                yield from code_of(getattr(value, it) for it in names)
                yield from _code_in(metadata, set())


def _code_in(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen:
        return
    seen.add(id(value))
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if kind is FunctionType or isinstance(value, type):
        yield value
    elif issubclass(kind, weakref.ref):
        yield from _code_in(weakref.ref.__call__(value), seen)
    elif kind not in (ModuleType, CodeType) and (package != "torch" or _holds_anything(kind)):
        yield from [kind] if package not in ("builtins", "functools", "torch") else []
        for part in gc.get_referents(value):
            yield from _code_in(part, seen) if part is not kind else ()


def _holds_anything(kind: type) -> bool:
    """For a class of PyTorch's, such as that of a `TreeSpec`."""
    return issubclass(kind, list | dict | tuple) or kind.__module__.startswith("torch.utils.")


def shared_metadata(values: Iterable[Any]) -> Iterator[type]:
    """The classes of the objects in the tensors' metadata for which a copy would not do."""
    for value in values:
        if is_traceable_wrapper_subclass(value):
            names, metadata = value.__tensor_flatten__()
            yield from shared_metadata(getattr(value, it) for it in names)
            kept = {id(it): it for it in _objects_in(metadata, set())}
            for it in _objects_in(value.__tensor_flatten__()[1], set()):
                # A container that each flattening makes anew is nobody else's.
                if id(it) in kept or type(it) not in (list, dict, set):
                    yield type(it)


def pickles_whole(entry: Any) -> bool:
    """Whether a pickle of AOTAutograd's entry keeps the metadata that it makes tensors with. That
    of the placement of a `DTensor`'s norm loses the norm's order."""
    traits = entry.runtime_metadata
    made = [*traits.subclass_fw_graph_out_meta, *traits.subclass_tangent_meta]
    made += getattr(entry.maybe_subclass_meta, "grad_input_metas", None) or ()
    for it in made:
        made += getattr(it, "attrs", {}).values()
    try:
        with torch.utils._python_dispatch._disable_current_modes():
            found = (it.meta for it in made if hasattr(it, "attrs"))
            return all(it is None or pickle.loads(pickle.dumps(it)) == it for it in found)
    except Exception:
        return False


def _objects_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """Those that can change, that equal only themselves, or that say how they are copied."""
    kind = type(value)
    if isinstance(value, _NAMED) or id(value) in seen:
        return
    seen.add(id(value))
    compares = any("__eq__" in vars(it) for it in kind.__mro__[:-1])
    has_hook = layers.has_added_method(kind, _PICKLING)
    if isinstance(value, torch.Tensor) or not compares or kind.__hash__ is None or has_hook:
        yield value
    is_torchs = kind.__module__.partition(".")[0] == "torch"
    if not (is_torchs or isinstance(value, torch.Tensor | torch.nn.Module)):
        # An instance's own dict is part of it.
        for part in gc.get_referents(value):
            is_own = part is getattr(value, "__dict__", None) and part is not None
            for it in part.values() if is_own else [part]:
                yield from _objects_in(it, seen)


def sharding_rules(kind: type) -> Iterator[Any]:
    """For DTensor, what the program can change of how it runs an operator."""
    if (dispatcher := vars(kind).get("_op_dispatcher")) is None:
        return
    yield dispatcher._allow_implicit_replication
    if context := vars(sys.modules["torch.distributed.tensor._utils"]).get(_EXPLICIT):
        active = getattr(getattr(context._local, "_active", None), "__dict__", {})
        yield [it for it in active.values() if type(it) is bool]
    plans = vars(sys.modules["torch.distributed.tensor._redistribute"])
    yield plans.get("_FORCE_MIN_COST_REDISTRIBUTION_PLAN")
    yield plans.get("_DISABLE_REDISTRIBUTE_TRANSFORM_OPTIMIZATION")
    for operator, handler in sorted(
        (str(k), it) for k, it in dispatcher._custom_op_handlers.items()
    ):
        yield from (operator, handler)
        # Context parallelism installs handlers that read this.
        yield repr(getattr(handler, "__globals__", {}).get("_cp_options"))
    yield sorted(map(str, dispatcher._random_ops))
    # A compile fills the table of schemas, which says only what DTensor's cache goes by.
    found = vars(dispatcher.sharding_propagator).items()
    tables = {name: it for name, it in found if type(it) is dict and name != "op_to_schema_info"}
    if _RULES.get("tables") != tables:
        _RULES.update(tables={name: {**it} for name, it in tables.items()}, digest=_outline(tables))
    yield _RULES["digest"]
    for operator, rule in (it for table in tables.values() for it in table.items()):
        parts = [getattr(rule, "func", rule), *getattr(rule, "args", ())]
        if added := [it for it in parts if callable(it) and layers.is_added(it)]:
            yield from (str(operator), added)


def _outline(tables: dict[str, dict[Any, Any]]) -> str:
    """A program can take one of PyTorch's own rules out, or give it to another operator."""
    rules = ((name, *it) for name, table in tables.items() for it in table.items())
    return long_digest(sorted(f"{name} {key} {layers.outline(it)}" for name, key, it in rules))


def flags_of(kind: type) -> Iterator[Any]:
    """The switches on one of PyTorch's own subclasses, such as the choice of a sparse kernel."""
    if issubclass(kind, torch.Tensor):
        for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)]:
            yield from (it for it in vars(base).items() if type(it[1]) in (bool, int, float))


def methods() -> set[int]:
    """The addresses of the code objects of all subclasses' methods."""
    classes, found = list(torch.Tensor.__subclasses__()), set()
    for kind in classes:
        classes += kind.__subclasses__()
        for member in (
            it for base in kind.__mro__ if base is not torch.Tensor for it in vars(base).values()
        ):
            if type(member) in (staticmethod, classmethod, property):
                member = layers.inside_method(member)
            if type(member) is FunctionType:
                found.add(id(member.__code__))
    return found


def is_wrapper(tensor: Any) -> bool:
    return bool(is_traceable_wrapper_subclass(tensor))


def metadata(tensor: Any) -> Any:
    return tensor.__tensor_flatten__()[1]


def insides(tensor: Any) -> tuple[Any, list[Any]]:
    """The metadata of a wrapper, and all else that the guards on one would expect."""
    names, own = tensor.__tensor_flatten__()
    held = [getattr(tensor, it) for it in names]
    inner = [insides(it) for it in held if is_wrapper(it)]
    spec = vars(type(tensor)).get("_op_dispatcher") and layout_of(tensor._spec)
    found = [None if spec else own, *(it[0] for it in inner)]
    return found, [spec, names, held, *(it[1] for it in inner)]


def layout_of(spec: Any) -> list[Any]:
    """All that a guard expects of a DTensor's spec."""
    return [spec.mesh, repr(spec.placements), repr(spec.shard_order), spec.tensor_meta.dtype]


def guarded_parts(opaque: Any) -> Any:
    """The same for an object that the program has declared opaque, such as a mesh."""
    info = torch._library.opaque_object.get_opaque_obj_info(type(opaque))
    return info.guard_fn(opaque) if info and info.guard_fn else None
