"""The jobs that people run restart with no trace, and a change to what they depend on is a miss."""

import json
import shutil
from importlib.metadata import version

import pytest
from harness import ROOT, cases_in, result, warnings

pytestmark = [pytest.mark.needs_release("2.14"), pytest.mark.usefixtures("quick_inductor")]

FLEX = "score_of_flex_attention"
OPTIMIZERS = {"hyperparameter", "kind_of_state", "optimizer_that_is_resumed"}
# The switch changes only what the stored code reads as it runs.
HARMLESS = {"body_of_an_operator", "contents_of_a_static_tensor", "optimizer_that_is_resumed"}
QUICK = {"variable", "module_among_the_globals", "break_in_a_callee", "frame_that_is_given_up"}
QUICK |= {"fake_kernel", "gradient_formula", "source_of_a_triton_kernel", "metadata_of_a_subclass"}
QUICK |= {"setting_that_a_subclass_reads", "hyperparameter", "function_mode"}
ALWAYS_TRACED = OPTIMIZERS if version("torch").startswith("2.14.") else set()
TWO_RANKS = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"


def why(project):
    return json.loads(project.shapewise("why", "--job", "job", "--json").stdout)


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(QUICK, id="some"),
        pytest.param(cases_in("job_cases.py") - {FLEX}, id="all", marks=pytest.mark.slow),
        pytest.param({FLEX}, id="flex", marks=pytest.mark.slow),
    ],
)
def test_no_change_is_a_hit_and_a_change_is_a_miss(project, monkeypatch, names):
    def traced(switch, **options):
        return project.switched("job_cases.py", switch, *names, **options)[0]

    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", str(int(FLEX in names)))
    assert traced(2) == names
    assert traced(2) == names & ALWAYS_TRACED
    assert traced(3) == names - (HARMLESS - ALWAYS_TRACED)
    reasons = " ".join(it["reason"] for it in why(project)["stored_code"])
    assert "SETTINGS.factor: 2, now 3" in reasons
    if names != QUICK:
        traced(2, flag="--verify-code")
        events = {it["event"] for it in why(project)["stored_code"]}
        assert events <= {"verified", "carried", "unverified", "unstored"}


SUBJECTS = """
    unguarded fold subclass patch pass operator gradient input handler object rank constant reach
    package addition unlisted
"""
KINDS = [f"{it}_cases.py" for it in SUBJECTS.split()]
UNGUARDED = {"variable_that_was_unset", "order_of_keys_that_are_tuples", "operator_that_raised"}
UNGUARDED |= {"method_of_metadata", "config_of_a_package", "pass_of_a_package"}
UNGUARDED |= {"patch_of_a_helper", "tangent_of_an_input", "branch_of_a_formula"}
UNGUARDED |= {"constant_that_counts", "function_that_was_no_key", "divisor_that_becomes_zero"}


def copy_cases(project):
    for name in KINDS:
        shutil.copy(ROOT / "tests/python" / name, project.folder)
    shutil.copytree(ROOT / "tests/python/installed", project.folder / "site-packages")


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(UNGUARDED, id="some"),
        pytest.param(
            cases_in(*KINDS),
            id="all",
            marks=[pytest.mark.slow, pytest.mark.needs_release("2.16")],
        ),
    ],
)
def test_a_change_that_no_guard_sees_is_a_miss(project, names):
    def traced(switch):
        return project.switched("unguarded_cases.py", switch, *names)[0]

    copy_cases(project)
    assert traced(2) == names
    if names != UNGUARDED:
        assert traced(2) == cases_in(*KINDS, marks="refused")
    assert traced(3) == names - {"operator_that_a_pass_registers"}


@pytest.mark.slow
def test_an_entry_of_inductors_whose_operator_is_not_registered_is_built_again(project):
    copy_cases(project)
    for _ in range(2):
        assert all(project.switched("unguarded_cases.py", 2, "operator_that_a_pass_registers"))
        shutil.rmtree(project.store)


COMPOSITES = """
import json, torch
from torch._dynamo.utils import counters

library = torch.library.Library("own", "DEF")
for name in ("inner", "outer"):
    library.define(name + "(Tensor x) -> Tensor")
library.impl("inner", lambda x: x[1:], "CompositeImplicitAutograd")
library.impl("inner", lambda x: x[1:], "CUDA")
library.impl("outer", lambda x: torch.ops.own.inner(x), "CompositeImplicitAutograd")
size = len(torch.compile(lambda x: torch.ops.own.outer(x))(torch.ones(4)))
print(json.dumps([size, counters["stats"]["unique_graphs"]]))
"""


@pytest.mark.slow
def test_composite_operators_load_although_inductor_lists_them_as_it_is_imported(project):
    project.write("job.py", COMPOSITES)
    runs = [result(project.run("job.py", flags=["--reuse-code"])) for _ in range(2)]
    assert runs == [[3, 1], [3, 0]]


def restart(project, tmp_path, command, **variables):
    """Runs a job, and then again on a host with nothing but the store."""
    for host in ({}, {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "new", "CXX": tmp_path / "absent"}):
        done = project.run(*command.split(), flags=["--reuse-code"], **host, **variables)
        assert warnings(done) == []
    outcome = result(done)
    assert [outcome[it] for it in ("frames", "built", "wrong")] == [0, 0, 0]
    project.shapewise("check", "--job", "job", "--no-traces")


@pytest.mark.slow
def test_a_real_model_and_its_lora_restart(project, tmp_path):
    restart(project, tmp_path, "adapted.py")


@pytest.mark.slow
@pytest.mark.needs_release("2.16")
@pytest.mark.parametrize(
    "command",
    [
        *("trainer_lora.py", "trainer_lora.py --usual"),
        *("custom_op_model.py", "torchao_int8.py", "compiled_optimizer.py"),
        *(f"{TWO_RANKS} titan_fsdp2.py {it}" for it in ("", "--selective", "--tensor-parallel")),
    ],
)
def test_a_job_restarts_on_a_new_host_and_the_checker_agrees(project, tmp_path, command):
    restart(project, tmp_path, command)
    uncompiled = [it["function"] for it in why(project)["uncompiled"] if not it["whole"]]
    assert uncompiled == ["LlamaDecoderLayer.forward"] * ("--usual" in command)
    done = project.run(*command.split(), flags=["--verify-code"])
    assert warnings(done) == [] and result(done)["wrong"] == 0
    project.shapewise("check", "--job", "job")
    assert "verified" in {it["event"] for it in why(project)["stored_code"]}


RANKS = """
import torch, torch.distributed as dist
from restarting import differing, frames, report, start, stop

dist.init_process_group("gloo")
class Layer(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight.T

layer = Layer(32, 32, bias=False)
start()
# A wrapper that is collected before the backward pass would leave the other rank waiting.
model = torch.nn.parallel.DistributedDataParallel(layer)
torch.compile(model)(torch.eye(32)).backward(torch.eye(32))
stop()
by_rank = [None] * dist.get_world_size()
dist.all_gather_object(by_rank, (differing([layer.weight.grad], [torch.eye(32)]), len(frames)))
if dist.get_rank() == 0:
    report(sum(wrong for wrong, _ in by_rank), frames=sum(count for _, count in by_rank))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_ranks_restart(project, tmp_path):
    project.write("job.py", RANKS)
    restart(project, tmp_path, f"{TWO_RANKS} job.py")


@pytest.mark.slow
def test_a_miss_names_the_edit_or_the_count_of_threads(project):
    def reasons(**variables):
        project.run("serve.py", flags=["--reuse-code"], **{"OMP_NUM_THREADS": 1} | variables)
        return {it["reason"] for it in why(project)["stored_code"] if it["event"] == "missed"}

    shutil.copy(ROOT / "examples" / "serve.py", project.folder)
    assert "nothing was stored for it yet" in reasons()
    assert reasons(OMP_NUM_THREADS=2) == {"threads: 1, now 2"}
    assert reasons() == set()
    project.edit("serve.py", "nn.Linear(32, 1)", "nn.Linear(32, 1, True)")
    assert reasons() == {"Ranker.__init__ was edited, in serve.py"}
    project.edit("serve.py", ".relu()", ".abs()")
    assert reasons() == {"Ranker.forward was edited"}


@pytest.mark.slow
def test_a_kernel_in_torchscript_is_never_stale(project):
    program = """
        import sys, torch
        text = f"def kernel(x):\\n  return x * ({sys.argv[1]} if x.storage_offset() > 0 else 1)\\n"
        unit, library = torch.jit.CompilationUnit(text), torch.library.Library("own", "DEF")
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", unit.kernel, "CompositeImplicitAutograd")
        print(torch.compile(lambda x: torch.ops.own.scale(x[1:]))(torch.ones(2)).item())
    """
    project.write("job.py", program)
    assert [result(project.run("job.py", it, flags=["--reuse-code"])) for it in (2, 3)] == [2, 3]
