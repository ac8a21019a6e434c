"""What a compile takes for granted about an operator's gradient. Each case changes it by `K`."""

import functools
import sys
from unittest import mock

import torch
from switched import LIBRARY, K, X, apart, case, gives, inside, operator, refused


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


@refused
def large_table_of_a_formula():
    table = torch.full([10_000], K).numpy()
    return differentiates_by(lambda _, it: it if it.is_contiguous() else it * int(table[0]))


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
def autocast_that_a_setting_gives_the_backward_pass():
    kernels = {"CPU": torch.clone, "Meta": torch.empty_like, "AutocastCPU": lambda x: x * K}
    scale = operator("cast_late", **kernels)

    class Scaling(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, slope: scale(slope))

    with torch._functorch.config.patch(backward_pass_autocast=[{"device_type": "cpu"}]):
        result = torch.compile(lambda x: Scaling.apply(x))(x := X.clone().requires_grad_())
    result.backward(X)
    return torch.equal(x.grad, X * K)


@refused
def branch_that_enters_autocast():
    kernels = {"CPU": torch.clone, "Meta": torch.empty_like, "AutocastCPU": lambda x: x * K}
    inner = operator("cast_in_a_branch", **kernels)

    def kernel(x):
        with torch.autocast("cpu", enabled=x.storage_offset() > 0):
            return inner(x)

    outer = operator("branching_to_a_cast", CompositeImplicitAutograd=kernel)
    return gives(lambda x: outer(x[1:]), X[1:] * K)


@case
def formula_whose_input_is_then_detached():
    copy = operator("detached", CPU=torch.clone, Meta=torch.empty_like)
    torch.library.register_autograd(copy.default, lambda _, slope: slope * K, lib=LIBRARY)
    step = torch.compile(lambda x: (copy(state := x.clone()), state.detach_()))
    step(x := X.clone().requires_grad_())[0].backward(X)
    return torch.equal(x.grad, X * K)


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


def of_inductors(name, body=lambda x: x + 0):
    schema = "(Tensor input) -> Tensor"
    made = torch.library.custom_op(f"inductor::{name}", body, mutates_args=(), schema=schema)
    made.register_fake(torch.empty_like)
    made.register_autograd(lambda _, slope: slope * K)
    return made


def has_scaled_gradient(target):
    torch.compile(apart(lambda x: target(x)))(x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


@case
def formula_in_a_namespace_of_pytorchs():
    return has_scaled_gradient(of_inductors("mine"))


@case
def named_overload_in_a_namespace_of_pytorchs():
    return has_scaled_gradient(of_inductors("named.only")._opoverload.overloadpacket)


@case
def borrowed_body_in_a_namespace_of_pytorchs():
    return has_scaled_gradient(of_inductors("borrowed", torch.sin))


@refused
def formula_of_a_definition_of_pytorchs():
    definition = inside("distributed._functional_collectives")._wrap_tensor_autograd
    with mock.patch.multiple(definition, _backward_fn=None, _setup_context_fn=None):
        definition.register_autograd(lambda _, slope: slope * K)
        step = torch.compile(lambda x: torch.ops._c10d_functional._wrap_tensor_autograd(x))
        step(x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


@refused
def formula_of_a_primitive():
    torch.library.register_autograd("prims::cbrt", lambda _, slope: slope * K)
    torch.compile(lambda x: torch.ops.prims.cbrt(x))(x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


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


def first_time(state):
    is_first, state["is_first"] = state["is_first"], False
    return 2 if is_first else 3


@refused
def formula_that_clears_a_flag():
    state = {"is_first": K == 2}
    return differentiates_by(lambda _, slope: slope * first_time(state))


@refused
def function_whose_backward_clears_a_flag():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)
        backward = staticmethod(lambda _, slope: slope * first_time(state))

    state, x = {"is_first": K == 2}, X.clone().requires_grad_()
    copy = operator("once", CPU=torch.clone, Autograd=Once.apply)
    torch.compile(lambda x: copy(x).sum())(x).backward()
    return x.grad.tolist() == [K] * 4


@case
def formula_under_compiled_autograd():
    graphs = []
    with torch._dynamo.compiled_autograd._enable(lambda graph: graphs.append(graph) or graph):
        return differentiates_by(lambda _, slope: slope * K) and len(graphs) == 1


@case
def flop_formula_that_decides_what_is_recomputed():
    from torch.utils.flop_counter import flop_registry, register_flop_formula

    calls = []

    def costing(name, flops):
        body, fake = lambda x: calls.append(name) or x * 2, torch.empty_like
        made = torch.library.custom_op(f"cases::{name}", body, mutates_args=(), schema=schema)
        made.register_fake(fake)
        made.register_autograd(lambda _, slope: slope * 2)
        register_flop_formula(getattr(torch.ops.cases, name))(lambda *_, **__: flops)
        return made

    schema = "(Tensor x) -> Tensor"
    settings = {"activation_memory_budget": 0.55, "is_non_builtin_to_include": True}
    with mock.patch.dict(flop_registry), torch._functorch.config.patch(settings):
        first, second = costing("cost_a", 10 if K == 2 else 10**9), costing("cost_b", 10**5)
        step = torch.compile(lambda x: (first(x.repeat(64)) * second(x.repeat(64))).sum())
        step(torch.ones(64, requires_grad=True)).backward()
    return calls[2:] == ["cost_a" if K == 2 else "cost_b"]
