"""What a function that is not traced leads to: its globals, its closure and its imports."""

import builtins
import contextvars
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, cast

from torch.utils._pytree import tree_leaves

from ..._pytorch import layers, origins, state, untraced
from . import _additions, _listed, _outside, _parts, _spelling
from ._ambient import Mentions
from ._authors import KNOWN, Author, Trust, has_programs_class, is_of_program
from ._bytecode import code_digest, nested
from ._kinds import fields_of_wrapper, own, value_of

_HOMES_OF_BUILTINS = ("builtins", "io", "_io", "_sitebuiltins")


class Functions:
    """Those that one walk meets."""

    def __init__(self, trust: Trust, mentions: Mentions, additions: _additions.Search) -> None:
        self._trust, self._mentions, self._additions = trust, mentions, additions
        #: What they only add to, which is not described.
        self.logs: list[Any] = []
        # The program's cells and tables of globals, by their addresses, in the order first met.
        self._variables: dict[int, int] = {}

    def contents(self, function: FunctionType) -> Iterator[Any]:
        code, scope = function.__code__, function.__globals__
        # A dataclass's methods are generated, in the module of the class.
        path = scope.get("__file__") if code.co_filename == "<string>" else None
        is_programs = layers.is_of_program(path or code.co_filename)
        is_entered = is_programs or self._trust.enters(sys.modules.get(str(scope.get("__name__"))))
        is_entered |= layers.has_other_globals(function)
        yield from (self._trust.name_of(function), function.__name__)
        if str(scope.get("__name__")).startswith("torch.distributed"):
            # It may have been imported under another name.
            self._mentions.names.add(function.__name__)
        yield None if is_programs else self._trust.version_of(scope.get("__name__"))
        # Not every package says which version it is.
        yield code_digest(code) if is_entered else None
        free = dict(_parts.free_variables(function))
        # The program has made such a wrapper, where PyTorch's own hold its tables and caches too.
        is_made = _additions.holds_programs_code(function)
        if code.co_flags & inspect.CO_NESTED and not is_entered and not _is_exported(function):
            is_made |= self._trust.is_within_program or "pytree" in code.co_filename
            # It has the name of what it wraps.
            yield (maker := f"{scope.get('__name__')}.{getattr(code, 'co_qualname', code.co_name)}")
            if self._trust.is_within_program and not untraced.is_listed_wrapper(maker):
                self._trust.require_listed(maker)
        is_packages = is_entered or self._trust.author is Author.PACKAGE
        others = Author.PACKAGE if is_packages else Author.RELEASE
        with self._trust.within(Author.PROGRAM if is_programs else others):
            if is_programs:
                # One function may set a variable for another.
                known, homes = self._variables, (scope, *(function.__closure__ or ()))
                yield repr([known.setdefault(id(it), len(known)) for it in homes])
                for one in nested(code):
                    taken = [*_outside.taken(one, scope, free)]
                    yield from (part for it in taken for part in self._taken(it))
                    places = {at for it in taken for at in it.places}
                    self._mentions.attributes.update(_spelling.attributes_in(one, places))
            if is_entered:
                self._note_names(code, is_programs)
                yield from self._outside(function, is_programs)
                yield from self._globals(function, is_programs)
                for name, it in free.items():
                    yield from (name, self._named(code, name, it))
            else:
                yield from _given_to(function, free, is_made)

    def native(self, function: types.BuiltinFunctionType) -> Iterator[Any]:
        owner, home = function.__self__, function.__module__ or "builtins"
        yield from (self._trust.version_of(home), self._trust.name_of(function))
        is_free = isinstance(owner, ModuleType)
        if (module := owner if is_free else sys.modules.get(home)) and is_of_program(module):
            self._trust.leaves_out(f"the native code of {function.__name__}")
        yield None if is_free else owner

    def wrapper(self, wrapper: Any) -> Iterator[Any]:
        kind, is_programs = type(wrapper), _additions.holds_programs_code(wrapper)
        self._trust.require_listed(f"{kind.__module__}.{kind.__name__}")
        # What the program's function is bound to is the program's too.
        with self._trust.within(Author.PROGRAM if is_programs else self._trust.author):
            yield from fields_of_wrapper(wrapper)
            yield own(wrapper) if kind is functools.partial else None
        if kind is contextvars.ContextVar:
            yield from (value_of(wrapper), wrapper in contextvars.copy_context())
        elif kind is layers.CACHED and (is_programs or self._is_programs_cache(wrapper)):
            # What it holds depends on the calls that came before.
            self._trust.leaves_out(f"the cache of {getattr(wrapper, '__name__', 'a function')}")
        elif kind is layers.CACHED and self._trust.enters(sys.modules.get(wrapper.__module__)):
            yield from _parts.singletons_of(wrapper)

    def _is_programs_cache(self, cached: Any) -> bool:
        return self._trust.is_within_program and type(cached.__wrapped__) is not FunctionType

    def _named(self, code: types.CodeType, name: str, value: Any) -> Any:
        """The program's code has been searched for the parts that it takes of a module."""
        if self._trust.is_within_program and issubclass(type(value), ModuleType):
            return "a module"
        if (read := _parts.as_read(code, name, value)) is not value and type(value) is not int:
            self.logs.append(value)
        return read

    def _taken(self, taken: _outside.Taken) -> Iterator[Any]:
        home, path, value, is_set, variable, _ = taken
        module, is_absent = str(vars(home).get("__name__")), value is _outside.ABSENT
        package = module.partition(".")[0]
        if not is_of_program(home):
            # A variable may have chosen the module, and so have hidden its name.
            yield path
            self._mentions.names.update(steps := path.split(".")[1:])
            self._mentions.programs.update(steps)
            if is_set:
                self._trust.leaves_out(f"and change {path}")
        if issubclass(type(value), ModuleType):
            yield value
        elif is_of_program(home):
            if type(home) is not ModuleType or (is_absent and "__getattr__" in vars(home)):
                self._trust.leaves_out(f"any attribute of {module}")
            yield from (path.removeprefix(module), () if is_absent else [value])
        elif package not in (*KNOWN, *origins.DEPENDENCIES, *sys.stdlib_module_names):
            with self._trust.within(Author.PACKAGE):
                yield home
        elif variable:
            yield from _additions.unless_shipped(path, value) if callable(value) else ()
            self._mentions.starts.add(variable.upper())
            self._mentions.names.add("environ")
        elif package in sys.stdlib_module_names and package.lstrip("_") not in _listed.PURE:
            yield self._trust.version_of(package)
        elif is_absent:
            # It may be a part that is loaded on its first use.
            self._trust.require_listed(path)
        elif untraced.uses_state(value) or untraced.reads_settings(home, value):
            self._trust.leaves_out(path)
        elif package == "triton" or untraced.is_of_the_compiler(path):
            is_named = type(value) is FunctionType or issubclass(type(value), type)
            is_named = is_named and not layers.is_added(value)
            self._trust.require_listed(f"{value.__module__}.{value.__name__}" if is_named else path)
            # Every key stands for their own code and tables, which are loaded as they are needed.
            if not untraced.is_keyed_data(path, value):
                yield from _additions.unless_shipped(path, value)
            self._additions.holders += [value] if type(value).__dictoffset__ else []
        elif _parts.is_native_method(value):
            yield from _additions.unless_shipped(path, value)
        else:
            yield value

    def _note_names(self, code: types.CodeType, is_programs: bool) -> None:
        names = [name for it in nested(code) for name in it.co_names]
        constants = tree_leaves([it.co_consts for it in nested(code)])
        constants += [part for it in constants if type(it) is frozenset for part in it]
        texts = [it for it in constants if type(it) is str]
        self._mentions.names.update(names, texts)
        if is_programs:
            words = (it.split(".") for it in texts if it.replace(".", "").isidentifier())
            self._mentions.tells_copies_apart |= any(map(_parts.compares_addresses, nested(code)))
            self._mentions.programs.update(names, *words)

    def _outside(self, function: FunctionType, is_programs: bool) -> Iterator[Any]:
        code, scope = function.__code__, function.__globals__
        for path, start in (use for it in nested(code) for use in _outside.uses(it, scope)):
            if start:
                self._mentions.starts.add(start.upper())
            elif start is not None or _outside.is_reader(path):
                self._trust.leaves_out(path)
        # A package may open a file by a method of that name.
        opens = any("open" in it.co_names for it in nested(code)) and "open" not in scope
        if opens and not is_programs:
            self._trust.leaves_out("open()")
        for module in (name for it in nested(code) for name in _outside.imports_in(it, scope)):
            if module.partition(".")[0] in ("torch", *_listed.PURE):
                continue
            if is_programs:
                self._trust.lacks(f"the module {module}")
            elif module.partition(".")[0] in sys.stdlib_module_names:
                yield self._trust.version_of(module, is_whole=True)
            else:
                yield sys.modules.get(module)

    def _globals(self, function: FunctionType, is_programs: bool) -> Iterator[Any]:
        code, scope = function.__code__, function.__globals__
        for name in dict.fromkeys(name for it in nested(code) for name in _outside.globals_in(it)):
            if name in scope:
                yield from (name, self._named(code, name, scope[name]))
            elif name in (shared := cast(Any, function).__builtins__):
                # Programs put settings there for all their modules to see.
                it = shared[name]
                if is_programs and it is builtins.open:
                    self._trust.leaves_out("open()")
                # An object's own hash only finds it in tables.
                is_judged = is_programs and (name, code.co_name) != ("hash", "__hash__")
                is_judged &= name not in _spelling.LOOKUPS
                is_pythons = callable(it) and getattr(it, "__module__", None) in _HOMES_OF_BUILTINS
                yield name
                yield _additions.put_there(name, it) if is_pythons and not is_judged else it
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))


def _is_exported(function: FunctionType) -> bool:
    """Whether it came with a module of Python's or PyTorch's, as a decorated function may."""
    home = getattr(sys.modules.get(str(function.__module__)), "__dict__", {})
    return home.get(function.__name__) is function and not layers.is_added(function)


def _given_to(function: FunctionType, free: dict[str, Any], is_made: bool) -> Iterator[Any]:
    """What the program may have chosen of a function of Python's or PyTorch's."""
    named = function.__kwdefaults__ or {}
    for it in (*(function.__defaults__ or ()), *named, *named.values()):
        is_added = layers.is_added(it) or _additions.holds_programs_code(it)
        yield layers.outline(it) if callable(it) and not is_added else it
    # `functools.singledispatch` has one.
    yield vars(function).get("registry")
    for it in free.values():
        is_given = is_made and type(it) in (tuple, list, dict, set, frozenset)
        if is_given and type(it) is list and all(map(state.is_operator, it)):
            # A lowering's wrapper lists the operators that it is for.
            yield [*map(str, it)]
        elif is_given or callable(it) or _parts.is_constant(it) or has_programs_class(it):
            yield it
