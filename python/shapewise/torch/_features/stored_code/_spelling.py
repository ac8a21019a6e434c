"""Reads in a function's bytecode which names of attributes and keys it spells out."""

import dis
import functools
import re
from collections.abc import Collection, Iterator
from types import CodeType

_FIELD = re.compile(r"\{\w*[.\[]")
_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR")
# These are matched against `_words`.
_VALUE = r"(?:VARIABLE|CONSTANT) (?:\.\w+ |(?:VARIABLE|CONSTANT) ITEM )*"
_BY_A_TEXT = re.compile(rf"({_VALUE})CONSTANT (CALL2|{_VALUE}CALL3) ")
# What follows a node's `meta`, if one entry is taken from it, or it is only copied to another's.
_OF_ONE_NOTE = re.compile(
    rf"CONSTANT (ITEM|STORE_SUBSCR) |\.(get|pop) CONSTANT (CALL1|{_VALUE}CALL2) |CONTAINS_OP "
    rf"|\.update |(\.copy CALL0 )?{_VALUE}=meta "
)
_OF_ONE_KEY = re.compile(rf"(\.get )?CONSTANT (ITEM|CALL1|{_VALUE}CALL2) ")
_UPDATE = re.compile(rf".* \.meta \.update {_VALUE}")
#: Plain code may only call these, with a name that it spells out.
LOOKUPS = ("getattr", "hasattr")
#: Stands for the name of an attribute that the code does not spell out.
COMPUTED = "?"
#: Stands for a use of all that a node has noted.
ALL_NOTES = "meta[?]"


def key_at(steps: list[dis.Instruction], start: int, end: int) -> str | None:
    """The constant that is looked up in the table, or by the function, which those steps load."""
    if start < 0:
        return None
    if found := _OF_ONE_KEY.match(_words(steps[end:])):
        return str(steps[end + bool(found[1])].argval)
    is_sought = _words(steps[start - 1 : start] + steps[end : end + 1]) == "CONSTANT CONTAINS_OP "
    return str(steps[start - 1].argval) if is_sought and not steps[start].is_jump_target else None


def attributes_in(code: CodeType, of_modules: Collection[int]) -> Iterator[str]:
    """The name of each attribute that it uses, other than at those places."""
    steps = steps_of(code)
    for at, step in enumerate(steps):
        if step.opname in _OF_ATTRIBUTES and at not in of_modules:
            text = steps[at - 1].argval if steps[at - 1].opname == "LOAD_CONST" else None
            # A template can take attributes of its arguments.
            is_harmless = type(text) is str and not (step.is_jump_target or _FIELD.search(text))
            yield from () if is_harmless and step.argval == "format" else [step.argval]
            if (step.opname, step.argval) == ("LOAD_ATTR", "meta"):
                before, after = _words(steps[:at]), _words(steps[at + 1 :])
                is_copied = after.startswith("CALL1 ") and _UPDATE.fullmatch(before)
                yield from () if is_copied or _OF_ONE_NOTE.match(after) else [ALL_NOTES]
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in LOOKUPS:
            found = _BY_A_TEXT.match(_words(steps[at + 1 :]))
            name = str(steps[at + 1 + len(found[1].split())].argval) if found else COMPUTED
            yield from (name, ALL_NOTES) if name == "meta" else [name]
        elif step.opname == "MATCH_CLASS":
            names = [COMPUTED] if step.argval else steps[at - 1].argval
            yield from (*names, *[ALL_NOTES] * ("meta" in names))


def _words(steps: list[dis.Instruction]) -> str:
    """One for each, which is the same in every release of Python."""
    return "".join(f"{_word(it)} " for it in steps)


def _word(step: dis.Instruction) -> str:
    name = step.opname
    if step.is_jump_target and not name.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
        return "JOIN"
    if name in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
        return f"{'=' if name == 'STORE_ATTR' else '.'}{step.argval}"
    if name in ("CALL", "CALL_FUNCTION", "CALL_METHOD"):
        return f"CALL{step.arg}"
    if name.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
        return "VARIABLE"
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return "CONSTANT"
    return "ITEM" if is_subscript(step) and name.startswith("BINARY") else name


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """From Python 3.13, one can stand for two that each name a variable."""
    for it in dis.get_instructions(code):
        if len(parts := re.findall("(?:LOAD|STORE)_FAST", it.opname)) == 2:
            pairs = zip(parts, it.argval, strict=True)
            yield from (it._replace(opname=part, argval=name) for part, name in pairs)
        elif it.opname != "EXTENDED_ARG":
            yield it


@functools.lru_cache(maxsize=4096)
def steps_of(code: CodeType) -> list[dis.Instruction]:
    return [it for it in instructions(code) if it.opname not in ("PUSH_NULL", "PRECALL")]


def is_subscript(step: dis.Instruction) -> bool:
    return step.opname.endswith("_SUBSCR") or (step.opname, step.argrepr) == ("BINARY_OP", "[]")
