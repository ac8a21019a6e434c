"""Whose code a value belongs to, which decides how far untraced code is followed and trusted."""

import contextlib
import enum
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from ..._pytorch import layers, origins, scans, untraced
from ..._pytorch.declarations import Hidden
from . import _listed, _outside, _parts
from ._kinds import can_change

# A package may use these parts of Python too, as most do for locks, messages and releases.
_USUAL = {"sys", "importlib", "inspect", "traceback", "thread", "threading", "contextvars", "json"}
_USUAL |= {"textwrap", "pprint", "struct", "future__"}
# The settings of these are in every key.
KNOWN = ("torch", "triton", "shapewise")


class Author(enum.Enum):
    """Of the code that has led to a value."""

    # Python or PyTorch.
    RELEASE = enum.auto()
    # Its version stands for what cannot be described.
    PACKAGE = enum.auto()
    # It may use only the listed parts of Python and PyTorch.
    PROGRAM = enum.auto()


class Trust:
    """During a walk: whose code has led here, and the first thing that no description covers."""

    def __init__(self, enters_packages: bool) -> None:
        self.enters_packages, self.author = enters_packages, Author.RELEASE
        self.unknown: Hidden | None = None
        self.has_met_program = False

    @property
    def is_within_program(self) -> bool:
        return self.author is Author.PROGRAM

    @contextlib.contextmanager
    def within(self, author: Author) -> Iterator[None]:
        outer, self.author = self.author, author
        self.has_met_program |= self.is_within_program
        yield
        self.author = outer

    def enters(self, module: Any) -> bool:
        package = str(getattr(module, "__dict__", {}).get("__name__")).partition(".")[0]
        is_known = package in (*KNOWN, *origins.DEPENDENCIES) or package in sys.stdlib_module_names
        return is_of_program(module) or (self.enters_packages and not is_known)

    def author_of(self, module: Any) -> Author:
        if is_of_program(module):
            return Author.PROGRAM
        return Author.PACKAGE if self.enters(module) else Author.RELEASE

    def leaves_out(self, what: str | Hidden) -> None:
        self.unknown = self.unknown or (Hidden(what) if isinstance(what, str) else what)

    def lacks(self, what: str | Hidden) -> None:
        """For what has no contents to show, such as a lock or a native object. Nearly every
        package can reach some, and its version stands for them."""
        if self.author is not Author.PACKAGE:
            self.leaves_out(what)

    def require_listed(self, path: str) -> None:
        if self.is_within_program and (untraced.is_refused(path) or _listed.is_refused(path)):
            self.leaves_out(path)

    def name_of(self, value: Any) -> str:
        """Of a function or a class, which may be one that no name can stand for."""
        if _outside.is_reader(path := f"{value.__module__}.{value.__qualname__}"):
            self.leaves_out(path)
        if not (issubclass(type(value), type) and is_of_program(module_of(value))):
            self.require_listed(path)
        if self.is_within_program and untraced.uses_state(value):
            self.leaves_out(path)
        # A result's metadata is unpickled by these names.
        return f"{path.replace('__mp_main__', '__main__')} {_parts.is_under_its_name(value)}"

    def version_of(self, module: object, *, is_whole: bool = False) -> str:
        """It stands for an installed package. `is_whole` is for the module itself, as against
        something that was taken out of it."""
        name = str(module).partition(".")[0]
        is_pythons = name in sys.stdlib_module_names
        if is_pythons and name.lstrip("_") not in _listed.PURE:
            # Each use of `os` is judged where the code makes it.
            is_usual = name.lstrip("_") in _USUAL or (is_whole and name == "os")
            (self.lacks if is_usual else self.leaves_out)(f"the module {module}")
        package = None if is_pythons else sys.modules.get(name)
        return f"{module} {getattr(package, '__dict__', {}).get('__version__', '')}"


def module_of(kind: type) -> ModuleType | None:
    """A class that a call of `ABCMeta`, `make_dataclass` or `exec` has made names their module."""
    module = sys.modules.get(kind.__module__)
    is_made = kind.__module__ in ("abc", "types")
    if kind.__module__ == "builtins":
        # An extension's class may name it too.
        members = vars(kind) if can_change(kind) else {}
        is_made = "__weakref__" in members or FunctionType in map(type, members.values())
    is_made = is_made and all(it is not kind for it in vars(module).values())
    return sys.modules["__main__"] if is_made else module


def has_programs_class(value: Any) -> bool:
    """Whether the class that it is, or has, is the program's or comes from one of those."""
    kind = value if issubclass(type(value), type) else type(value)
    return any(is_of_program(module_of(it)) for it in kind.__mro__)


def is_of_program(module: Any) -> bool:
    own = scans.members(module)
    package, file = str(own.get("__name__")).partition(".")[0], own.get("__file__") or ""
    # A module of the program's may have the name of one of Python's.
    if package == "torch" or (package in sys.stdlib_module_names and not file.endswith(".py")):
        return False
    return package == "__main__" or layers.is_of_program(file)
