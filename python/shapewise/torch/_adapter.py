"""Hands Dynamo's observations to the session, and the session's answers back."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import _log, _process
from .._native import CodeId, Compile, Session
from . import _artifacts, _trace
from ._internals import dynamo, formatting
from ._internals.dynamo import CompileCall
from ._scope import Scope, give_up

_adapter: "_Adapter | None" = None
_install_lock = threading.Lock()


def install() -> bool:
    global _adapter
    with _install_lock:
        if _adapter is None:
            if missing := dynamo.missing_hook():
                release = f"PyTorch {torch.__version__}"
                _log.warn_once(f"{release} lacks {missing}; its own PGO is left in charge")
                return False
            _adapter = _Adapter()
    return True


def session() -> Session:
    """The session for PyTorch's settings as they are now."""
    return _process.session(dynamo.settings_as_variables())


def current_function() -> CodeId | None:
    """The function that this thread has traced, and is compiling."""
    scope = _adapter.local.scope if _adapter is not None else None
    if scope is None:
        return None
    scope.read_guards()
    return scope.function


class _Local(threading.local):
    scope: Scope | None = None
    # For tracing that does not go through Dynamo's compile of a frame, such as export's.
    stray: Scope | None = None


class _Adapter:
    def __init__(self) -> None:
        self.local = _Local()
        self._translate = dynamo.vocabulary().observe
        self._answer_class = _answer_class(self._translate)
        self._stock_observe = dynamo.hook(
            observe=self._observe,
            compile_frame=self._compile_frame,
            save=self._save,
            reset=self._reset,
        )
        dynamo.hook_cache_artifacts(
            export=lambda: _artifacts.export(session()),
            load=lambda key, content: _artifacts.load(session(), key, content),
        )
        formatting.repair()
        _process.before_finish(self._keep_stray)
        self._load_in_trace = 0

    def _observe(self, translator: Any, source: str, entry: Any, **options: Any) -> Any:
        scope = self.local.scope or self.local.stray
        if scope is None or scope.translator is not translator:
            scope = self._scope_of(translator)
        if not scope.is_automatic:
            return entry
        if scope.compile is None:
            return self._stock_observe(translator, source, entry, **options)
        try:
            fields = self._translate(scope.compile, source, entry)
        except Exception as error:
            give_up(source, error)
            return self._stock_observe(translator, source, entry, **options)
        answer = object.__new__(self._answer_class)
        answer.__dict__ = {**entry.__dict__, **fields} if fields else entry.__dict__.copy()
        answer.origin = (scope.compile, source)
        if fields and "changes" in fields:
            for change in fields["changes"]:
                _log.logger.info("%s: %s: %s", scope.function, source, change)
                dynamo.log_dynamic(source, change)
        return answer

    def _scope_of(self, translator: Any) -> Scope:
        root = dynamo.root_translator(translator)
        scope = self.local.scope
        if scope is None or scope.code is not root.f_code:
            scope = self.local.stray
            if scope is None or dynamo.root_translator(scope.translator) is not root:
                self._keep_stray()
                scope = self.local.stray = Scope(dynamo.frame_of(root), session)
        scope.translator = translator
        scope.is_automatic = dynamo.is_automatic_dynamic_on()
        if scope.is_automatic:
            dynamo.check_job_id()
        return scope

    def _compile_frame(self, call: CompileCall) -> Any:
        outer = self.local.scope
        self._keep_stray()
        self.local.stray = None
        scope = self.local.scope = Scope(call.frame, session)
        try:
            if scope.session is None or scope.compile is None:
                return call()
            if self._load_in_trace != _process.loads:
                self._load_in_trace = _process.loads
                _trace.log("get", scope.session)
            facts = scope.session.summary()["new_facts"]
            result = _compile(call, scope, scope.compile)
            with _process.saving():
                scope.compile.succeeded()
            if scope.session.summary()["new_facts"] != facts:
                _trace.log("put", scope.session)
            return result
        finally:
            self.local.scope = outer
            scope.translator = None
            if scope.compile is not None:
                # Whatever ended it early, Ctrl-C included, it has left no graph.
                scope.compile._abandon()

    def _save(self) -> None:
        # A compile of a frame saves when it has returned.
        if self.local.scope is None:
            self._keep_stray()
            _process.publish()
        else:
            self.local.scope.read_guards()

    def _keep_stray(self) -> None:
        if self.local.stray is not None and self.local.stray.compile is not None:
            self.local.stray.compile._keep()

    def _reset(self) -> None:
        self._keep_stray()
        self.local.stray = None
        _process.start_afresh()


def _compile(call: CompileCall, scope: Scope, compile: Compile) -> Any:
    """Compiles the frame, and again with less of the profile if the profile may have broken it."""
    call.discount(compile._extra_compiles())
    failure = None
    while True:
        try:
            with dynamo.reusing_collective(dynamo.collective_of(scope.translator)):
                result = call()
            break
        except Exception as error:
            cause = dynamo.backend_failure(error)
            retry = compile._failed(cause is not None)
            if retry == "no":
                raise
            if retry == "with less":
                cause = cause or error
                failure = failure or f"{type(cause).__name__}: {cause}".splitlines()[0]
    if failure is not None:
        _log.warn_once(
            f"{scope.function} does not compile with what the profile made dynamic ({failure}); "
            "it was compiled without that, as it will be until it is edited or forgotten"
        )
    return result


def _answer_class(translate: Callable[[Compile, str, Any], Any]) -> Any:
    """PyTorch's entry, but one that tells the session when `mark_dynamic` changes it in place."""
    stock = dynamo.entry_class()

    def __ior__(self: Any, other: Any) -> Any:
        compile, source = self.origin
        translate(compile, source, other)
        return stock.__ior__(self, other)

    return type(stock.__name__, (stock,), {"__ior__": __ior__})
