"""The nets under stored frames: the program's digest, the list of acts, and the checker."""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import shutil
from collections import OrderedDict, deque
from pathlib import Path
from types import MappingProxyType, ModuleType, SimpleNamespace

import pytest
from harness import result, warnings

pytestmark = [pytest.mark.needs_release("2.14"), pytest.mark.usefixtures("quick_inductor")]


def code_in(module):
    from shapewise.torch._features.stored_code._bytecode import nested

    return nested(compile(inspect.getsource(module), module.__file__, "exec"))


def tracers_code():
    from torch._dynamo import symbolic_convert, variables

    names = (f"{variables.__name__}.{it.name}" for it in pkgutil.iter_modules(variables.__path__))
    modules = [symbolic_convert, *map(importlib.import_module, names)]
    return [code for module in modules for code in code_in(module)]


def test_every_handler_of_the_installed_release_is_classed_once():
    import torch._dynamo

    from shapewise.torch._pytorch import acts

    handlers = set(filter(None, map(acts.handler_in, tracers_code())))
    handlers |= {
        it.__name__ for it in torch._dynamo.variables.base.VariableTrackerMeta.all_subclasses
    }
    lists = [acts.GUARDED, acts.GUARDED_BEFORE_2_16, acts.RECORDED, *acts.REFUSED.values()]
    listed = " ".join(lists).split()
    assert len(listed) == len(set(listed)) and handlers <= set(listed)


def test_every_function_that_is_observed_exists():
    import torch._dynamo

    from shapewise.torch._pytorch import observers

    others = [torch._guards, torch._dynamo.guards, torch._dynamo.utils, torch._dynamo.trace_rules]
    others += [torch._dynamo.output_graph, torch._dynamo.resume_execution, torch._dynamo.eval_frame]
    codes = [*tracers_code(), *(code for module in others for code in code_in(module))]
    known = {code.co_qualname for code in codes}
    for name in {*observers.AT_START, *observers.AT_END}:
        if (method := name.rpartition("SetVariable.")[2]) in observers.OF_SETS:
            assert known & {f"BaseSetVariable.{method}", f"SetVariable.{method}"}
        else:
            assert name in known


def test_every_place_where_the_tracer_reads_a_source_for_itself_is_observed():
    readers = {it.co_qualname for it in tracers_code() if "get_value" in it.co_names}
    # The second builds a variable of what it reads, and the third has a method of that name.
    assert readers == {"is_reusable", "stamp_out_subgraph", "DynamoTritonHOPifier"}


def test_all_that_a_fake_tensor_takes_from_an_input_is_accounted_for():
    from torch._subclasses.meta_utils import MetaTensorDesc

    compared = """
        id ndim dtype device size stride layout type requires_grad is_leaf is_inference is_conj
        is_parameter dynamo_dynamic_indices dynamo_hint_overrides storage storage_offset is_view
        base is_neg view_func creation_meta grad is_traceable_wrapper_subclass attrs opaque_attrs
        is_functional is_legacy_batchedtensor autograd_meta_from fake_mode ctx
    """
    refused = """
        is_sparse sparse_dim dense_dim is_coalesced crow_indices col_indices ccol_indices
        values is_mkldnn is_nested nested_int is_functorch_wrapped is_batchedtensor unwrapped bdim
        is_gradtrackingtensor level current_level functorch_stack data row_indices
    """
    fields = {it.name for it in dataclasses.fields(MetaTensorDesc)}
    assert fields <= {*compared.split(), *refused.split()}


def test_all_that_a_triton_kernel_holds_is_accounted_for():
    from triton.runtime import autotuner, jit

    from shapewise.torch._pytorch import triton_kernels

    follow_from_the_parts = """
        _src arg_names base_fn signature params constexprs module used_global_vals hash _fn_name
        pre_hook post_hook file_name starting_line_number def_file_line_number def_file_col_number
    """
    are_for_eager_launches = """
        cache cache_results _do_bench bench_time best_config configs_timings nargs restore_copies
        device_caches kernel compile ASTSource CompiledKernel launch_metadata pre_run_hooks _repr
        version _hash_lock
    """
    kinds = [autotuner.Autotuner, autotuner.Heuristics, *jit.JITFunction.__mro__[:2]]
    held = re.findall(r"self\.(?!__)(\w+)(?:: [^=]+)? = ", "".join(map(inspect.getsource, kinds)))
    known = triton_kernels.PARTS + follow_from_the_parts + are_for_eager_launches
    assert len(held) > 30 and {*held} <= {*known.split()}


def search(project, seed, first, last, *parts):
    """What came of the seeded programs' stored code in a run for each of `parts`."""
    for name in ("seeded_changes.py", "seeded_subjects.py"):
        shutil.copy(Path(__file__).with_name(name), project.folder)
    runs = []
    for number, part in enumerate(("before", *parts)):
        flag = "--verify-code" if part in ("all", "changed") else "--reuse-code"
        arguments = ("seeded_changes.py", seed, first, last, part)
        options = {"job": f"job{first}", "timeout": 3600, "PYTHONHASHSEED": number}
        done = project.run(*arguments, flags=[flag], **options)
        runs.append(result(done))
        project.write(f"{part}-{first}.json", done.stdout)
    return runs


def events(case):
    return {event for event, _ in case["events"]} - {"Carried"}


def test_the_checker_finds_no_difference_until_a_condition_is_removed(project):
    _, checked = search(project, 0, 0, 12, "all")
    assert [case for case in checked["cases"] if "Differed" in events(case)] == []
    unchanged = [events(case) for case in checked["cases"] if not case["is_changed"]]
    assert unchanged.count({"Verified"}) > 0.9 * len(unchanged)
    assert [events(case) for case in checked["removed"]] == [{"Differed"}] * 5
    # What ran is what was traced.
    assert {case["name"]: case["result"] for case in checked["removed"]}[
        "type_registered_0_with_a_gap"
    ] == 2
    failure = " ".join(project.shapewise("check", "--job", "job0", status=1).stdout.split())
    assert "its stored code is wrong and was dropped, because in the graph it has" in failure
    assert "starts at 0` where tracing gives `G['it'] starts at 4`" in failure


@pytest.mark.slow
def test_no_difference_in_two_thousand_changes_and_nine_in_ten_programs_load(project):
    changed, loaded, wrong = [], [], []
    for first in range(1, 691, 230):
        before, same, checked = search(project, 1, first, first + 230, "same", "changed")
        pairs = zip(before["cases"], same["cases"], strict=True)
        wrong += [now for then, now in pairs if now["result"] != then["result"]]
        wrong += [case for case in checked["cases"] if "Differed" in events(case)]
        loaded += [events(case) == {"Loaded"} for case in same["cases"]]
        changed += [case for case in checked["cases"] if case["is_changed"] and events(case)]
        print(f"{len(changed)} changes, {sum(loaded)} of {len(loaded)} load, wrong: {wrong}")
    assert wrong == [] and len(changed) >= 2000 and sum(loaded) > 0.9 * len(loaded)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["argument", "default"])
def test_no_use_of_a_value_hides_a_change_in_it(project, route):
    shutil.copy(Path(__file__).with_name("paired_values.py"), project.folder)
    found = result(project.run("paired_values.py", route, flags=["--reuse-code"], timeout=1800))
    assert not found["stale"] and found["tried"] > 500, found


def test_untraced_code_that_reaches_a_value_has_another_key_when_it_changes():
    from paired_values import PAIRS, make

    from shapewise.torch._features.stored_code import _reach

    def reach(it):
        def read():
            labels = it.__doc__, it.__module__, it.__annotations__, it.__file__, it.__all__
            return it.a, it.b, it.level, labels

        return _reach.of(read)

    pairs = {text: [reach(make(text, k)) for k in (0, 1)] for text in PAIRS}
    assert [text for text, (one, other) in pairs.items() if one == other and not one.unknown] == []


def test_describing_a_value_runs_none_of_its_methods():
    from shapewise.torch._features.stored_code import _describe, _reach

    ran = []
    names = "iter getitem getattr getstate reduce getnewargs len repr str call"
    methods = [*(f"__{it}__" for it in names.split()), "items", "keys", "uuid"]
    members = {name: lambda *_, name=name: ran.append(name) for name in methods}
    bases = (object, list, tuple, set, frozenset, dict, OrderedDict, deque, int, str)
    values = [type("Odd", (base,), members)() for base in bases]
    values.append(type("Slotted", (), members | {"__slots__": ["unset"]})())
    for value in (*values, MappingProxyType(values[0]), MappingProxyType(values[5])):
        _describe.Describer().exactly(value), _reach.of(value)
    assert ran == []


def test_comments_and_lines_are_no_edit_and_all_else_is(tmp_path, monkeypatch):
    from shapewise.torch._features.stored_code import _program

    def loaded(own, version):
        (tmp_path / "own.py").write_text(own, encoding="utf-8")
        (tmp_path / "installed.py").write_text("", encoding="utf-8")
        for old in tmp_path.glob("*.dist-info"):
            shutil.rmtree(old)
        (metadata := tmp_path / f"Some.Name-{version}.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: Some.Name\nVersion: {version}\n", "utf-8")
        (metadata / "RECORD").write_text("installed.py,,\n", encoding="utf-8")
        for cached in vars(_program).values():
            getattr(cached, "cache_clear", lambda: None)()

    modules = {name: ModuleType(name) for name in ("own", "installed")}
    monkeypatch.setattr(_program, "sys", SimpleNamespace(modules=modules))
    loaded("class A:\n  def unused(self): return 1", "1.0")
    for name, module in modules.items():
        module.__file__ = str(tmp_path / f"{name}.py")
    program = _program.Program.loaded()
    loaded("# A comment.\n\nclass A:\n    def unused(self):\n        return 1  # Another.", "1.0")
    assert program.change() is None and program.identity() == _program.Program.loaded().identity()
    loaded("class A:\n  def unused(self): return 2", "1.1")
    assert program.change() == "A.unused was edited, in own.py"
    del modules["own"]
    assert program.change() == "the version of installed: 1.0, now 1.1"


JOB = """
import json, sys, torch, helper
from torch._dynamo.utils import counters

def late(x):
    import late
    return x[: late.SIZE]

def sized(x):
    return x[: helper.SIZE]

if "gap" in sys.argv:
    from shapewise.torch._pytorch import acts
    acts._LISTED.remove("call_sorted")
    sized = lambda x: x[: sorted([1, helper.SIZE])[1]]
compiled = torch.compile(sized)
sizes = [len(compiled(torch.ones(n))) for n in (8, 9)] + [len(torch.compile(late)(torch.ones(8)))]
print(json.dumps([counters["stats"]["unique_graphs"], *sizes]))
"""


@pytest.mark.slow
def test_an_edit_costs_one_trace_and_the_checker_agrees_with_what_loads(project):
    def run(*arguments, flag="--reuse-code"):
        done = project.run("job.py", *arguments, flags=[flag])
        assert warnings(done) == []
        why = json.loads(project.shapewise("why", "--job", "job", "--json").stdout)
        rows = [it for it in why["stored_code"] if it["event"] != "carried"]
        return result(done), {it["reason"] or it["event"] for it in rows}

    project.write("job.py", JOB)
    project.write("helper.py", "SIZE = 2\ndef unused(): return 1")
    project.write("late.py", "SIZE = 3")
    assert run()[0] == [3, 2, 2, 3]
    project.edit("helper.py", "SIZE", "# A comment.\nSIZE")
    assert run() == ([0, 2, 2, 3], {"loaded"})
    assert run(flag="--verify-code") == ([2, 2, 2, 3], {"verified"})
    project.shapewise("check", "--job", "job")
    project.edit("helper.py", "return 1", "return 2")
    assert run() == ([2, 2, 2, 3], {"unused was edited, in helper.py"})
    project.edit("late.py", "3", "4")
    assert run() == ([1, 2, 2, 4], {"loaded", "late.py was edited"})
    assert run() == ([0, 2, 2, 4], {"loaded"})
    (reason,) = run("gap")[1] - {"loaded"}
    assert "needs the tracer's call_sorted" in reason and reason.endswith("job.py:15")


PLACES = """
import json, sys, torch
from torch._dynamo.utils import counters

@torch.compiler.disable
def note(places):
    caller = sys._getframe(2)
    places.append(list(caller.f_code.co_positions())[caller.f_lasti // 2])

def noting(x, places):
    x = x[1:]
    note(places)
    x = x[1:]
    note(places)
    return x[1:], note(places)

eager, compiled = [], []
noting(torch.ones(8), eager), torch.compile(noting)(torch.ones(8), compiled)
print(json.dumps([counters["stats"]["unique_graphs"], eager, compiled]))
"""


@pytest.mark.slow
def test_loaded_code_has_the_lines_that_its_function_has_now(project):
    def run():
        traced, eager, compiled = result(project.run("job.py", flags=["--reuse-code"]))
        assert compiled == eager
        return traced, [it[0] for it in compiled]

    project.write("job.py", PLACES)
    traced, lines = run()
    project.edit("job.py", "def noting", "\ndef noting")
    project.edit("job.py", "    x = x[1:]\n    note(", "    x = x[1:]" + "\n" * 71 + "    note( ")
    assert traced and run() == (0, [lines[0] + 71, lines[1] + 141, lines[2] + 141])
