"""An earlier release, really built, shares our stores. `scripts/check-upgrade` runs it."""

import os
import sys

import pytest

JOB = """
import sys
import shapewise
from shapewise import CodeId, FrameStateSizeEntry, Session

text, *sources = sys.argv[1:]
session = Session()
compile = session.compile(CodeId("m.f", file="m.py", contents=text.encode()))
for source in sources:
    compile.observe(source, FrameStateSizeEntry.scalar(1))
compile.succeeded()
print(*sorted({name for _, entries in session.profile().functions() for name in entries}))
session.finish()
"""
TUNED = """
import shapewise

calls = []

pruning = {"top_k": 0.5, "perf_model": lambda **_: 1}

@shapewise.autotune(configs=[{"b": b} for b in range(4)], key=["n"], prune_configs_by=pruning)
def kernel(n, b):
    calls.append(b)

kernel(8)
print(len(calls))
"""


@pytest.fixture(params=["folder", "redis"])
def hosts(request, project, start_redis, monkeypatch):
    """Two calls that run Python and return its output: on the earlier release, and on this one."""
    project.write("job.py", JOB)
    project.write("tuned.py", TUNED)
    monkeypatch.setenv("SHAPEWISE_JOB", "job")
    if request.param == "redis":
        monkeypatch.setenv("SHAPEWISE_REDIS_URL", start_redis().url)
        monkeypatch.setenv("TORCH_DYNAMO_AUTOMATIC_DYNAMIC_LOCAL_PGO", "0")

    def host(path):
        return lambda line: project.execute(
            sys.executable, *line.split(), PYTHONPATH=path
        ).stdout.strip()

    return host(os.environ["EARLIER_RELEASE"]), host("")


def test_the_earlier_release_neither_fails_nor_destroys_anything(hosts):
    old, new = hosts
    assert old("job.py v1 a") == "a"
    assert new("job.py v2 b") == "a b"
    assert old("job.py v1 c") == "c", "it passes over what it cannot read"
    old("job.py v2 d")
    for command in ("list", "show", "prune", "merge"):
        old(f"-m shapewise {command}")
    assert new("job.py v2") == "a b d"


def test_what_the_earlier_release_forgot_stays_forgotten(hosts):
    old, new = hosts
    old("job.py v1 a b")
    old("-m shapewise export --format shapes -o stale.shapes")
    old("-m shapewise forget --source a")
    old("-m shapewise export --format shapes -o current.shapes")
    assert new("job.py v1 c") == "b c"
    new("-m shapewise merge stale.shapes current.shapes -o joined.shapes")
    assert '"a"' not in new("-m shapewise show joined.shapes --json")


def test_its_tunings_are_used_without_a_sweep(hosts):
    old, new = hosts
    assert int(old("tuned.py")) > 1
    assert new("tuned.py") == "1"
