"""A symbol of ours is used only in listed ways, and only for a number that varies in a process."""

import functools
import inspect
import json
import math
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compiling import Graphs
from harness import newer_for
from outcomes import recompiles, why
from torch import nn, ones
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.utils.checkpoint import checkpoint

from shapewise import CodeId, FrameStateSizeEntry, Profile, Session

pytestmark = [pytest.mark.oldest, pytest.mark.usefixtures("installed")]


def restart(function, *calls, backend=None, **options):
    """Each graph's symbols, in a new run whose results must equal eager's."""
    torch._dynamo.reset()
    compiled = torch.compile(function, backend=(graphs := backend or Graphs()), **options)
    for call in calls:
        torch.testing.assert_close(compiled(*call), function(*call))
    return list(graphs)


def with_numbers(function, *numbers, x=None, **options):
    return restart(function, *((ones(9, 3) if x is None else x, n) for n in numbers), **options)


def layers(forward, indices):
    kind = type("Layer", (nn.Module,), {"forward": forward})
    modules = [kind() for _ in indices]
    for module, index in zip(modules, indices, strict=True):
        module.index = index
    return modules


def each_layer(modules, *arguments, **options):
    torch._dynamo.reset()
    graphs = Graphs()
    for module in modules:
        got = torch.compile(module, backend=graphs, **options)(*arguments)
        torch.testing.assert_close(got, module(*arguments))
    return list(graphs)


recomputed = functools.partial(checkpoint, use_reentrant=False)
LISTED = {
    "sizes": lambda x, n: x.new_ones(n, 2).view(-1)[: n + 1].repeat(n),
    "an index": lambda x, n: x[n] + x[-n:].sum(0),
    "a branch": lambda x, n: x + n if n > 1 and n != 100 else x,
    "arithmetic": lambda x, n: x * (max(n * 3 - 1, 2) // 2 + -n % 8 + n**2),
    "casts that hold it": lambda x, n: x * torch.tensor([n]).int()[0] * torch.tensor(n).half(),
    "a mask": lambda x, n: x[:, :1] * (torch.arange(9) < torch.tensor(n)).byte()[:, None],
    "positions": lambda x, n: (torch.arange(n) * 2).int() + (torch.arange(n) / n * 4.0).long(),
    "a mean's square": lambda x, n: (torch.zeros(3).add_(x.sum(0)) / n) ** 2,
    "steps": lambda x, n: torch.arange(n).float() * (1 / n),
    "rounding": lambda x, n: x[: math.ceil(n / 2)],
    "a scale": lambda x, n: x / math.sqrt(n) * n**-0.5,
    "containers": lambda x, n: F.pad(x, [0, *{"n": (n,)}.get("n")]),
    "a comparison of shapes": lambda x, n: x[:n] if x[:n].shape != (1, 3) else x,
}
UNLISTED = {
    "a square of a float that is made of it": lambda x, n: x / ((t := torch.tensor(n).float()) * t),
    "a power by keywords": lambda x, n: x / torch.pow(input=torch.tensor(n).float(), exponent=4),
    "a cast of a repeated range of one": lambda x, n: x * torch.arange(n, n + 1).expand(3).bool(),
    "a cast of a product with a constant mask": lambda x, n: x * ((ones(1) > 0) * n).bool(),
    "a cast by another tensor": lambda x, n: torch.tensor(n).expand_as(x).to(x > 0),
    "a cast of one of a tuple": lambda x, n: x * torch.full((2,), n).unbind()[0].bool(),
    "a cast of a view's base": lambda x, n: ((t := x.new_ones(3))[:].fill_(n), t.bool())[1],
    "a cast of a sum with nothing": lambda x, n: (x.long() * 0 + n).bool(),
    "a cast in a subgraph": lambda x, n: x * recomputed(lambda t: t.bool(), torch.tensor(n)),
    "a cast of a range of one": lambda x, n: x * torch.arange(n, n + 1).bool(),
    "a cast of the end of a range": lambda x, n: x + torch.arange(n)[-1].byte(),
    "a power of a float that is made of it": lambda x, n: x / torch.tensor(n).float() ** 4,
    "a product with a range of floats": lambda x, n: torch.arange(9).float() * n,
    "a bound on a mask": lambda x, n: (x > 0).clamp(max=n),
    "a cast to a truth": lambda x, n: x * torch.tensor(n).bool(),
    "a cast to a byte": lambda x, n: x + (x.new_ones(3).long() * n).byte(),
    "a cast of a fraction": lambda x, n: x + (torch.full((3,), n) * 0.5).long(),
    "a cast after a write": lambda x, n: x + x[0].long().fill_(n).char(),
    "a product in 32 bits": lambda x, n: x + torch.full((3,), n).int() * 2**30,
    "a power": lambda x, n: x / 2**n,
    "a shift": lambda x, n: x + (1000 >> n),
    "format": lambda x, n: x * {"k3": 10.0}.get("k{}".format(n), 1.0),  # noqa: UP032
    "an f-string": lambda x, n: x * len(f"{n:03d}|{n:03}"),
    "text of a container": lambda x, n: x * len(str([n])),
    "identity": lambda x, n: x * 10 if (n > 2) is True else x,
    "a mixed maximum": lambda x, n: x.long() * max(n, 2.5),
    "a maximum of a generator": lambda x, n: x.long() * max(it for it in (n, 2.5)),
    "a key": lambda x, n: x * {3: 10}.get(n, 1),
    "math": lambda x, n: x * math.gcd(n, 6),
    "a question about it": lambda x, n: x * statically_known_true(n > 2),
}


@pytest.mark.parametrize("name", newer_for(LISTED, "a comparison of shapes"))
def test_a_listed_use_keeps_the_symbol(name):
    with_numbers(LISTED[name], 3, 4)
    assert with_numbers(LISTED[name], 5, 3, 6) == [1]
    assert why()["pins"] == []


@pytest.mark.parametrize("name", UNLISTED)
def test_an_unlisted_use_pins_it(name):
    function = UNLISTED[name]
    learn_that_it_varies(function)
    assert with_numbers(function, 3, fullgraph=True) == [0]
    (pin,) = why()["pins"]
    assert (pin["source"], pin["line"]) == (
        "L['n']",
        f"{__file__}:{function.__code__.co_firstlineno}",
    )


def learn_that_it_varies(function):
    """With no compile under stock PyTorch's own symbol, which would find the pin, or fail."""
    with_numbers(function, 4)
    why()
    for id, _ in (session := Session()).profile().functions():
        compile = session.compile(id)
        for n in (4, 5):
            compile.observe("L['n']", FrameStateSizeEntry.scalar(n))
        compile.succeeded()
    session.flush()


# Older tracers fail on this with a constant too.
@pytest.mark.needs_release("2.14")
def test_a_division_by_zero_is_caught_as_in_python():
    def caught(x, n):
        try:
            return x * (12 // (n - 5))
        except ZeroDivisionError:
            return -x

    with_numbers(caught, 6, 7)
    assert with_numbers(caught, 5, fullgraph=True) == [0]
    assert with_numbers(caught, 8, 9) == [1]


@pytest.mark.parametrize(
    ("dtype", "inside", "outside"),
    [
        (torch.float16, 2048, 70_003),
        (torch.bfloat16, 256, 257),
        (torch.int64, 2**31 - 1, 2**63 - 1),
    ],
)
def test_a_value_is_a_symbol_only_where_its_dtype_holds_it(dtype, inside, outside):
    def forward(self, x):
        return x * self.index

    x = ones(2, dtype=dtype)
    assert each_layer(layers(forward, [1, 2, 3, 4, inside, outside]), x) == [0, 0, 0, 1, 0]
    assert "outside the range" in why()["pins"][0]["what"]
    assert each_layer(layers(forward, [outside, 7, inside]), x) == [0, 1]


def test_a_pin_is_remembered_and_stock_pytorchs_own_symbol_is_left_alone(project):
    def halved(x):
        return x / 2 ** x.size(1)

    calls = [(ones(shape),) for shape in [(2, 3), (4, 5), (6, 7)]]
    assert restart(halved, *calls) == [0, 2]
    with mock.patch("shapewise.torch._pytorch.symbols.restart") as restarts:
        assert restart(halved, *calls) == [1, 2]
    assert not restarts.called
    line = f"test_symbols.py:{inspect.getsourcelines(halved)[1] + 1}"
    (cause,) = [it for it in recompiles(why()) if it["kind"] == "pinned"]
    assert cause["line"].endswith(line) and "pass the result in a tensor" in cause["advice"]
    for command in ("why", "explain"):
        assert f"{line} uses it in a way" in " ".join(project.shapewise(command).stdout.split())

    listed = project.shapewise("export", "--format", "dynamic-sources", "--torch", "2.16")
    assert listed.stdout.strip() == r"L\['x'\]\Z:0" and "dimension 1 of L['x']" in listed.stderr
    (state,) = exported(project).values()
    assert [state.automatic_dynamic["L['x']"].is_size_dynamic(it) for it in (0, 1)] == [True, False]


def test_the_advice_for_a_pin_works():
    def halved(x, scale):
        return x / scale

    calls = [(ones(2, n), torch.tensor(2.0**n)) for n in (3, 5, 7)]
    assert [restart(halved, *calls) for _ in range(2)] == [[0, 1], [1]]


def exported(project):
    project.shapewise("export", "--format", "torch-pickle", "-o", "stock.pkl")
    return pickle.loads((project.folder / "stock.pkl").read_bytes())


def test_a_size_that_equals_a_pinned_one_is_pinned_too():
    def joined(x, y):
        return x * len(str(y.size(0))) + y

    restart(joined, (ones(3), ones(3)), (ones(4), ones(4)))
    assert restart(joined, (ones(12), ones(12))) == [0]


def scaled(x, n):
    return x * n


@pytest.mark.parametrize("values", [(3, 5, 7), (0.2, 0.5, 0.9)])
def test_a_number_that_differs_only_between_runs_stays_constant(project, values):
    for value in values:
        graphs = torch._dynamo.testing.EagerAndRecordGraphs()
        torch._dynamo.reset()
        torch.compile(scaled, backend=graphs)(ones(2), value)
        assert len(graphs.graphs[0].graph.find_nodes(op="placeholder")) == 1
    why()
    assert "fully dynamic" in project.shapewise("show").stdout
    assert "never varied inside one process" in project.shapewise("explain").stdout
    assert project.shapewise("export", "--format", "dynamic-sources").stdout.strip() == ""
    assert all("L['n']" not in it.automatic_dynamic for it in exported(project).values())


def test_a_number_that_has_varied_in_one_process_starts_as_a_symbol():
    assert [with_numbers(scaled, *run) for run in [(3,), (5,), (5, 7), (9,)]] == [
        [0],
        [0],
        [0, 1],
        [1],
    ]


@pytest.mark.parametrize("is_imported_first", [True, False])
def test_a_profile_that_does_not_record_the_difference_is_taken_as_it_stands(
    project, is_imported_first
):
    def is_symbol(value):
        session = Session("job")
        compile = session.compile(CodeId("f"))
        answer = compile.observe("n", FrameStateSizeEntry.scalar(value))
        compile.succeeded()
        session.finish()
        return answer.is_dynamic()

    old = Profile()
    for value in (3, 5):
        old.record(CodeId("f"), "n", FrameStateSizeEntry.scalar(value))
    (project.folder / "old.shapes").write_bytes(old.to_bytes())
    assert is_imported_first or not (is_symbol(3) or is_symbol(5))
    project.shapewise("import", "old.shapes")
    assert is_symbol(7) and is_symbol(7)


def test_each_layer_whose_index_is_pinned_gets_its_graph():
    modules = layers(lambda self, x: x / 2**self.index, range(33))
    for _ in range(2):
        assert each_layer(modules, ones(2), fullgraph=True) == [0] * 33


def test_where_stock_would_run_uncompiled_its_own_symbols_are_pinned_too():
    def forward(self, x, n):
        return x[self.index] * {"k3": 10.0}.get("k{}".format(n), 1.0)  # noqa: UP032

    modules = layers(lambda self, x, n: forward(self, x, n) if n else x[self.index], range(12))
    assert each_layer(modules, ones(12), 0) == [0, 0, 0, 1]
    compiled = torch.compile(modules[-1], backend=Graphs())
    assert [compiled(ones(12), n).item() for n in (2, 3, 4)] == [1, 10, 1]


@pytest.mark.needs_release("2.14")
@pytest.mark.slow
def test_stored_code_has_no_symbol_that_tracing_would_pin(project, quick_inductor):
    project.write(
        "job.py",
        """
        import sys, torch
        def named(x, n):
            return x[: {"k3": 1}.get("k{}".format(n), 2)]
        def wrapped(x, n):
            return x[: n * 2**20 % 7]
        for function in (named, wrapped):
            compiled = torch.compile(function)
            print(*(len(compiled(torch.ones(9), int(n))) for n in sys.argv[1:]))
        """,
    )
    variables = {"flags": ["--reuse-code"]}
    project.run("job.py", 4, 5, **variables)
    assert project.run("job.py", 3, **variables).stdout.split() == ["1", str(3 * 2**20 % 7)]
    record = json.loads(project.shapewise("why", "--job", "job", "--json").stdout)
    assert (record["compiles"], record["loaded"]) == (1, 1)
    assert "n is pinned here, and was stored as a symbol" in str(record["stored_code"])


UNGUARDED = {
    "backed_size_oblivious": "fx.experimental._config.backed_size_oblivious = True",
    "unbacked": "_dynamo.config.automatic_dynamic_shapes_mark_as = 'unbacked'",
    "deferred": "_dynamo.config.prefer_deferred_runtime_asserts_over_guards = True",
}


@pytest.mark.needs_release("2.14")
@pytest.mark.slow
@pytest.mark.parametrize("name", UNGUARDED)
def test_a_symbol_that_lacks_guards_serves_only_where_stock_has_it(project, quick_inductor, name):
    project.write(
        "job.py",
        f"""
        import sys, torch, torch._dynamo, torch.fx.experimental._config
        torch.{UNGUARDED[name]}
        @torch.compile
        def squeezed(x):
            return x.squeeze(0)
        @torch.compile
        def paired(x):
            try:
                return x.view(-1, 2)
            except RuntimeError:
                return x[:]
        for function, step in ((squeezed, 0), (paired, {4 * (name == "deferred")})):
            print(*(function(torch.ones(int(n) + step)).dim() for n in sys.argv[1:]))
        """,
    )
    variables = {"flags": ["--reuse-code"]}
    before = project.run("job.py", 4, 6, **variables).stdout
    assert project.run("job.py", 1, **variables).stdout.split() == ["0", "1"]
    assert project.run("job.py", 4, 6, **variables).stdout == before
    assert why("--job", "job")["compiles"] == 0


@pytest.mark.parametrize("ask", [guard_or_false, statically_known_true])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_bound_of_a_count_that_depends_on_data_is_not_lost(ask):
    def is_few(x):
        return x + 1, ask(x.nonzero().size(0) <= 8)

    for _ in range(2):
        torch._dynamo.reset()
        compiled = torch.compile(is_few, backend="eager", fullgraph=True)
        assert compiled(ones(4))[1]
        compiled(ones(5))


def test_ranks_that_must_compile_alike_decide_alike_whatever_their_values(monkeypatch):
    def scaled(x, n):
        return x[: x.size(0)] * n

    restart(scaled, (ones(3, dtype=torch.bfloat16), 3), (ones(4, dtype=torch.bfloat16), 4))
    monkeypatch.setattr("shapewise.torch._pytorch.switches.lockstep_setting", lambda _: "spmd")
    for n in (5, 500):
        assert restart(scaled, (ones(5, dtype=torch.bfloat16), n)) == [1]


def test_the_size_of_a_views_base_is_no_symbol_of_ours():
    def function(x):
        return x[2:], x[1:]._base.size(0)

    for size in (8, 9):
        restart(function, (ones(size)[:8],), backend="aot_eager")


def test_a_graph_that_saves_a_compile_does_not_hide_a_hook():
    model = nn.Sequential(nn.Identity())

    def function(x):
        return model(x) + 1

    restart(function, (ones(3),), (ones(4),))
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="eager")
    compiled(ones(3))
    model[0].register_forward_hook(lambda _, __, output: output * 5)
    assert compiled(ones(4)).tolist() == [6] * 4


def test_a_graph_that_layers_share_does_not_hide_the_hook_of_one():
    modules = layers(lambda self, x: self.inner(x) + self.index, range(6))
    for module in modules:
        module.inner = nn.Identity()
    modules[-1].inner.register_forward_hook(lambda _, __, output: output * 5)
    assert len(each_layer(modules, ones(3))) < len(modules)


CARRIED = """
import sys, torch

@torch.compile(backend="aot_eager")
def function(x):
    y = x + 1
    torch._dynamo.graph_break()
    return y * 10 if (y.size(0) > 2) is True else y

x = torch.zeros(int(sys.argv[1]))
if "marked" in sys.argv:
    torch._dynamo.mark_dynamic(x, 0)
first = function(x)[0].item()
if "marked" in sys.argv:
    torch._dynamo.mark_dynamic(x := torch.zeros(9), 0)
    with torch.compiler.set_stance("fail_on_recompile"):
        function(x)
print(int(first))
"""


@pytest.mark.slow
def test_a_size_of_ours_is_checked_after_a_graph_break_and_the_programs_own_is_kept(project):
    project.write("job.py", CARRIED)
    assert [project.run("job.py", size).stdout.strip() for size in (3, 4)] == ["10", "10"]
    project.run("job.py", 5, "marked")


def test_a_float16_reduction_has_a_symbol_only_while_its_count_is_finite():
    def pooled(x):
        return F.adaptive_avg_pool2d(x, 1)

    def image(side):
        return (ones(1, 1, side, side, dtype=torch.float16),)

    restart(pooled, image(8), image(9))
    assert (restart(pooled, image(10), image(255)), restart(pooled, image(256))) == ([2], [0])


@torch.compiler.allow_in_graph
def untraced(x):
    return x * 2 if type(x.shape[0]) is int else x


@torch.library.custom_op("shapewise_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda _, gradient: untraced(gradient))


@torch.library.custom_op("shapewise_tests::decomposed", mutates_args=())
def decomposed(x: torch.Tensor) -> torch.Tensor:
    return x * 2


decomposed.register_fake(torch.empty_like)
torch._decomp.register_decomposition(decomposed._opoverload)(lambda x: untraced(x))
rows = torch.compiler.assume_constant_result(lambda x: x.shape[0])


@pytest.mark.parametrize(
    ("function", "needs_grad", "symbols"),
    [
        (lambda x: untraced(x), False, 0),
        (lambda x: x * rows(x), False, 0),
        (lambda x: doubled(x), True, 0),
        (lambda x: doubled(x), False, 1),
        (lambda x: decomposed(x), False, 0),
    ],
)
def test_python_that_is_not_traced_gets_no_size_of_ours(function, needs_grad, symbols):
    calls = [(ones(n, requires_grad=needs_grad),) for n in (3, 4, 5)]
    restart(function, *calls[:2])
    assert restart(function, calls[2]) == [symbols]


def test_graphs_that_the_profile_saved_count_towards_stocks_limit():
    def named(x, mode, n):
        return x * len(mode) * {"k3": 10.0}.get("k{}".format(n), 1.0)  # noqa: UP032

    modes = [(ones(4), "m" * count, 2) for count in range(1, 8)]
    for _ in range(2):
        restart(named, (ones(3), "m", 2), *modes, (ones(4), "m", 3))


def test_under_cuda_graphs_a_modules_integer_gets_an_allowance_and_no_symbol():
    modules = layers(lambda self, x: x[self.index] * 2, range(12))
    with torch._inductor.config.patch({"triton.cudagraphs": True}):
        assert each_layer(modules, ones(12)) == [0] * 12
    assert [it["kind"] for it in why()["remedies"]] == ["allowance"]


def test_functions_behind_one_wrapper_get_an_allowance_while_they_live():
    def checked(function):
        return lambda *tensors: function(*tensors)

    def count(is_kept):
        torch._dynamo.reset()
        graphs, kept = Graphs(), []
        for n in range(12):
            kept[: 0 if is_kept else None] = [eval(f"lambda x: x + {n}")]
            assert torch.compile(checked(kept[0]), backend=graphs)(ones(1)).item() == n + 1
        return len(graphs)

    assert (count(is_kept=True), count(is_kept=False)) == (12, 8)
