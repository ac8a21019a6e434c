"""What a compile takes for granted about operators. Each case changes it by `K`."""

import functools
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from subclass_cases import negates_by
from switched import (
    LIBRARY,
    K,
    X,
    apart,
    case,
    cuts_to,
    decomposed,
    gives,
    inside,
    operator,
    raises,
    refused,
)
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import guard_or_true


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
def kernel_of_a_primitive_for_negative_views():
    with torch.library._scoped_library("prims", "IMPL") as kernels:
        if K == 3:
            kernels.impl("abs", lambda x: x.new_full([4], 3), "Negative")
        return gives(lambda x: torch.ops.prims.abs(torch._neg_view(x)), X**0 * K, X**0 * 2)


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


@refused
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
def rule_for_a_mode():
    @torch.library.custom_op("cases::ruled", mutates_args=())
    def ruled(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    def rule(mode, function, kinds, args, kwargs):
        with mode:
            return args[0] * K

    ruled.register_fake(torch.empty_like)
    ruled.register_torch_dispatch(FunctionalTensorMode, rule)
    return gives(lambda x: ruled(x), X * K)


@case
def operator_that_is_dropped():
    double = operator("double", CPU=lambda x: x * 2, Meta=torch.empty_like).default
    if K == 2:
        inside("_inductor.fx_passes.post_grad").register_noop_decomp(double)(lambda x: True)
    return gives(lambda x: double(x + 1) + 1, (X + 1) * (K - 1) + 1)


@refused
def generator_that_a_graph_holds():
    generator = torch.Generator()
    draw = torch.compiler.allow_in_graph(lambda x: torch.rand(len(x), generator=generator))
    expected = torch.rand(4, generator=generator.manual_seed(K))
    generator.manual_seed(K)
    return gives(lambda x: draw(x), expected)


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


def slices_to(kernel):
    """The sample of a call has no offset, and so takes another branch."""
    cut = operator(sys._getframe(1).f_code.co_name, CompositeImplicitAutograd=kernel)
    return gives(apart(lambda x: cut(x[1:])), X[1 : K + 1])


@case
def branch_of_a_composite():
    return slices_to(lambda x: x[: K if x.storage_offset() else 1])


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


@refused
def conjugate_operand():
    kernel = lambda x: x[: K if x.is_conj() else 1]  # noqa: E731
    cut, x = operator("conjugated", CompositeImplicitAutograd=kernel), X * 1j
    return gives(lambda x: cut(x.conj()), x[:K].conj(), x)


def in_a_table(name, choose):
    """An operator that copies, unless the table and the key that are chosen make it triple."""
    copy = operator(name, CPU=torch.clone, Meta=torch.empty_like)
    table, key = choose(inside("_inductor.decomposition").decompositions, copy)
    with decomposed(key, lambda x: x * 3, table):
        return gives(apart(lambda x: copy(x)), X if K == 2 else X * 3)


@case
def table_of_a_decomposition():
    idle = inside("_decomp").decomposition_table
    return in_a_table("tabled", lambda table, it: (idle if K == 2 else table, it.default))


@case
def key_of_a_decomposition():
    return in_a_table("keyed", lambda table, it: (table, it if K == 2 else it.default))


@refused
def decomposition_that_takes_what_it_reads():
    copy = operator("taking", CPU=torch.clone, Meta=torch.empty_like)
    pending = [2] * (K == 2)
    with decomposed(copy.default, lambda x: x * (pending or [3]).pop()):
        return gives(lambda x: copy(x), X * K)


@case
def mode_of_a_rule():
    def triple(mode, function, kinds, args, kwargs):
        with mode:
            return args[0] * 3

    copy = operator("for_a_mode", CPU=torch.clone, Meta=torch.empty_like)
    modes = torch.utils._python_dispatch.BaseTorchDispatchMode, FunctionalTensorMode
    torch.library.register_torch_dispatch(copy.default, modes[K - 2], triple, lib=LIBRARY)
    return gives(lambda x: copy(x), X if K == 2 else X * 3)


@refused
def fallback_that_an_earlier_compile_left_free():
    kernels = {"CPU": lambda x: x.as_strided([4], [1]).clone(), "Meta": lambda x: x.new_empty(4)}
    raw, x = operator("raw", **kernels), X.view(2, 2)
    if K == 2:
        with torch._functorch.config.patch(custom_op_default_layout_constraint="flexible_layout"):
            torch.compile(lambda x: raw(x))(x)
    return gives(lambda x: raw(x.t().contiguous()), X if K == 2 else x.t().flatten(), x)


@refused
def higher_order_operator_with_a_name_of_pytorchs():
    class Scaling(inside("_higher_order_ops.wrap").Wrap):
        def __call__(self, function, *arguments):
            return tuple(it * self.factor for it in function(*arguments))

    with mock.patch.dict(torch._ops._higher_order_ops):
        (scaling := Scaling()).factor = K
        return gives(lambda x: scaling(lambda it: (it[:],), x)[0], X * K)


@case
def text_of_a_schema():
    probed = operator("probed", f"(Tensor x{', int window=0' * (K == 3)}) -> Tensor")
    return cuts_to(lambda: 2 + ("window" in str(probed.default._schema)))


@refused
def listing_of_a_family():
    listed = operator("overloaded_late")
    if K == 3:
        LIBRARY.define("overloaded_late.other(Tensor x, int n) -> Tensor")
        assert listed.other
    return cuts_to(lambda: 2 + ("other" in dir(listed)))
