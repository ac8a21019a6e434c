"""Kernels that really run, under Triton's interpreter, and are compiled by another process."""

import shutil

import pytest
from harness import ROOT, result, warnings

KERNELS = """
    import os
    import triton
    import triton.language as tl
    import shapewise

    specialize = (lambda kernel: kernel) if "STOCK" in os.environ else shapewise.triton.specialize

    def metadata(grid, kernel, args):
        return {"bytes": 12 * args["n"], "flops32": args["out"].new_ones(args["n"]), "stream": 3}

    @specialize
    @triton.jit(launch_metadata=metadata)
    def add(x, y, out, n, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        mask = offsets < n
        tl.store(out + offsets, tl.load(x + offsets, mask) + tl.load(y + offsets, mask), mask)

    @triton.jit
    def double(x):
        return 2 * x

    @specialize
    @triton.jit
    def total(x, out, n, APPLY: tl.constexpr):
        values = tl.load(x + tl.arange(0, 64), tl.arange(0, 64) < n, other=0)
        tl.store(out, APPLY(values).sum() + tl.max(values))
"""

JOB = """
    import hashlib, json, sys, torch
    from kernels import add, double, total, triton

    def digest():
        torch.manual_seed(0)
        outputs = []
        for n in (1004, 36, 4100, 200):
            x, y, out, one = torch.randn(n), torch.randn(n), torch.zeros(n), torch.zeros(1)
            add[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, n, BLOCK=1024)
            total[(1,)](x, one, 36, double)
            assert torch.equal(out, x + y)
            outputs += [out, one]
        return hashlib.sha256(torch.cat(outputs).numpy().tobytes()).hexdigest()

    report = {"digest": digest()}
    if sys.argv[1:]:
        report["hashes"] = [own.hash for own in add.precompile("sm_90") + total.precompile("sm_90")]
        assert digest() == report["digest"]
    print(json.dumps(report))
"""

AHEAD = """
    import json, re
    from kernels import add, total

    compiled = add.precompile("sm_90")
    loads = [sorted(set(re.findall(r"ld\\.global\\S*", own.asm["ptx"]))) for own in compiled]
    hashes = [own.hash for own in compiled + total.precompile("sm_90")]
    print(json.dumps({"loads": loads, "hashes": hashes}))
"""


@pytest.fixture(autouse=True)
def triton_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


@pytest.mark.oldest
def test_a_profile_from_the_interpreter_keeps_results_and_gives_vector_loads(project, tmp_path):
    project.write("kernels.py", KERNELS)
    project.write("job.py", JOB)
    project.write("ahead.py", AHEAD)
    stock = result(project.stock("job.py", TRITON_INTERPRET=1, STOCK=1))
    done = project.stock("job.py", "compile", TRITON_INTERPRET=1, SHAPEWISE_JOB="job")
    assert result(done)["digest"] == stock["digest"] and not warnings(done)

    ahead = result(
        project.stock("ahead.py", SHAPEWISE_JOB="job", TRITON_CACHE_DIR=tmp_path / "new")
    )
    assert ahead["loads"] == [["ld.global.v4.b32"], ["ld.global.b32"]]
    assert ahead["hashes"] == result(done)["hashes"]

    plan = project.shapewise("plan", "--job", "job").stdout
    assert all(word in plan for word in ("add", "total", "bytes", "flops32"))
    assert "stream" not in plan


def test_forked_workers_save_their_own_launches(project):
    project.write("kernels.py", KERNELS)
    project.write(
        "job.py",
        """
        import multiprocessing, torch
        from kernels import double, total

        def launch(n):
            total[(1,)](torch.ones(64), torch.zeros(1), n, double)

        launch(32)
        worker = multiprocessing.get_context("fork").Process(target=launch, args=(48,))
        worker.start()
        worker.join()
        """,
    )
    project.stock("job.py", TRITON_INTERPRET=1, SHAPEWISE_JOB="job")
    program = "from kernels import total; print(total.precompile('sm_90')[0].src.signature['n'])"
    assert project.stock("-c", program, SHAPEWISE_JOB="job").stdout == "i32\n"


def run_example(project, **variables):
    shutil.copy(ROOT / "examples" / "triton_kernels.py", project.folder)
    done = project.stock("triton_kernels.py", SHAPEWISE_JOB="job", **variables)
    assert "agree with PyTorch" in done.stdout and not warnings(done)


@pytest.mark.slow
def test_the_example_runs_and_each_planned_kernel_is_shorter(project):
    run_example(project, TRITON_INTERPRET=1, CUDA_VISIBLE_DEVICES="")
    lines = project.stock("triton_kernels.py", "sm_90", SHAPEWISE_JOB="job").stdout.splitlines()
    rows = [line.split() for line in lines]
    assert [row[4] for row in rows] == ["vector", "scalar"] * 3
    assert all(
        int(ours[2]) < int(plain[2]) for ours, plain in zip(rows[::2], rows[1::2], strict=True)
    )


@pytest.mark.gpu
def test_the_example_agrees_with_pytorch_on_a_gpu_cold_and_warm(project):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    run_example(project)
    run_example(project)
