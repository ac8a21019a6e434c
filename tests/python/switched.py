"""Runs cases that each depend on a switch `K`, which no file shows: `python FILE K [NAME...]`.

It prints, for each, whether the result is what a host with empty caches gives, how many frames were
traced, and how many graphs Inductor built.
"""

import contextlib
import importlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

K = int(sys.argv[1])
# For the cases whose code reads a variable or a file.
os.environ["FACTOR"] = str(K)
Path("factor").write_text(str(K), "utf-8")
X = torch.arange(4.0)
CASES, TRACED = [], []
LIBRARY = torch.library.Library("cases", "FRAGMENT")


def run_counted(self):
    """Stored code must put up with a program that wraps the tracer."""
    TRACED.append(self.f_code.co_name)
    return super(InstructionTranslator, self).run()


InstructionTranslator.run = run_counted


def case(function):
    CASES.append(function)
    return function


def refused(function):
    """A case that is traced at each start, since no condition can stand for what it does."""
    return case(function)


class Named(CustomGraphPass):
    def __init__(self, change, name="a pass"):
        self.change, self.name = change, name

    def __call__(self, graph):
        self.change(graph)

    def uuid(self):
        return self.name


def gives(function, expected, *arguments, **options):
    result = torch.compile(function, **options)(*(arguments or [X]))
    return torch.equal(result, expected)


def operator(name, schema="(Tensor x) -> Tensor", **kernels):
    """As a C++ extension declares one, whose kernels PyTorch does not hand out."""
    LIBRARY.define(name + schema)
    for key, kernel in kernels.items():
        LIBRARY.impl(name, kernel, key)
    return getattr(torch.ops.cases, name)


def inside(name):
    """A module of PyTorch's, by a name that the program's text does not show."""
    return importlib.import_module(f"torch.{name}")


@contextlib.contextmanager
def decomposed(operator, function, table=None):
    rules = inside("_inductor.decomposition")
    with mock.patch.dict(rules.decompositions if table is None else table, {operator: function}):
        rules.fast_random_decomps.cache_clear()
        yield
    rules.fast_random_decomps.cache_clear()


def apart(function):
    """Gives a helper's function the name of the case, and a recompile limit of its own."""
    name = sys._getframe(2).f_code.co_name
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    return function


def cuts_to(count):
    return gives(apart(lambda x: x[: count()]), X[:K])


def raises(error, function):
    try:
        function()
    except error:
        return True
    return False


def counts():
    built = sum(counters["inductor"][f"fxgraph_cache_{it}"] for it in ("miss", "bypass"))
    return len(TRACED), built


def main():
    outcomes = {}
    for function in CASES:
        if function.__name__ in sys.argv[2:] or not sys.argv[2:]:
            before, is_right = counts(), bool(function())
            news = (now - then for then, now in zip(before, counts(), strict=True))
            outcomes[function.__name__] = [is_right, *news]
    print(json.dumps(outcomes))
