"""Passes, which the compiler runs untraced. `K` changes what they read."""

import types
from operator import mul
from pathlib import Path
from unittest import mock

import sympy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from package_cases import library
from rank_cases import two_ranks
from switched import K, X, apart, case, gives, operator, refused
from torch._inductor.custom_graph_pass import CustomGraphPass


@refused
def composite_from_a_pass():
    swapped = operator("swapped", CompositeImplicitAutograd=lambda x: x * K).default

    def swap(graph):
        for node in graph.find_nodes(op="call_function", target=torch.neg):
            node.target = swapped

    return gives(lambda x: torch.neg(x), X * K, options={"pre_grad_custom_pass": swap})


@refused
def formula_of_what_a_pass_inserts():
    @torch.library.custom_op("cases::inserted", mutates_args=())
    def inserted(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    def swap(graph):
        for node in graph.find_nodes(op="call_function", target=torch.round):
            node.target = torch.ops.cases.inserted.default

    inserted.register_fake(torch.empty_like)
    inserted.register_autograd(lambda _, slope: slope * K)
    rounds = torch.compile(lambda x: torch.round(x), options={"pre_grad_custom_pass": swap})
    rounds(x := X.clone().requires_grad_()).backward(X)
    return torch.equal(x.grad, X * K)


@refused
def pass_that_reads_an_input():
    def narrow(graph):
        for node in graph.find_nodes(op="call_function", target=torch.narrow):
            node.args = (*node.args[:3], node.args[0].meta["grapharg"].example.tolist()[0])

    x, options = torch.arange(K, K + 4), {"pre_grad_custom_pass": narrow}
    return gives(lambda it: torch.narrow(it, 0, 0, 1), x[:K], x, options=options)


@case
def pass_with_a_uuid_that_reads_a_file():
    def narrow(_, graph):
        for node in graph.find_nodes(op="call_function", target=torch.narrow):
            node.args = (*node.args[:3], int(Path("factor").read_text("utf-8")))

    kind = type("Narrow", (CustomGraphPass,), {"__call__": narrow, "uuid": lambda _: str(K)})
    options = {"pre_grad_custom_pass": kind()}
    return gives(lambda it: torch.narrow(it, 0, 0, 1), X[:K], options=options)


@refused
def pass_beside_one_with_a_uuid():
    methods = {"__call__": lambda *_: None, "uuid": lambda _: "idle"}
    idle = type("Idle", (CustomGraphPass,), methods)()

    def narrow(graph):
        idle(graph)
        for node in graph.find_nodes(op="call_function", target=torch.narrow):
            node.args = (*node.args[:3], node.args[0].meta["grapharg"].example.tolist()[0])

    x, options = torch.arange(K, K + 4), {"pre_grad_custom_pass": narrow}
    return gives(lambda it: torch.narrow(it, 0, 0, 1), x[:K], x, options=options)


def narrows_by(count, x, **options):
    def narrow(graph):
        for node in graph.find_nodes(op="call_function", target=torch.narrow):
            node.args = (*node.args[:3], count(node.args[0].meta["example_value"]))

    function, passes = apart(lambda it: torch.narrow(it, 0, 0, 1)), {"pre_grad_custom_pass": narrow}
    return gives(function, x[:K], x, options=passes, **options)


@case
def pass_that_reads_an_offset():
    return narrows_by(lambda it: it.storage_offset(), torch.arange(8)[K:][:4])


@refused
def pass_that_reads_a_hint():
    return narrows_by(lambda it: it.shape[0].node.hint - 4, torch.arange(K + 4), dynamic=True)


@refused
def pass_that_draws_inside_a_function():
    return narrows_by(lambda _: int(F.dropout(torch.ones(K), 0.0).sum()), torch.arange(8))


@refused
def pass_that_draws_on_what_a_factory_makes():
    return narrows_by(lambda _: int(F.dropout(torch.logspace(0, 0, K), 0.0).sum()), torch.arange(8))


@refused
def pass_that_draws_by_a_functional_operator():
    draw = torch.ops.aten.normal_functional.default
    return narrows_by(lambda _: int(draw(torch.zeros(()), K, 0.0)), torch.arange(8))


def narrows_by_node(count):
    def narrow(graph):
        for node in graph.find_nodes(op="call_function", target=torch.narrow):
            node.args = (*node.args[:3], count(node.args[0]))

    function = apart(lambda it: torch.narrow(F.relu(it), 0, 0, 1))
    return gives(function, X[:K], options={"pre_grad_custom_pass": narrow})


@case
def tag_on_the_target_of_a_node():
    with mock.patch.object(F.relu, "own_count", K, create=True):
        return narrows_by_node(lambda node: node.target.own_count)


@refused
def object_that_is_put_on_nodes():
    options = type("Options", (), {"count": K})()
    with mock.patch.object(torch.fx.Node, "own_options", options, create=True):
        return narrows_by_node(lambda node: node.own_options.count)


@case
def pass_that_computes_with_sympy():
    return narrows_by(lambda _: int(sympy.Max(sympy.Integer(K), 1)), torch.arange(8))


@refused
def pass_that_fills_a_table():
    table = {}
    options = {"pre_grad_custom_pass": lambda _: table.update(count=K)}
    return gives(lambda x: x[1:], X[1:], options=options) and table == {"count": K}


@refused
def pass_that_asks_where_a_node_came_from():
    def narrow(graph):
        for node in graph.find_nodes(op="call_function", target=torch.narrow):
            node.args = (*node.args[:3], 2 + ("stack_trace" in node.meta) * (K - 2))

    return gives(
        lambda x: torch.narrow(x, 0, 0, 1), X[:K], options={"pre_grad_custom_pass": narrow}
    )


@refused
def pass_that_goes_through_a_nodes_notes():
    return narrows_by_node(lambda node: K * any(it.endswith("_trace") for it in node.meta))


@case
def pass_that_copies_a_nodes_notes():
    def count(node):
        node.meta.update(node.meta)
        node.meta = node.meta.copy()
        return K * ("example_value" in node.meta) * node.meta.get("absent", 1)

    return narrows_by_node(count)


@refused
def pass_that_calls_into_the_compiler():
    def count(example):
        return torch._functorch.partitioners._tensor_nbytes(example.numel(), torch.int8) - 4

    return narrows_by(count, torch.arange(K + 4))


@case
def constant_that_sets_what_a_pass_reads():
    settings = types.SimpleNamespace(count=2)

    @torch.compiler.assume_constant_result
    def prepare():
        settings.count = K
        return 1

    def narrow(graph):
        for node in graph.find_nodes(op="call_function", target=torch.narrow):
            node.args = (*node.args[:3], settings.count)

    options = {"pre_grad_custom_pass": narrow}
    return gives(lambda x: torch.narrow(x, 0, 0, prepare()), X[:K], options=options)


def is_narrowed(**options):
    return gives(apart(lambda x: torch.narrow(x, 0, 0, 1)), X[:K], options=options)


@case
def pass_of_a_package():
    return is_narrowed(pre_grad_custom_pass=library.narrow)


@refused
def pass_that_draws():
    def narrow(graph):
        for node in graph.find_nodes(op="call_function", target=torch.narrow):
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                node.args = (*node.args[:3], int(torch.randint(1, 1000, ())))

    torch.manual_seed(K)
    long = torch.arange(1000.0)
    expected = long[: torch.randint(1, 1000, ())]
    torch.manual_seed(K)
    options = {"pre_grad_custom_pass": narrow}
    return gives(lambda x: torch.narrow(x, 0, 0, 1), expected, long, options=options)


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
def subconfig_that_a_pass_reads():
    with torch._inductor.config.patch({"triton.max_tiles": K}):
        return narrows_by(lambda _: torch._inductor.config.triton.max_tiles, torch.arange(8))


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
