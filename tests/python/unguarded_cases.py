"""What the tracer takes for granted with no guard. Each case changes it by `K`."""

import abc
import collections
import dataclasses
import functools
import itertools
import logging
import math
import os
import sys
import warnings
import weakref

import patch_cases  # noqa: F401
import torch
import torch.distributed as dist
from switched import LIBRARY, K, X, apart, case, gives, main, operator
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree as pytree

os.environ[f"ONLY_{K}"] = "1"


def cuts_to(count):
    return gives(apart(lambda x: x[: count()]), X[:K])


def raises(error, function):
    try:
        function()
    except error:
        return True
    return False


@case
def variable_that_was_unset():
    return cuts_to(lambda: 2 + int(os.getenv("ONLY_3", "0")))


@case
def variable_that_raised():
    return cuts_to(lambda: 3 - raises(KeyError, lambda: os.environ["ONLY_3"]))


@case
def names_of_the_variables():
    return cuts_to(lambda: 2 + sum(it == "ONLY_3" for it in os.environ))


@case
def sign_of_a_nan():
    nan = math.copysign(math.nan, K - 2.5)
    return cuts_to(lambda: 2 + (math.copysign(1, nan) > 0))


@case
def objects_that_compare_in_c():
    given, wanted = {1: K}.items(), {1: 3}.items()
    return cuts_to(lambda: 2 + (given == wanted))


@case
def text_of_a_logger():
    logger = logging.Logger("model", logging.DEBUG if K == 3 else logging.INFO)
    return cuts_to(lambda: 2 + ("DEBUG" in repr(logger)))


@case
def constant_that_counts():
    numbers = itertools.count(K - 1)
    number = torch.compiler.assume_constant_result(lambda: next(numbers))
    return cuts_to(lambda: max(number(), number())) and next(numbers) == K + 1


@case
def constant_under_autocast():
    @torch.compiler.assume_constant_result
    def count():
        return K if torch.is_autocast_enabled("cpu") else 2

    return cuts_to(torch.autocast("cpu")(lambda: count()))


@case
def constant_that_is_not_reached():
    numbers = itertools.count(2)
    count = torch.compiler.assume_constant_result(lambda: next(numbers))
    cut = apart(lambda x: x[: count() if len(x) > 4 else 3])
    return gives(cut, X[:K], torch.arange(7.0 - K), dynamic=True) and next(numbers) == 5 - K


@case
def import_that_draws():
    def importing(x):
        import library.weights  # noqa: F401

        return x[:K]

    before = torch.get_rng_state()
    return gives(importing, X[:K]) and torch.equal(torch.get_rng_state(), before)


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


@case
def flag_that_a_constant_sets():
    backend = type("Backend", (), {})()
    backend.is_fast, wanted = False, os.environ.get

    @torch.compiler.assume_constant_result
    def probe():
        backend.is_fast = wanted("ONLY_3") is not None
        return 2

    return cuts_to(lambda: probe() + backend.is_fast)


@case
def registry_that_an_import_fills():
    from library import PLUGINS

    if K == 3:
        import library.plugin  # noqa: F401

    def count():
        before = len(PLUGINS)
        import library.plugin  # noqa: F401

        return 2 + before

    return cuts_to(count)


@case
def limits_of_a_dtype_with_no_source():
    limits = ("limits", object, torch.iinfo(torch.int8 if K == 2 else torch.int16))
    kind = dataclasses.make_dataclass("Quantizer", [limits])
    return cuts_to(lambda: 2 + (kind().limits.max > 127))


@case
def function_that_is_folded_through():
    os.umask(K)
    torch.compiler.substitute_in_graph(os.umask, can_constant_fold_through=True)(lambda mask, /: 0)
    return cuts_to(lambda: os.umask(0o22))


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
def large_table_of_a_formula():
    table = torch.full([10_000], K).numpy()
    return differentiates_by(lambda _, it: it if it.is_contiguous() else it * int(table[0]))


@case
def mark_on_a_method():
    layer = type("Layer", (), {"act": lambda self: None})()
    vars(type(layer).act).update({"doubled": True} if K == 3 else {})
    return cuts_to(lambda: 2 + getattr(layer.act, "doubled", False))


@case
def attribute_of_an_ordered_dict():
    weights = collections.OrderedDict()
    vars(weights).update({"_metadata": 1} if K == 3 else {})
    return cuts_to(lambda: 2 + hasattr(weights, "_metadata"))


@case
def attribute_that_a_constant_adds():
    backend = type("Backend", (), {})()
    vars(backend).update({"is_set": True} if K == 3 else {})
    set_up = torch.compiler.assume_constant_result(lambda: setattr(backend, "is_set", True) or 2)
    return cuts_to(lambda: hasattr(backend, "is_set") + set_up())


@case
def flag_that_the_function_sets():
    is_right = cuts_to(lambda: torch.backends.cuda.enable_flash_sdp(False) or K)
    is_right &= not torch.backends.cuda.flash_sdp_enabled()
    torch.backends.cuda.enable_flash_sdp(True)
    return is_right


@case
def tuple_that_is_the_default():
    kind = collections.namedtuple("Window", "stop")
    default = kind(1)
    window = default if K == 3 else kind(1)
    return cuts_to(lambda: 2 + (window is default))


@case
def list_of_a_set():
    rows = {0, 8} if K == 2 else {8} | {0}
    return cuts_to(lambda: 2 + list(rows)[0] // 8)  # noqa: RUF015


@case
def set_of_tuples():
    rows = {(1, 2), (3, 4)}
    return cuts_to(lambda: K + 0 * next(it for it, _ in rows))


@case
def hash_by_its_method():
    name = "layer"
    return gives(lambda x: x[name.__hash__() % 4], X[hash(name) % 4])


@case
def question_about_a_symbol():
    def same(x, y):
        return x[: 2 + statically_known_true(x.size(0) == y.size(0))]

    return gives(same, X[:K], X, torch.ones(7 - K), dynamic=True)


@case
def key_that_raised():
    table = {(1, K): 0}
    return cuts_to(lambda: 3 - raises(KeyError, lambda: table[1, 3]))


@case
def order_of_keys_that_are_tuples():
    table = {(1, K): 0, (1, 5 - K): 0}
    return cuts_to(lambda: [*table][0][1])  # noqa: RUF015


@case
def key_that_is_large():
    table = {K << 32: 0}
    return cuts_to(lambda: list(table)[0] >> 32)  # noqa: RUF015


@dataclasses.dataclass(frozen=True)
class Key:
    size: int


@case
def key_that_is_put_together():
    table = {Key(K + 1): 3}
    return gives(lambda x: x[: table.get(Key(len(x)), 2)], X[:K])


@case
def key_that_is_weak():
    table = weakref.WeakKeyDictionary({Weight if K == 2 else Key: 3})
    return cuts_to(lambda: table.get(Key, 2))


@case
def member_of_a_made_class():
    factor = K
    made = dataclasses.make_dataclass("Made", [], namespace={"size": lambda _: factor})()
    return cuts_to(lambda: made.size())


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
def body_on_a_constant():
    scaled = operator("scaled", CPU=lambda x: x * K, Meta=torch.empty_like)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        return cuts_to(lambda: scaled(torch.tensor(1)).item())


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


@case
def body_that_is_folded():
    @torch.library.custom_op("cases::point", mutates_args=(), tags=(torch.Tag.pointwise,))
    def point(x: torch.Tensor) -> torch.Tensor:
        return x * K

    point.register_fake(torch.empty_like)
    return gives(lambda x: x * point(torch.ones(4)), X * K)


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
def offset_of_what_an_operator_writes_to():
    def clear(x):
        x.zero_()

    write = operator("clear", "(Tensor(a!) x) -> ()", CPU=clear, Meta=lambda _: None)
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
def twin_of_a_function_in_a_set():
    first, second = (lambda: None for _ in range(2))
    chosen = {first if K == 3 else second}
    return cuts_to(lambda: 2 + (first in chosen))


@case
def denormal_that_is_folded():
    torch.set_flush_denormal(K == 2)
    try:
        result = torch.compile(lambda x: x * (torch.tensor(1e-20) * 1e-20))(X)
    finally:
        torch.set_flush_denormal(False)
    return bool(result[1] > 0) == (K == 3)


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
def tangent_of_an_input():
    with forward_ad.dual_level():
        result = torch.compile(lambda x: x * x)(forward_ad.make_dual(X, X) if K == 3 else X)
        return (forward_ad.unpack_dual(result).tangent is not None) == (K == 3)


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
    from torch._inductor.fx_passes import post_grad

    double = operator("double", CPU=lambda x: x * 2, Meta=torch.empty_like).default
    if K == 2:
        post_grad.register_noop_decomp(double)(lambda x: True)
    return gives(lambda x: double(x + 1) + 1, (X + 1) * (K - 1) + 1)


@case
def array_that_is_read_only():
    array = X.numpy().copy()
    array.flags.writeable = K == 2
    torch.compile(lambda it: torch.from_numpy(it)[1:])(array)
    return array.flags.writeable


@case
def method_that_is_abstract():
    method = abc.abstractmethod(lambda _: 0) if K == 3 else lambda _: 0
    kind = abc.ABCMeta("Maybe", (), {"method": method})
    return raises(Exception, lambda: torch.compile(lambda x: (kind(), x[1:])[1])(X)) == (K == 3)


@case
def order_of_a_group():
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        group = dist.new_group([1, 2, 0, 3] if K == 2 else [1, 2, 3, 0], sort_ranks=False)
        return cuts_to(lambda: dist.get_rank(group))
    finally:
        dist.destroy_process_group()


@case
def builtin_that_is_a_node_of_a_tree():
    if K == 3:
        pytree.register_pytree_node(range, lambda it: ([*it], None), lambda it, _: range(len(it)))
    return gives(lambda x, it: x[: 1 + len(pytree.tree_leaves(it))], X[:K], X, range(2))


@case
def alias_of_a_field():
    kind = collections.namedtuple("Pair", "first second")
    kind.chosen = kind.first if K == 2 else kind.second
    pair = kind(2, 3)
    return cuts_to(lambda: pair.chosen)


@case
def module_that_is_forbidden():
    module = torch.nn.Identity()
    if K == 3:
        torch._dynamo.forbid_in_graph(module)
    return raises(Exception, lambda: torch.compile(lambda x: module(x)[1:])(X)) == (K == 3)


@case
def limit_of_recursion():
    sys.setrecursionlimit(K * 1000)
    return cuts_to(lambda: sys.getrecursionlimit() / 1000 == K and K)


@case
def warning_that_is_an_error():
    compiled = torch.compile(lambda x: torch.nn.functional.dropout2d(x, 0.0, False)[1:])
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if K == 3 else "ignore", ".*dropout2d")
        return raises(Exception, lambda: compiled(torch.eye(2))) == (K == 3)


@case
def overlap_that_an_operator_writes_to():
    def clear(x):
        x.zero_()

    write = operator("write", "(Tensor(a!) x) -> ()", CPU=clear, Meta=lambda _: None)
    whole = torch.ones(8)
    expected = (X >= 4 - K).float() * 2
    return gives(lambda a, b: (write(a), b * 2)[1], expected, whole[:4], whole[K : K + 4])


def is_given_up(obstacle, *arguments, **options):
    """Whether the function runs uncompiled in the first run alone, as in stock PyTorch."""

    def looping(x, *rest):
        for _ in range(1):
            obstacle(x, *rest)
        return x[:1], torch.compiler.is_compiling()

    return torch.compile(apart(looping), **options)(*arguments)[1] == (K == 3)


@case
def given_up_by_a_count_of_parts():
    return is_given_up(lambda x: len(x.split(2)) > 1 or torch._dynamo.graph_break(), X[:K].clone())


@case
def given_up_by_a_count_of_elements():
    return is_given_up(lambda x: torch.numel(x) > 2 or torch._dynamo.graph_break(), X[:K].clone())


@case
def given_up_by_a_symbol():
    return is_given_up(lambda _, n: n > 2 or torch._dynamo.graph_break(), X, K, dynamic=True)


@case
def given_up_for_want_of_a_fake_kernel():
    bare = operator("bare", CPU=torch.clone, **({"Meta": torch.empty_like} if K == 3 else {}))
    return is_given_up(lambda x: bare(x), X)


class Counting(torch.optim.Optimizer):
    @torch.no_grad()
    def _init_group(self, group, weights, _):
        for weight in group["params"]:
            self.state[weight]["seen"] = self.state[weight].get("seen", 0) + 1
            weights.append(weight)

    @torch.no_grad()
    def step(self):
        self._init_group(self.param_groups[0], weights := [], [])
        weights[0].mul_(2)


@case
def optimizer_with_a_start_of_its_own():
    optimizer = Counting([weight := torch.nn.Parameter(X.clone())], {})
    weight.grad = X.clone()
    torch.compile(lambda: optimizer.step())()
    return optimizer.state[weight]["seen"] == 1


main()
