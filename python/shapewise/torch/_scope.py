"""One compile of one frame, and the record that its observations belong to.

Callers of one piece of code have records of their own, unless the compiled code has no guard on
them: Dynamo then uses it for all, and so they share a record. That is known only after tracing.
"""

import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from .. import _log
from .._native import CodeId, Compile, Session
from . import _identity
from ._internals import dynamo

Translate = Callable[[Compile, str, Any], Any]

# Whether any compile of this code has had a guard on its caller.
_depends_on_caller: "weakref.WeakKeyDictionary[CodeType, bool]" = weakref.WeakKeyDictionary()


def start_afresh() -> None:
    _depends_on_caller.clear()


def give_up(subject: str, error: Exception) -> None:
    message = f"{subject} is left to PyTorch and not stored: {type(error).__name__}: {error}"
    _log.warn_once(message, kind="left to PyTorch")


class Scope:
    def __init__(self, frame: dynamo.Frame, open_session: Callable[[], Session]) -> None:
        self._frame = frame
        self.code = frame.code
        # Dynamo makes a new translator each time it restarts.
        self.translator: Any = None
        self.is_automatic = True
        self.function: CodeId | None = None
        self._traced: CodeId | None = None
        self.session: Session | None = None
        self.compile: Compile | None = None
        # Kept while the observations may yet have to move to another record.
        self.observed: list[tuple[str, Any]] | None = None
        try:
            self._caller = _identity.caller_of(frame)
            depends = _depends_on_caller.get(self.code)
            if self._caller.holders and not depends:
                self.observed = []
            self.function = self._function(is_shared=depends is False)
            self.session = open_session()
            self.compile = self.session.compile(self.function)
        except Exception as error:
            give_up(self.code.co_name, error)

    def traced_function(self) -> CodeId | None:
        """The function's record, going by the guards that tracing has left."""
        if not self.observed:
            return self.function
        depends = dynamo.guards_any(self.translator, self._caller.holders)
        _depends_on_caller[self.code] = depends
        return self._function(is_shared=not depends)

    def read_guards(self) -> None:
        """Must follow a compile's success. By its return, Dynamo has cleared the guards."""
        try:
            self._traced = self.traced_function()
        except Exception as error:
            give_up(self.code.co_name, error)

    def settle_caller(self, translate: Translate) -> None:
        """Moves the observations to the record that they turn out to belong to."""
        try:
            function = self._traced
            if function and function != self.function and self.session and self.compile:
                self.compile._abandon()
                self.function, self.compile = function, self.session.compile(function)
                for source, entry in self.observed or ():
                    translate(self.compile, source, entry)
        except Exception as error:
            give_up(self.code.co_name, error)

    def _function(self, *, is_shared: bool) -> CodeId:
        return _identity.code_id(self._frame, _identity.Caller() if is_shared else self._caller)
