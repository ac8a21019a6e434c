"""`--background`: calls run uncompiled while a worker builds, and then switch."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import SHAPEWISE, cases_in, result, torchrun, warnings
from processes import is_alive
from servers import wait_until

pytestmark = [pytest.mark.needs_release("2.14"), pytest.mark.usefixtures("quick_inductor")]

QUICK_CASES = {
    "dynamic_graph_replaces_a_static_one",
    "built_graph_keeps_its_calls",
    "backward_of_a_call_before_the_switch",
    "checkpoint_around_a_graph",
    "checkpoint_beside_a_new_size",
    "checkpoint_inside_a_graph",
    "size_that_fails_a_guard_of_the_build",
    "blocks_that_an_exception_leaves",
    "pieces_of_ddp",
    "graphs_that_cannot_travel",
}
QUICK_FAULTS = {"is_a_good_guest", "reset_meanwhile", "killed_with_its_request"}


@pytest.fixture(autouse=True)
def own_workers(project, monkeypatch):
    """Tests that run side by side must not wait for one another's slot."""
    monkeypatch.setenv("SHAPEWISE_BACKGROUND_WORKERS", "16")
    for name in ("processes.py", "watching.py", "background_cases.py", "background_faults.py"):
        shutil.copy(Path(__file__).with_name(name), project.folder)


def run_cases(project, program, names):
    done = project.run(program, *names, flags=["--background"], timeout=1200)
    assert set(result(done)["ran"]) == names
    assert not any(map(is_alive, result(done)["workers"]))
    return done


def why(project):
    return json.loads(project.shapewise("why", "--job", "job", "--json").stdout)


def rows(project):
    return [(it["function"], it["state"], it["reason"]) for it in why(project)["background"]]


def test_calls_switch_and_why_says_how(project):
    done = run_cases(project, "background_cases.py", QUICK_CASES)
    assert warnings(done) == []
    closing = done.stderr.splitlines()[-1]
    assert " of waiting and " in closing and "calls ran uncompiled (" in closing
    assert {
        ("replaced", "built", ""),
        ("replaced", "dropped", ""),
        (
            "custom",
            "in-caller",
            "its graph calls cases::twice, which only this process has registered",
        ),
        ("deterministic", "in-caller", "the program asks for deterministic results"),
    } <= set(rows(project))
    figures = why(project)
    assert figures["background_seconds"] > 0 and figures["uncompiled_calls"] > 10
    text = project.shapewise("why", "--job", "job").stdout
    assert "replaced: 1 graph dropped for a more general one; 1 call ran uncompiled." in text


@pytest.mark.slow
def test_more_kinds_of_program_switch(project):
    names = cases_in("background_cases.py") - QUICK_CASES
    done = run_cases(project, "background_cases.py", names)
    assert ["which the program has ruled out" in it for it in warnings(done)] == [True]


@pytest.mark.slow
def test_a_reset_and_a_killed_worker_fail_no_call(project):
    done = run_cases(project, "background_faults.py", QUICK_FAULTS)
    assert ["which the program has ruled out" in it for it in warnings(done)] == [True]
    assert ("<lambda>", "in-caller", "the worker was killed, as happens when memory runs out") in (
        rows(project)
    )


@pytest.mark.slow
def test_more_faults_fail_no_call(project):
    done = run_cases(
        project, "background_faults.py", cases_in("background_faults.py") - QUICK_FAULTS
    )
    assert ["out of memory" in it for it in warnings(done)] == [True, False]


ENDS = """
import sys, time, torch, watching
torch.compile(lambda x: x.sin() + len(sys.argv[1]))(torch.ones(3))
print(watching.worker()._process.pid, flush=True)
time.sleep(0 if sys.argv[1] == "returns" else 600)
"""


@pytest.mark.slow
@pytest.mark.parametrize("end", ["returns", "SIGINT", "SIGTERM", "SIGKILL"])
def test_the_worker_dies_with_the_job_and_is_not_waited_for(project, end, tmp_path):
    project.write("job.py", ENDS)
    variables = {
        "TMPDIR": str(tmp_path),
        "SHAPEWISE_BACKGROUND": "1",
        "SHAPEWISE_REUSE_CODE": str(int(end != "returns")),
    }
    job = subprocess.Popen(
        [SHAPEWISE, "run", "--job", "job", "--", sys.executable, "job.py", end],
        cwd=project.folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A test that runs in the background of a shell has inherited an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    worker = int(job.stdout.readline())
    if end != "returns":
        os.killpg(job.pid, getattr(signal, end))
    assert "waiting up to" not in job.communicate(timeout=60)[1]
    wait_until(lambda: not is_alive(worker))
    assert not list(tmp_path.glob("shapewise-worker-*"))


STORED = """
import json, sys, torch, watching
call = watching.checked(lambda x: x.sum(), dynamic=True)
print(json.dumps([call(torch.rand(int(size), requires_grad=True)) for size in sys.argv[1:]]))
"""


@pytest.mark.slow
def test_what_is_built_is_stored_with_the_guards_that_the_build_added(project, tmp_path):
    project.write("job.py", STORED)
    both = {"flags": ["--background", "--reuse-code"]}
    first = project.run("job.py", 100, **both)
    assert result(first) == ["traced uncompiled"] and warnings(first) == []
    assert "waiting up to 120 s for 1 graph to be built and stored" in first.stderr
    slim = {"CXX": tmp_path / "absent", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "empty"}
    again = project.run("job.py", 200, 3_000_000, **both, **slim, SHAPEWISE_BACKGROUND_WAIT="10ms")
    assert result(again) == ["built", "traced uncompiled"]
    assert ["was not built in time" in it for it in warnings(again)] == [True]


RANKS = """
import json, torch, torch.distributed as dist, watching
dist.init_process_group("gloo")
torch.manual_seed(0)

class Layers(torch.nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = layer(x).tanh()
        return x

model, x = Layers(torch.nn.Linear(512, 512) for _ in range(4)), torch.rand(2, 4, 512)
expected = torch.autograd.grad(model(x).sum() / 2, list(model.parameters()))
compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
own, ways = x[dist.get_rank()].clone(), []
for step in range(3):
    model.zero_grad()
    ways.append(watching.way(lambda: compiled(own).sum().backward()))
    torch.testing.assert_close([it.grad for it in model.parameters()], list(expected))
    if step == dist.get_rank():
        watching.settle()
dist.barrier()
# One write, or the ranks' lines could mix.
print(json.dumps(ways) + "\\n", end="", flush=True)
"""


@pytest.mark.slow
def test_ranks_of_ddp_switch_each_in_its_time_and_restart(project):
    project.write("job.py", RANKS)
    options = {"flags": ["--background", "--reuse-code"], "GLOO_SOCKET_IFNAME": "lo"}
    for first in ("traced uncompiled", "built"):
        done = project.run(*torchrun("job.py"), **options)
        ways = [json.loads(line) for line in done.stdout.splitlines()]
        assert [(it[0], it[-1]) for it in ways] == [(first, "built")] * 2 and warnings(done) == []


HOT = """
import json, sys, torch, watching
call = watching.checked(lambda x: x.unflatten(1, (-1, 4)).transpose(0, 1).sin(), dynamic=True)
ways = []
for rows in json.loads(sys.argv[1]) * 30:
    ways.append(call(torch.rand(rows, 4096)))
    watching.settle()
print(json.dumps(sorted(set(ways))))
"""


@pytest.mark.slow
def test_variants_are_built_in_the_background_and_stored(project):
    project.write("job.py", HOT)
    flags = ["--background", "--reuse-code", "--specialize", "--hot-after", "4"]
    options = {"flags": flags, "SHAPEWISE_LOG": "info"}
    first = project.run("job.py", [48], **options)
    assert result(first) == ["built", "traced uncompiled"] and warnings(first) == []
    assert first.stderr.count("is built") >= 2 and "a static variant for [48" in first.stderr
    # The stored code serves while the graph for another variant is traced and built.
    second = project.run("job.py", [24], **options)
    assert result(second) == ["built", "traced built"] and warnings(second) == []
    assert second.stderr.count("is built") >= 2 and "a static variant for [24" in second.stderr


OUTDATED = """
import json, sys, time, torch, watching
function, large = lambda x: (x * 2).sum(1), torch.ones(100_000, 64)
call, compiled = watching.checked(function, dynamic=True), torch.compile(function, dynamic=True)
start = time.time()
ways = [call(torch.ones(2, 64))]
end = time.time() + (time.time() - start) * float(sys.argv[1])
while time.time() < end:
    compiled(large)
watching.settle()
print(json.dumps([*ways, call(large), call(large)]))
"""


@pytest.mark.slow
def test_code_with_a_poor_hint_serves_until_its_successor_is_built(project):
    project.write("job.py", OUTDATED)
    options = {"flags": ["--background", "--reuse-code"], "SHAPEWISE_LOG": "info"}
    project.run("job.py", 12, **options)
    second = project.run("job.py", 0, **options)
    assert "tuned for sizes far from the traffic's" in second.stderr
    assert result(second) == ["traced built", "built", "built"] and warnings(second) == []
    assert rows(project) == [("<lambda>", "built", "")] and why(project)["seconds"] > 0
    assert result(project.run("job.py", 0, **options)) == ["built"] * 3


SLOTS = """
import os, time
from shapewise.torch._features.background import _slots

def is_free_elsewhere(count):
    if (child := os.fork()) == 0:
        os._exit(not (_slots.Slot.take(count) or _slots.Slot.take(count)))
    return os.waitpid(child, 0)[1] == 0

slot = _slots.Slot.take(1)
assert not is_free_elsewhere(1) and is_free_elsewhere(2)
assert not _slots.is_one_wanted()
_slots.ask_for_one()
assert _slots.is_one_wanted()
os.utime(slot._descriptor, (0, time.time() - 60))
assert is_free_elsewhere(1)
"""


def test_workers_are_bounded_for_the_host_and_a_stopped_one_loses_its_place(project, tmp_path):
    project.write("slots.py", SLOTS)
    project.stock("slots.py", TMPDIR=tmp_path)


@pytest.mark.parametrize(
    ("name", "value"), [("", "maybe"), ("_WORKERS", "0"), ("_WORKERS", "two"), ("_WAIT", "-1")]
)
def test_a_bad_setting_is_named(project, name, value):
    done = project.run("-c", "", status=None, **{f"SHAPEWISE_BACKGROUND{name}": value})
    assert done.returncode != 0 and f"SHAPEWISE_BACKGROUND{name}" in done.stderr
