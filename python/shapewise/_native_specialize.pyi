from collections.abc import Callable, Sequence
from typing import Any, Literal

from typing_extensions import Self, disjoint_base

from ._native import CodeId, Session

def save_traffic(session: Session) -> None: ...
def restart_traffic(session: Session) -> None: ...

@disjoint_base
class Dispatcher:
    def __new__(
        cls,
        session: Session,
        function: CodeId,
        generic: Callable[..., Any],
        *,
        fingerprint: str,
        dimensions: Sequence[str],
        probes: Sequence[tuple[int, Callable[[Any], Any] | None]],
        environment: str,
        operations: int,
        compile_nanos: int,
        hot_after: int | None,
        forbids_trials: bool,
        is_on_device: bool,
        may_recompute: Callable[[], object] | None,
    ) -> Self: ...
    def __call__(self, *arguments: Any) -> Any: ...
    def step(
        self, shape: Sequence[int], is_pinned: bool, has_peers: bool
    ) -> tuple[Literal["run", "time", "compile", "compile winner"], int]: ...
    def code(self, arm: int) -> Callable[..., Any]: ...
    def record(self, shape: Sequence[int], nanos: int) -> None: ...
    def compiled(
        self, shape: Sequence[int], variant: Callable[..., Any], compile_nanos: int
    ) -> None: ...
    def failed(self, shape: Sequence[int], compile_nanos: int, may_pass: bool) -> None: ...
    def sample(self, shape: Sequence[int], arm: int, nanos: int) -> str | None: ...
    def conclude(self) -> list[str]: ...
    def drop_losers(self) -> None: ...
