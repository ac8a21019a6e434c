"""Specializes `@triton.jit` kernels to the integers that a job really passes them.

`docs/kernels.md` is the guide.
"""

from collections.abc import Callable
from typing import Any

from .._native import LaunchEvent, LaunchHook
from . import _internals
from ._hooks import hooks as _launch_hooks
from ._kernel import Specialized as _Specialized

__all__ = [
    "LaunchEvent",
    "LaunchHook",
    "add_launch_hook",
    "set_launch_filter",
    "specialize",
]


def specialize(kernel: Any) -> Any:
    """Goes above `@triton.jit`, or above `@triton.autotune` and `@triton.heuristics`.

    The kernel is launched as before, and its launches are counted. From the next run on, integers
    that never changed are compile-time constants, and those that did no longer cause recompiles.
    It gains the method `precompile(target)`.
    """
    if isinstance(kernel, _Specialized):
        return kernel
    if _internals.is_kernel(kernel):
        return _Specialized.around(kernel)
    if _internals.is_wrapper(kernel):
        kernel.fn = specialize(kernel.fn)
        kernel.precompile = kernel.fn.precompile
        return kernel
    raise TypeError(f"shapewise.triton.specialize goes above @triton.jit, and was given {kernel!r}")


def set_launch_filter(*, include: str | None = None, exclude: str | None = None) -> None:
    """Counts, and shows to hooks, only launches whose names match `include` and not `exclude`.

    The patterns match from the start of a name. A bad one raises `shapewise.Error`.
    """
    _launch_hooks.set_filter(include, exclude)


def add_launch_hook(
    *,
    enter: Callable[[LaunchEvent], object] | None = None,
    exit: Callable[[LaunchEvent], object] | None = None,
    priority: int = 0,
) -> LaunchHook:
    """Calls `enter` before and `exit` after each launch of a specialized kernel, until removed.

    A hook of higher priority enters earlier and exits later. An exception from one is a warning.
    """
    for callback in (enter, exit):
        if callback is not None and not callable(callback):
            raise TypeError(f"a launch hook must be callable, and {callback!r} is not")
    return _launch_hooks.add(priority, enter, exit)
