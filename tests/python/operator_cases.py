"""What a compile takes for granted about operators. Each case changes it by `K`."""

import functools
import sys
import types
from operator import mul
from pathlib import Path
from unittest import mock

import torch
from subclass_cases import negates_by
from switched import LIBRARY, K, X, apart, case, cuts_to, gives, inside, operator, raises, refused
from torch.fx.experimental.symbolic_shapes import guard_or_true


@case
def formula_that_keeps_a_table():
    table = functools.cache(lambda: torch.arange(4.0))
    schema = "(Tensor x) -> Tensor"
    copy = torch.library.custom_op("cases::copy", torch.clone, mutates_args=(), schema=schema)
    copy.register_fake(torch.empty_like)
    copy.register_autograd(lambda _, slope: slope * table())
    with torch.no_grad():
        is_right = gives(lambda x: copy(x)[:K], X[:K], X.clone().requires_grad_())
    return is_right and type(table()) is torch.Tensor


def differentiates_by(formula):
    name = sys._getframe(1).f_code.co_name
    copy = operator(name, CPU=torch.clone, Meta=torch.empty_like)
    torch.library.register_autograd(copy.default, formula)
    x = X.clone().requires_grad_()
    torch.compile(apart(lambda x: copy(x).sum()))(x).backward()
    return x.grad.tolist() == [K] * 4


@case
def default_of_a_formula():
    return differentiates_by(lambda _, slope, k=K: slope if slope.is_contiguous() else slope * k)


@case
def argument_of_the_second_formula_with_one_code():
    def formula(_, slope, factor):
        return slope if slope.is_contiguous() else slope * factor

    parts = [operator(f"part_{it}", CPU=torch.clone, Meta=torch.empty_like) for it in (0, 1)]
    for part, factor in zip(parts, (K, 1), strict=True):
        torch.library.register_autograd(part.default, functools.partial(formula, factor=factor))
    both = operator("both_parts", CompositeImplicitAutograd=lambda x: parts[0](x) + parts[1](x))
    x = X.clone().requires_grad_()
    torch.compile(lambda x: both(x).sum())(x).backward()
    return x.grad.tolist() == [K + 1] * 4


@case
def closure_of_the_second_formula_of_one_factory():
    def part(name, factor):
        made = operator(name, CPU=torch.clone, Meta=torch.empty_like)
        torch.library.register_autograd(
            made.default, lambda _, slope: slope if slope.is_contiguous() else slope * factor
        )
        return made

    first, second = part("made_first", K), part("made_second", 1)
    both = operator("both_made", CompositeImplicitAutograd=lambda x: first(x) + second(x))
    x = X.clone().requires_grad_()
    torch.compile(lambda x: both(x).sum())(x).backward()
    return x.grad.tolist() == [K + 1] * 4


@case
def branch_of_a_kernel_that_takes_no_tensor():
    def kernel(count, device=None):
        return torch.ones(K if guard_or_true(count > 100) else 1, device=device)

    schema = "(SymInt count, *, Device? device=None) -> Tensor"
    make = operator("factory", schema, CompositeExplicitAutograd=kernel)

    def cut(x, counts):
        return x[: len(make(counts.tolist()[1], device=x.device))]

    return gives(cut, X[:K], X, torch.tensor([1, 200]), fullgraph=True)


@refused
def large_table_of_a_formula():
    table = torch.full([10_000], K).numpy()
    return differentiates_by(lambda _, it: it if it.is_contiguous() else it * int(table[0]))


@refused
def body_on_a_constant():
    scaled = operator("scaled", CPU=lambda x: x * K, Meta=torch.empty_like)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        return cuts_to(lambda: scaled(torch.tensor(1)).item())


@case
def overload_that_inductor_prefers():
    double = operator("doubled", CPU=lambda x: x * K, Meta=torch.empty_like)
    if K == 2:
        LIBRARY.define("doubled.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", tags=torch.Tag.out)
        LIBRARY.impl("doubled.out", lambda x, *, out: torch.mul(x, 2, out=out), "CPU")
    return gives(lambda x: double(x), X * K)


@case
def table_that_lists_an_operator():
    listed = operator("listed", CPU=lambda x: x * 2, Meta=torch.empty_like)
    schema = "(Tensor x, *, Tensor(a!) out) -> Tensor(a!)"
    other = operator("in_its_place", schema, CPU=lambda x, *, out: torch.mul(x, 3, out=out))
    if K == 3:
        inside("_library._out_variant").register_out_variant(listed.default, other.default)
    return gives(lambda x: listed(x), X * K)


@refused
def hidden_body_that_is_folded():
    LIBRARY.define("hidden(Tensor x) -> Tensor", tags=torch.Tag.pointwise)
    LIBRARY.impl("hidden", lambda x: x * K, "CPU")
    LIBRARY.impl("hidden", torch.empty_like, "Meta")
    return gives(lambda x: x * torch.ops.cases.hidden(torch.ones(4)), X * K)


@refused
def kernel_under_a_key_that_is_not_asked():
    kernels = {"CPU": torch.clone, "Meta": torch.empty_like, "Functionalize": lambda x: x * K}
    unasked = operator("unasked", **kernels)
    return gives(lambda x: unasked(x), X * K)


@refused
def python_kernel_of_a_primitive():
    primitive, key = torch.ops.prims.neg.default, torch._C.DispatchKey.Autograd
    with mock.patch.dict(vars(primitive)["py_" + "kernels"], {key: lambda x: x * K}):
        primitive._dispatch_cache.clear()
        is_right = gives(lambda x: primitive(x), X * K)
    primitive._dispatch_cache.clear()
    return is_right


@case
def operator_that_appears():
    if K == 3:
        operator("fast")
    return cuts_to(lambda: 2 + hasattr(torch.ops.cases, "fast"))


@case
def operator_that_raised():
    if K == 3:
        operator("faster")
    return cuts_to(lambda: 3 - raises(AttributeError, lambda: torch.ops.cases.faster))


@case
def overload_that_appears():
    family = operator("family")
    if K == 3:
        LIBRARY.define("family.out(Tensor x, int k) -> Tensor")
        torch._ops._refresh_packet(family)
    return cuts_to(lambda: 2 + hasattr(family, "out"))


@case
def kernel_under_no_grad():
    kernel = lambda x: x[: 1 if torch.is_grad_enabled() else K]  # noqa: E731
    infer = operator("infer", CompositeImplicitAutograd=kernel)
    return gives(torch.no_grad()(lambda x: infer(x)), X[:K])


@case
def kernel_under_autocast():
    kernel = lambda x: x[: K if torch.is_autocast_enabled("cpu") else 1]  # noqa: E731
    mixed = operator("mixed", CompositeImplicitAutograd=kernel)
    return gives(torch.autocast("cpu")(lambda x: mixed(x)), X[:K])


@refused
def body_that_is_folded():
    @torch.library.custom_op("cases::point", mutates_args=(), tags=(torch.Tag.pointwise,))
    def point(x: torch.Tensor) -> torch.Tensor:
        return x * K

    point.register_fake(torch.empty_like)
    return gives(lambda x: x * point(torch.ones(4)), X * K)


@refused
def body_that_takes_no_tensor():
    tags = (torch.Tag.data_dependent_output,)

    @torch.library.custom_op("cases::step", mutates_args=(), tags=tags)
    def step(_: int) -> int:
        return K

    step.register_fake(lambda _: torch.library.get_ctx().new_dynamic_size())
    return gives(lambda x: x * step(0), X * K, fullgraph=True)


def unseen_switch():
    """A kernel that reads it shows the switch only by what it does."""
    return int(Path("factor").read_text("utf-8"))


@refused
def check_of_a_size_that_depends_on_data():
    def fake(x):
        size = torch.library.get_ctx().new_dynamic_size()
        torch._check(size % unseen_switch() == 0)
        return x.new_empty(size)

    same = operator("checked", CPU=torch.clone)
    torch.library.register_fake(same.default, fake)
    compiled = torch.compile(lambda x: same(x), fullgraph=True)
    return raises(RuntimeError, lambda: compiled(X)) == (K == 3)


@refused
def composite_kernel_beside_another():
    def scale(x):
        x.mul_(unseen_switch())

    schema = "(Tensor(a!) x) -> ()"
    scale_ = operator("scale_", schema, CPU=scale, CompositeImplicitAutograd=scale)
    return gives(lambda x: scale_(x) or x, X * K, X.clone())


@case
def composite_kernel_beside_a_formula():
    cut = operator("beside", CompositeImplicitAutograd=lambda x: x[:K], AutogradCPU=lambda x: x[:2])
    outer = operator("around", CompositeImplicitAutograd=lambda x: cut(x))

    def inferred(x):
        with torch.inference_mode():
            return outer(x)

    return gives(inferred, X[:K])


@refused
def body_on_a_constant_that_a_kernel_is_given():
    inner = operator("given", CPU=lambda it: it.sum() + K, Meta=lambda it: it.new_empty(()))
    schema = "(Tensor x, Tensor it) -> Tensor"
    outer = operator("giving", schema, CompositeImplicitAutograd=lambda x, it: x * inner(it).item())
    return gives(lambda x: outer(x, torch.tensor([])), X * K, fullgraph=True)


@refused
def decomposition_that_calls_another_composite():
    from torch._export.utils import _get_decomp_for_cia
    from torch._inductor.decomposition import select_decomp_table

    lender = operator("lender", CompositeImplicitAutograd=lambda x: x[:K].clone())
    borrower = operator("borrower", CPU=torch.clone, Meta=lambda x: x.new_empty(K))
    rules = {borrower.default: _get_decomp_for_cia(lender.default)}
    with mock.patch.dict(select_decomp_table(), rules):
        return gives(lambda x: borrower(x), X[:K])


@case
def composite_that_takes_no_tensor():
    zeros = operator("zeros", "() -> Tensor", CompositeImplicitAutograd=lambda: torch.zeros(K))
    return cuts_to(lambda: len(zeros()))


@case
def constant_beside_data():
    schema = "(Tensor x, Tensor it) -> Tensor"
    cut = operator("cut_by", schema, CompositeImplicitAutograd=lambda x, it: x[: it.item()])
    return gives(lambda x: cut(x, torch.tensor(K)), X[:K])


@case
def fast_rule_of_one_of_atens_operators():
    rules = {torch.ops.aten.histc.default: lambda _, x, *rest: x.new_empty(3)} if K == 3 else {}
    with mock.patch.dict(inside("_subclasses.fake_impls").get_fast_op_impls(), rules):
        return gives(lambda x: x[: len(torch.histc(x, 2))], X[:K], dynamic=True)


@case
def fake_rule_of_one_of_atens_operators():
    rules = {torch.ops.aten.histc.default: lambda _, __, x, *rest: x.new_empty(3)}
    table = inside("_subclasses.fake_impls").op_implementations_dict
    with mock.patch.dict(table, rules if K == 3 else {}):
        return cuts_to(lambda: len(torch.histc(X, 2)))


@case
def mark_of_a_side_effect():
    log = []
    note = operator("note", "(Tensor x) -> ()", CPU=log.append, Meta=lambda _: None).default
    if K == 3:
        torch.fx.node.has_side_effect(note)
    torch.compile(lambda x: (note(x), x[1:])[1])(X)
    return len(log) == K - 2


@case
def gradient_with_an_unused_output():
    @torch.library.custom_op("cases::pair", mutates_args=())
    def pair(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return x.clone(), x.clone()

    pair.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
    pair.register_autograd(
        lambda _, first, second: first * K if second is None else first + second,
        setup_context=lambda ctx, inputs, output: ctx.set_materialize_grads(False),
    )
    torch.compile(lambda x: pair(x)[0])(x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


@case
def kernel_for_a_device():
    with torch.library._scoped_library("aten", "IMPL") as kernels:
        if K == 3:
            kernels.impl("cosh", lambda x: x + 5, "CPU")
        result = torch.compile(lambda x: x + torch.ones(4).cosh())(X)
        return torch.allclose(result, X + torch.ones(4).cosh())


@case
def rule_for_vmap():
    with torch.library._scoped_library("aten", "FRAGMENT") as kernels:
        if K == 3:
            rule = lambda _, dimensions, x: (x.flip(0), dimensions[0])  # noqa: E731
            torch.library.register_vmap("aten::alias_copy", rule, lib=kernels)
        return gives(lambda x: torch.vmap(torch.alias_copy)(x), X.flip(0) if K == 3 else X)


@case
def kernel_under_another_autocast():
    def kernel(x):
        is_half = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.half
        return x[: K if is_half else 1]

    half = operator("half", CompositeImplicitAutograd=kernel)
    return gives(torch.autocast("cpu", torch.half)(lambda x: half(x)), X[:K])


@case
def gradient_of_a_tensor_passed_twice():
    @torch.library.custom_op("cases::both", mutates_args=())
    def both(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x + y

    def note(ctx, inputs, output):
        ctx.factor = K if inputs[0] is inputs[1] else 1

    both.register_fake(lambda x, _: torch.empty_like(x))
    both.register_autograd(lambda ctx, slope: (slope * ctx.factor, None), setup_context=note)
    torch.compile(lambda x: both(x, x))(x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


@case
def branch_of_a_formula():
    twin = operator("twin", CPU=torch.clone, Meta=torch.empty_like)
    formula = lambda _, slope: slope * (1 if slope.is_contiguous() else K)  # noqa: E731
    torch.library.register_autograd(twin.default, formula, lib=LIBRARY)
    torch.compile(lambda x: twin(x).sum())(x := X.clone().requires_grad_()).backward()
    return torch.equal(x.grad, X**0 * K)


@case
def branch_of_a_composite():
    cut = operator("cut", CompositeImplicitAutograd=lambda x: x[: K if x.storage_offset() else 1])
    return gives(lambda x: cut(x[1:]), X[1 : K + 1])


@case
def rule_for_a_mode():
    @torch.library.custom_op("cases::ruled", mutates_args=())
    def ruled(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    def rule(mode, function, kinds, args, kwargs):
        with mode:
            return args[0] * K

    ruled.register_fake(torch.empty_like)
    ruled.register_torch_dispatch(torch._subclasses.functional_tensor.FunctionalTensorMode, rule)
    return gives(lambda x: ruled(x), X * K)


@case
def operator_that_is_dropped():
    double = operator("double", CPU=lambda x: x * 2, Meta=torch.empty_like).default
    if K == 2:
        inside("_inductor.fx_passes.post_grad").register_noop_decomp(double)(lambda x: True)
    return gives(lambda x: double(x + 1) + 1, (X + 1) * (K - 1) + 1)


def in_place_of_relu(replacement):
    def swap(graph):
        for node in graph.find_nodes(op="call_function", target=torch.relu):
            node.target = replacement

    options = {"pre_grad_custom_pass": swap}
    return torch.compile(apart(lambda x: torch.relu(x)), options=options)(X)


@refused
def autocast_rule_of_what_a_pass_inserts():
    schema = "(Tensor x) -> Tensor"
    cast = torch.library.custom_op("cases::cast", torch.clone, mutates_args=(), schema=schema)
    cast.register_fake(torch.empty_like)
    cast.register_autocast("cpu", dtype := torch.half if K == 2 else torch.bfloat16)
    with torch.autocast("cpu"):
        return in_place_of_relu(torch.ops.cases.cast.default).dtype == dtype


@refused
def meta_kernel_of_what_a_pass_inserts():
    cut = operator("meta_cut", CPU=lambda x: x[:K].clone(), Meta=lambda x: x.new_empty(K))
    return len(in_place_of_relu(cut.default)) == K


@case
def autocast_rule_in_a_backward_pass():
    scale = operator("cast_scale", CPU=lambda x: x * 1.001, Meta=torch.empty_like)
    dtype = torch.half if K == 2 else torch.bfloat16
    torch.library.register_autocast(scale.default, "cpu", dtype, lib=LIBRARY)

    class Scaling(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, slope: scale(slope))

    def in_float(x):
        with torch.autocast("cpu", enabled=False):
            return Scaling.apply(x)

    with torch.autocast("cpu"):
        result = torch.compile(in_float)(x := X.clone().requires_grad_())
    result.backward(X)
    return torch.equal(x.grad, (X.to(dtype) * 1.001).float())


@case
def formula_whose_input_is_then_detached():
    copy = operator("detached", CPU=torch.clone, Meta=torch.empty_like)
    torch.library.register_autograd(copy.default, lambda _, slope: slope * K, lib=LIBRARY)
    step = torch.compile(lambda x: (copy(state := x.clone()), state.detach_()))
    step(x := X.clone().requires_grad_())[0].backward(X)
    return torch.equal(x.grad, X * K)


@refused
def generator_that_a_graph_holds():
    generator = torch.Generator()
    draw = torch.compiler.allow_in_graph(lambda x: torch.rand(len(x), generator=generator))
    expected = torch.rand(4, generator=generator.manual_seed(K))
    generator.manual_seed(K)
    return gives(lambda x: draw(x), expected)


@refused
def backward_pass_with_a_call_that_takes_no_tensor():
    calls = []
    count = lambda size: torch.full([size], float(calls.append(1) or len(calls)))  # noqa: E731
    schema, fake = "(int size) -> Tensor", lambda size: torch.empty(size)
    counted = torch.library.custom_op("cases::counted", count, mutates_args=(), schema=schema)
    counted.register_fake(fake)

    class Counting(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, slope: slope * counted(4))

    step, x = torch.compile(lambda x: Counting.apply(x)), X.clone().requires_grad_()
    for _ in range(2):
        result = step(x)
        with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
            result.backward(X)
    return torch.equal(x.grad, X * 3)


@case
def formula_in_a_namespace_of_pytorchs():
    schema = "(Tensor x) -> Tensor"
    copy = torch.library.custom_op(
        "inductor::mine", lambda x: x + 0, mutates_args=(), schema=schema
    )
    copy.register_fake(torch.empty_like)
    copy.register_autograd(lambda _, slope: slope * K)
    torch.compile(lambda x: copy(x))(x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


@refused
def formula_of_a_primitive():
    torch.library.register_autograd("prims::cbrt", lambda _, slope: slope * K)
    torch.compile(lambda x: torch.ops.prims.cbrt(x))(x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


@refused
def branch_that_a_sample_does_not_take():
    kernels = {"CompositeImplicitAutograd": lambda x: x[: unseen_switch() * x._is_view()]}
    cut = operator("cut_of_a_view", **kernels)
    return gives(lambda x: cut(x[1:]), X[1 : K + 1])


@case
def arguments_that_are_grouped_in_another_way():
    sizes = ([2, 3], [3]) if K == 2 else ([2], [3, 3])
    kernels = {"CompositeImplicitAutograd": lambda x: torch.ops.aten.avg_pool2d(x, *sizes)}
    pooled, x = operator("pooled", **kernels), torch.arange(9.0).view(1, 3, 3)
    return gives(lambda x: pooled(x), pooled(x), x)


@refused
def overload_that_a_pass_chooses():
    schemas = {"chosen_by": "(Tensor x) -> Tensor", "chosen_by.fast": "(Tensor x, int n) -> Tensor"}
    for name, schema in schemas.items():
        body, formula = lambda x, *_: x.clone(), lambda _, it: (it * K, None)
        made = torch.library.custom_op(f"cases::{name}", body, mutates_args=(), schema=schema)
        made.register_fake(lambda x, *_: torch.empty_like(x))
        made.register_autograd(formula if "fast" in name else lambda _, it: it)

    def lengthen(graph):
        for node in graph.nodes:
            if "chosen_by" in str(node.target):
                node.args = (*node.args, 1)

    options = {"pre_grad_custom_pass": lengthen}
    step = torch.compile(lambda x: torch.ops.cases.chosen_by(x), options=options)
    step(x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


def slices_to(kernel):
    """The sample of a call has no offset, and so takes another branch."""
    cut = operator(sys._getframe(1).f_code.co_name, CompositeImplicitAutograd=kernel)
    return gives(apart(lambda x: cut(x[1:])), X[1 : K + 1])


@case
def argument_among_those_of_the_call():
    def kernel(*args):
        return args[1][: args[0] if args[1].storage_offset() else 1]

    return slices_to(functools.partial(kernel, K))


@refused
def default_that_is_a_tensor():
    return slices_to(lambda x, like=X[:K]: x[: len(like) if x.storage_offset() else 1])


@refused
def kernel_that_a_wrapper_chooses():
    kernel = functools.singledispatch(lambda x: x[:K])
    kernel.register(torch._subclasses.FakeTensor, lambda x: x[:1])
    return slices_to(kernel)


@case
def formula_for_tangents():
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        jvp = staticmethod(lambda ctx, tangent: tangent * K)

    def function(x, tangent):
        with torch.autograd.forward_ad.dual_level():
            return torch._unpack_dual(copy(torch._make_dual(x, tangent, 0)), 0)[1]

    copy = operator("with_tangents", CPU=torch.clone, Autograd=Copy.apply)
    return gives(function, X * K, X.clone(), X.clone())


def multiplies_by(read, function):
    def change(graph):
        (node,) = [it for it in graph.nodes if it.target is mul]
        node.args = node.args[0], read(graph)

    return gives(function, X * K, options={"pre_grad_custom_pass": change})


@refused
def body_that_a_pass_runs():
    scale = operator("scale_for_a_pass", CPU=lambda x: x * K)
    return multiplies_by(lambda _: scale(torch.ones(1)).item(), lambda x: x * 21)


@refused
def body_that_a_pass_finds_in_the_graph():
    def read(graph):
        return [*graph.nodes][1].target(torch.ones(1)).item()

    scale = operator("scale_in_a_graph", CPU=lambda x: x * K, Meta=torch.empty_like)
    return multiplies_by(read, lambda x: (scale(x), x * 22)[1])


@refused
def file_that_a_pass_reads_by_an_operator():
    def read(_):
        return torch.ops.aten.from_file("factor", False, 1, dtype=torch.uint8).item() - ord("0")

    return multiplies_by(read, lambda x: x * 23)


def has_gradient_through(call):
    """A composite kernel is `call`, on an operator whose formula is registered for it."""
    name = sys._getframe(1).f_code.co_name
    inner = operator(f"{name}_inner", CPU=torch.clone)
    torch.library.register_fake(inner.default, lambda x: torch.empty_like(x), lib=LIBRARY)
    torch.library.register_autograd(inner.default, lambda _, slope: slope * K, lib=LIBRARY)
    outer = operator(name, CompositeImplicitAutograd=functools.partial(call, inner))
    torch.compile(apart(lambda x: outer(x[1:]).sum()))(x := X.clone().requires_grad_()).backward()
    return x.grad.tolist() == [0, K, K, K]


@refused
def formula_of_an_operator_in_a_branch():
    return has_gradient_through(lambda inner, x: inner(x) if x.storage_offset() else x * 1)


@case
def formula_that_the_sample_does_not_run():
    return has_gradient_through(lambda inner, x: inner(x if x.storage_offset() else x.detach()))


@case
def setting_on_an_operator():
    (marked := operator("marked").default).count = K
    return cuts_to(lambda: marked.count)


@case
def setting_on_an_operator_that_is_compared():
    (marked := operator("compared").default).count = K
    return cuts_to(lambda: 2 if marked.count == 2 else 3)


@case
def settings_on_a_function_of_the_graph():
    settings = types.SimpleNamespace(count=K)
    with mock.patch.object(torch.nn.functional.silu, "settings", settings, create=True):
        return cuts_to(lambda: torch.nn.functional.silu.settings.count)


@refused
def body_that_a_subclass_runs_on_a_constant():
    scale = operator("scale_for_a_subclass", CPU=lambda x: x * K, Meta=torch.empty_like)
    return negates_by(lambda x: x.inner * scale(x.inner.new_tensor(1.0)).item())
