"""The state of PyTorch that steers a compile, and that no guard watches."""

import copyreg
import functools
import re
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

import torch
import torch._dynamo

from . import layers

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# The tracer looks these up in a real object or its class, whether or not the traced code does.
TRACERS_OWN_LOOKUPS = frozenset(
    """
    forward _call_impl _wrapped_call_impl _compiled_call_impl _initialize_hook cls_to_become
    _is_fsdp_managed_module _fsdp_use_orig_params _dynamo_marked_static torchdynamo_force_dynamic
    _torchdynamo_disable _torchdynamo_inline setup_context jvp vjp generate_vmap_rule backward vmap
    _fields _make _missing_ enter_result _dynamo_forbidden _dynamo_marked_constant
    __torch_function__ __torch_dispatch__
    """.split()  # noqa: SIM905
)
_HOOK_OPTIONS = [f"_forward{it}hooks_with_kwargs" for it in ("_", "_pre_")]
_HOOK_OPTIONS += ["_forward_hooks_always_called"]
_MOST_GRADIENTS = 4
_MARKS = (
    *(f"_dynamo_{it}_indices" for it in ("dynamic", "weak_dynamic", "static")),
    *(f"_dynamo_{it}" for it in ("unbacked_indices", "strict_unbacked_indices", "shape_ids")),
    *(f"_dynamo_{it}" for it in ("unbacked_bounds", "dynamic_range", "hint_overrides")),
    "_specialize_on",
)
OWN_SPACES = {"aten", "prims", "inductor", "profiler", "c10d", "c10d_functional"}
OWN_SPACES |= {"_c10d_functional", "_c10d_functional_autograd"}
# Those whose bodies Dynamo has traced into subgraphs.
_TRANSPARENT_OPERATORS = {
    *("cond", "while_loop", "map_impl", "scan", "associative_scan", "invoke_subgraph"),
    *("wrap", "tag_activation_checkpoint", "wrap_activation_checkpoint"),
    *("autograd_function_apply", "flex_attention", "dynamo_bypassing_wrapper"),
    *("wrap_with_set_grad_enabled", "wrap_with_autocast"),
    # A question covers the kernel.
    *("triton_kernel_wrapper_mutation", "triton_kernel_wrapper_functional"),
}


def hooks_of(module: Any) -> list[Any]:
    """Dynamo puts no guard on a module's having no hooks, nor on how each is to be called."""
    own = object.__getattribute__(module, "__dict__")
    options = [own.get(name) or () for name in _HOOK_OPTIONS]
    return [[[key in it for it in options] for key in own.get(name) or ()] for name in _HOOKS]


def global_hooks() -> list[Any]:
    """Those that run on every module, and how each is called."""
    found = sorted(vars(torch.nn.modules.module).items())
    tables = [it for name, it in found if name.startswith("_global_") and isinstance(it, dict)]
    hooks = {key: it for table in tables for key, it in table.items() if callable(it)}
    return [[(hooks.get(key), it) for key, it in table.items()] for table in tables]


def holders_of(module: Any, name: str) -> list[bool]:
    """Where its `__getattr__` finds an attribute."""
    own = object.__getattribute__(module, "__dict__")
    return [name in own.get(kind, ()) for kind in ("_parameters", "_buffers", "_modules")]


def tensor_traits(tensor: Any) -> list[Any]:
    """All that a guard on a tensor expects, but for its type, sizes and strides."""
    marks = [
        (name, sorted(map(repr, it.items() if type(it) is dict else it)))
        for name in _MARKS
        if (it := vars(tensor).get(name))
    ]
    keys = torch._C._dispatch_keys(tensor).raw_repr()
    # On a device, Inductor checks a weight's alignment only when it compiles.
    is_placed = tensor.layout == torch.strided and not (tensor.is_cpu or tensor.is_nested)
    is_aligned = not is_placed or tensor.storage_offset() * tensor.element_size() % 16 == 0
    kind = [tensor.dtype, tensor.device, tensor.requires_grad, tensor.dim()]
    # `isinstance` goes by these for `nn.Buffer` and `nn.Parameter`.
    roles = [it for it in ("_is_buffer", "_is_param") if vars(tensor).get(it)]
    if tensor.requires_grad and tensor.is_leaf:
        kind.append(getattr(tensor, "grad_dtype", None))
    oddities = _has_tangent(tensor), _oddity_of_gradient(tensor), _oddity_of_base(tensor)
    return [*kind, keys, marks, roles, is_aligned, *oddities]


def _oddity_of_base(tensor: Any, depth: int = _MOST_GRADIENTS) -> str:
    """Dynamo makes a fake of a view's base too, and gives the frame up or raises if it cannot."""
    if (base := tensor._base) is None:
        return ""
    if base.layout != torch.strided or base.is_nested:
        return f"base({base.layout} {base.is_nested})"
    found = _oddity_of_gradient(base, depth) + "left" * has_left_its_base(tensor)
    return found and f"base({found})"


def has_left_its_base(tensor: Any) -> bool:
    """As after `.data` is set. The compiler still takes the two for aliases."""
    is_plain = type(tensor) is torch.Tensor and torch._C._has_storage(tensor)
    base = tensor._base if is_plain else None
    is_stored = base is not None and torch._C._has_storage(base)
    return is_stored and not torch._C._is_alias_of(tensor, base)


def _has_tangent(tensor: Any) -> bool:
    """Dynamo leaves a frame with such an input uncompiled, and sets no guard for that."""
    try:
        return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    except RuntimeError:
        return False


def _oddity_of_gradient(tensor: Any, depth: int = _MOST_GRADIENTS) -> str:
    """The same. A gradient has a base and a gradient of its own, which may lead round in a ring."""
    if (gradient := gradient_of(tensor)) is None:
        return ""
    if not depth:
        return "deep"
    found = "dtype" * (gradient.dtype != tensor.dtype)
    found += "shape" * (not tensor.is_nested and gradient.shape != tensor.shape)
    found += _oddity_of_base(gradient, depth - 1) + _oddity_of_gradient(gradient, depth - 1)
    return found and f"gradient({found})"


def gradient_of(tensor: Any) -> Any:
    """With no warning for a tensor that is no leaf, which has one only if it has been set."""
    return torch._subclasses.meta_utils.safe_grad(tensor)


def skips_data() -> bool:
    """Whether a pickle of a tensor would be written or read without its contents."""
    return bool(torch.serialization._serialization_tls.skip_data)


def is_folded(function: Any) -> bool:
    """Whether Dynamo calls it while tracing, and compiles the result in."""
    if function is torch.autograd._profiler_enabled:
        return bool(getattr(torch._dynamo.config, "constant_fold_autograd_profiler_enabled", False))
    return function in torch._dynamo.variables.torch.constant_fold_functions


def is_skipped(path: str) -> bool:
    """Whether the tracer leaves the functions of this file uncompiled."""
    return bool(torch._dynamo.trace_rules.check_file(path, is_inlined_call=True).skipped)


def tree_registry() -> Any:
    return torch.utils._pytree.SUPPORTED_NODES


def opacity_of(kind: type) -> list[Any]:
    """What the program has declared with `register_custom_class`. The members come first."""
    module = sys.modules.get("torch._library.opaque_object")
    # PyTorch declares its own classes when it first needs to.
    if module is None or kind.__module__.startswith("torch."):
        return []
    info = module._resolve_opaque_type_info(kind)
    return [] if info is None else [info.members or {}, *vars(info).values()]


def is_registry(value: Any) -> bool:
    """Whether it has an entry for each of some classes, and grows as modules are imported."""
    return value is tree_registry() or value is copyreg.dispatch_table


def foreign_operator(target: Any) -> str | None:
    """The name of an operator whose meaning lies outside PyTorch and outside the graph."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return None if shipped_name(target) in _TRANSPARENT_OPERATORS else str(target.name())
    is_family = is_operator_family(target)
    name = target._qualified_op_name if is_family else target.name()
    named = (f"{name}.{it}" for it in target._overload_names if it) if is_family else ()
    return None if all(map(is_own_operator, (name, *named))) else str(name)


def shipped_name(higher_order: Any) -> str:
    """Empty for one of another's class, which may have taken or inherited a name of PyTorch's."""
    return str(higher_order.name()) if type(higher_order).__module__.startswith("torch.") else ""


def is_own_operator(name: str) -> bool:
    return name.partition("::")[0] in OWN_SPACES and not is_defined_by_others(name)


def is_defined_by_others(name: str) -> bool:
    """A program may define an operator in any namespace."""
    if (definition := definition_of(name)) is not None:
        return not _is_shipped_body(definition._init_fn)
    kernels = torch._C._dispatch_dump(name) if name in torch.library._defs else ""
    path = re.search(r"(?m)^debug: registered at (.*?\.py):", kernels)
    # `torch.library.define` names its own file, and PyTorch does not use it in its namespaces.
    if path is not None and path[1] == torch.library.__file__:
        return name.partition("::")[0] in OWN_SPACES
    return path is not None and layers.is_added_file(path[1])


def _is_shipped_body(body: Any) -> bool:
    """A program may make an operator of any function of PyTorch's. Those that were written for one
    are local, or have given it their name."""
    if type(body) is not FunctionType or layers.is_added(body):
        return False
    is_primitive = body.__module__.startswith("torch._prims") and "<locals>" in body.__qualname__
    return is_primitive or operator_of(body.__globals__.get(body.__name__)) is not None


def opaque_operator(target: Any) -> str | None:
    """The same, unless it is a custom operator, which can be asked what it means."""
    return foreign_operator(target) if isinstance(target, torch._ops.HigherOrderOperator) else None


def operator_of(value: Any) -> Any:
    """The operator that `torch.library.custom_op` has returned `value` for, or `None`."""
    return value._opoverload if issubclass(type(value), torch.library.CustomOpDef) else None


def definition_of(name: str) -> Any:
    """The other way round, from the name of an overload. Each has a definition of its own."""
    return torch._library.custom_ops.OPDEFS.get(name.removesuffix(".default"))


def custom_operators_among(names: set[str]) -> list[Any]:
    """Those that code with these names could find in `torch.ops`."""
    spaces = names & {*torch.ops._dir} if "ops" in names else set()
    known = torch._C._dispatch_get_all_op_names() if spaces - OWN_SPACES else torch.library._defs
    parts = ((it, *it.partition(".")[0].split("::")) for it in (known if spaces else ()))
    named = (it for it in parts if it[1] in spaces and it[2] in names)
    found = {(space, name) for whole, space, name in named if not is_own_operator(whole)}
    return [getattr(getattr(torch.ops, space), name) for space, name in sorted(found)]


def _default_device() -> Any:
    modes = torch.overrides._get_current_function_mode_stack()
    chosen = [it.device for it in modes if type(it) is torch.utils._device.DeviceContext]
    return chosen[-1] if chosen else torch.utils._device.CURRENT_DEVICE


def global_state() -> dict[str, Any]:
    """The settings of the whole process that Dynamo guards, by their names in a message."""
    casts = [it for it in ("cuda", "cpu") if torch.is_autocast_enabled(it)]
    return {
        "grad mode": "on" if torch.is_grad_enabled() else "off",
        "inference mode": "on" if torch.is_inference_mode_enabled() else "off",
        "autocast": torch.get_autocast_dtype(casts[0]) if casts else "off",
        "threads": torch.get_num_threads(),
        "the default dtype": torch.get_default_dtype(),
        "the default device": str(_default_device() or "cpu"),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
    }


def path_of_operators(value: Any) -> str | None:
    """Of a namespace or a family, which looks an operator up when it is first asked for one."""
    if issubclass(type(value), torch._ops._OpNamespace):
        return str(value.name)
    return str(value) if is_operator_family(value) else None


def operators_in(path: str, names: Iterable[str]) -> list[bool]:
    holder = functools.reduce(lambda it, name: getattr(it, name, None), path.split("."), torch.ops)
    return [hasattr(holder, name) for name in names]


def hides_traced_kernel(operator: Any, keys: Iterable[str]) -> bool:
    """Whether it has a kernel under one of `keys`, and PyTorch does not say which function."""
    family = operator if is_operator_family(operator) else getattr(operator, "overloadpacket", None)
    if family is None or not foreign_operator(operator):
        return False
    found = ((it, key) for it in overloads(family) for key in keys if has_kernel(it, key))
    return not all(_is_definitions_own(*it) for it in found)


def _is_definitions_own(overload: Any, key: str) -> bool:
    """`custom_op` has one kernel for autograd. The dispatcher keeps one that has been replaced."""
    if key != "Autograd" or definition_of(name := overload.name()) is None:
        return False
    return "Autograd[alias] (inactive)" not in torch._C._dispatch_dump(name)


def is_custom_operator(value: Any) -> bool:
    is_plain = is_operator_family(value) or issubclass(type(value), torch._ops.OpOverload)
    return is_plain and foreign_operator(value) is not None


def keys_with_python_kernels(operator: Any) -> set[str]:
    """Of those that `Library.impl` has registered. One with no key is composite."""
    names = {it.name().replace("::", "/") for it in overloads(operator)}
    kernels = (it.rpartition("/") for it in torch.library._impls)
    return {key or "CompositeImplicitAutograd" for name, _, key in kernels if name in names}


def kernel_tables(operator: Any) -> tuple[dict[Any, Any], ...]:
    """What `py_impl` has registered, for a key, a mode or a transform."""
    return operator.py_kernels, operator.python_key_table, operator.functorch_table


def python_kernels(operator: Any) -> list[tuple[str, Any]]:
    return [it for table in kernel_tables(operator) for it in by_name(table)]


def by_name(rules: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    """Each with the text of the key or the class that it is registered under."""
    return [(str(key).replace("__mp_main__", "__main__"), it) for key, it in rules.items()]


def has_kernel(operator: Any, key: str) -> bool:
    names = (it.name() for it in overloads(operator))
    # The dispatcher does not know TorchScript's operators, such as `prim.layout`.
    known = filter(torch._C._dispatch_has_kernel, names)
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(it, key) for it in known)


def overloads(operator: Any) -> list[Any]:
    is_family = is_operator_family(operator)
    return [getattr(operator, it) for it in operator.overloads()] if is_family else [operator]


def family_of(operator: Any) -> Any:
    return getattr(operator, "overloadpacket", operator)


def is_operator_family(value: Any) -> bool:
    return issubclass(type(value), torch._ops.OpOverloadPacket)


def is_operator(value: Any) -> bool:
    return issubclass(type(value), torch._ops.OperatorBase) or is_operator_family(value)


def bucket_bytes(backends: list[Any]) -> str | None:
    """The sizes at which DDP's optimizer cuts a graph, if that is among the backend's wrappers."""
    cutters = filter(_is_of_ddp, backends)
    return next((f"{it.bucket_bytes_cap} after {it.first_bucket_cap}" for it in cutters), None)


def pieces_of(compiled: Any) -> dict[str, tuple[Any, bool]] | None:
    """For a graph that DDP's optimizer has cut: each piece's code by its name in the graph's own
    code, and whether its one result is taken out of its tuple."""
    if not isinstance(compiled, torch.fx.GraphModule):
        return None
    return {name: (it.submod, it.unwrap_singleton_tuple) for name, it in compiled.named_children()}


def _is_of_ddp(backend: Any) -> bool:
    module = sys.modules.get("torch._dynamo.backends.distributed")
    return module is not None and isinstance(backend, module.DDPOptimizer)
