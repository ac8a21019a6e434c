"""What a program puts on Python's and PyTorch's objects, for its untraced code to read."""

import builtins
import copy
import functools
import logging
import math
import string
from unittest import mock

import torch
from subclass_cases import negates_by
from switched import K, case, inside, refused
from torch.utils import _pytree as pytree


@case
def attribute_of_torch():
    torch.own_factor = K
    return negates_by(lambda x: x.inner * torch.own_factor)


@refused
def attribute_of_all_tensors():
    with mock.patch.object(torch.Tensor, "own_settings", {"factor": K}, create=True):
        return negates_by(lambda x: x.inner * x.inner.own_settings["factor"])


@case
def attribute_of_a_module_of_pytorchs():
    torch.nn.functional.own_factors = [K]
    return negates_by(lambda x: x.inner * torch.nn.functional.own_factors[0])


@refused
def module_that_is_handed_on():
    torch.utils.own_factor = K
    return negates_by(lambda x: x.inner * (lambda it: it.utils.own_factor)(torch))


@case
def setting_among_the_builtins():
    builtins.OWN_FACTOR = K
    return negates_by(lambda x: x.inner * OWN_FACTOR)  # noqa: F821


@refused
def property_that_is_put_on_tensors():
    with mock.patch.object(torch.Tensor, "own_factor", property(lambda _: K), create=True):
        return negates_by(lambda x: x.inner * x.inner.own_factor)


@case
def builtin_under_another_name():
    with mock.patch.object(builtins, "pick", max if K == 3 else min, create=True):
        return negates_by(lambda x: x.inner * pick(2, 3))  # noqa: F821


@refused
def function_of_pythons_that_is_put_on_a_class():
    with mock.patch.object(
        torch.fx.Proxy, "round", math.ceil if K == 3 else math.floor, create=True
    ):
        return negates_by(lambda x: x.inner * torch.fx.Proxy.round(2.5))


@case
def class_that_a_member_of_a_set_is_handed():
    hooks = {lambda it: it.own_table["factor"]}
    with mock.patch.object(torch.fx.Tracer, "own_table", {"factor": K, "x": len}, create=True):
        return negates_by(lambda x: x.inner * sum(it(torch.fx.Tracer) for it in hooks))


@case
def class_in_the_metadata():
    with mock.patch.object(torch.fx.Interpreter, "own_factor", K, create=True):
        return negates_by(lambda x: x.inner * x.recipe.own_factor, torch.fx.Interpreter)


@case
def module_that_is_imported_under_another_name():
    def rule(x):
        import torch.nn.functional as functions

        return x.inner * functions.imported_factor

    with mock.patch.object(torch.nn.functional, "imported_factor", K, create=True):
        return negates_by(rule)


@case
def body_of_a_class():
    def rule(x):
        class Local:
            factor = torch.fft.local_factor

        return x.inner * Local.factor

    with mock.patch.object(torch.fft, "local_factor", K, create=True):
        return negates_by(rule)


@refused
def name_of_an_attribute_that_is_a_value():
    name = "named_factor"
    with mock.patch.object(torch.Tensor, name, K, create=True):
        return negates_by(lambda x: x.inner * getattr(x.inner, name))


@case
def attribute_of_a_module_of_the_compilers():
    with mock.patch.object(inside("_decomp"), "own_factor", K, create=True):
        return negates_by(lambda x: x.inner * torch._decomp.own_factor)


@case
def attribute_of_an_operator():
    with mock.patch.object(torch.ops.aten.cos.default, "cost", K, create=True):
        return negates_by(lambda x: x.inner * torch.ops.aten.cos.default.cost)


@case
def private_builtin():
    with mock.patch.object(builtins, "_OWN_FACTOR", K, create=True):
        return negates_by(lambda x: x.inner * _OWN_FACTOR)  # noqa: F821


@refused
def size_on_a_module_of_the_compilers():
    with mock.patch.object(torch.fx, "SIZE", torch.Size([K]), create=True):
        return negates_by(lambda x: x.inner * torch.fx.SIZE[0])


@case
def function_on_a_module_of_the_compilers():
    with mock.patch.object(torch.backends.mha, "own_factor", lambda: K, create=True):
        return negates_by(lambda x: x.inner * torch.backends.mha.own_factor())


@case
def rule_for_a_tree_of_pythons():
    pytree.register_pytree_node(slice, lambda _: ([0] * K, None), lambda *_: None)
    try:
        return negates_by(lambda x: x.inner * len(pytree.tree_leaves(slice(1))))
    finally:
        pytree._deregister_pytree_node(slice)


@case
def special_method_on_a_class_of_pytorchs():
    kind = torch.fx.Transformer
    with mock.patch.object(kind, "__class_getitem__", lambda _: K, create=True):
        return negates_by(lambda x: x.inner * kind[0])


@refused
def attribute_of_a_class_that_is_not_named():
    with mock.patch.object(inside("_subclasses").FakeTensorMode, "own_factor", K, create=True):
        return negates_by(lambda x: x.inner * torch._guards.detect_fake_mode(x.inner).own_factor)


@refused
def default_of_a_function_of_pythons():
    with mock.patch.object(string.capwords, "__defaults__", (" " if K == 3 else None,)):
        return negates_by(lambda x: x.inner * len(string.capwords(" ab")))


@refused
def table_on_a_module_of_the_compilers():
    negation = torch.ops.aten.neg.default
    with mock.patch.object(torch.fx, "COSTS", {negation: K}, create=True):
        return negates_by(lambda x: x.inner * torch.fx.COSTS[negation])


@refused
def partial_method_that_is_put_on_tensors():
    scaled = functools.partialmethod(lambda x, factor: x * factor, K)
    with mock.patch.object(torch.Tensor, "own_scaled", scaled, create=True):
        return negates_by(lambda x: x.inner.own_scaled())


@case
def attribute_of_a_function_of_the_compilers():
    with mock.patch.object(inside("_decomp").get_decompositions, "factor", K, create=True):
        return negates_by(lambda x: x.inner * torch._decomp.get_decompositions.factor)


@refused
def computed_attribute_of_an_operator():
    tangent = torch.ops.aten.tan.default
    with mock.patch.object(tangent, "tan_factor", K, create=True):
        return negates_by(lambda x: x.inner * getattr(tangent, tangent._opname + "_factor"))


@refused
def dict_of_a_module():
    with mock.patch.object(torch.fft, "listed_factor", K, create=True):
        return negates_by(lambda x: x.inner * torch.fft.__dict__["listed_factor"])


@refused
def operator_on_a_module_of_the_compilers():
    chosen = (torch.ops.aten.eq if K == 2 else torch.ops.aten.neg).default
    with mock.patch.object(torch.fx, "chosen", chosen, create=True):
        return negates_by(lambda x: x.inner * len(torch.fx.chosen._opname))


@refused
def method_that_is_put_on_loggers():
    logger = logging.getLogger("cases.verbose")
    with mock.patch.object(logging.Logger, "verbosity", lambda _: K, create=True):
        return negates_by(lambda x: x.inner * logger.verbosity())


@refused
def rule_for_a_deep_copy():
    kind = type("Copied", (), {})
    with mock.patch.dict(copy._deepcopy_dispatch, {kind: lambda *_: K}):
        return negates_by(lambda x: x.inner * copy.deepcopy(kind()))
