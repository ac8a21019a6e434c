"""Stored code that fits stays in use until it has a successor, and what fails to load gets one."""

import pytest
from harness import result, warnings

pytestmark = [pytest.mark.needs_release("2.14"), pytest.mark.usefixtures("quick_inductor")]

# `torch._dynamo.reset()` begins a new run, so that one process can hold several.
RUNS = """
import contextlib, json, pickle, sys, torch, torch._inductor.compile_fx
from unittest import mock
from torch._dynamo.utils import counters
from shapewise.torch._features.stored_code import _successors
from shapewise.torch._pytorch import products

def restart(function, *shapes, **options):
    torch._dynamo.reset()
    counters.clear()
    compiled = torch.compile(function, **options)
    for shape in shapes or [(4, 8)]:
        x = torch.rand(shape)
        torch.testing.assert_close(compiled(x), function(x))
    return counters["stats"]["unique_graphs"]

def without_compiler():
    from torch._inductor.exc import InvalidCxxCompiler
    # Every build runs this. A patch of the compiler itself would be a miss.
    return mock.patch.object(
        torch._guards.TracingContext, "report_output_strides", side_effect=InvalidCxxCompiler()
    )
"""

UNLOADABLE = """
def spoiling(is_meant):
    stock = pickle.dumps
    def dumps(value, *args, **options):
        is_spoiled = is_meant(sys._getframe(1).f_code.co_filename, value)
        return b"cmissing_module\\nthing\\n." if is_spoiled else stock(value, *args, **options)
    return mock.patch.object(pickle, "dumps", dumps)

def breaking_its_source():
    stock = products.Parts.pack
    def pack(parts):
        graphs = {key: pickle.loads(it) for key, it in parts.graphs.items()}
        for graph in graphs.values():
            graph.source_code += "\\nimport missing_module"
            graph.cache_key += "broken"
        parts.graphs = {key: pickle.dumps(it) for key, it in graphs.items()}
        return stock(parts)
    return mock.patch.object(products.Parts, "pack", pack)

def second_level(graph, inputs):
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)

from torch._inductor.utils import fresh_cache
counts = []
for function, backend, spoil in [
    (lambda x: x[1:], "inductor", spoiling(lambda file, _: file.endswith("products.py"))),
    (lambda x: x[2:], "inductor", spoiling(lambda file, _: file.endswith("_stored_frame.py"))),
    (lambda x: x[3:], "inductor", breaking_its_source()),
    (lambda x: x[:2], second_level, breaking_its_source()),
]:
    with spoil, fresh_cache():
        restart(function, backend=backend)
    counts.append([])
    for _ in range(2):
        with fresh_cache():
            traced = restart(function, backend=backend)
            counts[-1].append([traced, counters["inductor"]["fxgraph_cache_miss"]])
print(json.dumps(counts))
"""


def run(project, text, *flags):
    project.write("job.py", RUNS + text)
    return project.run("job.py", flags=["--reuse-code", *flags])


@pytest.mark.slow
def test_a_blob_that_fails_to_load_is_replaced_by_the_next_compile(project):
    product, frame, source, second_level = result(run(project, UNLOADABLE))
    assert product == source == [[1, 1], [0, 0]]
    assert frame == [[1, 0], [0, 0]]
    assert second_level == [[1, 1], [1, 0]]


TURNED_DOWN = """
from shapewise.torch._features.stored_code._graph_code import GraphCode

def function(x):
    return x.t()

shapes, tries, pieces, stock = [(4, 8), (5, 9), (6, 7)], [], [], GraphCode.load
options = {"dynamic": True, "backend": "shapewise"}
assert restart(function, *shapes, **options) == 1

def load(self, this, function, nanos, retrace):
    pieces.append(retrace)
    return stock(self, this, function, nanos, retrace)

limit = torch._dynamo.config.patch(recompile_limit=1)
with mock.patch.object(GraphCode, "load", load):
    for setting in (contextlib.nullcontext(), limit):
        _successors._kept.clear()
        with setting:
            restart(function, *shapes, **options)
            assert restart(function, *shapes, **options) == 0
            # As a hot shape does when it is due for a trial.
            pieces[-1]()
            compiled, before = torch.compile(function, **options), len(pieces)
            with without_compiler() as compiler:
                for shape in shapes * 3:
                    assert torch.equal(compiled(x := torch.rand(shape)), x.t())
                    with contextlib.suppress(_successors.NoSuccessor):
                        pieces[-1]()
            tries.append([compiler.call_count, len(pieces) - before])
print(json.dumps(tries))
"""


@pytest.mark.slow
def test_a_frame_that_a_variant_retires_comes_back_if_it_cannot_be_compiled(project):
    done = run(project, TURNED_DOWN)
    assert result(done) == [[1, 1], [0, 1]]
    assert ["its stored code stays in use" in it for it in warnings(done)] == [True]


OUTDATED = """
import sys, time, torch
compiled = torch.compile(lambda x: (x * 2).sum(1), dynamic=True)
start = time.time()
assert compiled(torch.ones(2, 64)).tolist() == [128, 128]
large, end = torch.ones(100_000, 64), time.time() + (time.time() - start) * float(sys.argv[1])
while time.time() < end:
    compiled(large)
for rows in (3, 4, 5):
    assert compiled(torch.ones(rows, 64)).tolist() == [128] * rows
"""


@pytest.mark.slow
def test_code_with_a_poor_hint_serves_a_host_with_no_compiler(project, tmp_path):
    project.write("job.py", OUTDATED)
    options = {"flags": ["--reuse-code"]}
    project.run("job.py", 2.5, **options)
    slim = {"CXX": tmp_path / "absent", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "empty"}
    done = project.run("job.py", 0, **options, **slim)
    assert ["its stored code stays in use" in it for it in warnings(done)] == [True]
    assert "0 graphs compiled and 1 loaded" in done.stderr


HOT = """
import sys, torch
compiled = torch.compile(lambda x: x.unflatten(1, (-1, 4)).transpose(0, 1).sin(), dynamic=True)
x = torch.zeros(int(sys.argv[1]), 4096)
for _ in range(int(sys.argv[2])):
    assert not compiled(x).any()
"""


@pytest.mark.slow
def test_a_hot_shape_on_a_host_with_no_compiler_costs_one_trace(project, tmp_path):
    project.write("job.py", HOT)
    flags = ["--reuse-code", "--specialize", "--hot-after", "4"]
    options = {"flags": flags, "SHAPEWISE_LOG": "info"}
    project.run("job.py", 48, 1, **options)
    slim = {"CXX": tmp_path / "absent", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "empty"}
    done = project.run("job.py", 24, 300, **options, **slim)
    assert done.stderr.count("is traced") == done.stderr.count("its stored code stays in use") == 1


BAD_LIBRARY = """
import sys, torch, torch._dynamo
from shapewise.torch._pytorch import libraries
if "spoil" in sys.argv:
    stock = libraries.needed_by
    libraries.needed_by = lambda sources: dict.fromkeys(stock(sources), b"not a library")
assert torch.compile(lambda x: x * 2)(torch.ones(4)).tolist() == [2] * 4
"""


@pytest.mark.slow
def test_a_library_that_fails_to_load_is_replaced_by_the_host_that_builds_it(project, tmp_path):
    project.write("job.py", BAD_LIBRARY)
    options = {"flags": ["--reuse-code"]}
    project.run("job.py", "spoil", **options)
    project.run("job.py", **options)
    slim = {"CXX": tmp_path / "absent", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "empty"}
    assert "0 graphs compiled and 1 loaded" in project.run("job.py", **options, **slim).stderr
