"""The attributes that the program's untraced code may use on what the compiler hands it.

Most of the others lead into the running compiler, or to what a key lacks. A name that none of these
objects has can only be that of an attribute of the program's own.
"""

import dis
import functools
import importlib
from collections.abc import Iterator, Set
from types import FunctionType

import torch

from . import replacements, scans

_CLASSES = """
    _ops.OpOverload _ops.OpOverloadPacket _ops.HigherOrderOperator SymInt SymFloat SymBool
    _subclasses.fake_tensor.FakeTensor _subclasses.fake_tensor.FakeTensorMode
    _subclasses.functional_tensor.FunctionalTensor fx.graph.Graph fx.graph_module.GraphModule
    fx.node.Node fx.proxy.Proxy autograd.function.BackwardCFunction autograd.function.Function
    fx.immutable_collections.immutable_dict fx.immutable_collections.immutable_list
    _library.fake_impl.FakeImplCtx _dynamo.variables.builder.GraphArg
"""
_OF_INDUCTOR = tuple(f"torch._inductor.{it}" for it in ("ir", "ops_handler"))
# Beside a tensor's operators.
_OF_TENSORS = """
    shape size stride dim ndim ndimension numel nelement dtype device layout type requires_grad
    itemsize nbytes element_size storage_offset dim_order is_contiguous is_cpu is_cuda is_xpu is_mps
    is_meta is_sparse is_nested is_quantized T H cpu cuda bfloat16 half float double bool byte char
    short int long tolist unique new_tensor as_subclass _make_subclass _make_wrapper_subclass elem
    names get_device fake_mode from_tensor
"""
_OF_OPERATORS = """
    name namespace tags overloads overloadpacket _overloadpacket _overloadname _opname _name _schema
    _qualified_op_name is_view decompose
"""
_OF_GRAPHS = """
    graph owning_module recompile nodes find_nodes output_node lint eliminate_dead_code erase_node
    create_node node_copy call_function call_method placeholder output inserting_after
    inserting_before op target args kwargs meta users all_input_nodes next prev prepend append
    replace_all_uses_with replace_input_with update_arg insert_arg update_kwarg _erased
"""
_OF_GRADIENTS = """
    apply forward backward setup_context save_for_backward saved_tensors needs_input_grad mark_dirty
    mark_non_differentiable set_materialize_grads new_dynamic_size create_unbacked_symint
"""
# They only note or print, or the program's objects often have one too.
_OF_NO_BEARING = "print_tabular metadata constant"
_LISTED = {*(_OF_TENSORS + _OF_OPERATORS + _OF_GRAPHS + _OF_GRADIENTS + _OF_NO_BEARING).split()}
# Operators that ask about a tensor's past or its memory.
_BEYOND_A_VALUE = {"_version", "output_nr", "retains_grad", "is_leaf", "is_pinned", "is_set_to"}


def unlisted_among(names: Set[str]) -> set[str]:
    """Those that are not listed, and that such an object has or has been given."""
    others = {it for it in names - _LISTED if f"aten::{it}" not in replacements.operator_names()}
    sought = others | (names & _BEYOND_A_VALUE)
    tables = (vars(it) for it in _classes()) if sought else ()
    return {name for table in tables for name in sought & table.keys()} | (sought & _set_on_them())


def set_on_inductors_classes(names: Set[str]) -> Iterator[str]:
    """Those under which a class of what a lowering is handed holds data."""
    for _, module in scans.modules(_OF_INDUCTOR) if names else ():
        for kind in scans.classes_of(module):
            members = ((it, vars(kind)[it]) for it in (names - _LISTED) & vars(kind).keys())
            yield from (name for name, it in members if not hasattr(type(it), "__get__"))


def set_on_own_namespaces(names: Set[str]) -> Iterator[str]:
    """Those that the program has put into `torch.ops.aten` or `torch.ops.prims`."""
    for space in (torch.ops.aten, torch.ops.prims):
        given = names & vars(space).keys() - {"name", "_dir", *space._dir}
        yield from (it for it in given if not it.startswith("__"))


def own_overloads(names: Set[str]) -> Iterator[str]:
    """Of the operators in those two that have one of the names. A plugin can define more."""
    for name in sorted(filter(str.isidentifier, names)):
        for space in ("aten", "prims"):
            schemas = torch._C._jit_get_schemas_for_operator(f"{space}::{name}")
            yield from sorted(f"{it.name}.{it.overload_name}" for it in schemas)


@functools.cache
def _classes() -> list[type]:
    paths = (f"torch.{it}".rpartition(".") for it in _CLASSES.split())
    kinds = (getattr(importlib.import_module(module), name) for module, _, name in paths)
    return [*dict.fromkeys(base for it in kinds for base in it.__mro__)]


@functools.cache
def _set_on_them() -> set[str]:
    return {name for kind in _classes() for name in _fields(kind)}


def _fields(kind: type) -> Iterator[str]:
    for maker in (getattr(kind, "__new__", None), getattr(kind, "__init__", None)):
        steps = dis.get_instructions(maker) if type(maker) is FunctionType else ()
        yield from (it.argval for it in steps if it.opname == "STORE_ATTR")
