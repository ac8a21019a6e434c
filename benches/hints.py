"""Hints and divisors, each alone, beside stock PyTorch: hints.py [--gpu] [CASE...].

Every program starts with a tiny request, which compiles its dynamic graph as on any warm run. The
requests that are timed all differ, and are padded to a multiple of 8 or 16. Earlier runs have
counted that traffic and held the trial. The sides take turns, and the lower quartiles are compared.
"""

import functools
import itertools
import json
import os
import random
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import measure
import turns

HOT_KERNELS = Path(__file__).parents[1] / "tests" / "workloads" / "hot_kernels.py"
REQUESTS = 12
# By function: the tiny shape, and the sizes that each dimension has in the traffic.
KERNELS = {
    "softmax": ((2, 5), [range(2000, 4000, 100), range(32, 112, 16)]),
    "rms_norm": ((2, 5), [range(2000, 4000, 100), range(32, 112, 16)]),
    "upsample": ((2, 16, 3, 5), [range(2, 5), [16], range(32, 96, 16), range(32, 96, 16)]),
    "max_pool": ((2, 16, 6, 8), [range(2, 5), [16], range(48, 112, 16), range(48, 112, 16)]),
    "patchify": ((2, 3, 6, 8), [range(2, 5), [3], range(96, 160, 16), range(96, 160, 16)]),
    "distances": ((3, 5), [range(160, 320, 16), range(16, 48, 8)]),
}
MODELS = {
    "bert": ((2, 5), [range(2, 5), range(32, 96, 16)]),
    "gpt2": ((2, 5), [range(2, 5), range(32, 96, 16)]),
    "resnet": ((2, 3, 32, 32), [range(16, 48, 8), [3], [32], [32]]),
}


def model(name: str) -> Any:
    import transformers as hf

    if name == "bert":
        sizes = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 512}
        return hf.BertModel(hf.BertConfig(num_hidden_layers=2, **sizes))
    if name == "gpt2":
        return hf.GPT2Model(hf.GPT2Config(n_embd=128, n_layer=2, n_head=4, use_cache=False))
    sizes = {"depths": [1, 1, 1], "hidden_sizes": [32, 64, 128], "embedding_size": 32}
    return hf.ResNetModel(hf.ResNetConfig(layer_type="basic", **sizes))


def prepare(function: Any, make: Any, tiny: Any, sizes: Any) -> Callable[[], None]:
    import torch

    compiled, first = torch.compile(function), make(tiny)
    for dimension, values in enumerate(sizes):
        if len(values) > 1:
            torch._dynamo.maybe_mark_dynamic(first, dimension)
    compiled(first)
    draw = random.Random(0)
    columns = [itertools.cycle(draw.sample(values, len(values))) for values in sizes]
    requests = [make(tuple(map(next, columns))) for _ in range(REQUESTS)]

    def work() -> None:
        for request in requests:
            compiled(request)
        if first.is_cuda:
            torch.cuda.synchronize()

    for _ in range(int(os.environ["WARM_UP_ROUNDS"])):
        work()
    return work


def serve(case: str, device: str) -> None:
    import torch

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    floats = functools.partial(torch.randn, device=device)
    if case == "kernels":
        functions = runpy.run_path(str(HOT_KERNELS))
        works = [prepare(functions[name], floats, *it) for name, it in KERNELS.items()]
    else:
        make = floats if case == "resnet" else functools.partial(torch.randint, 999, device=device)
        works = [prepare(model(case).eval().to(device), make, *MODELS[case])]
    turns.serve(None, works)


def compare(case: str, device: str, folder: str) -> None:
    def command(rounds: int, *launcher: str) -> list[str]:
        program = [sys.executable, __file__, "--serve", case, device]
        return ["env", f"WARM_UP_ROUNDS={rounds}", *launcher, *program]

    def ours(job: str, *flags: str) -> list[str]:
        return [measure.SHAPEWISE, "run", "--job", job, "--dir", folder, *flags, "--"]

    # A family of sizes reaches this many calls in the first run, and a single shape never does.
    hot_after = ["--specialize", "--hot-after", "700"]
    hints, divisors = ours(f"{case}-hints"), ["SHAPEWISE_HINTS=0", *ours(case, *hot_after)]
    turns.alone(command(5, "SHAPEWISE_HINTS=0", *hints))
    turns.alone(command(110, *divisors))
    divisors[divisors.index("700")] = str(10**9)
    _, times = turns.race(command(1), command(1, *hints), command(1, *divisors))
    plan = [measure.SHAPEWISE, "plan", "--json", "--job", case, "--dir", folder]
    graphs = json.loads(subprocess.check_output(plan))["graphs"]
    for name, (stock, *others) in zip(KERNELS if case == "kernels" else [case], times, strict=True):
        mine = [it for it in graphs if case != "kernels" or name in json.dumps(it["function"])]
        verdicts = ", ".join(it["outcome"] for graph in mine for it in graph["verdicts"])
        measure.row(name, f"{stock:.2f} ms", *(f"{it / stock:.2f}" for it in others), verdicts)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:])
    else:
        turns.steady_allocator()
        cases = [word for word in sys.argv[1:] if word != "--gpu"]
        measure.header(f"{REQUESTS} requests", "Stock", "Hints", "Divisors", "The family's trial")
        with tempfile.TemporaryDirectory() as scratch:
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{scratch}/inductor")
            for chosen in cases or ["kernels", *MODELS]:
                compare(chosen, "cuda" if "--gpu" in sys.argv else "cpu", scratch)
