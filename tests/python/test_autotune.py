"""`shapewise.autotune` on Python callables. Sleeping makes the winners certain."""

import _thread
import ctypes
import dataclasses
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from harness import result

import shapewise
from shapewise import _log, _process
from shapewise._autotune import _arrays

BLOCKS = [{"block": 8}, {"block": 16}, {"block": 32}]


@pytest.fixture(autouse=True)
def quick(isolated, monkeypatch, tmp_path):
    monkeypatch.setenv("SHAPEWISE_JOB", tmp_path.name)
    monkeypatch.setenv("SHAPEWISE_AUTOTUNE_WARMUP", "0")


def dawdle(unless):
    if not unless:
        time.sleep(0.003)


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


@dataclasses.dataclass
class State:
    weights: object


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_kernel_that_works_in_place_gives_the_same_result_tuned_as_untuned(library):
    module = __import__(library)

    def kernel(x, overlap, state, nested, raw, block):
        layouts.add((x.strides if library == "numpy" else x.stride(), float(x.sum())))
        for start in range(0, len(x), block):
            x[start : start + block] *= 2
        overlap += x[0, 0] + random.random()
        state.weights += 1
        nested["steps"].append(float(overlap.sum()))
        raw[0] += 1
        return x

    def outcome(function, **config):
        random.seed(1)
        base, state = module.arange(400.0).reshape(20, 20), State(module.ones(3))
        nested, raw = {"steps": []}, bytearray(1)
        x = base[1:, ::2]
        assert function(x, base[2], state, nested, raw, **config) is x
        return base.tolist(), state.weights.tolist(), nested, raw, random.random()

    layouts = set()
    tuned = shapewise.autotune(BLOCKS, key=["x"])(kernel)
    assert outcome(tuned) == outcome(kernel, block=8)
    assert (len(tuned.sweeps[0].timings), len(layouts)) == (3, 1)


def test_named_objects_are_restored_and_named_arrays_zeroed_for_trials():
    class Tally:
        count = 0

    seen = []

    @shapewise.autotune(BLOCKS, key=[], restore_value=["tally"], reset_to_zero=["total"])
    def kernel(tally, total, block):
        seen.append((tally.count, int(total[0])))
        tally.count += 1
        total += 1

    tally, total = Tally(), np.full(1, 5)
    kernel(tally, total)
    assert (tally.count, total[0]) == (1, 6)
    assert set(seen[:-1]) == {(0, 0)}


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


def test_arguments_that_cannot_be_copied_get_the_first_config(caplog):
    kernel = shapewise.autotune(BLOCKS)(lambda values, block: (sum(values), block))
    assert kernel(iter([1, 2])) == (3, 8)
    assert "runs with its first config" in caplog.text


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


def test_threads_share_one_sweep_of_a_method():
    class Model:
        @shapewise.autotune(BLOCKS, key=["n"])
        def step(self, n=100, *, block):
            dawdle(unless=block == 16)
            return n

    answers = []
    threads = [threading.Thread(target=lambda: answers.append(Model().step())) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (answers, len(Model.step.sweeps)) == ([100] * 4, 1)


JOB = """
    import json, random, sys
    import numpy as np
    import shapewise

    runs = 0

    @shapewise.autotune([{"block": 16 << step} for step in range(6)], key=["n"])
    def kernel(x, n, block):
        global runs
        runs += 1
        return np.concatenate([x[at : at + block] * 2 for at in range(0, n, block)])

    draw = random.Random(0)
    sizes = draw.sample(range(100, 4000), 200)
    traffic = sizes + draw.choices(sizes, [1 / rank for rank in range(1, 201)], k=4000)
    if sys.argv[1:] == ["ahead"]:
        kernel.tune_ahead(lambda seeded, n: kernel(seeded(n, "float64"), n))
    else:
        for n in traffic:
            kernel(np.ones(n), n)
    classes = [sweep.shapes.split()[0] for sweep in kernel.sweeps]
    print(json.dumps({"classes": classes, "trials": runs - len(traffic), "hottest": sizes[0]}))
    assert "torch" not in sys.modules
"""


def test_one_hosts_sweeps_serve_the_fleet(project, redis_server, tmp_path):
    def host(name):
        variables = {"SHAPEWISE_DIR": tmp_path / name, "SHAPEWISE_REDIS_URL": redis_server.url}
        return result(project.execute(sys.executable, "job.py", **variables))

    project.write("job.py", JOB)
    first = host("first")
    assert len(first["classes"]) <= 12
    assert any(".." not in shapes for shapes in first["classes"])
    assert host("second") == {**first, "classes": [], "trials": 0}
    project.edit("job.py", "* 2", "* 3")
    assert host("edited")["classes"]


def test_tuning_ahead_covers_each_hot_shape_and_bucket_of_the_plan(project):
    project.write("job.py", JOB)
    project.stock("job.py", SHAPEWISE_AUTOTUNE_CACHE="0")
    ahead = result(project.stock("job.py", "ahead"))
    assert ahead["classes"][0] == f"n={ahead['hottest']}"
    assert sum(".." in shapes for shapes in ahead["classes"]) == 6
    assert result(project.stock("job.py"))["classes"] == []
    assert result(project.stock("job.py", "ahead"))["classes"] == []


def test_seeded_inputs_repeat_for_every_element_type():
    import torch

    dtypes = [torch.bool, torch.int8, torch.uint16, torch.int64, torch.bfloat16, torch.complex64]
    dtypes += [torch.float8_e4m3fn, torch.float8_e5m2, "float16", np.uint32]
    made = []
    kernel = shapewise.autotune(BLOCKS)(lambda x, block: None)
    for _ in range(2):
        kernel.tune_ahead(
            lambda seeded, x: made.append([seeded(x, dtype) for dtype in dtypes]), [{"x": (3, 5)}]
        )
    for dtype, first, second in zip(dtypes, *made, strict=True):
        assert (first.dtype, first.shape, first.tolist()) == (dtype, (3, 5), second.tolist())
        kernel(first)
    assert len(kernel.sweeps) == len(dtypes)


def test_two_configs_that_share_a_fault_do_not_vouch_for_each_other():
    @shapewise.autotune([{"block": block} for block in (32, 2, 1, 64, 4)], key=["n"])
    def total(x, n, block):
        dawdle(unless=block == 64)
        return x[: n // block * block].sum()

    assert [total(np.ones(n), n) for n in (1024, 980)] == [1024, 980]


class Slotted:
    __slots__ = ("values",)

    def __init__(self):
        self.values = np.zeros(3)


class Owner:
    def __init__(self):
        self.values = np.zeros(3)

    def __del__(self):
        pass


@pytest.mark.parametrize(
    ("make", "is_tuned"), [(Slotted, True), (ctypes.c_double * 3, True), (Owner, False)]
)
def test_memory_of_any_kind_changes_once(make, is_tuned):
    @shapewise.autotune(BLOCKS)
    def bump(holder, block):
        getattr(holder, "values", holder)[0] += 1

    bump(holder := make())
    assert getattr(holder, "values", holder)[0] == 1
    assert bool(bump.sweeps) == is_tuned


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


def test_a_sweep_does_not_rewind_numbers_that_the_kernel_did_not_draw():
    calls, drawn = [], []

    @shapewise.autotune(BLOCKS, ["n"])
    def kernel(n, block):
        calls.append(block)
        # Another thread's draw, which falls into a timed call.
        if len(calls) == 2:
            drawn.append(random.random())

    kernel(5)
    assert len(drawn) == 1 and random.random() not in drawn


class Totals(ctypes.Structure):
    _fields_ = (("sum", ctypes.c_double), ("elsewhere", ctypes.POINTER(ctypes.c_double)))


def test_a_c_structure_is_tuned_by_its_fields_unless_it_points_elsewhere():
    @shapewise.autotune(BLOCKS)
    def add(totals, stream, block):
        totals.sum += 1 + block * 1e-14
        if totals.elsewhere:
            totals.elsewhere[0] += 1

    outside = ctypes.c_double()
    add(Totals(0, ctypes.pointer(outside)), None)
    assert (outside.value, add.sweeps) == (1, [])
    add(totals := Totals(), ctypes.c_void_p())
    assert (round(totals.sum), add.sweeps[0].failures) == (1, {})


def test_a_record_in_the_key_must_match_exactly():
    kernel = shapewise.autotune(BLOCKS, key=["how"])(lambda how, block: None)
    relu, gelu = (dataclasses.make_dataclass(name, []) for name in ("Relu", "Gelu"))
    records = [relu(), gelu(), State(12), State(16), {"heads": 12}, {"heads": 16}]
    for how in records * 2:
        kernel(how)
    assert len(kernel.sweeps) == len(records)


def test_tuning_ahead_describes_nested_arrays():
    def tuned():
        return shapewise.autotune(BLOCKS)(lambda held, block: None)

    tuned()([State(np.ones((3, 5)))])
    _process.session().flush()
    seen = []
    tuned().tune_ahead(lambda seeded, held: seen.append(held))
    assert seen == [({"weights": (3, 5)},)]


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


def test_a_child_forked_during_a_sweep_tunes_for_itself():
    sweeping, release, parent = threading.Event(), threading.Event(), os.getpid()

    @shapewise.autotune(BLOCKS, key=["n"])
    def kernel(n, block):
        if os.getpid() == parent:
            sweeping.set()
            release.wait()
        return n

    thread = threading.Thread(target=kernel, args=[100])
    thread.start()
    sweeping.wait()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(kernel(100) + len(kernel.sweeps))
    )
    try:
        child.start()
        child.join(30)
        assert child.exitcode == 101

        # A thread that waits for its turn can be interrupted.
        threading.Timer(0.05, _thread.interrupt_main, [signal.SIGUSR1]).start()
        before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            kernel(100)
        signal.signal(signal.SIGUSR1, before)
    finally:
        release.set()
        child.kill()
        thread.join()
    assert len(kernel.sweeps) == 1


def test_tensors_are_compared_in_blocks(monkeypatch):
    import torch

    equal, lengths = torch.equal, []
    monkeypatch.setattr(torch, "equal", lambda *pair: lengths.append(len(pair[0])) or equal(*pair))

    @shapewise.autotune(BLOCKS)
    def kernel(x, block):
        x[-1] += 1 + (block == 32)

    x = torch.ones(_arrays._DEVICE_BLOCK + 5, dtype=torch.uint8)
    kernel(x)
    assert (x[-1], list(kernel.sweeps[0].failures)) == (2, [2])
    assert set(lengths) == {_arrays._DEVICE_BLOCK, 5}


@pytest.mark.parametrize("step", ["are_equal", "dense", "from_bytes", "reference", "kernel"])
def test_a_lack_of_memory_in_any_step_of_a_sweep_costs_only_the_tuning(monkeypatch, caplog, step):
    import torch

    x, y, copies = torch.zeros(100), torch.zeros(100), []

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def kernel(x_, y_, block):
        if y_ is y:
            assert not any(copy() is not None for copy in copies)
        else:
            copies.append(weakref.ref(y_))
            if step == "kernel":
                fail()
        y_[:] = x_ + 1

    if hasattr(_arrays.Torch, step):
        monkeypatch.setattr(_arrays.Torch, step, fail)
    monkeypatch.setattr(_log, "_warned", set())
    tuned = shapewise.autotune(BLOCKS, reference=fail if step == "reference" else None)(kernel)
    tuned(x, y)
    assert (y.sum(), tuned.best_config, tuned.sweeps) == (100, BLOCKS[0], [])
    (warning,) = caplog.messages
    assert "runs with its first config" in warning and "out of memory" in warning


def test_a_host_with_no_room_for_the_answers_falls_back(project):
    program = """
        import resource, numpy, shapewise

        @shapewise.autotune([{"step": 1}, {"step": 1.0}])
        def kernel(x, step):
            x += step

        kernel(numpy.ones(8))
        x = numpy.ones(100 << 17)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + x.nbytes * 3 // 2,) * 2)
        kernel(x)
        print(x[-1])
    """
    project.write("tight.py", program)
    done = project.stock("tight.py")
    assert result(done) == 2 and "no room for comparing" in done.stderr
