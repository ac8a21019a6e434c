"""Which of PyTorch's own rules Inductor has for each operator."""

import enum
import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch._decomp

from .._fingerprint import long_digest
from . import assembled, layers
from .imports import after_import
from .options import setting

DECOMPOSITIONS, LOWERINGS = "torch._inductor.decomposition", "torch._inductor.lowering"
_NAMES = {
    DECOMPOSITIONS: ("decompositions", "extra_random_decomps"),
    LOWERINGS: ("lowerings", "user_lowerings"),
    "torch._inductor.fx_passes.post_grad": ("noop_registry",),
    "torch._inductor.fx_passes.reinplace": ("inplaceable_ops", "inplaceable_foreach_ops"),
}


class Table(NamedTuple):
    """Which of PyTorch's own functions one of Inductor's modules has for each operator. A program
    can take an entry out, or move one, with no function of its own."""

    module: str
    digest: str
    is_as_shipped: bool

    def is_in_effect(self) -> bool:
        """May import the module, if the program that stored this had imported it for itself."""
        if self.is_as_shipped and self.module not in sys.modules:
            return True
        return _table(self.module).digest == self.digest


# The modules that were not loaded when this compile began, and so the program has not touched.
_untouched: set[str] = set()
_as_shipped: dict[str, str] = {}
# For each module: copies of its tables, and their digest.
_latest: dict[str, tuple[list[dict[Any, Any]], str]] = {}


def begin_compile() -> None:
    _untouched.clear()
    _untouched.update(_NAMES.keys() - sys.modules.keys())


def end_load() -> None:
    """Loading may have imported the tables, which a later compile must know to be as shipped."""
    for module in _untouched & sys.modules.keys():
        _table(module)


def copy_decompositions(options: Mapping[str, Any]) -> None:
    """For a graph that this process does not compile. The first compile does that, and later ones
    go by the copy."""
    names = ("fallback_random", "fallback_embedding_bag_byte_unpack")
    if not any(setting(options, it) for it in names):
        after_import(DECOMPOSITIONS, _copy)


def _copy(decompositions: Any) -> None:
    decompositions.fast_random_decomps()


def outdated_decompositions() -> Iterator[tuple[Any, Any]]:
    """Each operator for which the copy differs from the tables, with what the copy has."""
    module = sys.modules.get(DECOMPOSITIONS)
    read: Any = getattr(module, "fast_random_decomps", None)
    if module is None or not hasattr(read, "cache_info") or not read.cache_info().currsize:
        return
    copy, own = read(), {**module.decompositions, **module.extra_random_decomps}
    for operator in sorted(copy.keys() | own.keys(), key=str) if copy != own else ():
        if copy.get(operator) is not own.get(operator):
            yield operator, copy.get(operator)


def loaded(module: str) -> dict[str, dict[Any, Any]]:
    """Its tables, or none if it has not been imported."""
    found = getattr(sys.modules.get(module), "__dict__", {})
    return {name: found[name] for name in _NAMES[module] if name in found}


def title_of(table: Any) -> str | None:
    """If it is one of the tables of rules, which every key holds."""
    found = (it for module in (DECOMPOSITIONS, LOWERINGS) for it in loaded(module).items())
    shared = torch._decomp.global_decomposition_table.items()
    return next((name for name, it in (*found, *shared) if it is table), None)


def flop_formulas() -> dict[Any, Any]:
    counter = sys.modules.get("torch.utils.flop_counter")
    return getattr(counter, "flop_registry", {})


def with_rules() -> list[Any]:
    """Those of the loaded modules, and the ones of the lowerings' layouts and of FLOPs."""
    layouts = getattr(sys.modules.get(LOWERINGS), "_maybe_layout_constraints", None)
    own = (table for module in _NAMES for table in loaded(module).values())
    return [layouts, flop_formulas(), *own]


def current() -> tuple[Table, ...]:
    """Imports Inductor's compiler."""
    return tuple(map(_table, _NAMES))


def _table(module: str) -> Table:
    found = vars(importlib.import_module(module))
    contents = [found.get(name, {}) for name in _NAMES[module]]
    if module not in _latest or _latest[module][0] != contents:
        _latest[module] = [dict(it) for it in contents], long_digest(_entries(contents))
    digest = _latest[module][1]
    if module in _untouched:
        _as_shipped.setdefault(module, digest)
    return Table(module, digest, _as_shipped.get(module) == digest)


def _entries(contents: list[dict[Any, Any]]) -> Iterator[str]:
    for table in contents:
        # Inductor adds a fallback for each operator that it meets and has no lowering for.
        kept = (it for it in table.items() if _is_shipped(it[0]) and not falls_back(*it))
        own = {layers.outline(operator, depth=0): rule for operator, rule in kept}
        first: dict[int, str] = {}
        for name in sorted(own):
            yield f"{name} {layers.outline(own[name])} {first.setdefault(id(own[name]), name)}"


def _is_shipped(operator: Any) -> bool:
    """Inductor has a lowering for FSDP's only if that was imported before it."""
    if is_of_aten(operator):
        return True
    return not (assembled.is_added_operator(operator) or str(operator).startswith("fsdp."))


def falls_back(operator: Any, lowering: Any) -> bool:
    """Whether all that it does is call that very operator."""
    if not getattr(lowering, "_is_fallback_handler", False):
        return False
    *wrappers, handler = layers.of(lowering)
    # A wrapper may promote the inputs, or broadcast them.
    choices = (it for wrapper in wrappers for it in layers.held(wrapper, depth=1))
    if any(it is True or isinstance(it, enum.Enum) for it in choices):
        return False
    return any(it is operator for it in layers.held(handler, depth=1))


def is_of_aten(operator: Any) -> bool:
    name = getattr(operator, "_name", None) or getattr(operator, "_qualified_op_name", "")
    return str(name).startswith(("aten::", "prims::"))
