"""The modes that traced code can turn on around code that the tracer runs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame
from torch._dynamo.variables.torch_function import TorchFunctionModeStackStateManager

_DEVICES = ("cpu", "cuda", "xpu")
_KERNELS = ("flash", "math", "mem_efficient", "cudnn")


class Modes(NamedTuple):
    has_grad: bool
    is_inference: bool
    # For each kind of device: whether autocast is on, and its dtype.
    autocast: tuple[tuple[bool, Any], ...]
    # These can be compared, and not entered.
    others: tuple[Any, ...]

    @classmethod
    def now(cls) -> "Modes":
        return cls(
            torch.is_grad_enabled(), torch.is_inference_mode_enabled(), _autocast(), _others()
        )

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """As they were in the trace, which also hides the program's function modes."""
        outer = _autocast()
        with (
            torch.compiler._compile_session_context(),
            TorchFunctionModeStackStateManager(),
            torch._C._EnableTorchFunction(),
            torch._C._InferenceMode(self.is_inference),
            torch.set_grad_enabled(self.has_grad),
        ):
            _set_autocast(self.autocast)
            try:
                yield
            finally:
                _set_autocast(outer)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.entered():
            return function(*args, **kwargs)

    def call_aside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The same, and undoes what a trace would of the call's effects, such as random draws."""
        return convert_frame.preserve_global_state(self.call)(function, *args, **kwargs)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """The program's function modes and subclasses would get each look that we take at a tensor."""
    with torch._C.DisableTorchFunction():
        yield


def autocast_of_backward() -> tuple[tuple[bool, Any], ...]:
    """A backward pass is traced under that of the whole call, unless a setting says otherwise."""
    choice: Any = getattr(torch._functorch.config, "backward_pass_autocast", "same_as_forward")
    if choice == "same_as_forward":
        return _autocast()
    blocks = {it["device_type"]: it for it in (() if choice == "off" else choice)}
    found = ((blocks.get(it, {"enabled": False}), torch.get_autocast_dtype(it)) for it in _DEVICES)
    return tuple((it.get("enabled", True), it.get("dtype") or usual) for it, usual in found)


def _autocast() -> tuple[tuple[bool, Any], ...]:
    return tuple((torch.is_autocast_enabled(it), torch.get_autocast_dtype(it)) for it in _DEVICES)


def _set_autocast(autocast: tuple[tuple[bool, Any], ...]) -> None:
    for device, (is_on, dtype) in zip(_DEVICES, autocast, strict=True):
        torch.set_autocast_enabled(device, is_on)
        torch.set_autocast_dtype(device, dtype)


def _others() -> tuple[Any, ...]:
    return (
        torch.get_default_dtype(),
        torch.is_autocast_cache_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch._C._functorch.get_dynamic_layer_stack_depth(),
        torch.autograd.forward_ad._current_level,
        *(getattr(torch._C, f"_get_{it}_sdp_enabled")() for it in _KERNELS),
    )
