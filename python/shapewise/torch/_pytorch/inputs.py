"""What a compile takes for granted about its input tensors, beyond what a guard on one expects."""

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import GetSetDescriptorType
from typing import Any, NamedTuple

import torch

from . import state, subclasses

# An operation that can tell where in its storage a tensor lies.
_SEES_STORAGE = re.compile(
    r"as_strided|storage|data_ptr|(^|\.)(set_|resize_|resize_as_|_base|_is_view|is_set_to)($|\.)"
)
# A guard expects these, or they are tensors in their own right. Any other attribute is history.
_GUARDED = {"shape", "dtype", "device", "layout", "ndim", "requires_grad", "itemsize", "nbytes"}
_GUARDED |= {"T", "mT", "H", "mH", "data", "real", "imag", "is_cuda", "is_cpu", "__dict__"}


class Needs(NamedTuple):
    """Slices of one buffer differ from call to call, so only what a graph can tell is compared."""

    attributes: list[str]
    sees_storage: bool
    # As a graph does that writes to an input.
    sees_offsets: bool
    # As untraced code does under `dynamic=True`, where equal sizes get one symbol.
    sees_ties: bool

    @classmethod
    def of(cls, names: Collection[str], *, sees_offsets: bool, sees_ties: bool) -> "Needs":
        """`names` are those of the attributes, methods and operations that were used on tensors."""
        kinds = ((it, type(getattr(torch._C.TensorBase, it, None))) for it in sorted(names))
        return cls(
            [it for it, kind in kinds if kind is GetSetDescriptorType and it not in _GUARDED],
            any(map(_SEES_STORAGE.search, names)),
            sees_offsets or "data" in names,
            sees_ties and not torch._dynamo.config.assume_static_by_default,
        )


def reinterprets(node: Any) -> bool:
    """Whether it views a tensor as one of another dtype, which only some offsets allow."""
    # NumPy's dtypes are texts, and ATen's operators take a dtype's number too.
    has_dtype = any(type(it) in (torch.dtype, str) for it in (*node.args, *node.kwargs.values()))
    has_dtype |= str(node.target).startswith(("aten.", "prims."))
    return ("view" if has_dtype else "view_as_complex") in str(node.target)


def facts(tensors: Sequence[Any], needs: Sequence[Any]) -> list[Any]:
    attributes, sees_storage, sees_offsets, sees_ties = needs
    is_under_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    found, firsts = [], dict[int, int]()
    plain = (it for it in tensors if not subclasses.is_wrapper(it))
    users = collections.Counter(it.untyped_storage()._cdata for it in plain if sees_offsets)
    # Each is kept, so that its address is not used again.
    places = {id(it): (at, it) for at, it in enumerate(tensors)}
    for position, tensor in enumerate(tensors):
        base = tensor._base
        own = [tensor.is_leaf, *(_attribute(tensor, name, places) for name in attributes)]
        found.append(own)
        if tensor.requires_grad or sees_storage or sees_offsets:
            own.append(_kind_of_view(tensor, base, sees_storage))
        if subclasses.is_wrapper(tensor):
            # The tensors that it holds are among the others.
            continue
        storage, offset = tensor.untyped_storage(), tensor.storage_offset() * tensor.element_size()
        if is_under_ddp and tensor.requires_grad and isinstance(tensor, torch.nn.Parameter):
            # Its optimizer cuts the graph by these.
            own += [storage.nbytes(), bool(vars(tensor).get("_ddp_ignored"))]
        own.append(firsts.setdefault(storage._cdata, position))
        if sees_offsets:
            # AOTAutograd may write through `as_strided`.
            own.append(offset)
        if users[storage._cdata] > 1:
            # It differentiates through a base that inputs share, or that is one of them.
            root = tensor if base is None else base
            own.append(places.setdefault(id(root), (len(places), root))[0])
        # It makes one input of those that share storage, and then each of them of that one.
        if sees_storage or users[storage._cdata] > 1:
            own += [offset, storage.nbytes(), base is not None and _layout(base)]
    return [*found, _ties(tensors)] if sees_ties else found


def _ties(tensors: Sequence[Any]) -> list[int]:
    numbers = (it for one in tensors for it in (*one.shape, *one.stride(), one.storage_offset()))
    firsts: dict[int, int] = {}
    return [firsts.setdefault(it, len(firsts)) for it in numbers]


def _kind_of_view(tensor: Any, base: Any, sees_storage: bool) -> list[Any]:
    """Autograd allows a write only to some."""
    if base is None:
        return []
    origin = torch._C._autograd._get_creation_meta(tensor)
    is_plain = origin == torch._C._autograd.CreationMeta.DEFAULT and not base.requires_grad
    is_told = sees_storage or tensor.requires_grad or not is_plain
    return [base.is_leaf, base.requires_grad, str(origin)] if is_told else []


def _layout(tensor: Any) -> list[Any]:
    return [tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()]


def _attribute(tensor: Any, name: str, places: dict[int, tuple[int, Any]]) -> Any:
    value = state.gradient_of(tensor) if name in ("grad", "_grad") else getattr(tensor, name, None)
    if isinstance(value, torch.Tensor):
        return type(value).__name__, places.setdefault(id(value), (len(places), value))[0]
    return value if type(value) in (bool, int, tuple) else type(value).__name__


def mark_static(values: Iterable[Any]) -> None:
    """As the tracer does to each weight of a module that it meets. Later compiles go by that."""
    for tensor in _weights(values):
        torch._dynamo.mark_static_address(tensor, guard=False)


def static_addresses(tensors: Iterable[Any], marked: Sequence[Any]) -> list[str | None]:
    """How each is marked by `mark_static_address`, once the tracer has been through `marked`. It
    replaces the mark of a module's weight, and leaves that of any other tensor."""
    alone = {id(it) for it in marked}
    in_modules = set(map(id, _weights(it for it in marked if not isinstance(it, torch.Tensor))))
    marks = []
    for tensor in tensors:
        own = None if id(tensor) in in_modules else vars(tensor).get("_dynamo_static_input_type")
        is_weight = id(tensor) in alone or id(tensor) in in_modules
        is_weight |= isinstance(tensor, torch.nn.Parameter)
        marks.append(own or ("unguarded" if is_weight else None))
    return marks


def _weights(values: Iterable[Any]) -> Iterator[Any]:
    pending, seen = list(values), set()
    for value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), torch.nn.Module):
            own = object.__getattribute__(value, "__dict__")
            for kind in ("_parameters", "_buffers", "_modules"):
                pending += own.get(kind, {}).values()
        elif issubclass(type(value), torch.Tensor):
            yield value
