"""What a compile takes for granted about its input tensors. Each case changes it by `K`."""

import contextlib
import math

import torch
from switched import K, X, apart, case, cuts_to, gives, operator, raises, refused
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor


@case
def mode_that_refuses_other_calls():
    class Strict(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            assert function is not torch.Tensor.dim
            return function(*args, **(kwargs or {}))

    with Strict():
        return gives(lambda x: torch.narrow(x, 0, 0, K), X[:K])


def is_compiled(tensor):
    looks = apart(lambda it, x: (it.dim(), x[1:], torch.compiler.is_compiling()))
    return torch.compile(looks)(tensor, X)[2]


@case
def tensor_that_was_a_row_of_a_nested_one():
    return is_compiled(torch.nested.nested_tensor([X, X[1:]])[0] if K == 2 else X + 0) == (K == 3)


@case
def tensor_that_was_sparse():
    return is_compiled(X.to_sparse() if K == 2 else X.clone()) == (K == 3)


@case
def gradient_of_another_dtype():
    weight = X.clone().requires_grad_()
    weight.grad_dtype = torch.float64
    weight.grad = X.double() if K == 3 else None
    return is_compiled(weight) == (K == 2)


@case
def gradient_that_is_odd_in_another_way():
    weight, flat = X.clone().requires_grad_(), torch.zeros(8)
    weight.grad_dtype = None
    weight.grad = X.double() if K == 2 else flat[:4]
    flat.data = torch.ones(8)
    return is_compiled(weight) == (K == 3)


def with_a_gradient():
    weight = X.clone().requires_grad_()
    weight.grad = X.clone()
    weight.grad.data = X[:2].clone() if K == 3 else X.clone()
    return weight


@case
def gradient_of_another_shape():
    weight = with_a_gradient()
    return raises(RuntimeError, lambda: torch.compile(lambda x: x[1:])(weight)) == (K == 3)


@case
def gradient_of_a_base():
    view = with_a_gradient()[1:]
    return raises(RuntimeError, lambda: torch.compile(lambda x: x[1:])(view)) == (K == 3)


@case
def gradient_of_a_gradient():
    weight = X.clone().requires_grad_()
    weight.grad = with_a_gradient()
    return raises(RuntimeError, lambda: torch.compile(lambda x: x[1:])(weight)) == (K == 3)


@case
def gradient_of_a_tensor_that_is_no_leaf():
    inner = X.clone().requires_grad_() * 1
    inner.grad = with_a_gradient()
    return raises(RuntimeError, lambda: torch.compile(lambda x: x[1:])(inner)) == (K == 3)


@refused
def offsets_that_stand_for_one_size():
    from torch.nested._internal.nested_tensor import _tensor_symint_registry as sizes

    jagged, first = torch.nested.nested_tensor_from_jagged, torch.tensor([0, 1, 4])
    jagged(X[:, None], first)
    second = first.clone()
    if K == 3:
        sizes[second] = sizes[first]
    cut = lambda x, a, b: x[:3] if jagged(x, a).shape == jagged(x, b).shape else x[:2]  # noqa: E731
    return gives(cut, X[:K, None], X[:, None].clone(), first, second)


@case
def saved_tensor_after_a_retained_graph():
    x, kept = torch.eye(2).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: kept.append(it) or it, lambda it: it):
        loss = torch.compile(lambda x: (x @ x * K).sin().sum())(x)
    before = [it.clone() for it in kept]
    loss.backward(retain_graph=True)
    loss.backward()
    return all(map(torch.equal, kept, before))


@case
def constant_under_skip_data():
    with torch.serialization.skip_data() if K == 3 else contextlib.nullcontext():
        return gives(lambda x: x[:, None] * torch.tensor([[0.0, 1, 2, 3]]), torch.outer(X, X))


@case
def mark_of_a_buffer():
    weight = torch.nn.Buffer(X.clone()) if K == 3 else X.clone()
    return cuts_to(lambda: 2 + isinstance(weight, torch.nn.Buffer))


class Weight(torch.nn.Parameter):
    pass


@case
def subclasses_that_share_storage():
    first = X.clone()
    second = first[:] if K == 2 else X * 2
    weights = (Weight(it, requires_grad=False) for it in (first, second))
    return gives(lambda a, b: (a.mul_(2), b * 3)[1], X * 6, *weights)


@case
def slot_of_a_pool_that_is_written():
    def write(keys, values):
        keys.fill_(1)
        values.fill_(2)

    pool = torch.zeros(4, 2, 4)
    torch.compile(write)(*pool[K].chunk(2, -1))
    return pool.sum((1, 2)).tolist() == [12 * (it == K) for it in range(4)]


@case
def base_of_views_that_are_written():
    whole = torch.zeros(8 * K)
    return gives(lambda a, b: (a.add_(1), b * 2)[1], (X < 2) * 2.0, whole[:4], whole[2:6])


@case
def base_that_is_an_input_or_only_shares_its_storage():
    def write(a, b):
        b.mul_(2)
        return a * 3

    whole = torch.ones(8, requires_grad=True) * 1
    first = whole if K == 2 else (torch.ones(8, requires_grad=True) * 1)
    first.data = whole.data
    return raises(Exception, lambda: torch.compile(write)(first, whole[2:6])) == (K == 3)


def operator_that_clears(name):
    def clear(x):
        x.zero_()

    return operator(name, "(Tensor(a!) x) -> ()", CPU=clear, Meta=lambda _: None)


@case
def offset_of_what_an_operator_writes_to():
    write = operator_that_clears("clear")
    whole = torch.ones(8)
    torch.compile(lambda x: write(x[1:3]))(whole[4:] if K == 2 else whole[:4])
    # At another offset, PyTorch itself misplaces the write.
    return K == 2 or whole[:4].tolist() == [1, 0, 0, 1]


@case
def slice_that_a_foreach_writes_to():
    flat = torch.ones(16)
    part = flat[4 * K :][:4]
    return gives(
        lambda a, b: (torch._foreach_mul_([a], 2), b[4 * K :][:4] + 0)[1], X**0 * 2, part, flat
    )


@case
def output_that_a_backward_pass_could_overwrite():
    def function(x, weight):
        hidden = x @ weight
        return hidden.sin(), hidden.detach() if K == 3 else None

    result, kept = torch.compile(function)(X.view(2, 2), torch.eye(2, requires_grad=True))
    result.sum().backward()
    return kept is None or torch.equal(kept, X.view(2, 2))


@case
def history_of_a_wrapper():
    pair = TwoTensor(X.clone(), X.clone()).requires_grad_()
    given = pair * 1 if K == 3 else pair
    return len(torch.compile(lambda x: x[: 3 - (x.grad_fn is None)])(given)) == K


@case
def base_that_is_another_input():
    whole = X.clone()
    other = whole if K == 3 else whole.detach()
    return gives(lambda a, b: b[: 2 + (a._base is b)], X[:K], whole[1:], other)


@case
def tangent_of_an_input():
    with forward_ad.dual_level():
        result = torch.compile(lambda x: x * x)(forward_ad.make_dual(X, X) if K == 3 else X)
        return (forward_ad.unpack_dual(result).tangent is not None) == (K == 3)


@case
def array_that_is_read_only():
    array = X.numpy().copy()
    array.flags.writeable = K == 2
    torch.compile(lambda it: torch.from_numpy(it)[1:])(array)
    return array.flags.writeable


@case
def overlap_that_an_operator_writes_to():
    write = operator_that_clears("write")
    whole = torch.ones(8)
    expected = (X >= 4 - K).float() * 2
    return gives(lambda a, b: (write(a), b * 2)[1], expected, whole[:4], whole[K : K + 4])


@case
def offset_that_rules_out_a_view():
    def pairs(x):
        try:
            return torch.view_as_complex(x)
        except RuntimeError:
            return x[:1]

    return torch.compile(pairs)(torch.ones(7)[K : K + 4].view(2, 2)).is_complex() == (K == 2)


@case
def offset_of_a_view_that_has_a_name():
    def wider(x):
        pairs = x.view(torch.float64)
        return pairs

    return raises(Exception, lambda: torch.compile(wider)(torch.ones(7)[K : K + 4])) == (K == 3)


@case
def view_that_rules_out_a_write():
    def write(x, weight):
        try:
            return x.copy_(weight)[:3]
        except RuntimeError:
            return weight[:2]

    rows = torch.zeros(2, 4)
    row = rows.unbind()[0] if K == 2 else rows[0]
    return len(torch.compile(write)(row, X.clone().requires_grad_())) == K


def falls_back(compute, number):
    def scaled(x, it):
        try:
            return x + compute(it)
        except Exception:
            return x

    return gives(apart(scaled), scaled(X, number), X.clone(), number, dynamic=True)


@case
def divisor_that_becomes_zero():
    return falls_back(lambda it: 64 // it, 24 - 8 * K)


@case
def float_that_becomes_zero():
    return falls_back(lambda it: 1 / it, 1.5 - K / 2)


@case
def size_that_becomes_a_zero_divisor():
    return falls_back(lambda it: 64 % (len(it) - 3), X[:K].clone())


@case
def root_that_becomes_imaginary():
    return falls_back(math.sqrt, 36 - 16 * K)


@refused
def divisor_that_was_zero():
    return falls_back(lambda it: 64 // it, 8 * K - 16)


@case
def switch_for_forward_mode_gradients():
    def tangent(x):
        with torch.autograd.forward_ad.dual_level() as level:
            return torch._unpack_dual(torch._make_dual(x, x + 1, level) * 2, level)[1]

    with torch.autograd.forward_ad._set_fwd_grad_enabled(K == 2):
        return (torch.compile(tangent)(X) is None) == (K == 3)


@case
def casts_that_the_end_of_a_block_drops():
    def cut(x):
        with torch.autocast("cpu", enabled=False):
            return x[:K]

    weight = torch.eye(4, requires_grad=True)
    torch.set_autocast_enabled("cpu", True)
    try:
        X[None] @ weight, weight.data.mul_(2), torch.compile(cut)(X)
        return (X[None] @ weight).tolist() == [(X * 2).tolist()]
    finally:
        torch.set_autocast_enabled("cpu", False)


@case
def offset_of_an_array_that_is_viewed_as_wider():
    count = torch.compile(lambda x: torch.ones(x.numpy().view("int32").shape))
    shorts = torch.arange(16, dtype=torch.int16)[K:][:8]
    return raises(RuntimeError, lambda: count(shorts)) == (K == 3)


@case
def offset_of_a_view_by_the_number_of_a_dtype():
    count = torch.compile(lambda x: torch.ones(torch.ops.aten.view.dtype(x, 7).shape))
    return raises(RuntimeError, lambda: count(torch.arange(16.0)[K:][:8])) == (K == 3)


@refused
def view_that_has_left_its_base():
    base = torch.zeros(8)
    view = base[:4] if K == 2 else torch.zeros(8)[:4]
    base.data = torch.ones(8)
    torch.compile(lambda base, view: base.add_(1)[:4] + view)(base, view)
    return base.tolist() == [2] * 8 and view.tolist() == [0] * 4
