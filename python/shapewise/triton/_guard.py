"""What a launch returns: Triton's compiled kernel, behind a check of what it assumes."""

from collections.abc import Callable, Sequence
from typing import Any

from . import _internals


class Guarded:
    """Programs keep the compiled kernel and launch it themselves, with any integers.

    `refit` takes all the arguments of such a launch, and gives a compiled kernel that suits them.
    """

    def __init__(
        self,
        compiled: Any,
        names: Sequence[str],
        facts: _internals.Facts,
        refit: Callable[[Sequence[Any]], Any],
    ) -> None:
        self._compiled, self._count, self._refit = compiled, len(names), refit
        self._facts = [(at, *facts[name]) for at, name in enumerate(names) if name in facts]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._compiled)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_compiled"), name)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return lambda *values, **options: self._suiting(values)[grid](*values, **options)

    @property
    def run(self) -> Callable[..., Any]:
        """Reading it loads the kernel onto the GPU and sets `function`, as it does in Triton."""
        _ = self._compiled.run
        return self._run_suiting

    def _run_suiting(self, *arguments: Any) -> Any:
        compiled = self._suiting(arguments[_internals.LAUNCHER_ARGUMENTS :])
        if compiled is not self._compiled:
            arguments = _internals.redirected(arguments, compiled)
        return compiled.run(*arguments)

    def _suiting(self, values: Sequence[Any]) -> Any:
        # Triton reports a wrong count itself.
        holds = len(values) != self._count or all(
            values[at] % multiple == 0 if constant is None else values[at] == constant
            for at, constant, multiple in self._facts
        )
        return self._compiled if holds else self._refit(values)
