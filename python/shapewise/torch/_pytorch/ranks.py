"""What a compile can learn of a job's ranks: its process groups and its meshes."""

import contextlib
import sys
from typing import Any

import torch

# A mesh makes the first at its first use, and it differs by process. The others hold meshes.
_LEFT_OUT = ("_hash", "_root_mesh", "_flatten_mapping")


def process_groups(*, with_rank: bool) -> Any:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    world = distributed.distributed_c10d._world
    groups = [(world.pg_names.get(group), ranks) for group, ranks in world.pg_group_ranks.items()]
    if not with_rank:
        sizes = sorted((str(name), len(ranks)) for name, ranks in groups)
        return world.pg_names.get(world.default_pg), sizes
    members = sorted((str(name), sorted(ranks.items())) for name, ranks in groups)
    own = distributed.get_rank(), world.pg_names.get(world.default_pg)
    tables = (world.pg_backend_config, world.pg_to_tag)
    return own, members, [[str(table.get(it)) for it in world.pg_names] for table in tables]


def facts(*others: Any) -> str:
    """Of the world's process groups, and of these groups, names of groups and meshes."""
    own = (_facts_of_mesh(it) if is_mesh(it) else _facts_of_group(it) for it in others)
    return repr([process_groups(with_rank=True), *own])


def is_group(value: Any) -> bool:
    return issubclass(type(value), getattr(torch.distributed, "ProcessGroup", ()))


def _facts_of_group(group: Any) -> list[Any]:
    """Of a process group or its name. One that the program has made itself is in no world."""
    try:
        if type(group) is str:
            group = torch._C._distributed_c10d._resolve_process_group(group)
    except RuntimeError:
        return []
    found = []
    for name in ("size", "rank", "_get_backend_name", "group_name", "group_desc"):
        # Not every group has a name or a backend.
        with contextlib.suppress(RuntimeError, AttributeError):
            member = getattr(group, name)
            found.append(member() if callable(member) else member)
    return found


def is_placement(value: Any) -> bool:
    """DTensor's placements are values. The tracer makes them, or has them of a guarded tensor."""
    return type(value).__module__ == "torch.distributed.tensor.placement_types"


def is_mesh(value: Any) -> bool:
    return issubclass(type(value), getattr(torch.distributed, "DeviceMesh", ()))


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return issubclass(type(value), getattr(module, "DTensor", ()))


def root_of(mesh: Any) -> Any:
    """The mesh that it is a slice of, or else itself."""
    return vars(mesh).get("_root_mesh") or mesh


def is_in_the_world(value: Any) -> bool:
    return is_group(value) and value in torch.distributed.distributed_c10d._world.pg_names


def _facts_of_mesh(mesh: Any) -> str:
    """With those of the meshes that have been flattened from its root, since DTensor uses one
    collective on such a mesh in the place of several. It chooses between collectives by their
    cost, which depends on how many devices a host has."""
    root = root_of(mesh)
    count = getattr(vars(torch).get(mesh.device_type), "device_count", int)()
    related = (mesh, root, *vars(root).get("_flatten_mapping", {}).values())
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        fields = (
            sorted(it for it in vars(one).items() if it[0] not in _LEFT_OUT) for one in related
        )
        return repr([count, [*vars(root).get("_flatten_mapping", ())], *map(_shown, fields)])


def _shown(value: Any) -> Any:
    if type(value) in (list, tuple, dict):
        return [*map(_shown, value.items() if type(value) is dict else value)]
    if is_group(value):
        return _facts_of_group(value)
    return value.tolist() if isinstance(value, torch.Tensor) else value


def current_mesh() -> str | None:
    """That of a `with` block, which a `DTensor` gets if it is given none."""
    module = sys.modules.get("torch.distributed.device_mesh")
    meshes = getattr(getattr(module, "_mesh_resources", None), "mesh_stack", None)
    return _facts_of_mesh(meshes[-1]) if meshes else None


def tracker_of_draws() -> str | None:
    """What gives each rank's part of a `DTensor` its own random numbers. A trace may make it, and
    then leaves out a broadcast that a later eager draw would make."""
    tracker = getattr(sys.modules.get("torch.distributed.tensor._random"), "_rng_tracker", None)
    return tracker and f"{type(tracker).__name__} {tracker.distribute_region_enabled}"
