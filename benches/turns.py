"""Processes that take turns at the same work, so that a machine's changing speed hits all alike."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

TURNS = 40


def steady_allocator() -> None:
    """Has glibc keep freed memory in children, or page faults hide the differences."""
    os.environ |= {"MALLOC_TRIM_THRESHOLD_": str(1 << 32), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


def serve(note: object, works: Sequence[Callable[[], object]]) -> None:
    """The child's side: it is ready, and now times the work that each line asks for."""
    print(json.dumps([note, len(works)]), flush=True)
    for line in sys.stdin:
        work = works[int(line)]
        work()
        start = time.perf_counter()
        work(), work()
        print((time.perf_counter() - start) / 2, flush=True)


def alone(command: Sequence[str]) -> None:
    """Runs a child until it is ready."""
    done = subprocess.run(command, input="", capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)


def race(*commands: Sequence[str], turns: int = TURNS) -> tuple[list[object], list[list[float]]]:
    """Each child's note, and for each work the lower quartile of each child's milliseconds."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    sides, notes = [], []
    for command in commands:
        sides.append(subprocess.Popen(command, text=True, bufsize=1, **pipes))
        note, count = json.loads(sides[-1].stdout.readline())
        notes.append(note)

    def once(side: subprocess.Popen[str], work: int) -> float:
        # OpenMP's threads spin after their work, and would take a core from the next side.
        time.sleep(0.05)
        side.stdin.write(f"{work}\n")
        return float(side.stdout.readline()) * 1e3

    times = [[[once(side, work) for side in sides] for _ in range(turns)] for work in range(count)]
    for side in sides:
        side.communicate()
    return notes, [
        [statistics.quantiles(taken, n=4)[0] for taken in zip(*rounds, strict=True)]
        for rounds in times
    ]
