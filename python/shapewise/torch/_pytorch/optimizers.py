"""What the tracer does to a real optimizer. For the releases that store frames.

It marks the weights as static, and has the optimizer make its state. A stored frame's conditions
are about that state, so it is made before they are checked, and taken back if they fail.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo.variables.optimizer import OptimizerVariable

from . import layers
from .modes import Modes

# 2.14 changes the groups themselves as it traces, where the weights are on a GPU.
CAN_BE_PREPARED = hasattr(OptimizerVariable, "_safe_to_set_capturable")
_MARK = "_dynamo_static_input_type"


class _Group(NamedTuple):
    position: int


class Start(NamedTuple):
    """The arguments of one call of `_init_group`. The lists among them are for its results."""

    args: list[Any]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, optimizer: Any, args: Any, kwargs: Any) -> "Start":
        positions = {id(it): _Group(at) for at, it in enumerate(optimizer.param_groups)}

        def named(value: Any) -> Any:
            return list(value) if type(value) is list else positions.get(id(value), value)

        return cls([*map(named, args)], {name: named(it) for name, it in kwargs.items()})

    def make(self, optimizer: Any) -> list[Any]:
        def real(value: Any) -> Any:
            if type(value) is _Group:
                return optimizer.param_groups[value.position]
            return list(value) if type(value) is list else value

        args, kwargs = [*map(real, self.args)], {k: real(it) for k, it in self.kwargs.items()}
        variable: Any = types.SimpleNamespace(value=optimizer)
        OptimizerVariable.move_step_if_cpu(variable)
        with contextlib.ExitStack() as stack:
            # On a GPU this decides where the count of steps is kept.
            for group in optimizer.param_groups:
                if OptimizerVariable._safe_to_set_capturable(variable, group):
                    stack.callback(group.update, capturable=group["capturable"])
                    group["capturable"] = True
            result = optimizer._init_group(*args, **kwargs)
        return [[result], *(it for it in (*args, *kwargs.values()) if type(it) is list)]


def can_start_again(optimizer: Any) -> bool:
    """Only PyTorch's own `_init_group` is known to change nothing but the state."""
    method: Any = getattr(optimizer, "_init_group", None)
    return type(method) is types.MethodType and not layers.is_added(method.__func__)


def prepare(optimizer: Any, starts: list[Start]) -> str:
    """Returns what the tracer would have got from the calls."""
    with Modes.now()._replace(is_inference=False).entered():
        results = [it for start in starts for it in start.make(optimizer)]
    weights, state = _weights(optimizer), _state(optimizer) if starts else []
    for tensor in (*weights, *state):
        torch._dynamo.mark_static_address(tensor, guard=True)
    tensors = (*weights, *state, *(it.grad for it in weights if starts))
    places = {id(it): f"#{place}" for place, it in enumerate(tensors) if it is not None}
    return repr([[places.get(id(it)) or repr(it) for it in result] for result in results])


@contextlib.contextmanager
def restored_on_error(optimizer: Any) -> Iterator[None]:
    state = dict(optimizer.state)
    tables = [(it, dict(it)) for it in state.values() if isinstance(it, dict)]
    marks = [(it, vars(it).get(_MARK)) for it in (*_weights(optimizer), *_state(optimizer))]
    try:
        yield
    except BaseException:
        optimizer.state.clear()
        optimizer.state.update(state)
        for own, contents in tables:
            own.clear()
            own.update(contents)
        for tensor, mark in marks:
            vars(tensor).pop(_MARK, None)
            vars(tensor).update({_MARK: mark} if mark else {})
        raise


def _weights(optimizer: Any) -> list[Any]:
    return [it for group in optimizer.param_groups for it in group["params"]]


def _state(optimizer: Any) -> list[Any]:
    leaves = torch.utils._pytree.tree_leaves(list(optimizer.state.values()))
    return [it for it in leaves if isinstance(it, torch.Tensor)]
