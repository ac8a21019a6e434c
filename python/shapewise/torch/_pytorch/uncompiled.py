"""Runs a traced graph with no backend. 2.14 to 2.16."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.attention
import torch.utils.checkpoint
from torch.autograd import grad_mode

from . import backend, carried

_CHECKPOINT, _REGION = "tag_activation_checkpoint", "invoke_subgraph"
# These run their subgraphs once, as Python would.
_PLAIN = {"autograd_function_apply", "wrap", "wrap_with_autocast", "wrap_with_set_grad_enabled"}
_PLAIN |= {_CHECKPOINT, _REGION, "hints_wrapper", "flex_attention"}
# Uncompiled, their backward passes compile their subgraphs.
_BRANCHES = {"cond", "while_loop"}
# A `with` block becomes calls that set the state of the thread, which no error would undo.
_EXITS = {
    torch.amp._enter_autocast: torch.amp._exit_autocast,
    grad_mode._enter_inference_mode: grad_mode._exit_inference_mode,
}
_UNDONE = {*_EXITS, *_EXITS.values(), torch._C._set_grad_enabled, torch.nn.attention._sdpa_kernel}
_WITHOUT_EFFECT = re.compile(r"_backend_from_string|_log_api_usage_once|_record_function\w+")
# Functions in Python that draw random numbers. An operator has a tag for that.
_RANDOM = re.compile(r"dropout|gumbel|fractional|multi_head_attention|rand")
# Where these take the share that is dropped, with its default.
_SHARES = {
    "dropout": (1, "p", 0.5),
    "scaled_dot_product_attention": (4, "dropout_p", 0.0),
}


class _Thread(threading.local):
    # How to leave each block that is open, by what entering it returned.
    blocks: dict[int, Callable[[], Any]]


_thread = _Thread()


def obstacle_to(module: Any, *, needs_grad: bool) -> str | None:
    for node in _nodes(module):
        name = _higher_order(node)
        if name and name not in _PLAIN and (needs_grad or name not in _BRANCHES):
            return f"its graph calls {name}, which needs the compiler"
        if _sets_state(node) and node.target not in _UNDONE:
            return f"its graph calls {node.target.__name__}, which an error would leave in effect"
    return None


def _sets_state(node: Any) -> bool:
    """It neither takes nor gives a tensor or a symbol, and so can be there only for its effect."""
    is_idle = all(backend.example(it) is None for it in (node, *node.all_input_nodes))
    is_function = node.op == "call_function" and not _higher_order(node)
    # A variant computes its sizes from constants.
    is_function = is_function and getattr(node.target, "__module__", "") != "_operator"
    return is_function and is_idle and not _WITHOUT_EFFECT.fullmatch(node.target.__name__)


def runner(module: Any) -> Callable[..., Any]:
    """May change the module."""
    has_blocks, dynamic = any(it.target in _UNDONE for it in _nodes(module)), _dynamic_sizes(module)
    for child in _modules(module):
        stand_ins = [(it, _STAND_INS.get(_higher_order(it) or it.target)) for it in _calls(child)]
        for node, stand_in in stand_ins:
            node.target = stand_in or node.target
        if any(stand_in for _, stand_in in stand_ins):
            child.recompile()
    forward = backend.forced(module.forward)

    def run(*arguments: Any) -> Any:
        with _unwinding() if has_blocks else contextlib.nullcontext():
            outputs = forward(*arguments)
        for position, dims in dynamic.items():
            # As built code does, for the trace of what follows a graph break.
            marks = vars(outputs[position])
            marks[carried.MARK] = dims | marks.get(carried.MARK, set())
        return outputs

    return run


def _dynamic_sizes(module: Any) -> dict[int, set[int]]:
    found = {}
    for position, node in enumerate(module.graph.output_node().args[0]):
        if isinstance(node, torch.fx.Node) and backend.is_plain_tensor(it := backend.example(node)):
            sizes = map(backend.expression, it.shape)
            found[position] = {dim for dim, size in enumerate(sizes) if size is not None}
    return {position: dims for position, dims in found.items() if dims}


@contextlib.contextmanager
def _unwinding() -> Iterator[None]:
    """A checkpoint too ends its repeat with an exception."""
    attention = torch.nn.attention
    is_grad_on, kernels = torch.is_grad_enabled(), attention._cur_sdpa_kernel_backends()
    order, outer = torch._C._get_sdp_priority_order(), vars(_thread).get("blocks", {})
    _thread.blocks = {}
    try:
        yield
    except BaseException:
        for leave in reversed(_thread.blocks.values()):
            leave()
        torch._C._set_grad_enabled(is_grad_on)
        attention._sdpa_kernel(kernels)
        torch._C._set_sdp_priority_order(order)
        raise
    finally:
        _thread.blocks = outer


def _noting(enter: Any, leave: Any) -> dict[Any, Callable[..., Any]]:
    def enter_block(*arguments: Any) -> Any:
        block = enter(*arguments)
        # The backward pass of a function is run by the engine, which restores the state itself.
        vars(_thread).get("blocks", {})[id(block)] = functools.partial(leave, block)
        return block

    def leave_block(block: Any) -> None:
        vars(_thread).get("blocks", {}).pop(id(block), None)
        leave(block)

    return {enter: enter_block, leave: leave_block}


def _checkpoint(region: Any, *args: Any, **options: Any) -> Any:
    """PyTorch's operator leaves random numbers to the compiler. Uncompiled, it would draw others
    when it computes the region again, and give wrong gradients."""
    context = region.meta.get("_checkpoint_context_fn", torch.utils.checkpoint.noop_context_fn)
    ours = {"use_reentrant": False, "preserve_rng_state": True, "context_fn": context}
    run = torch._dynamo.disable(_unwinding()(region.forward))
    return torch.utils.checkpoint.checkpoint(run, *args, **options | ours)


def _region(region: Any, _: str, *args: Any) -> Any:
    return region.forward(*args)


_STAND_INS: dict[Any, Callable[..., Any]] = {_CHECKPOINT: _checkpoint, _REGION: _region}
for _pair in _EXITS.items():
    _STAND_INS |= _noting(*_pair)


def draws_random_numbers(module: Any) -> bool:
    return any(map(_is_random, _nodes(module)))


def _is_random(node: Any) -> bool:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    if name in _SHARES:
        position, keyword, default = _SHARES[name]
        share = node.args[position] if len(node.args) > position else default
        is_training = node.args[2] if name == "dropout" and len(node.args) > 2 else True
        return bool(node.kwargs.get(keyword, share) and node.kwargs.get("training", is_training))
    return _names_random_operator(name.partition(".")[0])


@functools.cache
def _names_random_operator(name: str) -> bool:
    family = getattr(torch.ops.aten, name, None)
    is_family = isinstance(family, torch._ops.OpOverloadPacket)
    overloads = (getattr(family, it) for it in family.overloads()) if is_family else ()  # type: ignore[union-attr]
    is_seeded = any(torch.Tag.nondeterministic_seeded in it.tags for it in overloads)
    return is_seeded or bool(_RANDOM.search(name))


def _higher_order(node: Any) -> str | None:
    return node.target.name() if isinstance(node.target, torch._ops.HigherOrderOperator) else None


def _modules(module: Any) -> list[Any]:
    return [it for it in module.modules() if isinstance(it, torch.fx.GraphModule)]


def _nodes(module: Any) -> Iterator[Any]:
    return (node for child in _modules(module) for node in _calls(child))


def _calls(module: Any) -> Iterator[Any]:
    return (it for it in module.graph.nodes if it.op.startswith("call"))
