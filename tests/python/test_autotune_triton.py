"""`shapewise.autotune` on Triton kernels: compiled with no GPU, and run by the interpreter."""

import runpy
import textwrap

import pytest
from harness import result

KERNEL = """
    import json, os, sys
    import triton
    import triton.language as tl
    import shapewise

    print("the main module ran", file=sys.stderr)
    FACTOR = tl.constexpr(2)

    @triton.jit
    def scaled(values):
        return values * FACTOR

    CONFIGS = [triton.Config({"BLOCK": block}, num_warps=2) for block in (64, 100, 256)]

    @shapewise.autotune([*CONFIGS, {"BLOCK": 128, "num_warps": 4}], key=["n"])
    @triton.heuristics({"EVEN": lambda named: named["n"] % named["BLOCK"] == 0})
    @triton.jit
    def twice(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + at, scaled(tl.load(x + at, at < n)), at < n)
"""
LAUNCH = """
    import torch

    x = torch.arange(1000.0, device=sys.argv[1])
    twice[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](x, 1000)
    torch.library.wrap_triton(twice)[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](x, 1000)
    assert torch.equal(x.cpu(), torch.arange(1000.0) * 4)
    print(json.dumps([[list(sweep.timings), list(sweep.failures)] for sweep in twice.sweeps]))
"""


@pytest.mark.oldest
def test_configs_compile_in_parallel_workers_with_no_gpu(project, tmp_path):
    project.write(
        "compile.py",
        KERNEL
        + """
    from pathlib import Path
    import torch
    from triton.runtime import driver
    from triton.backends.compiler import GPUTarget
    from shapewise._autotune._worker import _NoGpu

    x = torch.zeros(1001, dtype=torch.bfloat16)[1:]
    outcomes = twice.compile_configs("sm_90", x, 1000)
    assert twice.compile_configs("sm_90", tl.bfloat16, 1000)[0][:4] == outcomes[0][:4]
    everyone = [path.read_text() for path in Path("/proc/self/task").glob("*/children")]

    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    driver.set_active(_NoGpu(GPUTarget("cuda", 90, 32)))
    own = twice.fn.run(x, 1000, BLOCK=64, num_warps=2, grid=(1,), warmup=True)
    print(json.dumps({
        "outcomes": [one[:4].hex() if isinstance(one, bytes) else str(one) for one in outcomes],
        "distinct": len(set(outcomes)),
        "workers": len(" ".join(everyone).split()),
        "found": hits == [True] and own.kernel == outcomes[0],
    }))
""",
    )
    done = project.stock("compile.py", TRITON_CACHE_DIR=tmp_path, SHAPEWISE_AUTOTUNE_WORKERS=2)
    report = result(done)
    invalid = report["outcomes"].pop(1)
    assert "power of 2" in invalid
    assert report == {
        "outcomes": [b"\x7fELF".hex()] * 3,
        "distinct": 4,
        "workers": 2,
        "found": True,
    }
    assert done.stderr.count("the main module ran") == 1


def check_launch(project, device, **variables):
    project.write("launch.py", KERNEL + LAUNCH)
    first, second = (
        result(project.stock("launch.py", device, SHAPEWISE_JOB="job", **variables))
        for _ in range(2)
    )
    assert (first, second) == ([[[0, 2, 3], [1]]], [])


def test_a_kernel_is_tuned_once_under_the_interpreter(project):
    check_launch(project, "cpu", TRITON_INTERPRET=1)


@pytest.mark.gpu
def test_a_kernel_is_tuned_once_on_a_gpu(project):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    check_launch(project, "cuda")


ON_A_GPU = """
    import torch
    from torch.library import triton_op, wrap_triton

    def launch(kernel, x):
        y, n = x + 1, x.numel()
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](y, n)
        return y

    in_place = shapewise.autotune(CONFIGS[::2], key=["n"])(twice.fn)

    @triton_op("test::twice", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return launch(wrap_triton(in_place), x)

    x = torch.ones(1000, device="cuda")
    for _ in ("before a winner is stored", "after"):
        torch.compiler.reset()
        for function in (lambda x: launch(in_place, x), operator):
            assert torch.equal(torch.compile(function, fullgraph=True)(x), 4 * x)
        assert torch.equal(operator(x), 4 * x)

    @shapewise.autotune(
        [{"num_warps": 2}, {"num_warps": 4}],
        reference=lambda a, b, out: out.copy_(a.double() @ b.double()),
    )
    @triton.jit
    def product(a, b, out):
        at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at)))

    product[(1,)](*torch.randn(3, 64, 64, device="cuda"))

    # There is room for one copy of it, and not for two.
    torch.cuda.empty_cache()
    large = torch.ones(1 << 26, device="cuda")
    torch.cuda.set_per_process_memory_fraction(2.6 * large.nbytes / torch.cuda.mem_get_info()[1])
    in_place[lambda meta: (triton.cdiv(1 << 26, meta["BLOCK"]),)](large, 1 << 26)
    print(json.dumps([product.sweeps[0].failures, len(in_place.sweeps), large[-1].item()]))
"""


@pytest.mark.gpu
def test_inductor_tf32_and_scarce_memory_on_a_gpu(project):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    project.write("gpu.py", KERNEL + ON_A_GPU)
    assert result(project.stock("gpu.py", SHAPEWISE_JOB="job")) == [{}, 2, 2.0]


def test_a_configs_hook_shapes_the_descriptor_that_is_compiled_for(project, tmp_path):
    project.write(
        "tiles.py",
        """
        import json, torch, triton, shapewise
        import triton.language as tl
        from triton.tools.tensor_descriptor import TensorDescriptor

        def set_block(named):
            named["tiles"].block_shape = [named["BLOCK"]]
            named["tiles"].base.zero_()

        @shapewise.autotune([triton.Config({"BLOCK": b}, pre_hook=set_block) for b in (32, 64)])
        @triton.jit
        def fill(tiles, BLOCK: tl.constexpr):
            tiles.store([0], tl.full([BLOCK], 1.0, tl.float32))

        tiles = TensorDescriptor.from_tensor(torch.ones(64), [16])
        outcomes = fill.compile_configs("sm_90", tiles)
        assert tiles.block_shape == [16] and tiles.base.all()
        print(json.dumps([isinstance(one, bytes) or str(one) for one in outcomes]))
        """,
    )
    assert result(project.stock("tiles.py", TRITON_CACHE_DIR=tmp_path)) == [True, True]


def test_winners_outlast_added_lines_but_not_an_edited_callee_or_constant(tmp_path):
    def source(text):
        path = tmp_path / f"kernel{len(list(tmp_path.iterdir()))}.py"
        path.write_text(textwrap.dedent(text))
        return runpy.run_path(path)["twice"]._source()

    assert source(KERNEL) == source("\n\n" + KERNEL)
    edits = [("values * FACTOR", "values + FACTOR"), ("constexpr(2)", "constexpr(3)"), ("", "")]
    assert len({source(KERNEL.replace(*edit)) for edit in edits}) == 3
