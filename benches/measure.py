"""Time and memory of commands and of this process, on Linux."""

import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

SHAPEWISE = str(Path(sys.executable).with_name("shapewise"))

# A child's peak starts from its parent's size, so a small process stands between.
_REPORTER = """
import os, sys, time
start = time.perf_counter()
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status))
"""


def command(*arguments: object, runs: int = 5, status: int = 0) -> tuple[float, float]:
    """The median seconds and peak megabytes of the wheel's command, Python's start included."""
    results = []
    for _ in range(runs):
        words = [sys.executable, "-S", "-c", _REPORTER, SHAPEWISE, *map(str, arguments)]
        done = subprocess.run(words, capture_output=True, text=True, check=True)
        seconds, megabytes, exit_status = map(float, done.stdout.splitlines()[-1].split())
        if exit_status != status:
            raise SystemExit(done.stderr)
        results.append((seconds, megabytes))
    return statistics.median(s for s, _ in results), statistics.median(m for _, m in results)


class Span:
    """The seconds that a block takes, and how many megabytes its peak lies above its start."""

    def __enter__(self) -> "Span":
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self._resident, self._start = _megabytes("VmRSS"), time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._start
        self.megabytes = _megabytes("VmHWM") - self._resident


def _megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) / 1024


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    print("|" + "---|" * len(cells))
