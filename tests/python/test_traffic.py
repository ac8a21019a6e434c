"""Calls are counted in every run, and lessons expire by them."""

import gc
import json
import subprocess
import weakref

import pytest
import torch
from compiling import Graphs, run
from harness import SHAPEWISE

from shapewise import CodeId, Session, _process
from shapewise._native import Dispatcher

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.oldest]


def double(x):
    return x * 2


def shapewise(*arguments):
    _process._finish()
    return subprocess.run(
        [SHAPEWISE, *arguments], capture_output=True, text=True, check=True
    ).stdout


def symbols_by_run(*runs):
    """How many symbols the first graph of each run has."""
    return [run(double, *shapes)[0] for shapes in runs]


def test_calls_are_counted_with_any_backend_and_explain_goes_by_them():
    run(double, *[(rows, 3) for rows in (4, 8, 6, 6, 50)])
    (graph,) = json.loads(shapewise("plan", "--json"))["graphs"]
    assert graph["calls"] == 4 and graph["nanos"] > 0
    assert "from 4 to 8 in compiles; from 6 to 50 in calls" in shapewise("explain")


def test_the_off_switch_counts_nothing_and_so_nothing_expires(monkeypatch):
    monkeypatch.setenv("SHAPEWISE_TRAFFIC", "0")
    assert symbols_by_run(*[[(rows, 3)] for rows in (32, 64, 64, 64, 64, 64)]) == [0, 1, 1, 1, 1, 1]
    assert json.loads(shapewise("plan", "--json"))["graphs"] == []


def test_with_no_counts_to_undo_it_an_expiry_does_not_apply(monkeypatch):
    assert symbols_by_run(*[[(rows, 3)] for rows in (32, 64, 64, 64, 64)])[-1] == 0
    monkeypatch.setenv("SHAPEWISE_TRAFFIC", "0")
    assert run(double, (64, 3), (7, 3)) == [1]


def test_on_a_device_few_calls_are_timed_and_none_stands_for_much_of_the_run():
    weights = {}

    class Device(Dispatcher):
        def attend(self, shape, arguments, weight):
            weights[shape[0]] = weight

    options = {"fingerprint": "f", "dimensions": ["call"], "probes": [(0, None)]}
    counted = Device(Session(), CodeId("f"), id, compile_nanos=0, device_stride=1024, **options)
    for call in range(1, 200_001):
        counted(call)
    for calls in (100, 3000, 200_000):
        so_far = [weight for call, weight in weights.items() if call <= calls]
        assert sum(so_far) == pytest.approx(calls, rel=0.15) and max(so_far) < calls / 20
    assert len(weights) < 500


def test_a_batch_size_that_changed_once_ends_static():
    assert symbols_by_run(*[[(rows, 3)] * 2 for rows in (32, 64, 64, 64, 64, 64)]) == [
        0,
        1,
        1,
        1,
        0,
        0,
    ]
    assert "it was 64 in every call of the last 3 runs, so it starts static" in shapewise("explain")


@pytest.mark.parametrize("last", [7, 1])
def test_runs_that_each_have_a_short_last_batch_never_do(last):
    assert symbols_by_run(*[[(64, 3), (64, 3), (last, 3)]] * 6) == [0, 1, 1, 1, 1, 1]


def test_one_dimension_expires_while_another_goes_on_varying():
    runs = [[(rows, 5), (rows, 9)] for rows in (32, 64, 64, 64, 64)]
    assert symbols_by_run(*runs) == [0, 2, 2, 2, 1]


def test_a_dimension_that_varies_again_must_then_wait_twice_as_long():
    steady = [(64, 3)]
    assert symbols_by_run([(32, 3)], *[steady] * 3) == [0, 1, 1, 1]
    assert run(double, (64, 3), (7, 3)) == [0, 1]
    assert symbols_by_run(*[steady] * 7) == [1] * 6 + [0]


def test_deterministic_algorithms_freeze_expiry():
    torch.use_deterministic_algorithms(True)
    try:
        assert symbols_by_run(*[[(rows, 3)] for rows in (32, 64, 64, 64, 64)]) == [0, 1, 1, 1, 1]
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_warm_profile_does_not_make_retain_graph_fail():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.LayerNorm(4))
    for rows in (3, 5):
        torch._dynamo.reset()
        x, gradients = torch.randn(rows, 4, requires_grad=True), []
        for forward in (torch.compile(model, backend="aot_eager"), model):
            loss = forward(x).sin().sum()
            gradients.append(
                [torch.autograd.grad(loss, x, retain_graph=it) for it in (True, False)]
            )
        torch.testing.assert_close(*gradients)


@pytest.mark.needs_release("2.11")
def test_aot_compile_does_not_keep_the_inputs_alive():
    x = torch.ones(3)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(double, fullgraph=True, backend="eager")
        compiled.aot_compile(((x,), {}))
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_a_backend_that_returns_its_graph_module_is_counted_too():
    graphs = Graphs()
    compiled = torch.compile(double, backend=lambda *it: graphs(*it) and it[0], dynamic=True)
    assert [compiled(torch.ones(rows)).sum() for rows in (3, 4)] == [6, 8]
    assert json.loads(shapewise("plan", "--json"))["graphs"][0]["calls"] == 2
