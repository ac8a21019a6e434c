"""Finds where the program's own files reach into the compiler.

What such a line changes may be anywhere, so a search of the compiler cannot be sure to find it. The
line itself is in the program's text, whether or not this run has come to it.
"""

import ast
import functools
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple, cast

from ...._native import Cure
from ..._pytorch import libraries, private_names, scans
from . import _program
from ._authors import is_of_program
from ._reasons import NotStorable

# These change an attribute of their first argument, or the attribute that it names.
_WRITERS = {"setattr", "delattr", "vars", "patch", "object", "multiple"}
# A name in a text is not looked up by these.
_ABOUT_A_NAME = {"getLogger", "hasattr", "filterwarnings", "startswith", "find_spec"}


class _Use(NamedTuple):
    line: int
    path: str
    is_written: bool


def require_harmless() -> None:
    own = scans.select(sys.modules, lambda it: _is_module(it) and is_of_program(it))
    modules = [it for _, it in own]
    # One file may import a module of the compiler's for another.
    handed = frozenset(name for it in modules for name in _inside_modules(it))
    for module in modules:
        file = scans.members(module).get("__file__") or ""
        for line, path, is_written in _uses(module, file, handed):
            if not private_names.is_harmless(path, is_written=is_written):
                libraries.set_aside()
                place, verb = f"{os.path.basename(file)}:{line}", ("uses", "changes")[is_written]
                raise NotStorable(f"{place} {verb} {path}, which no key covers", Cure.UseHooks)


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _inside_modules(module: ModuleType) -> Iterator[str]:
    for name, it in scans.select(scans.members(module), lambda it: type(it) is ModuleType):
        if private_names.is_inside(str(vars(it).get("__name__"))):
            yield name


@functools.cache
def _uses(module: ModuleType, file: str, handed: frozenset[str]) -> list[_Use]:
    is_python = file.endswith((".py", ".pyc")) or module is sys.modules.get("__main__")
    source = _program.source(file) if is_python else b""
    if not (private_names.WORD.search(source) or any(it.encode() in source for it in handed)):
        return []
    if (tree := _program.parse(file)) is None:
        # Bytecode shows its names, and not what it does with them.
        return [_Use(1, "torch._inductor", False)] if private_names.WORD.search(source) else []
    return sorted({it for it in _File(module, tree).uses() if private_names.is_inside(it.path)})


class _File:
    def __init__(self, module: ModuleType, tree: ast.Module) -> None:
        self._globals = scans.members(module)
        # Each node that may run, with the one that it is part of.
        self._parents: dict[ast.AST, ast.AST] = {}
        pending: list[ast.AST] = [tree]
        for node in pending:
            pending += (children := _run_by(node))
            self._parents |= dict.fromkeys(children, node)
        # What the imports of any scope have bound each name to.
        self._imported: dict[str, set[str]] = {}
        for _, name, path in self._imports():
            self._imported.setdefault(name, set()).add(path)

    def uses(self) -> Iterator[_Use]:
        names = (it for it in self._parents if isinstance(it, ast.Name))
        named = {it.id for it in names if isinstance(it.ctx, ast.Load)}
        for line, name, path in self._imports():
            # It may be imported for another file.
            if name not in named and not private_names.is_module(path):
                yield _Use(line, path.removesuffix(".*"), False)
        for node, parent in self._parents.items():
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                yield from self._uses_from(node, node.id)
            elif isinstance(node, ast.Attribute):
                yield from self._uses_on_anything(node)
            elif (
                isinstance(node, ast.Constant)
                and type(node.value) is str
                and private_names.is_inside(node.value)
            ):
                # Such a table gives each module's logger a level.
                is_key = node in getattr(parent, "keys", ()) and private_names.is_module(node.value)
                is_idle = is_key or isinstance(parent, ast.Compare | ast.Expr)
                if not (is_idle or _callee(parent) in _ABOUT_A_NAME):
                    yield _Use(node.lineno, node.value, self._is_written(node))

    def _imports(self) -> Iterator[tuple[int, str, str]]:
        for node in self._parents:
            if isinstance(node, ast.Import):
                for it in node.names:
                    path = it.name if it.asname else it.name.partition(".")[0]
                    yield node.lineno, it.asname or path, path
            elif isinstance(node, ast.ImportFrom):
                package = str(self._globals.get("__package__")).rsplit(".", max(node.level - 1, 0))
                home = ".".join(filter(None, (package[0] * bool(node.level), node.module)))
                for it in node.names:
                    yield node.lineno, it.asname or it.name, f"{home}.{it.name}"

    def _uses_from(self, start: ast.Name, name: str) -> Iterator[_Use]:
        node, steps = self._run_from(start)
        imported = [[*it.split("."), *steps] for it in self._imported.get(name, ())]
        paths = {*map(".".join, imported), *_paths(self._globals.get(name), steps)}
        paths.update(it for first, *rest in imported for it in _paths(sys.modules.get(first), rest))
        yield from (it for path in paths for it in self._use(node, path))

    def _uses_on_anything(self, start: ast.Attribute) -> Iterator[_Use]:
        """A variable may hold `torch`, or an operator."""
        node, steps = self._run_from(start)
        if private_names.OF_OPERATORS.fullmatch(start.attr):
            yield from self._use(start, start.attr)
        elif start.attr in private_names.DISTINCT and steps and _last_name(start.value) != "_C":
            yield from self._use(node, ".".join(("torch", start.attr, *steps)))

    def _run_from(self, node: ast.expr) -> tuple[ast.expr, list[str]]:
        """The longest run of attributes that starts there, and their names."""
        steps = []
        while step := _attribute(parent := self._parents[node], node):
            node = cast(ast.expr, parent)
            steps.append(step)
        return node, steps

    def _use(self, node: ast.expr, path: str) -> Iterator[_Use]:
        parent = self._parents[node]
        if not (_callee(parent) == "hasattr" or (_is_hook(path) and self._decorates(parent))):
            path += _reading(parent, node) if path.endswith("_table") else ""
            yield _Use(node.lineno, path, self._is_written(node))

    def _decorates(self, call: ast.AST) -> bool:
        """Whether its result is given a function that is written there."""
        above = self._parents.get(call)
        if isinstance(above, ast.Call) and above.func is call:
            return [*map(type, above.args)] == [ast.Lambda]
        decorators = getattr(above, "decorator_list", [])
        inner = decorators[decorators.index(call) :] if call in decorators else []
        return bool(inner) and all(_is_hook(_callee(it) or "") for it in inner)

    def _is_written(self, node: ast.AST) -> bool:
        parent = self._parents[node]
        is_first = isinstance(parent, ast.Call) and parent.args[:1] == [node]
        if isinstance(parent, ast.keyword) and parent.arg == "target":
            is_first, parent = True, self._parents[parent]
        is_target = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        return is_target or (is_first and _callee(parent) in _WRITERS)


def _paths(value: object, steps: list[str]) -> Iterator[str]:
    """The names of what those attributes lead to, through the program's modules."""
    if _is_module(value):
        members = scans.members(value)
        yield ".".join((str(members.get("__name__")), *steps))
        if steps and is_of_program(value):
            yield from _paths(members.get(steps[0]), steps[1:])


def _run_by(node: ast.AST) -> list[ast.AST]:
    """Its parts, other than what is only for a type checker."""
    if isinstance(node, ast.If) and _last_name(node.test) == "TYPE_CHECKING":
        return [*node.orelse]
    hints = getattr(node, "annotation", None), getattr(node, "returns", None)
    return [it for it in ast.iter_child_nodes(node) if it not in hints]


def _attribute(node: ast.AST, owner: ast.AST) -> str | None:
    """The one that `node` takes of `owner`."""
    if isinstance(node, ast.Call) and _callee(node) == "getattr" and node.args[:1] == [owner]:
        name = getattr(node.args[1], "value", None) if node.args[1:] else None
        return name if type(name) is str else None
    return node.attr if isinstance(node, ast.Attribute) else None


def _is_hook(path: str) -> bool:
    return bool(private_names.DECORATORS.fullmatch(path.rpartition(".")[2]))


def _reading(node: ast.AST, table: ast.AST) -> str:
    """The method by which `node` only reads it, if any."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        return ".__getitem__"
    return ".__contains__" if table in getattr(node, "comparators", ()) else ""


def _callee(node: ast.AST) -> str | None:
    return _last_name(node.func) if isinstance(node, ast.Call) else None


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)
