"""Names and fingerprints of code objects that hold across processes, paths and blank lines."""

import dis
import functools
import hashlib
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType

_FILLERS = {"NOP", "EXTENDED_ARG", "CACHE", "NOT_TAKEN"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def digest(parts: Iterable[str]) -> int:
    text = "\0".join(parts).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def long_digest(parts: Iterable[str]) -> str:
    """For where a collision would run the wrong code."""
    text = "".join([f"{len(part)}:{part}" for part in parts]).encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=16).hexdigest()


def body(code: CodeType) -> int:
    """A fingerprint of what `code` does."""
    return digest(text for _, _, text in _instructions(code))


def break_place(code: CodeType, line: int, resume_offset: int) -> int:
    """A fingerprint of the graph break on `line` of `code`, whatever happens to other lines."""
    statements: dict[int, list[str]] = {}
    steps_before = 0
    falls_through = False
    for offset, at_line, text in _instructions(code):
        statements.setdefault(at_line, []).append(text)
        if offset < resume_offset:
            steps_before += at_line == line
            # The two arms of a branch resume from one line; only one follows it directly.
            falls_through = at_line == line
    statement = statements.get(line, [])
    twins_above = sum(other == statement for at, other in statements.items() if at < line)
    return digest([*statement, str((steps_before, falls_through, twins_above))])


def qualified_name(code: CodeType) -> str:
    if sys.version_info >= (3, 11):
        return code.co_qualname
    return _names_in(code.co_filename).get((code.co_firstlineno, code.co_name), code.co_name)


def _instructions(code: CodeType) -> Iterator[tuple[int, int, str]]:
    """Each instruction's offset, line, and text free of offsets and lines."""
    starts = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname not in _FILLERS:
            argument = "" if instruction.opcode in _JUMPS else _constant(instruction.argval)
            yield instruction.offset, line, f"{instruction.opname} {argument}"


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return f"code {body(value)}"
    if isinstance(value, tuple):
        return f"({','.join(map(_constant, value))})"
    if isinstance(value, frozenset):
        # A set's order follows the process's hash seed.
        return f"{{{','.join(sorted(map(_constant, value)))}}}"
    if type(value) is int:
        return hex(value)
    if value is None or type(value) in (str, bytes, bool, float, complex):
        return repr(value)
    # Generated code may hold any object, whose `repr` may have an address in it.
    return type(value).__qualname__


@functools.lru_cache(maxsize=256)
def _names_in(path: str) -> dict[tuple[int, str], str]:
    """Python 3.10's code objects lack qualified names, so they are read from the source."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = compile("".join(linecache.getlines(path)), path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    names = {}
    pending = [(module, "")]
    while pending:
        parent, prefix = pending.pop()
        for code in parent.co_consts:
            if isinstance(code, CodeType):
                name = names[code.co_firstlineno, code.co_name] = prefix + code.co_name
                is_function = code.co_flags & inspect.CO_OPTIMIZED
                pending.append((code, f"{name}.<locals>." if is_function else f"{name}."))
    return names
