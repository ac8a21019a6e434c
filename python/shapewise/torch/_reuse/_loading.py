"""Checks a stored frame against a call, and puts it in Dynamo's cache in the place of a compile."""

import importlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ... import _process
from ..._native import CodeId, Compile, FrameStateSizeEntry
from .. import _timing
from .._internals import backend, frames
from .._internals.dynamo import CompileCall
from .._traffic import Counted
from . import _conditions
from ._describe import Describer, Doubt, Names, shadowed_builtins
from ._stored_frame import Body, Head, Packed


class Misfit(Doubt):
    """Its second argument says how near the frame came to serving the call."""


class _Globals(dict[str, Any]):
    """The frame's globals, and those that Dynamo would add, each made when it is first needed."""

    def __init__(self, call: CompileCall, head: Head) -> None:
        super().__init__(call.frame.globals)
        self[head.builtins] = frames.builtins_of(call.frame)
        self._head = head
        self.read = frames.Values(call.frame, self)

    def __missing__(self, name: str) -> Any:
        if name in self._head.imports:
            self[name] = importlib.import_module(self._head.imports[name])
        else:
            source, is_weak = self._head.held[name]
            self[name] = weakref.ref(self.read(source)) if is_weak else self.read(source)
        return self[name]


class Candidate:
    def __init__(self, call: CompileCall, content: bytes) -> None:
        self._call, self._packed = call, Packed(content)
        self.head = self._packed.head()
        self._scope = _Globals(call, self.head)

    def check(self, settings: dict[str, str]) -> Body:
        """Raises `Misfit` unless tracing the call would give this frame's code."""
        head, frame, read = self.head, self._call.frame, self._scope.read
        if settings != head.settings:
            changed = min(name for name, _ in settings.items() ^ head.settings.items())
            raise Misfit(f"{changed} has changed", 0)
        if shadowed_builtins(frame.code, frame.globals) != head.shadowed_builtins:
            raise Misfit("a global hides a builtin that it uses", 1)
        names = Names(*map(frozenset, head.names))
        broken = _conditions.first_broken(
            _conditions.Facts(head.guards, names, read), head.conditions
        )
        if broken is not None:
            name = head.conditions[broken].source.name
            raise Misfit(f"{name} is not as its stored code has it", 2 + broken)
        nearness = 2 + len(head.conditions)
        if not all(map(read.holds, head.guards.on_shapes)):
            raise Misfit("its stored code is for other sizes", nearness)
        body = self._packed.body(read)
        for function, args, kwargs, digest in body.folded:
            if Describer(names).exactly(function(*args, **kwargs)) != digest:
                raise Misfit(f"{function.__name__} has another constant result", nearness)
        return body

    def install(
        self, body: Body, compile: Compile, function: CodeId, retire: Callable[[], None]
    ) -> Any:
        """Returns what Dynamo's compile would. `retire` is called if the code is to be traced."""
        head, call, frame = self.head, self._call, self._call.frame
        is_retired = False

        def retrace() -> None:
            nonlocal is_retired
            is_retired = True
            retire()

        def is_wanted(_: Any) -> bool:
            # The program may have ruled out compiles since it was retired.
            return not (is_retired and backend.is_compiling_allowed() and not is_capturing())

        def is_capturing() -> bool:
            return head.site is not None and _timing.is_capturing(head.site.device)

        added = {name: self._scope[name] for name in (head.builtins, *head.held)}
        is_counted = False
        if body.graph_name is not None:
            graph = head.graph and head.graph.load(
                function, call.backend_options, body.compile_nanos, retrace
            )
            if (
                graph
                and head.site
                and not isinstance(graph, Counted)
                and _process.settings().counts_traffic
            ):
                graph = Counted.around(function, head.site, graph, body.compile_nanos)
            is_counted = isinstance(graph, Counted)
            added[body.graph_name] = frames.graph_function(graph, body.clears_modes)
        moved = frame.code.co_firstlineno - body.first_line
        for name, (line, *rest) in body.resumes.items():
            added[name] = frames.resume_function(frame, name, (line + moved, *rest))
        frame.globals.update({alias: self._scope[alias] for alias in head.imports})  # type: ignore[attr-defined]
        code = body.code.replace(
            co_filename=frame.code.co_filename, co_firstlineno=body.code.co_firstlineno + moved
        )
        has_variants = head.graph and any(it.variants for it in head.graph.pieces.values())
        installed = frames.install(
            call, code, head.guards, added, head.builtins, is_wanted if has_variants else None
        )
        if installed is None:
            raise Misfit("the call fails a guard of its stored code", len(head.conditions) + 2)
        self._report(body, compile, is_counted)
        return installed

    def _report(self, body: Body, compile: Compile, is_counted: bool) -> None:
        """Tells the session what tracing this call would have."""
        for source in body.inputs:
            value = self._scope.read(source)
            if isinstance(value, torch.Tensor):
                compile.observe(
                    source.name, FrameStateSizeEntry.tensor(value.shape, value.stride())
                )
            elif type(value) in (int, float):
                compile.observe(source.name, FrameStateSizeEntry.scalar(value))
        compile._set_symbols(body.symbols, body.is_whole)
        if is_counted:
            compile._set_counted(self.head.site)
