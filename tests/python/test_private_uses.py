"""A program whose text reaches into the compiler gets no stored code, and any other does."""

import importlib.util
import json
import py_compile
import sys
import textwrap
import types
import zipfile

import pytest
from harness import result

pytestmark = pytest.mark.needs_release("2.14")

CPP = "torch._inductor.codegen.cpp"
LOWERING = "torch._inductor.lowering"
TABLE = "torch._decomp.decomposition_table"
# Each text, and how its reason goes on after the file's name.
REACHING = [
    (f"import {CPP}\nif False: {CPP}.DTYPE_TO_CPP.clear()", f"2 uses {CPP}.DTYPE_TO_CPP.clear"),
    (f"def late():\n from {CPP} import CppOverrides as it\n it.tanh = 1", f"3 changes {CPP}.CppOv"),
    (f"from {CPP} import DTYPE_TO_CPP", f"1 uses {CPP}.DTYPE_TO_CPP"),
    (f"try: from {CPP} import cexpr\nexcept ImportError: cexpr = None", f"1 uses {CPP}.cexpr"),
    ("from torch._inductor.utils import get_code", "1 uses torch._inductor.utils.get_code"),
    (f"from {CPP} import *", f"1 uses {CPP},"),
    (f"import torch\nlate = lambda: getattr({CPP}, 'cexpr')", f"2 uses {CPP}.cexpr"),
    (f"from unittest import mock\nmock.patch('{CPP}.cexpr')", f"2 changes {CPP}.cexpr"),
    (
        "from unittest import mock\nmock.patch(target='torch._refs.add')",
        "2 changes torch._refs.add",
    ),
    (f"PATCHES = {{'{CPP}.cexpr': 1}}", f"1 uses {CPP}.cexpr"),
    ("from torch._functorch.partitioners import pointwise_ops", "1 uses torch._functorch.part"),
    (f"NAMES = {{'module': '{CPP}'}}", f"1 uses {CPP},"),
    (f"import {LOWERING} as it\nlate = lambda: print(it)", f"2 uses {LOWERING},"),
    (f"import torch\ndef late(): {LOWERING}.mul = 1", f"2 changes {LOWERING}.mul"),
    ("import torch\nlate = lambda: setattr(torch._refs.add, 'a', 1)", "2 changes torch._refs.add"),
    ("import torch._decomp\ntorch._decomp.decompositions.__dict__", "2 uses torch._decomp"),
    ("from torch._subclasses.fake_impls import op_implementations_dict", "1 uses torch._subcl"),
    ("from torch._library._out_variant import register_out_variant", "1 uses torch._library"),
    ("def late(it): it._inductor.codegen.cpp.CppOverrides.sin = 1", f"1 changes {CPP}.CppOv"),
    (f"import torch\ndef late(a, b): {TABLE}[a] = {TABLE}[b]", f"2 uses {TABLE},"),
    (f"import torch\ndef late(a): {TABLE}.pop(a)", f"2 uses {TABLE}.pop"),
    ("def late(it, a, b): it._decomp.register_decomposition(a)(b)", "1 uses torch._decomp.reg"),
    ("def late(operator, key, kernel): operator.py_impl(key)(kernel)", "1 uses py_impl"),
    ("def late(operator): operator.py_kernels.clear()", "1 uses py_kernels"),
    ("def late(it, wrap):\n @it.py_impl(0)\n @wrap\n def kernel(x): return x", "2 uses py_impl"),
    (f"from {LOWERING} import make_fallback", f"1 uses {LOWERING}.make_fallback"),
]
HARMLESS = [
    "import torch._inductor.config\ndef late(): torch._inductor.config.triton.cudagraphs = True",
    "from torch._inductor import config, metrics\ndef late(): metrics.reset(); config.patch(a=1)",
    "import torch._functorch.config as it\ndef late(): it.activation_memory_budget = 0.5",
    "from torch._inductor.codecache import FxGraphCache\nlate = lambda: FxGraphCache.clear()",
    "from torch._inductor.utils import fresh_cache, run_and_get_code",
    "from torch._inductor.lowering import make_pointwise, mul, register_lowering",
    "from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake",
    "from torch._decomp import get_decompositions",
    "from torch._higher_order_ops import while_loop\nlate = lambda *it: while_loop(*it)",
    "import torch\ndef late(a):\n @torch._decomp.register_decomposition(a)\n def it(x): return x",
    f"import torch\nlate = lambda a: a in {TABLE} and {TABLE}[a]",
    "def late(operator, key): operator.py_impl(key)(lambda x: x)",
    "import torch\nlate = lambda self: (self._inductor, torch._C._functorch.is_batchedtensor)",
    f"import logging\nlogging.getLogger('{CPP}')\nLEVELS = {{'{CPP}': 10}}",
    f"import typing\nif typing.TYPE_CHECKING:\n from {CPP} import CppKernel",
    f"'''{CPP}'''\n# {CPP}.cexpr = None\nimport {CPP}",
    "import torch\nhasattr(torch._inductor, 'codegen')",
]


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """Imports the texts as the modules `own0`, `own1` and so on, and gives the reason if any."""
    from shapewise.torch._features.stored_code import _private_uses, _reasons
    from shapewise.torch._pytorch import libraries

    def refusal(*texts):
        for count, text in enumerate(texts):
            (tmp_path / f"own{count}.py").write_text(text, "utf-8")
        importlib.invalidate_caches()
        modules = [importlib.import_module(f"own{count}") for count in range(len(texts))]
        monkeypatch.setattr(_private_uses, "is_of_program", lambda it: it in modules)
        try:
            return _private_uses.require_harmless()
        except _reasons.NotStorable as error:
            return str(error)
        finally:
            for it in modules:
                del sys.modules[it.__name__]

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(libraries, "_is_set_aside", False)
    return refusal


@pytest.mark.parametrize(("text", "reason"), REACHING)
def test_a_line_that_reaches_into_the_compiler_is_named(refusal, text, reason):
    assert refusal(text).startswith(f"own0.py:{reason}")


@pytest.mark.parametrize("text", HARMLESS)
def test_settings_hooks_and_tools_are_harmless(refusal, text):
    assert refusal(text) is None


@pytest.mark.parametrize(
    "text",
    [
        "from own0 import cpp\ncpp.DTYPE_TO_CPP",
        "import own0\nown0.cpp.DTYPE_TO_CPP",
        "def late():\n from own0 import cpp; cpp.DTYPE_TO_CPP",
    ],
)
def test_a_module_that_another_file_has_imported_is_followed(refusal, text):
    reason = refusal("from torch._inductor.codegen import cpp", text)
    assert reason.startswith(f"own1.py:2 uses {CPP}.DTYPE_TO_CPP")


@pytest.mark.parametrize("form", ["zip", "bytecode", "subclass", "name"])
def test_the_text_of_any_kind_of_module_is_found(tmp_path, monkeypatch, form):
    from shapewise.torch._features.stored_code import _private_uses, _reasons
    from shapewise.torch._pytorch import libraries

    name, folder = "sched" if form == "name" else "own", tmp_path
    (file := folder / f"{name}.py").write_text(f"from {CPP} import DTYPE_TO_CPP", "utf-8")
    if form == "zip":
        with zipfile.ZipFile(folder := folder / "own.zip", "w") as archive:
            archive.write(file, file.name)
    elif form == "bytecode":
        py_compile.compile(file, file.with_suffix(".pyc"))
        file.unlink()
    spec = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
    module = importlib.util.module_from_spec(spec)
    if form == "subclass":
        module.__class__ = type("Lazy", (type(module),), {})
    monkeypatch.setattr(libraries, "_is_set_aside", False)
    monkeypatch.setattr(_private_uses, "sys", types.SimpleNamespace(modules={name: module}))
    with pytest.raises(_reasons.NotStorable, match=rf"{name}\.pyc?:1 uses torch\._inductor"):
        _private_uses.require_harmless()


@pytest.mark.slow
def test_a_table_of_plain_values_is_never_stale(project, quick_inductor):
    program = """
        import sys, torch
        from torch._inductor.codegen import cpp
        if sys.argv[1] == "wide":
            cpp.DTYPE_TO_COMPUTATION_DTYPE[torch.float32] = torch.float64
        print(torch.compile(lambda x: x.sum())(torch.tensor([1e8, *[1.0] * 14, -1e8])).item())
    """
    project.write("job.py", textwrap.dedent(program).lstrip())
    sums = [result(project.run("job.py", it, flags=["--reuse-code"])) for it in ("narrow", "wide")]
    assert sums == [0, 14]
    (row,) = json.loads(project.shapewise("why", "--job", "job", "--json").stdout)["stored_code"]
    assert "job.py:4 uses" in row["reason"] and "only the runs that need it" in row["advice"]
