"""Saving, loading and merging beside an earlier commit: against_release.py [COMMIT].

The two take turns on the same data, each in its own format, and the medians are shown.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import measure
from side_by_side import in_child

ROUNDS = 9
PREPARE = """
import pathlib, sys, shapewise, synthetic
folder = pathlib.Path(sys.argv[1])
session = shapewise.Session("job", dir=folder / "ours")
session.merge(synthetic.profile(100_000))
session.finish()
for rank, profile in enumerate(synthetic.ranks(256, 10_000)):
    (folder / f"{rank}.shapes").write_bytes(profile.to_bytes())
"""


def save(folder: Path) -> float:
    with tempfile.TemporaryDirectory(dir=folder) as empty:
        return in_child("save", "ours", Path(empty))[0]


def load(folder: Path) -> float:
    return in_child("load", "ours", folder)[0]


def merge(folder: Path) -> float:
    return measure.command("merge", *folder.glob("*.shapes"), "-o", folder / "joined")[0]


def main(commit: str = "efeb6bd") -> None:
    here = Path(__file__).parent
    built = subprocess.check_output([here.parent / "scripts" / "build-release", commit], text=True)
    paths = [built.strip(), os.environ.get("PYTHONPATH", "")]
    measure.header("Work", commit, "This checkout", "Ratio")
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, name) for name in ("earlier", "now")]
        for path, folder in zip(paths, folders, strict=True):
            os.environ["PYTHONPATH"] = path
            subprocess.run([sys.executable, "-c", PREPARE, folder], cwd=here, check=True)
        for work, title in [
            (save, "Saving after each of 1,000 compiles: CPU"),
            (load, "Loading 100,000 entries"),
            (merge, "Merging 256 ranks of 10,000 entries"),
        ]:
            times: list[list[float]] = [[], []]
            for _ in range(ROUNDS):
                for path, folder, taken in zip(paths, folders, times, strict=True):
                    os.environ["PYTHONPATH"] = path
                    taken.append(work(folder))
            before, now = map(statistics.median, times)
            measure.row(title, f"{before:.3f} s", f"{now:.3f} s", f"{now / before:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
