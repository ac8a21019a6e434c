"""Finds an operator's functions by watching a call, since the dispatcher hands none out."""

import contextlib
import sys
from collections.abc import Iterator
from types import CellType, FrameType, FunctionType
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map

from . import layers, origins, startup, state

_CALLS = (torch._ops.OpOverload.__call__.__code__, torch._ops.OpOverloadPacket.__call__.__code__)
# These call what was registered. Any other code that leads to a kernel is part of that kernel.
_CALLERS = ("_ops.", "library.", "_library", "_subclasses", "_decomp", "autograd/graph.")


class Watcher:
    def __init__(self) -> None:
        # The functions from outside PyTorch, and their wrappers, with the arguments of each call.
        self.kernels: dict[tuple[Any, ...], tuple[FunctionType, list[Any]]] = {}
        # The same, of only the program's.
        self.programs: dict[tuple[Any, ...], tuple[FunctionType, list[Any]]] = {}
        # The operators that those have called on tensors, whose composite kernels are among them.
        self.called: list[Any] = []

    @contextlib.contextmanager
    def watching(self, arguments: Any) -> Iterator[None]:
        """No other profiler may be running."""
        is_factory = not any(map(torch.is_tensor, tree_leaves(arguments)))

        def note(frame: FrameType, event: str, _: Any) -> None:
            if event == "call" and _is_kernel(frame, is_factory):
                self._take(frame, is_programs := layers.is_of_program(frame.f_code.co_filename))
                if is_programs and not _is_kernel(first := _outermost(frame), is_factory):
                    self._take(first, is_programs)
            elif event == "call" and frame.f_code in _CALLS:
                overloads = state.overloads(frame.f_locals["self"])
                has_tensors = any(map(torch.is_tensor, tree_leaves(frame.f_locals["args"])))
                self.called.extend(overloads if has_tensors and len(overloads) == 1 else ())

        sys.setprofile(note)
        try:
            # A collection would run the finalizers of any objects.
            with startup.collector_paused():
                yield
        finally:
            sys.setprofile(None)

    def _take(self, frame: FrameType, is_programs: bool) -> None:
        if (key := key_of(frame)) not in self.kernels:
            self.kernels[key] = _function_of(frame), []
        self.kernels[key][1].append([*map(_own_part, frame.f_locals.values())])
        self.programs |= {key: self.kernels[key]} if is_programs else {}


def key_of(frame: FrameType) -> tuple[Any, ...]:
    """One factory may have made the kernels of several operators."""
    free = map(frame.f_locals.get, frame.f_code.co_freevars)
    return frame.f_code, *(id(it) for it in free if _own_part(it) is it)


def code_behind(frame: FrameType) -> list[Any]:
    """Its function, and the `Function` whose context it is given."""
    return [_function_of(frame), *filter(None, map(_class_behind, frame.f_locals.values()))]


def _function_of(frame: FrameType) -> FunctionType:
    cells = (CellType(frame.f_locals.get(it)) for it in frame.f_code.co_freevars)
    return FunctionType(frame.f_code, frame.f_globals, closure=tuple(cells))


def has_run_a_script() -> bool:
    """Whether this thread has run TorchScript, which has no frames to watch."""
    return torch._C._last_executed_optimized_graph() is not None


def _own_part(argument: Any) -> Any:
    """Such as a default, or a method's object. The rest comes of the call."""
    if not any(map(_is_of_the_call, tree_leaves(argument))):
        return argument
    return tree_map(lambda it: _class_behind(it) if _is_of_the_call(it) else it, argument)


def _class_behind(value: Any) -> Any:
    """A context leads to the program's `Function`, and so to the methods that do not run now."""
    kind = getattr(type(value), "_forward_cls", None)
    home = sys.modules.get(kind.__module__) if kind else None
    return kind if home and layers.is_of_program(vars(home).get("__file__") or "") else None


def _is_of_the_call(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return bool(is_fake(value))
    return isinstance(value, (torch.autograd.function.FunctionCtx, *torch.types.py_sym_types))


def _is_kernel(frame: FrameType, is_factory: bool) -> bool:
    """A kernel is given the call's tensors, where an import hook is not. That of a call with no
    tensors is called by PyTorch."""
    path, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
    is_known = package in (*origins.DEPENDENCIES, "torch") or package.startswith("namedtuple_")
    if is_known or origins.is_of_releases(path):
        return False
    if is_factory and frame.f_back and frame.f_back.f_code.co_filename.startswith(origins.TORCH):
        # As PyTorch imports a part of itself, it evaluates annotations.
        return frame.f_code.co_name != "<module>"
    return any(isinstance(it, torch.Tensor) for it in tree_leaves([*frame.f_locals.values()]))


def _outermost(frame: FrameType) -> FrameType:
    """That of what was registered, such as a decorator's wrapper."""
    while (caller := frame.f_back) and not _calls_kernels(caller):
        frame = caller
    return frame


def _calls_kernels(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    is_pytorchs = path.startswith(tuple(origins.TORCH + it for it in _CALLERS))
    return is_pytorchs or str(frame.f_globals.get("__name__")).startswith("shapewise.")
