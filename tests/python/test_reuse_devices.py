"""What stored code needs on a GPU. Those that are not marked `gpu` try its parts on the CPU."""

import pickle
import shutil
import types

import pytest
import torch
from harness import result, warnings

pytestmark = pytest.mark.needs_release("2.16")


def run(project, *arguments, **variables):
    done = project.run(*arguments, flags=["--reuse-code"], **variables)
    assert warnings(done) == []
    return result(done)


def test_the_current_device_is_a_setting(installed, monkeypatch):
    from shapewise.torch._features.stored_code import _private_uses, _surroundings

    # The modules of other tests reach into the compiler.
    monkeypatch.setattr(_private_uses, "require_harmless", lambda: None)

    def on(index):
        with monkeypatch.context() as patch:
            patch.setattr(torch.accelerator, "is_available", lambda: True)
            patch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cpu"))
            patch.setattr(torch.cpu, "is_initialized", lambda: True, raising=False)
            patch.setattr(torch.accelerator, "current_device_index", lambda: index)
            return _surroundings.settings({}, {}).items()

    assert {name for name, _ in on(0) ^ on(1)} == {"the current device"}


def test_only_code_with_cpp_needs_the_processor(installed):
    from shapewise.torch._pytorch import products

    def parts_of(source):
        graph = types.SimpleNamespace(source_code=source, guards_expr="", _time_taken_ns=1)
        parts = products.Parts({"key": pickle.dumps(graph)})
        parts.complete()
        return parts

    triton = "# kernel path: /cache/ab/cabc.py\nk = async_compile.triton('k', '')\n"
    triton += "async_compile.wait(globals())"
    assert not parts_of(triton).needs_processor and parts_of(triton).kernel_folders == {"ab"}
    assert parts_of(f"{triton}\nc = async_compile.cpp_pybinding([], '')").needs_processor


# A package that names the kernels of each graph as those for a GPU are named.
LIKE_A_GPU = """
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime.autotune_cache import AutotuneCache

stock = PythonWrapperCodegen.write_header
def write_header(self):
    stock(self)
    self.header.writeline("# kernel path: /cache/ab/cabc.py\\n# async_compile.triton(")
PythonWrapperCodegen.write_header = write_header
"""

NEW_HOST = """
import json, os, sys, torch, torch.distributed as dist, torch._dynamo
from unittest import mock
sys.path.append("site-packages")
from like_a_gpu import AutotuneCache
from torch._inductor.runtime.cache_dir_utils import cache_dir
from shapewise.torch._pytorch import libraries, patching, products, startup
import triton
from triton.runtime.build import compile_module_from_src

SOURCE = '''#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", "launches", -1};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&definition); }'''
is_first = sys.argv[1] == "first"
assert patching.turn_on(patching.Feature.STORED_LAUNCHERS)
if is_first:
    compile_module_from_src(SOURCE, "launcher")

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
with mock.patch.object(dist.distributed_c10d, "_add_ephemeral_timeout_for_all_pgs") as extend:
    torch.compile(lambda x: x.t())(torch.ones(4, 8))
tunings = AutotuneCache.create({}, os.path.join(cache_dir(), "ab", "cabc.py"), "configs")
if is_first:
    tunings.save(triton.Config({"XBLOCK": 128}), 1000)
print(json.dumps({
    "traced": torch._dynamo.utils.counters["stats"]["unique_graphs"],
    "launcher": compile_module_from_src(SOURCE, "launcher").__doc__,
    "block": tunings._read()["XBLOCK"],
    "extensions": [it.args[0].total_seconds() > 0 for it in extend.call_args_list],
}))
"""


@pytest.mark.slow
def test_a_new_host_gets_launchers_and_tunings_and_waits_longer_for_ranks(project, tmp_path):
    def on(host, **variables):
        caches = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / host, "TRITON_CACHE_DIR": tmp_path / host}
        return run(project, "job.py", host, TORCHINDUCTOR_VEC_ISA_OK=0, **caches, **variables)

    project.write("job.py", NEW_HOST)
    project.write("site-packages/like_a_gpu.py", LIKE_A_GPU)
    assert on("first")["traced"] == 1
    expected = {"traced": 0, "launcher": "launches", "block": 128, "extensions": [True]}
    assert on("second", CC=tmp_path / "absent") == expected


ON_A_GPU = """
import json, sys, torch
from torch._dynamo.utils import counters

torch.cuda.set_device(int(sys.argv[1]))
torch.manual_seed(0)
q = torch.randn(2, 4, 128, 64, device="cuda", dtype=torch.bfloat16)
attend = torch.nn.functional.scaled_dot_product_attention
functions = [
    lambda q: attend(q, q, q),
    lambda q: (attend(q, q, q) * 2).float().softmax(-1).sum(0),
    lambda q: q + torch.ones(64, device="cuda"),
]
for function in functions:
    compiled = torch.compile(function, options={"max_autotune_pointwise": True})
    torch.testing.assert_close(compiled(q), function(q), atol=2e-2, rtol=2e-2)
made = torch.compile(lambda x: x.to("cuda") * 2)(torch.ones(4))
print(json.dumps({
    "traced": counters["stats"]["unique_graphs"],
    "timed": sum(it for name, it in counters["inductor"].items() if "benchmarking" in name),
    "device": made.device.index,
}))
"""


def needs_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPU{'s' * (count > 1)}")


@pytest.mark.gpu
def test_a_gpu_host_with_no_compiler_and_other_threads_traces_and_times_nothing(project, tmp_path):
    needs_gpus(1)
    project.write("job.py", ON_A_GPU)
    first = run(project, "job.py", 0, OMP_NUM_THREADS=1, TRITON_CACHE_DIR=tmp_path / "triton")
    assert first["traced"] == 4 and first["timed"]
    for folder in ("inductor", "triton"):
        shutil.rmtree(tmp_path / folder)
    absent = {"CC": tmp_path / "absent", "CXX": tmp_path / "absent"}
    second = run(
        project, "job.py", 0, OMP_NUM_THREADS=2, TRITON_CACHE_DIR=tmp_path / "triton", **absent
    )
    assert second == {"traced": 0, "timed": 0, "device": 0}


@pytest.mark.gpu
def test_code_runs_on_the_current_gpu(project):
    needs_gpus(2)
    project.write("job.py", ON_A_GPU)
    assert [run(project, "job.py", index)["device"] for index in (0, 1, 0)] == [0, 1, 0]


ON_ANY_GPU = """
import json, sys, torch
from torch._dynamo.utils import counters

torch.compiler.config.compile_on_one_rank = True
torch.cuda.set_device(int(sys.argv[1]))
made = torch.compile(lambda x: x * 2)(torch.ones(4, device="cuda"))
print(json.dumps([made.device.index, counters["inductor"]["fxgraph_cache_miss"]]))
"""


@pytest.mark.gpu
def test_code_that_names_no_device_is_built_once_for_all(project, tmp_path):
    needs_gpus(2)
    project.write("job.py", ON_ANY_GPU)
    for index, built in [(0, 1), (1, 0)]:
        cache = tmp_path / f"host-{index}"
        assert run(project, "job.py", index, TORCHINDUCTOR_CACHE_DIR=cache) == [index, built]


WITH_A_KERNEL = """
import json, sys, torch, triton, triton.language as tl
from torch._dynamo.utils import counters

FACTOR = tl.constexpr(int(sys.argv[1]))

@triton.jit
def scale(x, out):
    tl.store(out + tl.arange(0, 4), FACTOR * tl.load(x + tl.arange(0, 4)))

@torch.compile
def launch(x):
    out = torch.empty_like(x)
    scale[(1,)](x, out)
    return out.sum()

total = launch(torch.ones(4, device="cuda")).item()
print(json.dumps([total, counters["stats"]["unique_graphs"]]))
"""


@pytest.mark.gpu
def test_a_triton_kernel_is_loaded_until_what_it_names_changes(project):
    needs_gpus(1)
    project.write("job.py", WITH_A_KERNEL)
    assert [run(project, "job.py", it) for it in (2, 2, 3)] == [[8, 1], [8, 0], [12, 1]]
