"""A sweep leaves the arguments and the process as one call would."""

import ctypes
import random

import numpy as np
import pytest
from tuning import BLOCKS, State
from tuning import quick as quick

import shapewise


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


def test_arguments_that_cannot_be_copied_get_the_first_config(caplog):
    kernel = shapewise.autotune(BLOCKS)(lambda values, block: (sum(values), block))
    assert kernel(iter([1, 2])) == (3, 8)
    assert "runs with its first config" in caplog.text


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
