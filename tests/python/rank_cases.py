"""What a compile learns from a job's ranks. Each case changes it by `K`."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
from switched import K, X, apart, case, gives, raises, refused
from torch import distributed as dist
from torch.distributed import tensor
from torch.distributed._functional_collectives import all_gather_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextlib.contextmanager
def two_ranks():
    with rank_of(0, 2):
        yield dist.init_device_mesh("cpu", (2,))


@contextlib.contextmanager
def rank_of(rank, count):
    dist.init_process_group("fake", rank=rank, world_size=count, store=FakeStore())
    try:
        yield dist.group.WORLD.group_name
    finally:
        dist.destroy_process_group()


@case
def size_of_a_group_that_is_given_by_name():
    with rank_of(0, K) as name:
        gather = torch.ops._c10d_functional.gather
        return len(torch.compile(lambda x: gather(x, 0, name))(X)) == len(gather(X, 0, name))


@case
def rank_that_a_pass_of_inductors_compiles_in():
    collectives, slots = torch.ops._c10d_functional, []
    real = collectives.all_gather_into_tensor_out.default

    def gather(x):
        return collectives.wait_tensor(collectives.all_gather_into_tensor(x, 2, name))

    def spy(x, *rest, out):
        slots.append(x.storage_offset() // x.numel())
        return real(x, *rest, out=out)

    options = {"bucket_all_gathers_fx": "all"}
    compiled = torch.compile(lambda a, b: (gather(a), gather(b)), options=options)
    with rank_of(K - 2, 2) as name:
        compiled(X, X.clone())
        with mock.patch.object(collectives.all_gather_into_tensor_out, "default", spy):
            compiled(X, X.clone())
    return slots == [K - 2]


@case
def collective_on_the_default_group():
    def total(x):
        dist.all_reduce(x := x.clone())
        return x[: dist.group.WORLD.size()]

    with rank_of(0, K):
        return len(torch.compile(total)(X)) == K


@case
def collective_on_a_mesh():
    with rank_of(0, K):
        mesh = dist.init_device_mesh("cpu", (K,))
        return len(torch.compile(lambda x: all_gather_tensor(x, 0, mesh))(X)) == 4 * K


@case
def group_outside_the_world():
    group = dist.ProcessGroup(dist.HashStore(), K, 4)
    backend = torch._C._distributed_c10d.FakeProcessGroup._create_internal(K, 4)
    group._register_backend(X.device, dist.ProcessGroup.BackendType.CUSTOM, backend)
    group._set_group_name("own")
    return gives(lambda x: x[: group.rank()], X[:K])


@case
def mesh_that_has_been_flattened():
    with rank_of(0, 4):
        mesh = dist.init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("a", "b", "c"))
        flat = {"p": ("a", "b"), "q": ("a", "c")} if K == 2 else {"q": ("a", "b"), "p": ("a", "c")}
        for name, dimensions in flat.items():
            mesh[dimensions]._flatten(name)
        return gives(lambda x: x[: mesh.get_group("p").size()], X[: 4 if K == 2 else 2])


@case
def coordinate_of_a_mesh():
    with rank_of(0, 2):
        mesh = dist.DeviceMesh("cpu", [0, 1], _rank=K - 2)
        return gives(lambda x: x[: 2 + mesh.get_coordinate()[0]], X[:K])


@case
def current_mesh():
    def spread(x):
        return x[: len(tensor.DTensor.from_local(x[:1], placements=[tensor.Shard(0)]))]

    with rank_of(0, 6), dist.init_device_mesh("cpu", (2, 3), mesh_dim_names=("2", "3"))[str(K)]:
        return gives(spread, X[:K])


@case
def tracker_of_random_numbers():
    """Only a GPU has a real one."""
    tracker = SimpleNamespace(distribute_region_enabled=K == 3)
    with mock.patch.object(tensor._random, "_rng_tracker", tracker):
        return gives(lambda x: x[:1], X[:1])


@refused
def mesh_that_the_trace_flattens():
    with rank_of(0, 4):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
        torch.compile(lambda x: (x[:K], mesh._create_flatten_mesh("all")))(X)
        return [*mesh._flatten_mapping] == ["all"]


@contextlib.contextmanager
def six_ranks():
    with rank_of(0, 6):
        yield dist.init_device_mesh("cpu", (2, 3), mesh_dim_names=tuple(("ba", "ab")[K - 2]))


@case
def slice_of_a_mesh():
    with six_ranks() as mesh:
        return gives(lambda x: x[: mesh["b"].size()], X[:K])


@case
def ranks_that_a_mesh_shares_with_the_program():
    with rank_of(0, 6):
        table = torch.arange(6, dtype=torch.int).view(2, 3)
        mesh = dist.DeviceMesh("cpu", table, mesh_dim_names=("a", "b"))
        table.copy_(table.roll(K - 2, 1))
        return gives(lambda x: x[: 2 + mesh["b"].get_coordinate()[0]], X[:K])


@case
def group_of_a_slice():
    with six_ranks() as mesh:
        return gives(lambda x: x[: mesh["b"].get_group().size()], X[:K])


@case
def collective_on_a_slice():
    with six_ranks() as mesh:
        return len(torch.compile(lambda x: all_gather_tensor(x, 0, mesh["b"]))(X)) == 4 * K


@case
def tensor_that_is_spread_over_a_slice():
    def gathered(x):
        return tensor.DTensor.from_local(x, mesh["b"], [tensor.Shard(0)]).full_tensor()

    with six_ranks() as mesh:
        return len(torch.compile(gathered)(X)) == 4 * K


@case
def parallel_loss():
    from torch.distributed.tensor.parallel import loss_parallel

    with two_ranks() as mesh, loss_parallel() if K == 3 else contextlib.nullcontext():
        sharded = tensor.DTensor.from_local(torch.ones(4, 4), mesh, [tensor.Shard(1)])
        result = torch.compile(lambda x: torch.log_softmax(x, 1))(sharded)
        return result.placements == torch.log_softmax(sharded, 1).placements


@case
def placement_of_a_tensor_with_a_guarded_address():
    with two_ranks() as mesh:
        local = torch.arange(8.0).view((2, 4) if K == 2 else (4, 2))
        sharded = tensor.DTensor.from_local(local, mesh, [tensor.Shard(K - 2)])
        torch._dynamo.mark_static_address(sharded, guard=True)
        return torch.equal(torch.compile(lambda it: it.to_local()[1:])(sharded), local[1:])


def is_cut(second, **options):
    """Whether DDP's optimizer gives each weight a graph. One graph has gradients for both."""
    net = type("Net", (torch.nn.Module,), {"forward": apart(lambda it, x: (x @ it.a, x @ it.b))})()
    net.a, net.b = torch.nn.Parameter(torch.ones(512, 2)), torch.nn.Parameter(second)
    with two_ranks():
        wrapper = torch.nn.parallel.DistributedDataParallel(net, init_sync=False, **options)
        with wrapper.no_sync():
            torch.compile(wrapper)(torch.ones(2, 512))[0].sum().backward()
    return net.b.grad is None


@case
def size_of_the_first_bucket():
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1 << (20 if K == 2 else 23)):
        return is_cut(torch.ones(512, 512), bucket_cap_mb=25) == (K == 2)


@case
def storage_of_a_weight_in_a_bucket():
    flat = torch.ones(2048 if K == 2 else 512 * 1024)
    return is_cut(flat[:2048].view(512, 4), bucket_cap_mb=1) == (K == 3)


@refused
def training_state_of_fsdp():
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup, TrainingState

    def step(x, group):
        with group.use_training_state(TrainingState.FORWARD):
            return x[1:]

    group = object.__new__(FSDPParamGroup)
    group._training_state = before = TrainingState.IDLE if K == 2 else TrainingState.PRE_BACKWARD
    return gives(step, X[1:], X, group) and group._training_state == before


@case
def redistribution_that_is_forbidden():
    from torch.distributed.tensor._utils import ExplicitRedistributionContext

    with two_ranks() as mesh, ExplicitRedistributionContext(enable=K == 3):
        partial = tensor.DTensor.from_local(X, mesh, [tensor.Partial()])
        call = functools.partial(torch.compile(lambda it: it.sin()), partial)
        return raises(RuntimeError, call) == (K == 3)


@case
def devices_of_a_host():
    """The count of CPUs stands in for that of GPUs."""
    from torch.distributed.tensor._collective_utils import MeshTopoInfo

    MeshTopoInfo.build_from_mesh.cache_clear()
    with rank_of(0, 4), mock.patch.object(torch.cpu, "device_count", (8 - 2 * K).__int__):
        mesh, rows = dist.init_device_mesh("cpu", (2, 2)), [tensor.Shard(0)] * 2
        a, b = (tensor.DTensor.from_local(torch.ones(64, 256), mesh, rows) for _ in "ab")
        return torch.compile(lambda a, b: a @ b)(a, b).placements == (a @ b).placements


@case
def sharding_rule_that_is_pytorchs():
    rules = tensor.DTensor._op_dispatcher.sharding_propagator.op_single_dim_strategy_funcs
    aten = torch.ops.aten
    moved = {aten.cumprod.default: rules[aten.clone.default]} if K == 2 else {}
    with two_ranks() as mesh, mock.patch.dict(rules, moved):
        sharded = tensor.DTensor.from_local(X, mesh, [tensor.Shard(0)])
        result = torch.compile(lambda x: x.cumprod(0))(sharded)
        return result.placements[0].is_shard() == (K == 2)


@refused
def order_of_a_norm_that_is_returned():
    with two_ranks() as mesh:
        sharded = tensor.DTensor.from_local(X, mesh, [tensor.Shard(0)])
        return torch.compile(lambda x: x.norm(3))(sharded).placements == sharded.norm(3).placements


@case
def default_group_that_is_replaced():
    with rank_of(0, 3):
        groups = {2: dist.new_group([0, 1]), 3: dist.group.WORLD}
        dist.GroupMember.WORLD = groups[K]
        is_right = gives(lambda x: x[: dist.get_world_size()], X[:K])
        dist.GroupMember.WORLD = groups[3]
        return is_right


@refused
def autocast_rule_of_a_collective():
    dtype = torch.half if K == 2 else torch.bfloat16
    with two_ranks(), torch.library._scoped_library("_c10d_functional", "FRAGMENT") as rules:
        collectives, group = torch.ops._c10d_functional, dist.group.WORLD.group_name
        torch.library.register_autocast(collectives.all_reduce.default, "cpu", dtype, lib=rules)
        add = lambda x: collectives.wait_tensor(collectives.all_reduce(x, "sum", group))  # noqa: E731
        with torch.autocast("cpu"):
            return torch.compile(add)(X).dtype == dtype


class Scaled(tensor.Partial):
    def _reduce_value(self, local, *_):
        return local * K


@refused
def placement_that_only_the_backward_pass_runs():
    def local(x):
        spread = tensor.DTensor.from_local(x, mesh, [tensor.Replicate()])
        return spread.to_local(grad_placements=placements) * 2

    with two_ranks() as mesh:
        placements, x = (Scaled(),), X.clone().requires_grad_()
        torch.compile(local)(x).backward(X)
        return torch.equal(x.grad, X * 2 * K)
