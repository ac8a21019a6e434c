"""Finds in a function's bytecode what it takes from modules, and from outside the process."""

import contextlib
import dis
import enum
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from ._spelling import instructions, is_subscript, key_at, steps_of

# The functions that read a file or a generator's state, in packages whose code is not followed.
_READER = re.compile(
    r"torch(\.(jit|export|serialization|random))?\.(load|from_file|initial_seed)"
    r"|numpy\.(load|loadtxt|genfromtxt|fromfile|memmap|random\b.*)|(\w+\.)*safe_open"
)
# Anything else in `os` asks about the host.
_OF_OS = re.compile(r"os\.(?!(environ|getenv|sep|path\.(join|dirname|basename|splitext))\b).+")
_ENVIRONMENT = re.compile(r"os\.(environ|getenv)\b")
ABSENT = object()


class Taken(NamedTuple):
    # The last module on the way.
    home: Any
    path: str
    value: Any
    # Whether the code sets or deletes an attribute of it.
    is_set: bool
    # The variable of the environment that it looks up, if the code spells that out.
    variable: str | None
    # The places of the instructions that take an attribute of a module on the way.
    places: range


class _Start(enum.Enum):
    GLOBAL = enum.auto()
    FREE = enum.auto()
    LOCAL = enum.auto()
    # What an `import` statement has found, and the same as it is put into a local variable.
    IMPORT = enum.auto()
    BINDING = enum.auto()


class _Path(NamedTuple):
    start: _Start
    names: list[str]
    # The constant text that its argument starts with, or that is sought in it.
    operand: str = ""
    is_set: bool = False
    # The places of the instructions that take its attributes.
    places: range = range(0)


# By the first two words of an instruction's name. What a write does depends on what was there.
_STARTS = {"LOAD_GLOBAL": _Start.GLOBAL, "LOAD_NAME": _Start.GLOBAL, "LOAD_FAST": _Start.LOCAL}
_STARTS |= {"STORE_GLOBAL": _Start.GLOBAL, "DELETE_GLOBAL": _Start.GLOBAL}
_STARTS |= {"LOAD_DEREF": _Start.FREE, "LOAD_CLASSDEREF": _Start.FREE, "LOAD_FROM": _Start.FREE}


def is_reader(path: str) -> bool:
    return bool(_READER.fullmatch(path) or _OF_OS.fullmatch(path))


def uses(code: CodeType, scope: Mapping[str, Any]) -> Iterator[tuple[str, str | None]]:
    """Each dotted name in the code, with its module's real name. If it is the environment, also how
    the variable's name starts, which is empty if that is computed."""
    for _, (root, *rest), operand, *_ in _paths(code):
        if isinstance(module := scope.get(root), ModuleType):
            root = str(vars(module).get("__name__"))
        path = ".".join([root, *rest])
        yield path, _variable(path, operand)


def _variable(path: str, operand: str) -> str | None:
    return re.split("[%{]", operand)[0] if _ENVIRONMENT.match(path) else None


def globals_in(code: CodeType) -> Iterator[str]:
    return (it.names[0] for it in _paths(code) if it.start is _Start.GLOBAL)


def taken(code: CodeType, scope: Mapping[str, Any], free: Mapping[str, Any]) -> Iterator[Taken]:
    """Each dotted name that starts at a module, as far as modules and PyTorch's classes lead.
    Nothing is imported."""
    tables = {_Start.GLOBAL: scope, _Start.FREE: free, _Start.LOCAL: {}}
    for start, (root, *rest), _, is_set, places in _paths(code):
        if start in tables:
            home = value = tables[start].get(root)
        else:
            # The module may not be loaded yet.
            root, *rest = ".".join([root, *rest]).split(".")
            home = value = sys.modules.get(root)
        if not issubclass(type(value), ModuleType):
            continue
        path, end = str(vars(value).get("__name__")), places.stop - len(rest)
        for name in rest:
            if issubclass(type(value), ModuleType):
                home, path = value, str(vars(value).get("__name__"))
                if name.startswith("__") and name not in vars(value):
                    # Such an attribute, as `__dict__` does, leads to all the others.
                    break
                end += 1
            elif value is not ABSENT and not _is_pytorchs_class(path, value):
                break
            path, value = f"{path}.{name}", inspect.getattr_static(value, name, ABSENT)
        # The uses of the variable that an import has set show what is taken from such a module.
        if not (start is _Start.BINDING and issubclass(type(value), ModuleType)):
            is_environment = _ENVIRONMENT.fullmatch(path) and start is not _Start.BINDING
            variable = key_at(steps_of(code), places.start - 1, end) if is_environment else None
            yield Taken(home, path, value, is_set, variable, range(places.start, end))


def _is_pytorchs_class(path: str, value: Any) -> bool:
    """Under its own name, so that the path says which it is."""
    is_own = issubclass(type(value), type) and value.__module__.partition(".")[0] == "torch"
    return is_own and path.startswith("torch.") and path.endswith(f".{value.__name__}")


def imports_in(code: CodeType, scope: Mapping[str, Any]) -> Iterator[str]:
    for name in _import_statements(code):
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(name, scope.get("__package__"))
        yield name


@functools.lru_cache(maxsize=4096)
def _import_statements(code: CodeType) -> list[str]:
    steps = [*instructions(code)]
    pairs = zip(steps, steps[2:], strict=False)
    return ["." * level.argval + it.argval for level, it in pairs if it.opname == "IMPORT_NAME"]


@functools.lru_cache(maxsize=4096)
def _paths(code: CodeType) -> list[_Path]:
    steps = steps_of(code)
    found, aliases = [], dict[str, list[str]]()
    for store, names in _bindings(steps):
        is_local = store.opname == "STORE_FAST"
        is_followed = is_local and aliases.setdefault(store.argval, names) == names
        found.append(_Path(_Start.BINDING if is_followed else _Start.IMPORT, names))
    for at, step in enumerate(steps):
        if (start := _STARTS.get("_".join(step.opname.split("_")[:2]))) is None:
            continue
        end = at + 1
        # Where two branches join, the attribute is also that of the other's value.
        while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD") and not steps[end].is_jump_target:
            end += 1
        operand = steps[at - 1] if steps[end].opname == "CONTAINS_OP" else steps[end]
        is_text = operand.opname == "LOAD_CONST" and type(operand.argval) is str
        names = [step.argval]
        if start is _Start.LOCAL and step.argval in aliases:
            start, names = _Start.IMPORT, aliases[step.argval]
        names = [*names, *(it.argval for it in steps[at + 1 : end])]
        is_text = is_text and (operand is not steps[end] or _starts_a_key(names, steps, end))
        is_set = steps[end].opname in ("STORE_ATTR", "DELETE_ATTR")
        text = operand.argval if is_text else ""
        found.append(_Path(start, names, text, is_set, range(at + 1, end)))
    return found


def _starts_a_key(names: list[str], steps: list[dis.Instruction], at: int) -> bool:
    """Whether the text at that place is how the key starts that is looked up in what is named."""
    after = steps[at + 1]
    if after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval != "format":
        return False
    if names[-1] != "environ":
        return True
    # It may have been handed on, with the text as another argument.
    uses = (it for it in steps[at:] if it.opname.startswith("CALL") or is_subscript(it))
    return is_subscript(next(uses, after))


def _bindings(steps: list[dis.Instruction]) -> Iterator[tuple[dis.Instruction, list[str]]]:
    """Each store of what an `import` statement has found, with the dotted name of that."""
    module, takes_names = "", False
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            module, takes_names = step.argval, steps[at - 1].argval is not None
        if step.opname.startswith("IMPORT_") and steps[at + 1].opname.startswith("STORE_"):
            if step.opname == "IMPORT_NAME":
                yield steps[at + 1], [module.partition(".")[0]]
            else:
                yield steps[at + 1], [module, *[step.argval] * takes_names]
