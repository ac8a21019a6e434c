"""What the tracer reads inside an object with no source. Each case changes it by `K`."""

import collections
import contextlib
import copy
import copyreg
import dataclasses
import decimal
import enum
import functools
import logging
import math
import typing
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from switched import K, X, apart, case, cuts_to, gives, refused

Pair = collections.namedtuple("Pair", "size")


def cuts_by_attribute(holder, name="size_of_mine"):
    """For an attribute that only the second switch has."""

    def size(x):
        with contextlib.suppress(AttributeError):
            return x[: getattr(holder(), name)]
        return x[:2]

    return gives(apart(size), X[:K])


@case
def truth_of_a_constexpr():
    is_long = tl.constexpr(K == 3)
    return cuts_to(lambda: 3 if is_long else 2)


@case
def items_past_an_overridden_length():
    class Padded(list):
        def __len__(self):
            return 1

    padded = Padded([1] * K)
    return cuts_to(lambda: sum(it for it in padded))


@case
def attribute_that_a_tuple_lacked():
    class Row(tuple):
        pass

    vars(row := Row()).update({"size_of_mine": 3} if K == 3 else {})
    return cuts_by_attribute(lambda: row)


@case
def argument_that_was_a_global_tuple():
    usual = FIRST if K == 2 else Pair(3)
    return torch.compile(lambda x, it: (x[:1], it.size + 1, FIRST.size + 1))(X, usual)[1:] == (
        K + 1,
        3,
    )


FIRST = Pair(2)


@case
def attribute_that_an_operator_lacked():
    operator = torch.ops.aten.erfinv.default
    vars(operator).update({"size_of_mine": 3} if K == 3 else {})
    return cuts_to(lambda: getattr(operator, "size_of_mine", 2))


@case
def attribute_that_a_base_lacked():
    view = (base := X.clone())[1:]
    vars(base).update({"size_of_mine": 3} if K == 3 else {})

    def cut(x, view):
        try:
            return x[: view._base.size_of_mine]
        except AttributeError:
            return x[:2]

    return gives(cut, X[:K], X, view)


@case
def field_in_c_that_was_unset():
    error = BlockingIOError(*[0, "", 3] * (K == 3))
    return cuts_by_attribute(lambda: error, "characters_written")


@case
def name_that_is_a_member_of_an_enum():
    holder = type("Holder", (), {})()
    vars(holder).update({"width": 3} if K == 3 else {})
    name = enum.StrEnum("Name", {"IT": "wid" + "th".lower()}).IT
    return cuts_to(lambda: holder.__dict__.get(name, 2))


@case
def attribute_of_a_union_of_flags():
    flags = enum.Flag("Flags", "A B")
    (flags.A | flags.B).width = K
    return cuts_to(lambda: (flags.A | flags.B).width)


@refused
def error_that_a_method_raises():
    class Odd(enum.Enum):
        IT = 1

        def __bool__(self):
            raise (KeyError if K == 2 else ValueError)

    def size():
        try:
            return int(bool(Odd.IT))
        except KeyError:
            return 2
        except ValueError:
            return 3

    return cuts_to(size)


@case
def value_behind_a_getattribute():
    class Clamped:
        def __getattribute__(self, name):
            value = object.__getattribute__(self, name)
            return min(value, 2) if name == "size" else value

    clamped = Clamped()
    clamped.size = K
    return cuts_to(lambda: object.__getattribute__(clamped, "size"))


@case
def docstring_of_an_enum():
    kind = enum.Enum("Kind", "IT")
    kind.__doc__ = "x" * K
    return cuts_to(lambda: len(kind(1).__doc__))


@case
def traps_of_decimals():
    one = decimal.Decimal(1)

    def size():
        try:
            return 1 + (one < 1.5)
        except TypeError:
            return 3

    with decimal.localcontext() as context:
        context.traps[decimal.FloatOperation] = K == 3
        return cuts_to(size)


@case
def function_in_a_subclass_of_property():
    sizes = (lambda _: 2, lambda _: 3)

    class Holder:
        size = classmethod(type("Own", (property,), {})(sizes[K - 2]))

    return cuts_to(lambda: Holder.size + 0 * (sizes[0](0) + sizes[1](0)))


@case
def nan_that_a_set_holds():
    missing = frozenset({None, math.nan})
    cut = lambda x, it: x[: 2 if it in missing else 3]  # noqa: E731
    return gives(cut, X[:K], X, math.nan if K == 2 else float("nan"))


@case
def tuple_that_is_copied_twice():
    first = (inner := [1],)
    second = first if K == 2 else (inner,)
    _, copies = torch.compile(lambda x, *it: (x[1:], copy.deepcopy([*it])))(X, first, second)
    return (copies[0] is copies[1]) == (K == 2)


class Lazy:
    def __init__(self):
        self.base, self.known = 2, 2 if K == 2 else None

    @property
    def size(self):
        if self.known is None:
            self.known = self.base
        return self.known


@case
def property_that_fills_itself():
    def cut(x, holder):
        holder.base = 3
        return x[: getattr(holder, "size", 0)]

    return gives(cut, X[:K], X, Lazy())


@case
def property_in_a_branch_that_is_not_taken():
    holder = Lazy()
    holder.is_asked = K == 2
    torch.compile(lambda x: x[1:] if holder.is_asked and hasattr(holder, "size") else x[2:])(X)
    holder.base = 3
    return holder.size == K


@case
def symbol_that_turns_infinite():
    cut = lambda x, bound: x[:2] if bound < math.inf else x[:3]  # noqa: E731
    return gives(cut, X[:K], X, 2.0 if K == 2 else math.inf, dynamic=True)


@case
def patch_of_the_tracers_settings():
    read = torch.compiler.disable(lambda: torch._dynamo.config.capture_scalar_outputs)

    def within(x, patch):
        with patch:
            return x[:1], read()

    patch = torch._dynamo.patch_dynamo_config(capture_scalar_outputs=K == 3)
    return torch.compile(within)(X, patch)[1] == (K == 3)


@case
def array_that_was_no_tensor():
    array = np.zeros(2, dtype=object if K == 2 else float)
    is_traced = torch.compile(lambda x, it: (it[0], torch.compiler.is_compiling(), x[:1]))
    return is_traced(X, array)[1] == (K == 3)


@case
def field_that_was_the_classes():
    namespace = {"__annotations__": {"a": int, "b": int, "c": int if K == 3 else typing.ClassVar}}
    kind = dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)(
        type("Fields", (), namespace)
    )
    return cuts_to(lambda: len(dataclasses.fields(kind)))


@case
def dtype_of_a_class():
    store = type("Store", (), {"dtype": np.dtype("int8" if K == 2 else "int16")})
    return cuts_to(lambda: 1 + np.iinfo(store).bits // 8)


@case
def method_that_a_logger_was_given():
    logger, lines = logging.Logger("own"), []
    logger.addHandler(type("Handler", (logging.Handler,), {"emit": lines.append})())
    logger.note = logger.debug if K == 2 else logger.warning
    with torch._dynamo.config.patch(ignore_logging_functions={logging.Logger.debug}):
        torch.compile(lambda x: (logger.note("it"), x[:1]))(X)
    return len(lines) == K - 2


@case
def override_on_an_instance():
    holder = type("Holder", (), {})()
    vars(holder).update({"__torch_function__": print} if K == 3 else {})
    return cuts_to(lambda: 2 + torch.overrides.is_tensor_like(holder))


@case
def attribute_of_a_cached_method():
    class Holder:
        method = functools.lru_cache(lambda self: None)

    holder = Holder()
    vars(Holder.method.__wrapped__).update({"mark": 1} if K == 3 else {})
    return cuts_to(lambda: 2 + hasattr(holder.method, "mark"))


@case
def cell_that_was_empty():
    def cut(x):
        try:
            return x[:size]
        except NameError:
            return x[:2]

    if K == 3:
        size = 3
    return gives(cut, X[:K])


@case
def keys_that_are_large():
    stamps = dict.fromkeys(range(1 << 40, (1 << 40) + K))
    return cuts_to(lambda: len([*stamps]))


@case
def key_that_is_no_literal_and_was_absent():
    sizes = collections.defaultdict(lambda: 2, {Pair: 3} if K == 3 else {})
    return cuts_to(lambda: sizes.copy()[Pair])


@case
def special_name_in_a_module():
    vars(module := type(math)("made")).update({"__all__": []} if K == 3 else {})
    return cuts_to(lambda: 2 + ("__all__" in dir(module)))


@case
def setting_in_a_module_that_a_constant_returns():
    backend = type(math)("backend")
    backend.config = type("Config", (), {})()
    backend.config.size = K
    find = torch.compiler.assume_constant_result(lambda: backend)
    return cuts_to(lambda: find().config.size)


@case
def reducer_of_a_builtin_class():
    reducers = {collections.OrderedDict: lambda _: (list, ())} if K == 3 else {}
    with mock.patch.dict(copyreg.dispatch_table, reducers):
        made = torch.compile(lambda x, it: (x[1:], copy.copy(it)))(X, collections.OrderedDict(a=1))
    return len(made[1]) == 3 - K


@case
def special_method_that_comes_after_a_compile():
    kind = type("Late", (), {})
    if K == 2:
        torch.compile(lambda x, it: (x[1:], bool(it)))(X, kind())
    kind.__len__ = lambda _: 0
    return gives(lambda x, it: x[: 0 if it else K], X[:K], X, kind())


@case
def number_that_its_text_rounds():
    money = type("Money", (decimal.Decimal,), {"__repr__": lambda it: f"{it:.2f}"})
    price = money("0.999" if K == 2 else "1.001")
    return gives(lambda x, a, b: x[: 2 if a < b else 3], X[:K], X, price, money(1))


@case
def owners_of_two_methods():
    first = (*range(2),)
    second = first if K == 3 else (*range(2),)
    return gives(lambda x, a, b: x[: 2 + (a == b)], X[:K], X, first.count, second.count)


@case
def annotation_of_a_class_with_no_source():
    class Options:
        count: int if K == 2 else float

    made = Options()
    return cuts_to(lambda: 2 + (type(made).__annotations__["count"] is float))
