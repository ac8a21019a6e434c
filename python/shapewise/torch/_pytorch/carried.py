"""The marks with which a graph's outputs carry their dynamic sizes into the next trace."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo
from torch._functorch._aot_autograd import runtime_wrappers

# Older releases use the mark of `maybe_mark_dynamic`.
_HAS_OWN_MARK = hasattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices")
MARK = "_dynamo_propagated_dynamic_indices" if _HAS_OWN_MARK else "_dynamo_weak_dynamic_indices"
_KINDS = ("dynamic", "weak_dynamic", "unbacked", "strict_unbacked")
_OF_THE_PROGRAM = {f"_dynamo_{it}_indices" for it in _KINDS} - {MARK}


def dimensions(tensor: Any) -> set[int]:
    """Those that are marked so, and that the program has not asked to be dynamic."""
    marks = vars(tensor)
    if MARK not in marks or not torch._dynamo.config.assume_static_by_default:
        return set()
    return set(marks[MARK]).difference(*(marks.get(it, ()) for it in _OF_THE_PROGRAM))


@contextlib.contextmanager
def hiding(tensor: Any, hidden: set[int]) -> Iterator[None]:
    marks = vars(tensor)
    whole = marks[MARK]
    marks[MARK] = whole - hidden
    try:
        yield
    finally:
        marks[MARK] = whole
