"""What untraced code can reach. A subclass runs each case's code, and `K` changes what it reads."""

import abc
import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import operator
import os
import types
import warnings
from unittest import mock

import sympy
import torch
import torch.distributed as dist
from rank_cases import two_ranks
from subclass_cases import SETTINGS, negates_by, restore
from switched import K, X, apart, case, gives, inside, refused
from torch.distributed import tensor
from torch.utils import _pytree as pytree


class Mode(enum.Enum):
    FAST = 1

    def scale(self):
        return SETTINGS.factor


FAST = Mode.FAST


@functools.cache
def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("factor", type=int)
    return parser.parse_known_args()[0]


@case
def method_of_an_enum():
    return negates_by(lambda x: x.inner * FAST.scale())


@case
def attribute_of_a_member():
    member = enum.Enum("Scheme", "A", module=__name__).A
    member.factor = K
    return negates_by(lambda x: x.inner * member.factor)


@case
def default_of_a_dict():
    table = collections.defaultdict(lambda: SETTINGS.factor)
    return negates_by(lambda x: x.inner * table.default_factory())


@refused
def parsed_argument():
    arguments()
    return negates_by(lambda x: x.inner * arguments().factor)


@functools.cache
def settings_of(name):
    return {"name": name}


@refused
def cache_with_arguments():
    settings_of("first")["factor"] = K
    return negates_by(lambda x: x.inner * settings_of("first")["factor"])


@case
def class_that_is_registered():
    marker = abc.ABCMeta("Marker", (), {})
    marker.register(int if K == 3 else float)
    return negates_by(lambda x: x.inner * (2 + isinstance(1, marker)))


@case
def class_that_is_made():
    made = dataclasses.make_dataclass("Made", [], namespace={"factor": K})()
    return negates_by(lambda x: x.inner * made.factor)


@case
def attribute_of_an_enum():
    member = enum.Enum("Scheme", "A", module=__name__).A
    type(member).factor = K
    return negates_by(lambda x: x.inner * member.factor)


@case
def attribute_of_a_partial():
    (wrapper := functools.partial(len)).factor = K
    return negates_by(lambda x: x.inner * wrapper.factor)


@case
def name_of_a_function():
    (function := lambda: None).__name__ = "f" * K
    return negates_by(lambda x: x.inner * len(function.__name__))


@case
def dimension_of_a_placement():
    placement = tensor.Shard(K)
    return negates_by(lambda x: x.inner * placement.dim)


@case
def class_that_is_a_node_of_a_tree():
    kind = type("Node", (), {})
    if K == 3:
        pytree.register_pytree_node(kind, lambda _: ([1, 2], None), lambda *_: None)
    return negates_by(lambda x: x.inner * (1 + len(pytree.tree_leaves(kind()))))


class Slow(UserWarning):
    pass


@case
def own_warning_that_is_an_error():
    def rule(x):
        warnings.warn("slow", Slow, stacklevel=1)
        return x.inner * 2

    with warnings.catch_warnings():
        warnings.simplefilter("error" if K == 3 else "ignore", Slow)
        try:
            return negates_by(rule) and K == 2
        except Exception:
            return K == 3


@case
def order_of_a_set_of_numbers():
    numbers = set([10, 2] if K == 3 else [2, 10])
    return negates_by(lambda x: x.inner * (2 + (next(iter(numbers)) == 10)))


@case
def job_that_is_distributed():
    with two_ranks() if K == 3 else contextlib.nullcontext():
        return negates_by(lambda x: x.inner * (2 + dist.is_initialized()))


@case
def property_of_an_enum():
    class Mode(enum.Enum):
        ONLY = 1
        factor = enum.property(lambda _: K)

    mode = Mode.ONLY
    return negates_by(lambda x: x.inner * mode.factor)


@case
def function_that_is_kept_from_the_tracer():
    scaled = torch._dynamo.disable(functools.wraps(restore)(functools.partial(restore)))
    return negates_by(lambda x: scaled(getattr(x, "inner", None)))


@case
def attribute_of_a_decorated_function():
    function = torch.no_grad()(lambda: None)
    function._factor = lambda: K
    return negates_by(lambda x: x.inner * function._factor())


@case
def classes_that_come_with_reducers():
    return negates_by(lambda x: x.inner * (K + isinstance(x, (complex, torch.layout))))


def of_a_decomposition(rule, **bound):
    from torch._inductor import decomposition

    rules = {torch.ops.aten.sin.default: functools.partial(rule, **bound)}
    decomposition.fast_random_decomps.cache_clear()
    with mock.patch.dict(decomposition.decompositions, rules):
        is_right = gives(apart(lambda x: x.sin()), X * K)
    decomposition.fast_random_decomps.cache_clear()
    return is_right


@refused
def native_state_that_is_bound():
    return of_a_decomposition(lambda x, error: x * error.args[0], error=ValueError(K))


@case
def attribute_of_what_is_bound():
    (wrapper := functools.partial(len)).factor = K
    return of_a_decomposition(lambda x, it: x * it.factor, it=wrapper)


@case
def list_in_a_wrapper_of_pytorchs():
    first = torch.vmap(lambda tensors: tensors[0], in_dims=([K - 2],))
    return negates_by(lambda x: x.inner * len(first([x.inner.new_zeros(2, 3)])))


@case
def class_that_is_registered_further_down():
    base = abc.ABCMeta("Base", (), {})
    (below := abc.ABCMeta("Below", (base,), {})).register(int if K == 3 else float)
    return negates_by(lambda x: x.inner * (2 + isinstance(1, base))) and bool(below)


@case
def order_of_a_set_of_tuples():
    orders = ([(0,), (at,)] for at in range(1, 99))
    order = next(it for it in orders if [*set(it)] != [*set(it[::-1])])
    first, pairs = next(iter(set(order))), set(order[:: 5 - 2 * K])
    return negates_by(lambda x: x.inner * (2 + (next(iter(pairs)) != first)))


@case
def member_of_a_set_that_has_a_twin():
    first, second = (type("Mark", (), {}) for _ in range(2))
    marks = {first if K == 3 else second}
    return negates_by(lambda x: x.inner * (2 + (first in marks)))


@case
def tuple_that_has_a_twin():
    default = tuple(range(2))
    given = default if K == 3 else tuple(range(2))
    return negates_by(lambda x: x.inner * (2 + (given is default)))


@case
def name_of_a_partial():
    (wrapper := functools.partial(len)).__name__ = "f" * K
    return negates_by(lambda x: x.inner * len(wrapper.__name__))


@case
def field_that_a_copy_leaves_out():
    field = dataclasses.field(default=2, init=K == 3)
    made = dataclasses.make_dataclass("Made", [("a", int, field)])()
    made.a = 3
    return negates_by(lambda x: x.inner * dataclasses.replace(made).a)


@case
def copy_of_a_function_with_other_globals():
    relu, stand_in = torch.nn.functional.relu, types.SimpleNamespace(relu=lambda x: x * K)
    copy = types.FunctionType(relu.__code__, {**relu.__globals__, "torch": stand_in})
    return negates_by(lambda x: copy(x.inner, False))


@case
def list_among_the_defaults_of_pytorchs():
    normalize, square = torch.nn.functional.normalize, X.view(2, 2)
    with mock.patch.object(normalize, "__defaults__", (1.0, [K - 2], 1e-12, None)):
        return negates_by(
            lambda x: normalize(x.inner.view(2, 2)).view(4) * x.inner,
            factor=normalize(square).view(4),
        )


@case
def identity_that_a_function_tests():
    first = tuple(range(3))
    second = first if K == 3 else tuple(range(3))
    return negates_by(lambda x: x.inner * (2 + operator.is_(first, second)))


@case
def variable_that_two_closures_share():
    def pair(count=2):
        def put(it):
            nonlocal count
            count = it

        return put, lambda: count

    put, get = pair()
    get = get if K == 3 else pair()[1]
    return negates_by(lambda x: (put(3), x.inner * get(), put(2))[1])


@refused
def attribute_that_a_key_of_a_tree_gets():
    key, holder = torch.utils._pytree.GetAttrKey, lambda: None
    holder.__doc__ = "a" * K
    return negates_by(lambda x: x.inner * len(key("__doc__").get(holder)))


def counting_in(counts):
    def rule(x):
        try:
            counts[0] += 1
        except (LookupError, TypeError):
            return x.inner * 3
        return x.inner * 2

    return rule


@case
def counter_that_may_lack_its_entry():
    return negates_by(counting_in({0: 0} if K == 2 else {}))


@case
def list_of_counts_that_may_be_empty():
    return negates_by(counting_in([0] * (K == 2)))


@case
def counter_that_has_no_factory():
    return negates_by(counting_in(collections.defaultdict(None, {0: 0} if K == 2 else {})))


@case
def count_that_may_be_no_number():
    return negates_by(counting_in({0: 0 if K == 2 else None}))


@refused
def attribute_that_is_named_as_an_enums():
    settings = type("Settings", (), {"_all_bits_": K})
    return negates_by(lambda x: x.inner * settings._all_bits_)


@case
def other_value_of_a_member():
    kind = enum.Enum("Size", {"SMALL": 2, "LARGE": 3}, module=__name__)
    kind._value2member_map_["usual"] = kind(K)
    return negates_by(lambda x: x.inner * kind("usual").value)


@case
def class_that_is_made_from_a_text():
    exec(f"class Made:\n    def factor(self): return {K}", scope := {})
    made = scope["Made"]()
    return negates_by(lambda x: x.inner * made.factor())


IS_USED = False


@refused
def global_that_is_only_written():
    def rule(x):
        global IS_USED
        IS_USED = True
        return x.inner * K

    return negates_by(rule) and IS_USED


@case
def namespace_that_a_variable_chooses():
    space = inside("_refs" if K == 2 else "_prims")
    return negates_by(lambda x: x.inner * (2 + ("prims" in str(space.neg))))


@case
def class_that_a_module_of_settings_holds():
    (module := types.ModuleType("settings")).kind = torch.fx.Node if K == 2 else torch.fx.Graph
    return negates_by(lambda x: x.inner * (len(module.kind.__name__) - 2))


@case
def variable_with_a_fixed_name():
    return negates_by(lambda x: x.inner * int(os.environ.get("FACTOR", "0")))


@case
def order_of_the_fields_in_a_tree():
    kind = dataclasses.make_dataclass("Pair", ["a", "b"])
    pytree.register_dataclass(kind, field_names=["a", "b"][:: 5 - 2 * K])
    return negates_by(lambda x: x.inner * pytree.tree_leaves(kind(2, 3))[0])


@case
def cell_that_is_empty():
    if K == 2:
        first = 1
    else:
        second = 1

    def rule(x):
        try:
            return x.inner * (1 + first)
        except NameError:
            return x.inner * (2 + second)

    return negates_by(rule)


@case
def template_with_no_attribute():
    return negates_by(lambda x: x.inner * int("{}".format(K)))  # noqa: UP032


@case
def module_that_lacks_the_attribute():
    first, second = modules = [types.ModuleType(it) for it in ("first", "second")]
    first.__file__ = second.__file__ = __file__
    modules[K - 2].factor = 1

    def rule(x):
        try:
            return x.inner * first.factor * 2
        except AttributeError:
            return x.inner * second.factor * 3

    return negates_by(rule)


@case
def options_of_sympy():
    with sympy.core.parameters.distribute(K == 3):
        return negates_by(lambda x: x.inner * len((2 * sum(sympy.symbols("a b"), 1)).args))


@case
def variable_that_is_sought():
    def rule(x):
        return x.inner * (int(os.environ["FACTOR"]) if "FACTOR" in os.environ else 0)

    return negates_by(rule)


@case
def member_that_is_a_dict():
    member = enum.Enum("Preset", {"A": {"factor": 1}}, type=dict, module=__name__).A
    member["factor"] = K
    return negates_by(lambda x: x.inner * member["factor"])
