"""Wall time from a process's start until it has served every shape with Inductor.

Arguments choose among: minilm generate. The programs are those of tests/workloads.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure

WORKLOADS = Path(__file__).parents[1] / "tests" / "workloads"
WITH_INDUCTOR = """
import runpy, sys, torch, counting
count, inductor = counting.backend, torch._dynamo.lookup_backend("inductor")
counting.backend = lambda graph, inputs: count(graph, inputs) and inductor(graph, inputs)
runpy.run_path(sys.argv[1])
"""


def timed(program: str, launcher: list[str], folder: Path) -> str:
    variables = {
        **os.environ,
        "TORCH_COMPILE_JOB_ID": "job",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "SHAPEWISE_DIR": str(folder / "inductor" / "dynamo"),
    }
    command = [*launcher, sys.executable, "-c", WITH_INDUCTOR, f"{program}.py"]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=WORKLOADS, env=variables, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(done.stderr)
    return f"{seconds:.0f} s ({json.loads(done.stdout.splitlines()[-1])['graphs']})"


def four_runs(program: str, launcher: list[str], folder: Path) -> list[str]:
    """Cold and warm profile with Inductor's caches empty, then both with what a cold run left."""
    cache, profile = folder / "inductor", folder / "inductor" / "dynamo"
    cold_empty = timed(program, launcher, folder)
    warm_filled = timed(program, launcher, folder)
    shutil.rmtree(profile)
    cold_filled = timed(program, launcher, folder)
    for entry in cache.iterdir():
        if entry != profile:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    return [cold_empty, timed(program, launcher, folder), cold_filled, warm_filled]


def main(programs: list[str]) -> None:
    runs = [
        "Cold, caches empty",
        "Warm, caches empty",
        "Cold, caches filled",
        "Warm, caches filled",
    ]
    measure.header("Program", "PGO", *runs)
    for program in programs or ["minilm", "generate"]:
        # Leaves downloads and Python's own compiling out of the first figure.
        subprocess.run(
            [sys.executable, f"{program}.py"], cwd=WORKLOADS, check=True, capture_output=True
        )
        for side, launcher in [("stock", []), ("Shapewise", [measure.SHAPEWISE, "run", "--"])]:
            with tempfile.TemporaryDirectory() as folder:
                measure.row(program, side, *four_runs(program, launcher, Path(folder)))


if __name__ == "__main__":
    main(sys.argv[1:])
