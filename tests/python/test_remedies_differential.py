"""Modules that use an integer or a weight's shape in many ways give eager's outputs and gradients
under remedies, at values that the profile has never seen."""

import copy
import os
import random

import pytest
import torch
from outcomes import why

# Each gives a tensor from `x`, which is 16 by 6, `self.n`, and `self.w`, which is `n` by 6 or so.
USES = {
    "index": "x[self.n]",
    "negative index": "x[self.n - 3]",
    "slice": "x[self.n :].sum(0) + x[: self.n].sum(0)",
    "step": "x[:: self.n + 1].sum(0)",
    "loop bound": "sum(x[i] * i for i in range(self.n)) + x[0]",
    "branch": "x[0] if self.n % 3 == 1 else x[1] * 2 if self.n > 6 else -x[2]",
    "truth": "x[0] if self.n else x[1]",
    "list index": "[x[0], x[1] * 2, x[2] * 3][self.n % 3]",
    "arithmetic": "x[0] * (self.n // 2 - self.n % 4 + (-self.n) // 3) / (self.n + 1)",
    "size": "torch.ones(self.n, 6).cumsum(0).sum(0) * x[0]",
    "text": "x[0] * len(f'{self.n}:{self.n:03d}')",
    "type": "x[0] * (2 if isinstance(self.n, int) else 3)",
    "counter": "self.count() * x[0]",
    "matmul": "(x @ self.w.t()).sum()",
    "squeeze": "self.w.squeeze(0).shape[0] * x[0] + self.w.squeeze(0).dim() + self.w.sum()",
    "broadcast": "(self.w * self.v[:, None]).sum(0) * x[0]",
    "shape index": "x[self.w.shape[0]] * self.w.sum()",
    "shape loop": "sum(self.w[i] * x[i] for i in range(self.w.shape[0])) + x[0]",
    "shape branch": "self.w.sum(0) * (x[0] if self.w.shape[0] > 4 else x[1])",
    "reshape": "self.w.reshape(-1).cumsum(0).sum() * x[0]",
    # Stock PyTorch's own gradient is wrong if the backward pass needs a buffer that was written.
    "mutation": "self.v.add_(1).sum() + x[0]",
}
TEMPLATE = """
class Drawn(torch.nn.Module):
    def __init__(self, n, is_broadcast):
        super().__init__()
        self.n, self.calls = n, n
        self.w = torch.nn.Parameter(torch.randn(n, 6))
        self.register_buffer("v", torch.randn(1 if is_broadcast else n))

    def count(self):
        self.calls += 1
        return self.calls

    def forward(self, x):
        return {}
"""
WARM_UP, UNSEEN = [2, 3, 4, 5, 7, 8, 9], [6, 1, 0, 11]
# More seeds, and Inductor, are for a longer run by hand.
SEEDS = int(os.environ.get("DIFFERENTIAL_SEEDS", 7))
BACKEND = os.environ.get("DIFFERENTIAL_BACKEND", "aot_eager")


def draw(seed):
    """Three uses. Each seven seeds in a row have every use once."""
    names = sorted(USES)
    random.Random(seed // 7).shuffle(names)
    return names[seed % 7 * 3 :][:3]


def compare(module):
    eager, x = copy.deepcopy(module), torch.randn(16, 6)
    results = []
    for model, call in [(module, torch.compile(module, backend=BACKEND)), (eager, eager)]:
        leaf = x.clone().requires_grad_()
        for _ in range(2):
            (output := call(leaf)).sum().backward()
        results.append([output, leaf.grad, model.w.grad, model.v, model.calls])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_outputs_and_gradients_equal_eagers(installed, seed):
    torch.manual_seed(seed)
    scope = {"torch": torch, "__name__": "drawn"}
    body = " + ".join(f"({USES[name]})" for name in draw(seed))
    exec(compile(TEMPLATE.format(body), f"drawn_{seed}.py", "exec"), scope)
    modules = [scope["Drawn"](n, False) for n in WARM_UP]
    for module in modules:
        compare(module)
    assert any(remedy["kind"] == "symbols" for remedy in why()["remedies"]), body
    torch._dynamo.reset()
    modules = [scope["Drawn"](n, is_broadcast) for is_broadcast in (False, True) for n in UNSEEN]
    for module in modules[:5]:
        compare(module)
