"""A process that has loaded its code goes on as one that has compiled it."""

import pytest
from harness import result, warnings

pytestmark = [pytest.mark.needs_release("2.14"), pytest.mark.usefixtures("quick_inductor")]

JOB = """
import gc, json, operator, sys, torch, torch._dynamo, weakref

before = set(sys.modules)
square, x = torch.compile(lambda x: x @ x), torch.eye(32)
gc.disable()
square(first := x.clone())
first = weakref.ref(first)
report = {"is_freed": first() is None}
gc.enable()
report["has_compiler"] = "torch._inductor.compile_fx" in sys.modules
report["depth"] = sys.getrecursionlimit()

multiply, torch.mm = torch.mm, None
report["is_right"] = torch.equal(square(x), x)
torch.mm = multiply

packages = ("torch.", "concurrent.", "multiprocessing.", "importlib.", "unittest.", "logging.")
public = (it for it in sys.modules if it.startswith(packages) and "._" not in it)
report["new"] = [it for it in public if it not in before and it.rpartition(".")[0] in before]
for name in sys.argv[1:]:
    package, _, rest = name.partition(".")
    operator.attrgetter(rest)(sys.modules[package])
report["saved"] = len(torch.compiler.save_cache_artifacts()[1].inductor_artifacts)
print(json.dumps(report))
"""


def run(project, *arguments):
    done = project.run("job.py", *arguments, flags=["--reuse-code"])
    assert warnings(done) == []
    return result(done)


# On older releases a load imports the compiler anyway.
@pytest.mark.needs_release("2.16")
@pytest.mark.slow
def test_a_load_leaves_what_a_compile_does_and_a_later_patch_misses_the_graph(project):
    project.write("job.py", JOB)
    names = run(project)["new"]
    assert "torch.nn.attention.flex_attention" in names
    report = run(project, *names, "torch.ops.quantized_decomposed.quantize_per_tensor")
    assert (report["has_compiler"], report["is_right"]) == (False, True)
    assert (report["is_freed"], report["saved"]) == (True, 1)
    # A build raises the recursion limit.
    assert report["depth"] >= 3000


PATCHING = """
import json, sys, torch

x, multiply = torch.eye(32), torch.mm
torch.compile(lambda x: x @ x)(x)
if sys.argv[1:]:
    torch.mm = lambda a, b: multiply(a, b)
print(json.dumps(torch.compile(lambda x, y: x @ y)(x, x * 2).sum().item()))
"""


@pytest.mark.slow
def test_a_compiler_that_is_imported_late_misses_a_patch_as_stock_does(project):
    project.write("job.py", PATCHING)
    assert [run(project), run(project, "patched")] == [64, 64]


RECOMPILING = """
import json, sys, torch

torch._dynamo.config.error_on_recompile = True
first = torch.compile(lambda x: x[:1])
try:
    print(json.dumps([len(first(torch.ones(2, dtype=getattr(torch, it)))) for it in sys.argv[1:]]))
except torch._dynamo.exc.RecompileError:
    print(json.dumps("refused"))
"""


@pytest.mark.slow
def test_a_program_that_forbids_recompiles_gets_its_error(project):
    project.write("job.py", RECOMPILING)
    assert [run(project, "half"), run(project, "float", "half")] == [[1], "refused"]
