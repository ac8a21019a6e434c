"""Describes code of the program's that the compiler runs, with all that the code can read.

A pass, a decomposition or a lowering is not traced, so nothing records what it has read. This
follows its closure, the globals that it names and their attributes. Where the trail leaves the
process, as to a file or the environment, the description says so. So it does where the program's
own code uses a part of PyTorch that is not listed.
"""

import builtins
import collections
import contextlib
import contextvars
import enum
import functools
import logging
import re
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.utils._config_module

from ...._native import Cure
from ..._fingerprint import long_digest
from ..._pytorch import (
    aten,
    declarations,
    extensions,
    layers,
    origins,
    replacements,
    state,
    subclasses,
    triton_kernels,
    untraced,
)
from . import _outside, _parts
from ._ambient import OF_LEVELS, Mentions
from ._authors import KNOWN, PURE, USUAL, Author, is_of_program, module_of
from ._bytecode import code_digest, nested
from ._kinds import (
    is_its_repr,
    is_of_ranks,
    is_opaque,
    is_plain,
    parts_of_annotation,
    text_of,
    value_of,
)
from ._reasons import NotStorable

_MOST_VALUES, _MOST_ELEMENTS = 50_000, 4096
_IMPURE_BUILTINS = {"open", "input", "eval", "exec", "__import__", "globals", "vars", "hash"}
_CACHED = type(functools.cache(len))
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    _CACHED: ("__wrapped__",),
    slice: ("start", "stop", "step"),
    re.Pattern: ("pattern", "flags"),
}
_ABOUT_A_CLASS = re.compile(
    r"_abc_impl|__(dict|weakref|doc|module|annotat\w+|slotnames|firstlineno|dataclass_\w+)__"
)
_BY_COMPUTED_NAME = {"getattr", "hasattr", "dir", "__dict__", "__getattribute__", "getmembers"}
_BY_COMPUTED_NAME |= {"attrgetter", "methodcaller"}


class Reach(NamedTuple):
    digest: str
    # The first thing that the code can read and the digest does not cover.
    unknown: str | None = None

    def whole(self, subject: str) -> str:
        """The digest, if it covers all that `subject` can read."""
        if self.unknown:
            reason = f"{subject} can read {self.unknown}, which no key covers"
            raise NotStorable(reason, Cure.ReadOnce)
        return self.digest


def of(value: Any, *, enters_packages: bool = True, differentiates: bool = False) -> Reach:
    """A package's version stands for its code, and `enters_packages` follows that code to the
    settings and tables that it reads. `differentiates` is for code that runs before autograd, so
    that the gradients of the operators that it names are compiled in."""
    return _Walk(enters_packages, differentiates).reach(value)


def of_pass(value: Any, *, differentiates: bool) -> Reach:
    """A pass can compute on real tensors, and read all that a graph's nodes have noted."""
    walk = _Walk(enters_packages=True, differentiates=differentiates)
    reach = walk.reach(value)
    return reach._replace(unknown=reach.unknown or walk.beyond_the_graph())


class _Walk:
    def __init__(self, enters_packages: bool, differentiates: bool) -> None:
        self._enters_packages, self._differentiates = enters_packages, differentiates
        self.parts: list[str] = []
        self.unknown: str | None = None
        # Each object is kept, so that its address is not used again.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._mentions = Mentions()
        # The modules outside Python and PyTorch, each with the attributes that have been followed.
        self._modules: list[tuple[ModuleType, set[str]]] = []
        # A pass with a `uuid()` says for itself what else it depends on.
        self._is_within_uuid = self._has_uuid = False
        self._author = Author.RELEASE
        self._has_getattr = False
        # What may be described only in part, as PyTorch's own objects are. The program can set
        # attributes on any of it.
        self._holders: list[Any] = [torch.Tensor]
        self._settings: set[tuple[int, str]] = set()

    def reach(self, value: Any, author: Author = Author.RELEASE) -> Reach:
        self._author = author
        try:
            self.visit(value)
            self.finish()
        except RecursionError:
            return Reach("", "objects that are nested too deeply")
        return Reach(long_digest(self.parts), self.unknown)

    def beyond_the_graph(self) -> str | None:
        return None if self._has_uuid else self._mentions.beyond_the_graph()

    def finish(self) -> None:
        """A module can be handed on, so any function that was met may look into it."""
        is_done, self._is_within_uuid = False, self._has_uuid
        while not is_done:
            is_done = True
            for module, followed in self._modules:
                members = _members_of(module, self._mentions.names)
                for name in sorted(members.keys() - followed):
                    is_done, value = False, members[name]
                    followed.add(name)
                    # An installed package's version stands for its code, but not for its settings.
                    if self._enters(module) or not callable(value):
                        with self._within(self._author_of(module)):
                            self._visit_all([name, value])
            self._author = Author.RELEASE
            for name, value in self._unseen_settings():
                is_done = False
                with self._within(Author.PROGRAM):
                    self._visit_all([name, value])
            for operator in state.custom_operators_among(self._mentions.names):
                is_done &= id(operator) in self._seen
                is_programs = operator.__name__ in self._mentions.programs
                with self._within(Author.RELEASE if is_programs else Author.PACKAGE):
                    self._visit_all([] if id(operator) in self._seen else [operator])
            for kind in self._unseen_subclasses():
                is_done = False
                self.visit(kind)
        if self._has_getattr and any(is_of_program(it) for it, _ in self._modules):
            self._lacks("any attribute of a module")
        if self._mentions.programs & aten.HINTS:
            self._leaves_out("the example of a dynamic size")
        for _, seen in self._seen.values():
            self.parts += _parts.labels_of(seen, self._mentions.programs)
        loggers = [it for _, it in self._seen.values() if issubclass(type(it), logging.Logger)]
        has_lookups = any("__getattr__" in vars(it) for it, _ in self._modules)
        self.parts += self._mentions.answers(loggers, has_lookups)

    def _unseen_settings(self) -> Iterator[tuple[str, Any]]:
        for holder in list(self._holders):
            for name, value in _parts.settings_of(holder, self._mentions.programs):
                if (id(holder), name) not in self._settings:
                    self._settings.add((id(holder), name))
                    yield name, value

    def _unseen_subclasses(self) -> list[type]:
        """A base class can serve as a registry of plugins."""
        if "__subclasses__" not in self._mentions.programs:
            return []
        bases = (it for _, it in self._seen.values() if issubclass(type(it), type))
        entered = (it for it in bases if self._enters(module_of(it)))
        found = (it for base in entered for it in type.__subclasses__(base))
        return [it for it in found if id(it) not in self._seen]

    def visit(self, value: Any) -> None:
        kind = type(value)
        if is_plain(value):
            self._mentions.names.update([value] if kind is str else ())
            self.parts.append(text_of(value))
        elif id(value) in self._seen and kind is not tuple:
            self.parts.append(f"#{self._seen[id(value)][0]}")
        elif len(self.parts) > _MOST_VALUES:
            self._leaves_out("too many objects")
        else:
            if kind is not tuple:
                self._seen[id(value)] = len(self._seen), value
            self.parts.append("(")
            self._visit_all(self._contents(value))
            self.parts.append(")")

    def _visit_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self.visit(value)

    def _lacks(self, what: str) -> None:
        """For what has no contents to show, such as a lock or a native object. Nearly every
        package can reach some, and its version stands for them."""
        if self._author is not Author.PACKAGE:
            self._leaves_out(what)

    def _leaves_out(self, what: str) -> None:
        if not self._is_within_uuid:
            self.unknown = self.unknown or what

    def _enters(self, module: Any) -> bool:
        package = str(getattr(module, "__dict__", {}).get("__name__")).partition(".")[0]
        is_known = package in (*KNOWN, *origins.DEPENDENCIES) or package in sys.stdlib_module_names
        return is_of_program(module) or (self._enters_packages and not is_known)

    def _author_of(self, module: Any) -> Author:
        if is_of_program(module):
            return Author.PROGRAM
        return Author.PACKAGE if self._enters(module) else Author.RELEASE

    @property
    def _is_within_program(self) -> bool:
        return self._author is Author.PROGRAM

    @contextlib.contextmanager
    def _within(self, author: Author) -> Iterator[None]:
        outer, self._author = self._author, author
        yield
        self._author = outer

    def _require_listed(self, path: str) -> None:
        if self._is_within_program and untraced.is_refused(path):
            self._leaves_out(path)

    def _contents(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if self._is_within_program and not issubclass(kind, ModuleType | type):
            self._holders += [value] if kind.__dictoffset__ else []
        if kind is FunctionType:
            yield from self._function(value)
        elif issubclass(kind, ModuleType):
            yield from self._module(value)
        elif issubclass(kind, type):
            yield from self._class(value)
        elif kind is declarations.Hidden:
            self._leaves_out(value.what)
        elif kind in _WRAPPERS:
            yield from (getattr(value, name) for name in _WRAPPERS[kind])
            if kind is _CACHED and self._enters(sys.modules.get(getattr(value, "__module__", ""))):
                yield from _parts.singletons_of(value)
                if is_of_program(sys.modules.get(value.__module__)):
                    # What it holds depends on the calls that came before.
                    self._leaves_out(f"the cache of {value.__qualname__}")
        elif state.is_operator(operator := state.operator_of(value) or value):
            yield str(operator)
            yield from self._operator(operator)
        elif kind.__module__ == "typing" or kind in (types.GenericAlias, types.UnionType):
            yield str(value)
            yield from parts_of_annotation(value) if self._is_within_program else ()
        elif triton_kernels.is_kernel(value):
            yield kind
            yield from triton_kernels.parts_of(value)
        elif issubclass(kind, logging.Logger):
            yield value.name
        elif kind is types.BuiltinFunctionType:
            yield from (self._package(value.__module__ or "builtins"), self._name(value))
            yield None if isinstance(value.__self__, ModuleType) else value.__self__
        elif issubclass(kind, enum.Enum) or hasattr(kind, "__members__"):
            yield from (str(value), value.value)
            if self._enters(module_of(kind)):
                own = getattr(value, "__dict__", {})
                yield {name: it for name, it in own.items() if not name.endswith("_")}
                members = (it for base in kind.__mro__[:-1] for it in vars(base).values())
                yield from (it for it in members if type(it) in (FunctionType, *_WRAPPERS))
                self._holders += kind.__mro__[:-1]
        elif is_of_ranks(kind):
            yield repr([state.process_groups(with_rank=True), getattr(value, "group_name", "")])
            yield repr([value, state.ranks_of_mesh(value)]) if state.is_mesh(value) else None
        elif kind is contextvars.ContextVar:
            yield from (value.name, value_of(value))
        elif issubclass(kind, torch.Tensor):
            yield from self._tensor(value)
        else:
            with self._within(Author.PROGRAM if is_of_program(module_of(kind)) else self._author):
                yield from self._instance(value)

    def _operator(self, operator: Any) -> Iterator[Any]:
        keys = ("CompositeImplicitAutograd", *["Autograd"] * self._differentiates)
        rules = extensions.rules_of(operator) if state.is_custom_operator(operator) else []
        if state.hides_traced_kernel(operator, keys):
            self._lacks(what := f"what a kernel of {operator} does")
            # A package's version stands for C++, and a decomposition for a composite kernel.
            hidden = state.keys_with_python_kernels(operator) & {*keys}
            if hidden - ({keys[0]} if any(it.shows_in_aten for it in rules) else set()):
                self._leaves_out(what)
        if state.is_custom_operator(operator) and self._mentions.programs & {"tensor", "as_tensor"}:
            # Fake tensors that stand for constants run its body.
            self._lacks(f"what {operator} gives for a constant")
        yield from (it.value for it in rules)
        if state.is_custom_operator(operator):
            yield from (*declarations.of(operator), *declarations.formulas(operator))

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code, scope = function.__code__, function.__globals__
        # A dataclass's methods are generated, in the module of the class.
        path = scope.get("__file__") if code.co_filename == "<string>" else None
        is_programs = layers.is_of_program(path or code.co_filename)
        is_entered = is_programs or self._enters(sys.modules.get(str(scope.get("__name__"))))
        yield from (self._name(function), function.__name__)
        if str(scope.get("__name__")).startswith("torch.distributed"):
            # It may have been imported under another name.
            self._mentions.names.add(function.__name__)
        yield None if is_programs else self._package(scope.get("__name__"))
        # Not every package says which version it is.
        yield code_digest(code) if is_entered else None
        free = dict(_parts.free_variables(function))
        is_packages = is_entered or self._author is Author.PACKAGE
        others = Author.PACKAGE if is_packages else Author.RELEASE
        with self._within(Author.PROGRAM if is_programs else others):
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
        if self._is_within_program and issubclass(type(value), ModuleType):
            path = str(vars(value).get("__name__"))
            if path.partition(".")[0] in ("torch", "numpy"):
                return self._package(path)
        return _parts.as_read(code, name, value)

    def _taken(self, code: types.CodeType, scope: Mapping[str, Any]) -> Iterator[Any]:
        for path, value in (found for it in nested(code) for found in _outside.taken(it, scope)):
            if path.partition(".")[0] not in ("torch", "numpy", *PURE):
                continue
            if path == "logging.getLogger" and OF_LEVELS & {*code.co_names}:
                self._leaves_out("the level of a logger")
            elif value is None:
                # It may be a part that is loaded on its first use.
                self._require_listed(path)
            elif not untraced.is_of_the_compiler(path) and not _parts.is_native_method(value):
                yield from (path, value)

    def _globals(self, function: FunctionType, is_programs: bool) -> Iterator[Any]:
        code, scope = function.__code__, function.__globals__
        names = dict.fromkeys(name for it in nested(code) for name in it.co_names)
        texts = [text for it in nested(code) for text in it.co_consts if type(text) is str]
        self._mentions.names.update(names, texts)
        if is_programs:
            self._mentions.programs.update(names, filter(str.isidentifier, texts))
            self._has_getattr |= not _BY_COMPUTED_NAME.isdisjoint(names)
            # An object's own hash only finds it in tables.
            used = names.keys() - scope.keys() - ({"hash"} if code.co_name == "__hash__" else set())
            for name in sorted(_IMPURE_BUILTINS & used):
                self._lacks(f"{name}()")
        elif "open" in names.keys() - scope.keys():
            self._leaves_out("open()")
        for path, start in (use for it in nested(code) for use in _outside.uses(it, scope)):
            if start:
                self._mentions.starts.add(start.upper())
            elif start is not None or _outside.is_reader(path):
                self._leaves_out(path)
        for module in (name for it in nested(code) for name in _outside.imports_in(it, scope)):
            if module.partition(".")[0] in ("torch", *PURE):
                continue
            if is_programs:
                self._lacks(f"the module {module}")
            elif module.partition(".")[0] in sys.stdlib_module_names:
                yield self._package(module, is_whole=True)
            else:
                yield sys.modules.get(module)
        for name in (it for it in names if it in scope):
            yield from (name, self._named(code, name, scope[name]))
        for name in (it for it in names if it not in scope and not it.startswith("_")):
            # Programs put settings there for all their modules to see.
            it = vars(builtins).get(name, len)
            yield from (name, it) if not callable(it) or replacements.holds_program_code(it) else ()
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))

    def _module(self, module: ModuleType) -> Iterator[Any]:
        if not is_of_program(module):
            yield self._package(module.__name__, is_whole=True)
            self._require_listed(module.__name__)
        if module.__name__.partition(".")[0] not in (*KNOWN, *sys.stdlib_module_names):
            self._modules.append((module, set()))
        elif self._is_within_program and not untraced.is_of_the_compiler(module.__name__):
            self._holders.append(module)

    def _class(self, kind: type) -> Iterator[Any]:
        yield self._name(kind)
        is_programs = is_of_program(module := module_of(kind))
        yield None if is_programs else self._package(kind.__module__)
        yield from subclasses.sharding_rules(kind)
        if self._is_within_program or is_programs:
            yield from sorted(
                f"{it.__module__}.{it.__qualname__}"
                for it in _parts.registered_with(kind)
                if is_programs or is_of_program(module_of(it)) or issubclass(it, torch.Tensor)
            )
            if (node := state.tree_registry().get(kind)) is not None:
                with self._within(Author.RELEASE if is_programs else Author.PACKAGE):
                    yield tuple(node)[1:] if is_programs else "a node of a tree"
        if not self._enters(module):
            is_torchs = kind.__module__.startswith("torch.")
            self._holders += kind.__mro__ if is_torchs and self._is_within_program else ()
            yield from subclasses.flags_of(kind)
        else:
            with self._within(self._author_of(module)):
                yield from (type(kind), *kind.__bases__)
                yield from _parts.notes_on(kind) if is_programs else ()
                for name, member in list(vars(kind).items()):
                    if not _ABOUT_A_CLASS.fullmatch(name):
                        yield from (name, member)

    def _name(self, value: Any) -> str:
        if _outside.is_reader(path := f"{value.__module__}.{value.__qualname__}"):
            self._leaves_out(path)
        self._require_listed(path)
        # A result's metadata is unpickled by these names.
        return f"{value.__qualname__} {_parts.is_under_its_name(value)}"

    def _package(self, module: object, *, is_whole: bool = False) -> str:
        """Its version stands for an installed package. `is_whole` is for the module itself, as
        against something that was taken out of it."""
        name = str(module).partition(".")[0]
        is_pythons = name in sys.stdlib_module_names
        if is_pythons and name.lstrip("_") not in PURE:
            # Each use of `os` is judged where the code makes it.
            is_usual = name.lstrip("_") in USUAL or (is_whole and name == "os")
            (self._lacks if is_usual else self._leaves_out)(f"the module {module}")
        package = None if is_pythons else sys.modules.get(name)
        return f"{module} {getattr(package, '__dict__', {}).get('__version__', '')}"

    def _tensor(self, tensor: Any) -> Iterator[Any]:
        is_real = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
        if not is_real or tensor.layout != torch.strided or tensor.numel() > _MOST_ELEMENTS:
            self._leaves_out("a large tensor")
            return
        with torch.utils._python_dispatch._disable_current_modes():
            values = repr(tensor.tolist())
        yield from (type(tensor), values, tensor.dtype, tensor.device, tensor.requires_grad)
        yield from (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_leaf)
        yield tensor.grad if tensor.is_leaf else None
        yield {name: it for name, it in vars(tensor).items() if not name.startswith("_dynamo")}

    def _instance(self, value: Any) -> Iterator[Any]:
        kind, was_within_uuid = type(value), self._is_within_uuid
        if callable(getattr(kind, "uuid", None)) and (uuid := value.uuid()):
            yield repr(uuid)
            if not is_of_program(module_of(kind)):
                return
            self._is_within_uuid = self._has_uuid = True
        yield kind
        package = kind.__module__.partition(".")[0].lstrip("_")
        slots = [name for base in kind.__mro__ for name in _parts.slots_of(base)]
        yield from (getattr(value, name, None) for name in slots)
        if issubclass(kind, dict | types.MappingProxyType):
            yield from (part for item in list(value.items()) for part in item)
            yield value.default_factory if issubclass(kind, collections.defaultdict) else None
        elif issubclass(kind, list | tuple | collections.deque):
            yield from list(value)
            yield value.maxlen if issubclass(kind, collections.deque) else None
        elif issubclass(kind, set | frozenset) and all(type(it) in (int, float) for it in value):
            yield from list(value)
        elif issubclass(kind, set | frozenset):
            # The order of any other set differs between processes.
            how = self._enters_packages, self._differentiates
            members = (_Walk(*how).reach(it, self._author) for it in value)
            for member in sorted(members, key=lambda it: it.digest):
                yield member.digest
                if member.unknown:
                    self._leaves_out(member.unknown)
        elif issubclass(kind, weakref.ref):
            yield value()
        elif package == "numpy" and kind.__name__ in ("ufunc", "_ArrayFunctionDispatcher"):
            yield value.__name__
        elif package == "numpy" and getattr(value, "nbytes", 0) > 8 * _MOST_ELEMENTS:
            self._leaves_out("a large array")
        elif package == "numpy" and hasattr(value, "tolist"):
            yield from (str(value.dtype), value.shape, value.strides, value.tolist())
        elif package == "numpy" and hasattr(value, "itemsize"):
            # It is a dtype.
            yield str(value)
        elif issubclass(kind, int | float | str | bytearray) or is_its_repr(value):
            yield repr(value)
        elif self._is_within_program and kind.__dictoffset__ and is_opaque(value):
            self._leaves_out(f"a {kind.__name__}")
        elif not slots and not hasattr(value, "__dict__") and kind is not object:
            if kind.__name__.endswith("_descriptor"):
                yield value.__qualname__
            else:
                self._lacks(f"a {kind.__name__}")
        if package in (*PURE, "threading") or package not in sys.stdlib_module_names:
            yield getattr(value, "__dict__", None)
        self._is_within_uuid = was_within_uuid


def _members_of(module: ModuleType, names: set[str]) -> dict[str, Any]:
    """Those that have one of the names, and what answers for the others."""
    own = vars(module)
    found = {it: own[it] for it in (*names & own.keys(), "__getattr__") if it in own}
    if isinstance(module, torch.utils._config_module.ConfigModule):
        found |= {it: getattr(module, it, None) for it in names & module._config.keys()}
    return found
