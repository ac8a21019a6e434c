"""Tuned and specialized kernels go wherever Triton's own do.

Triton compiles for real. The driver then does on the CPU what the kernel would.
"""

import time

import pytest
import torch
import triton
import triton.language as tl
import triton_driver
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.library import triton_op, wrap_triton

import shapewise
from shapewise import _process
from shapewise._autotune._triton import TunedKernel

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")

BLOCKS = (64, 128, 256)
CONFIGS = [triton.Config({"BLOCK": block}) for block in BLOCKS]


@pytest.fixture(autouse=True)
def driver(monkeypatch, tmp_path_factory):
    def effect(x, n, block, *_):
        time.sleep(0 if block == 128 else 0.003)
        x.data[:n] *= 2

    driver = triton_driver.install(monkeypatch, tmp_path_factory)
    driver.effect = effect
    monkeypatch.setenv("SHAPEWISE_AUTOTUNE_WARMUP", "0")
    # Starting workers would take seconds.
    monkeypatch.setattr(TunedKernel, "_job", lambda *_: None)
    # Without a GPU, Dynamo takes Triton for absent.
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)
    torch._dynamo.reset()
    return driver


def twice(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at, at < n), at < n)


def twice_if_even(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at, (at < n) | EVEN), at < n)


def tuned(configs=CONFIGS, kernel=None, **options):
    return shapewise.autotune(configs, key=["n"], **options)(kernel or triton.jit(twice))


def launcher(kernel, wrap=lambda kernel: kernel, **keywords):
    def launch(x):
        y, n = x + 1, x.numel()
        wrap(kernel)[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](y, n, **keywords)
        return y

    return launch


def traced_kernel(graph):
    (index,) = [it.kwargs["kernel_idx"] for it in graph.graph.nodes if "kernel_idx" in it.kwargs]
    return kernel_side_table.get_kernel(index)


def compiled_kernels(function, sizes, **options):
    """The kernel of each graph that these sizes take."""
    kernels = []
    torch._dynamo.reset()

    def backend(graph, inputs):
        kernels.append(traced_kernel(graph))
        return graph

    compiled = torch.compile(function, backend=backend, fullgraph=True, **options)
    for size in sizes:
        assert torch.equal(compiled(torch.ones(size)), torch.full([size], 4.0))
    return kernels


def blocks(kernel):
    return tuple(config.kwargs["BLOCK"] for config in kernel.configs)


KERNELS = {
    "tuned": lambda: (tuned(), {}),
    "dicts": lambda: (tuned([{"BLOCK": block} for block in BLOCKS]), {"num_warps": 2}),
    "specialized": lambda: (shapewise.triton.specialize(triton.jit(twice)), {"BLOCK": 64}),
    "above": lambda: (
        shapewise.triton.specialize(
            triton.autotune([triton.Config({"BLOCK": 64})], [])(triton.jit(twice))
        ),
        {},
    ),
    "both": lambda: (tuned(kernel=shapewise.triton.specialize(triton.jit(twice))), {}),
}


@pytest.mark.parametrize("kind", KERNELS)
def test_it_goes_wherever_tritons_own_kernels_go(kind, caplog):
    kernel, keywords = KERNELS[kind]()
    direct, wrapped = launcher(kernel, **keywords), launcher(kernel, wrap_triton, **keywords)

    @triton_op(f"shapewise_test::{kind}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return wrapped(x)

    x = torch.ones(1000)
    for function in (
        torch.compile(direct, backend="eager", fullgraph=True),
        torch.compile(operator, backend="aot_eager", fullgraph=True),
        torch.compile(direct, backend="aot_eager", fullgraph=True, dynamic=True),
        make_fx(wrapped, tracing_mode="symbolic")(x),
        wrapped,
        operator,
    ):
        assert torch.equal(function(x), 4 * x)
    assert not [record for record in caplog.records if record.name == "shapewise"]


@pytest.mark.oldest
def test_a_graph_gets_the_stored_winner_and_no_guard_for_it():
    (before,) = compiled_kernels(launcher(tuned()), [1000])
    # Inductor's trials must not double the tensor again and again.
    assert (blocks(before), before.restore_value) == (BLOCKS, ["x"])
    launcher(tuned())(torch.ones(3000))
    _process.session().flush()
    _process.start_afresh()

    kernel = tuned()
    static = compiled_kernels(launcher(kernel), [3000, 4000, 100], dynamic=False)
    assert list(map(blocks, static)) == [(128,), (128,), BLOCKS]
    (dynamic,) = compiled_kernels(launcher(kernel), [3000, 100, 70_000], dynamic=True)
    graph = make_fx(launcher(kernel, wrap_triton), tracing_mode="symbolic")(torch.ones(3000))
    assert blocks(dynamic) == blocks(traced_kernel(graph)) == (128,)


def test_pruning_and_heuristics_hold_for_every_size_that_a_graph_serves():
    def prune(configs, named, **_):
        return [config for config in configs if config.kwargs["BLOCK"] <= named["n"]]

    even = triton.heuristics({"EVEN": lambda named: named["n"] % named["BLOCK"] == 0})
    pruning = {
        "early_config_prune": prune,
        "perf_model": lambda n, BLOCK, **_: n / BLOCK,
        "top_k": 1,
    }
    kernel = tuned(kernel=even(triton.jit(twice_if_even)), prune_configs_by=pruning)
    kernels = compiled_kernels(launcher(kernel), [512, 1024, 1000, 128], dynamic=True)
    assert [[config.kwargs for config in own.configs] for own in kernels] == [
        [{"BLOCK": 256, "EVEN": True}],
        [{"BLOCK": 256, "EVEN": False}],
        [{"BLOCK": 128, "EVEN": True}],
    ]


@pytest.mark.filterwarnings("ignore:.*Dynamo")
def test_a_hook_is_a_graph_break_as_it_is_for_triton():
    hooked = []
    configs = [triton.Config({"BLOCK": it}, pre_hook=hooked.append) for it in BLOCKS]
    kernel = tuned(configs, shapewise.triton.specialize(triton.jit(twice)))
    x = torch.ones(1000)
    assert torch.equal(torch.compile(launcher(kernel), backend="eager")(x), 4 * x)
    assert hooked and kernel.best_config.kwargs == {"BLOCK": 128}


def product(a, b, out, PRECISION: tl.constexpr, STAGES: tl.constexpr):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision=PRECISION))


def check_product(precision=None, **options):
    def reference(a, b, out, PRECISION):
        out.copy_(a.double() @ b.double())

    configs = [{"STAGES": 1}, {"STAGES": 2}]
    tune = shapewise.autotune(configs, reference=reference, cache_results=False, **options)
    kernel = tune(triton.jit(product))
    a, b = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))
    kernel[(1,)](a, b, torch.zeros_like(a), precision)
    assert kernel.sweeps[0].failures == {}


def test_a_float32_dot_may_differ_from_the_reference_as_much_as_tf32_does(driver):
    def in_tf32(a, b, out, *_):
        a, b = ((it.view(torch.int32) & -(1 << 13)).view(torch.float32) for it in (a, b))
        out.copy_(a @ b)

    driver.effect = in_tf32
    check_product()
    error = r"largest relative error is \d\.\de-3, and `tolerance` is "
    with pytest.raises(shapewise.Error, match=error + "2e-4"):
        check_product("ieee")
    with pytest.raises(shapewise.Error, match=error + "1e-5"):
        check_product(tolerance=1e-5)
