"""The observers of the calls that the tracer runs itself, and whose results it compiles in. For the
releases that store frames."""

import inspect
import re
import sys
from types import FunctionType, WrapperDescriptorType
from typing import Any

import torch
from torch._dynamo.variables.torch import constant_fold_functions
from torch.utils._pytree import tree_leaves

from . import layers, operands, python_uses, ranks, state
from .frames import Check
from .notes import NOTHING, Locals, Trace, real, realized, source_of

_WITHOUT_EFFECT = re.compile("_check|_assert|sym_constrain|_log_api|lazy_load|_saved_tensors_hooks")
# These go by their arguments, by a setting or by the host.
_PURE_OR_KEYED = re.compile(
    r"^(broadcast_shapes|can_cast|sym_|wrapped_)|(sdp|sdp_reduction|fastpath)_(enabled|allowed)"
    r"|_available|_built"
)
# The stand-ins whose real functions, which the tracer runs on constants, go by those alone.
_PURE_FOLDS = re.compile(r"(builtins|_?operator|_?struct|typing)\.\w+|posix\.fspath|sys\.intern")
_READS_A_MESH = re.compile(r"size|__eq__|__ne__|_?(sym_)?(get|is)_\w+")
_PURE = (torch._assert, torch.is_complex, torch.is_floating_point, torch.promote_types)
_READERS = [it for it in constant_fold_functions if it not in _PURE]


def called_torch(trace: Trace, at: Locals, _: Any) -> None:
    function = at["self"].value
    trace.asked_of_torch.add(name := str(getattr(function, "__name__", "")))
    if python_uses.asks_about_symbols(function):
        given = (*at["args"], *at["kwargs"].values())
        if any(python_uses.node_of(it, with_sizes=False) is not None for it in given):
            trace.refuse(f"asks {function.__name__}() about a symbol")
    if name == "_get_group_size_by_name" or any(function is it for it in _READERS):
        _note_reading(trace, function, at)


def called_numpy(trace: Trace, at: Locals, _: Any) -> None:
    """NumPy asks a class for its `dtype`, and has a table of names."""
    variable, stand_in = at["self"], at.get("func")
    if getattr(stand_in, "__name__", None) in ("dtype", "iinfo", "finfo", "issubdtype"):
        _note_reading(trace, variable.value, at)


def _note_reading(trace: Trace, function: Any, at: Locals) -> None:
    args = tuple(map(real, at["args"]))
    kwargs = {name: real(value) for name, value in at["kwargs"].items()}
    if (args or kwargs) and not any(it is NOTHING for it in (*args, *kwargs.values())):
        trace.readings.append((function, args, kwargs))


def compared(trace: Trace, at: Locals) -> None:
    variable = at["self"]
    kind = type(variable.value)
    names = ("__eq__", at.get("op", "__hash__"))
    methods = [inspect.getattr_static(kind, it) for it in names]
    native = (it for it in methods if type(it) is WrapperDescriptorType)
    # The tracer has its own rules for the subclasses of Python's containers and numbers.
    if variable._base_methods is None and any(it.__objclass__ is not object for it in native):
        trace.compared += (it for it in map(real, (variable, at.get("other"))) if it is not NOTHING)


def computed(trace: Trace, at: Locals) -> None:
    """A call that has no tensor to work on reads or sets the process's state, and does so only
    while it is traced."""
    node, result = at["proxy"].node, at["example_value"]
    if node.op != "call_function" or node.all_input_nodes or state.is_operator(node.target):
        return
    has_answer = any(type(it) in (bool, int, float, str) for it in tree_leaves(result))
    is_reading = has_answer and not _PURE_OR_KEYED.search(node.name)
    is_setting = result is None and not _WITHOUT_EFFECT.match(node.name)
    if is_reading or is_setting or node.target is torch.seed:
        trace.refuse(f"has the tracer run {node.name}()")


def called_stand_in(trace: Trace, at: Locals) -> None:
    """Python's library reads the recursion limit only to bound a loop, as `inspect.unwrap` does."""
    operands.called(trace, at)
    function = at["self"].fn
    name, path = f"{function.__module__}.{function.__name__}", at["tx"].f_code.co_filename
    if function is sys.getrecursionlimit and path == inspect.__file__:
        return
    is_pure = _PURE_FOLDS.fullmatch(name) and not layers.is_added(at["self"].polyfill_fn)
    is_run = at["self"].can_constant_fold_through() and not operands.has_tensor(at["args"])
    if not is_pure and (is_run or name.startswith("sys.")):
        trace.refuse(f"has the tracer run {name}()")


def called_member(trace: Trace, at: Locals, _: Any) -> None:
    """Of an opaque object. Only a method of the program's or a package's is seen as it runs."""
    if "constant_val" not in at:
        return
    if ranks.is_mesh(at["real_obj"]) and not _READS_A_MESH.fullmatch(at["name"]):
        trace.refuse(f"has the tracer run {at['name']}()")
    if not type(at["real_obj"]).__module__.startswith("torch."):
        function = getattr(at["method"], "__func__", at["method"])
        if type(function) is not FunctionType or not layers.is_added(function):
            trace.refuse(f"has the tracer run {at['name']}()")


def mapped_tree(trace: Trace, at: Locals, _: Any) -> None:
    if at.get("is_optree"):
        trace.refuse("goes by optree's registry")


def computed_lazily(trace: Trace, at: Locals) -> None:
    """An integer that it has computed may be too large for a float or a text."""
    kinds = [*map(python_uses.kind_of, given := [*map(realized, at["args"])])]
    for it in given if int in kinds and len({*kinds}) > 1 else ():
        for leaf in vars(vars(it).get("_cache", it)).get("lazy_vars", ()):
            if (origin := source_of(leaf)) is not None:
                trace.read[origin] = True
                trace.implied.append((origin, Check("EQUALS_MATCH", {})))


def addressed(trace: Trace, at: Locals, answer: Any) -> None:
    # A small number is its own hash.
    if answer is not None and abs(answer.value) > 1 << 20:
        trace.addresses.add(answer.value)
