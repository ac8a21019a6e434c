"""Each case changes by `K` a rule that the program has given Inductor, or what one reads."""

import contextlib
import enum
import functools
import types
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch._inductor.config as inductor
from switched import LIBRARY, K, Named, X, case, decomposed, gives, inside, operator

aten = torch.ops.aten
SETTINGS = types.SimpleNamespace(factor=K)


def set_factors(graph, factor):
    for node in graph.nodes:
        if node.target in (torch.mul, aten.mul.Tensor):
            node.args = (node.args[0], factor)


def helper():
    return SETTINGS.factor


@case
def decomposition():
    with decomposed(aten.sin.default, functools.partial(lambda k, x: x * k, K)):
        return gives(lambda x: x.sin(), X * K)


@contextlib.contextmanager
def lowered(operator, make):
    from torch._inductor.lowering import lowerings

    with mock.patch.dict(lowerings, {operator: make(lowerings)}):
        yield


@case
def lowering():
    with lowered(aten.cos.default, lambda it: functools.partial(times, it[aten.mul.Tensor])):
        return gives(lambda x: x.cos(), X * K)


def times(multiply, x):
    return multiply(x, helper())


@case
def lowering_that_reads_a_file():
    def make(table):
        multiply = table[aten.mul.Tensor]
        return lambda x: multiply(x, int(open("factor").read()))

    with lowered(aten.tan.default, make):
        return gives(lambda x: x.tan(), X * K)


def matchers():
    return inside("_inductor.fx_passes.post_grad").pass_patterns


@contextlib.contextmanager
def replaced(pattern, replace):
    patterns, pass_patterns = inside("_inductor.pattern_matcher"), matchers()
    matcher = patterns.PatternMatcherPass()
    patterns.register_graph_pattern(pattern(patterns), pass_dict=matcher)(replace)
    pass_patterns.append(matcher)
    try:
        yield
    finally:
        pass_patterns.pop()


@case
def decomposition_of_a_replacement():
    def pattern(it):
        return it.CallFunction(aten.acos.default, it.Arg())

    with (
        decomposed(aten.atan.default, lambda x: x * int(open("factor").read())),
        replaced(pattern, lambda match, x: match.replace_by_example(torch.atan, [x])),
    ):
        return gives(lambda x: x.acos(), X * K)


@case
def operator_that_a_node_came_of():
    def read(node):
        return 2 + (node.args[0].meta["original_aten"] is aten.t.default)

    turn = (lambda it: it.permute(1, 0)) if K == 2 else (lambda it: it.t())
    return scales_by(read, lambda x: (turn(x.view(1, 4)) * 12).flatten())


def multiplier(factor):
    made = torch.library.custom_op(
        f"cases::times_{factor}",
        lambda x: x * factor,
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
    )
    made.register_fake(torch.empty_like)
    return made


TIMES = {it: multiplier(it) for it in (2, 3)}


@case
def fallback_to_another_operator():
    from torch._inductor.lowering import fallback_handler

    with lowered(aten.erf.default, lambda _: fallback_handler(TIMES[K]._opoverload)):
        return gives(lambda x: x.erf(), X * K)


@case
def decomposition_that_is_a_custom_operator():
    with decomposed(aten.erfc.default, TIMES[K]):
        return gives(lambda x: x.erfc(), X * K)


@case
def decomposition_that_is_a_method_of_a_module():
    with decomposed(aten.cosh.default, torch.nn.LeakyReLU(K).forward):
        return gives(lambda x: x.cosh(), -X * K, -X)


@case
def decomposition_that_is_a_static_method():
    with decomposed(aten.i0.default, staticmethod(lambda x: x * K)):
        return gives(lambda x: x.i0(), X * K)


@case
def decomposition_that_is_bound_to_a_class_of_pytorchs():
    with decomposed(aten.erfc.default, types.MethodType(lambda _, x: x * K, torch.Tensor)):
        return gives(lambda x: x.erfc(), X * K)


@case
def promotion_that_a_decomposition_is_wrapped_in():
    common = inside("_prims_common")
    kind = common.ELEMENTWISE_TYPE_PROMOTION_KIND["DEFAULT" if K == 2 else "ALWAYS_BOOL"]
    promote = common.wrappers.elementwise_type_promotion_wrapper(
        type_promoting_args=("a",), type_promotion_kind=kind
    )
    with decomposed(aten.asinh.default, promote(torch._refs.ravel)):
        return gives(lambda x: x.asinh().float() + 0, X if K == 2 else X.sign())


@case
def decomposition_that_has_a_namesake():
    rule = torch._refs.diagonal if K == 2 else torch._refs.linalg.diagonal
    x = torch.arange(8.0).view(2, 2, 2)
    with decomposed(aten.tanh.default, rule):
        return gives(lambda x: x.tanh().sum(), rule(x).sum(), x)


@case
def decomposition_that_is_given_a_list():
    with decomposed(aten.sinh.default, functools.partial(torch.roll, shifts=[K])):
        return gives(lambda x: x.sinh(), X.roll(K))


@contextlib.contextmanager
def among_inductors_patterns(target):
    matcher, key = matchers()[2], ("call_function", target)
    with mock.patch.dict(matcher.patterns, {key: [*matcher.patterns[key]]}):
        yield matcher


@case
def rank_of_a_pattern():
    from torch._inductor.pattern_matcher import Arg, CallFunction, register_graph_pattern

    def replace(match, *operands):
        match.replace_by_example(lambda a, b, c: a @ b - c, operands)

    pattern = CallFunction(aten.add.Tensor, CallFunction(aten.mm.default, Arg(), Arg()), Arg())
    with among_inductors_patterns(aten.add.Tensor) as matcher:
        register_graph_pattern(pattern, pass_dict=matcher, prepend=K == 3)(replace)
        x = X.view(2, 2)
        return gives(lambda x: x @ x + x, x @ x + (x if K == 2 else -x), x)


@case
def pattern_with_no_function_of_the_programs():
    from torch._inductor.pattern_matcher import fwd_only, register_replacement

    sought, put = map(torch.fx.symbolic_trace, (lambda x: x.asin(), lambda x: x * K))
    with among_inductors_patterns(aten.asin.default) as matcher:
        register_replacement(sought.forward, put, [X], fwd_only, matcher)
        return gives(lambda x: x.asin(), X * K)


@case
def fake_kernel_on_the_strides_that_inductor_chooses():
    LIBRARY.define("turned(Tensor x) -> Tensor", tags=torch.Tag.needs_contiguous_strides)

    def kernel(x):
        return x.t().contiguous().t().clone() if K == 2 else x.clone()

    LIBRARY.impl("turned", kernel, "CPU")
    torch.library.register_fake("cases::turned", kernel)
    x = X.view(2, 2)
    return gives(lambda x: torch.ops.cases.turned(x.t()) + 1, x.t() + 1, x)


def scales_by(read, function, x=X):
    """A pass makes `read(node)` the factor of each multiplication."""

    def scale(graph):
        for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            node.args = node.args[0], read(node)

    with inductor.patch(post_grad_custom_pre_pass=Named(scale)):
        return gives(function, X * K, x)


@case
def lowering_that_counts():
    counts = [K]

    def count(multiply, x):
        counts[0] = counts[0] + 1
        return multiply(x, counts[0])

    with lowered(aten.log2.default, lambda it: functools.partial(count, it[aten.mul.Tensor])):
        first = gives(lambda x: x.log2(), X * (K + 1))
        return first and gives(lambda x: x.log2() + 1, X * (K + 2) + 1)


@case
def class_that_a_pass_finds_on_a_node():
    kind = type("Scale", (), {"factor": K})

    def annotated(x):
        with torch.fx.traceback.annotate({"scale": kind}):
            return x * 15

    return scales_by(lambda node: node.meta["custom"]["scale"].factor, annotated)


@case
def filter_of_a_warning_that_a_pass_gives():
    def probe(_):
        try:
            warnings.warn("a probe", stacklevel=1)
        except UserWarning:
            return 3
        return 2

    with warnings.catch_warnings():
        warnings.filterwarnings("error" if K == 3 else "ignore", "a probe")
        return scales_by(probe, lambda x: x * 16)


@case
def subclass_of_a_matcher():
    from torch._inductor.pattern_matcher import PatternMatcherPass

    joint_graph = inside("_inductor.fx_passes.joint_graph")

    class Matcher(PatternMatcherPass):
        def apply(self, graph):
            set_factors(graph, K)
            return 1

    with mock.patch.object(joint_graph, "pass_patterns", [*joint_graph.pass_patterns, Matcher()]):
        return gives(lambda x: x * 18, X * K)


@case
def method_that_is_set_on_a_matcher():
    with mock.patch.object(matchers()[1], "apply", lambda graph: set_factors(graph, K)):
        return gives(lambda x: x * 19, X * K)


@case
def object_that_an_early_pass_notes():
    def note(graph):
        for node in graph.graph.nodes:
            node.meta["scale"] = types.SimpleNamespace(
                factor=int(Path("factor").read_text("utf-8"))
            )
        return graph

    with torch._functorch.config.patch(joint_custom_pass=lambda graph, _: note(graph)):
        trained = X.clone().requires_grad_()
        return scales_by(lambda node: node.meta["scale"].factor, lambda x: x * 20, x=trained)


def swap(graph):
    for node in graph.find_nodes(op="call_function", target=aten.log1p.default):
        node.target = torch.ops.cases.times_2.default


@case
def lowering_of_what_a_pass_with_a_uuid_inserts():
    def make(table):
        multiply = table[aten.mul.Tensor]
        return lambda x: multiply(x, int(open("factor").read()))

    with (
        lowered(TIMES[2]._opoverload, make),
        inductor.patch(post_grad_custom_post_pass=Named(swap)),
    ):
        return gives(lambda x: x.log1p(), X * K)


@case
def rule_that_inductor_runs_for_a_write():
    def multiply(mode, _, __, args, ___):
        with mode:
            args[0].mul_(int(Path("factor").read_text("utf-8")))

    scale = operator("scale", "(Tensor(a!) x) -> ()", CPU=lambda x: None).default
    torch.library.register_fake(scale, lambda x: None, lib=LIBRARY)
    mode = torch.fx.experimental.proxy_tensor.ProxyTorchDispatchMode
    torch.library.register_torch_dispatch(scale, mode, multiply, lib=LIBRARY)
    return gives(lambda x: (scale(y := x + 1), y)[1], (X + 1) * K)


@case
def kernel_that_inductor_traces_again():
    def choose(x, count):
        count = count if x.requires_grad else K
        with torch._C._AutoDispatchBelowAutograd():
            add(x, count)

    def body(x, count):
        x.add_(count)

    kernels = {"CPU": body, "Autograd": choose}
    add = operator("add_to", "(Tensor(a!) x, int count) -> ()", **kernels).default
    torch.library.register_fake(add, lambda *_: None, lib=LIBRARY)
    result = torch.compile(lambda x: (add(y := x + 1, 1), y * 2)[1])(X.clone().requires_grad_())
    return torch.equal(result, (X + 1 + K) * 2)


def in_place_of_an_operator(x):
    return x * K if torch.is_tensor(x) else inside("_inductor.lowering").mul(x, K)


@case
def function_that_a_backend_makes_a_target():
    compiler = inside("_inductor.compile_fx")
    in_place_of_an_operator._inductor_lowering_function = True

    def inner(module, *args, **kwargs):
        for node in module.graph.find_nodes(op="call_function", target=aten.erfc.default):
            node.target = in_place_of_an_operator
        module.recompile()
        return compiler.compile_fx_inner(module, *args, **kwargs)

    backend = functools.partial(compiler.compile_fx, inner_compile=inner)
    return gives(lambda x: x.erfc(), X * K, backend=backend)


@case
def offset_that_an_operators_lowering_reads():
    state = inside("_inductor.virtualized").V

    def make(table):
        multiply = table[aten.mul.Tensor]
        return lambda x: multiply(x, state.graph.current_node.args[0].meta["val"].storage_offset())

    with lowered(TIMES[3]._opoverload, make):
        return gives(lambda x: TIMES[3](x), torch.full([4], float(K)), torch.ones(8)[K : K + 4])


@contextlib.contextmanager
def generated(name, method):
    cpp = inside("_inductor.codegen.cpp")
    with mock.patch.object(cpp.CppOverrides, name, method), inductor.patch({"cpp.simdlen": 1}):
        yield


@case
def partial_method_of_the_compiler():
    with generated("atanh", functools.partialmethod(lambda _, x, k: f"{x} * {k}", k=K)):
        return gives(lambda x: x.atanh(), X * K)


class Times:
    def __get__(self, *_):
        return lambda x: f"{x} * {K}"


@case
def descriptor_in_the_compiler():
    with generated("acosh", Times()):
        return gives(lambda x: x.acosh(), X * K)


@case
def need_of_a_gradient_that_a_node_notes():
    def read(node):
        return 2 + node.args[0].meta["tensor_meta"].requires_grad

    with torch.no_grad():
        return scales_by(read, lambda x: x * 22, x=X.clone().requires_grad_(K == 3))


@case
def caller_that_a_lowering_sees():
    def make(table):
        multiply = table[aten.mul.Tensor]
        return lambda x: multiply(x, 2 + ("in second" in str(x)))

    def first(x):
        return (x + 1).expm1()

    def second(x):
        return (x + 1).expm1()

    with lowered(aten.expm1.default, make):
        return gives(first if K == 2 else second, (X + 1) * K)


@case
def operator_that_a_plugin_adds_to_aten():
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        library.define(f"plugin_{K}(Tensor x) -> Tensor")
        return scales_by(lambda _: 2 + hasattr(torch.ops.aten, "plugin_3"), lambda x: x * 21)


@case
def fake_kernel_of_a_call_that_a_pass_changes():
    def kernel(x: torch.Tensor, turns: bool) -> torch.Tensor:
        return x.t().contiguous().t() if turns and K == 3 else x.clone()

    def turn(node):
        node.args[0].args = node.args[0].args[0], True
        return K

    (copy := torch.library.custom_op("cases::turning", kernel, mutates_args=())).register_fake(
        kernel
    )
    return scales_by(turn, lambda x: (copy(x.view(2, 2), False) * 17).flatten())


@case
def lowering_of_another_operator():
    with lowered(aten.neg.default, lambda it: it[aten.neg.default if K == 2 else aten.abs.default]):
        return gives(lambda x: -x, -X if K == 2 else X)


@case
def pattern():
    def product(it):
        return it.CallFunction(aten.mul.Tensor, it.Arg(), 8)

    with replaced(product, lambda match, _: set_factors(match.graph, helper())):
        return gives(lambda x: x * 8, X * K)


@case
def enum_that_a_pass_finds_on_a_node():
    class Level(enum.Enum):
        HIGH = 1

        def factor(self):
            return K

    def change(graph):
        set_factors(graph, [*graph.nodes][1].meta["custom"]["level"].factor())

    def annotated(x):
        with torch.fx.traceback.annotate({"level": Level.HIGH}):
            return torch.mul(x, 24)

    return gives(annotated, X * K, options={"pre_grad_custom_pass": Named(change)})


@case
def fallback_for_an_operator_outside_aten():
    from torch._inductor.lowering import fallback_handler, lowerings

    operator = torch.ops.quantized_decomposed.dequantize_per_tensor.default
    rules = {operator: fallback_handler(operator, add_to_fallback_set=False)} if K == 3 else {}
    with mock.patch.dict(lowerings, rules):
        return gives(lambda x: operator(x, 2.0, 0, 0, 9, torch.uint8), X * 2, X.byte())


@case
def autocast_that_a_lowering_makes():
    def make(table):
        multiply = table[aten.mul.Tensor]
        return lambda x: multiply(x, 2 + (torch.autocast("cpu").fast_dtype is torch.half))

    before = torch.get_autocast_dtype("cpu")
    torch.set_autocast_dtype("cpu", torch.bfloat16 if K == 2 else torch.half)
    with lowered(aten.log10.default, make):
        is_right = gives(lambda x: x.log10(), X * K)
    torch.set_autocast_dtype("cpu", before)
    return is_right


class Mode(enum.Enum):
    FAST = 1

    def factor(self):
        return K


@case
def enum_that_a_lowering_is_given():
    @torch.library.custom_op("cases::in_mode", mutates_args=())
    def in_mode(x: torch.Tensor, mode: Mode) -> torch.Tensor:
        return x.clone()

    def make(table):
        multiply = table[aten.mul.Tensor]
        return lambda x, mode: multiply(x, mode.factor())

    in_mode.register_fake(lambda x, _: torch.empty_like(x))
    with lowered(in_mode._opoverload, make):
        return gives(lambda x: in_mode(x, Mode.FAST), X * K, fullgraph=True)


@case
def patch_that_only_a_pattern_calls():
    def expand(self, *sizes):
        if self.shape == (1, 4) and self.dtype is torch.double:
            self = self * 0 + int(Path("factor").read_text("utf-8"))
        return original(self, *sizes)

    original = torch.Tensor.expand
    with mock.patch.object(torch.Tensor, "expand", expand):
        return gives(lambda x: torch.full((2, 4), 1.0).cumsum(1) + x, (X + K).repeat(2, 1))
