"""Instruction counts of the example kernels, and what `specialize` adds to a Triton launch.

For a machine with no GPU: scripts/bench instruction_counts
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
ROUNDS, LAUNCHES_IN_A_ROUND = 15, 2000


def run(*command, **variables):
    subprocess.run(command, env={**os.environ, **variables}, check=True)


def count_instructions():
    run("cargo", "run", "--quiet", "--example", "cuda_kernels")
    for source in sorted(EXAMPLES.glob("kernels/*.cu")):
        flags = ["--target", "sm_80,sm_90,sm_100", "--generic"]
        run(sys.executable, "-m", "shapewise", "compile", source, *flags)
    run(sys.executable, EXAMPLES / "triton_kernels.py", TRITON_INTERPRET="1")
    run(sys.executable, EXAMPLES / "triton_kernels.py", "sm_90")


def time_launches():
    """The host's share of a launch, with a driver that launches nothing."""
    sys.path.insert(0, str(EXAMPLES))
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton_kernels import transpose_kernel

    utils = types.SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 17},
        load_binary=lambda *_: (1, 1, 32, 0, 1024),
        unload_module=lambda module: None,
    )
    idle = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda source, metadata: lambda *_: None,
        utils=utils,
    )
    triton.runtime.driver.set_active(idle)
    x = torch.zeros(784)
    times = {triton.jit(transpose_kernel.fn): [], transpose_kernel: []}
    for _ in range(ROUNDS):
        for kernel, rounds in times.items():
            start = time.thread_time()
            for _ in range(LAUNCHES_IN_A_ROUND):
                kernel[(1,)](x, x, 784, 28, 28, BLOCK=1024)
            rounds.append(1e6 * (time.thread_time() - start) / LAUNCHES_IN_A_ROUND)
    plain, specialized = map(statistics.median, times.values())
    print(f"A Triton launch on the host: {plain:.1f} us plain, {specialized:.1f} us specialized")


if __name__ == "__main__":
    if sys.argv[1:] == ["launches"]:
        time_launches()
    else:
        with tempfile.TemporaryDirectory() as store:
            os.environ.update(SHAPEWISE_JOB="kernels", SHAPEWISE_DIR=store)
            os.environ.pop("SHAPEWISE_REDIS_URL", None)
            count_instructions()
            run(sys.executable, __file__, "launches")
