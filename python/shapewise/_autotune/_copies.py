"""Copies of a call's arguments with the same strides, alignment and aliasing.

Memory is copied by span: a run of bytes that one or more overlapping arrays lie in.
"""

import copy
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from ._arrays import NumPy, library_of
from ._nesting import leaves, rebuilt

_ALIGNMENT = 256

# The bytes of each span.
Memory = list[Any]


@dataclass
class _Span:
    library: NumPy
    start: int
    end: int
    arrays: list[Any] = field(default_factory=list)


class Copier:
    def __init__(self, arguments: dict[str, Any], deep: Collection[str]) -> None:
        """`deep` names arguments to copy whole, if they are not arrays."""
        self._arguments = arguments
        self._deep = [name for name in deep if not library_of(arguments.get(name))]
        found = (leaf for name, value in arguments.items() for _, leaf in leaves(value, name))
        self.spans = _spans(found)
        self._span_of = {id(one): at for at, span in enumerate(self.spans) for one in span.arrays}
        self.size = sum(span.end - span.start for span in self.spans)
        # The caller's own memory, which is only read.
        self.original: Memory = [
            span.library.raw(span.arrays[0], span.start, span.end - span.start)
            for span in self.spans
        ]

    def duplicate(self, source: Memory) -> Memory:
        memory = []
        for span, raw in zip(self.spans, source, strict=True):
            block = span.library.allocate(raw, len(raw) + _ALIGNMENT)
            padding = (span.start - span.library.place(block)[1]) % _ALIGNMENT
            memory.append(block[padding : padding + len(raw)])
            memory[-1][:] = raw
        return memory

    def changed(self, memory: Memory, source: Memory) -> set[int]:
        pairs = enumerate(zip(self.spans, memory, source, strict=True))
        return {at for at, (span, now, then) in pairs if not span.library.are_equal(now, then)}

    def arguments(self, memory: Memory, origins: dict[int, int] | None = None) -> dict[str, Any]:
        """Fresh arguments whose arrays lie in `memory`. `origins` gets each one's span, by id."""

        def replace(array: Any) -> Any:
            at = self._span_of.get(id(array))
            if at is None:
                library = library_of(array)
                return library.clone(array) if library else array
            view = self.view(array, memory, at)
            if origins is not None:
                origins[id(view)] = at
            return view

        done: dict[int, Any] = {}
        return {
            name: copy.deepcopy(value) if name in self._deep else rebuilt(value, replace, done)
            for name, value in self._arguments.items()
        }

    def view(self, array: Any, memory: Memory, at: int) -> Any:
        span = self.spans[at]
        return span.library.view(array, memory[at], span.library.place(array)[1] - span.start)


def _spans(values: Iterable[Any]) -> list[_Span]:
    by_space: dict[object, list[_Span]] = {}
    for array in values:
        library = library_of(array)
        if library is None or not library.is_plain(array) or 0 in array.shape:
            continue
        space, address, strides = library.place(array)
        reaches = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
        start = address + sum(reach for reach in reaches if reach < 0)
        end = address + sum(reach for reach in reaches if reach > 0) + array.itemsize
        by_space.setdefault(space, []).append(_Span(library, start, end, [array]))

    merged: list[_Span] = []
    for spans in by_space.values():
        first, *rest = sorted(spans, key=lambda span: span.start)
        merged.append(first)
        for span in rest:
            if span.start < merged[-1].end:
                merged[-1].end = max(merged[-1].end, span.end)
                merged[-1].arrays += span.arrays
            else:
                merged.append(span)
    return merged
