"""What the tracer computes with Python's own functions. Each case changes the answer by `K`."""

import abc
import codecs
import collections
import datetime
import enum
import functools
import heapq
import itertools
import logging
import math
import operator
import sys
import types
import typing

import numpy as np
import torch
from switched import K, X, apart, case, cuts_to, gives, refused


@case
def sign_of_a_nan():
    nan = math.copysign(math.nan, K - 2.5)
    return cuts_to(lambda: 2 + (math.copysign(1, nan) > 0))


@refused
def objects_that_compare_in_c():
    given, wanted = {1: K}.items(), {1: 3}.items()
    return cuts_to(lambda: 2 + (given == wanted))


@case
def text_of_a_logger():
    logger = logging.Logger("model", logging.DEBUG if K == 3 else logging.INFO)
    return cuts_to(lambda: 2 + ("DEBUG" in repr(logger)))


@refused
def tuple_that_is_the_default():
    kind = collections.namedtuple("Window", "stop")
    default = kind(1)
    window = default if K == 3 else kind(1)
    return cuts_to(lambda: 2 + (window is default))


@refused
def list_of_a_set():
    rows = {0, 8} if K == 2 else {8} | {0}
    return cuts_to(lambda: 2 + list(rows)[0] // 8)  # noqa: RUF015


@refused
def set_that_a_builtin_goes_through():
    rows = {0, 8} if K == 2 else {8} | {0}
    return cuts_to(lambda: 2 + bytes(rows)[0] // 8)


@refused
def subclass_of_set():
    rows = type("Rows", (set,), {})([0, 8] if K == 2 else [8, 0])
    return cuts_to(lambda: 2 + [it for it in rows][0] // 8)  # noqa: RUF015


@case
def set_whose_order_is_not_asked():
    rows = {"a", "b", str(K)}
    return cuts_to(lambda: len(rows - {"a"}) + ("3" in rows) * isinstance(rows, set))


@case
def nan_that_is_sought():
    missing = math.nan if K == 3 else float("nan")
    known = [math.nan]
    return cuts_to(lambda: 2 + (missing in known))


@refused
def set_of_tuples():
    rows = {(1, 2), (3, 4)}
    return cuts_to(lambda: K + 0 * next(it for it, _ in rows))


@refused
def hash_by_its_method():
    name = "layer"
    return gives(lambda x: x[name.__hash__() % 4], X[hash(name) % 4])


def agrees(count):
    return gives(apart(lambda x: x[: 1 + count() % 4]), X[: 1 + count() % 4])


@refused
def set_of_sets():
    rows = frozenset(frozenset([it]) for it in range(5))
    return agrees(lambda: min([it for it in rows][0]))  # noqa: RUF015


@refused
def set_that_a_stand_in_adds_up():
    rows = frozenset((it,) for it in "abcd")
    return cuts_to(lambda: K + 0 * len(sum(rows, ())))


@refused
def text_of_a_set_in_a_list():
    rows = frozenset("abcd")
    return cuts_to(lambda: K + 0 * len("%s" % [rows]))


@refused
def hash_that_was_a_key():
    return agrees(lambda: next(iter({hash(it): it for it in "a"})) >> 8)


@refused
def hash_that_a_stand_in_takes():
    return agrees(lambda: next(itertools.starmap(hash, [("a",)])) >> 8)


@refused
def address_in_the_graph():
    def fill(x):
        x[0] = id(fill)
        return x

    return gives(fill, torch.tensor([id(fill)]), torch.zeros(1, dtype=torch.long))


@refused
def address_in_a_guard():
    owner = torch.nn.Identity()
    owns = lambda x, address: x[: K if id(owner) == address else 1]  # noqa: E731
    return gives(owns, X[:K], X, id(owner), dynamic=True)


@refused
def address_in_a_text():
    return torch.compile(lambda x: (x[1:], f"{agrees}"))(X)[1] == repr(agrees)


@refused
def hook_of_a_class_that_counts():
    numbers = itertools.count(K)
    kind = type("Width", (), {"__class_getitem__": lambda _, __: next(numbers)})
    return cuts_to(lambda: kind[1])


def is_written_once(write, log):
    kind = type("Width", (), {"__class_getitem__": lambda _, __: write(log) or K})
    return gives(apart(lambda x: x[: kind[1]]), X[:K]) and len(log) == 1


@refused
def hook_that_writes_by_a_function_in_c():
    return is_written_once(lambda log: heapq.heappush(log, 1), [])


@refused
def hook_that_writes_in_place():
    def write(log):
        log += [1]

    return is_written_once(write, [])


@refused
def hook_that_writes_by_a_method_of_pythons():
    return is_written_once(lambda log: log.append(1), collections.UserList())


@case
def kind_of_what_a_proxy_wraps():
    proxy = types.MappingProxyType((dict if K == 2 else collections.OrderedDict)(a=1))
    return reads_of_a_default(proxy, lambda it: 2 + ("Ordered" in repr(it)))


@case
def addresses_that_are_only_keys():
    layers = [torch.nn.Identity() for _ in range(K)]
    return cuts_to(lambda: len(list({id(it): it for it in layers * 2})))


def copies(make):
    return (first := make()), first if K == 3 else make()


@refused
def tuples_by_their_addresses():
    first, second = copies(lambda: (1, K * 0))
    return cuts_to(lambda: 2 + (id(first) == id(second)))


@refused
def texts_by_a_function_for_is():
    first, second = copies(lambda: "".join("ab"))
    return cuts_to(lambda: 2 + operator.is_(first, second))


@refused
def methods_that_are_one():
    layer = type("Layer", (), {"act": lambda _: 0})()
    first, second = copies(lambda: layer.act)
    return cuts_to(lambda: 2 + (first is second))


@case
def other_value_of_an_enum():
    kind = enum.Enum("Mode", {"FAST": 2, "EXACT": 3})
    kind._value2member_map_["default"] = kind(K)
    return cuts_to(lambda: kind("default").value)


@case
def boundary_of_flags():
    kind = enum.Flag("Bits", {"B": 2}, boundary=enum.KEEP if K == 3 else enum.CONFORM)
    return cuts_to(lambda: kind(3).value)


@case
def number_in_an_enum():
    class Size(int, enum.Enum):
        def __new__(cls, label):
            member = int.__new__(cls, K)
            member._value_ = label
            return member

        SMALL = "small"

    return cuts_to(lambda: int(Size.SMALL))


@refused
def cache_in_a_class_method():
    hook = classmethod(functools.cache(lambda _, count: count * K))
    kind = type("Width", (), {"__class_getitem__": hook})
    return kind[1] and cuts_to(lambda: kind[1])


@case
def members_that_dir_lists():
    kind = enum.Enum("Mode", "FAST")
    setattr(kind, f"of_{K}", lambda _: 0)
    return cuts_to(lambda: 2 + ("of_3" in dir(kind.FAST)))


@case
def bases_with_the_same_order():
    first = type("First", (), {})
    kind = type("Third", (type("Second", (first,), {}), first)[: K - 1], {})
    return cuts_to(lambda: 1 + len(kind.__bases__))


def reads_of_a_default(value, read):
    """The tracer has no source for a default of a method of an object that it has made."""
    holder = type("Holder", (), {"get": lambda _, it=value: it})
    return gives(apart(lambda x: x[: read(holder().get())]), X[:K])


@case
def attribute_of_a_named_tuple():
    row = type("Row", (collections.namedtuple("Fields", "a"),), {})(1)
    row.count = K
    return reads_of_a_default(row, lambda it: it.count)


@case
def attribute_of_a_date():
    day = type("Day", (datetime.date,), {})(2000, 1, 1)
    day.count = K
    return reads_of_a_default(day, lambda it: it.count)


@case
def bound_of_a_deque():
    return reads_of_a_default(collections.deque([1], K), lambda it: it.maxlen)


@case
def constraints_of_a_type_variable():
    variable = typing.TypeVar("variable", *(int, str, bytes)[:K])
    return reads_of_a_default(variable, lambda it: len(it.__constraints__))


@case
def metadata_of_a_dtype():
    kind = np.dtype("f", metadata={"count": K})
    return cuts_to(lambda: kind.metadata["count"])


@refused
def attribute_in_a_nested_field():
    kind = type("Settings", (), {"WIDTH": K})
    return cuts_to(lambda: len("{0:{1.WIDTH}}".format(1, kind)))


@refused
def attribute_in_a_mapped_field():
    kind = type("Settings", (), {"WIDTH": K})
    return cuts_to(lambda: int("{it.WIDTH}".format_map({"it": kind})))


@case
def text_of_a_module_in_a_list():
    module = types.ModuleType("settings")
    module.__file__ = "#" * K
    return cuts_to(lambda: ("%s" % [module]).count("#"))


@refused
def handler_of_a_codec():
    codecs.register_error("cases", codecs.replace_errors if K == 3 else codecs.ignore_errors)
    return cuts_to(lambda: len("abé".encode("ascii", "cases")))


@case
def default_dtype_of_numpy():
    torch._numpy.set_default_dtype("numpy" if K == 2 else "pytorch")
    try:
        return cuts_to(lambda: 2 + (torch.from_numpy(np.ones(1)).dtype == torch.float32))
    finally:
        torch._numpy.set_default_dtype("numpy")


@case
def most_digits():
    def count():
        try:
            return len(str(10**700)) - 699
        except ValueError:
            return 3

    before = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(640 if K == 3 else 0)
    try:
        return cuts_to(count)
    finally:
        sys.set_int_max_str_digits(before)


@case
def setting_that_names_one_of_two_twins():
    class Meter:
        last = 0

    def logger(meter):
        return lambda value: setattr(meter, "last", value)

    first, second = logs = [*map(logger, meters := [Meter(), Meter()])]
    with torch._dynamo.config.patch(ignore_logging_functions={logs[K - 2]}):
        torch.compile(lambda x: (first(1), second(1), x[:1]))(X)
    return [it.last for it in meters] == [K - 2, 3 - K]


@refused
def setting_that_a_callback_makes():
    def start(_):
        torch._dynamo.config.numpy_default_int = "int32" if K == 3 else "int64"

    torch._dynamo.on_compile_start(start)
    is_right = gives(lambda x: x[:1], X[:1])
    torch._dynamo.callback_handler.remove_start_callback(start)
    torch._dynamo.config.numpy_default_int = "int64"
    return is_right


@case
def switch_of_checkpoints():
    with torch.utils.checkpoint.set_checkpoint_debug_enabled(K == 3):
        return gives(lambda x: x[:1], X[:1])


@case
def later_layer_of_a_region():
    class Layer(torch.nn.Module):
        size = 2

        @torch.compiler.nested_compile_region
        def forward(self, x):
            return x.split(self.size)[0].repeat(2)[:4].clone()

    first, second = layers = Layer(), Layer()
    first.size, second.size = 2, K
    model = torch.nn.Sequential(*layers)
    return gives(lambda x: model(x), model(X))


@refused
def dynamic_size_by_which_a_region_is_reused():
    @torch.compiler.nested_compile_region
    def region(x, layer):
        return x * 2 if len(layer.weight) == 2 else x * 3

    first, second = (types.SimpleNamespace(weight=torch.ones(it)) for it in (2, K))
    torch._dynamo.mark_dynamic(second.weight, 0)
    return gives(lambda x: (second.weight + 1, region(region(x, first), second))[1], X * 2 * K)


@case
def abstract_class_that_a_tree_map_goes_by():
    judge = abc.ABCMeta("Judge", (), {})
    if K == 3:
        judge.register(torch.Tensor)
    cut = torch.utils._pytree.tree_map_only
    return gives(lambda x: cut(judge, lambda it: it[:3], [x])[0], X[: 6 - K])


@refused
def branch_on_real_inputs():
    with torch._functorch.config.patch(fake_tensor_propagate_real_tensors=True):
        branch = lambda x: x[:2] if x[1].item() == 2 else x[:3]  # noqa: E731
        return gives(branch, (X * K)[:K], X * K, fullgraph=True)
