"""Whether a graph writes to its inputs."""

import collections
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from . import backend

# These write, and have no schema that says so.
_UNDECLARED = re.compile("triton_kernel_wrapper_mutation|_get_data_attr|fused_moving_avg")
_NORMS = re.compile("(batch|instance)_norm")


def may_write(module: Any, tensors: Sequence[Any]) -> bool:
    """To any of these inputs of Dynamo's graph, which begin at version 0."""
    graphs = (it.graph for it in module.modules() if isinstance(it, torch.fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes if node.op.startswith("call"))
    is_seen = any(it.is_inference() or it._version for it in tensors)
    return is_seen or (bool(tensors) and any(map(_hides_writes, nodes)))


def may_write_to_shared_storage(module: Any, tensors: Sequence[Any]) -> bool:
    owners = collections.Counter(map(backend.storage_of, tensors))
    return may_write(module, [it for it in tensors if owners[backend.storage_of(it)] > 1])


def _hides_writes(node: Any) -> bool:
    """Whether the call may lead to a write that leaves the tensor's version as it was."""
    name = getattr(node.target, "__name__", "")
    if _NORMS.search(name):
        modes = (*node.args[5:6], *map(node.kwargs.get, ("training", "use_input_stats")))
        return not any(it is False for it in modes)
    return bool(_UNDECLARED.search(name)) or any(map(_writes_unseen, _schemas(node.target, name)))


def _schemas(target: Any, name: str) -> Iterable[Any]:
    if isinstance(target, torch._ops.OpOverload):
        return [target._schema]
    if isinstance(target, torch._ops.OpOverloadPacket):
        return list(target._schemas.values())
    # One `sort` is TorchScript's, for lists.
    return _of_aten(name) if name.isidentifier() and name != "sort" else []


@functools.lru_cache(maxsize=1024)
def _of_aten(name: str) -> list[Any]:
    return list(torch._C._jit_get_schemas_for_operator(f"aten::{name}"))


def _writes_unseen(schema: Any) -> bool:
    """ATen counts a write to `out`, or to one tensor that comes first."""
    for at, it in enumerate(schema.arguments):
        if it.alias_info is not None and it.alias_info.is_write and "Tensor" in str(it.type):
            is_counted = it.is_out or (at == 0 and isinstance(it.type, torch.TensorType))
            if not (is_counted and schema.name.startswith("aten::")):
                return True
    return False
