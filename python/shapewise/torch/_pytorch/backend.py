"""Inductor as a backend, and what it takes to compile a graph again outside Dynamo."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
import torch.fx._lazy_graph_module
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensorConverter, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import (
    SYMPY_INTERP,
    DimDynamic,
    ShapeEnv,
    free_unbacked_symbols,
)
from torch.utils._python_dispatch import _disable_current_modes

from . import patching
from .options import setting
from .traced import name_of, symbol_sources

Compiler = Callable[[Any, Sequence[Any]], Callable[..., Any]]

_Inductor = torch._TorchCompileInductorWrapper
# Read by AOTAutograd and Inductor. Those that a graph lacks are left out of its copy.
_MODULE_ATTRIBUTES = (
    "_param_name_to_source",
    "_source_to_user_stacks",
    "compile_subgraph_reason",
    "saved_tensors_hooks_pack_0",
    "saved_tensors_hooks_unpack_0",
)
# The first would keep real tensors alive; the second names symbols of the generic compile.
_STALE_NOTES = ("grapharg", "unbacked_bindings")

#: The innermost pack and unpack hooks for saved tensors, or None.
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)


class Inductor:
    """Stock Inductor, with one call of `torch.compile`'s mode and options."""

    def __init__(self, wrapper: Any, keywords: Mapping[str, Any]) -> None:
        self.compile: Compiler = functools.partial(
            patching.unpatched(_Inductor.__call__), wrapper, **keywords
        )
        self.options = {**wrapper.config, **(keywords.get("config_patches") or {})}

    @classmethod
    def of(cls, mode: str | None, options: Any, name: str | None, **keywords: Any) -> "Inductor":
        # `name` and `config_patches` are passed only by releases that have them.
        return cls(_Inductor(mode, options, None, *([name] if name else [])), keywords)


def is_default_backend(backend: Any) -> bool:
    """A subclass compiles ahead of time."""
    return type(backend) is _Inductor


def name_of_backend(backend: Any) -> str | None:
    """`inductor` or `shapewise`, for the backends whose code is known to be Inductor's alone."""
    if is_default_backend(backend):
        return "shapewise" if patching.is_on(patching.Feature.SPECIALIZE) else "inductor"
    compiler = type(getattr(backend, "compiler_fn", None))
    return "shapewise" if compiler.__module__ == "shapewise.torch._backend" else None


def forced(compiled: Any) -> Any:
    """What Dynamo would call for a backend's result, whose code may not be generated yet."""
    lazy = getattr(compiled, "__self__", compiled)
    if not isinstance(lazy, torch.fx._lazy_graph_module._LazyGraphModule):
        return compiled
    lazy.real_recompile()
    return lazy.forward if getattr(compiled, "__name__", "") == "_lazy_forward" else compiled


def compile_lock() -> Any:
    """Held by whichever thread is compiling. It is re-entrant."""
    return torch._dynamo.convert_frame.compile_lock


def reset_inductor() -> None:
    """What `torch.compiler.reset` asks of the stock backend."""
    if (trees := sys.modules.get("torch._inductor.cudagraph_trees")) is not None:
        trees.reset_cudagraph_trees()


def example(node: Any) -> Any:
    """The fake tensor or symbolic number that Dynamo traced `node` with."""
    return node.meta.get("example_value")


def source_name(placeholder: Any) -> str | None:
    """Such as `L['x']`. The pieces that DDP's optimizer cuts a graph into have inputs with none."""
    argument = placeholder.meta.get("grapharg")
    source = getattr(placeholder, "_dynamo_source", None) or getattr(argument, "source", None)
    return None if source is None else name_of(source)


def held_sources(module: Any) -> list[Any]:
    """Of the tensors that a graph holds, in the order in which AOTAutograd makes inputs of them."""
    held = (it(remove_duplicate=False) for it in (module.named_parameters, module.named_buffers))
    sources = getattr(module, "_param_name_to_source", None) or {}
    return [sources.get(name) for named in held for name, _ in named]


def expression(number: Any) -> Any:
    """The SymPy expression of a symbolic integer, or None if it is a constant."""
    found = number.node.expr if isinstance(number, torch.SymInt) else None
    return found if found is not None and found.free_symbols else None


def followers(numbers: Sequence[Any]) -> dict[tuple[str, int | None], list[int]]:
    """Each size and number that is a symbol, with those of `numbers` that between them fix it."""
    shapes, found = numbers[0].node.shape_env, {}
    counted = [number.node.expr.free_symbols for number in numbers]
    for symbol, source, dimension in symbol_sources(shapes):
        free = shapes.replace(symbol).free_symbols
        if free and free <= set().union(*counted):
            found[source, dimension] = [at for at, symbols in enumerate(counted) if symbols & free]
    return found


def is_unbacked(value: Any) -> bool:
    return bool(free_unbacked_symbols(value))


def is_plain_tensor(fake: Any) -> bool:
    return isinstance(fake, torch._subclasses.FakeTensor) and fake.layout == torch.strided


def elements(fake: Any) -> int:
    """With no guard on a symbol. A size that depends on data counts as 1."""
    if not is_plain_tensor(fake):
        return 0
    return math.prod(it if type(it) is int else it.node.hint or 1 for it in fake.shape)


def storage_of(fake: Any) -> int:
    return int(fake.untyped_storage()._cdata)


def is_compiling_allowed() -> bool:
    """False once the program has asked, by `set_stance`, for no more compiles."""
    return torch._dynamo.eval_frame._stance.stance not in (
        "eager_on_recompile",
        "fail_on_recompile",
    )


def is_recompiling_allowed() -> bool:
    return is_compiling_allowed() and not raises_on_recompile()


def raises_on_recompile() -> bool:
    return bool(torch._dynamo.config.error_on_recompile)


def options_for_loading(options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are read when code is loaded, as they are now."""
    name = "triton.cudagraphs"
    return {name: setting(options, name)}


def wants_same_results(options: Mapping[str, Any]) -> bool:
    """Whether the program has asked for results that do not depend on timing or on the batch."""
    asked = (setting(options, it) for it in ("deterministic", "batch_invariant"))
    return bool(torch.are_deterministic_algorithms_enabled() or any(asked))


def records_device_graphs(options: Mapping[str, Any], device: Any) -> bool:
    """Whether calls warm up, record and replay CUDA graphs, by the path that led to them."""
    return bool(setting(options, "triton.cudagraphs") and device.type != "cpu")


def is_freezing(inductor: Inductor) -> bool:
    return bool(setting(inductor.options, "freezing") and not torch.is_grad_enabled())


def code_generator(device_type: str) -> str:
    """The version of what compiles Inductor's output for this kind of device."""
    if device_type != "cpu":
        return f"triton {getattr(sys.modules.get('triton'), '__version__', 'absent')}"
    from torch._inductor import cpp_builder

    compiler = cpp_builder.get_cpp_compiler()
    # Inductor caches this, and has joined its lines with underscores.
    lines = cpp_builder.get_compiler_version_info(compiler).split("_")
    return str(next((line.strip() for line in lines if " version " in line), compiler))


def copy_graph(module: Any) -> Any:
    """A copy for the compiler to consume. Tensors and other attributes are shared."""
    graph, copies = torch.fx.Graph(), {}  # type: ignore[var-annotated]
    for node in module.graph.nodes:
        copies[node] = copy = graph.node_copy(node, copies.__getitem__)
        for note in _STALE_NOTES:
            copy.meta.pop(note, None)
        if hasattr(node, "_dynamo_source"):
            copy._dynamo_source = node._dynamo_source
    result = torch.fx.GraphModule(module, graph)
    for name, child in list(result.named_children()):
        if isinstance(child, torch.fx.GraphModule):
            setattr(result, name, copy_graph(child))
    for name in _MODULE_ATTRIBUTES:
        if hasattr(module, name):
            setattr(result, name, getattr(module, name))
    result.meta = dict(module.meta)
    return result


class Settings:
    """The compiler's settings as they were for the generic graph, which a program may have patched
    for that one call, or in that one thread."""

    def __init__(self) -> None:
        self._is_grad_enabled = torch.is_grad_enabled()
        configs = (torch._inductor.config, torch._functorch.config)
        self._values = [(config, _values_of(config)) for config in configs]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._is_grad_enabled))
            for config, then in self._values:
                now = _values_of(config)
                changed = {name: value for name, value in then.items() if now[name] is not value}
                stack.enter_context(config.patch(changed))
            yield


def _values_of(config: Any) -> dict[str, Any]:
    entries = config._config.items()
    current = (name for name, entry in entries if not getattr(entry, "deprecated", False))
    return {name: getattr(config, name) for name in current}


@contextlib.contextmanager
def compiling_variant() -> Iterator[Any]:
    """Gives the mode to make its inputs in."""
    shapes = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True, static_shapes=True)
    with compiling_outside_dynamo(mode):
        yield mode


@contextlib.contextmanager
def compiling_outside_dynamo(mode: Any) -> Iterator[None]:
    utils = torch._dynamo.utils
    with contextlib.ExitStack() as stack:
        for context in (
            # A failure must show now, while other code can still take the call.
            backward_at_once(),
            # Up to 2.11, other threads take this compile for a trace of their own calls.
            torch._dynamo.config.patch(error_on_nested_fx_trace=False),
            getattr(torch.compiler, "_compile_session_context", contextlib.nullcontext)(),
            torch._C._PreserveDispatchKeyGuard(),
            utils.maybe_disable_inference_mode(),
            utils.maybe_disable_inference_mode_for_fake_prop(),
            utils._disable_saved_tensors_hooks_during_tracing(),
            _disable_current_modes(),
            torch._guards.tracing(torch._guards.TracingContext(mode)),
        ):
            stack.enter_context(context)
        yield


def backward_at_once() -> contextlib.AbstractContextManager[Any]:
    """Has the backward pass compiled along with the forward, and not at its first use. From 2.9."""
    config = torch._functorch.config
    if not hasattr(config, "force_non_lazy_backward_lowering"):
        return contextlib.nullcontext()
    return config.patch(force_non_lazy_backward_lowering=True)  # type: ignore[no-any-return]


def static_fake(mode: Any, tensor: Any) -> Any:
    # With a converter each, inputs that share storage in this one call do not seem to always.
    return FakeTensorConverter().from_real_tensor(mode, tensor)


def new_symbol(mode: Any, position: int, value: int) -> Any:
    """A size that is at least 2."""
    source = LocalSource(f"size{position}")
    symbol = mode.shape_env.create_symbol(value, source, dynamic_dim=DimDynamic.DYNAMIC)
    return mode.shape_env.create_symintnode(symbol, hint=value, source=source)


def new_input(graph: Any, name: str) -> Any:
    node = graph.placeholder(name)
    # AOTAutograd asks each input of a graph of Dynamo's for its source.
    node._dynamo_source = LocalSource(name)
    return node


def symbolic_fake(mode: Any, traced: Any, tensor: Any, numbers: Mapping[Any, Any]) -> Any:
    """A fake of `tensor` whose layout is `traced`'s, with `numbers` in the place of its symbols."""
    symbols = {symbol: number.node.expr for symbol, number in numbers.items()}

    def size(old: Any, value: int) -> Any:
        found = expression(old)
        if found is None or not found.free_symbols <= symbols.keys():
            return value
        return mode.shape_env.create_symintnode(found.xreplace(symbols), hint=value)

    sizes = [size(*pair) for pair in zip(traced.shape, tensor.shape, strict=True)]
    strides = [size(*pair) for pair in zip(traced.stride(), tensor.stride(), strict=True)]
    if all(type(it) is int for it in sizes + strides):
        return static_fake(mode, tensor)
    with mode:
        fake = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device)
        fake.requires_grad_(tensor.requires_grad)
        if tensor.is_leaf:
            return fake
        # Only what is no leaf may be written to.
        with torch.enable_grad():
            return torch.empty_strided(sizes, strides, dtype=fake.dtype, device=fake.device).copy_(
                fake
            )


def guard_on(mode: Any, symbols: Sequence[Any]) -> str:
    """All that the compile has assumed of `symbols`, for `holds`."""
    return str(mode.shape_env.produce_guards_expression(symbols) or "True")


@functools.lru_cache(maxsize=4096)
def holds(guard: str, values: tuple[int, ...]) -> bool:
    return bool(
        eval(guard, {**SYMPY_INTERP}, {"L": {f"t{at}": it for at, it in enumerate(values)}})
    )
