"""All that touches Triton's private names. They hold for Triton 3.4, 3.6 and 3.9."""

import ast
import contextlib
import copy
import dis
import functools
import gc
import inspect
import re
import sys
import textwrap
import threading
import types
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.errors import TritonError
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor

from .._native import Error, Target

_INTERPRETER = "triton.runtime.interpreter"
_INTEGER_ANNOTATIONS = {"": None, "i32": tl.int32, "i64": tl.int64}
# Triton learns these two facts of an integer by itself.
_ONE, _ALIGNED = 1, 16
_TF32_DOT = re.compile(r"tt\.dot .*inputPrecision = tf32 .*: tensor<[\dx]+xf32> \*")
# How many arguments of a compiled kernel's `run` come before the kernel's own.
LAUNCHER_ARGUMENTS = 9

# For each shape parameter, its constant if it has one, and what it is a multiple of.
Facts = Mapping[str, tuple[int | None, int]]


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    default: Any
    is_constexpr: bool
    # Whether its author lets Triton specialize it on being 1, and on being a multiple of 16.
    keeps_one: bool
    keeps_alignment: bool
    # Whether we may decide in Triton's place.
    is_free: bool


def is_interpreted(value: object) -> bool:
    module = sys.modules.get(_INTERPRETER)
    return module is not None and issubclass(type(value), module.InterpretedFunction)


def is_kernel(value: object) -> bool:
    return isinstance(value, JITFunction) or is_interpreted(value)


def is_wrapper(value: object) -> bool:
    """Whether it is an autotuner or the like, with a kernel in `fn`."""
    return isinstance(value, KernelInterface) and hasattr(value, "fn")


def is_raised_before_launch(error: Exception) -> bool:
    """Triton's own errors come from its compiler, or from a kernel too large for the GPU."""
    return isinstance(error, TritonError)


def multiplies_in_tf32(compiled: Any) -> bool:
    """Whether a compiled kernel has a `tl.dot` that rounds its float32 operands."""
    return _TF32_DOT.search(getattr(compiled, "asm", {}).get("ttir", "")) is not None


def config(keywords: Mapping[str, Any], parameters: Collection[str]) -> Any:
    """The `triton.Config` that launches with `keywords`. An option may be a parameter too."""
    known = inspect.signature(triton.Config).parameters.keys() - {"kwargs", "pre_hook"}
    options = {name: value for name, value in keywords.items() if name in known}
    own = {name: it for name, it in keywords.items() if name in parameters or name not in known}
    return triton.Config(own, **options)


def pose_as_autotuner(wrapper: Any, kernel: Any) -> None:
    """Gives an instance of a subclass of Triton's autotuner the attributes that others read."""
    plain = Autotuner(kernel, kernel.arg_names, [], [], None, None)
    for name in vars(plain).keys() - set(dir(wrapper)):
        setattr(wrapper, name, getattr(plain, name))


def compilable(kernel: Any) -> Any:
    """What `@triton.jit` gives, or would give without the interpreter."""
    return JITFunction(kernel.fn, **kernel.rewriter.kwargs) if is_interpreted(kernel) else kernel


def copy_as(kernel: Any, kind: type) -> Any:
    """A shallow copy of another class, whose `run` is that class's."""
    made: Any = object.__new__(kind)
    # In 3.4 an interpreted function has a `run` of its own.
    vars(made).update((name, value) for name, value in vars(kernel).items() if name != "run")
    return made


def source(kernel: Any) -> str:
    """The text from `def` on, which is the same with and without the interpreter."""
    text = textwrap.dedent(inspect.getsource(kernel.fn))
    start = re.search(r"^def\s", text, re.MULTILINE)
    return text[start.start() :] if start else text


def source_with_callees(kernel: Any) -> str:
    """Unlike Triton's `cache_key`, it stays the same when lines are added above the kernel."""
    texts: list[str] = []
    seen: set[int] = set()

    def visit(value: Any, names: list[str]) -> None:
        if isinstance(value, tl.constexpr):
            value = value.value
        if isinstance(value, int | float | str | tuple | tl.dtype):
            texts.append(str(value))
        elif id(value) in seen:
            return
        elif is_kernel(value) and not value.fn.__module__.startswith("triton."):
            seen.add(id(value))
            texts.append(source(value))
            function = value.fn
            own = [*function.__code__.co_names, *function.__code__.co_freevars]
            scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
            steps = dis.get_instructions(function)
            loaded = {it.argval for it in steps if it.opname in ("LOAD_GLOBAL", "LOAD_DEREF")}
            for name in sorted(loaded & scope.keys()):
                visit(scope[name], own)
        elif isinstance(value, types.ModuleType) and not value.__name__.startswith("triton"):
            seen.add(id(value))
            for name in filter(vars(value).__contains__, names):
                visit(vars(value)[name], names)
            seen.remove(id(value))

    visit(kernel, [])
    return "\n".join(texts)


def redirected(arguments: tuple[Any, ...], compiled: Any) -> tuple[Any, ...]:
    """The arguments of a compiled kernel's `run`, with the handles of another kernel."""
    compiled._init_handles()
    return (*arguments[:4], compiled.function, compiled.packed_metadata, *arguments[6:])


def parameters(kernel: Any) -> list[Parameter] | None:
    """The kernel's parameters, or `None` if one is `*args` or can be given in only one way."""
    declared = inspect.signature(kernel.fn).parameters.values()
    if any(own.kind != own.POSITIONAL_OR_KEYWORD for own in declared):
        return None
    found = []
    for own in compilable(kernel).params:
        keeps_one = not own.do_not_specialize
        keeps_alignment = keeps_one and not own.do_not_specialize_on_alignment
        is_free = keeps_alignment and own.annotation_type in _INTEGER_ANNOTATIONS
        found.append(
            Parameter(own.name, own.default, own.is_constexpr, keeps_one, keeps_alignment, is_free)
        )
    return found


def launch_metadata(kernel: Any) -> Any:
    """The function that was given to `@triton.jit` as `launch_metadata`, if any."""
    if is_interpreted(kernel):
        return kernel.rewriter.kwargs.get("launch_metadata")
    return kernel.launch_metadata


def placeholder_metadata(kernel: Any, options: Mapping[str, Any]) -> Any:
    """Stands in for a compiled kernel's metadata where nothing was compiled."""
    usual = {"num_warps": 4, "num_stages": 3, "num_ctas": 1, "shared": 0, "cluster_dims": (1, 1, 1)}
    return types.SimpleNamespace(**{**usual, **options, "name": kernel.fn.__name__})


def is_constexpr(value: object) -> bool:
    return isinstance(value, tl.constexpr)


def constexpr(value: object) -> Any:
    return tl.constexpr(value)


def is_descriptor(value: object) -> bool:
    return isinstance(value, TensorDescriptor)


def descriptor(base: object, block_shape: list[int]) -> Any:
    # Its constructor would check a real tensor.
    made = object.__new__(TensorDescriptor)
    ones = [1] * len(block_shape)
    vars(made).update(base=base, shape=block_shape, strides=ones, block_shape=block_shape)
    return made


def reference_to(value: Any) -> tuple[str, ...] | None:
    """Names an element type or a `@triton.jit` function, for another process to look up."""
    if type(value) is tl.dtype:
        return ("dtype", value.name)
    if is_kernel(value):
        return ("function", value.fn.__module__, value.fn.__qualname__)
    return None


def referred_to(reference: list[Any], kernel: Any) -> Any:
    match reference:
        case ["dtype", name]:
            return tl.dtype(name)
        case ["function", module, name]:
            # The module that was the script then may have been imported now.
            for scope in (getattr(sys.modules.get(module), "__dict__", {}), kernel.fn.__globals__):
                if is_kernel(scope.get(name)):
                    return scope[name]
            raise Error(f"its argument {name} is not a top-level function of an imported module")
    raise Error(f"the profile describes an argument as {reference}, which this release cannot read")


def variant(kernel: Any, facts: Facts, target: GPUTarget | None = None) -> Any:
    """A kernel like `kernel` that takes `facts` for granted. With a target it needs no driver."""
    bases = [type(kernel)]
    if target is not None:
        bases = [*(own for own in bases if own is not JITFunction), _without_driver(target)]
    made = copy_as(kernel, type(type(kernel).__name__, (_WithPrelude, *bases), {}))
    vars(made).update(hash=None, used_global_vals={}, prelude=[])
    made.device_caches = defaultdict(made.create_binder)
    made.params = [copy.copy(own) for own in kernel.params]
    if target is not None:
        made.pre_run_hooks = []
    for parameter in made.params:
        if parameter.name in facts:
            made.prelude += _assume(parameter, *facts[parameter.name])
    made.constexprs = [own.num for own in made.params if own.is_constexpr]
    if made.prelude:
        # Triton's cache knows a kernel by its text.
        text = "; ".join(statement for statement, _ in made.prelude)
        made._unsafe_update_src(f"{kernel.src.rstrip()}\n# shapewise: {text}\n")
    return made


def _assume(parameter: Any, constant: int | None, multiple: int) -> list[tuple[str, Any]]:
    """Sets how Triton treats the parameter, and gives the statement, if any, that completes that.

    A bare constexpr would divide, overflow and promote as Python's integers do. So it is turned
    back into a scalar of the type that it had, which the compiler folds just the same.
    """
    name = parameter.name
    if constant == _ONE or (constant is None and multiple == _ALIGNED):
        return []
    if constant is None:
        parameter.do_not_specialize = True
        shift = multiple.bit_length() - 1
        return [(f"{name} = ({name} >> {shift}) * {multiple}", None)] if shift else []
    by_value = tl.int32 if -(2**31) <= constant < 2**31 else tl.int64
    dtype = _INTEGER_ANNOTATIONS[parameter.annotation_type] or by_value
    parameter.is_constexpr = True
    return [(f"{name} = cast({name}, {dtype.name})", dtype)]


class _WithPrelude:
    """Puts statements before a kernel's own, in its tree, so that its lines keep their numbers."""

    prelude: list[tuple[str, Any]]

    def parse(self) -> Any:
        tree = super().parse()  # type: ignore[misc]
        function = tree.body[0]
        for text, dtype in reversed(self.prelude):
            statement: Any = ast.parse(text).body[0]
            if dtype is not None:
                # The kernel's module may call `triton.language` by any name, or by none.
                statement.value.func = ast.Constant(tl.cast)
                statement.value.args[1] = ast.Constant(dtype)
            for node in ast.walk(statement):
                ast.copy_location(node, function)
            function.body.insert(0, statement)
        return tree


def gpu_target(target: Target) -> Any:
    if target.compute_capability is not None:
        major, minor = target.compute_capability
        return GPUTarget("cuda", 10 * major + minor, target.warp_size)
    if target.backend == "hip":
        return GPUTarget("hip", str(target), target.warp_size)
    raise Error(f"target `{target}`: Triton compiles ahead only for NVIDIA and AMD GPUs")


def _without_driver(target: GPUTarget) -> type:
    """Triton's own launch path, so that cache keys match, with a driver that only names a target.

    The functions are copied with other globals, since other threads may be using the real driver.
    """
    active = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    scope = {**vars(sys.modules[JITFunction.__module__])}
    scope["driver"] = types.SimpleNamespace(active=active)
    methods = {}
    for name in ("run", "create_binder"):
        own = getattr(JITFunction, name)
        methods[name] = types.FunctionType(own.__code__, scope, name, None, own.__closure__)
    return type("WithoutDriver", (JITFunction,), methods)


# The interpreter replaces functions in these, and does not put them all back.
_PATCHED = (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base)
_AS_IMPORTED = [dict(vars(own)) for own in _PATCHED]
_compiling = threading.RLock()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Lets a process that runs under the interpreter use the compiler meanwhile.

    There every `@triton.jit` function, `tl.sum` included, is of a class that the compiler cannot
    call, so each one is turned into what it would have been.
    """
    if _INTERPRETER not in sys.modules:
        yield
        return
    with _compiling, contextlib.ExitStack() as undo:
        for space, original in zip(_PATCHED, _AS_IMPORTED, strict=True):
            _restore(space, original)
        for function in filter(is_interpreted, gc.get_objects()):
            with contextlib.suppress(ValueError, OSError):  # It has no source, so nothing calls it.
                _make_compilable(function, undo)
        undo.enter_context(triton.knobs.runtime.scope())
        triton.knobs.runtime.interpret = False
        yield


def _restore(space: object, original: Mapping[str, Any]) -> None:
    for name, value in list(vars(space).items()):
        if name in original and value is not original[name]:
            setattr(space, name, original[name])
        elif name not in original and getattr(value, "__module__", None) == _INTERPRETER:
            delattr(space, name)


def _make_compilable(function: Any, undo: contextlib.ExitStack) -> None:
    state = {**vars(function), **vars(compilable(function))}
    undo.callback(setattr, function, "__class__", type(function))
    undo.callback(setattr, function, "__dict__", vars(function))
    function.__class__, function.__dict__ = _compilable_class(function.__class__), state
    name = function.fn.__name__
    if getattr(tl, name, None) is function and name in vars(tl.tensor):
        undo.callback(setattr, tl.tensor, name, vars(tl.tensor)[name])
        setattr(tl.tensor, name, function)


@functools.cache
def _compilable_class(interpreted: type) -> type:
    # An object can change only to a class whose first base has the same layout.
    layout = type("Layout", interpreted.__bases__[:1], {})
    return type("JITFunction", (layout, JITFunction), {})
