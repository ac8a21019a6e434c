"""A feature whose patch cannot go in, or fails, is off with one warning, and the job goes on."""

import json
import logging

import pytest
import torch
from compiling import run
from harness import result, warnings

# One warm parent forks a job for each row, in which that row's target is absent while we patch.
WITHOUT_EACH_TARGET = """
import json, logging, os, sys, torch, torch._dynamo, torch._inductor.compile_fx
import shapewise.torch
from shapewise.torch import _patches
from shapewise.torch._pytorch import patching

def work(backend):
    class Row(torch.nn.Module):
        def forward(self, x):
            return x[self.index].t()

    x = torch.rand(6, 3, 2)
    for index in range(5 if backend == "eager" else 1):
        (row := Row()).index = index
        assert torch.equal(torch.compile(row, backend=backend)(x), row(x))

def job(position):
    row = _patches.TABLE[position]
    module, _, path = row.target.partition(":")
    _patches.TABLE[position] = row._replace(target=f"{module}:{path}_gone.{path}")
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("shapewise").addHandler(handler)
    shapewise.torch.install()
    off = [it.name for it in patching.Feature if not patching.turn_on(it) and it in available]
    work("inductor" if "STORED" in row.feature.name or "START" in row.feature.name else "eager")
    print(json.dumps([row.feature.name, row.target, off, said]), flush=True)

work("inductor")
torch._dynamo.reset()
available = [it for it in patching.Feature if patching.obstacle_to(it) is None]
rows = [at for at, row in enumerate(_patches.TABLE) if row.releases.hold_here()]
firsts = {_patches.TABLE[at].feature: at for at in rows}.values()
for position in rows if sys.argv[1] == "all" else firsts:
    if os.fork() == 0:
        try:
            job(position)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    assert os.wait()[1] == 0, _patches.TABLE[position]
"""


@pytest.mark.parametrize("rows", ["one of each", pytest.param("all", marks=pytest.mark.slow)])
def test_without_a_target_its_feature_alone_is_off(project, quick_inductor, rows):
    project.write("job.py", WITHOUT_EACH_TARGET)
    settings = {"SHAPEWISE_JOB": "job", "SHAPEWISE_REUSE_CODE": 1}
    done = project.stock("job.py", rows, OMP_NUM_THREADS=1, **settings)
    jobs = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(jobs) > 12
    for feature, target, off, said in jobs:
        assert off == [feature], target
        assert len(said) == 1 and "is off: PyTorch" in said[0] and "_gone" in said[0], said


NIGHTLY = """
import torch, torch._dynamo
torch.__version__ = "2.16.0.dev20260101+cpu"
import runpy, shapewise.torch
from shapewise.torch._pytorch import patching
assert shapewise.torch.install()
runpy.run_path("ranks.py")
print(*(it.name for it in patching.Feature if patching.turn_on(it)))
"""


def test_a_release_that_we_have_not_read_gets_only_the_features_that_watch(project):
    project.write("nightly.py", NIGHTLY)
    done = project.stock("nightly.py", "4x4 8x4", SHAPEWISE_JOB="job")
    assert len(warnings(done)) == 1 and "has not been checked against" in done.stderr
    assert done.stdout.splitlines()[-1].split() == [
        *("PROFILE", "SYMBOLS", "GRAPH_COUNT", "BACKWARD_TIME", "CHECKPOINTS", "ARTIFACTS"),
        *("JOB_FOR_ALL_THREADS", "RETAINED_GRAPHS"),
    ]
    assert "varied from 4 to 8" in project.shapewise("explain", "--job", "job").stdout


def double(x):
    return x * 2


def fail(*_, **__):
    raise KeyError("injected")


def said(caplog):
    return [it.getMessage() for it in caplog.records if it.name == "shapewise"]


@pytest.fixture
def features(installed):
    """Turns on again what the test's error turns off."""
    from shapewise.torch._pytorch import patching

    before = dict(patching._is_on)
    yield
    patching._is_on.update(before)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("broken", "news", "graphs"),
    [
        ("_pytorch.symbols.Watcher.before_instruction", "starting dynamic from the", [0, 1]),
        ("_pytorch.symbols.Watcher.quantities", "starting dynamic from the", [0, 1]),
        ("_pytorch.threads.offer", "the profile failed", [1]),
        ("_model.compilation.identify", "the profile failed", [0, 1]),
        ("_model.subjects.subject_of", "without its record and remedies", [1]),
        ("_model.sites.site_of", "without counting its calls", [1]),
    ],
)
def test_an_error_of_ours_costs_a_feature_and_one_warning(
    features, monkeypatch, caplog, broken, news, graphs
):
    def shifted(x):
        return x + (x.size(0) + 1)

    run(shifted, 3, 5)
    monkeypatch.setattr(f"shapewise.torch.{broken}", fail)
    assert run(shifted, 3, 5) == graphs
    (warning,) = said(caplog)
    assert news in warning and "KeyError: 'injected'" in warning


def test_guards_that_cannot_be_read_cost_only_the_causes(features, monkeypatch, caplog):
    class Row(torch.nn.Module):
        def forward(self, x):
            return x[self.index]

    monkeypatch.setattr("shapewise.torch._pytorch.guards.failures", fail)
    graphs = torch._dynamo.testing.CompileCounter()
    for index in range(12):
        (row := Row()).index = index
        torch.compile(row, backend=graphs)(torch.ones(12))
    assert (graphs.frame_count, len(said(caplog))) == (4, 1)


def test_dynamos_logs_end_at_the_users_line(installed, caplog):
    logger = logging.getLogger("torch._dynamo.convert_frame")
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.DEBUG, logger.name):
            torch.compile(double, backend="eager")(torch.ones(2))
    finally:
        logger.removeHandler(caplog.handler)
    (start,) = {it.getMessage() for it in caplog.records if "start compiling" in it.getMessage()}
    assert "shapewise/torch" not in start and "test_dynamos_logs_end_at_the_users_line" in start


def test_the_fast_start_does_not_wait_for_a_job_id(project):
    project.write(
        "job.py",
        """
        import sys, shapewise.torch, torch
        shapewise.torch.install()
        torch.compiler.config.job_id = "late"
        torch.compile(lambda x: x)
        from shapewise.torch._pytorch import patching
        print(patching.is_on(patching.Feature.FAST_START))
        """,
    )
    assert project.stock("job.py", SHAPEWISE_REUSE_CODE=1).stdout.strip() == "True"


@pytest.mark.needs_release("2.14")
def test_a_postponed_package_is_imported_when_pytorch_uses_it(project):
    project.write(
        "job.py",
        """
        import json, sys, torch
        torch.compile(lambda x: x)
        from torch._functorch._activation_checkpointing.graph_info_provider import GraphInfoProvider
        from torch._inductor.remote_cache import RedisRemoteCacheBackend

        def loaded():
            return [it for it in ("networkx", "redis") if it in sys.modules]

        before = loaded()
        graph = GraphInfoProvider(["a", "b"], [("a", "b")], [], {}, {}).full_joint_nx_graph
        client = RedisRemoteCacheBackend("id")._redis
        print(json.dumps([before, loaded(), [*graph.edges], type(client).__module__]))
        """,
    )
    found = result(project.run("job.py", flags=["--reuse-code"]))
    assert found == [[], ["networkx", "redis"], [["a", "b"]], "redis.client"]
