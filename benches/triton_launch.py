"""What a Triton launch costs the host, with and without `shapewise.triton.specialize`.

    python benches/triton_launch.py [--gpu]

Triton's own launch path runs, down to a driver that launches nothing, or with `--gpu` the real one.
The two kernels take turns, and the lower quartiles are compared. It needs a release build.
"""

import os
import statistics
import sys
import time
import types

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import shapewise

ROUNDS, LAUNCHES = 200, 200
DEVICE = "cuda" if "--gpu" in sys.argv else "cpu"


class IdleDriver:
    utils = types.SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 17},
        load_binary=lambda *_: (1, 1, 32, 0, 1024),
        unload_module=lambda module: None,
    )

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def launcher_cls(self, source, metadata):
        return lambda *arguments: None


def scale(x, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at, at < n), at < n)


def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def strided(a, b, c, m, n, k, am, ak, bk, bn, cm, cn, alpha, M: tl.constexpr, N: tl.constexpr):
    tl.store(c + cm * cn, alpha * tl.load(a + am * ak) * tl.load(b + bk * bn), m + n > k)


X = torch.zeros(1024, device=DEVICE)
CASES = {
    scale: lambda kernel, n: kernel[(1,)](X, n, BLOCK=1024),
    add: lambda kernel, n: kernel[(1,)](X, X, X, n, BLOCK=1024),
    strided: lambda kernel, n: kernel[(1,)](
        X, X, X, n, 64, 32, 32, 1, 64, 1, 64, 1, 0.5, M=64, N=64, num_warps=8
    ),
}


def microseconds(launch, kernel):
    started = time.perf_counter()
    for step in range(LAUNCHES):
        launch(kernel, 16 + 16 * (step % 50))
    return (time.perf_counter() - started) / LAUNCHES * 1e6


def main():
    if DEVICE == "cpu":
        triton.runtime.driver.set_active(IdleDriver())
    print(f"Triton {triton.__version__}\n{'KERNEL':8} ARGUMENTS  TRITON   SPECIALIZE  RATIO")
    for function, launch in CASES.items():
        # The first run learns, and the second is timed.
        microseconds(launch, shapewise.triton.specialize(triton.jit(function)))
        kernels = [triton.jit(function), shapewise.triton.specialize(triton.jit(function))]
        rounds = [[microseconds(launch, kernel) for kernel in kernels] for _ in range(ROUNDS)]
        own, ours = (statistics.quantiles(times)[0] for times in zip(*rounds, strict=True))
        count = function.__code__.co_argcount
        print(f"{function.__name__:8} {count:9}  {own:4.1f} µs  {ours:7.1f} µs  {ours / own:5.2f}")


if __name__ == "__main__":
    # With no job, launches are counted all the same, and nothing is stored.
    os.environ.pop("SHAPEWISE_JOB", None)
    main()
