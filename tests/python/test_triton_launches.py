"""Triton's real compiler and launch path, down to a driver that only notes what it is asked to run.

Specializing a function again stands for the job's next run.
"""

import itertools
import random
import re
from collections import namedtuple

import pytest
import torch
import triton
import triton.language as tl
import triton_driver
from triton.tools.tensor_descriptor import TensorDescriptor

import shapewise
from shapewise import _process
from shapewise.triton import add_launch_hook, set_launch_filter, specialize

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")

X = torch.zeros(64)
Strides = namedtuple("Strides", "row column")


@pytest.fixture(autouse=True)
def driver(monkeypatch, tmp_path_factory):
    yield triton_driver.install(monkeypatch, tmp_path_factory)
    set_launch_filter()


def store(out, a, b):
    tl.store(out, a * b)


def next_run(function, **options):
    return specialize(triton.jit(function, **options))


def compiles(kernel, shapes):
    return len({kernel[(1,)](X, *shape).hash for shape in shapes})


def assumed(compiled, position):
    """What the compiler was told of an argument: a constant, or a type and a divisor."""
    source = compiled.src
    name = source.fn.arg_names[position]
    if (position,) in source.constants:
        return source.constants[(position,)]
    masked = re.search(rf"{name} = \({name} >> \d\) \* (\d+)", source.fn.src)
    hinted = dict(source.attrs.get((position,), [])).get("tt.divisibility", 1)
    return source.signature[name], int(masked[1]) if masked else hinted


def test_integers_that_keep_changing_class_stop_causing_compiles(driver):
    shapes = list(itertools.product([1, 32, 7], repeat=2))
    assert compiles(triton.jit(store), shapes) == 9
    assert compiles(next_run(store), shapes) == 4
    assert compiles(next_run(store), shapes) == 1
    assert [launch[1:] for launch in driver.launches] == 3 * shapes


def test_a_stable_integer_is_a_constant_until_it_changes():
    assert compiles(next_run(store), [(4, 224), (12, 224)]) == 1
    kernel = next_run(store)
    planned = kernel[(1,)](X, 8, b=224)
    assert (assumed(planned, 1), assumed(planned, 2)) == (("i32", 4), 224)
    assert assumed(kernel[(1,)](X, 8, 448), 2) == ("i32", 16)
    assert kernel[(1,)](X, 20, 224) is planned
    assert assumed(next_run(store)[(1,)](X, 8, 224), 2) == ("i32", 16)


def test_no_launch_breaks_what_the_compiler_was_told():
    values = [0, 1, -1, 8, -24, 16, 224, 2**31 - 1, 2**31, -(2**31), 2**40, -(2**63), 2**63]
    choose = random.Random(6).choice
    for job in range(4):
        usual = (choose(values[:-1]), choose(values[:-1]))
        options = {"num_stages": job + 1}
        next_run(store)[(1,)](X, *usual, **options)
        kernel = next_run(store)
        for _ in range(8):
            shape = [choose([own, own, choose(values)]) for own in usual]
            compiled = kernel[(1,)](X, *shape, **options)
            for position, value in enumerate(shape, 1):
                match assumed(compiled, position):
                    case (width, divisor):
                        assert value % divisor == 0
                        assert (width == "i32") == (-(2**31) <= value < 2**31)
                    case constant:
                        assert constant == value


def test_a_constant_computes_as_the_argument_did(caplog):
    def arithmetic(out, a, b, wide: tl.int64):
        tl.store(out, a // 2)
        tl.store(out + 1, (b * b).to(tl.int64))
        tl.store(out + 2, wide * b)

    arguments = (torch.zeros(3, dtype=torch.int64), -7, 65_539, 1 << 20)
    next_run(arithmetic)[(1,)](*arguments)
    folded = re.findall(
        r"mov\.[bu]64\s+%rd\d+, (-?\d+);", next_run(arithmetic)[(1,)](*arguments).asm["ptx"]
    )
    assert list(map(int, folded)) == [-3, 65_539**2 % 2**32, 65_539 << 20]
    assert not caplog.messages


def test_the_authors_own_choices_stand():
    options = {"do_not_specialize": ["a"], "do_not_specialize_on_alignment": ["b"]}
    assert compiles(next_run(store, **options), [(16, 16)]) == 1
    compiled = next_run(store, **options)[(1,)](X, 16, 16)
    assert [assumed(compiled, 1), assumed(compiled, 2)] == [("i32", 1)] * 2


def test_what_is_compiled_ahead_is_what_the_next_run_launches(caplog):
    def rich(
        x, maybe, strides, tiles, n, scale, flag, KIND: tl.constexpr, SIZES: tl.constexpr = (2, 4)
    ):
        value = tl.load(x + strides.row * strides.column).to(KIND) * scale + n + SIZES[1]
        tl.store(x, value + tl.sum(tiles.load([0])), mask=flag)

    tiles = TensorDescriptor.from_tensor(X, [16])

    def launch_all(kernel):
        return {
            kernel[(1,)](x, None, Strides(32, 1), tiles, n, 0.5, True, tl.float16, num_warps=2).hash
            for x, n in [(X, 12), (X, 2**32), (X.half()[1:], 5)]
        }

    launch_all(next_run(rich))
    _process.session().flush()
    ahead = next_run(rich).precompile(shapewise.Target("sm_90"))
    assert [assumed(own, 4) for own in ahead[:3]] == [5, ("i32", 4), ("i64", 4)]
    assert launch_all(next_run(rich)) == {own.hash for own in ahead[:3]}
    assert {assumed(own, 4)[1] for own in ahead[3:]} == {1} and not caplog.messages


def test_precompile_serves_amd_and_names_what_is_wrong():
    kernel = next_run(store)
    with pytest.raises(shapewise.Error, match=r"no launch of the kernel store .* the job job"):
        kernel.precompile("sm_90")
    kernel[(1,)](X, 3, 4)
    try:
        assert "gfx942" in kernel.precompile("gfx942")[0].asm["amdgcn"]
    except shapewise.Error as error:
        # Triton 3.4 brings no linker for AMD.
        assert triton.__version__.startswith("3.4.") and "TRITON_HIP_LLD_PATH" in str(error)
    for name, cause in [("sm_9", "unknown"), ("xpu", "only for NVIDIA and AMD")]:
        with pytest.raises(shapewise.Error, match=cause):
            kernel.precompile(name)


def test_a_kernel_that_does_not_compile_gives_the_compilers_message():
    def hopper_only(out, n):
        tl.store(out, tl.full((), n, tl.float32).to(tl.float8e4nv).to(tl.float32))

    kernel = next_run(hopper_only)
    kernel[(1,)](X, 3)
    with pytest.raises(shapewise.Error, match=r"(?s)does not compile for sm_80.*fp8e4nv"):
        kernel.precompile("sm_80")


def test_a_variant_that_does_not_compile_gives_way_to_triton(driver, caplog):
    def needs_one(out, n):
        tl.store(out + tl.arange(0, n), 0.0)

    kernel = next_run(needs_one)
    for n in (8, 32):
        with pytest.raises(triton.CompilationError):
            kernel[(1,)](X, n)
    assert not caplog.messages and not driver.launches

    # Triton would make this 1 a constexpr, but by now `n` has changed class too often.
    kernel[(1,)](X, 1)
    kernel[(1,)](X, 1)
    [warning] = caplog.messages
    assert "needs_one is left to Triton" in warning and len(driver.launches) == 2


def test_a_launch_that_fails_is_not_repeated_or_counted(driver):
    kernel, seen = next_run(store), []
    driver.fault = RuntimeError("illegal address")
    hook = add_launch_hook(exit=lambda launch: seen.append(launch.succeeded))
    with hook, pytest.raises(RuntimeError, match="illegal address"):
        kernel[(1,)](X, 3, 4)
    assert len(driver.launches) == 1 and seen == [False]
    with pytest.raises(TypeError, match="'b'"):
        kernel[(1,)](X, 3)
    with pytest.raises(shapewise.Error, match="no launch"):
        kernel.precompile("sm_90")


def test_hooks_see_lazy_metadata_through_the_filter(caplog):
    asked, seen = [], []

    def metadata(grid, compiled, args):
        asked.append((grid, compiled.num_warps))
        amounts = {"flops": args["a"], "bytes": torch.tensor([3, 4]), "note": "text", "stream": 1}
        return {"name": f"store_{args['a']}", **amounts}

    def note(launch):
        seen.append((launch.name, launch.shape, launch.metrics, launch.depth))

    kernel = next_run(store, launch_metadata=metadata)
    with add_launch_hook(enter=note), add_launch_hook(enter=lambda launch: 1 / 0, priority=1):
        set_launch_filter(exclude="sto")
        kernel[(1,)](X, 3, 5)
        assert not asked
        set_launch_filter(include="store", exclude="store_7")
        for a in (7, 3, 3):
            kernel[lambda named: (named["b"],)](X, a, 5, num_warps=8)
    kernel[(5,)](X, 3, 5, num_warps=8)
    assert asked == [((5,), 8)] * 4
    assert seen == [("store_3", [3, 5], {"flops": 3.0, "bytes": 7.0}, 0)] * 2
    [warning] = caplog.messages
    assert "ZeroDivisionError" in warning
    with pytest.raises(shapewise.Error, match=r"`\(` is not a regular expression"):
        set_launch_filter(include="(")


def test_an_interrupt_in_a_hook_stops_the_launch_and_closes_it(driver):
    def interrupt(launch):
        raise KeyboardInterrupt

    kernel, depths = next_run(store), []
    with add_launch_hook(exit=lambda launch: depths.append(launch.depth)):
        with add_launch_hook(enter=interrupt), pytest.raises(KeyboardInterrupt):
            kernel[(1,)](X, 3, 4)
        kernel[(1,)](X, 3, 4)
    assert depths == [0, 0] and len(driver.launches) == 1


def test_it_stacks_with_tritons_decorators_and_is_still_a_device_function():
    def fill(out, n, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), 0.0, tl.arange(0, BLOCK) < n)

    tune = triton.autotune([triton.Config({"BLOCK": 64})], key=["n"])
    guess = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})
    tune(next_run(fill))[(1,)](X, 40)
    outermost = specialize(guess(triton.jit(fill)))
    assert assumed(outermost[(1,)](X, 40, num_warps=4, num_ctas=1, num_stages=3), 1) == 40
    assert assumed(outermost.precompile("sm_90")[0], 1) == 40

    def caller(out, CALLEE: tl.constexpr):
        CALLEE(out, 40, 64)

    callee = next_run(fill)
    assert isinstance(callee, triton.JITFunction) and specialize(callee) is callee
    assert "st.global" in triton.jit(caller)[(1,)](X, callee).asm["ptx"]
    with pytest.raises(TypeError, match=r"goes above @triton\.jit"):
        specialize(fill)


def test_the_off_switch_leaves_all_to_triton(monkeypatch):
    next_run(store)[(1,)](X, 3, 4)
    monkeypatch.setenv("SHAPEWISE_DISABLE", "1")
    assert next_run(store)[(1,)](X, 3, 4).hash == triton.jit(store)[(1,)](X, 3, 4).hash


@pytest.mark.parametrize("is_warmup", [False, True])
def test_a_compiled_kernel_that_the_program_keeps_is_guarded_too(driver, is_warmup):
    next_run(store)[(1,)](X, 4, 224, num_warps=2)
    kernel = next_run(store)
    kept = kernel.run(X, 4, 224, grid=(1,), warmup=is_warmup, num_warps=2)
    assert isinstance(kept, triton.compiler.CompiledKernel) and assumed(kept, 2) == 224

    kept[(1, 1, 1)](X, 4, 224)
    assert driver.kernels[-1] == kept.hash
    kept[(1, 1, 1)](X, 4, 225)
    other = driver.kernels[-1]
    kept.run(1, 1, 1, 0, kept.function, kept.packed_metadata, None, None, None, X, 4, 225)
    assert driver.kernels[-1] == other != kept.hash
    assert kernel[(1,)](X, 4, 225, num_warps=2).hash == other


def test_reading_run_loads_a_kernel_that_was_only_warmed_up(driver):
    next_run(store)[(1,)](X, 4, 224)
    kept = next_run(store).warmup(X, 4, 224, grid=(1,))
    assert kept.function is None
    run = kept.run
    assert kept.function == 1
    run(1, 1, 1, 0, kept.function, kept.packed_metadata, None, None, None, X, 4, 224)
    assert driver.kernels[-1] == kept.hash


def test_launches_share_a_route_only_if_they_share_a_signature():
    def mixed(x, n, seed, C: tl.constexpr = 1): ...

    kernel = next_run(mixed, do_not_specialize_on_alignment=["seed"])
    dispatcher, asked = kernel._shapewise, []
    look_up = dispatcher.look_up

    def answer(*call):
        asked.append(call)
        variant, shape = look_up(*call)
        variant.run, variant.guarded = lambda *_, **__: None, {None: variant}
        return variant, shape

    dispatcher.look_up = answer
    values = [0, 1, 16, 7, 2**31, 2**63, True, False, 1.0, None, "1", "None", (1, 2), (1, X)]
    values += [X, X[1:], X.half(), tl.float16, tl.float32, tl.constexpr(1), Strides(1, 2)]
    choose = random.Random(1).choice
    for _ in range(3000):
        named = {"x": X, "n": choose([3, 16]), "seed": 0}
        named[choose(["x", "n", "seed", "C", "num_warps", "num_stages"])] = choose(values)
        args = tuple(named.pop(name) for name in ["x", "n", "seed"][: choose(range(4))])
        assert kernel[(1,)](*args, **named) is look_up(args, named)[0], (args, named)
    assert len(asked) < 500


def test_a_run_that_a_profiler_has_wrapped_sees_every_launch(driver):
    kernel, seen = next_run(store), []
    run = kernel.run
    kernel.run = lambda *args, **kwargs: seen.append(kwargs) or run(*args, **kwargs)
    kernel[(1,)](X, 3, b=4)
    assert seen == [{"b": 4, "grid": (1,), "warmup": False}] and len(driver.launches) == 1
