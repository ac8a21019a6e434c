"""Whose code a value belongs to, which decides how far untraced code is followed and trusted."""

import enum
import sys
from types import ModuleType
from typing import Any

from ..._pytorch import layers

# The parts of Python's library whose functions read nothing but their arguments.
PURE = {"abc", "argparse", "builtins", "collections", "contextlib", "copy", "dataclasses", "enum"}
PURE |= {"functools", "itertools", "logging", "math", "operator", "re", "types", "typing"}
PURE |= {"warnings", "hashlib", "weakref", "fractions", "string", "numbers", "heapq", "bisect"}
# The parts that a package may use too, as most do for locks, messages and checks of releases.
USUAL = {"sys", "importlib", "inspect", "traceback", "thread", "threading", "contextvars", "json"}
USUAL |= {"textwrap", "pprint", "struct", "future__"}
# The settings of these are in every key.
KNOWN = ("torch", "triton", "shapewise")


class Author(enum.Enum):
    """Of the code that has led to a value."""

    # Python or PyTorch.
    RELEASE = enum.auto()
    # Its version stands for what cannot be described.
    PACKAGE = enum.auto()
    # It may use only the listed parts of PyTorch.
    PROGRAM = enum.auto()


def module_of(kind: type) -> ModuleType | None:
    """A class that `ABCMeta` or `make_dataclass` was called to make names their module."""
    module = sys.modules.get(kind.__module__)
    is_made = kind.__module__ in ("abc", "types") and all(
        it is not kind for it in vars(module).values()
    )
    return sys.modules["__main__"] if is_made else module


def is_of_program(module: Any) -> bool:
    own = getattr(module, "__dict__", {})
    package = str(own.get("__name__")).partition(".")[0]
    if package == "torch" or package in sys.stdlib_module_names:
        return False
    return package == "__main__" or layers.is_of_program(own.get("__file__") or "")
