"""The names from inside the compiler that a program may use, and still have stored code.

Inductor has too many tables, registries and classes for a key to hold them all. So only its listed
names are known to change nothing, or to change only what a key holds. The compiler's other packages
are mostly functions of tensors, and there a name is judged by what it stands for.
"""

import functools
import os
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from . import configuration, layers, origins, replacements

# Nothing else is likely to have an attribute of one of these names.
DISTINCT = {"_inductor", "_functorch", "_decomp", "_prims_common", "_higher_order_ops"}
_PACKAGES = "|".join((*sorted(DISTINCT), "_refs|_prims|_subclasses|_meta_registrations|_library"))
#: By these attributes of an operator, a program changes its kernels.
OF_OPERATORS = re.compile(r"py_(\w+_)?impl|py_kernels|python_key_table|functorch_table")
#: Keys hold what these register only if it is a function of the program's.
DECORATORS = re.compile(r"py_(\w+_)?impl|register_decomposition")
#: Found in each file that uses any of the above, other than for Inductor's settings.
WORD = re.compile(rf"\b(({_PACKAGES})\b(?!\.config\b)|{OF_OPERATORS.pattern})".encode())
_INSIDE = re.compile(rf"torch\.({_PACKAGES})(\.\w*)*|{OF_OPERATORS.pattern}")
# Every key holds what is in these tables. The first is copied as Inductor is imported.
_TABLES = r"""
    _decomp.decomposition_table.(__getitem__|__contains__|get|keys|values|items|copy)
    _functorch.aot_autograd.aot_autograd_decompositions
    _inductor.decomposition.(decompositions|extra_random_decomps) _inductor.lowering.lowerings
"""
# Every key holds what these register.
_HOOKS = r"""
    _inductor.decomposition.register_decomposition _inductor.lowering.register_lowering
    _library.\w+.register_(fake_class|opaque_type|custom_class)
    _higher_order_ops.effects.(_register_effectful_op|_EffectType)
"""
# What a pass, a decomposition or a lowering is made of.
_PARTS = r"""
    custom_graph_pass decomposition.(select_decomp_table|fast_random_decomps)
    lowering.(make_pointwise|make_reduction|fallback_handler|to_dtype|ops|require_\w+)
    virtualized.ops ir.(Pointwise|Reduction|TensorBox|FixedLayout|FlexibleLayout)
    pattern_matcher.([A-Z][a-z]\w+|MULTIPLE|register_(graph_|lowering_)pattern|register_replacement)
    pattern_matcher.(fwd_only|joint_fwd_bwd|stable_topological_sort|get_arg_value|filter_nodes)
    fx_utils.(get_fake\w*|get_node_storage) inductor_prims.[a-z]\w+
"""
# These compile, measure, or tell about the host and the caches.
_TOOLS = r"""
    compile standalone_compile CompiledArtifact aot_compile aoti_\w+ package list_(mode_)?options
    compile_fx.compile_fx(_inner)? cudagraph_mark_step_begin cudagraph_trees.reset_cudagraph_trees
    exc test_case async_compile.shutdown_compile_workers cpu_vec_isa.(pick_vec_isa|valid_\w+)
    codecache.(\w+Cache.(cache_)?clear|cache_dir|PyCodeCache.modules)
    utils.(fresh_\w*cache|clear_\w*caches|run_and_get_\w+|get_(?!(triton_)?code)\w+|is_\w+|has_\w+)
    utils.(do_bench\w*|print_performance|timed|maybe_profile|cache_dir|InputType|ceildiv|sympy_\w+)
    runtime.(benchmarking.benchmarker|triton_compat|triton_helpers.(?!set_)\w+|hints.[A-Z][a-z]\w+)
    runtime.(runtime_utils|cache_dir_utils).(cache_dir|next_power_of_2|ceildiv|triton_cache_dir)
"""
_OF_INDUCTOR = "|".join((_PARTS + _TOOLS).split())
_LISTED = re.compile(
    rf"torch\.({'|'.join((_TABLES + _HOOKS).split())}|_inductor\.({_OF_INDUCTOR}))"
)
_INNARDS = re.compile("__(dict|globals|closure|code|(kw)?defaults|wrapped)__")
_WRITABLE = {*configuration.MODULES, "torch._inductor.metrics"}
_CHANGES_STATE = re.compile(r"_*((un|de)?register|(un)?set_(?!fake)|activate|patch|install|add_).*")


def is_inside(path: str) -> bool:
    return bool(_INSIDE.fullmatch(path))


@functools.cache
def is_module(path: str) -> bool:
    """It need not be loaded."""
    file = os.path.join(origins.TORCH, *path.split(".")[1:])
    return os.path.isdir(file) or os.path.isfile(f"{file}.py")


def is_harmless(path: str, *, is_written: bool) -> bool:
    """For a dotted name inside the compiler, which the program reads, calls or else writes to."""
    parts = path.split(".")
    starts = [".".join(parts[:count]) for count in range(2, len(parts) + 1)]
    if not _WRITABLE.isdisjoint(starts):
        return True
    if is_written or parts[0] != "torch":
        return False
    if any(map(_INNARDS.fullmatch, parts)):
        return False
    if any(map(_LISTED.fullmatch, starts)):
        return True
    if parts[1] == "_inductor":
        is_lowering = parts[2:-1] == ["lowering"] and not is_module(path)
        return is_lowering and replacements.is_of_an_operator(f"torch.{parts[-1]}")
    steps = [*_steps(parts)]
    # A function may have taken the name of its module, as `while_loop` has.
    is_whole = is_module(path) and not callable(steps[-1][1])
    return not is_whole and all(_computes(*it) for it in steps)


def _steps(parts: list[str]) -> Iterator[tuple[str, Any]]:
    """What each part stands for. A module that is not loaded has not been changed."""
    owner: Any = sys.modules["torch"]
    for name in parts[1:]:
        owners = owner.__mro__ if isinstance(owner, type) else [owner]
        tables = (getattr(it, "__dict__", {}) for it in owners)
        yield name, (owner := next((it[name] for it in tables if name in it), None))


def _computes(name: str, value: Any) -> bool:
    if type(value) is ModuleType:
        return not value.__name__.startswith("torch._inductor")
    if type(value) is layers.CACHED and not value.__wrapped__.__code__.co_argcount:
        # It hands out a table.
        return False
    members = value if type(value) in (tuple, frozenset) else [value]
    is_code = (
        callable(it) or hasattr(type(it), "__get__") or layers.is_shown(it) for it in members
    )
    return all(is_code) and not _CHANGES_STATE.fullmatch(name)
