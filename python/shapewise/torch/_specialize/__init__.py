"""The `shapewise` backend of `torch.compile`: Inductor, with static variants for hot shapes.

PyTorch imports this module when a program names the backend, which is before it traces anything.
So the import also installs the adapter.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ... import _log
from ..._native import Error
from .. import install


class _Backend:
    __name__ = compiler_name = "shapewise"

    def __call__(
        self,
        graph: Any,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        name: str | None = None,
        **keywords: Any,
    ) -> Callable[..., Any]:
        from .._internals.backend import Inductor

        return _compile(graph, inputs, Inductor.of(mode, options, name, **keywords))

    def reset(self) -> None:
        from .._internals.backend import reset_inductor

        reset_inductor()


def replace_inductor() -> None:
    """What `shapewise run --specialize` does."""
    from .._internals.backend import intercept_inductor

    intercept_inductor(_compile)


def _compile(graph: Any, inputs: Sequence[Any], inductor: Any) -> Callable[..., Any]:
    from ._dispatch import compile_with_variants

    return compile_with_variants(graph, inputs, inductor)


backend = _Backend()

try:
    install()
except Error as error:
    _log.warn_once(f"{error}; the shapewise backend is plain Inductor")
