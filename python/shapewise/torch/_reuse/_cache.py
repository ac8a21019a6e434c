"""The blobs of one function for one purpose, on this kind of host."""

import contextlib
from collections.abc import Iterator

from ... import _log, _process
from ..._native import CodeCache, CodeId, NoCode
from . import _surroundings


class Cache:
    """Its methods raise `NoCode` with the reason."""

    def __init__(self, function: CodeId, purpose: str) -> None:
        self._blobs = CodeCache(_process.session(), function, purpose, _surroundings.host())

    def find(self) -> list[str]:
        with _process.saving():
            return self._blobs.find()

    def load(self, name: str) -> bytes:
        """All of it has been authenticated."""
        with _process.saving():
            return self._blobs.load(name)

    def save(self, slot: str, generality: int, content: bytes) -> str:
        with _process.saving():
            return self._blobs.save(slot, generality, content)

    def keep(self, name: str, generality: int) -> None:
        with _process.saving():
            self._blobs.keep(name, generality)


@contextlib.contextmanager
def harmless(what: str) -> Iterator[None]:
    """Whatever goes wrong with stored code costs a compile, and never the call."""
    try:
        yield
    except NoCode:
        pass
    except Exception as error:
        _log.logger.debug("%s failed", what, exc_info=True)
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        _log.warn_once(f"{what} failed ({cause}); that costs a compile", kind=what)
