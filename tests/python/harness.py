"""Runs programs as a user would: in new processes, with and without `shapewise run`."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from servers import free_port

ROOT = Path(__file__).resolve().parents[2]
SHAPEWISE = str(Path(sys.executable).with_name("shapewise"))
# Signs the stored code of every test.
CODE_KEY = "5d1c0e7a9b3f48c2a6e1f09d7b24c8e35a90f6d1b7c2e48a03f9d5b6c1e7a284"


class Project:
    """A folder with a copy of the workloads, and a store beside it."""

    def __init__(self, folder):
        self.store = folder / "store"
        self.folder = folder / "project"
        shutil.copytree(ROOT / "tests" / "workloads", self.folder)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text), encoding="utf-8")

    def edit(self, name, old, new):
        text = (self.folder / name).read_text(encoding="utf-8")
        assert old in text
        (self.folder / name).write_text(text.replace(old, new), encoding="utf-8")

    def execute(self, *command, status=0, timeout=600, **variables):
        """Runs a command in the folder, and checks its exit status unless that is None."""
        done = subprocess.run(
            [str(word) for word in command],
            cwd=self.folder,
            env={**os.environ, **{name: str(value) for name, value in variables.items()}},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert status in (None, done.returncode), f"{done.stdout}\n{done.stderr}"
        return done

    def shapewise(self, *arguments, **options):
        return self.execute(SHAPEWISE, *arguments, **options)

    def run(self, *arguments, flags=(), job="job", **options):
        """`shapewise run -- python ARGUMENTS`."""
        return self.shapewise(
            "run", "--job", job, *flags, "--", sys.executable, *arguments, **options
        )

    def stock(self, *arguments, **options):
        """`python ARGUMENTS`."""
        return self.execute(sys.executable, *arguments, **options)

    def switched(self, program, switch, *names, flag="--reuse-code", warned=(), **options):
        """Runs cases as `switched.py` does. Returns those that were traced, and those built."""
        for name in ("switched.py", program):
            shutil.copy(Path(__file__).with_name(name), self.folder)
        done = self.run(program, switch, *names, flags=[flag], **options)
        assert len(warnings(done)) == len(warned), done.stderr
        assert all(map(str.__contains__, warnings(done), warned))
        outcomes = result(done)
        wrong = [name for name, (is_right, _, _) in outcomes.items() if not is_right]
        assert not wrong, wrong
        return [{name for name, counts in outcomes.items() if counts[at]} for at in (1, 2)]

    def stored_files(self):
        return {path: path.read_bytes() for path in self.store.rglob("*") if path.is_file()}


def torchrun(*arguments, ranks=2):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", ranks, *address, *arguments]


def newer_for(names, *special):
    """The names as parameters, of which the special ones need PyTorch 2.14."""
    mark = pytest.mark.needs_release("2.14")
    return [pytest.param(it, marks=[mark] * (it in special)) for it in names]


def cases_in(*programs, marks="case|refused"):
    texts = (Path(__file__).with_name(it).read_text("utf-8") for it in programs)
    return set(re.findall(rf"@(?:{marks})\n(?:@.*\n)*def (\w+)", "".join(texts)))


def result(done):
    """The JSON line that a workload ends with."""
    return json.loads(done.stdout.splitlines()[-1])


def warnings(done):
    return [line for line in done.stderr.splitlines() if line.startswith("shapewise: warning")]
