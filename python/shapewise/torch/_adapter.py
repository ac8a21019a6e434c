"""Hands Dynamo's observations to the session, and the session's answers back."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .. import _log, _process
from .._native import CodeId, Compile, Session
from . import _artifacts, _trace
from ._internals import dynamo, formatting
from ._internals.dynamo import CompileCall
from ._scope import Scope, give_up

if TYPE_CHECKING:
    from ._frame import FrameCompile
    from ._reuse._products import Product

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


def product_of(compiled: Any) -> "Product | None":
    """The stored form of what Inductor has just compiled in this thread."""
    frame = _adapter.local.frame if _adapter is not None else None
    return frame.reuse.product_of(compiled) if frame is not None and frame.reuse else None


class _Local(threading.local):
    scope: Scope | None = None
    frame: "FrameCompile | None" = None
    is_in_stock = False
    # For tracing that does not go through Dynamo's compile of a frame, such as export's.
    stray: Scope | None = None
    stray_root: Callable[[], Any] = staticmethod(lambda: None)


class _Adapter:
    def __init__(self) -> None:
        # These import names that a release without the hooks may lack.
        from . import _frame
        from ._internals import switches, traced

        self._frames = _frame
        self.local = _Local()
        self._translate = dynamo.vocabulary().observe
        self._answer_class = _answer_class(self._translate)
        self._stock_observe = dynamo.hook(
            observe=self._observe,
            compile_frame=self._compile_frame,
            save=self._save,
            reset=self._reset,
            view=self._view,
        )
        self._hook_backend = functools.cache(
            lambda: traced.hook_backend(around_graph=self._compile_graph, count=self._count_graph)
        )
        switches.hook_constants(integer=self._wants_integer, weight=self._wants_weight)
        dynamo.hook_cache_artifacts(
            export=lambda: _artifacts.export(session()),
            load=lambda key, content: _artifacts.load(session(), key, content),
        )
        if dynamo.stores_frames() and _process.settings().reuses_code:
            from ._internals import startup

            startup.hook()
        formatting.repair()
        _process.before_finish(self._keep_stray)
        _process.record_failure_with(session)
        self._load_in_trace = 0

    def _observe(self, translator: Any, source: str, entry: Any, **options: Any) -> Any:
        scope = self.local.scope or self.local.stray
        if scope is None or scope.translator is not translator:
            scope = self._scope_of(translator)
        if not scope.is_automatic:
            return entry
        if scope.compile is None:
            return self._observe_in_stock(translator, source, entry, **options)
        try:
            fields = self._translate(scope.compile, source, entry)
        except Exception as error:
            give_up(source, error)
            return self._observe_in_stock(translator, source, entry, **options)
        if (frame := self.local.frame) is not None and frame.reuse is not None:
            frame.reuse.note_input(source)
        answer = object.__new__(self._answer_class)
        answer.__dict__ = {**entry.__dict__, **fields} if fields else entry.__dict__.copy()
        answer.origin = (scope.compile, source)
        if fields and "changes" in fields:
            for change in fields["changes"]:
                _log.logger.info("%s: %s: %s", scope.function, source, change)
                dynamo.log_dynamic(source, change)
        return answer

    def _observe_in_stock(self, *arguments: Any, **options: Any) -> Any:
        self.local.is_in_stock = True
        try:
            return self._stock_observe(*arguments, **options)
        finally:
            self.local.is_in_stock = False

    def _view(self) -> bytes | None:
        if self.local.scope is not None or self.local.is_in_stock:
            return None
        self._keep_stray()
        return session()._facts()._to_torch_pickle(torch.__version__)

    def _wants_integer(self, source: str, value: int) -> bool:
        return self.local.frame is not None and self.local.frame.wants_integer(source, value)

    def _wants_weight(self, translator: Any, source: str, tensor: Any) -> bool:
        frame = self.local.frame
        is_ours = frame is not None and self._scope_of(translator) is self.local.scope
        return frame is not None and is_ours and frame.wants_weight(source, tensor)

    def _compile_graph(self, translator: Any, graph: Any, compile: Callable[[], Any]) -> Any:
        frame = self.local.frame
        is_ours = frame is not None and self._scope_of(translator) is self.local.scope
        return frame.compile_graph(graph, compile) if frame is not None and is_ours else compile()

    def _count_graph(self) -> None:
        if self.local.frame is not None:
            self.local.frame.count_graph()

    def _scope_of(self, translator: Any) -> Scope:
        root = dynamo.root_translator(translator)
        scope = self.local.scope
        if scope is None or scope.code is not root.f_code:
            scope = self.local.stray
            if scope is None or self.local.stray_root() is not root:
                self._keep_stray()
                scope = self.local.stray = Scope(dynamo.frame_of(root), session)
                self.local.stray_root = weakref.ref(root)
        scope.follow(translator, has_known_end=scope is not self.local.stray)
        scope.is_automatic = dynamo.is_automatic_dynamic_on()
        if scope.is_automatic:
            dynamo.check_job_id()
        return scope

    def _compile_frame(self, call: CompileCall) -> Any:
        outer = self.local.scope, self.local.frame
        self._keep_stray()
        self.local.stray = None
        scope = self.local.scope = Scope(call.frame, session)
        self.local.frame = None
        try:
            if scope.session is None or scope.compile is None:
                return call()
            if self._load_in_trace != _process.loads:
                self._load_in_trace = _process.loads
                _trace.log("get", scope.session)
            with self._frames.recording():
                self._hook_backend()
            facts = scope.session.summary()["new_facts"]
            self.local.frame = self._frames.FrameCompile(call, scope, scope.compile)
            result = self.local.frame.run()
            if scope.session.summary()["new_facts"] != facts:
                _trace.log("put", scope.session)
            return result
        finally:
            self.local.scope, self.local.frame = outer
            scope.follow(None)
            if scope.compile is not None:
                # Whatever ended it early, Ctrl-C included, it has left no graph.
                scope.compile._abandon()

    def _save(self) -> None:
        # A compile of a frame saves when it has returned.
        if self.local.scope is None:
            self._keep_stray()
            _process.publish()
        else:
            frame = self.local.frame
            if frame is not None and frame.reuse is not None and frame.reuse.translator:
                self._scope_of(frame.reuse.translator)
            self.local.scope.read_guards()
            if frame is not None:
                frame.read_trace()

    def _keep_stray(self) -> None:
        if self.local.stray is not None and self.local.stray.compile is not None:
            self.local.stray.compile._keep()

    def _reset(self) -> None:
        self._keep_stray()
        self.local.stray = None
        self._frames.start_afresh()
        _process.start_afresh()


def _answer_class(translate: Callable[[Compile, str, Any], Any]) -> Any:
    """PyTorch's entry, but one that tells the session when `mark_dynamic` changes it in place."""
    stock = dynamo.entry_class()

    def __ior__(self: Any, other: Any) -> Any:
        compile, source = self.origin
        translate(compile, source, other)
        return stock.__ior__(self, other)

    return type(stock.__name__, (stock,), {"__ior__": __ior__})
