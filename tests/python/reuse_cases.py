"""Functions that each depend on one thing that a switch changes, and that no file shows.

`python reuse_cases.py SEED [NAME...]` flips the switches of the named cases, draws new weights from
the seed, checks each compiled result against eager's, and prints how many graphs each case traced.
Nearly all compute `x * 2` or `x * 3`, so that few kernels have to be built.
"""

import abc
import collections
import contextlib
import copy
import copyreg
import dataclasses
import enum
import functools
import json
import os
import random
import sys
import types
import typing

import helper
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.testing._internal.distributed.fake_pg import FakeStore

CASES = {}


def case(make):
    """`make(k)` gives a function of a tensor. `k` is 2, or 3 once the switch is flipped."""
    CASES[make.__name__] = contextlib.contextmanager(make)


def double(x):
    return x * 2


def triple(x):
    return x * 3


def times(k):
    return double if k == 2 else triple


@contextlib.contextmanager
def patched(holder, name, value):
    before = vars(holder).get(name)
    setattr(holder, name, value)
    yield
    delattr(holder, name) if before is None else setattr(holder, name, before)


@case
def global_number(k):
    globals()["FACTOR"] = k
    yield lambda x: x * FACTOR  # noqa: F821


@case
def global_function(k):
    globals()["chosen"] = times(k)
    yield lambda x: chosen(x)  # noqa: F821


@case
def closure(k):
    def inner(x):
        return x * k

    yield lambda x: inner(x)


@case
def default_argument(k):
    def scale(x, factor=0):
        return x * factor

    scale.__defaults__ = (k,)
    yield lambda x: scale(x)


@case
def keyword_default(k):
    class Scale(nn.Module):
        def forward(self, x):
            return self.scale(x)

        def scale(self, x, *, factor=k):
            return x * factor

    yield Scale()


class Plain:
    def scale(self, x):
        return x * 2


@case
def patched_method(k):
    thing = Plain()
    with patched(Plain, "scale", Plain.scale if k == 2 else lambda _, x: x * 3):
        yield lambda x: thing.scale(x)


@case
def method_of_one_object(k):
    thing = Plain()
    if k == 3:
        thing.scale = triple
    yield lambda x: thing.scale(x)


@case
def overriding_method(k):
    thing = type("Child", (Plain,), {"scale": staticmethod(triple)} if k == 3 else {})()
    yield lambda x: getattr(thing, "sca" + "le".lower())(x)


@case
def patched_layer(k):
    layers = nn.Sequential(nn.Identity())
    forward = nn.Identity.forward if k == 2 else lambda _, x: x * 1.5
    with patched(nn.Identity, "forward", forward):
        yield lambda x: layers(x) * 2


@case
def patched_functional(k):
    with patched(nn.functional, "tanh", times(k)):
        yield lambda x: nn.functional.tanh(x)


@case
def patched_tensor_method(k):
    with patched(torch.Tensor, "sinh", triple) if k == 3 else contextlib.nullcontext():
        yield lambda x: x.sinh()


@case
def hook(k):
    layers = nn.Sequential(nn.Identity())
    if k == 3:
        layers[0].register_forward_hook(lambda module, inputs, output: output * 1.5)
    yield lambda x: layers(x) * 2


@case
def hook_on_all_modules(k):
    layer = nn.Identity()
    handle = k == 3 and nn.modules.module.register_module_forward_hook(lambda _, __, y: y * 1.5)
    yield lambda x: layer(x) * 2
    if handle:
        handle.remove()


@case
def class_of_one_name(k):
    class Scale(nn.Module):
        factor = k

        def forward(self, x):
            return x * self.factor

    yield Scale()


@case
def class_that_is_built(k):
    @dataclasses.dataclass
    class Settings:
        factor: int = k

        @property
        def doubled(self):
            return self.factor * 2

    yield lambda x: x * (Settings().doubled // 2)


@case
def module_of_one_name(k):
    module = types.ModuleType("made")
    exec(f"def scale(x): return x * FACTOR\nFACTOR = {k}", vars(module))
    yield lambda x: module.scale(x)


@case
def attribute_of_a_module(k):
    with patched(helper, "is_new", True) if k == 3 else contextlib.nullcontext():
        yield lambda x: x * (3 if hasattr(helper, "is_new") else 2)


@case
def enum_value(k):
    member = enum.Enum("Factor", {"CHOSEN": k}).CHOSEN
    yield lambda x: x * member.value


@case
def enum_member(k):
    kinds = enum.Enum("Kind", ["TWO", "THREE"])
    member = kinds(k - 1)
    yield lambda x: x * (2 if member is kinds.TWO else 3)


@case
def enum_by_value(k):
    kinds = enum.Enum("Kind", ["ab", "abc"] if k == 2 else ["abc", "ab"])
    yield lambda x: x * len(kinds(1).name)


def with_factor(thing, k):
    if k == 3:
        thing.factor = 3
    return thing


@case
def attribute_among_vars(k):
    thing = with_factor(Plain(), k)
    yield lambda x: x * vars(thing).get("fac" + "tor".lower(), 2)


@case
def attributes_that_are_listed(k):
    thing = with_factor(Plain(), k)
    yield lambda x: x * max([2, *vars(thing).values()])


@case
def deep_copy(k):
    thing = with_factor(Plain(), k)
    # As an import does that only some runs make.
    copyreg.pickle(type(f"Unrelated{sys.argv[1]}", (), {}), repr)
    yield lambda x: x * getattr(copy.deepcopy(thing), "factor", 2)


def factor_or_two(thing):
    try:
        return thing.factor
    except AttributeError:
        return 2


@case
def attribute_that_is_tried(k):
    thing = with_factor(Plain(), k)
    yield lambda x: x * factor_or_two(thing)


@case
def attribute_that_a_module_is_tried_for(k):
    module = with_factor(types.ModuleType("made"), k)
    yield lambda x: x * factor_or_two(module)


@case
def buffer_that_is_tried(k):
    layer = nn.Identity()
    if k == 3:
        layer.register_buffer("factor", torch.tensor(3.0))
    yield lambda x: x * factor_or_two(layer)


@case
def member_of_a_set(k):
    names = {"age", "income", "clicks" if k == 2 else "views"}
    yield lambda x: x * (2 if "clicks" in names else 3)


@case
def partial(k):
    scale = functools.partial(torch.mul, other=k)
    yield lambda x: scale(x)


@case
def dtype(k):
    kind = torch.float32 if k == 2 else torch.float64
    yield lambda x: x.to(kind) * 2


@case
def compiler_setting(k):
    with torch._inductor.config.patch(max_fusion_size=60 + k):
        yield lambda x: x * 2


@case
def hidden_builtin(k):
    with patched(helper, "min", max) if k == 3 else contextlib.nullcontext():
        yield lambda x: helper.least(x)


@case
def variable_of_the_environment(k):
    os.environ["FACTOR"] = str(k)
    yield lambda x: x * int(os.environ["FACTOR"])


@case
def constant_result(k):
    source = types.SimpleNamespace(read=lambda: k)

    @torch._dynamo.assume_constant_result
    def factor():
        return source.read()

    yield lambda x: x * factor()


@case
def one_object_or_two(k):
    first = Plain()
    second = first if k == 2 else Plain()
    yield lambda x: x * (2 if id(first) == id(second) else 3)


@case
def own_backward(k):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            return gradient * k

    weight = torch.randn(4, requires_grad=True)
    yield lambda x: Scale.apply(weight)
    assert weight.grad.tolist() == [2 * k] * 4


@contextlib.contextmanager
def ranks(rank, world_size):
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    yield
    dist.destroy_process_group()


@case
def rank(k):
    with ranks(k, 4):
        yield lambda x: x * dist.get_rank()


@case
def world_size(k):
    with ranks(0, k):
        yield lambda x: x * dist.get_world_size()


@case
def weights(k):
    yield nn.Sequential(nn.Linear(4, 4, bias=k == 2)).requires_grad_(False)


@case
def break_before_any_tensor(k):
    def inner(x):
        torch._dynamo.graph_break()
        return x * k

    held = [torch.ones(1, 4)]
    yield lambda _: inner(held[0])


def two_unless(read):
    try:
        return read()
    except Exception:
        return 2


@case
def error_that_a_caller_catches(k):
    module = with_factor(types.ModuleType("made"), k)
    yield lambda x: x * two_unless(lambda: module.factor)


@case
def global_that_is_tried(k):
    globals().update({"LATE": 3} if k == 3 else {})
    yield lambda x: x * two_unless(lambda: LATE)  # noqa: F821


@case
def empty_slot(k):
    thing = with_factor(type("Slots", (), {"__slots__": ("factor",)})(), k)
    yield lambda x: x * two_unless(lambda: thing.factor)


@case
def names_of_a_module(k):
    module = with_factor(types.ModuleType("made"), k)
    yield lambda x: x * (3 if "factor" in dir(module) else 2)


@case
def order_of_a_copied_dict(k):
    factors = {"a": 2, "b": 3} if k == 2 else {"b": 3, "a": 2}
    yield lambda x: x * next(iter({**factors.copy()}.values()))


@case
def item_that_was_moved(k):
    factors = collections.OrderedDict(a=2, b=3)
    factors.move_to_end("b" if k == 2 else "a")
    yield lambda x: x * next(iter(factors.values()))


@case
def order_of_hooks(k):
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, inputs, output: output - 1)
    layer.register_forward_hook(lambda module, inputs, output: output * 2, prepend=k == 3)
    yield lambda x: x * layer(2)


@case
def attribute_of_an_enum_member(k):
    kinds = enum.Enum("Kind", ["ONLY"])
    kinds.ONLY.factor = k
    yield lambda x: x * kinds(1).factor


@case
def missing_enum_member(k):
    helper.default = k

    class Factor(enum.Enum):
        TWO, THREE = 2, 3

        @classmethod
        def _missing_(cls, value):
            return cls(helper.default)

    yield lambda x: x * Factor("default").value


@case
def registered_class(k):
    fast = abc.ABCMeta("Fast", (), {})
    fast.register(Plain if k == 3 else int)
    thing = Plain()
    yield lambda x: x * (3 if isinstance(thing, fast) else 2)


@case
def protocol(k):
    @typing.runtime_checkable
    class Fusable(typing.Protocol):
        def fused(self): ...

    thing = type("Thing", (), {"fused": double} if k == 3 else {})()
    yield lambda x: x * (3 if isinstance(thing, Fusable) else 2)


@case
def method_that_the_tracer_runs(k):
    helper.length = k
    kinds = enum.Enum("Kind", ["ONLY"])
    kinds.__str__ = lambda _: "a" * helper.length
    yield lambda x: x * len(f"{kinds.ONLY}")


@case
def history_of_a_tensor(k):
    other = torch.ones(4, requires_grad=True)
    other = other if k == 2 else other * 1
    yield lambda x: x * (2 if other.is_leaf else 3)


@case
def view(k):
    other = torch.ones(4) if k == 2 else torch.ones(8)[:4]
    yield lambda x: x * (2 if other._base is None else 3)


@case
def offset(k):
    other = torch.ones(8)[k : k + 4]
    yield lambda x: x * other.storage_offset()


@case
def import_of_a_submodule(k):
    def scale(x):
        import package.inner

        y = x * k
        torch._dynamo.graph_break()
        return package.inner.same(y)

    yield scale


@case
def import_on_one_branch(k):
    helper.is_old = k == 2

    def scale(x):
        if helper.is_old:
            import old

            return x * old.FACTOR
        return x * 3

    yield scale
    assert ("old" in sys.modules) == (k == 2)


@case
def marks_on_weights(k):
    layers = nn.ModuleList([nn.Identity(), nn.Linear(1, 1)])
    yield lambda x: layers[0](x) * k
    assert layers[1].weight._dynamo_static_input_type == "unguarded"


# No process can vouch for these, so they are traced in every run.
@case
def untraced_function(k):
    source = types.SimpleNamespace(factor=k)
    scale = torch._dynamo.allow_in_graph(lambda x: x * source.factor)
    yield lambda x: scale(x)


@case
def order_of_a_set(k):
    names = {"ab", "abc", "xy", "xyz"}
    yield lambda x: x * len(next(iter(names)))


@case
def pythons_generator(k):
    def draws_k_twice(seed):
        generator = random.Random(seed)
        return [generator.sample([2, 3], 1) for _ in range(2)] == [[k]] * 2

    generator = random.Random(next(filter(draws_k_twice, range(100))))
    yield lambda x: x * generator.sample([2, 3], 1)[0]


@case
def text_hash(k):
    yield lambda x: x * (2 + hash(helper.__name__) % 2)


if __name__ == "__main__":
    torch.manual_seed(int(sys.argv[1]))
    traced = {}
    for name, make in CASES.items():
        before, x = counters["stats"]["unique_graphs"], torch.randn(1, 4)
        with make(3 if name in sys.argv[2:] else 2) as function:
            results = [torch.compile(function)(x), function(x)]
            torch.testing.assert_close(*results, msg=f"{name} is stale")
            if results[0].requires_grad:
                sum(results).sum().backward()
        traced[name] = counters["stats"]["unique_graphs"] - before
    print(json.dumps(traced))
