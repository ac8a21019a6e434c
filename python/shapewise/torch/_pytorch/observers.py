"""What the tracer asks of real objects beside its guards. For the releases that store frames.

`watcher.py` calls each observer with the local variables of one of Dynamo's functions, as that
function begins or ends. An observer only takes notes, and never makes the tracer do anything.
"""

import builtins
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from types import CodeType, MethodType, UnionType
from typing import Any

import torch
from torch._dynamo import source, variables

from ..._native import Cure
from . import acts, domains, folds, operands, optimizers, patching, state, subclasses
from .frames import Check
from .notes import (
    NOTHING,
    Glance,
    Locals,
    Trace,
    is_in_programs_code,
    is_literal,
    lacks,
    real,
    realized,
)

# An edit of a comment changes these, and so does a move to another folder.
_POSITIONS = {"co_filename", "co_firstlineno", "tb_lineno", "lineno", "filename", "line"}
_POSITIONS |= {"co_linetable", "co_lnotab", "co_lines", "co_positions"}
# The tracer reads these attributes of these classes with no source.
_TAKEN_APART = {
    "constexpr": ["value"],
    "DynamoConfigPatchProxy": ["changes"],
    "ErrorOnGraphBreakDecoratorContextManager": ["error_on_graph_break"],
    "record_function": ["name", "args"],
}
_GUARDS_ABSENCE = patching.Releases(16, None).hold_here()


def _made(trace: Trace, at: Locals) -> None:
    kind = type(at["self"])
    if not issubclass(kind, variables.LazyVariableTracker):
        trace.variables.append(at["self"])
    is_dynamos = kind.__module__.startswith("torch.")
    if act := acts.objection_to(
        kind.__name__ if is_dynamos else f"{kind.__module__}.{kind.__name__}"
    ):
        trace.refuse(act)


def _building(trace: Trace, at: Locals) -> None:
    trace.read.setdefault(at["self"].source, False)
    if issubclass(type(value := at["value"]), torch.Tensor) and subclasses.is_wrapper(value):
        trace.before_untraced(value)


def _built(trace: Trace, at: Locals, variable: Any) -> None:
    origin, value, kind = at["self"].source, at["value"], type(variable)
    # A lazy constant gets its guard when it is used, unless its source is to have none.
    is_lazy = issubclass(kind, variables.LazyVariableTracker)
    is_used = not is_lazy or source.is_from_skip_guard_source(origin)
    trace.first_seen.setdefault(origin, Glance.at(value))
    trace.read[origin] = is_used or trace.read.get(origin, False)
    if issubclass(type(value), set | frozenset):
        trace.sets.append(value)
    is_context = issubclass(kind, variables.ctx_manager.ContextWrappingVariable)
    if is_context and kind is not variables.ctx_manager.AutocastModeVariable:
        trace.special[id(value)] = value
    for name in _TAKEN_APART.get(type(value).__name__, ()):
        trace.readings.append((getattr, (value, name), {}))


def _peeked(trace: Trace, at: Locals) -> None:
    """The tracer can use a lazy variable's value and never build it, as for an absent key."""
    cache = vars(at["self"]._cache)
    if (origin := cache.get("source")) is not None:
        trace.first_seen.setdefault(origin, Glance.at(cache["value"]))
        trace.read[origin] = True


def _peeked_at_object(trace: Trace, at: Locals) -> None:
    """It computes with a lazy constant, and then repeats that as the code runs."""
    if type(at["self"]) is variables.LazyVariableTracker:
        _peeked(trace, at)
    elif (origin := vars(at["self"]._cache).get("source")) is not None:
        trace.read.setdefault(origin, False)


def _pushed(trace: Trace, at: Locals) -> None:
    """The traced code has got a value, and so has learned that it exists, with no guard."""
    if issubclass(type(variable := at["val"]), variables.LazyVariableTracker):
        origin = vars(variable._cache).get("source")
        if origin is not None and source.is_from_skip_guard_source(origin):
            _peeked(trace, {"self": variable})
        elif origin is not None:
            trace.present.setdefault(origin)


def _built_with_no_source(trace: Trace, at: Locals) -> None:
    if issubclass(type(at["value"]), set | frozenset):
        trace.sets.append(at["value"])


def _sought_rule(trace: Trace, at: Locals) -> None:
    if callable(at["obj"]) and not issubclass(type(at["obj"]), torch.nn.Module | MethodType):
        trace.ruled[id(at["obj"])] = at["obj"]


def _guarded(trace: Trace, at: Locals) -> None:
    trace.read.setdefault(at["guard"].originating_source, False)


def _guarding(trace: Trace, at: Locals) -> None:
    for guard in at["guards"]:
        if source.is_from_skip_guard_source(guard.originating_source):
            trace.left_out.append(guard)
            trace.read.setdefault(guard.originating_source, True)


def looked_up(trace: Trace, at: Locals) -> None:
    """For every function of the tracer's that takes a variable and a `name`."""
    variable, name = at["obj" if "obj" in at else "self"], at["name"]
    if not issubclass(type(name), str):
        # An attribute that is set matters only to the class, which may have a descriptor for it.
        if issubclass(type(name := real(name)), str):
            trace.names.add(str.__str__(name))
    elif issubclass(type(variable), variables.VariableTracker):
        _ask(trace, realized(variable), str.__str__(name))
        operands.called(trace, at)


def _ask(trace: Trace, variable: Any, name: str) -> None:
    trace.names.add(name)
    # A method has the attributes of its function.
    variable = realized(vars(variable).get("im_func", variable))
    if type(variable).__name__ == "WrapperUserMethodVariable":
        variable = vars(variable).get("fn", variable)
    kind, value = type(variable), real(variable)
    if "attr_to_trace" in vars(variable):
        trace.ask(getattr(variable.wrapper_obj, variable.attr_to_trace), name)
    if name == "state" and issubclass(type(value), torch.optim.Optimizer) and is_in_programs_code():
        trace.states_read.add(id(value))
    if issubclass(kind, variables.TensorVariable):
        trace.asked_of_tensors.setdefault(variable.source, set()).add(name)
    elif value is not NOTHING:
        trace.ask(value, name)
    elif variable.source is not None:
        trace.asked_of_others.setdefault(variable.source, set()).add(name)
    if name == "__doc__" and state.is_operator(value):
        trace.readings.append((getattr, (value, name), {}))
    if name in _POSITIONS and (type(value) is CodeType or kind.__module__.endswith(".exception")):
        trace.refuse("reads a line number or the path of a file")


def _got_attribute(trace: Trace, at: Locals, value: Any) -> None:
    variable, holder = at["self"], at.get("constant", NOTHING)
    if value is not None or not (holder is NOTHING or lacks(holder, variable.name)):
        _read_attribute(trace, variable, holder)


def _read_attribute(trace: Trace, variable: Any, holder: Any) -> None:
    """The tracer puts off the lookup of one that it has no variable for, and then builds none."""
    if variable.source is not None:
        trace.read[variable.source] = True
    elif holder is NOTHING:
        trace.refuse(f"reads the attribute {variable.name} of what it has no name for")
    else:
        trace.readings.append((getattr, (holder, variable.name), {}))


def _proxied_attribute(trace: Trace, at: Locals, value: Any) -> None:
    """That of an operator or a function goes into the graph as it is."""
    if value is not None and not issubclass(type(value), torch.fx.Proxy):
        _read_attribute(trace, at["self"], real(at["self"].obj))


def _compared_attribute(trace: Trace, at: Locals, _: Any) -> None:
    if "val" in at:
        _read_attribute(trace, at["self"], real(at["self"].obj))


def _asked_own(trace: Trace, at: Locals, name: Any) -> None:
    if issubclass(type(name), str):
        _ask(trace, at["self"].item, str.__str__(name))


def _listed(trace: Trace, variable: Any) -> None:
    if (value := real(variable)) is not NOTHING:
        trace.listed[id(value)] = value


def _tested_instance(trace: Trace, at: Locals, _: Any) -> None:
    if "isinstance_type" in at:
        tested = _judges(at["isinstance_type"])
        trace.type_tests += [(real(at["arg"]), at["arg_type"], it) for it in tested]


def _tested_subclass(trace: Trace, at: Locals, _: Any) -> None:
    if issubclass(type(kind := at.get("derived_py")), type):
        trace.type_tests += [(NOTHING, kind, it) for it in _judges(at["cls_py"])]


def judged(trace: Trace, at: Locals) -> None:
    """For the tracer's own tests against an abstract class."""
    kind = at["subclass"] if "subclass" in at else type(at["instance"])
    trace.own_tests[id(kind), id(at["cls"])] = kind, at["cls"]


def _judges(classes: Any) -> Iterator[Any]:
    """The classes for which the answer need not follow from the bases of the other one."""
    if type(classes) is tuple:
        yield from (it for member in classes for it in _judges(member))
    elif issubclass(type(classes), type):
        yield from () if type(classes) is type else (classes,)
    elif (origin := typing.get_origin(classes)) is not None:
        is_union = origin in (typing.Union, UnionType)
        yield from _judges(typing.get_args(classes) if is_union else origin)


def _matched_region(trace: Trace, at: Locals, _: Any) -> None:
    """A region is not traced again for a layer that passes the guards of an earlier one. The
    tracer has stopped at the first that fails."""
    for origin, _, _, guard in at["condition"].guards if "guard" in at else ():
        if (moved := origin.clone(at["replacement_fn"])) != origin:
            trace.read[moved] = True
            trace.implied.append((moved, check := Check.of(guard)))
            trace.implied += [(origin, check)] if check.kind == "TENSOR_MATCH" else []
        if guard is at["guard"]:
            break


def _entered_region(trace: Trace, at: Locals, _: Any) -> None:
    if at.get("config") is not None or at.get("reuse_hash_fn") is not None:
        trace.refuse("has a nested region with options or with a hash of its own")
    if "fn" in at:
        for mark in ("config", "max_reuse_entries", "reuse_hash_fn"):
            trace.ask(at["fn"], f"__marked_compile_region_{mark}__")


def _resolved(trace: Trace, at: Locals, value: Any) -> None:
    if value is not None:
        trace.read.setdefault(at["source"], False)


def _got_item(trace: Trace, at: Locals, item: Any) -> None:
    """Before 2.16, a key that is absent gets no guard."""
    if item is None and (origin := at["self"].source) is not None and not _GUARDS_ABSENCE:
        key = at["arg"]
        value = key.as_python_constant() if key.is_python_constant() else NOTHING
        trace.absent.append((origin, value if is_literal(value) else NOTHING))


def _sought(trace: Trace, at: Locals) -> None:
    """Nor does a key that the traced code has put together."""
    key = at["key"].vt if "key" in at else at["args"][0]
    if (origin := at["self"].source) and key.source is None and not key.is_python_constant():
        trace.absent.append((origin, NOTHING))


def _imported(trace: Trace, at: Locals, _: Any) -> None:
    if "module_name" in at:
        trace.statements[at["inst"].argval, at["fromlist"]] = None
    if not inspect.isbuiltin(builtins.__import__):
        trace.refuse("imports a module through a hook")
    if "source" in at:
        module = at["module_name"].rstrip(".")
        trace.imported |= {module, *(f"{module}.{name}" for name in at["fromlist"] or ())}
        if at["source"].global_name in at["self"].output.installed_globals:
            trace.refuse(f"imports {module}, which has been replaced")


def _inlined(trace: Trace, at: Locals) -> None:
    trace.inlined[id(at["code"])] = at["code"]


def _looked_up_resume(trace: Trace, at: Locals, _: Any) -> None:
    """It calls itself for a second break, and the outer call ends last."""
    trace.last_lookup = (at["code"], at["lineno"], at["init_offset"], *at["key"])


def _resumed(trace: Trace, at: Locals) -> None:
    """From Python 3.12, a comprehension with a graph break is made a function with no lookup."""
    outer, code = at["self"].current_tx.f_code, at["code"]
    is_own = at["name"].startswith("__comprehension")
    trace.resumes[at["name"]] = (outer, code.co_firstlineno, code) if is_own else trace.last_lookup


def _ended(trace: Trace, at: Locals) -> None:
    if at["error"] and (take := trace.take_end()) and (error := sys.exc_info()[1]):
        take(at["tracer"], error)


def _measured(trace: Trace, at: Locals) -> None:
    trace.asked_of_tensors.setdefault(at["self"].source, set()).add("__len__")


def _marked_weights(trace: Trace, at: Locals) -> None:
    if at["self"].source is None:
        trace.refuse("uses an optimizer that it has no name for")
    elif not optimizers.CAN_BE_PREPARED:
        trace.refuse_as("an optimizer's step needs PyTorch 2.15 or 2.16", Cure.UseRelease)
    else:
        trace.optimizers.setdefault(at["self"].source, [])


def _starting(trace: Trace, at: Locals, arguments: Any) -> None:
    if arguments is None:
        return
    _marked_weights(trace, at)
    optimizer, starts = at["self"].value, trace.optimizers.get(at["self"].source, [])
    if not optimizers.can_start_again(optimizer):
        trace.refuse("has an optimizer with an _init_group of its own")
    elif not starts and "state" in trace.asked.get(id(optimizer), ((), ()))[1]:
        trace.refuse("reads an optimizer's state before that is made")
    elif (start := optimizers.Start.of(optimizer, *arguments)) not in starts:
        starts.append(start)


def _skipped(trace: Trace, at: Locals) -> None:
    """The other code that a trace marks so is Dynamo's own, or a generator's."""
    if at["code"].co_name == "__init__":
        trace.refuse("makes an opaque object")


def takes_a_name(code: CodeType) -> bool:
    parameters = code.co_varnames[: code.co_argcount]
    is_lookup = "name" in parameters and code.co_name not in ("__init__", "set_name_hint")
    return is_lookup and ("self" in parameters or "obj" in parameters)


# By the qualified name of Dynamo's function.
AT_START: dict[str, Callable[[Trace, Locals], None]] = {
    "VariableTracker.__init__": _made,
    "VariableBuilder.__call__": _building,
    "VariableBuilder.mark_static_input": lambda it, at: it.marked.setdefault(at["self"].source),
    "LazyVariableTracker.original_value": _peeked,
    "LazyVariableTracker.peek_value": _peeked_at_object,
    "InstructionTranslatorBase.push": _pushed,
    "SourcelessBuilder.create": _built_with_no_source,
    "lookup_callable": _sought_rule,
    "is_polyfilled_callable": _sought_rule,
    "GuardsSet.add": _guarded,
    "install_guard": _guarding,
    "InstructionTranslatorBase.load_builtin_from_argval": lambda it, at: it.unbound.add(
        at["argval"]
    ),
    "BuiltinVariable.call_dir": lambda it, at: _listed(it, at["arg"]),
    "SideEffectsProxyDict.__iter__": lambda it, at: _listed(it, at["self"].item),
    "StringFormatVariable.create": operands.formatted,
    "PolyfilledFunctionVariable.call_function": folds.called_stand_in,
    "handle_traced_output": folds.computed,
    "generic_repr": lambda it, at: operands.printed(it, [at["obj"]]),
    "generic_str": lambda it, at: operands.printed(it, [at["obj"]]),
    "SetVariable.pop": operands.iterated,
    "RangeVariable.sq_contains_impl": operands.sought_in_range,
    "InliningInstructionTranslator.__init__": _inlined,
    "InstructionTranslatorBase.PUSH_EXC_INFO": lambda it, _: setattr(it, "has_caught", True),
    "BuiltinVariable.call_locals": lambda it, _: setattr(it, "goes_by_hashes", True),
    "ComputedLazyConstantVariable.create": folds.computed_lazily,
    "ConstDictVariable.install_dict_contains_guard": _sought,
    "initialize_lazy_module": lambda it, _: it.refuse("initializes a lazy module"),
    "skip_code": _skipped,
    "call_random_fn": lambda it, _: it.refuse("draws from Python's random generator"),
    "OutputGraph.install_resume_function_global": _resumed,
    "DynamoTracerOutput.__init__": _ended,
    "TensorVariable.method___len__": _measured,
    "TensorVariable.unpack_var_sequence": _measured,
    "OptimizerVariable._get_param_groups": _marked_weights,
}
# The releases differ in which of the two classes has each of these.
OF_SETS = ("tp_iter_impl", "unpack_var_sequence", "tp_repr_impl", "reconstruct")
AT_START |= {f"{at}SetVariable.{it}": operands.iterated for at in ("Base", "") for it in OF_SETS}
_HASH = "tp_hash_impl" if hasattr(variables.VariableTracker, "tp_hash_impl") else "hash_impl"
AT_START |= {
    f"UserDefinedObjectVariable.{it}": folds.compared for it in ("tp_richcompare_impl", _HASH)
}
_LIST = variables.ListVariable
_SORT = getattr(_LIST, "list_sort", _LIST.call_method).__qualname__
# These get its result too, which is `None` if it raised.
AT_END: dict[str, Callable[[Trace, Locals, Any], None]] = {
    "VariableBuilder.__call__": _built,
    "GetAttrVariable.as_python_constant": _got_attribute,
    "GetAttrVariable.as_proxy": _proxied_attribute,
    "GetAttrVariable.tp_richcompare_impl": _compared_attribute,
    "SideEffectsProxyDict._maybe_unwrap_key": _asked_own,
    "BuiltinVariable.call_isinstance": _tested_instance,
    "generic_issubclass": _tested_subclass,
    "ConstDictVariable.getitem_const_raise_exception_if_absent": _got_item,
    "BuiltinVariable.call_id": folds.addressed,
    "ContinueExecutionCache.lookup": _looked_up_resume,
    "generic_hash": folds.addressed,
    "get_fake_value": domains.computed,
    "TorchInGraphFunctionVariable.call_function": folds.called_torch,
    "InstructionTranslatorBase.IMPORT_NAME": _imported,
    "OptimizerVariable.get_python_args": _starting,
    "OutputGraph.resolve_source_value": _resolved,
    "CustomClassObjectVariable.call_method": folds.called_member,
    "NumpyVariable.call_function": folds.called_numpy,
    "UserDefinedObjectVariable.call_tree_map_branch": folds.mapped_tree,
    "UserDefinedObjectVariable.call_tree_map_with_path_branch": folds.mapped_tree,
    _SORT: operands.sorted_by,
    "is_reusable": _matched_region,
    "InvokeSubgraphHigherOrderVariable._call_function": _entered_region,
}
