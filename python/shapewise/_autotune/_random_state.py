"""Puts the global random generators back, so that trials neither use them up nor disagree."""

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# The reference's, a probe's and a config's. Reading the states costs more than a small kernel does.
_WATCHED_RUNS = 3


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    comparable: Callable[[Any], object]


class RandomState:
    """Only a generator that a run drew from is rewound, since other threads may use the rest."""

    def __init__(self, device: Any) -> None:
        self._untouched = list(_generators(device))
        self._runs = 0
        self._drawn: list[tuple[_Generator, Any]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds a run, which starts from the same state as those before it."""
        self.rewind()
        self._runs += 1
        watched = self._untouched if self._runs <= _WATCHED_RUNS else []
        before = [(one, one.get()) for one in watched]
        try:
            yield
        finally:
            for one, state in before:
                if one.comparable(one.get()) != one.comparable(state):
                    self._untouched.remove(one)
                    self._drawn.append((one, state))

    def rewind(self) -> None:
        for generator, state in self._drawn:
            generator.set(state)


def _generators(device: Any) -> Iterator[_Generator]:
    yield _Generator(random.getstate, random.setstate, tuple)
    if (numpy := sys.modules.get("numpy.random")) is not None:
        yield _Generator(lambda: numpy.get_state(legacy=False), numpy.set_state, pickle.dumps)
    if (torch := sys.modules.get("torch")) is not None:
        yield _Generator(torch.get_rng_state, torch.set_rng_state, torch.Tensor.tolist)
        if device is not None and device.type == "cuda":
            yield _Generator(
                lambda: torch.cuda.get_rng_state(device),
                lambda state: torch.cuda.set_rng_state(state, device),
                torch.Tensor.tolist,
            )
