"""The memory that trials run in, and the values that each run starts from."""

from collections.abc import Callable, Collection
from typing import Any

from .._native import copies_to_rotate
from ._arrays import Seeded, library_of
from ._copies import Copier, Memory
from ._failures import CannotTryError, describe
from ._nesting import leaves

# Integers may be indices, so they are never made up.
_SEEDABLE = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


class Scratch:
    def __init__(
        self, named: dict[str, Any], deep: Collection[str], zeroed: Collection[str]
    ) -> None:
        try:
            self.copier = Copier(named, deep)
            # An argument that cannot be copied must not be taken for a config that fails.
            self.copier.arguments(self.copier.original)
        except Exception as error:
            raise CannotTryError(f"its arguments cannot be copied ({describe(error)})") from error
        types = [set(map(span.library.element, span.arrays)) for span in self.copier.spans]
        self.elements = set().union(*types)
        self.floats = {at for at, own in enumerate(types) if own.issubset(_SEEDABLE)}
        self._copies: list[Memory] = []
        self._source = self._duplicate(self.copier.original) if zeroed else self.copier.original
        arguments = self.copier.arguments(self._source) if zeroed else {}
        for _, leaf in leaves([arguments.get(name) for name in zeroed], ""):
            if library := library_of(leaf):
                (leaf.detach() if library.name == "torch" else leaf)[...] = 0

    def first(self) -> Memory:
        return self._at_least(1)[0]

    def rotation(self, cache_bytes: int | None) -> list[Memory]:
        """Enough copies that each has left the cache by its next turn."""
        return self._at_least(copies_to_rotate(self.copier.size, cache_bytes))

    def changed(self, memory: Memory) -> set[int]:
        return self.copier.changed(memory, self._source)

    def restore(self, memory: Memory, spans: set[int]) -> None:
        for at in spans:
            memory[at][:] = self._source[at]

    def reads_only_zeros(self, outputs: set[int]) -> bool:
        inputs = self.floats - outputs
        return bool(inputs) and not any(self._source[at].any() for at in inputs)

    def seed(self, find_outputs: Callable[[], set[int]]) -> None:
        """Replaces the input floats with seeded ones, if the kernel can run on those.

        `find_outputs` runs it, and returns the spans that it changed.
        """
        before, source, seeded = self._source, self._duplicate(self._source), Seeded()
        for at in sorted(self.floats):
            library, like = self.copier.spans[at].library, self.copier.spans[at].arrays[0]
            count, device = len(source[at]) // like.itemsize, getattr(like, "device", None)
            values = seeded.make(library, count, library.element(like), device)
            source[at][: values.nbytes] = values.view(library.module.uint8)
        self._source, self._copies = source, []
        try:
            outputs = find_outputs()
        except Exception:
            self._source, self._copies = before, []
            return
        # An accumulator keeps the caller's values, unless the kernel has no other input.
        if self.floats - outputs:
            source = [before[at] if at in outputs else raw for at, raw in enumerate(source)]
            self._source, self._copies = source, []

    def _at_least(self, count: int) -> list[Memory]:
        while len(self._copies) < count:
            self._copies.append(self._duplicate(self._source))
        return self._copies

    def _duplicate(self, source: Memory) -> Memory:
        try:
            return self.copier.duplicate(source)
        except (MemoryError, RuntimeError) as error:
            raise CannotTryError(f"there is no room for copies ({describe(error)})") from error
