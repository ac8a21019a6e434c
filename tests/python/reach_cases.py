"""What untraced code can reach. A subclass runs each case's code, and `K` changes what it reads."""

import abc
import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import logging
import os
import types
import typing
import warnings
from unittest import mock

import mpmath
import numpy as np
import torch
import torch.distributed as dist
from rank_cases import two_ranks
from subclass_cases import SETTINGS, negates_by, restore
from switched import K, X, apart, case, gives, refused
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


@refused
def subclasses_that_are_plugins():
    base = type("Plugin", (), {})
    plugins = [type("Plugin", (base,), {}) for _ in range(K)]
    return negates_by(lambda x: x.inner * len(base.__subclasses__()), factor=len(plugins))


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
def function_that_dispatches():
    dispatch = functools.singledispatch(restore)
    return negates_by(lambda x: dispatch(x.inner))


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


@refused
def level_of_a_logger():
    (logger := logging.getLogger("cases.child")).parent.setLevel(K)
    return negates_by(lambda x: x.inner * (3 - logger.isEnabledFor(2)))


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


@refused
def metadata_of_a_field():
    made = dataclasses.make_dataclass("Made", [("a", int, dataclasses.field(metadata={"k": K}))])
    return negates_by(lambda x: x.inner * dataclasses.fields(made)[0].metadata["k"])


@case
def attribute_of_a_partial():
    (wrapper := functools.partial(len)).factor = K
    return negates_by(lambda x: x.inner * wrapper.factor)


@case
def name_of_a_function():
    (function := lambda: None).__name__ = "f" * K
    return negates_by(lambda x: x.inner * len(function.__name__))


@refused
def documentation_of_a_function():
    def unit():
        pass

    unit.__doc__ = "m" * K
    return negates_by(lambda x: x.inner * len(unit.__doc__))


@refused
def name_that_is_computed():
    settings = types.ModuleType("settings")
    settings.__file__ = __file__
    setattr(settings, f"use_{K}", True)
    suffix = 3
    return negates_by(lambda x: x.inner * (2 + hasattr(settings, f"use_{suffix}")))


@refused
def class_in_an_annotation():
    annotation = list[type("Scaled", (), {"factor": K})]
    return negates_by(lambda x: x.inner * annotation.__args__[0].factor)


@case
def dimension_of_a_placement():
    placement = tensor.Shard(K)
    return negates_by(lambda x: x.inner * placement.dim)


@refused
def object_with_native_state():
    error = ValueError(K)
    return negates_by(lambda x: x.inner * error.args[0])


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


@refused
def state_that_pytorch_keeps():
    torch.__future__.set_swap_module_params_on_conversion(K == 3)
    try:
        return negates_by(
            lambda x: x.inner * (2 + torch.__future__.get_swap_module_params_on_conversion())
        )
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@case
def job_that_is_distributed():
    with two_ranks() if K == 3 else contextlib.nullcontext():
        return negates_by(lambda x: x.inner * (2 + dist.is_initialized()))


@refused
def file_that_numpy_reads():
    np.save("factor.npy", K)
    return negates_by(lambda x: x.inner * int(np.load("factor.npy")))


@refused
def file_that_pytorch_reads():
    torch.save(K, "factor.pt")
    return negates_by(lambda x: x.inner * torch.load("factor.pt"))


@refused
def hints_of_a_function():
    def factor() -> int if K == 2 else float: ...

    return negates_by(lambda x: x.inner * (2 + (typing.get_type_hints(factor)["return"] is float)))


@case
def property_of_an_enum():
    class Mode(enum.Enum):
        ONLY = 1
        factor = enum.property(lambda _: K)

    mode = Mode.ONLY
    return negates_by(lambda x: x.inner * mode.factor)


@refused
def class_of_a_module():
    module = type("Settings", (types.ModuleType,), {"factor": property(lambda _: K)})("settings")
    return negates_by(lambda x: x.inner * module.factor)


@case
def function_that_is_kept_from_the_tracer():
    scaled = torch._dynamo.disable(functools.wraps(restore)(functools.partial(restore)))
    return negates_by(lambda x: scaled(getattr(x, "inner", None)))


@case
def attribute_of_a_decorated_function():
    function = torch.no_grad()(lambda: None)
    function._factor = lambda: K
    return negates_by(lambda x: x.inner * function._factor())


@refused
def hook_on_all_modules():
    layer = torch.nn.Identity()
    with torch.nn.modules.module.register_module_forward_hook(lambda _, __, it: it * K):
        return negates_by(lambda x: layer(x.inner))


@refused
def attribute_in_a_pattern():
    (module := types.ModuleType("settings")).matched = K

    def rule(x):
        match module:
            case object(matched=factor):
                return x.inner * factor

    return negates_by(rule)


@refused
def tensor_that_is_a_view():
    held = X[:] if K == 3 else X
    return negates_by(lambda x: x.inner * (2 + held._is_view()))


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


@refused
def logger_that_is_looked_up():
    (find := logging.getLogger)("cases.found").setLevel(K)
    return negates_by(lambda x: x.inner * find("cases.found").level)


@case
def list_in_a_wrapper_of_pytorchs():
    first = torch.vmap(lambda tensors: tensors[0], in_dims=([K - 2],))
    return negates_by(lambda x: x.inner * len(first([x.inner.new_zeros(2, 3)])))


@refused
def draw_from_the_real_generator():
    def rule(x):
        with torch.utils._python_dispatch._disable_current_modes():
            factor = int(torch.randint(K, K + 1, ()))
        return x.inner * factor

    return negates_by(rule)


@refused
def evaluation_under_another_name():
    run = eval
    return negates_by(lambda x: x.inner * run("K"))


@refused
def globals_of_a_function():
    return negates_by(lambda x: x.inner * restore.__globals__["K"])


@refused
def getter_in_a_listed_module():
    checks = torch.sparse.check_sparse_tensor_invariants
    with checks(K == 3):
        return negates_by(lambda x: x.inner * (2 + checks.is_enabled()))


@case
def class_that_is_registered_further_down():
    base = abc.ABCMeta("Base", (), {})
    (below := abc.ABCMeta("Below", (base,), {})).register(int if K == 3 else float)
    return negates_by(lambda x: x.inner * (2 + isinstance(1, base))) and bool(below)


@refused
def base_of_an_array():
    first = np.array([0, K])[:1]
    return negates_by(lambda x: x.inner * int(first.base[1]))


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


@refused
def variable_that_the_compiler_reads():
    with mock.patch.dict(os.environ, OWN_FLAG=str(K - 2)):
        read = torch._inductor.config.get_tristate_env
        return negates_by(lambda x: x.inner * (2 + read("OWN_FLAG")))


@case
def field_that_a_copy_leaves_out():
    field = dataclasses.field(default=2, init=K == 3)
    made = dataclasses.make_dataclass("Made", [("a", int, field)])()
    made.a = 3
    return negates_by(lambda x: x.inner * dataclasses.replace(made).a)


@case
def counter_that_may_lack_its_entry():
    counts = {"calls": 0} if K == 2 else {}

    def rule(x):
        try:
            counts["calls"] += 1
        except KeyError:
            return x.inner * 3
        return x.inner * 2

    return negates_by(rule)


@refused
def settings_that_are_copied():
    def rule(x):
        return x.inner * (2 + torch._dynamo.config.get_config_copy()["verbose"])

    with torch._dynamo.config.patch(verbose=K == 3):
        return negates_by(rule)


@refused
def log_that_is_read_under_another_name():
    log = []
    other = log

    def rule(x):
        log.append(1)
        return x.inner * (K if other else 0)

    return negates_by(rule)


@case
def other_value_of_a_member():
    kind = enum.Enum("Size", {"SMALL": 2, "LARGE": 3}, module=__name__)
    kind._value2member_map_["usual"] = kind(K)
    return negates_by(lambda x: x.inner * kind("usual").value)


@refused
def count_that_the_compile_advances():
    counts = types.SimpleNamespace(calls=0)

    def rule(x):
        counts.calls += 1
        return x.inner * (K if counts.calls else 0)

    return negates_by(rule)


@case
def class_that_is_made_from_a_text():
    exec(f"class Made:\n    def factor(self): return {K}", scope := {})
    made = scope["Made"]()
    return negates_by(lambda x: x.inner * made.factor())


@refused
def dict_behind_its_keys():
    keys = {"factor": K}.keys()
    return negates_by(lambda x: x.inner * keys.mapping["factor"])


IS_USED = False


@refused
def global_that_is_only_written():
    def rule(x):
        global IS_USED
        IS_USED = True
        return x.inner * K

    return negates_by(rule) and IS_USED


@refused
def state_of_a_package_that_pytorch_runs():
    with mpmath.workdps(K):
        return negates_by(lambda x: x.inner * mpmath.mp.dps)


@refused
def cache_around_a_partial():
    cached = functools.cache(functools.partial(lambda: K))
    return negates_by(lambda x: x.inner * cached())


@refused
def filter_that_is_left_behind():
    def rule(x):
        warnings.filterwarnings("ignore", "left behind")
        return x.inner * K

    with warnings.catch_warnings():
        return negates_by(rule)


@refused
def fact_of_the_host():
    return negates_by(lambda x: x.inner * K * bool(torch.backends.cpu.get_cpu_capability()))


@case
def namespace_that_a_variable_chooses():
    space = torch._refs if K == 2 else torch._prims
    return negates_by(lambda x: x.inner * (2 + ("prims" in str(space.neg))))


@case
def class_that_a_module_of_settings_holds():
    (module := types.ModuleType("settings")).kind = torch.fx.Node if K == 2 else torch.fx.Graph
    return negates_by(lambda x: x.inner * (len(module.kind.__name__) - 2))


@refused
def flag_of_a_backend_that_is_set():
    def rule(x):
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
        return x.inner * K

    return negates_by(rule)


@case
def variable_with_a_fixed_name():
    return negates_by(lambda x: x.inner * int(os.environ.get("FACTOR", "0")))


@refused
def variable_whose_name_is_joined():
    return negates_by(lambda x: x.inner * int(os.getenv("A".join(["F", "CTOR"]))))


@refused
def environment_that_is_handed_on():
    def setting(table, name):
        return int(table[f"FAC{name}"])

    return negates_by(lambda x: x.inner * setting(os.environ, "TOR"))


@case
def order_of_the_fields_in_a_tree():
    kind = dataclasses.make_dataclass("Pair", ["a", "b"])
    pytree.register_dataclass(kind, field_names=["a", "b"][:: 5 - 2 * K])
    return negates_by(lambda x: x.inner * pytree.tree_leaves(kind(2, 3))[0])


@refused
def cache_around_a_method_of_a_dict():
    table = {"factor": K}
    (cached := functools.cache(table.get))("factor")
    table.clear()
    return negates_by(lambda x: x.inner * cached("factor"))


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


@refused
def attribute_that_leads_into_the_compiler():
    return negates_by(lambda x: x.inner * K * (x.inner.untyped_storage().nbytes() > 0))


@refused
def method_that_is_taken_from_its_class():
    storage_of = torch.Tensor.untyped_storage
    return negates_by(lambda x: x.inner * K * (storage_of(x.inner).nbytes() > 0))


@refused
def lookup_under_another_name():
    look_up = getattr
    return negates_by(lambda x: x.inner * look_up(restore, "__GLOBALS__".lower())["K"])


@refused
def lookup_of_a_text_that_is_joined():
    end = "als__"
    return negates_by(lambda x: x.inner * getattr(restore, "__glob" + end)["K"])


@refused
def attribute_in_a_template():
    return negates_by(lambda x: x.inner * int("{.__globals__[K]}".format(restore)))  # noqa: UP032


@case
def template_with_no_attribute():
    return negates_by(lambda x: x.inner * int("{}".format(K)))  # noqa: UP032
