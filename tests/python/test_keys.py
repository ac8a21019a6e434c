"""The keys of stored code hold all that bears on it, whether or not a file shows the change."""

import importlib
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
import typing_extensions
from harness import ROOT, cases_in, result
from torch._inductor import ir

NAMES = cases_in("key_cases.py", "rule_cases.py")
HARMLESS = {"threads_with_no_cpp", "setting_that_is_left_out", "compiled_on_one_rank"}
HARMLESS |= {"weights_that_the_tracer_marks"}
NEVER_CACHED = {"lowering_that_reads_a_file", "constant_in_the_programs_memory"}
NEVER_CACHED |= {"number_in_the_programs_memory", "decomposition_of_a_replacement"}
NEVER_CACHED |= {"pattern_with_no_function_of_the_programs", "lowering_that_counts", "pattern"}
NEVER_CACHED |= {"lowering_of_what_a_pass_with_a_uuid_inserts", "subclass_of_a_matcher"}
NEVER_CACHED |= {"rank_of_a_pattern", "method_that_is_set_on_a_matcher"}
NEVER_CACHED |= {"partial_method_of_the_compiler", "descriptor_in_the_compiler"}
NEVER_CACHED |= {
    "patch_that_only_a_pattern_calls",
    "function_that_a_backend_makes_a_target",
    "kernel_that_inductor_traces_again",
    "rule_that_inductor_runs_for_a_write",
    "offset_that_an_operators_lowering_reads",
    "rule_that_turns_an_operator_into_a_write",
}
SECOND_LEVEL = {"shared_storage", "offset", "gradient_formula", "fake_kernel"}
SECOND_LEVEL |= {"frozen_number", "frozen_weights_that_are_tied", "frozen_weights_over_one_memory"}
SECOND_LEVEL |= {"strides_that_a_pass_hides", "check_in_a_formula"}
ALWAYS_TRACED = SECOND_LEVEL | NEVER_CACHED | {"pass_that_reads_the_environment"}
ALWAYS_TRACED |= {"enum_that_a_pass_finds_on_a_node", "enum_that_a_lowering_is_given"}
ALWAYS_TRACED |= {"class_that_a_pass_finds_on_a_node", "object_that_an_early_pass_notes"}

AS_A_LOWERING = {"is_pass": True, "differentiates": False, "trusts_uuids": False}

pytestmark = pytest.mark.usefixtures("quick_inductor")


def run_cases(project, k, *names):
    shutil.copy(ROOT / "tests/python/rule_cases.py", project.folder)
    return project.switched("key_cases.py", k, *names)


@pytest.mark.needs_release("2.14")
@pytest.mark.slow
def test_a_pass_a_lowering_a_flag_and_a_gradient_formula_are_in_the_keys(project):
    names = {"helper_of_a_pass", "lowering", "attention_backend", "gradient_formula"}
    run_cases(project, 2, *names, "threads_with_no_cpp")
    assert run_cases(project, 3, *names, "threads_with_no_cpp")[0] == names


@pytest.mark.needs_release("2.14")
@pytest.mark.slow
def test_a_change_to_the_compiler_is_a_miss_at_both_levels_and_no_change_is_a_hit(
    project, monkeypatch
):
    # Another test may have left some of these graphs in Inductor's cache.
    monkeypatch.setenv("TORCH_COMPILE_CACHE_KEY_TAG", "all cases")
    assert run_cases(project, 2)[0] == set(NAMES)
    assert run_cases(project, 3) == [set(NAMES) - HARMLESS] * 2
    assert run_cases(project, 2) == [ALWAYS_TRACED, NEVER_CACHED]
    why = project.shapewise("why", "--job", "job", "--json").stdout
    assert "the lowering of aten.tan.default can read open()" in why


@pytest.mark.oldest
@pytest.mark.slow
def test_the_second_level_follows_the_aten_graph_on_any_release(project):
    # With no stored code, PyTorch 2.8 gives other strides than eager too.
    names = SECOND_LEVEL - {"offset", "strides_that_a_pass_hides"}
    names |= {"attention_backend", "decomposition", "lowering"}
    run_cases(project, 2, *names)
    run_cases(project, 3, *names)
    assert run_cases(project, 2, *names)[1] == set()


@pytest.mark.needs_release("2.14")
@pytest.mark.slow
@pytest.mark.parametrize("imports", ["", "import torch._inductor.decomposition"])
def test_a_late_patch_reaches_no_more_after_a_load_than_after_a_compile(project, imports):
    program = f"""
        import torch
        {imports}
        x, zeros = torch.ones(4), torch.zeros
        torch.compile(lambda x: torch.t(x))(x)
        torch.zeros = lambda *args, **kwargs: zeros(*args, **kwargs)
        with torch.device("meta"):
            assert torch.zeros(1).is_meta
        torch.zeros = zeros
        from torch._inductor.decomposition import register_decomposition
        register_decomposition(torch.ops.aten.sin.default)(lambda x: x * 2)
        assert torch.allclose(torch.compile(lambda x: x.sin())(x), x.sin())
    """
    project.write("job.py", program)
    for _ in range(2):
        project.run("job.py", flags=["--reuse-code"])
    project.shapewise("check", "--job", "job", "--no-traces")


@pytest.mark.needs_release("2.14")
@pytest.mark.slow
@pytest.mark.parametrize(("flag", "runs"), [("--reuse-code", 2), ("--background", 1)])
def test_a_kernel_that_only_its_lowering_registers_fails_no_call(project, flag, runs):
    program = """
        import torch, torch._inductor.config
        from watching import settle
        def matmul(a, b, out):
            torch.mul(a.diagonal()[:, None], b, out=out)
        torch._inductor.config.external_matmul = [matmul]
        options = {"max_autotune": True, "max_autotune_gemm_backends": "ATEN"}
        ones = torch.ones(768, 768)
        product = torch.compile(lambda a, b: a @ b, options=options)
        for _ in range(2):
            assert torch.equal(product(torch.eye(768), ones), ones)
            settle()
    """
    project.write("job.py", program)
    for name in ("processes.py", "watching.py"):
        shutil.copy(ROOT / "tests/python" / name, project.folder)
    # With no stored code, a second run fails on Inductor's own cache, as it does in stock PyTorch.
    for _ in range(runs):
        project.run("job.py", flags=[flag])


@pytest.mark.needs_release("2.14")
def test_every_module_of_settings_is_in_the_key():
    from shapewise.torch._pytorch import configuration

    root = Path(torch.__file__).parent
    found = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for path in root.rglob("*config*.py")
        if "testing" not in path.parts
        and re.search(r"(?m)^_?install_config_module\(", path.read_text("utf-8"))
    }
    assert found == set(configuration.MODULES)


# These choose a tool or a folder, are for messages or tests, or turn the compiler off.
NOT_OF_THE_CODE = re.compile(
    r"CI|CXX|CUDACXX|(CONDA|HALIDE|FX_GRAPH_SHOW|AOTI|KMP)_\w+|\w*COMPILE_ONLY|ProgramFiles"
    r"|\w+_(\w*PATH|HOME|ROOT|PREFIX|DIR|DEBUG|LOGLEVEL|ADVICE|MISSING|GXX|POOL|DATA_PTR)"
    r"|TORCHDYNAMO_DISABLE"
)
# The first shows in the backend, and the second in the host's instructions. The third is of cuBLAS.
SEEN_ELSEWHERE = {"TORCH_COMPILE_BACKEND", "ATEN_CPU_CAPABILITY", "CUBLAS_WORKSPACE_CONFIG"}


@pytest.mark.needs_release("2.16")
def test_every_variable_that_the_compiler_reads_is_classed():
    from shapewise.torch._pytorch import configuration

    root, read = Path(torch.__file__).parent, set()
    for folder in ("_dynamo", "_inductor", "_functorch", "_subclasses", "_higher_order_ops", "fx"):
        for path in (root / folder).rglob("*.py"):
            if not re.fullmatch(r"_?config\.py|test_.*", path.name):
                pattern = r'(?:environ(?:\.get)?[(\[]|getenv\(|get_env_val\()\s*"(\w+)"'
                read.update(re.findall(pattern, path.read_text("utf-8")))
    others = {it for it in read if not configuration.VARIABLE.fullmatch(it)}
    assert "TORCH_BISECT_MAX" in read - others
    assert {it for it in others if not NOT_OF_THE_CODE.fullmatch(it)} == SEEN_ELSEWHERE


# Of the variables that ATen's library names: those of TorchScript, of messages and of the network,
# those that set a flag which is in the key, and the one that the host's key has.
NOT_OF_A_GRAPH = re.compile(
    r"PYTORCH_(FUSION|JIT|TENSOREXPR|TEST)\w*|TORCH_(JIT|LIBRARY|SHOW|SYMBOLIZE|INCLUDE|PROFILER)_\w+"
    r"|TORCH_(\w*ADDR2LINE\w*|CUSTOM_TERMINATE|AUTOGRAD_SHUTDOWN_\w+)"
    r"|TORCH_(DISTRIBUTED|FR|GLOO|NCCL|TCPSTORE)_\w+"
    r"|TORCH_(ALLOW_TF32|BLAS_PREFER|LINALG_PREFER)_\w+|ATEN_CPU_CAPABILITY"
)


@pytest.mark.needs_release("2.16")
def test_every_variable_that_aten_reads_is_in_the_key_or_is_listed():
    from shapewise.torch._pytorch import configuration

    library = (Path(torch.__file__).with_name("lib") / "libtorch_cpu.so").read_bytes()
    found = re.findall(rb"\0((?:TORCH|PYTORCH|ATEN)_[A-Z\d_]+)(?=\0)", library)
    others = {it for it in map(bytes.decode, found) if not NOT_OF_A_GRAPH.fullmatch(it)}
    assert "TORCH_LINEAR_FLATTEN_3D" in others
    assert [it for it in others if not configuration.VARIABLE.fullmatch(it)] == []


def test_the_manual_gives_each_reason_for_leaving_a_setting_out():
    from shapewise.torch._pytorch import configuration

    manual = (ROOT / "docs" / "restarts.md").read_text("utf-8").lower()
    assert [it for it in configuration.LEFT_OUT if it.lower() not in manual] == []


@pytest.mark.needs_release("2.14")
@pytest.mark.parametrize(
    ("rule", "unknown"),
    [
        (lambda x: torch.nn.functional.linear(torch._int_mm(x, x), torch.einsum("ij", x)), None),
        (lambda x: x * np.sqrt(np.prod(x.shape)) * torch.finfo(torch.half).eps, None),
        (lambda x: torch.utils._pytree.tree_map(torch.ops.aten.neg.default, x), None),
        (lambda it: it in (torch.ops.prim.layout.default, torch.ops.prim.device.default), None),
        (lambda it: torch.Tag.nondeterministic_seeded in it.tags, None),
        (lambda _: torch.utils._mode_utils.no_dispatch(), "torch._C._DisableTorchDispatch"),
        (lambda x: x * torch.cuda.memory_allocated(), "torch.cuda.memory.memory_allocated"),
        (lambda x: typing_extensions.get_annotations(x), "typing_extensions.get_annotations"),
        (lambda x: x * len(np.get_printoptions()), "numpy.get_printoptions"),
    ],
)
def test_untraced_code_may_use_what_is_listed(rule, unknown):
    from shapewise.torch._features.stored_code import _reach

    hidden = _reach.of(rule, differentiates=True).unknown
    assert (hidden and hidden.what) == unknown


DRAWS, ORIGIN = "PyTorch's random generator", "where a node came from"


@pytest.mark.needs_release("2.14")
@pytest.mark.parametrize(
    ("lowering", "unknown"),
    [
        (lambda it: it.meta.update(it.meta) or it.meta.get("val") or "val" in it.meta, None),
        (lambda _: torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.enabled, None),
        (lambda _: torch.randint(1, 9, ()), DRAWS),
        (lambda _: torch.nn.functional.dropout(torch.logspace(0, 1, 9)), DRAWS),
        (lambda x: torch.ops.aten.normal_functional.default(x), DRAWS),
        (lambda it: torch.ops.prims.inductor_seed(it.device), DRAWS),
        (lambda _: torch.ops.aten.from_file("factor"), "a file"),
        (lambda x: x.shape[0].node.hint, "the attribute hint"),
        (lambda x: torch.ops.aten._has_same_storage_numel(x, x), "the size of a storage"),
        (lambda x: ir.FlexibleLayout.same_ordered([2], x.get_size()), "same_ordered"),
        (lambda x: ir.Pointwise.create(ranges=ir.FlexibleLayout.contiguous_strides(x)), None),
        (lambda it: it.meta["grapharg"], "the real inputs of the call"),
        (lambda it: "stack_trace" in it.meta, ORIGIN),
        (lambda it: any(name.endswith("_trace") for name in it.meta), ORIGIN),
        (lambda x: torch._functorch.partitioners._tensor_nbytes(x), "_tensor_nbytes"),
        (lambda _: torch.backends.python_native.triton.enabled, "python_native"),
        (lambda _: torch.backends.cudnn.benchmark_limit, "benchmark_limit"),
        (lambda _: torch.backends.cuda.cufft_plan_cache.size, "cufft_plan_cache"),
    ],
)
def test_a_lowering_may_not_go_by_what_no_key_holds(lowering, unknown):
    from shapewise.torch._features.stored_code import _reach

    hidden = _reach.of_added(lowering, **AS_A_LOWERING).unknown
    assert unknown in hidden.what if unknown else hidden is None


EXTENSION = """
#include <Python.h>
static PyObject *size(PyObject *, PyObject *) { return PyLong_FromLong(64); }
static PyMethodDef methods[] = {{"size", size, METH_NOARGS}, {}};
static PyType_Slot slots[] = {{Py_tp_methods, methods}, {}};
static PyType_Spec tile = {"tiles.Tile", 0, 0, Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef tiles = {PyModuleDef_HEAD_INIT, "tiles", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_tiles() {
    PyObject *module = PyModule_Create(&tiles);
    PyModule_AddObject(module, "Tile", PyType_FromSpec(&tile));
    return module;
}
"""


@pytest.mark.needs_release("2.14")
def test_native_code_beside_the_script_is_not_plain(tmp_path, monkeypatch):
    from shapewise.torch._features.stored_code import _reach

    (tmp_path / "tiles.cpp").write_text(EXTENSION)
    headers = "-I" + sysconfig.get_path("include")
    command = ["g++", "-shared", "-fPIC", headers, "tiles.cpp", "-o", "tiles.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    tiles = importlib.import_module("tiles")

    def unknown(used):
        return _reach.of(lambda: used).unknown

    for it in (tiles.size, tiles.Tile, tiles.Tile(), tiles.Tile.size, tiles.Tile().size):
        assert re.search("native code|a Tile", unknown(it).what)
    assert unknown(len) is None


@pytest.mark.needs_release("2.14")
def test_a_lowering_that_holds_inductors_table_is_not_followed_into_it():
    from torch._inductor.lowering import lowerings

    from shapewise.torch._features.stored_code import _reach

    def lowering(x):
        return lowerings[torch.ops.aten.neg.default](x)

    assert _reach.of_added(lowering, **AS_A_LOWERING).unknown is None


@pytest.mark.needs_release("2.14")
def test_two_operators_whose_names_run_together_alike_have_their_own_formulas():
    from shapewise.torch._pytorch import declarations

    formulas = {("run_on", "too"): lambda _, it: it, ("run", "on_too"): lambda _, it: -it}
    for name, formula in formulas.items():
        torch.library.define("::".join(name), "(Tensor x) -> Tensor")
        torch.library.register_autograd("::".join(name), formula)
    for (space, name), formula in formulas.items():
        assert formula in declarations.formulas(getattr(getattr(torch.ops, space), name))


@pytest.mark.needs_release("2.14")
def test_the_seed_of_hashes_is_in_the_key_of_untraced_code(monkeypatch):
    from shapewise.torch._features.stored_code import _reach

    def digest(seed):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        return _reach.of(lambda x: getattr(x, "neg", None) or [*{"sin", "cos"}][:1]).whole("it")

    assert digest("1") == digest("1") != digest("2")


def test_only_the_folders_of_installers_hold_packages():
    from shapewise.torch._pytorch import layers

    folders = ("lib/site-packages", "lib/dist-packages", "repository/ml-packages")
    assert [layers.is_of_program(f"/{it}/passes.py") for it in folders] == [False, False, True]


SHIPPED = """
import importlib, json, torch
import torch._inductor.compile_fx
from torch._inductor import fx_passes
from shapewise.torch._pytorch import extensions, overrides

for it in ("pre_grad", "joint_graph", "post_grad", "freezing_patterns"):
    importlib.import_module(f"{fx_passes.__name__}.{it}").lazy_init()
print(json.dumps([overrides.unknown_kernel(), *(it.title for it in extensions.found())]))
"""


@pytest.mark.slow
def test_nothing_that_pytorch_ships_is_taken_for_the_programs(project):
    project.write("job.py", SHIPPED)
    assert result(project.run("job.py")) == [None]
