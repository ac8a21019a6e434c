"""The process's launch hooks, and the reading of a kernel's `launch_metadata` for them."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from .._native import LaunchHooks

hooks = LaunchHooks()


def read_metadata(given: Mapping[str, Any]) -> tuple[str | None, list[tuple[str, float]]]:
    """The launch's name, if it is given one, and its numbers and tensors as amounts."""
    name = given.get("name")
    amounts = ((str(key), _amount(value)) for key, value in given.items())
    metrics = [(key, amount) for key, amount in amounts if amount is not None]
    return name if isinstance(name, str) else None, metrics


def _amount(value: Any) -> float | None:
    if isinstance(value, Real):
        return float(value)
    if not hasattr(value, "data_ptr"):
        return None
    import torch

    # Reading a tensor waits for the GPU, which would spoil a graph that is being captured.
    if value.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    return float(value.detach().to("cpu", torch.float64).sum())
