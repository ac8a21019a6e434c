"""What must hold of a frame's values for its stored code to be the code that tracing would give.

A condition is a source and a digest of facts about its value. The facts are those that Dynamo's
guards on that source expect, and those that it took for granted when it read the value. Conditions
are checked in the order in which the tracer met their sources, and then its questions are asked
again. Once all hold, the guards are built again on this process's objects, and so mean what they
meant in the first.
"""

import collections
import enum
import importlib
import inspect
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ...._native import Cure
from ..._fingerprint import long_digest
from ..._model import causes
from ..._pytorch import frames, notes, operands, sources, state, subclasses
from ..._pytorch.constants import Constants
from ..._pytorch.dynamo import Frame
from ..._pytorch.frames import Check, Guards
from ..._pytorch.modes import Modes
from . import _answers, _bytecode, _describe, _kinds, _parts, _questions, _reach, _reasons
from ._authors import Author, has_programs_class
from ._bytecode import Names
from ._describe import Describer
from ._reasons import Mismatch, NotStorable

_BY_VALUE = {
    "ID",
    "CLASS",
    "FUNCTION",
    "MODULE",
    "BUILTIN",
    "CLOSURE",
    "EQUALS",
    "CONSTANT",
    "BOOL",
}
_BY_VALUE |= {"NONE", "CONSTANT_SUBCLASS", "DISPATCH_KEY_SET"}
_BY_VALUE = {f"{it}_MATCH" for it in _BY_VALUE} | {"DICT_VERSION"}
_BY_LENGTH = {"SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"}
_BY_KEYS = {"DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"}
_BY_KEYS |= {"ORDERED_DICT_KEYS_MATCH", "ORDERED_DICT_ORDER_MATCH"}
_BY_POSITION = {"TUPLE_ITERATOR_LEN", "LIST_REVERSEITERATOR_LEN"}
# These expect nothing of the value that they are built on, or no more than its type.
_AS_BUILT = {"TYPE_MATCH", "NOT_NONE_MATCH", "WEAKREF_ALIVE", "DUPLICATE_INPUT"}
_AS_BUILT |= {"NO_TANGENT_MATCH", "FAKE_TENSOR_MATCH", "FAKE_SCRIPT_TYPE_MATCH"}
_BY_MEMBER = {"DICT_CONTAINS", "DICT_NOT_CONTAINS"}
# A set's description has its members.
_AS_BUILT |= {"SET_CONTAINS", "SET_NOT_CONTAINS"}
# These have no source. What they expect is among the surroundings, or is the shapes' own text.
_ON_THE_PROCESS = {"GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE"}
_ON_THE_PROCESS |= {"TORCH_FUNCTION_STATE", "DEFAULT_DEVICE", "DUAL_LEVEL", "FX_ANNOTATION"}
_ON_THE_PROCESS |= {"FUNCTORCH_STACK_MATCH", "AUTOGRAD_SAVED_TENSORS_HOOKS", "SHAPE_ENV"}
_NO_IDENTITY = (*operands.COPIED, types.BuiltinFunctionType, types.NoneType, torch.dtype)
_IS_ITS_IDENTITY = (type, types.FunctionType, types.ModuleType, enum.Enum, types.CodeType)


class Condition(NamedTuple):
    source: Any
    # Whether its value may have been compiled in with no guard.
    is_folded: bool
    digest: str
    # Its value for a message, as far as the digest depends on that and it is safe to show.
    shown: str


class Conditions(NamedTuple):
    """All that a trace had learned from real objects when it had got to some point."""

    # Dynamo's globals: the modules by their aliases, the builtins, and objects by their sources,
    # each with whether the global is a weak reference to it.
    aliases: dict[str, str]
    builtins: str
    held: dict[str, tuple[Any, bool]]
    names: list[list[str]]
    new_globals: list[str]
    guards: Guards
    on_sources: list[Condition]
    # The sources of which the trace knows only that they have a value.
    present: list[Any]
    # Those that the first process read through a `__getattr__` or a `__missing__`.
    fallbacks: list[Any]
    # What `hasattr` says for each guard that asks, which may run a property.
    attributes: list[tuple[Any, str, bool]]
    # The operations on symbols that would make a trace of other values raise.
    computations: list[str]
    questions: list[_questions.Question]
    # The modules that `import` statements have loaded, or have found loaded.
    imported: list[str]
    modes: Modes

    def check(
        self,
        frame: Frame,
        constants: Constants,
        on_shapes: list[str],
        check_more: Callable[[], None] | None = None,
    ) -> "Scope":
        """Raises `Mismatch` unless a trace of this frame would learn the same. `check_more` comes
        before the first call of a constant."""
        # Most frames that do not serve are for other sizes, and this finds that out at once.
        for source, layout in self.guards.layouts.items():
            if type(tensor := sources.argument_at(source, frame)) is torch.Tensor:
                sizes = zip(layout["size"], () if tensor.is_nested else tensor.shape, strict=False)
                if any(stored not in (None, actual) for stored, actual in sizes):
                    before, name = _sizes(layout["size"]), _reasons.name_of(source.name)
                    reason = _reasons.change(f"the size of {name}", before, _sizes(tensor.shape))
                    raise Mismatch(reason, 2, Cure.RunAgain)
        names, scope = Names(*map(frozenset, self.names)), Scope(frame, self)
        if _bytecode.new_globals(frame.code, frame.globals, names.unbound) != self.new_globals:
            raise Mismatch("it uses a global that did not exist", 2)
        facts = Facts(frame, self.guards, names, scope.read)
        if missing := next((it for it in self.imported if it not in sys.modules), None):
            raise Mismatch(f"it imports {missing}, which is not loaded yet", 2)
        for position, condition in enumerate(self.on_sources):
            try:
                has_held = facts.digest(condition.source, condition.is_folded) == condition.digest
            except Exception:
                has_held = False
            if not has_held:
                raise Mismatch(facts.change(condition), 3 + position)
        if gone := next((it for it in self.present if not scope.read.exists(it)), None):
            raise Mismatch(f"{_reasons.name_of(gone.name)} is gone", 3 + len(self.on_sources))
        # The questions run the program's code, which a trace for other sizes may not reach.
        if not all(map(scope.read.holds, on_shapes)):
            raise Mismatch("its stored code is for other sizes", 1 << 20, Cure.RunAgain)
        if not all(map(scope.read.can_compute, self.computations)):
            raise Mismatch("it divides by zero, or the like, for this call's numbers", 1 << 20)
        constants.rewind()
        first, rest = _questions.cut_at_constants(self.questions)
        self._ask(first, facts, constants)
        for source, name, has_it in self.attributes:
            if _has(scope.read(source), name) is not has_it:
                reason = f"{_reasons.name_of(source.name)}.{name} is {'gone' if has_it else 'new'}"
                raise Mismatch(reason, 3 + len(self.on_sources))
        if check_more is not None:
            check_more()
        self._ask(rest, facts, constants)
        scope.describer = facts.describer
        return scope

    def _ask(
        self, questions: list[_questions.Question], facts: "Facts", constants: Constants
    ) -> None:
        if change := _questions.changed(questions, facts.describer, constants):
            raise Mismatch(change, 3 + len(self.on_sources))


class Scope(dict[str, Any]):
    """The frame's globals, and those that Dynamo would add, each made when it is first needed."""

    def __init__(self, frame: Frame, conditions: Conditions) -> None:
        super().__init__(frame.globals)
        self[conditions.builtins] = frames.builtins_of(frame)
        self._aliases, self._held = conditions.aliases, conditions.held
        for name in (*self._aliases, *self._held):
            self.pop(name, None)
        # A cycle would keep the call's inputs alive.
        self.read = sources.Values(frame, weakref.proxy(self), {*conditions.fallbacks})
        #: What has described the conditions' objects, once those have held.
        self.describer = Describer()

    def __missing__(self, name: str) -> Any:
        if name in self._held:
            source, is_weak = self._held[name]
            self[name] = weakref.ref(self.read(source)) if is_weak else self.read(source)
        elif (module := self._aliases[name]).startswith("torch."):
            # The tracer loads parts of PyTorch for its own ends.
            self[name] = importlib.import_module(module)
        else:
            self[name] = sys.modules[module]
        return self[name]


class Facts:
    """Must be asked about the same sources in the same order in both processes."""

    def __init__(
        self, frame: Frame, guards: Guards, names: Names, values: Callable[[Any], Any]
    ) -> None:
        self.describer = Describer(names)
        for shared in (frame.globals, *(frame.closure or ())):
            self.describer.number(shared)
        self.describer.number_inner_code(frame.code)
        self._guards, self._values, self._ordered = guards, values, set(guards.ordered)
        #: The first source at which each object was met, by the object's address.
        self.places: dict[int, Any] = {}

    def digest(self, source: Any, is_folded: bool) -> str:
        value = self._values(source)
        _describe.refuse_if_unrepeatable(value)
        kind, checks = type(value), self._guards.on(source)
        parts = [self.describer.instance(value), _kinds.magnitude(value)]
        if (place := sources.place_of(source)) is not None:
            # The tracer may have gone round a property, a `__getattribute__` or a `__getitem__`.
            kept = _kinds.stored_under(self._values(place[0]), place[1])
            parts += (self.describer.of(it, torch.is_tensor(it)) for it in kept if it is not value)
        if not issubclass(kind, _NO_IDENTITY) or _kinds.can_change(kind):
            self.places.setdefault(id(value), source)
            parts.append(self.describer.number(value))
        elif kind is tuple and not _parts.is_constant(value):
            # `deepcopy` makes one copy of such a tuple, however often it meets it.
            parts.append(self.describer.number(value))
        is_function = callable(value) and not issubclass(kind, torch.nn.Module)
        if is_function or (is_folded and not checks) or issubclass(kind, _IS_ITS_IDENTITY):
            parts.append(self.describer.loosely(value))
        if is_function:
            parts += _answers.of_rules(self.describer, value)
        if issubclass(kind, (set, frozenset, bytes, *_kinds.COMPARED)):
            parts.append(self.describer.loosely(value))
        if state.is_registry(value):
            # The library that owns it only looks classes up, and a class has its own entry.
            is_owners = source.name.startswith(("G['__import_torch", "G['__import_copy"))
            is_listed = any(it.kind in _BY_KEYS for it in checks) and not is_owners
            parts += (it.__qualname__ for it in value if is_listed)
        elif issubclass(kind, dict | types.MappingProxyType):
            parts += self._keys(value, source, is_folded)
        if source in self._guards.layouts and issubclass(kind, torch.Tensor):
            parts.append(self._tensor(value, self._guards.layouts[source]))
        elif is_folded and issubclass(kind, torch.Tensor):
            # The tracer may have given up at this one.
            parts.append(repr(state.tensor_traits(value)))
        for check in checks:
            parts += self._expected(check, value, source)
        return long_digest(parts)

    def shown(self, source: Any, is_folded: bool) -> str:
        value, checks = self._values(source), self._guards.on(source)
        kinds = {it.kind for it in checks}
        if source in self._guards.layouts and type(value) in (torch.Tensor, torch.nn.Parameter):
            stored = self._guards.layouts[source]["size"]
            sizes = (
                it if then is not None else None
                for it, then in zip(value.shape, stored, strict=False)
            )
            grad = " that needs a gradient" if value.requires_grad else ""
            return f"{value.dtype} {_sizes(sizes)} on {value.device}{grad}".removeprefix("torch.")
        if kinds & (_BY_LENGTH | _BY_KEYS) and type(value) in (list, tuple, dict):
            return f"of length {len(value)}"
        if type(value) in (str, bytes):
            return ""
        is_compared = kinds & _BY_VALUE or (is_folded and not checks)
        return causes.shown(value).removeprefix("a ") if is_compared else type(value).__name__

    def change(self, condition: Condition) -> str:
        source, name = condition.source, _reasons.name_of(condition.source.name)
        try:
            value, now = self._values(source), self.shown(source, condition.is_folded)
        except Exception:
            return f"{name} is gone"
        if now == condition.shown and issubclass(type(value), torch.nn.Module):
            return f"{name} has other hooks, or its class has changed"
        if value is vars(os.environ).get("_data"):
            return "a variable of the environment is newly set, or is gone"
        if name.endswith("._spec"):
            return f"{name.removesuffix('._spec')} has another mesh or placement"
        if now == condition.shown and any(subclasses.classes_of([value])):
            return f"{name} has other metadata or sizes, or its class has changed"
        return _reasons.change(name, condition.shown, now)

    def _keys(self, mapping: Any, source: Any, is_read: bool) -> Iterator[str]:
        """Some handlers go through a dict with no guard on its keys, or none on their order."""
        is_guarded = any(it.kind in _BY_KEYS for it in self._guards.on(source))
        is_listed = source in self._ordered
        if is_guarded or is_listed or (is_read and not _is_namespace(mapping)):
            keys = [key for key, _ in _kinds.items_of(mapping)]
            if not is_guarded:
                # Any other key has a source, if the trace has met it.
                keys = [it if _kinds.is_plain(it) or notes.is_literal(it) else ... for it in keys]
                if source.name.rpartition("[")[0].endswith(".param_groups"):
                    # Loading an optimizer's checkpoint puts these in another order.
                    keys.sort(key=repr)
            is_text = all(type(key) is str for key in keys)
            yield repr(keys) if is_text else self.describer.exactly(keys)
        if source in self._ordered:
            yield str(len(mapping))
        if issubclass(type(mapping), collections.OrderedDict) and mapping:
            # A source names an item by when it was added, and it may have been moved since.
            added = {id(key): place for place, key in enumerate(dict.keys(mapping))}
            order = [added.get(id(key)) for key, _ in _kinds.items_of(mapping)]
            yield "" if order == list(range(len(order))) else repr(order)

    def _expected(self, check: Check, value: Any, source: Any) -> Iterator[str]:
        kind = check.kind
        if kind in _BY_VALUE:
            yield self.describer.exactly(value)
            if issubclass(type(value), torch.Tensor) and subclasses.is_wrapper(value):
                metadata, rest = subclasses.insides(value)
                yield from (*self._metadata(value, metadata, source), self.describer.exactly(rest))
        elif kind in _BY_LENGTH:
            yield str(_kinds.length_of(value))
        elif kind in _BY_KEYS:
            if not issubclass(type(value), dict | types.MappingProxyType):
                yield self.describer.exactly(list(value.keys()))
        elif kind in _BY_MEMBER:
            yield str(dict.__contains__(value, check.options["key"]))
        elif kind in _BY_POSITION:
            yield str(operator.length_hint(value))
        elif kind == "RANGE_ITERATOR_MATCH":
            yield repr(value.__reduce__()[1:])
        elif kind == "HASATTR":
            # A package's module may load the part later, as the first process's compile has.
            is_module, name = issubclass(type(value), types.ModuleType), check.options["attr"]
            yield str(is_module or inspect.getattr_static(value, name, self) is self)
            yield str(issubclass(type(value), torch.nn.Module) and state.holders_of(value, name))
        elif kind == "NOT_PRESENT_IN_GENERIC_DICT":
            yield str(check.options["attr"] in _kinds.attributes(value))
        elif kind == "TENSOR_MATCH":
            yield repr(state.tensor_traits(value))
        elif kind == "TENSOR_SUBCLASS_METADATA_MATCH":
            yield from self._metadata(value, subclasses.metadata(value), source)
        elif kind == "DTENSOR_SPEC_MATCH":
            yield self.describer.exactly(subclasses.layout_of(value))
        elif kind == "OPAQUE_OBJ_GUARD_FN_MATCH":
            yield self.describer.loosely(value)
            yield self.describer.exactly(subclasses.guarded_parts(value))
        elif kind not in _AS_BUILT:
            raise NotStorable(
                f"its guard {kind} on {source.name} has no meaning in another process"
            )

    def _metadata(self, tensor: Any, metadata: Any, source: Any) -> Iterator[str]:
        yield self.describer.exactly(metadata)
        # The subclass's code runs untraced, so nothing that it reads there has a source.
        subject = f"the metadata of {_reasons.name_of(source.name)}"
        author = Author.PROGRAM if has_programs_class(tensor) else Author.RELEASE
        yield _reach.of(metadata, enters_packages=False, author=author).whole(subject)

    def _tensor(self, tensor: Any, layout: dict[str, Any]) -> str:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise NotStorable("it takes a tensor that is not dense")
        if state.has_left_its_base(tensor):
            raise NotStorable("it takes a view that no longer shares its base's storage")
        pairs = [
            *zip(tensor.shape, layout["size"], strict=False),
            *zip(tensor.stride(), layout["stride"], strict=False),
        ]
        # An optimizer's gradients have no guard but that they exist.
        traits = state.tensor_traits(tensor)
        return repr([*traits, *(None if stored is None else actual for actual, stored in pairs)])


def attributes_asked(guards: Guards, values: Callable[[Any], Any]) -> list[tuple[Any, str, bool]]:
    checks = ((source, it) for source, all_on_it in guards.checks.items() for it in all_on_it)
    asked = ((source, it.options["attr"]) for source, it in checks if it.kind == "HASATTR")
    return [(source, name, hasattr(values(source), name)) for source, name in dict.fromkeys(asked)]


def _has(holder: Any, name: str) -> bool | None:
    try:
        return hasattr(holder, name)
    except Exception:
        return None


def _sizes(sizes: Iterable[int | None]) -> str:
    return f"[{', '.join('any' if it is None else str(it) for it in sizes)}]"


def _is_namespace(mapping: Any) -> bool:
    """Whether it grows as the process runs, and is read a key at a time."""
    if type(mapping) is not dict:
        return False
    name = mapping.get("__name__")
    is_globals = type(name) is str and _kinds.attributes(sys.modules.get(name)) is mapping
    return is_globals or mapping is sys.modules or mapping is vars(os.environ).get("_data")


def grows(value: Any) -> bool:
    """Whether it gets keys that are no part of any condition."""
    return _is_namespace(value) or state.is_registry(value)


def is_environment(values: Callable[[Any], Any], source: Any) -> bool:
    return source.name.endswith("._data") and values(source) is vars(os.environ).get("_data")


def require_on_the_process(checks: list[Check]) -> None:
    """For the guards whose source has no value."""
    for check in checks:
        if check.kind not in _ON_THE_PROCESS:
            raise NotStorable(f"its guard {check.kind} has no meaning in another process")
