"""Finds in a function's bytecode what it takes from modules, and from outside the process."""

import contextlib
import dis
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

# The functions that read a file or a generator's state, in packages whose code is not followed.
_READER = re.compile(
    r"torch(\.(jit|export|serialization|random))?\.(load|from_file|initial_seed)"
    r"|numpy\.(load|loadtxt|genfromtxt|fromfile|memmap|random\b.*)|(\w+\.)*safe_open"
)
# Anything else in `os` asks about the host.
_OF_OS = re.compile(r"os\.(?!(environ|getenv|sep|path\.(join|dirname|basename|splitext))\b).+")
_ENVIRONMENT = re.compile(r"os\.(environ|getenv)\b")
_LOADS = ("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")


def is_reader(path: str) -> bool:
    return bool(_READER.fullmatch(path) or _OF_OS.fullmatch(path))


def uses(code: CodeType, scope: Mapping[str, Any]) -> Iterator[tuple[str, str | None]]:
    """Each dotted name in the code, with its module's real name. If it is the environment, also how
    the variable's name starts, which is empty if that is computed."""
    for (root, *rest), operand in _paths(code):
        if isinstance(module := scope.get(root), ModuleType):
            root = str(vars(module).get("__name__"))
        path = ".".join([root, *rest])
        yield path, re.split("[%{]", operand)[0] if _ENVIRONMENT.match(path) else None


def taken(code: CodeType, scope: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each dotted name that starts at a module, as far as modules and classes lead, with its value.
    A name that is absent has the value `None`. Nothing is imported."""
    imported = {it.partition(".")[0] for it in imports_in(code, scope)}
    for (root, *rest), _ in _paths(code):
        value = sys.modules.get(root) if root.partition(".")[0] in imported else scope.get(root)
        if not issubclass(type(value), ModuleType):
            continue
        path = str(vars(value).get("__name__"))
        for name in rest:
            if not issubclass(type(value), ModuleType | type):
                break
            path, value = f"{path}.{name}", inspect.getattr_static(value, name, None)
        yield path, value


def imports_in(code: CodeType, scope: Mapping[str, Any]) -> Iterator[str]:
    for name in _import_statements(code):
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(name, scope.get("__package__"))
        yield name


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """From Python 3.13, one can stand for two that each name a variable."""
    for it in dis.get_instructions(code):
        if len(parts := re.findall("(?:LOAD|STORE)_FAST", it.opname)) == 2:
            pairs = zip(parts, it.argval, strict=True)
            yield from (it._replace(opname=part, argval=name) for part, name in pairs)
        elif it.opname != "EXTENDED_ARG":
            yield it


@functools.lru_cache(maxsize=4096)
def _import_statements(code: CodeType) -> list[str]:
    steps = [*_instructions(code)]
    pairs = zip(steps, steps[2:], strict=False)
    return ["." * level.argval + it.argval for level, it in pairs if it.opname == "IMPORT_NAME"]


@functools.lru_cache(maxsize=4096)
def _paths(code: CodeType) -> list[tuple[list[str], str]]:
    """Each with the constant text that its argument starts with, or that is sought in it."""
    steps = [it for it in _instructions(code) if it.opname != "PUSH_NULL"]
    found, imported, aliases = [], "", dict[str, str]()
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            imported = step.argval
            if steps[at + 1].opname.startswith("STORE_") and "." not in imported:
                aliases[steps[at + 1].argval] = imported
        elif step.opname == "IMPORT_FROM":
            found.append(([imported, step.argval], ""))
        elif step.opname.startswith(_LOADS) and type(step.argval) is str:
            end = at + 1
            while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                end += 1
            operand = steps[at - 1] if steps[end].opname == "CONTAINS_OP" else steps[end]
            is_text = operand.opname == "LOAD_CONST" and type(operand.argval) is str
            path = [
                aliases.get(step.argval, step.argval),
                *(it.argval for it in steps[at + 1 : end]),
            ]
            found.append((path, operand.argval if is_text else ""))
    return found
