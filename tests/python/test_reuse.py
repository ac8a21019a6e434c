"""`--reuse-code` on real Inductor: a restart traces nothing, and no result is stale."""

import json
import os
import random
import re
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from harness import result, warnings

CASES = Path(__file__).with_name("reuse_cases.py")
NAMES = re.findall(r"@case\ndef (\w+)", CASES.read_text("utf-8"))
NEVER_STORED = {"untraced_function", "text_hash", "order_of_a_set", "pythons_generator"}
FILES = {
    "helper.py": "def least(x): return x * min(2, 3)",
    "old.py": "FACTOR = 2",
    "package/__init__.py": "",
    "package/inner.py": "def same(x): return x",
}

STORES_FRAMES = version("torch").startswith(("2.14.", "2.15.", "2.16."))
# There is no first level to test on another release.
first_level = pytest.mark.needs_release("2.14")
pytestmark = pytest.mark.usefixtures("quick_inductor")


def run(project, *arguments, flags=(), **variables):
    done = project.run(*arguments, flags=["--reuse-code", *flags], **variables)
    assert warnings(done) == []
    return result(done)


def new_host(project, tmp_path):
    """Empty folders, and a compiler that can say what it is but builds nothing."""
    shutil.rmtree(project.store)
    shutil.rmtree(tmp_path / "empty", ignore_errors=True)
    compiler = tmp_path / "bin" / "g++"
    compiler.parent.mkdir(exist_ok=True)
    real = shutil.which("g++")
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *" -o "*) exit 1 ;; esac\nexec {real} "$@"\n')
    compiler.chmod(0o755)
    path = f"{compiler.parent}{os.pathsep}{os.environ['PATH']}"
    return {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "empty", "PATH": path}


def stored_code(project):
    return json.loads(project.shapewise("why", "--job", "job", "--json").stdout)["stored_code"]


@first_level
@pytest.mark.slow
def test_no_change_leaves_a_stale_result_and_no_change_is_a_hit(project):
    def traced(seed, flipped):
        counts = run(project, "reuse_cases.py", seed, *flipped, PYTHONHASHSEED=seed)
        return {name for name, count in counts.items() if count}

    shutil.copy(CASES, project.folder)
    for name, text in FILES.items():
        project.write(name, text)
    assert traced(1, []) == set(NAMES)
    half = random.Random(0).sample(NAMES, len(NAMES) // 2)
    for seed, flipped in [(2, half), (3, [name for name in NAMES if name not in half])]:
        assert traced(seed, flipped) == set(flipped) | NEVER_STORED
    reasons = {row["reason"] for row in stored_code(project) if row["event"] != "loaded"}
    assert any("id() or hash()" in reason for reason in reasons)
    assert "it could not be read" not in reasons
    assert not any("resume_function" in row["function"] for row in stored_code(project))
    assert any(reason.endswith(": 2, now 3") for reason in reasons)


TRAINING = """
import json, torch
from torch._dynamo.utils import counters

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)

    def forward(self, x):
        h = self.hidden(x).tanh()
        if h.sum() > 1e4:
            h = h / 10
        return self.head(h).sum()

torch.manual_seed(0)
net, other = Net(), torch.compile(torch.nn.Linear(4, 4))
step, optimizer = torch.compile(net, dynamic=True), torch.optim.SGD(net.parameters(), lr=0.1)
total = 0.0
for rows in (8, 8, 3):
    optimizer.zero_grad()
    loss = step(torch.randn(rows, 4))
    loss.backward(retain_graph=True)
    loss.backward()
    optimizer.step()
    # Its backward pass is never called.
    total += loss.item() + other(torch.ones(4)).sum().item()
print(json.dumps({"traced": counters["stats"]["unique_graphs"], "checksum": round(total, 3)}))
"""


@pytest.mark.oldest
def test_training_with_a_graph_break_restarts_on_a_host_that_cannot_build(
    project, redis_server, tmp_path
):
    project.write("job.py", TRAINING)
    flags = ["--redis", redis_server.url]
    first = run(project, "job.py", flags=flags)
    second = run(project, "job.py", flags=flags, **new_host(project, tmp_path))
    assert second["checksum"] == first["checksum"]
    assert first["traced"] >= 3 and second["traced"] == (0 if STORES_FRAMES else first["traced"])


@pytest.mark.slow
def test_another_backend_gets_the_second_level_and_why_says_so(project, redis_server, tmp_path):
    flags, variables = ["--redis", redis_server.url], {"COUNTED_BACKEND": "inductor"}
    # A slice's offset would be a symbol in the first run's graph alone.
    project.edit("one_odd_batch.py", "score(batch).item()", "score(batch.clone()).item()")
    first = run(project, "one_odd_batch.py", flags=flags, **variables)
    second = run(
        project, "one_odd_batch.py", flags=flags, **variables, **new_host(project, tmp_path)
    )
    assert (second["graphs"], second["checksum"]) == (1, pytest.approx(first["checksum"], abs=2e-3))
    assert sorted(row["event"] for row in stored_code(project)) == ["carried", "unstored"]


CUSTOM = """
import sys, torch

@torch.library.custom_op("job::repeated", mutates_args=())
def repeated(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(int(sys.argv[1]))

repeated.register_fake(lambda x: x.new_empty(len(x) * int(sys.argv[1])))
print(len(torch.compile(lambda x: repeated(x) * 2)(torch.ones(4))))
"""


@pytest.mark.slow
def test_code_for_an_operator_that_now_has_another_shape_is_not_carried(project, tmp_path):
    project.write("job.py", CUSTOM)
    for times in (2, 3):
        host = tmp_path / f"host-{times}"
        assert run(project, "job.py", times, TORCHINDUCTOR_CACHE_DIR=host) == 4 * times


RANKS = """
import json, os, sys, torch, torch.distributed as dist
from torch._dynamo.utils import counters

rank = int(os.environ["RANK"])
if rank == 1 and "apart" in sys.argv:
    os.environ["SHAPEWISE_DIR"] = "/dev/null/absent"
torch._functorch.config._sync_decision_cross_ranks = "lockstep" in sys.argv
dist.init_process_group("gloo")
torch.manual_seed(0)

class Net(torch.nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x)))

layers = Net(*(torch.nn.Linear(600, 600, bias=False) for _ in range(3)))
model = torch.compile(torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1))
for _ in range(2):
    model(torch.ones(2, 600) * (rank + 1)).sum().backward()
checksum = round(sum(it.grad.abs().mean().item() for it in layers.parameters()), 3)
results = [None, None]
dist.all_gather_object(results, [counters["stats"]["unique_graphs"], checksum])
if rank == 0:
    print(json.dumps(results))
dist.destroy_process_group()
"""


def ranks(project, *arguments):
    project.write("job.py", RANKS)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = project.run(*launch, "--nproc-per-node=2", "job.py", *arguments, flags=["--reuse-code"])
    traced, checksums = zip(*result(done), strict=True)
    return traced, checksums


@first_level
@pytest.mark.slow
def test_two_ranks_of_ddp_share_code_and_one_with_no_store_compiles_alone(project):
    traced, checksums = ranks(project)
    assert 1 in traced
    assert ranks(project, "apart") == ((0, 1), checksums)


@first_level
@pytest.mark.slow
def test_ranks_all_load_or_where_compiling_is_collective_none_does(project):
    checksums = ranks(project)[1]
    assert ranks(project) == ((0, 0), checksums)
    for _ in range(2):
        assert ranks(project, "lockstep") == ((1, 1), checksums)
    assert "stored code were off" in project.shapewise("why", "--job", "job").stdout


@first_level
@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        "restart.py encoder",
        "restart.py generate",
        *(f"pretrained.py {it}" for it in ("gpt2", "t5", "dinov2")),
    ],
)
def test_a_model_restarts_with_no_tracing_here_and_on_a_new_host(
    project, redis_server, tmp_path, program
):
    def traced(**variables):
        outcome = run(project, *program.split(), flags=["--redis", redis_server.url], **variables)
        return outcome["traced"], outcome["checksum"]

    checksum = pytest.approx(traced()[1], rel=1e-5)
    assert traced() == (0, checksum)
    assert traced(**new_host(project, tmp_path)) == (0, checksum)


WINNER = """
import json, os, sys, torch
from torch._dynamo.utils import counters

def patchify(x):
    # Inductor is many times faster at this with static sizes.
    return x.unflatten(1, (-1, 4)).transpose(0, 1).reshape(-1).sin()

compiled = torch.compile(patchify, dynamic=True)
for rows in map(int, sys.argv[1:]):
    x = torch.randn(rows, 4096)
    for call in range(220):
        if call == 5 and "STANCE" in os.environ:
            torch.compiler.set_stance(os.environ["STANCE"])
        torch.testing.assert_close(compiled(x), patchify(x))
print(json.dumps(counters["stats"]["unique_graphs"]))
"""


@first_level
@pytest.mark.slow
def test_a_winner_is_loaded_and_a_new_hot_shape_has_its_function_traced(project, tmp_path):
    def serve(*sizes, **variables):
        flags = ["--reuse-code", "--specialize", "--hot-after", "4"]
        # On a busy machine, threads that wait for each other hide the difference.
        variables["OMP_NUM_THREADS"] = 1
        done = project.run("job.py", *sizes, flags=flags, SHAPEWISE_LOG="info", **variables)
        assert warnings(done) == []
        return result(done), done.stderr.count("loaded a static variant"), done.stderr

    project.write("job.py", WINNER)
    assert " won, at " in serve(48)[2]
    assert serve(48, TORCHINDUCTOR_CACHE_DIR=tmp_path / "empty")[:2] == (0, 1)
    # The fifth call finds the shape due for a trial, and the sixth must not be traced.
    assert serve(36, STANCE="fail_on_recompile")[0] == 0
    traced, _, log = serve(24)
    assert traced == 1 and "due for a trial" in log and "the variant for [24, 4096]" in log


@first_level
def test_alignment_on_a_device_and_the_bounds_of_a_mark_are_conditions(installed):
    from shapewise.torch._pytorch.state import tensor_traits

    flat = torch.empty(32, device="meta")
    assert tensor_traits(flat[:8]) == tensor_traits(flat[4:12]) != tensor_traits(flat[1:9])
    bounded = [torch.ones(4), torch.ones(4)]
    for tensor, most in zip(bounded, (64, 4096), strict=True):
        torch._dynamo.decorators.mark_unbacked(tensor, 0, max=most)
    assert tensor_traits(bounded[0]) != tensor_traits(bounded[1])


KILLED = """
import os, pathlib, signal, sys, time, torch
from torch._dynamo.utils import counters

torch.compile(lambda x: x * 2)(torch.ones(1, 4))
print(counters["stats"]["unique_graphs"], flush=True)
while len(list(pathlib.Path(os.environ["SHAPEWISE_DIR"]).glob("code/[0-9a-f]*"))) < 2:
    time.sleep(0.05)
os.kill(os.getpid(), signal.SIGKILL)
"""


@first_level
@pytest.mark.slow
def test_a_killed_server_keeps_its_work_and_nothing_is_loaded_without_the_flag(project):
    project.write("job.py", KILLED)
    runs = [
        project.run("job.py", flags=flags, status=None) for flags in (["--reuse-code"],) * 2 + ([],)
    ]
    assert [result(done) for done in runs] == [1, 0, 1]
