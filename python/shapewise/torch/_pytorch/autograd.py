"""The backward pass of a compiled graph."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import clone_preserve_strides

from .patching import Original

_SURROUNDING = "_shapewise_surrounding"


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def backward_of(outputs: Any) -> Any:
    """The node that runs the backward pass of the compiled graph that gave `outputs`, or `None`."""
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    nodes = (output.grad_fn for output in outputs if isinstance(output, torch.Tensor))
    return next((it for it in nodes if type(it).__name__ == "CompiledFunctionBackward"), None)


def reporting_backward_errors(
    code: Callable[..., Any], report: Callable[[Exception], None]
) -> Callable[..., Any]:
    """`code`, with `report` called before an error leaves any of its backward passes."""
    is_hooked = False

    def forward(*arguments: Any) -> Any:
        nonlocal is_hooked
        outputs = code(*arguments)
        # An input that is handed back comes with the node of another graph.
        made = () if is_hooked else [it for it in outputs if not any(it is a for a in arguments)]
        if made and (node := backward_of(made)) is not None:
            is_hooked, stock = True, node._forward_cls.backward

            def backward(*arguments: Any) -> Any:
                try:
                    return stock(*arguments)
                except Exception as error:
                    report(error)
                    raise

            node._forward_cls.backward = staticmethod(backward)
        return outputs

    return forward


def surround_backward(node: Any, surrounding: Callable[[Callable[[], Any]], Any]) -> None:
    """Has `surrounding` run this node's backward pass. This is no hook, which compiled autograd
    would trace: that takes the backward graph itself, and never calls the node."""
    function = node._forward_cls
    if _SURROUNDING not in vars(function):
        stock = function.backward

        def backward(context: Any, *gradients: Any) -> Any:
            run = functools.partial(stock, context, *gradients)
            return vars(context).get(_SURROUNDING, lambda run: run())(run)

        function.backward = staticmethod(backward)
        setattr(function, _SURROUNDING, None)
    setattr(node, _SURROUNDING, surrounding)


def allow_retained_graphs(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Makes `retain_graph=True` work with a backward pass that was compiled ahead of its first use.

    Such a pass may overwrite the tensors that were saved for it, so PyTorch refuses to keep the
    graph. It compiles ahead wherever a size is a symbol, and so a profile could make a program
    fail. Here a pass that must keep the graph gets copies of those tensors instead."""
    call = inspect.signature(original.function).bind(*args, **kwargs)
    # One dataclass in the newest releases, and its fields as arguments before.
    if "fw_metadata" in call.arguments:
        call.arguments.update(_with_copies(call.arguments))
    else:
        ((name, spec),) = call.arguments.items()
        call.arguments[name] = dataclasses.replace(spec, **_with_copies(vars(spec)))
    return original(*call.args, **call.kwargs)


def _with_copies(fields: dict[str, Any]) -> dict[str, Any]:
    compiled, metadata = fields["compiled_bw_func"], fields["fw_metadata"]
    if compiled is None or metadata.bw_donated_idxs == []:
        return {}
    donated = metadata.bw_donated_idxs or []
    # The original may yet be cached, and must go on saying what the code does.
    metadata = copy.copy(metadata)
    metadata.bw_donated_idxs = []
    was_first_kept: bool | None = None

    def backward(arguments: list[Any]) -> Any:
        nonlocal was_first_kept
        is_kept = torch._C._autograd._get_current_graph_task_keep_graph()
        # A pass that is compiled at such a first use never overwrites what was saved.
        was_first_kept = is_kept if was_first_kept is None else was_first_kept
        if is_kept or was_first_kept:
            for position in donated:
                arguments[position] = clone_preserve_strides(arguments[position])
        return compiled(arguments) if hasattr(compiled, "_boxed_call") else compiled(*arguments)

    vars(backward).update(_boxed_call=True, __wrapped__=compiled)
    return {"compiled_bw_func": backward, "fw_metadata": metadata}
