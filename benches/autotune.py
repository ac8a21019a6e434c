"""Tuning by class against a full sweep of each exact shape, on a blocked transpose in C.

    python benches/autotune.py

It needs NumPy, `cc` and `redis-server`, and takes about a minute. Times are this thread's CPU time.
"""

import ctypes
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import shapewise

SOURCE = """
void transpose(const float* x, float* y, long rows, long columns, long tall, long wide) {
    for (long top = 0; top < rows; top += tall)
        for (long left = 0; left < columns; left += wide)
            for (long row = top; row < top + tall && row < rows; row++)
                for (long column = left; column < left + wide && column < columns; column++)
                    y[column * rows + row] = x[row * columns + column];
}
"""
SIDES = (2, 8, 32, 128, 512)
CONFIGS = [{"tall": tall, "wide": wide} for tall in SIDES for wide in SIDES]
SHAPES, CALLS, TIMED_CALLS = 200, 10_000, 10
SEED = int(os.environ.get("SEED", "0"))


def traffic():
    """Each shape at least once, and the rest by Zipf's law."""
    draw = random.Random(SEED)
    grid = [(rows, columns) for rows in range(64, 1025, 4) for columns in range(64, 1025, 4)]
    shapes = draw.sample(grid, SHAPES)
    weights = [1 / rank for rank in range(1, SHAPES + 1)]
    calls = shapes + draw.choices(shapes, weights, k=CALLS - SHAPES)
    draw.shuffle(calls)
    return calls


class Transpose:
    def __init__(self, library):
        self.native = ctypes.CDLL(library).transpose
        self.native.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_long] * 4
        self.x = np.random.default_rng(0).random(1024 * 1024, np.float32)
        self.y = np.zeros_like(self.x)
        self.runs = 0
        self.last_seconds = 0.0

    def __call__(self, x, y, rows, columns, tall, wide):
        self.runs += 1
        started = time.thread_time()
        self.native(x.ctypes.data, y.ctypes.data, rows, columns, tall, wide)
        self.last_seconds = time.thread_time() - started

    def arguments(self, shape):
        size = shape[0] * shape[1]
        return self.x[:size], self.y[:size], *shape

    def seconds(self, shape, config):
        self(*self.arguments(shape), **config)
        return self.last_seconds


def job(library):
    """Runs the traffic. Tuning is all the extra time of each call that ran a trial."""
    kernel = Transpose(library)
    tuned = shapewise.autotune(CONFIGS, key=["rows", "columns"])(kernel)
    chosen, tuning, look_ups = Counter(), 0.0, []
    for shape in traffic():
        arguments, runs = kernel.arguments(shape), kernel.runs
        started = time.thread_time()
        tuned(*arguments)
        extra = time.thread_time() - started - kernel.last_seconds
        if kernel.runs > runs + 1:
            tuning += extra
        else:
            look_ups.append(extra)
        chosen[(*shape, CONFIGS.index(tuned.best_config))] += 1
    report = {"seconds": tuning, "sweeps": len(tuned.sweeps), "trials": kernel.runs - CALLS}
    report["look_up"] = statistics.median(look_ups)
    print(json.dumps({**report, "chosen": list(chosen.items())}))


def full_sweep(kernel, shape):
    def median(config):
        kernel.seconds(shape, config)
        return statistics.median(kernel.seconds(shape, config) for _ in range(TIMED_CALLS))

    return min(CONFIGS, key=median)


def run_time_ratio(kernel, chosen, best):
    """Both sides are measured afresh and in turns, so that neither keeps its luck."""
    ours = theirs = 0.0
    for (rows, columns, position), calls in chosen:
        shape = (rows, columns)
        pair = (CONFIGS[position], best[shape])
        times = [[kernel.seconds(shape, config) for config in pair] for _ in range(15)]
        ours += calls * statistics.median(own for own, _ in times)
        theirs += calls * statistics.median(other for _, other in times)
    return ours / theirs


def main(folder):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "python"))
    from servers import RedisServer

    library = str(folder / "transpose.so")
    build = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(build, input=SOURCE, text=True, check=True)
    server = RedisServer(folder)
    try:
        shared = {**os.environ, "SHAPEWISE_JOB": "bench", "SHAPEWISE_REDIS_URL": server.url}
        first, second = (
            json.loads(
                subprocess.check_output(
                    [sys.executable, __file__, library],
                    env={**shared, "SHAPEWISE_DIR": str(folder / host)},
                )
            )
            for host in ("first", "second")
        )
    finally:
        server.stop()

    kernel, started = Transpose(library), time.thread_time()
    best = {shape: full_sweep(kernel, shape) for shape in set(traffic())}
    full = time.thread_time() - started
    print(f"{len(CONFIGS)} configs, {SHAPES} shapes, {CALLS} calls")
    print(f"full sweep of each shape: {full:.2f} s, {kernel.runs} trial runs")
    for name, run in (("first process", first), ("second process, same Redis", second)):
        print(
            f"{name}: {run['seconds']:.2f} s ({run['seconds'] / full:.1%}), "
            f"{run['sweeps']} sweeps, {run['trials']} trial runs; "
            f"run time {run_time_ratio(kernel, run['chosen'], best):.3f} of the full sweep's, "
            f"and {run['look_up'] * 1e6:.0f} us a call to look up"
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        job(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
