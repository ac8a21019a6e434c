"""`shapewise check` on real runs. `tests/core/runs.rs` has the cases that need no PyTorch."""

import json
import sys

import pytest
import torch._functorch.config
from harness import warnings

JOB = """
import os, signal, sys, torch, torch._inductor.config

ending, *dtypes = sys.argv[1:]
if ending == "no-caches":
    torch._inductor.config.force_disable_caches = True
double = torch.compile(lambda x: x * 2, backend="eager")
for dtype in dtypes:
    double(torch.ones(2, dtype=getattr(torch, dtype)))
if ending == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
assert ending != "raises"
"""


def check(project, *flags, status):
    done = project.shapewise("check", "--job", "job", *flags, status=status)
    return done.stdout + done.stderr


@pytest.mark.slow
def test_the_recipe_for_ci_and_each_way_in_which_a_run_leaves_no_record(project):
    project.write("job.py", JOB)
    assert "no profile" in check(project, status=2)
    assert project.run("job.py", "ok", "float32").stderr.startswith(
        "shapewise: job job: 1 graph in"
    )
    project.write("baseline.json", project.shapewise("why", "--job", "job", "--json").stdout)
    assert "passed" in check(project, "--baseline", "baseline.json", status=0)

    done = project.run("job.py", "ok", "float32", "float64")
    assert "2 graphs in" in done.stderr and "(first run: 1 in" in done.stderr
    assert "for dtype (L['x'] was Float and is Double" in check(
        project, "--baseline", "baseline.json", status=1
    )

    # A pipe hides the program's status from `run`.
    hidden = f"{sys.executable} job.py raises float32 | cat"
    project.shapewise("run", "--job", "job", "--", "sh", "-c", hidden)
    assert "did not finish" in check(project, status=2)
    project.run("job.py", "no-caches", "float32")
    assert "could not record" in check(project, status=2)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [("killed", "float32"), ("raises", "float32"), ("raises",)])
def test_a_program_that_calls_install_and_dies_has_not_finished(project, arguments):
    project.write("job.py", f"import shapewise.torch; shapewise.torch.install()\n{JOB}")
    project.stock("job.py", "ok", "float32", SHAPEWISE_JOB="job")
    check(project, status=0)
    project.stock("job.py", *arguments, status=None, SHAPEWISE_JOB="job")
    assert "did not finish" in check(project, status=2)


LOSES_ITS_STORE = """
import os, shutil, torch
from shapewise._process import session

double = torch.compile(lambda x: x * 2, backend="eager")
double(torch.ones(2))
store = os.environ["SHAPEWISE_DIR"]
shutil.copytree(store, "earlier")
double(torch.ones(2).double())
session().flush()
shutil.rmtree(store)
os.rename("earlier", store)
os._exit(0)
"""


def test_a_process_whose_last_record_is_lost_does_not_pass_on_its_earlier_one(project):
    project.write("job.py", LOSES_ITS_STORE)
    assert "2 graphs in" in project.run("job.py").stderr
    assert "could not record" in check(project, "--max-compiles", 1, status=2)


RANKS = """
import sys, torch, torch.distributed as dist, shapewise.torch, counting

shapewise.torch.install()
dist.init_process_group("gloo")

class Net(torch.nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x)))

layers = Net(*(torch.nn.Linear(600, 600) for _ in range(3)))
model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
torch.compile(model, backend=counting.backend)(torch.ones(2, 600)).sum().backward()

class Row(torch.nn.Module):
    def forward(self, x):
        return x[self.index] + 1

with torch._functorch.config.patch(sys.argv[1], True):
    for index in range(3 + 2 * dist.get_rank()):
        (row := Row()).index = index
        torch.compile(row, backend=counting.backend)(torch.ones(8))
with open(f"graphs{dist.get_rank()}", "w") as file:
    file.write(str(counting.symbolic_ints_per_graph))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_torchrun_launch_is_one_run_and_ranks_in_lockstep_take_no_remedy(project):
    project.write("job.py", RANKS)
    names = ("_sync_decision_cross_ranks", "_broadcast_rank0_decision")
    setting = next(name for name in names if hasattr(torch._functorch.config, name))
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = project.stock(*launch, "--nproc-per-node=2", "job.py", setting, SHAPEWISE_JOB="job")
    assert warnings(done) == []
    graphs = [json.loads((project.folder / f"graphs{rank}").read_text()) for rank in (0, 1)]
    assert len(graphs[0]) > 4, "DDP has cut its graph into pieces"
    assert not any(graphs[1])
    (run,) = json.loads(project.shapewise("why", "--job", "job", "--json", "--runs").stdout)
    assert (run["compiles"], run["processes"]) == (len(graphs[1]), 2)
    assert setting in run["remedies_off"]
    check(project, "--max-compiles", len(graphs[1]), status=0)
    assert "for number" in check(project, "--max-compiles", len(graphs[0]), status=1)
