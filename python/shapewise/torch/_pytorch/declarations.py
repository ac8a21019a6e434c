"""What has been registered for a custom operator, as far as PyTorch hands that out."""

import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch._library import simple_registry
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._ordered_set import OrderedSet

from ..._native import Cure
from . import layers, scans, state
from .assembled import is_added_operator

# A kernel under one of these runs at each call, or when the operator is asked on fake tensors.
_LISTED_KEYS = re.compile(
    r"(Autograd|Autocast|Composite|Sparse|Quantized|NestedTensor)\w*|ADInplaceOrView|BackendSelect"
    r"|FuncTorchBatched|Meta|[CXH]PU|CUDA|MPS|XLA|MTIA|PrivateUse1"
)
_NEVER_THE_BODY = re.compile(r"(Autograd|Autocast|FuncTorch)\w*|ADInplaceOrView|Meta")
_BEFORE_THE_BODY = re.compile(r"(Autocast|FuncTorch)\w*|ADInplaceOrView|BackendSelect|Meta")
_AROUND_A_TRACE = re.compile(r"(Autograd|Autocast)\w*|ADInplaceOrView|BackendSelect")
_TAKEN_APART = {"scan", "map_impl", "associative_scan"}
# The compiler runs the body of an operator with one of these, if it has only constants to work on.
_RUN_ON_CONSTANTS = {torch.Tag.pointwise, torch.Tag.data_dependent_output}
# The compiler fills these as it meets operators, or `extensions.py` reads them.
_OTHER_TABLES = re.compile(
    r"(?i).*(cache|decomp|bypass_reasons).*|L|\w*lowerings|fallbacks|needs_realized_inputs"
    r"|_maybe_layout_constraints|meta_table|flop_registry"
)


class Hidden(NamedTuple):
    """Stands for what the compiler may run or read, and that cannot be described."""

    what: str
    cure: Cure = Cure.ReadOnce

    @classmethod
    def kernel(cls, what: str) -> "Hidden":
        return cls(f"what {what}", Cure.Unknown)


def of(target: Any) -> Iterator[Any]:
    """What the compiler reads of an operator, and its rules that a call on fake tensors does not
    run. Inductor may call another overload in its place."""
    for it in state.overloads(state.family_of(target)):
        entry = simple_registry.singleton.find(it.name())
        effect = entry.effect.effect if hasattr(entry, "effect") else None
        yield from (str(it._schema), sorted(map(str, it.tags)), str(effect))
        yield list(entry.symm_mem_args.get() or ()) if hasattr(entry, "symm_mem_args") else None
        # `triton_op` is such a rule.
        yield state.by_name(entry.torch_dispatch_rules._data)
        yield state.python_kernels(it)
        yield [x in torch.fx.node._side_effectful_functions for x in (it, it.overloadpacket)]
        definition = state.definition_of(it.name())
        if definition is not None:
            yield from (state.by_name(definition._torch_dispatch_fns), definition._vmap_fn)
            yield _casts(definition)
        if is_added_operator(it):
            yield from _listings(it)
            keys = sorted(state.keys_with_python_kernels(it))
            yield [key for key in keys if _NEVER_THE_BODY.fullmatch(key)]
            hidden = (key for key in keys if not _LISTED_KEYS.fullmatch(key))
            yield from (Hidden.kernel(f"the {key} kernel of {it} does") for key in hidden)
            if not _RUN_ON_CONSTANTS.isdisjoint(it.tags):
                yield Hidden.kernel(f"{it} gives for constants")


def formulas(target: Any) -> Iterator[Any]:
    """Its fake kernel and its gradient formula."""
    for it in state.overloads(target):
        yield _fake_kernel(it)
        if (holder := state.definition_of(it.name()) or _registered_formula(it)) is not None:
            yield from (holder._backward_fn, holder._setup_context_fn)


def _registered_formula(overload: Any) -> Any:
    """What `register_autograd` was given. It makes a `Function` that is named for the operator."""
    name = f"GeneratedBackwardFor_{overload._namespace}_{overload._opname}_{overload._overloadname}"
    named = (it for it in torch.autograd.Function.__subclasses__() if it.__name__ == name)
    made = [it for it in named if any(part is overload for part in layers.held(it.forward, 1))]
    held = layers.held(made[-1].backward) if made else ()
    return next((it for it in held if type(it) is torch._library.autograd.Info), None)


def takes_other_strides(overload: Any) -> bool:
    """Whether Inductor may run its fake kernel on strides that the ATen graph does not show."""
    choose = getattr(torch._library.utils, "get_layout_constraint_tag", None)
    return not choose or choose(overload, with_default=True).name != "needs_exact_strides"


def fake_kernels(overload: Any) -> list[Any]:
    """Those that are not PyTorch's own."""
    if keys := ["Meta"] if "Meta" in unshown_kernels(overload) else _in_place_of_a_fake(overload):
        return [Hidden.kernel(f"the {keys[0]} kernel of {overload} does")]
    return [_fake_kernel(overload)] if is_added_operator(overload) else []


def rules_for_modes(overload: Any) -> list[Any]:
    """Those of `py_impl` and `register_torch_dispatch` that a call on plain fake tensors runs."""
    if not is_added_operator(overload):
        return []
    rules = simple_registry.singleton.find(overload.name()).torch_dispatch_rules._data
    # The entry has a wrapper of each of a definition's.
    rules = rules | getattr(state.definition_of(overload.name()), "_torch_dispatch_fns", {})
    of_modes = (it for kind, it in rules.items() if not issubclass(kind, torch.Tensor))
    # `register_autocast` adds such a kernel, and autocast is off by the time that Inductor runs.
    return [*of_modes, *(it for key, it in state.python_kernels(overload) if "Autocast" not in key)]


def kernels_traced_again(overload: Any, others: Iterable[Any]) -> list[Hidden]:
    """Those of `Library.impl` that Inductor traces through, as it takes a write or a loop apart.
    `others` are the operators of the graph."""
    if not is_added_operator(overload) or state.definition_of(overload.name()) is not None:
        return []
    higher = (it for it in others if isinstance(it, torch._ops.HigherOrderOperator))
    if not overload._schema.is_mutable and _TAKEN_APART.isdisjoint(it.name() for it in higher):
        return []
    keys = state.keys_with_python_kernels(overload)
    keys -= {"Autograd"} if _registered_formula(overload) else set()
    found = filter(_AROUND_A_TRACE.fullmatch, sorted(keys))
    return [Hidden.kernel(f"the {key} kernel of {overload} does") for key in found]


def _in_place_of_a_fake(overload: Any) -> list[str]:
    """The keys of the bodies that fake tensors run, for want of a fake kernel."""
    if not is_added_operator(overload) or state.has_kernel(overload, "Meta"):
        return []
    runs_any = overload.namespace in FakeTensorMode._can_run_unsafe_fallback_allowed_namespaces
    keys = sorted(state.keys_with_python_kernels(overload))
    return [it for it in keys if runs_any or it.startswith("CompositeExplicit")]


def _fake_kernel(overload: Any) -> Any:
    if (definition := state.definition_of(overload.name())) is not None:
        return definition._abstract_fn
    fake = getattr(simple_registry.singleton.find(overload.name()).fake_impl.kernel, "func", None)
    # PyTorch's wrapper notes that it has been called.
    is_wrapped = "_check_pystubs_once" in getattr(fake, "__qualname__", "")
    return inspect.getclosurevars(fake).nonlocals["func"] if fake and is_wrapped else fake


def unshown_kernels(target: Any) -> list[str]:
    """The keys of those that the compiler runs on fake tensors, and that only a call can show.
    Composite kernels and gradient formulas are not among them."""
    found: list[str] = []
    for it in filter(is_added_operator, state.overloads(target)):
        definition = state.definition_of(it.name())
        entry = simple_registry.singleton.find(it.name())
        shown = {"Meta"} if entry.fake_impl.kernel is not None else set()
        if definition is not None:
            shown |= {"ADInplaceOrView", "BackendSelect", "FuncTorchBatched"}
            shown |= {f"Autocast{device.upper()}" for device in _casts(definition)}
        found += filter(_BEFORE_THE_BODY.fullmatch, state.keys_with_python_kernels(it) - shown)
        found += _in_place_of_a_fake(it)
    return sorted(found)


def kernels_of_some_modes(target: Any) -> list[str]:
    """The keys of those of `Library.impl` that a call runs in one mode and not in another."""
    unshown = unshown_kernels(target)
    bare = (it for it in state.overloads(target) if state.definition_of(it.name()) is None)
    bare = (it for it in bare if is_added_operator(it) and not _registered_formula(it))
    keys = sorted(key for it in bare for key in state.keys_with_python_kernels(it))
    # A kernel for autograd need not call the one beneath it, which runs in inference mode.
    is_in_front = bool(unshown) or "CompositeImplicitAutograd" in keys
    for_autograd = (it for it in keys if it.startswith("Autograd") and is_in_front)
    return [*(it for it in unshown if it.startswith(("Autocast", "FuncTorch"))), *for_autograd]


def has_bare_kernel(target: Any) -> bool:
    """Whether the compiler runs one of which PyTorch has kept no record."""
    declared = [it for it in state.overloads(target) if state.definition_of(it.name()) is None]
    return bool(unshown_kernels(target)) or any(
        key.startswith("Composite") or (key.startswith("Autograd") and not _registered_formula(it))
        for it in declared
        for key in state.keys_with_python_kernels(it)
        if "Explicit" not in key or not _fake_kernel(it)
    )


@functools.cache
def usual_attributes() -> set[str]:
    """The names of those that PyTorch gives an operator."""
    family = torch.ops.aten.add
    return {
        *dir(family.Tensor),
        *vars(family),
        *dir(type(family)),
        *dir(torch.ops.higher_order.cond),
    }


def named_operators() -> Iterator[Any]:
    """Each family and overload that has been looked up so far."""
    for space in map(vars(torch.ops).get, sorted(torch.ops._dir)):
        for family in (vars(space)[it] for it in sorted(getattr(space, "_dir", ()))):
            yield from (family, *(vars(family)[it] for it in sorted(family._dir)))
    yield from (it for _, it in sorted(torch._ops._higher_order_ops.items()))


def _casts(definition: Any) -> dict[str, Any]:
    """What `register_autocast` was given. Older releases have an attribute for each device."""
    older = {it: vars(definition).get(f"_autocast_{it}_dtype") for it in ("cpu", "cuda")}
    return {name: it for name, it in vars(definition).get("_autocast_dtype", older).items() if it}


def _listings(operator: Any) -> Iterator[Any]:
    """The compiler's tables that the operator has been put in, each with its entry."""
    found = {}
    for _, module in scans.modules((*scans.COMPILER, *scans.INNER)):
        for name, table in scans.items(module, vars(module), _is_table):
            for key in (operator, operator.overloadpacket):
                if any(it is key for it in table) if type(table) is list else key in table:
                    found[name, str(key)] = table[key] if issubclass(type(table), dict) else None
    yield from sorted(found.items())


def _is_table(name: str, value: Any) -> bool:
    is_container = issubclass(type(value), dict | set | OrderedSet) or type(value) is list
    return is_container and not (name.startswith("__") or _OTHER_TABLES.fullmatch(name))
