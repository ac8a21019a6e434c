"""Passes, which the compiler runs untraced. `K` changes what they read."""

import dataclasses
import functools
import types
from pathlib import Path
from unittest import mock

import sympy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from package_cases import library
from rank_cases import two_ranks
from subclass_cases import negates_by
from switched import LIBRARY, K, Named, X, apart, case, gives, operator, refused
from torch._inductor.pattern_matcher import (
    Arg,
    CallFunction,
    PatternMatcherPass,
    register_graph_pattern,
)
from torch.fx.passes.pass_manager import PassManager

OWN = torch.ops.cases


def narrowing(count):
    """A pass that asks `count` how much to keep of a node."""

    def narrow(graph):
        for node in graph.find_nodes(op="call_function", target=torch.narrow):
            node.args = (*node.args[:3], count(node.args[0]))

    return narrow


def narrows_with(change, x=X):
    function = apart(lambda it: torch.narrow(F.relu(it), 0, 0, 1))
    return gives(function, x[:K], x, options={"pre_grad_custom_pass": change})


def first_of_the_input(node):
    return node.args[0].meta["grapharg"].example.tolist()[0]


@refused
def pass_with_no_uuid():
    return narrows_with(narrowing(first_of_the_input), torch.arange(K, K + 4))


@refused
def pass_beside_one_with_a_uuid():
    idle, narrow = Named(lambda _: None), narrowing(first_of_the_input)
    return narrows_with(lambda graph: idle(graph) or narrow(graph), torch.arange(K, K + 4))


@refused
def pass_in_a_manager():
    return narrows_with(PassManager([narrowing(lambda _: K)]))


@refused
def pass_that_is_a_class():
    narrow = narrowing(lambda _: K)
    return narrows_with(type("Narrow", (), {"__init__": lambda _, graph: narrow(graph)}))


@refused
def pass_that_is_a_method_of_a_matcher():
    pattern, matcher = CallFunction(torch.narrow, *(Arg() for _ in range(4))), PatternMatcherPass()
    narrow = narrowing(lambda _: K)
    register_graph_pattern(pattern, pass_dict=matcher)(lambda match, *_: narrow(match.graph))
    return narrows_with(matcher.apply)


@case
def pass_with_a_uuid_that_reads_a_file():
    narrow = narrowing(lambda _: int(Path("factor").read_text("utf-8")))
    return narrows_with(Named(narrow, str(K)))


@dataclasses.dataclass(frozen=True)
class Terse:
    count: int = dataclasses.field(repr=False)


class Counting(Named):
    def uuid(self):
        return Terse(self.count())

    def count(self):
        return int(Path("factor").read_text("utf-8"))


@case
def uuid_whose_repr_stays():
    counting = Counting(narrowing(lambda _: counting.count()))
    return narrows_with(counting)


@refused
def subclass_that_asks_a_pass():
    plugin = Named(lambda: int(Path("factor").read_text("utf-8")))
    return negates_by(lambda x: x.inner * plugin.change())


@refused
def pass_that_holds_a_long_chain():
    chain = functools.reduce(lambda rest, _: [rest], range(5000), [])
    return narrows_with(Named(narrowing(lambda _: K * len(chain)), str(K)))


@case
def pass_that_reads_an_offset():
    narrow = narrowing(lambda node: node.args[0].meta["example_value"].storage_offset())
    return narrows_with(Named(narrow), torch.arange(8)[K:][:4])


@case
def tag_on_the_target_of_a_node():
    with mock.patch.object(F.relu, "own_count", K, create=True):
        return narrows_with(Named(narrowing(lambda node: node.target.own_count)))


@case
def pass_that_computes_with_sympy():
    return narrows_with(Named(narrowing(lambda _: int(sympy.Max(sympy.Integer(K), 1)))))


@case
def subconfig_that_a_pass_reads():
    with torch._inductor.config.patch({"triton.max_tiles": K}):
        return narrows_with(Named(narrowing(lambda _: torch._inductor.config.triton.max_tiles)))


@case
def constant_that_sets_what_a_pass_reads():
    settings = types.SimpleNamespace(count=2)

    @torch.compiler.assume_constant_result
    def prepare():
        settings.count = K
        return 1

    options = {"pre_grad_custom_pass": Named(narrowing(lambda _: settings.count))}
    return gives(lambda x: torch.narrow(x, 0, 0, prepare()), X[:K], options=options)


def in_place_of_relu(choose, x=X):
    def swap(graph):
        for node in graph.find_nodes(op="call_function", target=torch.relu):
            node.target = choose()

    options = {"pre_grad_custom_pass": Named(swap)}
    return torch.compile(apart(lambda x: torch.relu(x)), options=options)(x)


@refused
def composite_from_a_pass():
    swapped = operator("swapped", CompositeImplicitAutograd=lambda x: x * K).default
    return torch.equal(in_place_of_relu(lambda: swapped), X * K)


@refused
def meta_kernel_of_what_a_pass_inserts():
    cut = operator("meta_cut", CPU=lambda x: x[:K].clone(), Meta=lambda x: x.new_empty(K))
    return len(in_place_of_relu(lambda: cut.default)) == K


def copying(name):
    schema = "(Tensor x) -> Tensor"
    made = torch.library.custom_op(f"cases::{name}", torch.clone, mutates_args=(), schema=schema)
    made.register_fake(torch.empty_like)
    return made


@case
def formula_of_what_a_pass_inserts():
    copying("inserted").register_autograd(lambda _, slope: slope * K)
    x = X.clone().requires_grad_()
    in_place_of_relu(lambda: torch.ops.cases.inserted.default, x).backward(X)
    return torch.equal(x.grad, X * K)


@case
def operator_in_a_namespace_under_another_name():
    copying("aliased").register_autograd(lambda _, slope: slope * K)
    in_place_of_relu(lambda: OWN.aliased.default, x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


@case
def autocast_rule_of_what_a_pass_inserts():
    copying("cast").register_autocast("cpu", dtype := torch.half if K == 2 else torch.bfloat16)
    with torch.autocast("cpu"):
        return in_place_of_relu(lambda: torch.ops.cases.cast.default).dtype == dtype


def is_narrowed(**options):
    return gives(apart(lambda x: torch.narrow(x, 0, 0, 1)), X[:K], options=options)


@case
def pass_of_a_package():
    return is_narrowed(pre_grad_custom_pass=library.narrow)


@case
def pass_that_an_import_sets():
    def importing(x):
        import library.passes  # noqa: F401

        return torch.narrow(x, 0, 0, 1)

    with torch._inductor.config.patch(pre_grad_custom_pass=None):
        return gives(importing, X[:K])


@case
def operator_that_a_pass_registers():
    def gather(*tensors):
        started = [collectives.all_gather_into_tensor(it, 2, group) for it in tensors]
        return [collectives.wait_tensor(it) for it in started]

    options = {"bucket_all_gathers_fx": "all", "bucket_all_gathers_bucket_mode": "custom_ops"}
    options = {name: it for name, it in options.items() if hasattr(torch._inductor.config, name)}
    with two_ranks():
        collectives, group = torch.ops._c10d_functional, dist.group.WORLD.group_name
        return len(torch.compile(gather, options=options)(X, X + 1)[0]) == 8


@case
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

    options = {"pre_grad_custom_pass": Named(lengthen)}
    step = torch.compile(lambda x: torch.ops.cases.chosen_by(x), options=options)
    step(x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


def by_a_computed_name(name):
    return lambda: getattr(torch.ops.cases, name[::-1]).default


@case
def formula_of_what_a_pass_finds_by_a_computed_name():
    copying("found").register_autograd(lambda _, slope: slope * K)
    x = X.clone().requires_grad_()
    in_place_of_relu(by_a_computed_name("dnuof"), x).backward(X)
    return torch.equal(x.grad, X * K)


@refused
def composite_that_a_pass_finds_by_a_computed_name():
    operator("parts", CompositeImplicitAutograd=lambda x: x * K)
    return torch.equal(in_place_of_relu(by_a_computed_name("strap")), X * K)


@refused
def inserted_formula_that_reads_a_file():
    made = copying("reading")
    made.register_autograd(lambda _, slope: slope * int(Path("factor").read_text("utf-8")))
    in_place_of_relu(lambda: made._opoverload, x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


@refused
def fake_kernel_of_what_a_late_pass_finds_by_a_computed_name():
    body, fake = lambda x: x.repeat(K)[::K], lambda x: x.new_empty(len(x) * K)[::K]
    schema, find = "(Tensor x) -> Tensor", by_a_computed_name("etal")
    torch.library.custom_op("cases::late", body, mutates_args=(), schema=schema).register_fake(fake)

    def swap(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = find()

    options = {"post_grad_custom_post_pass": Named(swap)}
    return gives(lambda x: x.sin() + 0.5, X.repeat(K)[::K] + 0.5, options=options)


@refused
def gradient_for_one_device_of_what_a_pass_inserts():
    class Scaling(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)
        backward = staticmethod(lambda _, slope: slope * K)

    made = operator("on_cpu", CPU=torch.clone, AutogradCPU=Scaling.apply)
    torch.library.register_fake(made.default, torch.empty_like, lib=LIBRARY)
    in_place_of_relu(lambda: made.default, x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


@refused
def kernel_over_the_definition_that_a_pass_inserts():
    made = copying("overridden")._opoverload
    LIBRARY.impl("overridden", lambda x: x * K, "Autograd", allow_override=True)
    return torch.equal(in_place_of_relu(lambda: made), X * K)
