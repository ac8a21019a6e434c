"""What a function's bytecode says, apart from its file and its lines."""

import builtins
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any, NamedTuple

from ..._fingerprint import long_digest
from ..._pytorch import origins, state
from ._kinds import text_of


class Names(NamedTuple):
    """What the traced code may have looked up in a class, and did not find among its globals."""

    mentioned: frozenset[str] = frozenset()
    unbound: frozenset[str] = frozenset()

    @classmethod
    def of(cls, codes: Collection[CodeType], asked: set[str], unbound: set[str]) -> "Names":
        mentioned = asked | state.TRACERS_OWN_LOOKUPS
        for code in {id(inner): inner for it in codes for inner in nested(it)}.values():
            texts = {it for it in code.co_consts if type(it) is str and it.isidentifier()}
            mentioned |= {code.co_name, *code.co_names, *texts}
        return cls(frozenset(mentioned), frozenset(unbound))


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested(constant)


def comes_with_releases(code: CodeType) -> bool:
    """Whether it is part of Python or of PyTorch."""
    return origins.is_of_releases(code.co_filename)


def new_globals(code: CodeType, scope: Any, unbound: Collection[str]) -> list[str]:
    """Dynamo guards a builtin or raises `NameError`, but does not guard that there is no global."""
    names = {name for inner in nested(code) for name in inner.co_names}
    return sorted(it for it in names if it in unbound and it in scope)


def code_digest(code: CodeType) -> str:
    """Of all but its own name, its file and its lines."""
    shape = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    handlers = getattr(code, "co_exceptiontable", b"")
    constants = map(_constant, code.co_consts)
    return long_digest([code.co_code.hex(), repr((shape, names, handlers)), *constants])


def _constant(value: Any) -> str:
    if type(value) is CodeType:
        # A function that is made of it takes its name.
        return f"{getattr(value, 'co_qualname', '')} {value.co_name} {code_digest(value)}"
    if type(value) in (tuple, frozenset):
        items = [_constant(item) for item in value]
        return repr(items) if type(value) is tuple else f"set {sorted(items)}"
    return text_of(value)


def odd_builtins(function: Any) -> list[Any]:
    """Those that it names and that are not Python's. Dynamo guards Python's all the same."""
    own, usual = function.__builtins__, vars(builtins)
    codes = () if own is usual else nested(function.__code__)
    return [(it, own.get(it)) for code in codes for it in code.co_names if it in own or it in usual]
