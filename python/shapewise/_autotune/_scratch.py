"""The memory that trials run in, and the values that each run starts from."""

from collections.abc import Callable, Collection
from typing import Any

from .._native import copies_to_rotate
from ._arrays import Seeded, library_of
from ._copies import Copier, Memory
from ._failures import CannotTryError, describe
from ._nesting import leaves

# Integers may be indices, so they are only ever moved about.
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
        self._floats = {at for at, own in enumerate(types) if own.issubset(_SEEDABLE)}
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
        inputs = self._floats - outputs
        return bool(inputs) and not any(self._source[at].any() for at in inputs)

    def vary(self, find_outputs: Callable[[], set[int]]) -> bool:
        """Gives the inputs other values, if the kernel can run on those, and says whether it tried.

        `find_outputs` runs the kernel, and returns the spans that it changed.
        """
        varied = self._floats or self._host_integers()
        if not varied:
            return False
        before, source, seeded = self._source, self._duplicate(self._source), Seeded()
        for at in sorted(varied):
            library, like = self.copier.spans[at].library, self.copier.spans[at].arrays[0]
            if at in self._floats:
                count, device = len(source[at]) // like.itemsize, getattr(like, "device", None)
                values = seeded.make(library, count, library.element(like), device)
                source[at][: values.nbytes] = values.view(library.module.uint8)
            else:
                source[at][:] = library.module.roll(before[at], (at + 1) * like.itemsize)
        self._source, self._copies = source, []
        try:
            outputs = find_outputs()
        except Exception:
            outputs, source = set(), before
        # An accumulator keeps the caller's values, unless the kernel has no other input.
        if varied - outputs:
            source = [before[at] if at in outputs else raw for at, raw in enumerate(source)]
        self._source, self._copies = source, []
        return True

    def _host_integers(self) -> set[int]:
        """The spans that each hold one whole array of integers, where a wild index harms no GPU."""
        return {
            at
            for at, span in enumerate(self.copier.spans)
            if [(one.nbytes, str(getattr(one, "device", "cpu"))) for one in span.arrays]
            == [(span.end - span.start, "cpu")]
            and "int" in span.library.element(span.arrays[0])
        }

    def _at_least(self, count: int) -> list[Memory]:
        while len(self._copies) < count:
            self._copies.append(self._duplicate(self._source))
        return self._copies

    def _duplicate(self, source: Memory) -> Memory:
        try:
            return self.copier.duplicate(source)
        except (MemoryError, RuntimeError) as error:
            raise CannotTryError(f"there is no room for copies ({describe(error)})") from error
