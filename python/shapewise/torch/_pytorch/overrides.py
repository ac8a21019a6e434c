"""Finds a kernel that the program has given the dispatcher for one of PyTorch's own operators."""

import functools
import itertools
import re
import sys
from collections.abc import Iterator

import torch
import torch._decomp

from . import origins, scans, state

# A kernel may be traced through or run on constants, and PyTorch does not say which function it is.
_KERNEL = re.compile(r"aten/(.*)/(\w*)")
_KERNEL_OF_A_PRIMITIVE = re.compile(
    r"prims/(.*)/(?!(Meta|Autograd|CompositeExplicitAutograd|BackendSelect|Negative|Conjugate)$)\w*"
)
# The dispatcher keeps a kernel that was replaced. Under these two keys, PyTorch's own do nothing.
_OF_OTHERS = re.compile(r"(?m)\(inactive\)|^(Negative|Conjugate): (?!.*\[ fallthrough)")
_REGISTERED_AT = re.compile(r"(?m)^(?!debug)([^\s:]+).*?: registered at (.*?):\d+ ")
_NATIVE_FILES = (".cpp", ".cc", ".cu", ".h", ".mm", ".hip", "/dev/null")
_FORMULA = "Autograd[alias]"
_OF_A_DEFINITION = {_FORMULA, "CompositeExplicitAutograd[alias]", "ADInplaceOrView", "Meta", "CUDA"}


def unknown_kernel() -> str | None:
    """An operator of PyTorch's for which the program has registered a kernel."""
    kernels = frozenset(torch.library._impls)
    primitives = filter(_has_others_kernel, _primitives(kernels))
    others = filter(_has_added_kernel, _of_other_spaces(kernels))
    return _first_added(kernels) or next(itertools.chain(primitives, others, _redefined()), None)


def _redefined() -> Iterator[str]:
    """PyTorch makes some with `custom_op`, and a new rule for one needs no new kernel."""
    for name, it in [*torch._library.custom_ops.OPDEFS.items()]:
        rules = [it._abstract_fn, it._vmap_fn, *it._torch_dispatch_fns.values()]
        # A graph that trains through a primitive is not stored.
        rules += [] if name.startswith("prims::") else [it._backward_fn, it._setup_context_fn]
        if any(map(scans.added_within, filter(None, rules))) and state.is_own_operator(name):
            yield name.replace("::", ".")


@functools.lru_cache(maxsize=1)
def _primitives(kernels: frozenset[str]) -> list[str]:
    return sorted({f"prims.{it.split('/')[1]}" for it in kernels if it.startswith("prims/")})


def _has_others_kernel(operator: str) -> bool:
    return bool(_OF_OTHERS.search(torch._C._dispatch_dump(operator.replace(".", "::", 1))))


@functools.lru_cache(maxsize=1)
def _of_other_spaces(kernels: frozenset[str]) -> list[str]:
    """Such as the collectives that have a kernel in Python."""
    spaces = state.OWN_SPACES - {"aten", "prims"}
    names = {tuple(it.split("/")[:2]) for it in kernels if it.partition("/")[0] in spaces}
    return sorted(".".join(it) for it in names if state.is_own_operator("::".join(it)))


def _has_added_kernel(operator: str) -> bool:
    """PyTorch registers some of its own in the same way. The dispatcher keeps a replaced one."""
    name, short = operator.replace(".", "::", 1), operator.partition(".")[2]
    own = getattr(sys.modules.get("torch.distributed._functional_collectives"), "__dict__", {})
    shipped = {_FORMULA} if f"{short}_backward" in own else set()
    shipped |= _OF_A_DEFINITION if state.definition_of(name) else set()
    places = _REGISTERED_AT.findall(torch._C._dispatch_dump(name))
    keys = [key for key, _ in places]
    added = (key for key, path in places if _registers_for_others(path))
    return any(key not in shipped or keys.count(key) > 1 for key in added)


@functools.lru_cache(maxsize=1)
def _first_added(kernels: frozenset[str]) -> str | None:
    if primitive := next(filter(None, map(_KERNEL_OF_A_PRIMITIVE.fullmatch, kernels)), None):
        return f"prims.{primitive[1]}"
    # The compiler takes PyTorch's function for these, and not their kernels for `Meta`.
    tables = torch._decomp.global_decomposition_table.values()
    known = {getattr(it, "_name", None) for table in tables for it in table}
    found = filter(None, map(_KERNEL.fullmatch, kernels))
    for name in sorted({it[1] for it in found if it[2] != "Meta" or f"aten::{it[1]}" not in known}):
        places = _REGISTERED_AT.findall(torch._C._dispatch_dump(f"aten::{name}"))
        if any(_registers_for_others(path) for _, path in places):
            return f"aten.{name}"
    return None


def _registers_for_others(path: str) -> bool:
    inside = path.removeprefix(origins.TORCH)
    is_own = inside != path and not inside.startswith(("library", "_library"))
    return not (is_own or path.endswith(_NATIVE_FILES))
