"""Sweeps across hosts, threads and forks, and on a host that is short of memory."""

import _thread
import multiprocessing
import os
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
from harness import result
from tuning import BLOCKS, State, dawdle
from tuning import quick as quick

import shapewise
from shapewise import _log, _process
from shapewise._autotune import _arrays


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


def test_tuning_ahead_describes_nested_arrays():
    def tuned():
        return shapewise.autotune(BLOCKS)(lambda held, block: None)

    tuned()([State(np.ones((3, 5)))])
    _process.session().flush()
    seen = []
    tuned().tune_ahead(lambda seeded, held: seen.append(held))
    assert seen == [({"weights": (3, 5)},)]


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
