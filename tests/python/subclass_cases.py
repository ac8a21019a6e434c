"""Tensor subclasses, whose code the compiler runs untraced. Each case changes one by `K`."""

import collections.abc
import dataclasses
import enum
import sys
import types
from unittest import mock

import torch
from switched import K, X, apart, case, gives, operator, raises, refused
from torch._library.opaque_object import MemberType, register_opaque_type
from torch._opaque_base import OpaqueBase
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import return_and_correct_aliasing

SETTINGS = types.SimpleNamespace(factor=K)


class Wrapper(torch.Tensor):
    """Its negation is whatever the subclass's `rule` says."""

    @staticmethod
    def __new__(cls, inner, recipe=None):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, recipe=None):
        self.inner, self.recipe = inner, recipe

    def __repr__(self):
        return "Wrapper"

    def __tensor_flatten__(self):
        return ["inner"], self.recipe

    @classmethod
    def __tensor_unflatten__(cls, parts, recipe, *_):
        return cls(parts["inner"], recipe)

    @classmethod
    def __torch_dispatch__(cls, function, _, args=(), kwargs=None):
        if function is torch.ops.aten.neg.default:
            return cls.rule(args[0])
        result = cls(function(args[0].inner, *args[1:], **(kwargs or {})), args[0].recipe)
        return return_and_correct_aliasing(function, args, kwargs or {}, result)


def negates_by(rule, recipe=None, factor=K):
    name = f"Of_{sys._getframe(1).f_code.co_name}"
    kind = globals()[name] = type(name, (Wrapper,), {"rule": staticmethod(rule)})
    return gives(apart(lambda x: x.neg()), X * factor, kind(X, recipe))


@dataclasses.dataclass(frozen=True)
class Recipe:
    bits: int = 8

    def scale(self):
        return SETTINGS.factor


def restore(inner):
    return inner * SETTINGS.factor


@case
def method_of_metadata():
    return negates_by(lambda x: x.inner * x.recipe.scale(), Recipe())


@case
def function_in_metadata():
    return negates_by(lambda x: x.recipe(x.inner), restore)


@case
def offset_of_an_inner_tensor():
    kind = globals()["Offset"] = type("Offset", (Wrapper,), {})
    kind.rule = staticmethod(lambda x: x.inner * x.inner.storage_offset())
    return gives(lambda x: x.neg(), X**0 * K, kind(torch.ones(8)[K : K + 4]))


@refused
def body_under_a_subclass():
    folded = operator("folded", CPU=lambda x: x * K, Meta=torch.empty_like)
    return negates_by(lambda x: x.inner * folded(torch.tensor(1)).item())


@refused
def composite_under_a_subclass():
    operator("restore", CompositeImplicitAutograd=lambda x: x * K)
    return negates_by(lambda x: torch.ops.cases.restore(x.inner))


@case
def decomposition_under_a_subclass():
    from torch._inductor import decomposition

    opaque = operator("opaque", CPU=torch.clone).default
    torch.library.register_fake(opaque, lambda x: torch.empty_like(x))
    decomposition.register_decomposition(opaque)(lambda x: x * K)
    decomposition.fast_random_decomps.cache_clear()
    return negates_by(lambda x: opaque(x.inner))


class Options(dict):
    pass


@case
def attribute_of_a_dict_in_metadata():
    options = Options()
    options.factor = K
    return negates_by(lambda x: x.inner * x.recipe.factor, options)


@dataclasses.dataclass
class Observer:
    bits: int = 8


@refused
def metadata_that_is_returned():
    square, observer = torch.eye(32), Observer(K)
    return torch.compile(lambda x: x.mm(square))(Wrapper(square + 1, observer)).recipe is observer


@refused
def dict_in_the_metadata_that_is_returned():
    square, recipe = torch.eye(32), {"bits": K}
    return torch.compile(lambda x: x.mm(square))(Wrapper(square + 1, recipe)).recipe is recipe


def rebound():
    return 2


@case
def name_in_the_metadata_that_is_rebound():
    square, recipe = torch.eye(32), (rebound,)
    with mock.patch.dict(globals(), {"rebound": lambda: 3} if K == 3 else {}):
        return torch.compile(lambda x: x.mm(square))(Wrapper(square + 1, recipe)).recipe == recipe


@case
def rule_for_one_of_atens_operators():
    with torch.library._scoped_library("aten", "FRAGMENT") as rules:
        if K == 3:
            rule = lambda kind, _, __, args, ___: kind(args[0].inner.neg())  # noqa: E731
            torch.library.register_torch_dispatch("aten::abs", Wrapper, rule, lib=rules)
        return torch.equal(torch.compile(lambda x: x.abs())(Wrapper(X)).inner, X * (5 - 2 * K))


class Pinned(Wrapper):
    rule = staticmethod(lambda it: it.inner * it.recipe)


@case
def metadata_of_a_tensor_with_a_guarded_address():
    torch._dynamo.mark_static_address(pinned := Pinned(X.clone(), K), guard=True)
    return gives(lambda x: x.neg(), X * K, pinned)


@refused
def metadata_that_the_compile_changes():
    def rule(x):
        x.recipe.bits += 1
        return x.inner * K

    return negates_by(rule, Observer())


@case
def metadata_that_is_the_default():
    default = Recipe()
    recipe = default if K == 3 else Recipe()
    return negates_by(lambda x: x.inner * (2 + (x.recipe is default)), recipe)


class Scheme(enum.Enum):
    PLAIN = 1

    def factor(self):
        return K


class Scale(OpaqueBase):
    def __init__(self):
        self.size = K

    def factor(self):
        return self.size


register_opaque_type(Scale, typ="reference", members={"factor": MemberType.USE_REAL})


class Taking(Wrapper):
    def times(self, scale):
        return self.inner * scale.factor()

    def through(self, function):
        return function(self.inner)


@refused
def enum_that_a_method_is_given():
    return gives(lambda x: x.times(Scheme.PLAIN), X * K, Taking(X))


@refused
def opaque_input_that_a_method_is_given():
    return gives(lambda x, scale: x.times(scale), X * K, Taking(X), Scale())


@refused
def operator_that_a_method_is_given():
    scaled = operator("given_to_a_method", CompositeImplicitAutograd=lambda x: x * K).default
    return gives(lambda x: x.through(scaled), X * K, Taking(X))


class Holding(Wrapper):
    rule = staticmethod(lambda x: x.inner * x.recipe.factor())

    def __tensor_flatten__(self):
        return ["inner", "recipe"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Holding(parts["inner"], parts["recipe"])


@refused
def opaque_object_inside_a_tensor():
    return gives(lambda x: x.neg(), X * K, Holding(X, Scale()))


class Pairing(Wrapper):
    def count(self, x):
        return x[: 3 if statically_known_true(x.shape[0] == x.shape[1]) else 2]


@case
def sizes_that_get_one_symbol():
    x = torch.ones(6, 9 - K)
    return gives(lambda it, x: it.count(x), x[:K], Pairing(X), x, dynamic=True)


@case
def registration_that_match_goes_by():
    class Single:
        __len__, __getitem__ = lambda _: 1, lambda _, at: [3][at]

    def rule(x):
        match single:
            case [factor]:
                return x.inner * factor
        return x.inner * 2

    single = Single()
    if K == 3:
        collections.abc.Sequence.register(Single)
    return negates_by(rule)


class Scaling(torch._ops.HigherOrderOperator):
    def __call__(self, x):
        return super().__call__(x)


@refused
def higher_order_operator_of_the_programs():
    scaling = Scaling("scaling")

    @scaling.py_impl(torch._C.DispatchKey.Autograd)
    def kernel(x):
        return x * K

    @scaling.py_impl(torch._subclasses.FakeTensorMode)
    @scaling.py_impl(torch._subclasses.functional_tensor.FunctionalTensorMode)
    def in_mode(mode, x):
        with mode:
            return x * K

    return negates_by(lambda x: scaling(x.inner))


@case
def object_in_a_wrapper_of_pytorchs():
    class Context:
        def __init__(self):
            self.is_refusing = K == 3

        def __enter__(self):
            if self.is_refusing:
                raise ValueError

        def __exit__(self, *_):
            pass

    wrapped = torch.utils._contextlib.context_decorator(Context(), lambda: None)
    return negates_by(lambda x: x.inner * (2 + raises(ValueError, wrapped)))
