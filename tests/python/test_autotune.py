"""How `shapewise.autotune` chooses a config for a Python callable."""

import dataclasses
import time

import numpy as np
import pytest
from tuning import BLOCKS, State, dawdle
from tuning import quick as quick

import shapewise


def test_one_sweep_serves_a_class_and_the_fastest_config_wins():
    @shapewise.autotune(BLOCKS, key=["n"])
    def kernel(n, block):
        dawdle(unless=block == (16 if n < 1000 else 32))
        return n

    for n, block in [(300, 16), (400, 16), (512, 16), (3000, 32), (300, 16)]:
        assert (kernel(n), kernel.best_config) == (n, {"block": block})
    assert [sweep.shapes for sweep in kernel.sweeps] == ["n=257..512", "n=2049..4096"]
    median, low, high = kernel.sweeps[0].timings[0]
    assert 0.003 <= low <= median <= high


def test_arrays_enter_the_key_by_shape_type_and_stride_class():
    kernel = shapewise.autotune(BLOCKS)(lambda x, block: x.sum())
    x = np.ones((40, 40), np.float32)
    for array in (x, x[:39], x.T, x.astype(np.int8), np.broadcast_to(x[0], (40, 40))):
        kernel(array)
    kernel(x=x)
    assert [sweep.shapes.removeprefix("x[0]=33..64 x[1]=33..64 ") for sweep in kernel.sweeps] == [
        "x:float32[*,1]",
        "x:float32[1,*]",
        "x:int8[*,1]",
        "x:float32[0,1]",
    ]


def scale(x, out, block):
    """The block of 8 is much the fastest, and skips the last element."""
    dawdle(unless=block == 8)
    end = -1 if block == 8 else None
    out[:end] = x[:end] * 3


@pytest.mark.parametrize("reference", [None, lambda x, out: np.multiply(x, 3, out=out)])
@pytest.mark.parametrize(
    ("x", "is_solved"),
    [
        (np.linspace(1, 2, 50), False),
        (np.zeros(50), False),
        (np.ones(50), True),
        (np.arange(50), True),
    ],
)
def test_a_wrong_config_never_wins(reference, x, is_solved, caplog):
    out = x * 3 if is_solved else np.zeros(50)
    kernel = shapewise.autotune(BLOCKS, reference=reference)(scale)
    kernel(x, out)
    assert kernel.best_config != {"block": 8}
    assert np.array_equal(out, x * 3)
    assert "element 49 of out" in kernel.sweeps[0].failures[0]
    assert "config block=8 cannot win" in caplog.text


def test_a_winner_does_not_serve_sizes_that_it_gets_wrong():
    @shapewise.autotune([{"block": 1}, {"block": 2}, {"block": 64}], key=["n"])
    def total(x, n, block):
        dawdle(unless=block == 64)
        return x[: n // block * block].sum()

    sizes = [1024, 640, 1000, 768, 998, 1022]
    assert [total(np.ones(n), n) for n in sizes] == sizes
    assert [sweep.winner == 2 for sweep in total.sweeps] == [True, False]


def test_rounding_is_not_a_wrong_answer():
    @shapewise.autotune(BLOCKS, reference=lambda a, b: a.astype(np.float64) @ b)
    def matmul(a, b, block):
        return sum(a[:, k : k + block] @ b[k : k + block] for k in range(0, len(b), block))

    draw = np.random.default_rng(0)
    matmul(draw.standard_normal((50, 999), np.float32), draw.standard_normal((999, 50), np.float32))
    assert matmul.sweeps[0].failures == {}


def test_when_every_config_fails_the_causes_are_listed_and_nothing_is_stored():
    broken = [True]

    @shapewise.autotune(BLOCKS, key=["n"])
    def kernel(n, block):
        if broken[0] or block == 8:
            raise RuntimeError(f"no room for {block}")

    with pytest.raises(shapewise.Error) as caught:
        kernel(5)
    assert str(caught.value).splitlines()[1:] == [
        f"  block={block}: RuntimeError: no room for {block}" for block in (8, 16, 32)
    ]
    broken[0] = False
    kernel(5)
    assert kernel.sweeps[0].failures == {0: "RuntimeError: no room for 8"}


@pytest.mark.parametrize("error", [NameError("typo"), KeyboardInterrupt()])
def test_programming_errors_and_interrupts_propagate(error):
    @shapewise.autotune(BLOCKS)
    def kernel(x, block):
        x += 1
        raise error

    x = np.zeros(3)
    with pytest.raises(type(error)) as caught:
        kernel(x)
    assert caught.value is error
    assert not x.any()


def test_pruning_goes_by_callback_then_cap_then_model():
    pruning = {
        "early_config_prune": lambda configs, named, **_: configs[named["n"] :],
        "perf_model": lambda n, block: -block,
        "top_k": 0.5,
    }
    configs = [{"block": block} for block in range(10)]
    kernel = shapewise.autotune(configs, ["n"], pruning, max_configs=5)(lambda n, block: None)
    kernel(3)
    assert list(kernel.sweeps[0].timings) == [5, 6, 7]
    kernel(9)
    assert (len(kernel.sweeps), kernel.best_config) == (1, {"block": 9})
    with pytest.raises(ValueError, match="it left no config"):
        kernel(10)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"configs": []}, "configs: the list is empty"),
        ({"configs": [8]}, "configs: 8 is neither a dict"),
        ({"configs": [{"blok": 8}]}, "configs: .* has no parameter 'blok'"),
        ({"key": ["m"]}, "key: .* has no parameter 'm'"),
        ({"key": "n"}, "key: 'n' is not a list"),
        ({"key": ["block"]}, "key: block is set by the configs"),
        ({"prune_configs_by": {"topk": 1}}, "prune_configs_by: 'topk'"),
        *[
            ({"prune_configs_by": {"top_k": bad}}, "^top_k: ")
            for bad in (0, -1, 0.0, 1.5, float("nan"), "2", True)
        ],
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        shapewise.autotune(**{"configs": BLOCKS, **keywords})(lambda n, block: None)


def test_a_call_cannot_pass_what_the_configs_set():
    kernel = shapewise.autotune(BLOCKS)(lambda n, block: None)
    for call in (lambda: kernel(1, block=8), lambda: kernel(1, 8)):
        with pytest.raises(ValueError, match="block is set by the configs"):
            call()


def test_switches(monkeypatch, capfd):
    def runs(configs=BLOCKS, **variables):
        calls = []
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"SHAPEWISE_{name}", value)
            shapewise.autotune(configs, ["n"])(lambda n, block: calls.append(block))(7)
        return len(calls)

    assert runs(BLOCKS[:1]) == runs(DISABLE="1") == 1
    assert runs(AUTOTUNE_CACHE="0", AUTOTUNE_CALLS="1") == 3 * 2 + 1
    assert runs(AUTOTUNE_CALLS="1", AUTOTUNE_MAX_CONFIGS="2") == 2 * 2 + 1
    assert runs(AUTOTUNE_PRINT="1") > 1
    assert "for [n=5..8] in" in capfd.readouterr().err
    assert runs() == 1
    assert runs(AUTOTUNE_FORCE="1") > 1
    assert runs(BLOCKS[:2]) > 1
    with pytest.raises(ValueError, match="SHAPEWISE_AUTOTUNE_CALLS"):
        runs(AUTOTUNE_CALLS="many")


def test_a_long_sweep_shows_progress(monkeypatch, capfd):
    monkeypatch.setenv("SHAPEWISE_AUTOTUNE_CALLS", "1")
    pauses = [3.05]
    shapewise.autotune(BLOCKS, ["n"])(lambda n, block: pauses and time.sleep(pauses.pop()))(1)
    assert "for [n=1]: 1 of 3 configs tried after" in capfd.readouterr().err


def test_within_torch_compile_only_the_winner_is_traced():
    import torch

    traced = []

    def backend(graph, inputs):
        traced.extend(node.args[1] for node in graph.graph.nodes if node.target == "split")
        return graph.forward

    kernel = shapewise.autotune(BLOCKS)(lambda x, block: torch.cat(x.split(block)))
    x = torch.randn(100)
    assert torch.equal(torch.compile(lambda x: kernel(x * 2), backend=backend)(x), x * 2)
    assert traced == [kernel.best_config["block"]]


def test_two_configs_that_share_a_fault_do_not_vouch_for_each_other():
    @shapewise.autotune([{"block": block} for block in (32, 2, 1, 64, 4)], key=["n"])
    def total(x, n, block):
        dawdle(unless=block == 64)
        return x[: n // block * block].sum()

    assert [total(np.ones(n), n) for n in (1024, 980)] == [1024, 980]


@pytest.mark.parametrize("wrap", ["masked", "sparse"])
def test_a_wrong_answer_in_an_unusual_array_never_wins(wrap):
    import torch

    @shapewise.autotune(BLOCKS)
    def kernel(x, block):
        dawdle(unless=block == 8)
        answer = x * (2 if block == 8 else 3)
        return np.ma.array(answer) if wrap == "masked" else torch.tensor(answer).to_sparse()

    kernel(np.ones(4))
    assert list(kernel.sweeps[0].failures) == [0]


def test_arrays_within_other_arguments_enter_the_key():
    kernel = shapewise.autotune(BLOCKS)(lambda held, block: None)
    for hold in (State, lambda x: {"x": x}, lambda x: [x]):
        for x in (np.ones(40), np.ones(41), np.ones(40, np.int8), np.ones(400)):
            kernel(hold(x))
    assert len(kernel.sweeps) == 3 * 3


def test_a_winner_keeps_serving_when_no_more_trials_can_run():
    @shapewise.autotune(BLOCKS, key=["n"])
    def kernel(values, n, block):
        dawdle(unless=block == 16)

    def block_for(values, n):
        kernel(values, n)
        return kernel.best_config["block"]

    assert [block_for([], n) for n in (300, 400)] == [16, 16]
    assert {block_for(iter([]), 400) for _ in range(250)} == {16}


def test_a_record_in_the_key_must_match_exactly():
    kernel = shapewise.autotune(BLOCKS, key=["how"])(lambda how, block: None)
    relu, gelu = (dataclasses.make_dataclass(name, []) for name in ("Relu", "Gelu"))
    records = [relu(), gelu(), State(12), State(16), {"heads": 12}, {"heads": 16}]
    for how in records * 2:
        kernel(how)
    assert len(kernel.sweeps) == len(records)


def test_a_pruned_config_is_not_run_as_a_witness():
    pruning = {"early_config_prune": lambda configs, named, **_: configs[named["n"] % 2 :]}
    ran = []

    @shapewise.autotune(BLOCKS, ["n"], pruning)
    def kernel(n, block):
        dawdle(unless=block == 16)
        ran.append((n, block))

    kernel(300)
    kernel(301)
    assert (301, 32) in ran and (301, 8) not in ran
