"""Applies the table of patches, a feature at a time, and keeps our errors from the program."""

import contextlib
import enum
import functools
import inspect
import pkgutil
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ... import _log

OLDEST_READ, NEWEST_READ = 8, 16
_ADAPTER = __name__.rsplit(".", 2)[0]


class Feature(enum.Enum):
    """A set of patches that go in together. The value is its name in messages."""

    PROFILE = "the profile"
    SYMBOLS = "starting dynamic from the profile"
    GRAPH_COUNT = "counting the pieces of a split graph"
    BACKWARD_TIME = "timing the compiles of backward passes"
    CHECKPOINTS = "reporting checkpoints that run uncompiled"
    ARTIFACTS = "carrying the profile in cache artifacts"
    JOB_FOR_ALL_THREADS = "sharing the job id between threads"
    GRAPH_FOR_ALL_THREADS = "sharing a new graph with the threads that waited"
    RETAINED_GRAPHS = "retain_graph=True after an early backward compile"
    INTEGERS = "the remedy for module integers"
    WEIGHTS = "the remedy for weights"
    ALLOWANCE = "the allowance past the recompile limit"
    LOOKUP = "passing over the graphs of other modules"
    CALLS = "recording the inputs of calls"
    HINTS = "tuning for the traffic's sizes"
    VARIANTS = "compiling variants for hot shapes"
    SPECIALIZE = "--specialize"
    STORED_GRAPHS = "storing what Inductor builds"
    STORED_LIBRARIES = "loading stored C++ libraries"
    STORED_LAUNCHERS = "loading Triton's launchers with no C compiler"
    STORED_TUNINGS = "storing Inductor's tunings of Triton kernels"
    STORED_FRAMES = "loading stored code without tracing"
    FAST_START = "starting without Inductor's imports"
    BACKGROUND = "--background"
    WHOLE_FILES = "building C++ in a worker"
    TUNED_KERNELS = "tracing tuned kernels with their stored winners"


class Releases(NamedTuple):
    """Minor numbers of PyTorch 2. With no `last`, releases that we have not read are included."""

    first: int = OLDEST_READ
    last: int | None = NEWEST_READ

    def hold_here(self) -> bool:
        release, is_final = _release()
        if self.last is None:
            return release >= (2, self.first)
        return is_final and (2, self.first) <= release <= (2, self.last)


class How(enum.Enum):
    """What a wrapper is called with, before the target's own arguments."""

    AROUND = "the original, which it may call"
    BEFORE = "nothing"
    AFTER = "the original's result"
    ADDED = "its owner; PyTorch has no such name, and the wrapper's errors are its answers"


class Patch(NamedTuple):
    feature: Feature
    releases: Releases
    # As `module:name`. The wrapper's module is one of the adapter's, and is imported only when the
    # feature goes in. With no wrapper, the feature needs the target and leaves it as it is.
    target: str
    wrapper: str | None = None
    how: How = How.AROUND


class Intended(Exception):
    """Carries an error that a wrapper means PyTorch to get, such as a request to trace again."""


_table: Sequence[Patch] = ()
# A feature that is absent has not been asked for yet.
_is_on: dict[Feature, bool] = {}
_lock = threading.RLock()


def declare(table: Sequence[Patch]) -> None:
    global _table
    _table = table


def is_on(feature: Feature) -> bool:
    return _is_on.get(feature, False)


def turn_on(feature: Feature) -> bool:
    """Applies all of a feature's patches or none, once, and says whether the feature is on."""
    if feature not in _is_on:
        with _lock:
            if feature not in _is_on:
                _is_on[feature] = _apply(feature)
    return _is_on[feature]


def obstacle_to(feature: Feature) -> str | None:
    """Why the installed PyTorch cannot have the feature, if it cannot. Nothing is patched."""
    try:
        _replacements(feature)
    except _Unavailable as unavailable:
        return str(unavailable)
    return None


def releases_of(feature: Feature) -> str:
    """`2.14 to 2.16`."""
    rows = [row.releases for row in _table if row.feature is feature]
    first, last = min(it.first for it in rows), max(it.last or NEWEST_READ for it in rows)
    return f"2.{first}" if first == last else f"2.{first} to 2.{last}"


@contextlib.contextmanager
def contained(feature: Feature) -> Iterator[None]:
    """For a feature's work inside another's patch: an error turns only this feature off."""
    try:
        yield
    except Intended:
        raise
    except Exception as error:
        _failed(feature, error)


def unpatched(function: Callable[..., Any]) -> Callable[..., Any]:
    original = getattr(function, "_shapewise_original", None)
    return function if original is None else unpatched(original)


class _Unavailable(Exception):
    pass


def _release() -> tuple[tuple[int, int], bool]:
    """The release, and whether it is a final one: no nightly, candidate or build from source."""
    major, minor, rest = str(torch.__version__).split(".", 2)
    return (int(major), int(minor)), bool(re.fullmatch(r"\d+(\+(?!git).*)?", rest))


def _rows(feature: Feature) -> list[Patch]:
    return [row for row in _table if row.feature is feature and row.releases.hold_here()]


def _apply(feature: Feature) -> bool:
    try:
        replacements = _replacements(feature)
    except _Unavailable as unavailable:
        # The manual says what the older releases lack.
        if _rows(feature) or feature is Feature.PROFILE:
            _log.warn_once(f"{feature.value} is off: {unavailable}")
        elif not Releases().hold_here():
            advice = "some features are off, which `shapewise doctor` lists"
            _log.warn_once(f"{unavailable}; {advice}")
        return False
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
    return True


def _replacements(feature: Feature) -> list[tuple[Any, str, Any]]:
    release = f"PyTorch {torch.__version__}"
    if not (rows := _rows(feature)):
        first = min(row.releases.first for row in _table if row.feature is feature)
        if _release()[0] < (2, first):
            raise _Unavailable(f"{release} is older than 2.{first}")
        raise _Unavailable(f"this Shapewise has not been checked against {release}")
    found = []
    for row in rows:
        module, _, path = row.target.partition(":")
        holder, _, name = path.rpartition(".")
        try:
            owner = pkgutil.resolve_name(f"{module}:{holder}")
            if row.wrapper is None:
                getattr(owner, name)
            elif row.how is How.ADDED:
                added = pkgutil.resolve_name(f"{_ADAPTER}.{row.wrapper}")
                found.append((owner, name, functools.partial(added, owner)))
            else:
                found.append((owner, name, _wrapped(inspect.getattr_static(owner, name), row)))
        except Exception as error:
            is_target = isinstance(error, AttributeError) and name in str(error)
            lack = f"{module}.{path}" if is_target else f"what {module}.{path} needs ({error})"
            raise _Unavailable(f"{release} lacks {lack}") from error
    return found


class Original:
    """What a wrapper calls in the target's place. It notes what came of that."""

    __slots__ = ("error_id", "function", "results")

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.results: tuple[Any, ...] = ()
        # The error itself would make a cycle with its traceback, and keep tensors alive.
        self.error_id = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.results = ()
        try:
            self.results = (self.function(*args, **kwargs),)
        except Exception as error:
            self.error_id = id(error)
            raise
        return self.results[0]


def _wrapped(target: Any, row: Patch) -> Any:
    if isinstance(target, staticmethod | classmethod):
        return type(target)(_wrapped(target.__func__, row))
    feature, wrapper = row.feature, pkgutil.resolve_name(f"{_ADAPTER}.{row.wrapper}")

    def around(*args: Any, **kwargs: Any) -> Any:
        original = Original(target)
        if _is_on.get(feature):
            try:
                return wrapper(original, *args, **kwargs)
            except Exception as error:
                if id(error) == original.error_id:
                    raise
                _failed(feature, error)
        return original.results[0] if original.results else target(*args, **kwargs)

    def before(*args: Any, **kwargs: Any) -> Any:
        if _is_on.get(feature):
            try:
                wrapper(*args, **kwargs)
            except Exception as error:
                _failed(feature, error)
        return target(*args, **kwargs)

    def after(*args: Any, **kwargs: Any) -> Any:
        result = target(*args, **kwargs)
        if _is_on.get(feature):
            try:
                wrapper(result, *args, **kwargs)
            except Exception as error:
                _failed(feature, error)
        return result

    patched = {How.AROUND: around, How.BEFORE: before, How.AFTER: after}[row.how]
    functools.update_wrapper(patched, target, updated=())
    vars(patched)["_shapewise_original"] = target
    return patched


def _failed(feature: Feature, error: Exception) -> None:
    """Turns the feature off. Its patches stay, since others may have wrapped them, and are idle."""
    if isinstance(error, Intended):
        raise error.args[0] from None
    _is_on[feature] = False
    _log.warn_of(error, f"{feature.value} failed, and is off for the rest of this process")
