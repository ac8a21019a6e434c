"""What a compile learns from a custom operator. For the releases that store frames.

The operator's body is called by name as the graph runs. Its fake kernel, its gradient formula and
any kernel that decomposes it are compiled in. PyTorch does not hand all of those out, and they can
read anything, so they are asked again: one call of each kind is made on fake tensors. That call
also shows which functions they are, for the branches that it does not take.
"""

import contextlib
import itertools
import operator
import pickle
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves

from . import aten, backend, declarations, state
from .kernels_run import Watcher, has_run_a_script
from .modes import Modes, autocast_of_backward

_MOST_ELEMENTS = 4096
# For a size that depends on data.
_SOME_SIZE = 7
# Of more outputs than this, the gradient is asked for each alone and for all.
_MOST_COMBINED = 3
_COMPOSITE = "CompositeImplicitAutograd"
_LOOP = re.compile("scan|while_loop")
_EXPLICIT = "CompositeExplicitAutograd"
_FOR_FAKES = ("Meta", _COMPOSITE, _EXPLICIT)


class Unknowable(Exception):
    """Completes a sentence about an operator."""


class Call(NamedTuple):
    name: str
    # A pickle of the arguments, with `_Tensor` and `_Number` in them, and of each symbol's value.
    # `None` for a call that is in no graph, as when it failed for want of a fake kernel.
    arguments: bytes | None
    # A kernel or a formula may keep what it makes, so it is run only as the compile has run it.
    modes: tuple[Modes, ...] = ()


class Answer(NamedTuple):
    lines: list[str]
    # The custom operators that were reached.
    operators: list[Any]
    watcher: Watcher


class Layout(NamedTuple):
    """What a later call, such as of `detach_`, may change of a fake tensor."""

    sizes: Sequence[Any]
    strides: Sequence[Any]
    requires_grad: bool
    # The elements of a small constant, which a fake tensor keeps.
    elements: Any

    @classmethod
    def of(cls, tensor: Any) -> "Layout":
        constant = vars(tensor).get("constant")
        with _disable_current_modes():
            elements = None if constant is None else constant.tolist()
        return cls(tensor.shape, tensor.stride(), tensor.requires_grad, elements)


class _Number(NamedTuple):
    expression: Any


class _Tensor(NamedTuple):
    sizes: list[Any]
    strides: list[Any]
    dtype: Any
    device: Any
    requires_grad: bool
    elements: Any
    # The same for a tensor that is passed twice.
    place: int


def is_custom(target: Any) -> bool:
    is_operator = isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_operator and state.foreign_operator(target) is not None


def runs_its_body(*operands: Any) -> bool:
    """Fake tensors that all stand for small constants give a real result."""
    tensors = [it for it in tree_leaves(operands) if isinstance(it, torch.Tensor)]
    return bool(tensors) and all(vars(it).get("constant") is not None for it in tensors)


def layouts(*operands: Any) -> dict[int, Layout]:
    return {id(it): Layout.of(it) for it in tree_leaves(operands) if backend.is_plain_tensor(it)}


def calls_in(
    nodes: Sequence[Any],
    seen: Mapping[Any, Iterable[Modes]],
    given: Mapping[Any, Mapping[int, Layout]],
) -> list[Call]:
    """One of each kind. A model's layers mostly make the same. `seen` has the modes in which the
    tracer ran each operator, and `given` the `layouts` of each node's operands at that time."""
    is_trained = any(_differentiable(backend.example(it)) for it in nodes if it.op != "placeholder")
    is_trained |= any(it.requires_grad for tensors in given.values() for it in tensors.values())
    has_loop = any(_LOOP.search(str(it.target)) for it in nodes if it.op == "call_function")
    # The tracer only turns gradients off for this, where AOTAutograd enters the mode.
    infers = any("_enter_inference_mode" in str(it.target) for it in nodes)
    for node in (it for it in nodes if str(it.target).startswith("prims.")):
        if _differentiable(backend.example(node)):
            raise Unknowable(f"the gradient formula of {node.target} may be the program's")
    calls: dict[Call, None] = {}
    for node in (it for it in nodes if is_custom(it.target)):
        modes = [*seen.get(node.target, [Modes.now()])]
        modes += [it._replace(is_inference=infers) for it in modes]
        samples = [tensors := given.get(node, {})]
        if is_trained and node.graph is not nodes[0].graph:
            # A subgraph may be traced with no gradients, and differentiated later.
            modes += [it._replace(has_grad=True) for it in modes]
            # What a loop carries may need a gradient from its second turn on.
            trained = {at: it._replace(requires_grad=True) for at, it in tensors.items()}
            samples += [trained] * has_loop
        if is_trained:
            modes += [it._replace(autocast=autocast_of_backward()) for it in modes]
        for it in samples:
            calls[Call(str(node.target), _arguments(node, it), tuple(dict.fromkeys(modes)))] = None
    return list(calls)


def _arguments(node: Any, given: Mapping[int, Layout]) -> bytes:
    hints: dict[Any, int] = {}
    places: dict[int, int] = {}

    def number(value: Any) -> Any:
        if not isinstance(value, torch.SymInt):
            return value
        known = value.node.shape_env.backed_var_to_val
        for symbol in sorted(value.node.expr.free_symbols, key=str):
            hints[symbol] = int(known.get(symbol, _SOME_SIZE))
        return _Number(value.node.expr)

    def operand(source: Any) -> Any:
        value = backend.example(source)
        if isinstance(value, torch.SymInt):
            return number(value)
        if isinstance(value, torch.SymFloat | torch.SymBool) and value.node.hint is not None:
            return value.node.hint
        if not backend.is_plain_tensor(value):
            raise Unknowable(f"{node.target} takes a {type(value).__name__}")
        if value.is_conj() or value.is_neg():
            raise Unknowable(f"{node.target} takes a conjugate or negative view")
        layout = given.get(id(value)) or Layout.of(value)
        sizes, strides = ([*map(number, it)] for it in (layout.sizes, layout.strides))
        place = places.setdefault(id(value), len(places))
        return _Tensor(
            sizes, strides, value.dtype, value.device, layout.requires_grad, layout.elements, place
        )

    def plain(value: Any) -> Any:
        if isinstance(value, torch.fx.Node):
            return operand(value)
        if isinstance(value, dict):
            return {name: plain(it) for name, it in value.items()}
        return [*map(plain, value)] if isinstance(value, list | tuple) else value

    try:
        needs_grad = bool(_differentiable(backend.example(node)))
        return pickle.dumps((plain(node.args), plain(node.kwargs), hints, needs_grad))
    except (pickle.PicklingError, AttributeError, TypeError):
        raise Unknowable(f"{node.target} takes an object that has no name") from None


def ask(call: Call) -> Answer:
    """What the call and its backward pass come down to, and what that assumes of the sizes."""
    target = operator.attrgetter(call.name)(torch.ops)
    # A composite one is taken apart before any mode sees it.
    answer = Answer([], [target], Watcher())
    if call.arguments is None:
        return answer._replace(lines=[str(state.has_kernel(target, it)) for it in _FOR_FAKES])
    if sys.getprofile() is not None:
        raise Unknowable("a Python profiler is running")
    args, kwargs, hints, needs_grad = pickle.loads(call.arguments)
    with contextlib.ExitStack() as stack:
        mode = stack.enter_context(backend.compiling_variant())
        for context in (torch._C.DisableTorchFunction(), enable_python_dispatcher(), mode):
            stack.enter_context(context)
        if torch._dynamo.compiled_autograd.compiled_autograd_enabled:
            stack.enter_context(torch._dynamo.compiled_autograd._disable())
        symbols = {
            symbol: backend.new_symbol(mode, place, value).node.expr if value > 1 else value
            for place, (symbol, value) in enumerate(hints.items())
        }

        tensors: dict[int, Any] = {}

        def made(value: Any) -> Any:
            if type(value) is _Number:
                expression, hint = (value.expression.xreplace(it) for it in (symbols, hints))
                is_symbolic = getattr(expression, "free_symbols", None)
                shapes = mode.shape_env
                return (
                    shapes.create_symintnode(expression, hint=int(hint))
                    if is_symbolic
                    else int(hint)
                )
            if type(value) is _Tensor:
                if value.place not in tensors:
                    layout = made(value.sizes), made(value.strides)
                    tensors[value.place] = _tensor(*layout, *value[2:-1])
                return tensors[value.place]
            if type(value) is dict:
                return {name: made(it) for name, it in value.items()}
            return [*map(made, value)] if type(value) is list else value

        errors = []
        for modes in call.modes:
            tensors.clear()
            with modes.entered(), torch.autograd.set_multithreading_enabled(False):
                with torch.enable_grad():
                    arguments = made(args), made(kwargs)
                with _Recorder(answer), answer.watcher.watching(arguments):
                    errors.append(_run(target, *arguments, answer.lines))
    if has_run_a_script() and (hidden := [*filter(declarations.has_bare_kernel, answer.operators)]):
        raise Unknowable(f"a kernel of {hidden[0]} may be in TorchScript")
    trains = (it.has_grad and not it.is_inference for it in call.modes)
    wanted = [error for error, it in zip(errors, trains, strict=True) if it >= needs_grad]
    if wanted and all(wanted):
        raise Unknowable(f"{target} raises {wanted[0]} on its own")
    answer.lines.extend((repr(errors), *aten.assumptions(mode.shape_env)))
    return answer


def _tensor(
    sizes: Any, strides: Any, dtype: Any, device: Any, requires_grad: bool, elements: Any
) -> Any:
    if elements is None:
        tensor = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    else:
        tensor = torch.tensor(elements, dtype=dtype, device=device).as_strided(sizes, strides)
    if not (requires_grad and (dtype.is_floating_point or dtype.is_complex)):
        return tensor
    # Only what is no leaf may be written to.
    return tensor.requires_grad_().clone()


def _key_of(tensor: Any) -> str:
    return str(torch._C._dispatch_key_for_device(tensor.device.type))


def _differentiable(values: Any) -> list[Any]:
    return [it for it in tree_leaves(values) if getattr(it, "requires_grad", False)]


def _run(target: Any, args: Any, kwargs: Any, lines: list[str]) -> str | None:
    """Returns the kind of error, if the call or its backward pass raises."""
    try:
        outputs = _differentiable(result := target(*args, **kwargs))
        # These calls only show which tensor is which.
        for it in tree_leaves(result):
            lines.append(str(it.detach().dim() if isinstance(it, torch.Tensor) else it))
        inputs = _differentiable((args, kwargs))
        lines += [_gradients(outputs, inputs)] if outputs else []
    except Unknowable:
        raise
    except Exception as error:
        return type(error).__name__
    # A formula may treat an output apart that has no part in the loss.
    for count in range(1, len(outputs) if len(outputs) <= _MOST_COMBINED else 2):
        for used in itertools.combinations(outputs, count):
            with contextlib.suppress(Exception):
                lines.append(_gradients(used, inputs))
    return None


def _gradients(outputs: Any, inputs: Any) -> str:
    slopes = [*map(torch.empty_like, outputs)]
    found = torch.autograd.grad(outputs, inputs, slopes, retain_graph=True, allow_unused=True)
    return repr([it is not None and it.detach().dim() for it in found])


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, answer: Answer) -> None:
        super().__init__()
        self._answer = answer
        # Each is kept, so that its address is not used again.
        self._places: dict[int, tuple[int, Any]] = {}

    def __torch_dispatch__(self, target: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_custom(target) and target.namespace != "prim":
            self._take_custom(target, args, kwargs or {})
        result = target(*args, **(kwargs or {}))
        if target.namespace != "prim":
            operands = self._texts((args, kwargs, [*(kwargs or ())]))
            self._answer.lines.append(f"{target} {operands} {self._texts(result)}")
        return result

    def _take_custom(self, target: Any, args: Any, kwargs: Any) -> None:
        if runs_its_body(args, kwargs):
            raise Unknowable(f"an operator's kernel or formula runs {target} on constants")
        self._answer.operators.append(target)
        if not state.has_kernel(target, _COMPOSITE):
            return
        tensors = [*filter(torch.is_tensor, tree_leaves((args, kwargs)))]
        # Autograd takes the call apart, unless there is such a kernel or autograd has no say.
        has_autograd = bool(tensors) and not torch.is_inference_mode_enabled()
        keys = (*(map(_key_of, tensors) if tensors else ("CPU", "CUDA")), _EXPLICIT)
        if has_autograd or any(state.has_kernel(target, it) for it in keys):
            # Which one is compiled goes by the schema, and by when Inductor was imported.
            raise Unknowable(f"{target} has a composite kernel beside one for the device")
        with self:
            self._answer.lines.append(self._texts(target.decompose(*args, **kwargs)))

    def _texts(self, values: Any) -> str:
        leaves, structure = tree_flatten(values)
        return f"{[*map(self._text, leaves)]} {structure}"

    def _text(self, value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            return repr(value)
        place = self._places.setdefault(id(value), (len(self._places), value))[0]
        text = f"%{place} {value.dtype} {value.device} {value.shape} {value.stride()}"
        if isinstance(value, torch._subclasses.FakeTensor):
            return f"{text} {value.storage_offset()}"
        if value.numel() > _MOST_ELEMENTS:
            raise Unknowable("an operator's gradient or decomposition holds a large tensor")
        with _disable_current_modes():
            return f"{text} {value.tolist()}"
