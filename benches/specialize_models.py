"""Whole models, on which static variants gain little: does trying them cost anything afterwards?

    python benches/specialize_models.py [bert] [resnet18] [mobilenet]

Each model runs in two processes. The first tries a variant. The second starts from its verdict, and
times the `shapewise` backend and stock Inductor in turns, both on a dynamic graph. With empty
Inductor caches this takes several minutes a model.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = 300


def build(name):
    """The model, and a function from a batch size to its input."""
    import torch
    import transformers as hf

    if name == "bert":
        config = hf.BertConfig(
            hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024
        )
        return hf.BertModel(config), lambda batch: torch.randint(1000, (batch, 16 * batch))
    if name == "resnet18":
        sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
        model = hf.ResNetModel(hf.ResNetConfig(layer_type="basic", **sizes))
    else:
        model = hf.MobileNetV2Model(hf.MobileNetV2Config())
    return model, lambda batch: torch.randn(batch, 3, 64, 64)


def measure(name, backends):
    import torch

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    model, make_input = build(name)
    compiled = {backend: torch.compile(model.eval(), backend=backend) for backend in backends}
    x = make_input(4)
    for dim in (0, 1) if name == "bert" else (0,):
        torch._dynamo.maybe_mark_dynamic(x, dim)
    times = {backend: [] for backend in backends}
    for turn in range(ROUNDS):
        for backend in backends[:: -1 if turn % 2 else 1]:
            start = time.thread_time()
            compiled[backend](x)
            times[backend].append(time.thread_time() - start)
    print(json.dumps({key: statistics.median(all[5:]) * 1e3 for key, all in times.items()}))


def compare(name, store):
    variables = {"JOB": name, "DIR": store, "HOT_AFTER": "20", "LOG": "info"}
    env = os.environ | {f"SHAPEWISE_{key}": value for key, value in variables.items()}

    def run(*arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return done

    run(__file__, "--measure", name, "shapewise")
    plan = json.loads(run("-m", "shapewise", "plan", "--json").stdout)
    tried = [verdict for graph in plan["graphs"] for verdict in graph["verdicts"]]
    second = run(__file__, "--measure", name, "shapewise", "inductor")
    milliseconds = json.loads(second.stdout.splitlines()[-1])
    ours, stock = milliseconds["shapewise"], milliseconds["inductor"]
    verdicts = ", ".join(f"{it['outcome']} at {it['speedup'] or 0:.2f}x" for it in tried)
    compiles = second.stderr.count("compiling a static variant")
    print(f"| {name} | {stock:.2f} | {ours:.2f} | {ours / stock:.3f} | {verdicts} | {compiles} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], sys.argv[3:])
        sys.exit()
    print("| Model | Stock, ms | Ours, ms | Ratio | First run's trial | Variants in second run |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for model_name in sys.argv[1:] or ["bert", "resnet18", "mobilenet"]:
            compare(model_name, folder)
            sys.stdout.flush()
