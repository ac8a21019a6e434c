"""Steady-state time with remedies beside stock PyTorch, both with Inductor: remedies.py [CASE...].

Each side is a process of its own, and ours is the job's second run. Once both have compiled they
take turns at rounds of calls, and the lower quartiles are compared.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import measure
import turns


def indexed(count: int) -> Callable[[], Any]:
    import torch

    class Block(torch.nn.Module):
        def __init__(self, index: int) -> None:
            super().__init__()
            self.index, self.mix = index, torch.nn.Linear(64, 64)

        def forward(self, x: Any, cache: Any) -> Any:
            y = self.mix(x) + cache[self.index]
            return x + torch.nn.functional.layer_norm(y * y.sigmoid(), [64])

    blocks = [torch.compile(Block(index)) for index in range(count)]
    x, cache = torch.randn(2048, 64), torch.randn(count, 64)
    return lambda: [block(x, cache) for block in blocks]


def widths(count: int) -> Callable[[], Any]:
    import torch

    class Block(torch.nn.Module):
        def __init__(self, width: int) -> None:
            super().__init__()
            self.up, self.down = torch.nn.Linear(64, width), torch.nn.Linear(width, 64)

        def forward(self, x: Any) -> Any:
            y = self.up(x)
            return x + self.down(y * y.sigmoid() * y.square().mean(-1, keepdim=True).rsqrt())

    blocks, x = [torch.compile(Block(48 + 16 * n)) for n in range(count)], torch.randn(1024, 64)
    return lambda: [block(x) for block in blocks]


def updates(count: int) -> Callable[[], Any]:
    import torch

    @torch.compile
    def update(weight: Any, moment: Any, step: Any) -> None:
        moment.lerp_(step.square(), 0.1)
        weight.mul_(0.999).sub_(0.01 * step / (moment.sqrt() + 1e-6))

    shapes = [(256 + 32 * n, 320 + 16 * (n % 5)) for n in range(count)]
    states = [
        (torch.nn.Parameter(torch.randn(it)), torch.ones(it), torch.randn(it)) for it in shapes
    ]
    return lambda: [update(*state) for state in states]


def llama(work: tuple[int, int, int]) -> Callable[[], Any]:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    *prompts, tokens = work
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=100, num_hidden_layers=16, pad_token_id=0, **sizes)
    model, ids = LlamaForCausalLM(config).eval(), torch.randint(3, 100, prompts)
    for layer in model.model.layers:
        layer.compile()
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options)


CASES = {
    "indexed-8": ("8 blocks that index a cache", indexed, 8),
    "widths-8": ("8 blocks of 8 widths", widths, 8),
    "updates-8": ("An update of 8 shapes of weight", updates, 8),
    "indexed-24": ("24 blocks that index a cache", indexed, 24),
    "widths-20": ("20 blocks of 20 widths", widths, 20),
    "updates-20": ("An update of 20 shapes of weight", updates, 20),
    "llama-read": ("A Llama, layer by layer: 16 prompts of 128 tokens", llama, (16, 128, 1)),
    "llama-long": ("The same, generating 8 tokens", llama, (16, 128, 8)),
    "llama-short": ("The same for 2 prompts of 16", llama, (2, 16, 8)),
}


def serve(name: str) -> None:
    import torch
    from torch._dynamo.utils import counters

    torch.manual_seed(0)
    _, build, size = CASES[name]
    with torch.no_grad():
        work, start = build(size), time.perf_counter()
        work(), work()
        fell_back = any("recompile limit" in cause.lower() for cause in counters["unimplemented"])
        graphs = f"{counters['stats']['unique_graphs']}{', then eager' * fell_back}"
        turns.serve(f"{graphs} in {time.perf_counter() - start:.0f} s", [work])


def compare(name: str, folder: str) -> None:
    stock = [sys.executable, __file__, "--serve", name]
    ours = [measure.SHAPEWISE, "run", "--job", name, "--dir", folder, "--", *stock]
    turns.alone(ours)
    graphs, [(before, now)] = turns.race(stock, ours)
    measure.row(CASES[name][0], *graphs, f"{before:.2f} ms", f"{now:.2f} ms", f"{now / before:.2f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2])
    else:
        measure.header("Work", "Stock's graphs", "Our graphs", "Stock", "Shapewise", "Ratio")
        with tempfile.TemporaryDirectory() as scratch:
            # With more threads, noise hides the difference.
            os.environ["OMP_NUM_THREADS"] = "1"
            turns.steady_allocator()
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{scratch}/inductor")
            for case in sys.argv[1:] or CASES:
                compare(case, scratch)
