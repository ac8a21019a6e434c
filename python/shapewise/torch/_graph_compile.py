"""One graph on its way through the backend: tuned for the traffic, and counted from then on."""

import time
from collections.abc import Callable
from typing import Any

from .. import _process
from .._native import CodeId, Compile
from . import _site
from ._internals import autograd, backend, hints
from ._traffic import Counted


class GraphCompile:
    def __init__(self, compile: Compile, function: CodeId, may_count: bool) -> None:
        self._compile, self._function = compile, function
        self._settings = _process.settings()
        self._counts = may_count and self._settings.counts_traffic
        self._steered: hints.Steered | None = None
        self.site: _site.Site | None = None
        self.hint: list[int] | None = None
        self.nanos = 0

    @property
    def was_steered(self) -> bool:
        return self._steered is not None and self._steered.was_asked

    def prepare(self, graph: Any, *, may_hint: bool, is_frozen: bool) -> None:
        self.site = _site.site_of(graph)
        if self.site is None:
            return
        if self.site.needs_grad:
            autograd.allow_retained_graphs()
        if may_hint and self._settings.gives_hints and not hints.lacking():
            if any(map(hints.is_a_difference, _site.sizes(graph))):
                return
            inputs = _site.examples(graph)
            numbers = [dimension.of(inputs) for dimension in self.site.dimensions]
            if (call := hints.traced_values(numbers)) is not None:
                self.hint = self._compile._hint(self.site, call, is_frozen)
                self._steered = hints.steer(numbers, self.hint) if self.hint else None

    def run(self, compile: Callable[[], Any]) -> Any:
        start = time.perf_counter_ns()
        compiled = compile()
        self.nanos = time.perf_counter_ns() - start
        return compiled

    def counted(self, compiled: Any) -> Any:
        if self.site is None or not (self._counts or isinstance(compiled, Counted)):
            return compiled
        self._compile._set_counted(self.site)
        if isinstance(compiled, Counted):
            return compiled
        return Counted.around(self._function, self.site, backend.forced(compiled), self.nanos)
