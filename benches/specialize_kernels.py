"""The six shape-sensitive functions of `tests/workloads/hot_kernels.py`, at their hot shapes.

    python benches/specialize_kernels.py [--rounds N] [--default-rule]

Prints microseconds per call on a second run: the best of N rounds, in which the contenders take
turns. With --default-rule, the first run is not given --hot-after but calls each function for as
long as the cost rule needs, up to two minutes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKLOADS = Path(__file__).resolve().parents[1] / "tests" / "workloads"
WORKLOAD = [sys.executable, str(WORKLOADS / "hot_kernels.py")]


def serve_until_judged():
    import logging
    import runpy

    import torch

    verdicts = []
    watcher = logging.Handler()
    watcher.emit = lambda record: " µs against " in record.getMessage() and verdicts.append(record)
    logging.getLogger("shapewise").addHandler(watcher)
    torch.set_num_threads(1)
    # The same module name as in the second run, so that the functions are the same.
    for function, *shapes in runpy.run_path(WORKLOAD[1], run_name="__main__")["CASES"]:
        compiled, x = torch.compile(function), torch.randn(shapes[-1])
        start, calls = time.monotonic(), 200
        name = f".{function.__name__} "
        while (
            not any(name in it.getMessage() for it in verdicts) and time.monotonic() - start < 120
        ):
            compiled(x)
            calls += 1
        seconds = time.monotonic() - start
        print(f"{function.__name__}: judged after {calls} calls, {seconds:.0f} s", file=sys.stderr)


def run(command, **variables):
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def compare(options, store):
    job = Path(store).name
    ours = [sys.executable, "-m", "shapewise", "run", "--job", job, "--dir", store, "--specialize"]
    ours += ["--"] if options.default_rule else ["--hot-after", "20", "--"]
    contenders = {
        "--static": lambda: run([*WORKLOAD, "--static"]),
        "Stock PGO": lambda: run(WORKLOAD, TORCH_COMPILE_JOB_ID=job),
        "--specialize": lambda: run(ours + WORKLOAD),
    }
    contenders["Stock PGO"]()
    if options.default_rule:
        run([*ours, sys.executable, __file__, "--serve"], SHAPEWISE_LOG="info")
    else:
        contenders["--specialize"]()

    rounds = [{name: go() for name, go in contenders.items()} for _ in range(options.rounds)]
    rows = {
        function: [min(times[name][function] for times in rounds) for name in contenders]
        for function in rounds[0]["--static"]
    }
    means = [statistics.geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    print("| µs per call |", " | ".join(contenders), "|\n|---|---|---|---|")
    for function, row in {**rows, "Geometric mean": means}.items():
        print(f"| {function} |", " | ".join(f"{value:,.0f}" for value in row), "|")
    static, stock, specialized = means
    print(f"\n{specialized / static:.2f} times --static; {stock / specialized:.2f} times faster")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--default-rule", action="store_true")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve_until_judged()
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(arguments, folder)
