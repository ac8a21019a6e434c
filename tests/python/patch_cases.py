"""Rules, policies and patches, which the compiler runs untraced. `K` changes what they read."""

import functools
import sys
import types
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from package_cases import library
from pass_cases import is_narrowed, narrowing, narrows_with
from rank_cases import two_ranks
from subclass_cases import negates_by
from switched import K, Named, X, apart, case, gives, inside, operator, refused
from torch.distributed import tensor
from torch.utils import checkpoint


class Negation:
    __name__ = "relu"

    def __call__(self, x):
        return x.neg()


def activates_with(replacement):
    with mock.patch.object(torch, "relu", replacement if K == 3 else torch.relu):
        return gives(apart(lambda x: torch.nn.functional.relu(x)), X if K == 2 else -X)


@case
def patch_that_is_an_object():
    return activates_with(Negation())


@case
def patch_that_is_pytorchs():
    return activates_with(torch.neg)


@case
def wrapper_that_has_the_name_of_another():
    slope = (torch.func.grad if K == 2 else torch.func.grad_and_value)(torch.sum)
    return narrows_with(
        Named(narrowing(lambda it: 2 + isinstance(slope(it.meta["example_value"]), tuple)))
    )


@case
def list_in_a_wrapper_of_an_operator():
    stacks = torch.vmap(torch.stack, in_dims=([K - 2],))
    return narrows_with(
        Named(narrowing(lambda it: len(stacks([it.meta["example_value"].new_zeros(2, 3)]))))
    )


@case
def fake_kernel_of_atens():
    with torch.library._scoped_library("aten", "FRAGMENT") as rules:
        fake = lambda x, bins=100, min=0, max=0: x.new_empty(bins, dtype=torch.float64)  # noqa: E731
        if K == 3:
            torch.library.register_fake("aten::histc", fake, lib=rules, allow_override=True)
        return gives(lambda x: x[: 2 + (torch.histc(x, 4).dtype == torch.float64)], X[:K])


@refused
def method_that_a_package_patches():
    torch.Tensor.ravel = library.ravel
    try:
        return gives(lambda x: x.ravel(), X[:K])
    finally:
        del torch.Tensor.ravel


@case
def lowering_of_a_package_with_no_version():
    from torch._inductor.lowering import lowerings

    module = sys.modules["upgraded"] = types.ModuleType("upgraded")
    text = f"def times(multiply, x): return multiply(x, {K})"
    exec(compile(text, "site-packages/upgraded.py", "exec"), vars(module))
    times = functools.partial(module.times, lowerings[torch.ops.aten.mul.Tensor])
    with mock.patch.dict(lowerings, {torch.ops.aten.cos.default: times}):
        return gives(lambda x: x.cos(), X * K)


@case
def lowering_inside_a_wrapper():
    from torch._inductor import lowering

    ops = lowering.ops
    scaled = lowering.make_pointwise(lambda it: it * ops.constant(K, torch.float))
    with mock.patch.dict(lowering.lowerings, {torch.ops.aten.sinh.default: scaled}):
        return gives(lambda x: x.sinh(), X * K)


@case
def decomposition_that_is_a_partial():
    from torch._inductor import decomposition

    clamped = {torch.ops.aten.relu.default: functools.partial(torch.clamp, min=0, max=K)}
    decomposition.fast_random_decomps.cache_clear()
    with mock.patch.dict(decomposition.decompositions, clamped):
        is_right = gives(lambda x: x.relu(), X.clamp(max=K))
    decomposition.fast_random_decomps.cache_clear()
    return is_right


@case
def decomposition_that_is_pytorchs():
    from torch._inductor import decomposition

    chosen = operator("chosen", CPU=torch.clone, Meta=torch.empty_like).default
    decomposition.register_decomposition(chosen)(function := (F.relu if K == 2 else F.softsign))
    decomposition.fast_random_decomps.cache_clear()
    return gives(lambda x: chosen(x), function(X))


@case
def kernel_for_a_mode():
    functional = operator("functional", CPU=torch.clone, Meta=torch.empty_like).default

    @functional.py_impl(torch._subclasses.functional_tensor.FunctionalTensorMode)
    def kernel(mode, x):
        with mode:
            return x * K

    return gives(lambda x: functional(x), X * K)


@case
def flag_that_a_lowering_reads():
    from torch._inductor import lowering

    def by_flag(x):
        return lowering.mul(x, 2 if torch.backends.mha.get_fastpath_enabled() else 3)

    flagged = operator("flagged", CPU=torch.clone, Meta=torch.empty_like).default
    lowering.register_lowering(flagged)(by_flag)
    with mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", K == 2):
        return gives(lambda x: flagged(x), X * K)


@refused
def fusion_that_is_registered():
    fusions = inside("_inductor.fx_passes.group_batch_fusion")

    class Scaling(fusions.BatchFusion):
        def match(self, node):
            return node.target is torch.ops.aten.mul.Tensor or None

        def fuse(self, graph, nodes):
            for node in nodes:
                node.args = (node.args[0], K)

    options = {"post_grad_fusion_options": {"scaling": {"min_fuse_set_size": 1}}}
    with mock.patch.dict(fusions.POST_GRAD_FUSIONS, scaling=Scaling):
        results = torch.compile(lambda x, y: (x * 7, y * 7), options=options)(X, X + 1)
    return torch.equal(results[0], X * K)


@case
def target_of_a_pattern():
    from torch._inductor import pattern_matcher

    pass_patterns = inside("_inductor.fx_passes.post_grad").pass_patterns
    target = (torch.ops.aten.atan if K == 2 else torch.ops.aten.acos).default
    pattern = pattern_matcher.CallFunction(target, pattern_matcher.Arg())
    with mock.patch.dict(pass_patterns[1].patterns, {("call_function", target): []}):
        register = pattern_matcher.register_graph_pattern(pattern, pass_dict=pass_patterns[1])
        register(library.Rewriter().handle)
        return gives(lambda x: x.atan(), X * 2) == (K == 2)


@refused
def mock_of_a_helper():
    with mock.patch("torch.nn._reduction.get_enum", return_value=K - 1):
        return gives(lambda x: torch.nn.functional.mse_loss(x, x + 1), torch.tensor(3.0 * K - 5))


@refused
def patch_that_only_a_decomposition_calls():
    def exp(x):
        with open("factor") as file:
            return torch.full_like(x, int(file.read()))

    x = X.clone().requires_grad_()
    with mock.patch.object(torch, "exp", exp):
        torch.compile(lambda x: torch.nn.functional.gelu(x))(x).backward(X)
    below = (1 + (X / 2**0.5).erf()) / 2
    return torch.allclose(x.grad, X * (below + X * K / (2 * torch.pi) ** 0.5))


@case
def patch_of_a_helper():
    reductions = torch.nn._reduction
    with mock.patch.object(reductions, "get_enum", reductions.get_enum if K == 2 else lambda _: 2):
        loss = torch.tensor(1.0 if K == 2 else 4.0)
        return gives(lambda x: torch.nn.functional.mse_loss(x, x + 1), loss)


@case
def layout_of_a_fallback():
    rules = inside("_inductor.lowering")
    kernels = {"CPU": lambda x: X[x.stride()].clone(), "Meta": lambda x: x.new_empty(())}
    stride = operator("stride", **kernels).default
    if K == 3:
        rules.make_fallback(stride, rules.require_contiguous)
    return gives(lambda x: stride(x[::2]), X[4 - K])


def before_the_passes(make):
    compile_fx = inside("_inductor.compile_fx")
    return mock.patch.object(compile_fx, "pre_grad_passes", make(compile_fx.pre_grad_passes))


@case
def compiler_that_a_package_patches():
    with before_the_passes(lambda it: functools.partial(library.narrowing, it)):
        return is_narrowed()


@refused
def patch_that_reads_a_file():
    def narrow(original, module, *args, **kwargs):
        with open("factor") as file:
            for node in module.graph.find_nodes(op="call_function", target=torch.narrow):
                node.args = (*node.args[:3], int(file.read()))
        return original(module, *args, **kwargs)

    with before_the_passes(lambda it: functools.partial(narrow, it)):
        return is_narrowed()


@refused
def method_of_the_compiler():
    overrides = inside("_inductor.codegen.cpp").CppOverrides
    with mock.patch.object(overrides, "tanh", staticmethod(lambda x: f"{x} * {K}")):
        return gives(lambda x: x.tanh(), X * K)


@case
def patch_of_a_native_function():
    native = torch._C._nn
    with mock.patch.object(native, "silu", torch.neg if K == 3 else native.silu):
        result = torch.compile(lambda x: torch.nn.functional.silu(x))(X)
        return torch.allclose(result, -X if K == 3 else X * X.sigmoid())


@case
def kernel_with_no_key():
    with torch.library._scoped_library("aten", "IMPL") as kernels:
        if K == 3:
            kernels.impl("ravel", lambda x: x[:3])
        return gives(lambda x: x.ravel(), X[: 4 if K == 2 else 3])


class Block(torch.nn.Module):
    saved = (torch.ops.aten.mm.default,) if K == 2 else ()

    def policy(self, context, operator, *args, **kwargs):
        choices = checkpoint.CheckpointPolicy
        return choices.MUST_SAVE if operator in self.saved else choices.MUST_RECOMPUTE

    def contexts(self):
        return checkpoint.create_selective_checkpoint_contexts(self.policy)

    def forward(self, x):
        options = {"use_reentrant": False, "context_fn": self.contexts}
        return checkpoint.checkpoint(lambda x: x @ x @ x, x, **options)


@refused
def policy_that_is_a_method():
    result = torch.compile(Block())(torch.eye(32, requires_grad=True))
    return len(result.grad_fn.saved_tensors) == 4 - K


def contexts_by(settings):
    return checkpoint.create_selective_checkpoint_contexts([*settings.saved])


@refused
def module_that_a_policy_is_given():
    def product(x):
        options = {"use_reentrant": False, "context_fn": functools.partial(contexts_by, knobs)}
        return checkpoint.checkpoint(lambda x: x @ x @ x, x, **options)

    knobs = sys.modules["knobs"] = types.ModuleType("knobs")
    knobs.saved = Block.saved
    result = torch.compile(product)(torch.eye(32, requires_grad=True))
    return len(result.grad_fn.saved_tensors) == 4 - K


@case
def patch_of_a_placement():
    reduce = tensor.Partial._reduce_value if K == 2 else lambda _, local, *__: local * 5
    with two_ranks() as mesh, mock.patch.object(tensor.Partial, "_reduce_value", reduce):
        partial = tensor.DTensor.from_local(X.clone(), mesh, [tensor.Partial()])
        result = torch.compile(lambda x: x.relu().to_local())(partial)
        return torch.equal(result, X * 5) == (K == 3)


@case
def gradient_of_a_collective():
    def reduce(x):
        return collectives.wait_tensor(collectives.all_reduce(x, "sum", group))

    with two_ranks(), torch.library._scoped_library("_c10d_functional", "FRAGMENT") as kernels:
        collectives, group = torch.ops._c10d_functional, dist.group.WORLD.group_name
        if K == 3:
            formula = lambda _, slope: (slope * 3, None, None)  # noqa: E731
            torch.library.register_autograd(collectives.all_reduce.default, formula, lib=kernels)
        compiled, eager = (X.clone().requires_grad_() for _ in range(2))
        torch.compile(reduce)(compiled).backward(X)
        reduce(eager).backward(X)
        return torch.equal(compiled.grad, eager.grad)


@case
def decomposition_in_autograds_own_table():
    from torch._functorch.aot_autograd import aot_autograd_decompositions as table

    rules = {torch.ops.aten.linalg_matrix_exp.default: lambda x: x * 3} if K == 3 else {}
    with mock.patch.dict(table, rules):
        return torch.compile(lambda x: x.matrix_exp())(torch.ones(1, 1)).int().item() == K


def clamps_by(limits):
    with mock.patch.object(torch, "finfo", limits):
        return gives(apart(lambda x: x.nan_to_num()), X**0 * K, X + torch.inf)


@case
def class_in_the_place_of_one_of_pytorchs():
    class Limits:
        max, min = float(K), -1.0

        def __init__(self, dtype):
            self.dtype = dtype

    return clamps_by(Limits)


@refused
def patch_of_what_is_no_operator():
    def limits(_):
        return types.SimpleNamespace(max=float(Path("factor").read_text("utf-8")), min=-1.0)

    return clamps_by(limits)


def scaled_by_a_patch(kind, name):
    def patch(self, *args, **kwargs):
        for node in (self.module if kind is torch.fx.Interpreter else args[0]).graph.nodes:
            if node.target is torch.mul:
                node.args = node.args[0], K
        return original(self, *args, **kwargs)

    original = getattr(kind, name)
    with mock.patch.object(kind, name, patch):
        return gives(apart(lambda x: torch.mul(x, 25)), X * K)


@refused
def patch_of_the_default_backend():
    return scaled_by_a_patch(torch._TorchCompileInductorWrapper, "__call__")


@case
def patch_of_fx():
    return scaled_by_a_patch(torch.fx.Interpreter, "run")


@case
def setting_of_several_values_that_is_left_out():
    config = torch._inductor.config
    with config.patch({"cpp.cxx": (*config.cpp.cxx, *["absent"] * K)}):
        return negates_by(lambda x: x.inner * torch._inductor.config.cpp.cxx.count("absent"))


@case
def kernel_of_an_operator_that_autograd_inserts():
    inserted = inside("_higher_order_ops.effects").with_effects
    rules = {torch.nn.Parameter: lambda *_: K}
    with mock.patch.dict(vars(inserted)["python_key_" + "table"], rules):
        return gives(lambda x: x[1:], X[1:])
