"""A function that `shapewise.autotune` has decorated."""

import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from .. import _autosave, _log, _process
from .._native import Error, Sweep, Tuner, TuningKey, Workers
from ._arrays import Seeded
from ._call import Parameters
from ._failures import CannotTryError
from ._recipe import Recipe
from ._source import source_of
from ._trial import Trial

_ANYTHING = inspect.signature(lambda *args, **kwargs: None)
_MOST_UNTRIED = 4096
_untraced: Any = None


class Tuned:
    """Call it as you would the function, without the keywords that the configs set.

    Attributes:
        fn: The function itself.
        configs: The configs, as given.
        best_config: The config of the last call.
    """

    _has_result = True

    def __init__(self, function: Any, recipe: Recipe) -> None:
        if not callable(function):
            raise ValueError(f"autotune: {function!r} cannot be called")
        lazy = (
            inspect.isgeneratorfunction,
            inspect.iscoroutinefunction,
            inspect.isasyncgenfunction,
        )
        if any(is_lazy(function) for is_lazy in lazy):
            raise ValueError(
                f"autotune: {function!r} returns before its work is done, so it cannot be timed"
            )
        self._wrap(function, function, recipe, exact=(), open_ended=False)

    def _wrap(
        self, wrapped: Any, plain: Any, recipe: Recipe, exact: Collection[str], open_ended: bool
    ) -> None:
        """`plain` is the Python function within `wrapped`, which has the name and parameters."""
        functools.update_wrapper(self, plain, updated=())
        named = plain if hasattr(plain, "__qualname__") else type(plain)
        self._name = f"{named.__module__}.{named.__qualname__}".replace("__mp_main__", "__main__")
        try:
            signature = inspect.signature(plain)
        except ValueError:
            signature = _ANYTHING
        recipe.check_against(named.__qualname__, signature, open_ended)
        self.fn, self.configs = wrapped, recipe.configs
        self.best_config: Any = None
        self._recipe = recipe
        self._parameters = Parameters(signature, recipe.key, exact)
        self._tuner: Tuner | None = None
        # For each key on whose arguments nothing could be tried: its calls, and its config.
        self._untried: dict[TuningKey, tuple[int, int]] = {}
        self._ahead = threading.local()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.fn, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(vars(self).get("__qualname__", self._name))

    def __repr__(self) -> str:
        return f"<autotuned {self._name} with {len(self.configs)} configs>"

    @property
    def sweeps(self) -> list[Sweep]:
        """The sweeps that this process has run, oldest first."""
        return self._tuner.sweeps() if self._tuner else []

    def tune_ahead(
        self, call: Callable[..., object], shapes: Iterable[Mapping[str, Any]] | None = None
    ) -> list[Sweep]:
        """Tunes before the job runs, and returns the sweeps that this took.

        `call(seeded, **sizes)` is called for each hot shape and bucket of the job's stored traffic,
        or for each of `shapes`, and must call this function. `sizes` holds the integers of the key
        and the shapes of its arrays, and `seeded(shape, dtype, device=None)` makes an array.
        These calls do not count as traffic.
        """
        tuner = self._open()
        earlier = len(tuner.sweeps())
        self._ahead.is_on = True
        try:
            for sizes in map(_by_argument, tuner.planned()) if shapes is None else shapes:
                call(Seeded(), **sizes)
        finally:
            self._ahead.is_on = False
        return tuner.sweeps()[earlier:]

    def _run(
        self, launch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # Within `torch.compile`, the tuner and its trials must not be traced and compiled too.
        if "torch._dynamo" in sys.modules:
            keywords = (_untraced or _make_untraced())(self, launch, args, kwargs)
        else:
            keywords = self._select(launch, args, kwargs)
        return launch(*args, **kwargs, **keywords)

    def _select(
        self, launch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """The keywords of the config for this call."""
        named = self._name_arguments(args, kwargs)
        tuner = self._tuner or self._open()
        key = self._parameters.key(named, self._compiler())
        is_ahead = getattr(self._ahead, "is_on", False)
        position = None if is_ahead else tuner.known(key)
        if position is None:
            position = self._choose(tuner, key, Trial(self, named, len(args), launch), is_ahead)
        config, keywords = self._recipe.configs[position], self._recipe.keywords[position]
        self.best_config = config
        if (hook := getattr(config, "pre_hook", None)) is not None:
            hook({**named, **keywords})
        return keywords

    def _name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = self._parameters.name(args, kwargs)
        if not self._recipe.tuned_names.isdisjoint(named):
            clash = ", ".join(sorted(self._recipe.tuned_names.intersection(named)))
            raise ValueError(
                f"{self._name}: {clash} is set by the configs, so a call cannot pass it"
            )
        return named

    def _choose(self, tuner: Tuner, key: TuningKey, trial: Trial, is_ahead: bool) -> int:
        calls, position = self._untried.pop(key, (0, 0))
        # Finding out again may be slow, so it is done only when the count of calls has doubled.
        if calls & (calls - 1) and not is_ahead:
            self._untried[key] = calls + 1, position
            return position
        try:
            position = (tuner.tune_ahead if is_ahead else tuner.choose)(key, trial)
        except (CannotTryError, Error) as error:
            # A config that lacked memory beside the copies may have enough without them.
            if isinstance(error, Error) and not trial.starved:
                raise
            if (earlier := tuner.keep_last_choice(key)) is not None:
                return earlier
            usable, cause = trial.prune(), str(error)
            if isinstance(error, Error):
                usable = [one for one in usable if one in trial.starved]
                cause = "its trials ran out of memory"
            message = f"{self._name} runs with its first config, since {cause}"
            _log.warn_once(message, kind=f"untuned {self._name}")
            if len(self._untried) >= _MOST_UNTRIED:
                self._untried.clear()
            self._untried[key] = calls + 1, (position := next(iter(usable), 0))
            return position
        finally:
            trial.close()
        for warning in tuner.take_warnings():
            _log.logger.warning("%s", warning)
        _process.publish()
        return position

    def _open(self) -> Tuner:
        # Not when decorating: the job may not be named yet, nor the functions that this one calls.
        session = _process.session()
        if self._tuner is None:
            labels, settings = self._recipe.labels, self._recipe.settings
            tuner = Tuner(session, self._name, self._source(), labels, settings)
            with _process.saving():
                self._tuner = self._tuner or tuner
                _autosave.keep_saving(session)
        return self._tuner

    def _source(self) -> str:
        return source_of(self.fn)

    def _compiler(self) -> str:
        """Empty where Python and the array library are all the compiler there is."""
        return ""

    def _job(self, trial: Trial, position: int) -> tuple[Workers, bytes] | None:
        """Who can compile a config ahead, and what to ask them."""
        return None

    def _hidden_elements(self, result: Any) -> set[str]:
        """Types as coarse as the arithmetic that gave `result`, if no argument shows it."""
        return set()

    def _reference_keywords(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return kwargs


def _make_untraced() -> Any:
    global _untraced
    _untraced = sys.modules["torch"].compiler.disable(Tuned._select)
    return _untraced


def _by_argument(sizes: list[tuple[str, int]]) -> dict[str, Any]:
    """Gathers `x[0]` and `x[1]` into the tuple `x`, and `x[a]` into a dict, at any depth."""
    members: dict[str, list[tuple[str, int]]] = {}
    result: dict[str, Any] = {}
    for name, size in sizes:
        head, bracket, rest = name.partition("[")
        if bracket:
            members.setdefault(head, []).append((rest.replace("]", "", 1), size))
        else:
            result[head] = size
    for head, inner in members.items():
        items = _by_argument(inner)
        is_sequence = all(map(str.isdecimal, items))
        result[head] = tuple(items[at] for at in sorted(items, key=int)) if is_sequence else items
    return result
