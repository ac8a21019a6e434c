"""Finds the stored frame that serves a call, or the reason why none does."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .... import _log
from ...._native import CodeId, Cure, NoCode
from ..._fingerprint import long_digest
from ..._model.compilation import Compilation
from ..._pytorch import settings
from ..._pytorch.constants import Constants
from . import _successors
from ._bytecode import code_digest
from ._cache import Cache
from ._checker import Outline
from ._loading import FAILS_A_GUARD, Candidate
from ._reasons import Mismatch
from ._stored_frame import Import, generality

_MOST_REMEMBERED_BYTES = 64 << 20
# What the index can say, from the least telling on. Anything further is trouble with a store.
_NOTHING_STORED, _OTHER_HOST = 0, 1

# The frames that this process has read, by name.
_contents: dict[str, bytes] = {}


class Suspect(NamedTuple):
    """Under `--verify-code`: the frame that would have been loaded."""

    outline: Outline
    drop: Callable[[], None]


def cache_of(this: Compilation, function: CodeId, *, has_rank: bool) -> Cache:
    rank = str(settings.rank()) if has_rank and settings.rank() is not None else ""
    purpose = long_digest(["frame", code_digest(this.call.frame.code), rank])
    return Cache(this.session, function, purpose)


class Lookup:
    def __init__(self, this: Compilation, surroundings: dict[str, str]) -> None:
        self._this, self._settings = this, surroundings
        self._misses = [Mismatch("its stored code could not be loaded", -100, Cure.RunAgain)]
        #: The imports that checking has made in the tracer's place.
        self.imports: list[Import] = []
        self.constants = Constants()
        self.suspect: Suspect | None = None
        self.reserve = _successors.Reserve()

    @property
    def miss(self) -> Mismatch:
        return max(self._misses, key=lambda it: (it.nearness, str(it)))

    def load(self) -> Any:
        """What Dynamo's compile would return, or `None`."""
        for function, cache, name in self._candidates():
            try:
                return self._load(function, cache, name)
            except NoCode as miss:
                self._misses.append(Mismatch(miss.args[0], 1 << 30, Cure.CheckStores))
            except Mismatch as miss:
                # Its traceback would keep the call's inputs alive.
                self._misses.append(Mismatch(str(miss), miss.nearness, miss.cure))
        return None

    def _candidates(self) -> Iterator[tuple[CodeId, Cache, str]]:
        for function in self._this.trace.records:
            for has_rank in (True, False) if settings.rank() is not None else (False,):
                cache = cache_of(self._this, function, has_rank=has_rank)
                try:
                    yield from ((function, cache, name) for name in cache.find())
                except NoCode as miss:
                    self._misses.append(self._absence(*miss.args))

    def _absence(self, reason: str, kind: int) -> Mismatch:
        if kind != _NOTHING_STORED:
            cure = Cure.KeepAlike if kind == _OTHER_HOST else Cure.CheckStores
            return Mismatch(reason, kind - 50, cure)
        was_edited = self._this.attempt.was_edited()
        reason = f"{self._this.title} was edited" if was_edited else "nothing was stored for it yet"
        return Mismatch(reason, -50, Cure.RunAgain)

    def _load(self, function: CodeId, cache: Cache, name: str) -> Any:
        this = self._this
        if this.call.is_at_limit and not _successors.is_retired(name):
            raise Mismatch("it has reached the recompile limit", 0, Cure.Unknown)
        if name not in _contents:
            if sum(map(len, _contents.values())) > _MOST_REMEMBERED_BYTES:
                _contents.clear()
            _contents[name] = cache.load(name)
        try:
            candidate = Candidate(this.call, _contents[name], self.constants)
            body = candidate.check(self._settings, self.imports)
        except Mismatch:
            raise
        except Exception as error:
            _log.logger.debug("a stored frame could not be checked", exc_info=True)
            _note_failure(cache, name)
            raise Mismatch("something that its stored code names is gone", 1) from error
        candidate.check_symbols(body, this)
        if this.settings.verifies_code:
            if not candidate.passes_guards(body):
                raise Mismatch(FAILS_A_GUARD, 1 << 20, Cure.RunAgain)
            self.suspect = Suspect(candidate.packed.outline(), lambda: cache.discard(name))
            this.trace.repeated_answers = self.suspect.outline.answers
            cache.keep(name, generality(body))
            return None
        this.attempt.set_caller_guarded(body.is_caller_guarded)
        site, hint = candidate.head.site, candidate.head.hint
        hint = hint if this.settings.gives_hints else None

        def install(may_retire: bool = True) -> Any:
            retire = (lambda: _successors.retire(name)) if may_retire else None
            this.attempt.set_caller_guarded(body.is_caller_guarded)
            try:
                result = candidate.install(body, this, function, retire)
            except (Mismatch, NoCode):
                raise
            except Exception:
                _note_failure(cache, name)
                raise
            cache.keep(name, generality(body))
            return result

        reason = _successors.FOR_A_TRIAL if _successors.is_retired(name) else None
        if site and not (reason or this.wants_same_results or _successors.is_kept(name)):
            reason = this.attempt.outdates(site, hint)
        if reason:
            self.reserve.add(name, install)
            raise Mismatch(reason, 1 << 29, Cure.RunAgain)
        return install()


def _note_failure(cache: Cache, name: str) -> None:
    _contents.pop(name, None)
    cache.note_failure(name, is_at_fault=False)
