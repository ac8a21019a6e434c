"""What a function that is not traced leads to: its globals, its closure and its imports."""

import builtins
import collections
import sys
import types
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch.utils._pytree import tree_leaves

from ..._pytorch import layers, untraced
from . import _outside, _parts
from ._ambient import OF_LEVELS, Mentions
from ._authors import PURE, Author, Trust
from ._bytecode import code_digest, nested

_IMPURE_BUILTINS = {"open", "input", "eval", "exec", "__import__", "globals", "vars", "hash"}
_HOMES_OF_BUILTINS = ("builtins", "io", "_io", "_sitebuiltins")
_BY_COMPUTED_NAME = {"getattr", "hasattr", "dir", "__dict__", "__getattribute__", "getmembers"}
_BY_COMPUTED_NAME |= {"attrgetter", "methodcaller"}


class Functions:
    """Those that one walk meets."""

    def __init__(self, trust: Trust, mentions: Mentions) -> None:
        self._trust, self._mentions = trust, mentions
        #: Whether one of the program's looks up an attribute whose name it computes.
        self.has_computed_names = False

    def contents(self, function: FunctionType) -> Iterator[Any]:
        code, scope = function.__code__, function.__globals__
        # A dataclass's methods are generated, in the module of the class.
        path = scope.get("__file__") if code.co_filename == "<string>" else None
        is_programs = layers.is_of_program(path or code.co_filename)
        is_entered = is_programs or self._trust.enters(sys.modules.get(str(scope.get("__name__"))))
        yield from (self._trust.name_of(function), function.__name__)
        if str(scope.get("__name__")).startswith("torch.distributed"):
            # It may have been imported under another name.
            self._mentions.names.add(function.__name__)
        yield None if is_programs else self._trust.version_of(scope.get("__name__"))
        # Not every package says which version it is.
        yield code_digest(code) if is_entered else None
        free = dict(_parts.free_variables(function))
        is_packages = is_entered or self._trust.author is Author.PACKAGE
        others = Author.PACKAGE if is_packages else Author.RELEASE
        with self._trust.within(Author.PROGRAM if is_programs else others):
            if is_programs:
                yield from self._taken(code, collections.ChainMap(free, scope))
            if is_entered:
                yield from self._globals(function, is_programs)
            elif "registry" in vars(function):
                # It comes from `functools.singledispatch`.
                yield vars(function)["registry"]
            for name, contents in free.items():
                # PyTorch's wrappers hold its own tables and caches too.
                if is_entered or callable(contents) or _parts.is_constant(contents):
                    yield self._named(code, name, contents)

    def _named(self, code: types.CodeType, name: str, value: Any) -> Any:
        """The program's code has been searched for the parts that it takes of such a module."""
        if self._trust.is_within_program and issubclass(type(value), ModuleType):
            path = str(vars(value).get("__name__"))
            if path.partition(".")[0] in ("torch", "numpy"):
                return self._trust.version_of(path)
        return _parts.as_read(code, name, value)

    def _taken(self, code: types.CodeType, scope: Mapping[str, Any]) -> Iterator[Any]:
        for path, value in (found for it in nested(code) for found in _outside.taken(it, scope)):
            if path.partition(".")[0] not in ("torch", "numpy", *PURE):
                continue
            if path == "logging.getLogger" and OF_LEVELS & {*code.co_names}:
                self._trust.leaves_out("the level of a logger")
            elif value is None:
                # It may be a part that is loaded on its first use.
                self._trust.require_listed(path)
            elif not untraced.is_of_the_compiler(path) and not _parts.is_native_method(value):
                yield from (path, value)

    def _globals(self, function: FunctionType, is_programs: bool) -> Iterator[Any]:
        code, scope = function.__code__, function.__globals__
        names = dict.fromkeys(name for it in nested(code) for name in it.co_names)
        constants = tree_leaves([it.co_consts for it in nested(code)])
        constants += [part for it in constants if type(it) is frozenset for part in it]
        texts = [it for it in constants if type(it) is str]
        self._mentions.names.update(names, texts)
        if is_programs:
            self._mentions.programs.update(names, filter(str.isidentifier, texts))
            self.has_computed_names |= not _BY_COMPUTED_NAME.isdisjoint(names)
            # An object's own hash only finds it in tables.
            used = names.keys() - scope.keys() - ({"hash"} if code.co_name == "__hash__" else set())
            for name in sorted(_IMPURE_BUILTINS & used):
                self._trust.lacks(f"{name}()")
        elif "open" in names.keys() - scope.keys():
            self._trust.leaves_out("open()")
        for path, start in (use for it in nested(code) for use in _outside.uses(it, scope)):
            if start:
                self._mentions.starts.add(start.upper())
            elif start is not None or _outside.is_reader(path):
                self._trust.leaves_out(path)
        for module in (name for it in nested(code) for name in _outside.imports_in(it, scope)):
            if module.partition(".")[0] in ("torch", *PURE):
                continue
            if is_programs:
                self._trust.lacks(f"the module {module}")
            elif module.partition(".")[0] in sys.stdlib_module_names:
                yield self._trust.version_of(module, is_whole=True)
            else:
                yield sys.modules.get(module)
        for name in (it for it in names if it in scope):
            yield from (name, self._named(code, name, scope[name]))
        for name in (it for it in names if it not in scope and not it.startswith("_")):
            # Programs put settings there for all their modules to see.
            if name in vars(builtins):
                it = vars(builtins)[name]
                is_pythons = callable(it) and getattr(it, "__module__", None) in _HOMES_OF_BUILTINS
                yield from (name, _parts.put_there(name, it) if is_pythons else it)
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
