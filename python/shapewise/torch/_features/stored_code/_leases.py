"""One build for a fleet: the process that holds a graph's lease builds it, and the others wait."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...._native import Lease, NoCode
from ..._model import sites
from ..._pytorch import distributed
from ..._pytorch.options import setting
from ._cache import Cache

SECONDS_BETWEEN_LOOKS = 0.5
# One graph may have been compiled under several settings, or for several ranges of sizes.
_MOST_FETCHED = 6
# What a slow host takes for a build: its probes of the compiler, and then each operation.
_SECONDS_TO_START, _SECONDS_PER_OPERATION = 30.0, 0.1
_WITH_BACKWARD, _WITH_AUTOTUNING = 3, 10

# How long this process has waited for builds that never came.
_seconds_in_vain = 0.0


class Blob(NamedTuple):
    cache: Cache
    name: str
    content: bytes


def longest_build(graph: Any, options: Mapping[str, Any]) -> float:
    """In seconds."""
    seconds = _SECONDS_PER_OPERATION * sum(1 for _ in sites.calls(graph))
    seconds *= _WITH_BACKWARD if sites.needs_grad(graph) else 1
    is_tuned = setting(options, "max_autotune")
    return (_SECONDS_TO_START + seconds) * (_WITH_AUTOTUNING if is_tuned else 1)


class Turn:
    """One graph's dealings with the stores, until its code is saved."""

    def __init__(self, caches: list[Cache], patience: float) -> None:
        self._caches, self._patience = caches, patience
        # A blob that was not to be had may come back, when a holder saves the same again.
        self._seen: set[str] = set()
        self._gone: set[str] = set()
        self._lease: Lease | None = None
        self._waits_since: float | None = None
        self.has_waited = False

    def fetch(self) -> list[Blob]:
        """The likeliest of the blobs that it has not given yet."""
        blobs = []
        for cache in self._caches:
            names: list[str] = []
            with contextlib.suppress(NoCode):
                names = [
                    it for it in cache.find() if not (it in self._seen or cache.has_failed(it))
                ]
            self._seen.update(names)
            for name in names[:_MOST_FETCHED]:
                try:
                    blobs.append(Blob(cache, name, cache.load(name)))
                except NoCode:
                    self._gone.add(name)
        return blobs

    def ask(self, key: str) -> list[Blob] | None:
        """About an entry that Inductor's cache lacks. Gives blobs that may have it, or none if it
        is to be built now, or `None` while another process builds it."""
        if self._lease is not None or self._seconds_waited() > self._patience:
            return []
        try:
            lease = self._caches[0].lease(key)
        except NoCode:
            return []
        if lease is not None:
            self._seen -= self._gone
            self._gone.clear()
        if blobs := self.fetch():
            if lease is not None:
                lease.end()
            return blobs
        if lease is None:
            self._waits_since, self.has_waited = self._waits_since or time.monotonic(), True
            return None
        self._lease = lease
        return []

    def wait(self, key: str) -> list[Blob]:
        """The same for a call that can do nothing meanwhile, while its peers may wait for it."""
        global _seconds_in_vain
        longest = distributed.shortest_timeout() / 2 - _seconds_in_vain
        while (blobs := self.ask(key)) is None and self._seconds_waited() < longest:
            time.sleep(SECONDS_BETWEEN_LOOKS)
        if not blobs:
            _seconds_in_vain += self._seconds_waited()
            self._patience, self._waits_since = -1 if blobs is None else self._patience, None
        return blobs or []

    def end(self) -> None:
        """Gives the lease back, if it holds one."""
        lease, self._lease = self._lease, None
        if lease is not None:
            lease.end()

    def _seconds_waited(self) -> float:
        return 0.0 if self._waits_since is None else time.monotonic() - self._waits_since
