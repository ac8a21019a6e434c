"""Gives stored bytecode the lines and columns that its function has now."""

from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# How an entry of Python's table of locations starts, for one unit of bytecode.
_IN_FULL, _NOWHERE = 0xF0, 0xF8


class Lines(NamedTuple):
    """Where a function stood when it was traced."""

    file: str
    first: int
    table: bytes

    @classmethod
    def of(cls, code: CodeType) -> "Lines":
        return cls(code.co_filename, code.co_firstlineno, code.co_linetable)


class Moves:
    """From those places to the present ones, for a function with the same instructions."""

    def __init__(self, before: Lines, now: CodeType) -> None:
        self._file, self._shift = now.co_filename, now.co_firstlineno - before.first
        self._places: dict[Any, Any] = {}
        if before.table != now.co_linetable:
            then: Any = now.replace(co_firstlineno=before.first, co_linetable=before.table)
            self._places = dict(zip(_places(then), _places(now), strict=False))
        self._lines = {old[0]: new[0] for old, new in reversed(self._places.items()) if new[0]}

    def line(self, line: int) -> int:
        return int(self._lines.get(line, line + self._shift))

    def code(self, made: CodeType) -> CodeType:
        """For what the tracer has made of the function."""
        first = self.line(made.co_firstlineno)
        table = bytes(self._table(made, first)) if self._places else made.co_linetable
        return made.replace(co_filename=self._file, co_firstlineno=first, co_linetable=table)

    def _table(self, made: CodeType, previous: int) -> Iterator[int]:
        for place in _places(made):
            if place[0] is None:
                yield _NOWHERE
                continue
            line, last, *columns = self._places.get(place) or (self.line(place[0]), None, -1, -1)
            step, previous = line - previous, line
            numbers = [abs(step) << 1 | (step < 0), max((last or line) - line, 0)]
            numbers += (0 if it is None else it + 1 for it in columns)
            yield _IN_FULL
            yield from (byte for it in numbers for byte in _six_bits_at_a_time(it))


def _places(code: Any) -> Iterator[Any]:
    """Python 3.10 has none, and stores no frames."""
    yield from code.co_positions()


def _six_bits_at_a_time(number: int) -> Iterator[int]:
    while number >> 6:
        yield 0x40 | number & 0x3F
        number >>= 6
    yield number
