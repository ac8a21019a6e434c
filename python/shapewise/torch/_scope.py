"""One trace of one frame, and the session's record of what it observes."""

import weakref
from collections.abc import Callable
from typing import Any

from .. import _log
from .._native import CodeId, Compile, Session
from . import _identity
from ._internals import dynamo


def give_up(subject: str, error: Exception) -> None:
    message = f"{subject} is left to PyTorch and not stored: {type(error).__name__}: {error}"
    _log.warn_once(message, kind="left to PyTorch")


class Scope:
    def __init__(self, frame: dynamo.Frame, open_session: Callable[[], Session]) -> None:
        self.code = frame.code
        self._translator: Callable[[], Any] = lambda: None
        self.is_automatic = True
        self.function: CodeId | None = None
        # The records that the compile may turn out to belong to.
        self.records: tuple[CodeId, ...] = ()
        self.session: Session | None = None
        self.compile: Compile | None = None
        try:
            self._caller = _identity.caller_of(frame)
            own, shared = _identity.code_ids(frame, self._caller)
            self.records = (own, shared) if self._caller.holders else (own,)
            self.session = open_session()
            if self._caller.holders:
                self.compile = self.session._compile_called(own, shared)
            else:
                self.compile = self.session.compile(own)
            self.function = self.compile._function()
        except Exception as error:
            give_up(self.code.co_name, error)

    @property
    def translator(self) -> Any:
        """Dynamo makes a new one each time it restarts."""
        return self._translator()

    def follow(self, translator: Any, *, has_known_end: bool = True) -> None:
        """A translator holds the call's inputs, so it is not kept alive past the trace's end."""
        self._translator = (lambda: translator) if has_known_end else weakref.ref(translator)

    def read_guards(self) -> None:
        """Tells the session whether tracing has left a guard on the caller. By the time that a
        compile returns, Dynamo has cleared the guards."""
        try:
            if self.compile is not None and self.compile._is_caller_open():
                is_guarded = dynamo.guards_any(self.translator, self._caller.holders)
                self.compile._set_caller_guarded(is_guarded)
                self.function = self.compile._function()
        except Exception as error:
            give_up(self.code.co_name, error)
