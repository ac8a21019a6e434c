"""What the tracer's tables say of a function or a module. For the releases that store frames."""

from types import FunctionType, ModuleType
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import symbolic_convert

from . import layers


def of(function: Any) -> list[Any]:
    """What the program has told the tracer to do with it."""
    rules = torch._dynamo.trace_rules
    tables = [rules._allowed_callable_ids, rules._disallowed_callable_ids, rules._leaf_function_ids]
    tables += [rules._nonstrict_trace_callable_ids, rules._polyfilled_function_ids]
    if type(function) is FunctionType:
        # The rules for einops are made when the tracer first meets one of its functions.
        rules._maybe_init_lazy_module(function)
    found: list[Any] = [id(function) in table for table in tables]
    if found[-1]:
        found.append(getattr(_polyfill(function), "__torch_dynamo_can_constant_fold_through__", 0))
    # The table takes long to make, and has the program's functions only if the program has made it.
    if type(function) is FunctionType and layers.is_of_program(function.__code__.co_filename):
        table = rules.get_torch_obj_rule_map
        found.append(str(table().get(function) if table.cache_info().currsize else None))
    return found


def _polyfill(function: Any) -> Any:
    return torch._dynamo.variables.PolyfilledFunctionVariable._get_polyfill_handlers().get(function)


def stand_in(function: Any) -> Any:
    """What `substitute_in_graph` has the tracer follow in its place, if the program chose that."""
    if id(function) not in torch._dynamo.trace_rules._polyfilled_function_ids:
        return None
    found = getattr(_polyfill(function), "__torch_dynamo_polyfill__", None)
    return found if layers.is_added(found) else None


def is_module_as_traced(name: str, module: ModuleType) -> bool:
    """The tracer keeps the first module that it has had under a name, and from now on has one."""
    return symbolic_convert._import_module(name) is module
