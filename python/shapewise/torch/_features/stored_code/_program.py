"""The program as a whole: the code of its own modules, and the versions of its packages.

Conditions are meant to catch every change that bears on a frame. This catches an edit even where
they have a gap, for the price of one trace.
"""

import ast
import contextlib
import functools
import hashlib
import os
import re
import sys
import warnings
import zipimport
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from ..._fingerprint import long_digest
from ..._pytorch import origins, scans

# The host's key has the releases of the first three. `shapewise run` writes the last.
_LEFT_OUT = {"torch", "shapewise", "triton", "sitecustomize", "__mp_main__"}


class Program(NamedTuple):
    # By name: a digest of the module's file, one of its code alone, and one of each definition.
    modules: dict[str, tuple[str, str, str]]
    # By the name under which it is imported: the distributions that it is part of, and its version.
    packages: dict[str, tuple[list[str], str]]

    @classmethod
    def loaded(cls) -> "Program":
        program = cls({}, {})
        for name in sorted(it for it in list(sys.modules) if type(it) is str):
            top = name.partition(".")[0]
            path = None if top in _LEFT_OUT or top in program.packages else _file(name)
            if path is None or origins.is_of_releases(path):
                continue
            root = _root(name, path)
            if name != "__main__" and (distributions := _providers(root).get(top)):
                program.packages[top] = distributions, _version(top, root, distributions)
            elif path.endswith((".py", ".pyc")) or name == "__main__":
                program.modules[name] = _file_digest(path), *_code_digests(path)
        return program

    def identity(self) -> str:
        return repr([{name: code for name, (_, code, _) in self.modules.items()}, self.packages])

    def change(self) -> str | None:
        """What differs in this process. A module that it has not loaded plays no part in it yet."""
        for name, (file, code, definitions) in self.modules.items():
            path = _file(name)
            if path is not None and _file_digest(path) != file and _code_digests(path)[0] != code:
                return _edit(definitions, _code_digests(path)[1], os.path.basename(path))
        for name, (distributions, version) in self.packages.items():
            if (path := _file(name)) is not None:
                now = _version(name, _root(name, path), distributions)
                if now != version:
                    return f"the version of {name}: {version}, now {now or 'none'}"
        return None


def _attribute(module: str, name: str) -> Any:
    found = sys.modules.get(module)
    return scans.members(found).get(name) if issubclass(type(found), ModuleType) else None


def _file(module: str) -> str | None:
    path = _attribute(module, "__file__")
    if path is None and "." not in module:
        # A namespace package has a folder, and no file.
        locations = getattr(_attribute(module, "__path__"), "_path", None)
        path = locations and os.path.join(locations[0], "__init__.")
    return path if type(path) is str else None


def _root(module: str, path: str) -> str:
    """The folder on the import path in which a module was found."""
    is_package = os.path.basename(path).startswith("__init__.")
    for _ in range(module.count(".") + 1 + is_package):
        path = os.path.dirname(path)
    return path


@functools.cache
def source(path: str) -> bytes:
    """Read once, since the process goes on running what it loaded whatever happens to the file."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    with contextlib.suppress(ImportError, OSError):
        return zipimport.zipimporter(os.path.dirname(path)).get_data(path)
    return b""


@functools.cache
def _file_digest(path: str) -> str:
    return hashlib.blake2b(source(path), digest_size=16).hexdigest()


def parse(path: str) -> ast.Module | None:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source(path))
    return None


@functools.cache
def _code_digests(path: str) -> tuple[str, str]:
    with contextlib.suppress(RecursionError):
        if tree := parse(path):
            return long_digest([ast.dump(tree)]), " ".join(_definitions(tree.body, ""))
    return _file_digest(path), ""


def _definitions(body: list[ast.stmt], prefix: str) -> Iterator[str]:
    """`name=digest` for each function and method, only to say which one was edited."""
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _definitions(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield f"{prefix}{node.name}={long_digest([ast.dump(node)])[:6]}"


def _edit(before: str, now: str, file: str) -> str:
    names = sorted({it.partition("=")[0] for it in {*before.split()} ^ {*now.split()}})
    if len(names) > 1:
        return f"{names[0]} and {len(names) - 1} more were edited, in {file}"
    return f"{names[0]} was edited, in {file}" if names else f"{file} was edited"


@functools.cache
def _distributions(root: str) -> dict[str, str]:
    """The folder with the metadata of each distribution that is installed in `root`."""
    try:
        names = sorted(it for it in os.listdir(root or ".") if it.endswith(".dist-info"))
    except OSError:
        return {}
    stems = (it.removesuffix(".dist-info").partition("-")[0] for it in names)
    folders = (os.path.join(root, it) for it in names)
    return dict(zip((re.sub(r"[._]+", "_", it).lower() for it in stems), folders, strict=True))


@functools.cache
def _providers(root: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name, folder in _distributions(root).items():
        tops = set(re.findall(r"(?m)^(\w+)[/.]", _text(folder, "RECORD"))) or {name}
        for top in tops:
            found.setdefault(top, []).append(name)
    return found


def _version(package: str, root: str, distributions: list[str]) -> str:
    own = _attribute(package, "__version__")
    versions = [_installed_version(_distributions(root).get(it)) for it in distributions]
    return ", ".join(dict.fromkeys(filter(None, [*versions, own if type(own) is str else ""])))


@functools.cache
def _installed_version(folder: str | None) -> str:
    found = folder and re.search(r"(?m)^Version: *(\S+)", _text(folder, "METADATA", 4096))
    return found[1] if found else ""


def _text(folder: str, name: str, most: int = -1) -> str:
    try:
        with open(os.path.join(folder, name), encoding="utf-8", errors="replace") as file:
            return file.read(most)
    except OSError:
        return ""
