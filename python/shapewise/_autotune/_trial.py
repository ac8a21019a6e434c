"""What the tuner asks of one call: to prune, run and time configs on copies of its arguments."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._native import Elements, Workers, copies_to_rotate
from . import _answers, _random_state, _timers
from ._arrays import Seeded, library_of
from ._call import accelerator
from ._copies import Copier, Memory
from ._nesting import leaves

if TYPE_CHECKING:
    from ._tuned import Tuned

# These mean that the code is wrong whatever the config. Any other exception costs one config.
_PROGRAMMING_ERRORS = (TypeError, NameError, AttributeError, ImportError, SyntaxError)
_Run = Callable[[dict[str, Any]], Any]


class CannotTryError(Exception):
    """Nothing can be run on this call's arguments, through no fault of any config."""


class Trial:
    def __init__(
        self, owner: "Tuned", named: dict[str, Any], positional: int, launch: Callable[..., Any]
    ) -> None:
        self.named, self.positional = named, positional
        self._owner, self._recipe, self._launch = owner, owner._recipe, launch
        self._rewind: Callable[[], None] | None = None
        # The spans that some config writes to, which must be restored after each timed call.
        self._written: set[int] = set()
        self._rotation: list[Memory] = []
        self._calls = 0
        self._replays: dict[int, _timers.Call] = {}
        self._unchanged: dict[str, Elements] = {}
        self._has_probed = False

    def close(self) -> None:
        if self._rewind is not None:
            self._rewind()

    def prune(self) -> list[int]:
        configs, callback = self._recipe.configs, self._recipe.early_prune
        if callback is None:
            return list(range(len(configs)))
        kwargs = self._owner._parameters.spread(self.named, self.positional)[1]
        kept = callback(list(configs), dict(self.named), **kwargs)
        if kept is None or any(config not in configs for config in (kept := list(kept))):
            raise ValueError(f"early_config_prune: it returned {kept!r}, not some of the configs")
        return [configs.index(config) for config in kept]

    def estimate(self, position: int) -> float:
        assert self._recipe.perf_model is not None
        return float(self._recipe.perf_model(**self.named, **self._recipe.keywords[position]))

    def job(self, position: int) -> tuple[Workers, bytes] | None:
        return self._owner._job(self, position)

    def excuse(self, error: BaseException) -> str | None:
        """Why a config failed, or `None` if the exception is to propagate."""
        if isinstance(error, Exception) and not isinstance(error, (CannotTryError, *_PROGRAMMING_ERRORS)):
            return describe(error)
        return None

    def reference(self) -> list[Elements] | None:
        reference = self._recipe.reference
        if reference is None or not self._recipe.checks:
            return None

        def run(named: dict[str, Any]) -> Any:
            args, kwargs = self._owner._parameters.spread(named, self.positional)
            return reference(*args, **self._owner._reference_keywords(kwargs))

        return self._answer(run)

    def output(self, position: int) -> list[Elements]:
        return self._answer(lambda named: self._hooked(position, named, lambda call: call()))

    def time(self, position: int) -> int:
        timer = self._timer
        if self._recipe.use_cuda_graph and isinstance(timer, _timers.CudaTimer):
            return self._time_by_replay(position, timer)
        rotation = self._copies(copies_to_rotate(self._copier.size, timer.cache_bytes))
        memory = rotation[self._calls % len(rotation)]
        self._calls += 1
        try:
            return int(self._hooked(position, self._copier.arguments(memory), timer.nanos))
        finally:
            # Restoring it now, and not before its next turn, lets it leave the cache meanwhile.
            self._restore(memory, self._written)

    def _time_by_replay(self, position: int, timer: _timers.CudaTimer) -> int:
        rotation = self._copies(copies_to_rotate(self._copier.size, timer.cache_bytes))
        if position not in self._replays:
            every = map(self._copier.arguments, rotation)
            calls = [self._hooked(position, named, lambda call: call) for named in every]
            self._replays[position] = timer.capture(calls)
        nanos = timer.nanos(self._replays[position]) // len(rotation)
        for memory in rotation:
            self._restore(memory, self._written)
        return nanos

    def _hooked(
        self, position: int, named: dict[str, Any], run: Callable[[_timers.Call], Any]
    ) -> Any:
        """Hands `run` the call of one config, between the hooks."""
        recipe, keywords = self._recipe, self._recipe.keywords[position]
        everything = {**named, **keywords}
        for hook in (getattr(recipe.configs[position], "pre_hook", None), recipe.pre_hook):
            if hook is not None:
                hook(everything)
        args, kwargs = self._owner._parameters.spread(named, self.positional)
        failure = None
        try:
            return run(functools.partial(self._launch, *args, **kwargs, **keywords))
        except Exception as error:
            failure = error
            raise
        finally:
            if recipe.post_hook is not None:
                recipe.post_hook(everything, exception=failure)

    def _answer(self, run: _Run) -> list[Elements]:
        answer, changed, has_result = self._run_once(run)
        if self._recipe.checks and not self._has_probed:
            self._has_probed = True
            # An output that already holds the answer, or inputs of zeros, would hide any mistake.
            is_blank = not any(self._source[at].any() for at in self._floats() - changed)
            if ((not changed and not has_result) or is_blank) and self._seed_inputs(run):
                answer = self._run_once(run)[0]
        return answer

    def _run_once(self, run: _Run) -> tuple[list[Elements], set[int], bool]:
        """The answer, the spans that changed, and whether anything was returned."""
        memory = self._copies(1)[0]
        origins: dict[int, int] = {}
        named = self._copier.arguments(memory, origins)
        changed = set(range(len(memory)))
        self.close()
        try:
            result = run(named)
            self._timer.wait()
            changed = self._copier.changed(memory, self._source)
            self._written |= changed
            found = leaves(result if self._owner._has_result else None, "the result")
            # A returned argument is compared as an argument.
            returned = [one for one in found if one[1] is not None and id(one[1]) not in origins]
            answer = self._parts(named, origins, changed, returned) if self._recipe.checks else []
            return answer, changed, bool(returned)
        finally:
            self._restore(memory, changed)

    def _parts(
        self,
        named: dict[str, Any],
        origins: dict[int, int],
        changed: set[int],
        found: list[tuple[str, Any]],
    ) -> list[Elements]:
        found = list(found)
        for name, value in named.items():
            is_checked = self._recipe.checked is None or name in self._recipe.checked
            for path, leaf in leaves(value, name) if is_checked else ():
                if id(leaf) in origins and origins[id(leaf)] not in changed and leaf.ndim > 0:
                    if path not in self._unchanged:
                        self._unchanged[path] = _answers.array_part(path, leaf)
                    leaf = self._unchanged[path]
                found.append((path, leaf))
        elements = {span.library.element(one) for span in self._copier.spans for one in span.arrays}
        return _answers.parts(found) + [_answers.precision(element) for element in elements]

    def _floats(self) -> set[int]:
        """The spans of floats alone. Integers may be indices, so they are never made up."""
        return {
            at
            for at, span in enumerate(self._copier.spans)
            if all(span.library.element(one) in _SEEDABLE for one in span.arrays)
        }

    def _seed_inputs(self, run: _Run) -> bool:
        """Replaces the floats that `run` reads with seeded ones, if it can run on those."""
        floats, before = self._floats(), self._source
        if not floats:
            return False
        source, seeded = self._allocate(before), Seeded()
        for at in floats:
            library, like = self._copier.spans[at].library, self._copier.spans[at].arrays[0]
            count, device = len(source[at]) // like.itemsize, getattr(like, "device", None)
            values = seeded.make(library, count, library.element(like), device)
            source[at][: values.nbytes] = values.view(library.module.uint8)
        try:
            self._start_from(source)
            outputs = self._run_once(run)[1]
        except Exception:
            self._start_from(before)
            return False
        # An accumulator keeps the caller's values, unless the kernel has no other input.
        if floats - outputs:
            source = [before[at] if at in outputs else raw for at, raw in enumerate(source)]
        self._start_from(source)
        return True

    def _start_from(self, source: Memory) -> None:
        self._source = source
        self._rotation.clear()
        self._unchanged.clear()

    @functools.cached_property
    def _timer(self) -> _timers.CpuTimer:
        return _timers.timer_for(accelerator(self.named))

    @functools.cached_property
    def _copier(self) -> Copier:
        device = accelerator(self.named)
        if _timers.is_capturing(device):
            raise CannotTryError("a CUDA graph is being captured")
        self._rewind = _random_state.remember(device)
        try:
            copier = Copier(self.named, self._recipe.restore_value)
            copier.arguments(copier.original)
        except Exception as error:
            raise CannotTryError(f"its arguments cannot be copied ({describe(error)})") from error
        return copier

    @functools.cached_property
    def _source(self) -> Memory:
        """What every run starts from."""
        if not self._recipe.reset_to_zero:
            return self._copier.original
        source = self._allocate(self._copier.original)
        named = self._copier.arguments(source)
        for name in self._recipe.reset_to_zero:
            for _, leaf in leaves(named.get(name), name):
                if library := library_of(leaf):
                    (leaf.detach() if library.name == "torch" else leaf)[...] = 0
        return source

    def _copies(self, count: int) -> list[Memory]:
        while len(self._rotation) < count:
            self._rotation.append(self._allocate(self._source))
        return self._rotation

    def _allocate(self, source: Memory) -> Memory:
        try:
            return self._copier.duplicate(source)
        except (MemoryError, RuntimeError) as error:
            raise CannotTryError(f"there is no room to copy its arguments ({describe(error)})") from error

    def _restore(self, memory: Memory, spans: set[int]) -> None:
        for at in spans:
            memory[at][:] = self._source[at]


_SEEDABLE = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


def describe(error: BaseException) -> str:
    """The exception, with the one at the root of it."""
    root = error
    while root.__cause__ is not None and root.__cause__ is not error:
        root = root.__cause__
    texts = [f"{type(one).__name__}: {one}".removesuffix(": ") for one in (error, root)]
    return texts[0] if root is error or str(root) in texts[0] else "\n".join(texts)
