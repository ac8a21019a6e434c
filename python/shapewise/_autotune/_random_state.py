"""Puts the global random generators back, so that trials neither use them up nor disagree."""

import functools
import random
import sys
from collections.abc import Callable
from typing import Any


def remember(device: Any) -> Callable[[], None]:
    """Returns what rewinds Python's, NumPy's and PyTorch's generators to where they now stand."""
    steps: list[Callable[[], object]] = [functools.partial(random.setstate, random.getstate())]
    if (numpy := sys.modules.get("numpy.random")) is not None:
        steps.append(functools.partial(numpy.set_state, numpy.get_state(legacy=False)))
    if (torch := sys.modules.get("torch")) is not None:
        steps.append(functools.partial(torch.set_rng_state, torch.get_rng_state()))
        if device is not None and device.type == "cuda":
            state = torch.cuda.get_rng_state(device)
            steps.append(functools.partial(torch.cuda.set_rng_state, state, device))

    def rewind() -> None:
        for step in steps:
            step()

    return rewind
