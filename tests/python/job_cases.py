"""What real jobs put into a compiled function. Each case changes what that depends on by `K`."""

import collections
import copy
import functools
import os
import types
from unittest import mock

import torch
import torch.distributed as dist
from switched import LIBRARY, K, Named, X, case, gives, main, operator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import checkpoint
from torch.utils._python_dispatch import return_and_correct_aliasing

os.environ[f"OF_THIS_PROCESS_{os.getpid()}"] = ""
SETTINGS = types.SimpleNamespace(factor=K)


def gradient_of(function):
    x = X.clone().requires_grad_()
    torch.compile(function)(x).backward(X)
    return x.grad


@case
def variable():
    return gives(lambda x: x[: int(os.getenv("FACTOR"))], X[:K])


@case
def module_among_the_globals():
    ordered = collections.OrderedDict
    return len(torch.compile(lambda x: ordered(a=x[: SETTINGS.factor]))(X)["a"]) == K


def breaking(x):
    torch.nn.Identity()
    torch._dynamo.graph_break()
    return x[: SETTINGS.factor]


@case
def break_in_a_callee():
    return gives(lambda x: breaking(x)[1:], X[1:K])


@case
def frame_with_no_operation():
    return gives(lambda x: x[:1] if SETTINGS.factor == 3 else x, X[: 1 if K == 3 else 4])


@case
def frame_that_is_given_up():
    def function(x):
        for _ in range(2):
            if SETTINGS.factor == 2:
                torch._dynamo.graph_break()
        return x[:1], torch.compiler.is_compiling()

    return torch.compile(function)(X)[1] == (K == 3)


@case
def body_of_an_operator():
    @torch.library.custom_op("cases::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * K

    scaled.register_fake(torch.empty_like)
    return gives(lambda x: scaled(x), X * K, dynamic=True)


@case
def fake_kernel():
    repeated = operator(
        "repeated",
        CPU=lambda x: x.repeat(K),
        Meta=lambda x: x.new_empty(len(x) * int(os.environ["FACTOR"])),
    )
    return gives(lambda x: repeated(x)[-5:], X.repeat(K)[-5:])


@case
def fake_kernel_for_other_sizes():
    def cut(x):
        return x[:-1].clone() if x.shape[0] > 20 // K else x.clone()

    trimmed = operator("trimmed", CPU=cut, Meta=cut)
    compiled = torch.compile(lambda x: trimmed(x)[1:], dynamic=True)
    return [len(compiled(torch.ones(size))) for size in (4, 8)] == [3, 9 - K]


@case
def gradient_formula():
    same = operator("same", CPU=torch.clone, Meta=torch.empty_like)
    torch.library.register_autograd("cases::same", lambda _, slope: slope * K, lib=LIBRARY)
    return torch.equal(gradient_of(lambda x: same(x)), X * K)


@case
def gradient_that_calls_an_operator():
    inner = operator("inner", CompositeImplicitAutograd=lambda x: x * K)
    outer = operator("outer", CPU=torch.clone, Meta=torch.empty_like)
    torch.library.register_autograd("cases::outer", lambda _, slope: inner(slope), lib=LIBRARY)
    return torch.equal(gradient_of(lambda x: outer(x)), X * K)


@case
def gradient_that_holds_a_tensor():
    held, weights = operator("held", CPU=torch.clone, Meta=torch.empty_like), [1.0, 1.0, 1.0, K]
    formula = lambda _, slope: slope * torch.tensor(weights)  # noqa: E731
    torch.library.register_autograd("cases::held", formula, lib=LIBRARY)
    return torch.equal(gradient_of(lambda x: held(x)), X * torch.tensor(weights))


@case
def default_in_a_schema():
    times = operator(
        "times",
        f"(Tensor x, int k={K}) -> Tensor",
        CPU=lambda x, k=K: x * k,
        Meta=lambda x, k=K: torch.empty_like(x),
    )
    return gives(lambda x: times(x), X * K)


@case
def decomposition_of_an_operator():
    from torch._inductor.decomposition import register_decomposition

    opaque = operator("opaque", CPU=torch.clone, Meta=torch.empty_like)
    register_decomposition(opaque.default)(lambda x: x * K)
    torch._inductor.decomposition.fast_random_decomps.cache_clear()
    return gives(lambda x: opaque(x), X * K)


@case
def rule_for_autocast():
    cast = operator("cast", CPU=torch.clone, Meta=torch.empty_like)
    dtype = torch.bfloat16 if K == 2 else torch.float16
    torch.library.register_autocast("cases::cast", "cpu", dtype, lib=LIBRARY)
    return torch.compile(torch.autocast("cpu")(lambda x: cast(x)))(X).dtype == dtype


@case
def source_of_a_triton_kernel():
    import triton
    import triton.language as tl

    def twice(x):
        tl.store(x, 2 * tl.load(x))

    def thrice(x):
        tl.store(x, 3 * tl.load(x))

    def as_on_a_gpu(graph):
        for node in [it for it in graph.nodes if "kernel_idx" in it.kwargs]:
            graph.erase_node(node)

    def launch(x):
        kernel[(1,)](x)
        return x[1:]

    kernel = triton.jit(twice if K == 2 else thrice)
    with mock.patch("torch.utils._triton.has_triton", return_value=True):
        return gives(launch, X[1:], X.clone(), options={"pre_grad_custom_pass": Named(as_on_a_gpu)})


@case
def branch_of_cond():
    branches = (lambda x: x * SETTINGS.factor, lambda x: x * 5)
    return gives(lambda x: torch.cond(x[1] > 0, *branches, (x,)), X * K)


@case
def body_of_a_loop():
    def loop(x):
        step = lambda turn, x: (turn + 1, x * SETTINGS.factor)  # noqa: E731
        return torch.while_loop(lambda turn, _: turn < 2, step, (torch.tensor(0), x))[1]

    return gives(loop, X * K * K)


@case
def backward_pass_that_does_nothing():
    return torch.equal(gradient_of(lambda x: x + SETTINGS.factor), X)


@case
def score_of_flex_attention():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def attend(q, mask):
        return flex_attention(q, q, q, lambda score, *_: score * SETTINGS.factor, mask)

    q = torch.arange(1024.0).sin().view(1, 1, 32, 32)
    mask = create_block_mask(lambda b, h, row, column: row >= column, 1, 1, 32, 32, "cpu")
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, q, q, is_causal=True, scale=K / 32**0.5
    )
    return torch.allclose(torch.compile(attend)(q, mask), expected, atol=1e-4)


SAVED = {torch.ops.aten.mm.default} if K == 2 else set()


def selective():
    def policy(context, operator, *args, **kwargs):
        choices = checkpoint.CheckpointPolicy
        return choices.MUST_SAVE if operator in SAVED else choices.MUST_RECOMPUTE

    return checkpoint.create_selective_checkpoint_contexts(policy)


@case
def policy_of_a_checkpoint():
    def function(x):
        options = {"use_reentrant": False, "context_fn": selective}
        return checkpoint.checkpoint(lambda x: x @ x @ x, x, **options)

    result = torch.compile(function)(torch.eye(32, requires_grad=True))
    return len(result.grad_fn.saved_tensors) == 4 - K


@case
def one_of_two_like_objects_that_a_policy_is_bound_to():
    stages = types.SimpleNamespace(), types.SimpleNamespace()

    def policy(stage, _, operator, *args, **kwargs):
        return stage is stages[0] and operator is torch.ops.aten.mm.default

    def function(x, stage):
        make = checkpoint.create_selective_checkpoint_contexts
        contexts = functools.partial(make, functools.partial(policy, stage))
        return checkpoint.checkpoint(
            lambda x: x @ x @ x, x, use_reentrant=False, context_fn=contexts
        )

    result = torch.compile(function)(torch.eye(32, requires_grad=True), stages[K - 2])
    return len(result.grad_fn.saved_tensors) == 4 - K


class Scaled(torch.Tensor):
    """Stands for its inner tensor times a factor, and times what `extra` says."""

    rules = {}  # noqa: RUF012

    @staticmethod
    def __new__(cls, inner, factor):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, factor):
        self.inner, self.factor = inner, factor

    def __repr__(self):
        return "Scaled"

    def __tensor_flatten__(self):
        return ["inner"], self.factor

    @classmethod
    def __tensor_unflatten__(cls, parts, factor, *_):
        return cls(parts["inner"], factor)

    @classmethod
    def __torch_dispatch__(cls, function, _, args=(), kwargs=None):
        if function is torch.ops.aten.neg.default:
            return args[0].inner * (args[0].factor * cls.extra())
        result = cls(function(args[0].inner, *args[1:], **(kwargs or {})), args[0].factor)
        return return_and_correct_aliasing(function, args, kwargs or {}, result)

    @staticmethod
    def extra():
        return 1


class Configured(Scaled):
    @staticmethod
    def extra():
        return SETTINGS.factor


class Overriding(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result[: SETTINGS.factor] if function is torch.flatten else result


@case
def metadata_of_a_subclass():
    return gives(lambda x: x.neg(), X * K, Scaled(X, K))


@case
def setting_that_a_subclass_reads():
    return gives(lambda x: x.neg(), X * K, Configured(X, 1))


@case
def override_of_a_subclass():
    return gives(lambda x: torch.flatten(x), X[:K], X.as_subclass(Overriding))


class Cutting(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result[: SETTINGS.factor] if function is torch.flatten else result


@case
def function_mode():
    with torch.device("cpu"), Cutting():
        return gives(lambda x: torch.flatten(x), X[:K])


def on_a_mesh(function):
    @functools.wraps(function)
    def run():
        from torch.distributed import tensor

        dist.init_process_group("fake", rank=0, world_size=6, store=FakeStore())
        try:
            return function(tensor)
        finally:
            dist.destroy_process_group()

    return run


@case
@on_a_mesh
def mesh(tensor):
    ranks = dist.init_device_mesh("cpu", (K, 6 // K))
    whole = tensor.DTensor.from_local(torch.ones(6), ranks, [tensor.Replicate()] * 2)
    placements = [tensor.Shard(0), tensor.Replicate()]
    part = torch.compile(lambda x: x.redistribute(placements=placements).to_local())(whole)
    return len(part) == 6 // K


@case
@on_a_mesh
def placement(tensor):
    ranks = dist.init_device_mesh("cpu", (6,))
    sharded = tensor.DTensor.from_local(torch.ones(6, 6), ranks, [tensor.Shard(K - 2)])
    return torch.compile(lambda x: x.t())(sharded).placements == (tensor.Shard(3 - K),)


def steps_alike(make, *, is_resumed=False):
    weights = [torch.nn.Parameter(X.clone()) for _ in range(2)]
    ours, eager = (make([it]) for it in weights)
    for weight in weights:
        weight.grad = X + 1
    if is_resumed:
        eager.step(), ours.load_state_dict(copy.deepcopy(eager.state_dict()))
        weights[0].data.copy_(weights[1])
    compiled = torch.compile(lambda: ours.step())
    for _ in range(2):
        compiled(), eager.step()
    torch.testing.assert_close(*weights)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    # The next case's optimizer has the same code.
    torch._dynamo.reset()
    return True


@case
def hyperparameter():
    return steps_alike(functools.partial(torch.optim.AdamW, lr=0.1, betas=(0.9, 0.3 * K)))


@case
def kind_of_state():
    return steps_alike(functools.partial(torch.optim.RMSprop, lr=0.1, centered=K == 3))


@case
def optimizer_that_is_resumed():
    return steps_alike(functools.partial(torch.optim.Adamax, lr=0.1), is_resumed=K == 3)


@case
def contents_of_a_static_tensor():
    torch._dynamo.mark_static_address(cache := torch.full([4], float(K)), guard=True)
    return gives(lambda x: cache.mul_(2), torch.full([4], 2.0 * K)) and cache[0] == 2 * K


main()
