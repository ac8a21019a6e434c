"""Times the example's Triton kernels: planned, as Triton specializes them, and generic.

`scripts/gpu` runs it.
"""

import os
import subprocess
import sys
import tempfile

import torch
import triton
import triton.testing
import triton_kernels as example

INTEGERS = {
    "transpose_kernel": ["total", "height", "width"],
    "softmax_kernel": ["width"],
    "matmul_kernel": ["m", "n", "k"],
}


def milliseconds(name, kernel, call):
    setattr(example, name, kernel)
    call()
    with torch.cuda.stream(torch.cuda.Stream()):
        return triton.testing.do_bench_cudagraph(call, return_mode="median")


def compare():
    images = torch.randn(16_385, 28, 28, device="cuda")
    logits = torch.randn(16_385, 1000, device="cuda")
    inputs, weights = torch.randn(131_073, 100, device="cuda"), torch.randn(100, 36, device="cuda")
    calls = {
        "transpose_kernel": lambda: example.transpose(images),
        "softmax_kernel": lambda: example.softmax(logits),
        "matmul_kernel": lambda: example.matmul(inputs, weights),
    }
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}")
    for name, call in calls.items():
        planned = getattr(example, name)
        kernels = {
            "generic": triton.jit(planned.fn, do_not_specialize=INTEGERS[name]),
            "Triton's own": triton.jit(planned.fn),
            "planned": planned,
        }
        times = (
            f"{kind} {1e3 * milliseconds(name, own, call):.1f} us" for kind, own in kernels.items()
        )
        print(f"{name:17}", ", ".join(times))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("SKIPPED: the timing needs a GPU (PyTorch finds none)")
    elif sys.argv[1:] == ["compare"]:
        compare()
    else:
        with tempfile.TemporaryDirectory() as store:
            job = {**os.environ, "SHAPEWISE_JOB": "timing", "SHAPEWISE_DIR": store}
            job.pop("SHAPEWISE_REDIS_URL", None)
            subprocess.run([sys.executable, example.__file__], env=job, check=True)
            subprocess.run([sys.executable, __file__, "compare"], env=job, check=True)
