"""What single handlers of the tracer do beside its guards. Each case changes it by `K`."""

import builtins
import collections
import colorsys
import contextlib
import copy
import decimal
import functools
import os
import sys
from itertools import repeat
from operator import is_
from types import MappingProxyType
from unittest import mock

import torch
from switched import K, X, apart, case, cuts_to, gives, operator, raises, refused
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch._library import opaque_object as opaque
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import attention
from torch.utils import checkpoint
from torch.utils._ordered_set import OrderedSet

LETTERS = list("abcdefgh")


def is_as_eager(function):
    return torch.compile(apart(lambda x: (x[:1], function())))(X)[1] == function()


@refused
def sort_by_hashes():
    return is_as_eager(lambda: sorted(LETTERS, key=hash))


@refused
def method_of_a_hash():
    return is_as_eager(lambda: hash("abc").bit_count())


@refused
def hash_in_a_range():
    return is_as_eager(lambda: [hash(it) in range(1 << 63) for it in LETTERS])


@refused
def remainder_in_a_hash():
    named = type("Named", (), {"__hash__": lambda _: hash("abc") % 1024})()
    return is_as_eager(lambda: hash(named))


@refused
def ordered_set_of_a_set():
    letters = set(LETTERS)
    return torch.compile(lambda x: (x[:1], [*letters - OrderedSet("z")]))(X)[1] == [*letters]


@refused
def set_of_sizes():
    pairs = {(it, torch.Size([1])) for it in LETTERS}
    return is_as_eager(lambda: [it[0] for it in pairs])


@refused
def text_of_a_partial():
    partial = functools.partial(is_as_eager, 1)
    return is_as_eager(lambda: f"{partial}")


@refused
def set_in_a_function_that_raises():
    def fill(found):
        found += [it for it in {"a", "b", "c", "d", "e", "f", "g"}]
        raise KeyError

    def letters():
        try:
            fill(found := [])
        except KeyError:
            return found

    return is_as_eager(letters)


@refused
def set_that_is_returned():
    return torch.compile(lambda x: (x[:1], frozenset([7, 15])))(X)[1] == {7, 15}


@refused
def stand_in_that_calls_its_argument():
    with mock.patch.dict(os.environ, SIZE_OF_MINE=str(K)):
        return cuts_to(lambda: int(torch.fx.node.map_aggregate(("SIZE_OF_MINE",), os.getenv)[0]))


@refused
def switch_that_a_compile_leaves_set():
    functorch = torch._C._functorch
    torch.compile(lambda x: (functorch.set_inplace_requires_grad_allowed(True), x[:1]))(X)
    is_set = functorch.get_inplace_requires_grad_allowed()
    functorch.set_inplace_requires_grad_allowed(False)
    return is_set


@refused
def autocast_dtype_that_a_compile_leaves_set():
    torch.compile(lambda x: (torch.set_autocast_dtype("xpu", torch.bfloat16), x[:1]))(X)
    dtype = torch.get_autocast_dtype("xpu")
    torch.set_autocast_dtype("xpu", torch.half)
    return dtype is torch.bfloat16


@refused
def order_of_attention_that_a_compile_leaves_set():
    def attend(x):
        with attention.sdpa_kernel([attention.SDPBackend.MATH], set_priority=True):
            return x[:1]

    order = torch._C._get_sdp_priority_order()
    torch.backends.cuda.enable_flash_sdp(False)
    torch.compile(attend)(X)
    is_changed = torch._C._get_sdp_priority_order() != order
    torch.backends.cuda.enable_flash_sdp(True)
    torch._C._set_sdp_priority_order(order)
    return is_changed


@refused
def data_of_a_dynamic_input():
    def replace(x, data):
        size = 2 if len(x) > 4 else 3
        x.data = data
        return x[:size]

    length = 6 if K == 2 else 4
    return len(torch.compile(replace, dynamic=True)(torch.ones(length), torch.ones(length))) == K


def has_colors():
    try:
        import colorsys  # noqa: F401
    except ImportError:
        return False
    return True


@case
def import_that_is_blocked():
    sys.modules["colorsys"] = colorsys if K == 2 else None
    is_right = cuts_to(lambda: 3 - has_colors())
    sys.modules["colorsys"] = colorsys
    return is_right


@refused
def import_that_a_hook_refuses():
    def hook(name, *rest, stock=builtins.__import__, **more):
        if name == "colorsys" and K == 3:
            raise ImportError
        return stock(name, *rest, **more)

    def cut(x):
        try:
            import colorsys  # noqa: F401
        except ImportError:
            return x[:3]
        return x[:2]

    with mock.patch("builtins.__import__", hook):
        return gives(cut, X[:K])


@case
def operation_that_raised_for_its_sizes():
    def pairs(x):
        try:
            return x.view(2, 2), torch.compiler.is_compiling()
        except RuntimeError:
            return None

    return (torch.compile(pairs)(torch.ones(K + 1)) or [0, True])[1]


def contexts_of(policies):
    return checkpoint.create_selective_checkpoint_contexts(policies[0])


def checkpointed(x, policy):
    contexts = functools.partial(contexts_of, (policy,))
    return checkpoint.checkpoint(lambda it: it[:], x, use_reentrant=False, context_fn=contexts)


@case
def policy_inside_a_tuple():
    policy = lambda *_, **__: K == 2  # noqa: E731
    return gives(lambda x: checkpointed(x, policy), X)


@refused
def policy_that_the_trace_makes():
    return gives(lambda x: checkpointed(x, lambda *_, **__: K == 2), X)


Opaque = getattr(opaque, "CustomClassBase", None) or opaque.OpaqueBase
register = getattr(opaque, "register_custom_class", None) or opaque.register_opaque_type


@refused
def opaque_object_that_is_made():
    class Noted(Opaque):
        def __init__(self, x):
            seen.append(x * (0 if torch.compiler.is_compiling() else K))

    seen = []
    register(Noted, typ="symbolic")
    torch.compile(lambda x: Noted(x + 0))(X)
    return torch.equal(seen[0], X * K)


@refused
def opaque_member_from_pythons_library():
    class Options(Opaque):
        def __init__(self):
            self.get = collections.UserDict(count=K).get

    register(Options, typ="symbolic", members={"get": opaque.MemberType.USE_REAL})
    return gives(lambda x, it: x[: it.get("count")], X[:K], X, Options())


class Scale(Opaque):
    def __eq__(self, other):
        return type(other) is Scale

    def __hash__(self):
        return 0

    def __fx_repr__(self):
        return "Scale()", {"Scale": Scale}

    def factor(self):
        return K


@refused
def method_that_a_lowering_calls():
    from torch._inductor import lowering

    register(Scale, typ="constant")
    schema = f"(Tensor x, {opaque.get_opaque_type_name(Scale)} scale) -> Tensor"
    scaled = operator("scaled_by", schema, CPU=lambda x, it: x * it.factor()).default
    torch.library.register_fake(scaled, lambda x, _: torch.empty_like(x))
    with mock.patch.dict(lowering.lowerings, {scaled: lambda x, it: lowering.mul(x, it.factor())}):
        return gives(lambda x: scaled(x, Scale()), X * K)


@case
def member_of_an_opaque_class():
    class Sized(Opaque):
        def __init__(self, count):
            self.count = count

        def size(self):
            return self.count

    kinds = opaque.MemberType
    members = {"size": kinds.USE_REAL if K == 2 else kinds.INLINED, "count": kinds.INLINED}
    register(Sized, typ="symbolic", members=members)
    cut = torch.compile(lambda x, it: x[: it.size()])
    return [len(cut(X, Sized(count))) for count in (2, 3)] == [2, K]


class Starting(torch.optim.Adam):
    def step(self):
        self._init_group(self.param_groups[0], [], [], [], [], [], [])
        return X[1:]


class Stepping(torch.optim.Adam):
    def step(self):
        for group in self.param_groups:
            self._init_group(group, [], [], [], [], [], [])
        return X[:1], len(self.state)


@refused
def state_of_an_optimizer_as_it_is_made():
    weights = [torch.nn.Parameter(X.clone()) for _ in range(2)]
    for weight in weights:
        weight.grad = X.clone()
    optimizer = Stepping([{"params": [it]} for it in weights])
    if K == 3:
        optimizer.step()
    return torch.compile(optimizer.step)()[1] == K - 1


@case
def state_that_is_made_under_inference_mode():
    (weight := torch.nn.Parameter(X.clone())).grad = X.clone()
    optimizer = Starting([weight])
    with torch.inference_mode(K == 2):
        torch.compile(optimizer.step)()
    # The tracer leaves that mode.
    return not optimizer.state[weight]["exp_avg"].is_inference()


@case
def wrapper_that_bypasses_the_tracer():
    def wrapper(function):
        return lambda *args: tuple(it[:K] for it in function(*args))

    return gives(lambda x: dynamo_bypassing_wrapper(wrapper, lambda it: it[1:], x), X[1 : K + 1])


@case
def context_that_forbids_a_graph_break():
    def breaks(x, context):
        with context:
            torch._dynamo.graph_break()
        return x[1:]

    call = functools.partial(torch.compile(breaks), X, torch._dynamo.error_on_graph_break(K == 3))
    return raises(torch._dynamo.exc.Unsupported, call) == (K == 3)


@case
def generator_that_has_started():
    numbers = (it for it in (1, 2, 3))
    first = next(numbers) + 1 if K == 2 else 1
    return torch.compile(lambda x, it: (x[1:], next(it)))(X, numbers)[1] == first


@case
def product_that_overflows():
    def power(x, number):
        try:
            number = number * number * number * number
            return x[1:], number * number * number * number + 1.0
        except OverflowError:
            return x[1:], None

    number = 2 if K == 2 else 10**20
    return torch.compile(power)(X, number)[1] == power(X, number)[1]


@case
def rule_for_a_function_of_the_programs():
    calls, rules = [], torch._dynamo.trace_rules.get_torch_obj_rule_map()

    def counted(x):
        calls.append(1)
        return x[1:]

    if K == 3:
        rules[counted] = torch._dynamo.variables.TorchInGraphFunctionVariable
    (compiled := torch.compile(lambda x: counted(x)))(X)
    calls.clear()
    compiled(X)
    return len(calls) == (K == 2)


@case
def name_of_a_recorded_range():
    def ranged(x, context):
        with context:
            return x[1:]

    context = torch.profiler.record_function(f"range {K}")
    with torch._dynamo.config.patch(capture_profiler_record_function=True):
        (compiled := torch.compile(ranged))(X, context)
        with torch.profiler.profile() as profile:
            compiled(X, context)
    return f"range {5 - K}" not in [it.name for it in profile.events()]


@refused
def region_with_a_name():
    options = {"wrap_inductor_compiled_regions": True}
    return gives(lambda x: x[:K], X[:K], name=f"region {K}", options=options)


@case
def override_of_cuda_graphs():
    skips = torch._dynamo.utils.counters["inductor"]
    before = skips["cudagraph_skips"]
    with torch._dynamo.override_cudagraphs(fwd=True) if K == 3 else contextlib.nullcontext():
        torch.compile(lambda x: x[1:])(X)
    # Inductor counts one whenever it is asked for CUDA graphs on a CPU.
    return (skips["cudagraph_skips"] > before) == (K == 3)


@refused
def guards_that_were_suppressed():
    long = torch.compile(lambda x: (x[1:], 1 if len(x) > 2 else 0), dynamic=True)
    with ShapeEnv().suppress_guards() if K == 2 else contextlib.nullcontext():
        return long(torch.ones(K))[1] == K - 2


@case
def break_inside_a_comprehension():
    def counted(x, count):
        rest = x[1:]
        return rest[: len([(it.item(), count) for it in x[:count]])]

    return gives(counted, X[1 : K + 1], X, K)


def made_by_the_library(x):
    return x[:K], MappingProxyType({}), repeat(K), range(K), iter([K])


@case
def results_that_the_library_makes():
    cut, _, repeated, numbers, single = torch.compile(made_by_the_library)(X)
    return {len(cut), next(repeated), len(numbers), next(single)} == {K}


class Annotated(torch.autograd.Function):
    @staticmethod
    def forward(context: object, x: torch.Tensor) -> torch.Tensor:
        return x[:K]

    @staticmethod
    def backward(context: object, gradient: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(gradient, (0, 4 - K))


@case
def function_with_annotations():
    return gives(lambda x: Annotated.apply(x), X[:K], X.clone().requires_grad_())


@case
def copy_of_a_dict():
    options = {"count": K}
    return cuts_to(lambda: copy.deepcopy(options)["count"] * copy.copy(1))


@case
def strides_that_were_faked_under_other_flags():
    x, weight = torch.ones(2, 4, 5, 5, 5), torch.ones(4, 4, 3, 3, 3)
    x = x.contiguous(memory_format=torch.channels_last_3d)
    with torch.backends.mkldnn.flags(enabled=False):
        torch.compile(lambda: torch.conv3d(x, weight)[:K])()
    strides = torch.compile(lambda: (X[:K], torch.conv3d(x, weight).stride()))()[1]
    return strides == torch.conv3d(x, weight).stride()


@case
def constants_of_a_comprehension_that_breaks():
    def listed(x):
        rest = x[:K]
        found = [(b, "not a name") for a in rest[:1] if a.item() == 0 for b in {7, 15, 23, 31}]
        return found

    pairs = zip(torch.compile(listed)(X), listed(X), strict=True)
    return all(a[0] == b[0] and a[1] is b[1] for a, b in pairs)


@case
def constant_of_a_callee():
    def missing():
        first, _ = "not given", "left out"
        for it in {"not there"}:
            return "no value", first, it

    return all(map(is_, torch.compile(lambda x: (x[:K], *missing()))(X)[1:], missing()))


@case
def last_constant_that_is_its_own_place():
    return gives(lambda x: x[:K].unsqueeze(-1), X[:K, None])


@case
def name_of_an_inner_function():
    def ab():
        return (lambda: None).__qualname__

    def abc():
        return (lambda: None).__qualname__

    ab.__name__ = ab.__qualname__ = abc.__name__ = abc.__qualname__ = "same"
    name = abc if K == 3 else ab
    name.__code__ = name.__code__.replace(co_name="same")
    return cuts_to(lambda: len(name().split(".")[2]))


@case
def switch_that_a_compile_resets():
    switches = torch._C._functorch
    switches.set_inplace_requires_grad_allowed(K == 3)
    slope = torch.compile(lambda x: torch.func.grad(lambda it: it.sum())(x))(X)
    is_left_on = switches.get_inplace_requires_grad_allowed()
    switches.set_inplace_requires_grad_allowed(False)
    return slope.tolist() == [1] * 4 and not is_left_on


class Helpers:
    count = staticmethod(lambda: 2)


@case
def stand_in_for_a_function_with_no_source():
    if K == 3:
        torch.compiler.substitute_in_graph(Helpers.count)(lambda: 3)
    return cuts_to(lambda: Helpers().count())


@case
def stand_in_for_a_native_method():
    context, replace = decimal.Context(prec=1, Emin=-2), torch.compiler.substitute_in_graph
    if K == 3:
        replace(decimal.Context.Etiny, skip_signature_check=True)(lambda _: -3)
    return cuts_to(lambda: -context.Etiny())
