"""The compiler's constants and tables of plain values that the program's files name.

Nothing says what they held when PyTorch shipped them. But a program that changes one has to spell
out its name and that of its module, so those are in the key by their contents.
"""

import collections
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from torch.utils._ordered_set import OrderedSet

from ..._pytorch import layers, origins, scans, state
from ..._pytorch.imports import after_import
from . import _program
from ._authors import is_of_program

_PACKAGES = (*scans.COMPILER, "torch._subclasses", "torch._higher_order_ops", "torch._meta_")
_PRIVATE = re.compile("|".join(it.removeprefix("torch.") for it in _PACKAGES).encode())
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.ChainMap)
_TABLES = (*_MAPPINGS, list, tuple, set, frozenset, OrderedSet)
# A compile changes these.
_FOR_THE_RECORD = re.compile(r"(?i)(?<!\.code)cache|count|metrics|record|_seen|fallbacks$|realized")
# What the modules that were imported since the first compile held at that time.
_as_shipped: set[tuple[str, str]] = set()


def found() -> Iterator[tuple[str, str]]:
    """A compile imports modules that a load does not, so those count only once they differ."""
    modules = scans.select(sys.modules, lambda it: type(it) is ModuleType and is_of_program(it))
    for path in sorted(filter(None, {vars(it).get("__file__") for _, it in modules})):
        words, titles = _named_in(path)
        for module in filter(None, map(sys.modules.get, titles)):
            yield from (it for it in _contents(words, module) if it not in _as_shipped)


@functools.cache
def _named_in(path: str) -> tuple[frozenset[str], list[str]]:
    """The words of a file, and the compiler's modules whose names are made of them."""
    if not _PRIVATE.search(source := _program.source(path)):
        return frozenset(), []
    words = frozenset(map(bytes.decode, re.findall(rb"\w+", source)))
    titles = [*_modules_among(words, "torch", origins.TORCH)]
    for title in set(titles) - sys.modules.keys():
        after_import(title, lambda module: _as_shipped.update(_contents(words, module)))
    return words, titles


def _modules_among(words: frozenset[str], package: str, folder: str) -> Iterator[str]:
    for name in sorted(words & {it.removesuffix(".py") for it in os.listdir(folder)}):
        if (title := f"{package}.{name}").startswith(_PACKAGES):
            yield title
            if os.path.isdir(inner := os.path.join(folder, name)):
                yield from _modules_among(words, title, inner)


def _contents(words: frozenset[str], module: ModuleType) -> Iterator[tuple[str, str]]:
    yield from _named(module.__name__, module, words)
    for kind in (it for it in scans.classes_of(module) if it.__name__ in words):
        yield from _named(f"{module.__name__}.{kind.__name__}", kind, words)


def _named(title: str, owner: Any, words: frozenset[str]) -> Iterator[tuple[str, str]]:
    for name in sorted(it for it in words & vars(owner).keys() if not it.startswith("__")):
        value, path = vars(owner)[name], f"{title}.{name}"
        # The compiler keeps its state in a module's other variables.
        is_fixed = name.isupper() or type(value) in _TABLES or isinstance(owner, type)
        if not is_fixed or _FOR_THE_RECORD.search(path):
            continue
        if text := _text(value, has_operators=name.isupper()):
            yield path, text
        elif isinstance(value, Mapping) and type(value) not in _MAPPINGS:
            yield path, type(value).__name__


def _text(value: Any, *, has_operators: bool) -> str | None:
    """`None` unless it is made of plain values."""
    if state.is_operator(value):
        return str(value) if has_operators else None
    if layers.is_shown(value):
        return repr(value)
    if type(value) not in _TABLES:
        return None
    members = value.items() if type(value) in _MAPPINGS else value
    found = (_text(it, has_operators=has_operators) for it in members)
    if len(texts := [*itertools.takewhile(bool, found)]) < len(members):
        return None
    return str(texts if type(value) in (list, tuple) else sorted(map(str, texts)))
