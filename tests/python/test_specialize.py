"""The `shapewise` backend and `run --specialize`, on real Inductor."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import pytest
from harness import result, warnings

HERE = Path(__file__).parent
CASES, PROBE, RANKS = (HERE / f"specialize_{name}.py" for name in ("cases", "probe", "ranks"))
SPECIALIZE = ("--specialize", "--hot-after", "4")

pytestmark = pytest.mark.usefixtures("quick_inductor")


def graphs(project):
    plan = json.loads(project.shapewise("plan", "--job", "job", "--json").stdout)
    return {graph["function"].split(".")[1]: graph for graph in plan["graphs"]}


@pytest.mark.parametrize(
    "variants",
    [
        pytest.param(
            {"mutation": 1, "mutated_aliases": 0, "graph_breaks": 2, "checkpointing": 1}, id="some"
        ),
        pytest.param(
            {
                "odd_strides": 2,
                "aliases_in_one_call": 1,
                "numbers": 1,
                "autocast": 1,
                "threads": 2,
                "inference_mode": 1,
                "subgraphs": 1,
                "sizes_from_data": 1,
                "random_numbers": 1,
            },
            id="the rest",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_results_match_eager(project, variants):
    # Older releases cannot compile this variant, and the generic graph stays in use.
    if int(version("torch").split(".")[1]) < 16:
        variants = {name: count for name, count in variants.items() if name != "subgraphs"}
    seen = result(project.stock(CASES, *variants, SHAPEWISE_HOT_AFTER=4))

    assert {name: counts["variants"] for name, counts in seen.items()} == variants
    assert {name: counts["verdicts"] for name, counts in seen.items()} == variants
    refusals = [line for counts in seen.values() for line in counts["refusals"]]
    assert len(refusals) == ("mutated_aliases" in variants)
    assert all("may write to inputs that share storage" in it for it in refusals)


@pytest.mark.slow
def test_verdicts_are_measured_once_and_remembered(project):
    remembered = ["wins", "loses", "fails", "loses_backward", "deterministic"]
    once = ["many_shapes", "no_more_compiles", "cost_rule", "recomputed", "disk_is_full"]
    done = project.run(PROBE, *remembered, *once, flags=SPECIALIZE)
    first = result(done)

    assert first["wins"]["ran"].startswith("GGGGV")
    assert first["wins"]["ran"].endswith("VVVVVG")
    assert first["wins"]["traced"] == [[5, 17]], "the variant keeps the program's options"
    for name in ("loses", "loses_backward"):
        assert "V" in first[name]["ran"]
        assert first[name]["ran"].endswith("G" * 10)
    assert first["fails"]["ran"] == "G" * 20
    warning, passing = warnings(done)
    assert "No space left" in passing
    assert "no static code for this); the generic graph stays in use" in warning
    assert [size for size, _ in first["many_shapes"]["traced"]] == [5, 6, 7, 8]
    assert first["no_more_compiles"] == {"ran": "G" * 11, "traced": []}
    # A compile is taken to cost a second or more, which is 20 calls unless they are held up.
    assert first["cost_rule"]["ran"].startswith("G" * 10)
    assert first["cost_rule"]["ran"].endswith("V")
    assert set(first["recomputed"]["ran"].split()) == {"GGGG", "VVVV"}

    stored = graphs(project)
    outcomes = [[verdict["outcome"] for verdict in stored[name]["verdicts"]] for name in remembered]
    assert outcomes == [["won"], ["lost"], ["failed"], ["lost"], ["won"]]
    assert stored["disk_is_full"]["verdicts"] == []
    hot = [(hot["shape"], hot["calls"]) for hot in stored["wins"]["hot_shapes"]]
    assert hot == [([5], 90), ([6], 1)]

    done = project.run(PROBE, *remembered, flags=SPECIALIZE, LATER=1)
    second = result(done)

    assert second["wins"]["ran"] == "V" * 90 + "G"
    for name in ("loses", "fails", "loses_backward"):
        assert (set(second[name]["ran"]), second[name]["traced"]) == ({"G"}, [])
    assert second["deterministic"]["ran"] == "V" * 90 + "G" * 20
    assert warnings(done) == []
    assert graphs(project)["wins"]["calls"] == 2 * 91


@pytest.mark.slow
def test_ranks_try_only_shapes_from_stored_traffic(project, tmp_path):
    def train(name):
        def rank(number):
            settings = {"SHAPEWISE_JOB": "job", "SHAPEWISE_HOT_AFTER": 4}
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            arguments = (RANKS, number, tmp_path / name)
            return result(project.stock(*arguments, GLOO_SOCKET_IFNAME=loopback, **settings))

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(rank, range(2)))

    assert train("first") == [{"variants": 0, "verdicts": 0, "refusals": []}] * 2
    assert train("second") == [{"variants": 2, "verdicts": 2, "refusals": []}] * 2


@pytest.mark.slow
def test_a_killed_server_and_its_forked_worker_keep_their_traffic(project):
    done = project.run(PROBE, "forked_and_killed", flags=["--specialize"], status=None, LIFETIME=8)

    assert done.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL)
    assert graphs(project)["forked_and_killed"]["calls"] == 3 + 4


@pytest.mark.gpu
def test_calls_on_a_gpu_are_timed_with_events(project):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    project.write(
        "serve.py",
        """
        import torch

        def scaled(x):
            return torch.softmax(x * 0.5, -1)

        compiled = torch.compile(scaled, dynamic=True)
        for _ in range(500):
            x = torch.randn(20000, 7, device="cuda")
            torch.testing.assert_close(compiled(x), scaled(x))
        """,
    )
    project.run("serve.py", flags=SPECIALIZE)

    graph = graphs(project)["scaled"]
    [verdict] = graph["verdicts"]
    assert (graph["calls"], graph["nanos"] > 0, verdict["variant_nanos"] > 0) == (500, True, True)
    assert torch.cuda.get_device_name() in verdict["environment"]
