"""A transpose, a softmax and a matmul in Triton, specialized from their job's traffic.

export SHAPEWISE_JOB=triton-example
TRITON_INTERPRET=1 python examples/triton_kernels.py    # with a GPU, leave the variable out
python examples/triton_kernels.py sm_90                 # compiles the plan; needs no GPU
shapewise plan
"""

import re
import sys

import torch
import triton
import triton.language as tl

import shapewise


@shapewise.triton.specialize
@triton.jit
def transpose_kernel(source, target, total, height, width, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column, row, matrix = index % width, index // width % height, index // (width * height)
    values = tl.load(source + index, mask=index < total)
    tl.store(target + (matrix * width + column) * height + row, values, mask=index < total)


@shapewise.triton.specialize
@triton.jit
def softmax_kernel(source, target, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * width + columns
    row = tl.load(source + offsets, mask=columns < width, other=-float("inf"))
    powers = tl.exp(row - tl.max(row, axis=0))
    tl.store(target + offsets, powers / tl.sum(powers, axis=0), mask=columns < width)


def matmul_metrics(grid, kernel, args):
    m, n, k = args["m"], args["n"], args["k"]
    return {"flops": 2 * m * n * k, "bytes": 4 * (m * k + k * n + m * n)}


@shapewise.triton.specialize
@triton.jit(launch_metadata=matmul_metrics)
def matmul_kernel(a, b, c, m, n, k, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        steps = start + tl.arange(0, TILE)
        across, down = steps[None, :], steps[:, None]
        left = tl.load(a + rows * k + across, mask=(rows < m) & (across < k), other=0.0)
        right = tl.load(b + down * n + columns, mask=(down < k) & (columns < n), other=0.0)
        total += tl.dot(left, right, input_precision="ieee")
    tl.store(c + rows * n + columns, total, mask=(rows < m) & (columns < n))


def transpose(x):
    batch, height, width = x.shape
    out = x.new_empty(batch, width, height)
    transpose_kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), height, width, BLOCK=1024)
    return out


def softmax(x):
    rows, width = x.shape
    out = torch.empty_like(x)
    softmax_kernel[(rows,)](x, out, width, BLOCK=triton.next_power_of_2(width))
    return out


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    matmul_kernel[(triton.cdiv(m, 32), triton.cdiv(n, 32))](a, b, out, m, n, k, TILE=32)
    return out


def run_job():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = torch.randn(100, 36, device=device)
    for batch in (1, 3, 16, 5):
        images = torch.randn(batch, 28, 28, device=device)
        logits = torch.randn(batch, 1000, device=device)
        inputs = torch.randn(batch, 100, device=device)
        torch.testing.assert_close(transpose(images), images.mT)
        torch.testing.assert_close(softmax(logits), logits.softmax(1))
        torch.testing.assert_close(matmul(inputs, weights), inputs @ weights, atol=1e-4, rtol=1e-4)
    print("The three kernels agree with PyTorch.")


def compile_ahead(target):
    for kernel in (transpose_kernel, softmax_kernel, matmul_kernel):
        planned, *_, generic = kernel.precompile(target)
        for label, compiled in (("planned", planned), ("generic", generic)):
            print(f"{compiled.name:17} {label}  {describe(compiled)}")


def describe(compiled):
    if "ptx" not in compiled.asm:
        return f"{len(compiled.kernel)} bytes"
    instructions = re.findall(r"^[-\w:]+\t(?!NOP).*;$", compiled.asm["sass"], re.MULTILINE)
    is_wide = re.search(r"ld\.global\.v4|cp\.async\.cg", compiled.asm["ptx"])
    return f"{len(instructions):4} instructions, {'vector' if is_wide else 'scalar'} loads"


if __name__ == "__main__":
    compile_ahead(sys.argv[1]) if len(sys.argv) > 1 else run_job()
