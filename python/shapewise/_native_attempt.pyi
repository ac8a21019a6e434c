from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol, final, type_check_only

from ._native import CodeId, FrameStateSizeEntry, Session

@final
class CauseKind:
    Size: ClassVar[CauseKind]
    SizeZeroOrOne: ClassVar[CauseKind]
    Stride: ClassVar[CauseKind]
    Rank: ClassVar[CauseKind]
    Dtype: ClassVar[CauseKind]
    Device: ClassVar[CauseKind]
    Grad: ClassVar[CauseKind]
    Number: ClassVar[CauseKind]
    Value: ClassVar[CauseKind]
    Structure: ClassVar[CauseKind]
    Other: ClassVar[CauseKind]

@final
class Detail:
    Plain: ClassVar[Detail]
    Constant: ClassVar[Detail]
    Float: ClassVar[Detail]
    Switch: ClassVar[Detail]
    Class: ClassVar[Detail]
    Identity: ClassVar[Detail]
    Alias: ClassVar[Detail]
    FromTensor: ClassVar[Detail]
    Filled: ClassVar[Detail]
    Hook: ClassVar[Detail]
    Inference: ClassVar[Detail]
    Global: ClassVar[Detail]

@final
class Stage:
    Tracing: ClassVar[Stage]
    Backend: ClassVar[Stage]
    BackendInLockstep: ClassVar[Stage]

@final
class Outcome:
    Failed: ClassVar[Outcome]
    FailedToEager: ClassVar[Outcome]
    Limit: ClassVar[Outcome]
    LimitError: ClassVar[Outcome]
    GivenUp: ClassVar[Outcome]

@final
class BuildState:
    Built: ClassVar[BuildState]
    Dropped: ClassVar[BuildState]
    InCaller: ClassVar[BuildState]
    Failed: ClassVar[BuildState]
    Unfinished: ClassVar[BuildState]

@final
class CodeEvent:
    Loaded: ClassVar[CodeEvent]
    Carried: ClassVar[CodeEvent]
    Awaited: ClassVar[CodeEvent]
    Unstored: ClassVar[CodeEvent]
    Verified: ClassVar[CodeEvent]
    Differed: ClassVar[CodeEvent]
    Unverified: ClassVar[CodeEvent]
    Missed: ClassVar[CodeEvent]

@final
class Cure:
    RunAgain: ClassVar[Cure]
    KeepAlike: ClassVar[Cure]
    CheckStores: ClassVar[Cure]
    MoveOut: ClassVar[Cure]
    UseInductor: ClassVar[Cure]
    UseRelease: ClassVar[Cure]
    UseNoGrad: ClassVar[Cure]
    UseOperator: ClassVar[Cure]
    ReadOnce: ClassVar[Cure]
    ImportEarly: ClassVar[Cure]
    NamePass: ClassVar[Cure]
    UseHooks: ClassVar[Cure]
    TurnOff: ClassVar[Cure]
    Unknown: ClassVar[Cure]

@final
class Retry:
    No: ClassVar[Retry]
    Unchanged: ClassVar[Retry]
    WithLess: ClassVar[Retry]
    WithoutRemedy: ClassVar[Retry]

@final
class Origin:
    Program: ClassVar[Origin]
    Process: ClassVar[Origin]
    Shapewise: ClassVar[Origin]

@type_check_only
class _Site(Protocol):
    @property
    def fingerprint(self) -> str: ...
    @property
    def names(self) -> Sequence[str]: ...
    @property
    def follows(self) -> Mapping[tuple[str, int | None], Sequence[int]]: ...

@final
class Miss:
    def __new__(
        cls,
        *,
        graph: int,
        guards_passed: int,
        kind: CauseKind,
        detail: Detail,
        source: str,
        dimension: int | None,
        before: str,
        after: str,
        line: tuple[str, int] | None,
        is_of_instance: bool,
    ) -> Miss: ...

@final
class Frame:
    def __new__(
        cls,
        *,
        code: int,
        graph: int,
        instance: int,
        freed: list[int],
        misses: list[Miss],
        titles: tuple[str, str],
        wrapped_place: str,
        is_automatic: bool,
        may_use_symbols: bool,
        may_use_integer_symbols: bool,
        graphs_checked: int,
        must_compile: bool,
        graphs_left: int,
        limit: int | None,
        lockstep_setting: str | None,
        is_evidence: bool,
        forbids_expiry: bool,
    ) -> Frame: ...

@final
class Symbol:
    def __new__(cls, *, source: str, dimension: int | None, pinned_at: str | None) -> Symbol: ...
    @property
    def source(self) -> str: ...
    @property
    def dimension(self) -> int | None: ...
    @property
    def pinned_at(self) -> str | None: ...

@final
class UnlistedUse:
    def __new__(
        cls, *, source: str, dimension: int | None, line: str, is_for_all_values: bool
    ) -> UnlistedUse: ...

@final
class Failure:
    def __new__(cls, *, outcome: Outcome, error: str) -> Failure: ...

@final
class Report:
    def __new__(
        cls,
        *,
        graphs: int,
        code: list[tuple[CodeEvent, str, Cure]],
        uncompiled: tuple[str, str] | None,
        site: _Site | None,
        work: tuple[int, int] | None,
    ) -> Report: ...

@final
class Remedied:
    @property
    def sources(self) -> list[str]: ...
    @property
    def is_past_limit(self) -> bool: ...

@final
class Attempt:
    def __new__(cls, session: Session, own: CodeId, shared: CodeId | None = None) -> Attempt: ...
    @property
    def function(self) -> CodeId: ...
    def begin(self, frame: Frame) -> None: ...
    def observe(self, source: str, entry: FrameStateSizeEntry) -> None: ...
    def observe_constant(self, source: str, entry: FrameStateSizeEntry) -> bool: ...
    def set_caller_guarded(self, is_guarded: bool) -> None: ...
    def origin(self, source: str, dimension: int | None) -> Origin: ...
    def pin(self, uses: list[UnlistedUse] | None) -> bool: ...
    def uncounted_graphs(self, graphs: int) -> int: ...
    def remedied(self) -> Remedied: ...
    def watch(self, graph: object, positions: list[int]) -> object: ...
    def hint(self, site: _Site, call: list[int], is_frozen: bool) -> list[int] | None: ...
    def outdates(self, site: _Site, hint: list[int] | None) -> str | None: ...
    def traced(self, symbols: list[Symbol] | None, is_whole: bool) -> Retry: ...
    def failed(self, stage: Stage) -> Retry: ...
    def give_up(self, failure: Failure, report: Report) -> None: ...
    def was_edited(self) -> bool: ...
    def has_failed_extra(self, name: str) -> bool: ...
    def note_failed_extra(self, name: str) -> None: ...
    def succeeded(self, report: Report) -> None: ...
    def keep(self) -> None: ...
    def abandon(self) -> None: ...
