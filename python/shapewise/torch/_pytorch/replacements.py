"""The functions, classes and methods that a program has put in the place of PyTorch's."""

import functools
import re
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

import torch

from . import layers, origins, scans
from .layers import is_added

_TRACER = "torch._dynamo"
_PUBLIC = (torch, torch.functional, torch.nn.functional, torch.linalg, torch.special, torch.fft)
# The functions in those call these.
_NATIVE = (torch._C._nn, torch._VF)
# The compiler's modules import functions and classes from these.
_OF_THE_COMPILER = {"torch", "torchgen", "functorch", "torch_xla", "jax", "flydsl", "cutlass"}
_OF_THE_COMPILER |= {"cutlass_cppgen", "cutlass_library", *origins.DEPENDENCIES}
_OF_THE_COMPILER |= sys.stdlib_module_names
_ONLY_FOR_PROGRAMS = re.compile(
    r"load|save|compile|(manual_)?seed|set_\w+|cuda|numpy|__(repr|str|format|array|setstate)__"
)
_PREFIX = re.compile("^(linalg|special|fft)_")


def is_of_an_operator(title: str) -> bool:
    """Whether one of `patches` is in the place of an operator, which a decomposition may call."""
    *_, holder, name = title.split(".")
    names = {f"aten::{name}", f"aten::{name.strip('_')}", f"aten::{holder}_{name}"}
    return not names.isdisjoint(operator_names())


def may_be_called(title: str) -> bool:
    """Whether one of `patches` has a name of PyTorch's that the compiler may use."""
    holder, _, name = title.rpartition(".")
    if holder == "Tensor":
        is_shipped = name.startswith("__") or hasattr(torch._C.TensorBase, name)
    else:
        is_shipped = holder != "torch" or name in torch.__all__ or name.startswith("_")
    return is_shipped and not _ONLY_FOR_PROGRAMS.fullmatch(name)


@functools.cache
def operator_names() -> set[str]:
    return {it.partition(".")[0] for it in torch._C._dispatch_get_all_op_names()}


def patches() -> Iterator[tuple[str, Any]]:
    """The functions of the program's that stand in PyTorch's place. They are called untraced."""
    for holder in (*_PUBLIC, *_NATIVE, torch.Tensor):
        yield from (
            (f"{holder.__name__}.{k}", it) for k, it in scans.items(holder, vars(holder), _is_patch)
        )


def compiler_patches() -> Iterator[tuple[str, Any]]:
    """What the program or a package has put in the place of the compiler's functions, classes and
    methods."""
    for title, module in scans.modules(scans.COMPILER):
        yield from _outsiders(title, module)


def has_patched_builder() -> bool:
    """Whether one of those bears on the flags with which C++ is built."""
    builders = scans.modules(("torch._inductor.cpp_builder", "torch._inductor.cpu_vec_isa"))
    return any(next(_outsiders(*it), None) for it in builders)


def inner_patches() -> Iterator[tuple[str, Any]]:
    """The same for DTensor, FX, the helpers of `nn.functional`, and the like."""
    for title, module in scans.modules(scans.INNER):
        yield from _outsiders(title, module)
    # These stand for the backend of `torch.compile`.
    for kind in scans.classes_of(torch):
        yield from _outside_methods("torch", kind) if "TorchCompile" in kind.__name__ else ()


def _outsiders(title: str, module: ModuleType) -> Iterator[tuple[str, Any]]:
    yield from ((f"{title}.{k}", it) for k, it in scans.items(module, vars(module), is_outsider))
    for kind in scans.classes_of(module):
        yield from _outside_methods(title, kind)


def _outside_methods(title: str, kind: type) -> Iterator[tuple[str, Any]]:
    for name, it in scans.items(kind, vars(kind), is_outsider):
        yield f"{title}.{kind.__name__}.{name}", it


def is_outsider(_: str, value: Any) -> bool:
    if (inner := layers.inside_method(value)) is not value:
        return is_outsider(_, inner)
    if (
        not callable(value)
        and type(getter := getattr(type(value), "__get__", None)) is FunctionType
    ):
        return is_outsider(_, getter)
    for layer in layers.of(value) if callable(value) else ():
        if type(layer) is MethodType:
            if is_outsider(_, layer.__func__):
                return True
        elif type(layer) is BuiltinFunctionType and type(layer.__self__) is str:
            # It is a template's `format`.
            return True
        elif type(layer) is FunctionType:
            package = str(layer.__globals__.get("__name__")).partition(".")[0]
            # What the compiler generates has neither a file nor a module.
            is_written = package in sys.modules or not layer.__code__.co_filename.startswith("<")
            if is_written and package not in _OF_THE_COMPILER:
                return True
        else:
            kind = layer if issubclass(type(layer), type) else type(layer)
            is_mock = kind is not layer and hasattr(kind, "return_value")
            if is_mock or str(kind.__module__).partition(".")[0] not in _OF_THE_COMPILER:
                return True
    return False


def tracer_patches() -> Iterator[tuple[str, FunctionType]]:
    """The same for Dynamo's functions and methods, which programs wrap to count or time traces."""
    for title, module in scans.modules(_TRACER):
        own = scans.select(vars(module), layers.is_programs_function)
        yield from ((f"{title}.{name}", it) for name, it in own)
        for kind in scans.classes_of(module):
            for name, it in vars(kind).items():
                if type(it) in (staticmethod, classmethod):
                    it = it.__func__
                if type(it) is FunctionType and _is_foreign(it):
                    yield f"{kind.__name__}.{name}", it


def _is_foreign(method: FunctionType) -> bool:
    """Dataclasses and `typing_extensions` generate methods."""
    if not layers.is_added_file(method.__code__.co_filename):
        return False
    package = str(method.__globals__.get("__name__")).partition(".")[0]
    return package not in ("torch", "typing_extensions") and not package.startswith("namedtuple_")


def holds_program_code(function: Any) -> bool:
    parts = (*layers.of(function), *scans.added_within(function))
    return any(map(layers.is_programs_function, parts))


def _is_patch(name: str, value: Any) -> bool:
    """A public name may also have been given an operator, or another function of PyTorch's."""
    kind = type(value)
    if not callable(value) or kind.__module__.startswith("typing"):
        return False
    if issubclass(kind, type):
        return is_outsider(name, value)
    if is_added(value) or name.startswith("_"):
        return is_added(value)
    is_own = kind in (FunctionType, BuiltinFunctionType, MethodDescriptorType)
    return not (is_own and _PREFIX.sub("", value.__name__) == name)
