"""Watches one trace, and makes conditions of all that it has learned from real objects."""

import collections
import contextlib
import enum
import functools
import re
import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...._native import Cure
from ..._model.compilation import Compilation
from ..._pytorch import (
    circumstances,
    frames,
    operands,
    sources,
    subclasses,
    watcher,
)
from ..._pytorch.constants import Constants
from ..._pytorch.dynamo import Frame
from ..._pytorch.modes import Modes, unseen
from ..._pytorch.notes import NOTHING, Glance, Trace, lacks
from . import _bytecode, _checker, _conditions, _kinds, _questions, _reasons
from ._beginnings import Beginnings
from ._bytecode import Names
from ._conditions import Condition, Conditions, Facts
from ._graph_facts import GraphFacts
from ._reasons import NotStorable

_SHOWS_AN_ADDRESS = re.compile(r" at 0x[0-9a-f]{6}")


class Recording:
    def __init__(
        self,
        frame: Frame,
        imports: dict[str, Conditions],
        constants: Constants,
        take_end: Callable[[Any, BaseException], None],
    ) -> None:
        """`take_end` is a method, which gets the translator and the error if the trace raises."""
        self._frame = frame
        #: The modules that the traced code was the first to import, each with what led to that.
        self.imports = imports
        before_import = functools.partial(_before_import, weakref.ref(self))
        self._beginnings = Beginnings()
        self.trace = Trace(
            before_import, weakref.WeakMethod(take_end), constants, self._beginnings.note
        )
        self.trace.cells, self._switches = tuple(frame.closure or ()), circumstances.switches()
        constants.rewind()
        self.graph = GraphFacts(self.trace, self._beginnings)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return watcher.watching(self.trace)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return watcher.paused()

    def outline(self, this: Compilation, traced: frames.Traced, code: CodeType) -> _checker.Outline:
        return _checker.Outline.of(this, traced, code, self.graph.lines, self.trace.resumes)

    @unseen()
    def conditions(self, traced: frames.Traced) -> tuple[Conditions, Facts]:
        """Raises `NotStorable` if they cannot say all that the trace depended on."""
        frame, trace, guards = self._frame, self.trace, traced.guards
        codes = [frame.code, *traced.codes, *trace.inlined.values()]
        _refuse_by_acts(trace, traced, codes)
        if self.graph.lowered.body is not None:
            raise NotStorable(f"its compile runs {self.graph.lowered.body} on constants")
        texts = (*self.graph.lines, *guards.on_shapes)
        if any(str(it) in text for it in trace.addresses for text in texts):
            raise NotStorable("it keeps an answer of id() or hash()", Cure.MoveOut)
        values = sources.Values(frame, frame.globals)
        read = {it: is_folded for it, is_folded in trace.read.items() if self._stands(it, traced)}
        # The tracer hashes each of these. The description of the set or of the class covers that.
        read = {it: read[it] for it in read if not values.is_class_at_some_place(it)}
        unsourced = self._add_held(read, values, traced)
        self._add_asked(read, values, traced)
        read = {it: read[it] for it in read if not values.is_within_a_fake_group(it)}
        _imply_guards(trace, guards, read, values)
        ran = [it.function.code for it in trace.calls]
        names = Names.of([*codes, *ran], trace.names, trace.unbound)
        facts = Facts(frame, guards, names, values)
        on_sources = []
        for source in dict.fromkeys([*read, *guards.checks, *guards.ordered]):
            if not sources.has_value(source):
                _conditions.require_on_the_process(guards.checks.get(source, []))
            else:
                on_sources.append(_condition(facts, source, read.get(source, False)))
        found = {it.source: values(it.source) for it in on_sources}
        self._require_unchanged(found)
        self._require_unread_state(found)
        self._beginnings.require_unchanged()
        unused = (it for it in trace.present if it not in found and not sources.is_argument(it))
        present = [it for it in unused if sources.has_value(it) and self._stands(it, traced)]
        present = [it for it in present if not values.is_within_a_fake_group(it)]
        if gone := next((it for it in present if not values.exists(it)), None):
            raise NotStorable(f"{gone.name} cannot be read again")
        tensors = {id(it): it for source, it in found.items() if _is_input(source, it, guards)}
        for source, asked in trace.asked_of_tensors.items():
            if source in found:
                trace.asked.setdefault(id(found[source]), (found[source], set()))[1].update(asked)
        for source in (it for it in trace.asked_of_others if it in found):
            for name in trace.asked_of_others[source] - {*dir(type(found[source]))}:
                trace.ask(found[source], name)
        for it in found.values():
            # Its condition has its rules.
            trace.ruled.pop(id(it), None)
        given = [it for source, it in found.items() if source in guards.layouts]
        untraced = [*self.graph.subclasses, *subclasses.code_of(given), *trace.kernels()]
        needs = self.graph.needs(has_untraced=bool(untraced))
        questions = _questions.record(
            trace,
            facts.describer,
            unsourced,
            (list(tensors.values()), needs),
            list({id(it): it for it in untraced}.values()),
            functools.partial(_name_of, facts.places),
        )
        if self.graph.lines and (self.imports or _questions.has_constants(questions)):
            questions.append(_questions.of_settings())
        if groups := self.graph.lowered.groups:
            questions.append(_questions.of_groups(facts.describer, sorted(groups)))
        _account_for_code(frame, codes, facts)
        others = traced.installed - {traced.builtins_name, *trace.resumes}
        held = {
            name: (traced.of_library[name], False)
            if name in traced.of_library
            else _find(frame.globals[name], found, traced)
            for name in sorted(others)
            if not name.startswith("__compiled_fn")
        }
        # A try that Dynamo gave up leaves its aliases among the globals.
        roots = dict.fromkeys(filter(None, map(sources.global_of, (*found, *present))))
        aliases = {it: frame.globals[it].__name__ for it in roots if it.startswith("__import_")}
        conditions = Conditions(
            {it: name for it, name in aliases.items() if it not in held} | traced.imports,
            traced.builtins_name,
            held,
            [sorted(it) for it in names],
            _bytecode.new_globals(frame.code, frame.globals, names.unbound),
            guards,
            on_sources,
            present,
            values.fallbacks,
            _conditions.attributes_asked(guards, values),
            [*filter(values.can_compute, trace.computations)],
            questions,
            sorted(it for it in trace.imported if it in sys.modules),
            Modes.now(),
        )
        return conditions, facts

    def _require_unchanged(self, found: dict[Any, Any]) -> None:
        """Conditions describe values as they are now. An import, a constant or another thread may
        have changed one since the trace read it."""
        # The tracer makes an optimizer's state, and so does a load.
        made = tuple(it.name for it in self.trace.optimizers)
        for source, value in found.items():
            has_changed = self.trace.first_seen.get(source, now := Glance.at(value)) != now
            if has_changed and not (_conditions.grows(value) or source.name.startswith(made)):
                name = _reasons.name_of(source.name)
                raise NotStorable(f"{name} changed while it was being compiled", Cure.MoveOut)
        for value, name in self.trace.lacked:
            if not lacks(value, name):
                raise NotStorable(f"{name} was set while it was being compiled", Cure.MoveOut)

    def _require_unread_state(self, found: dict[Any, Any]) -> None:
        """The trace has seen an optimizer's state before it was made, and a load sees it after."""
        for source in (it for it, starts in self.trace.optimizers.items() if starts):
            optimizer = found.get(source)
            state = _kinds.attributes(optimizer).get("state", NOTHING)
            places = (sources.place_of(at) for at, it in found.items() if it is state)
            has_alias = any(it is None or it[1] != "state" for it in places)
            if has_alias or id(optimizer) in self.trace.states_read:
                raise NotStorable("it reads an optimizer's state as that is made", Cure.MoveOut)

    def _stands(self, source: Any, traced: frames.Traced) -> bool:
        """A try that Dynamo gave up may have read through globals that are gone."""
        if (root := sources.global_of(source)) is None or root in traced.installed:
            return True
        is_added = root.startswith(("__builtins_dict", "___unnamed_scope"))
        return not is_added and root in self._frame.globals

    def _add_asked(
        self, read: dict[Any, bool], values: sources.Values, traced: frames.Traced
    ) -> None:
        """Adds the sources that were only asked for an attribute which their class lacks."""
        asked = (*self.trace.asked_of_tensors.items(), *self.trace.asked_of_others.items())
        for source, names in (it for it in asked if it[0] is not None and it[0] not in read):
            is_known = sources.has_value(source) and self._stands(source, traced)
            if is_known and values.exists(source) and names - {*dir(type(values(source)))}:
                read[source] = False

    def require_same_switches(self) -> None:
        if circumstances.switches() != self._switches:
            raise NotStorable("its compile leaves a switch of PyTorch's set", Cure.MoveOut)

    def _add_held(
        self, read: dict[Any, bool], values: sources.Values, traced: frames.Traced
    ) -> dict[int, tuple[Any, bool]]:
        """Adds the sources that Dynamo gave to variables without reading them in its usual way.
        Returns the objects that have no source, each with whether the tracer may have made it."""
        unsourced = {address: (it, False) for address, it in self.trace.special.items()}
        for value, source, is_new in self.trace.held():
            if source is not None and not sources.has_value(source):
                # A constant's result has led to it, and no guard does.
                if issubclass(type(value), torch.nn.Module):
                    raise NotStorable("it has a module as a constant", Cure.MoveOut)
            elif source is not None:
                if not self._stands(source, traced):
                    continue
                is_plain = _kinds.is_plain(value)
                if source in read or not (is_plain or _kinds.has_state(value)):
                    continue
                with contextlib.suppress(Exception):
                    if values(source) is value or (is_plain and values(source) == value):
                        read[source] = is_plain
                        continue
            if _kinds.has_state(value):
                # Dynamo calls every member of an enum new, and only a union of flags can be.
                if issubclass(type(value), enum.Enum):
                    is_new = all(value is not it for it in type(value)._member_map_.values())
                unsourced[id(value)] = value, is_new or unsourced.get(id(value), (0, False))[1]
        return unsourced


def _imply_guards(
    trace: Trace, guards: frames.Guards, read: Collection[Any], values: sources.Values
) -> None:
    """Adds those that the trace has gone by, and that Dynamo does not check."""
    left_out = (
        (it.originating_source, it) for it in trace.left_out if it.originating_source in read
    )
    # Any other is described whole. The environment differs in every process.
    kept = (it for it in left_out if _conditions.is_environment(values, it[0]))
    checks = [*((source, frames.Check.of(guard)) for source, guard in kept), *trace.implied]
    for source, key in (*trace.absent, *trace.rebuilt_dicts()):
        checks.append((source, _absence_of(key)))
    for source, check in (it for it in checks if it[0] in read):
        if check.kind == "TENSOR_MATCH" and source not in guards.layouts:
            # Its sizes count too.
            check = frames.Check("EQUALS_MATCH", {})
        elif check.kind == "TENSOR_MATCH" and None in tree_leaves(guards.layouts[source]):
            raise NotStorable(f"a nested region is reused by the dynamic size of {source.name}")
        known = guards.implied.setdefault(source, [])
        known += [] if check in known else [check]


def _absence_of(key: Any) -> frames.Check:
    if key is NOTHING:
        return frames.Check("DICT_KEYS_MATCH", {})
    return frames.Check("DICT_NOT_CONTAINS", {"key": key})


def _is_input(source: Any, value: Any, guards: frames.Guards) -> bool:
    return issubclass(type(value), torch.Tensor) and source in guards.layouts


def _before_import(owner: Any, trace: Trace, translator: Any, module: str) -> None:
    recording = owner()
    try:
        before = recording.conditions(frames.Traced(translator))[0]
    except NotStorable as reason:
        trace.refuse_as(str(reason), reason.cure)
    else:
        recording.imports.setdefault(module, before)


def _refuse_by_acts(trace: Trace, traced: frames.Traced, codes: list[CodeType]) -> None:
    if traced.obstacle is not None:
        raise NotStorable(traced.obstacle, Cure.MoveOut)
    if trace.refusal is not None:
        raise NotStorable(*trace.refusal)
    for code in (it for it in codes if "__hash__" in (*it.co_names, *it.co_consts)):
        if code.co_name != "__hash__" and not _bytecode.comes_with_releases(code):
            raise NotStorable(
                f"{code.co_name} calls __hash__(), which differs by process", Cure.MoveOut
            )
    texts = (it.value for it in trace.held() if type(it.value) is str and it.source is None)
    if any(map(_SHOWS_AN_ADDRESS.search, texts)):
        raise NotStorable("it makes a text that shows an address", Cure.MoveOut)
    # A set that the traced code builds has the order in which its members came. So only those that
    # were there before matter, and any set that has taken two of their members.
    literals = (it for code in codes for it in code.co_consts if type(it) is frozenset)
    orders = [_counted(operands.members(it)) for it in (*trace.sets, *literals)]
    if any((order & _counted(it)).total() > 1 for it in trace.iterated for order in orders):
        raise NotStorable("it goes through a set, whose order differs by process", Cure.MoveOut)


def _counted(members: Iterable[Any]) -> collections.Counter[object]:
    return collections.Counter(repr(it) if type(it) is tuple else id(it) for it in members)


def _condition(facts: Facts, source: Any, is_folded: bool) -> Condition:
    try:
        digest = facts.digest(source, is_folded)
        return Condition(source, is_folded, digest, facts.shown(source, is_folded))
    except NotStorable:
        raise
    except Exception as error:
        raise NotStorable(f"{source.name} cannot be read again ({type(error).__name__})") from error


def _name_of(places: dict[int, Any], value: Any) -> str:
    if issubclass(type(value), type | FunctionType):
        return str(value.__qualname__)
    if type(value) is MethodType:
        return _name_of(places, value.__func__)
    if issubclass(type(value), ModuleType):
        return f"the module {_kinds.attributes(value).get('__name__')}"
    if id(value) not in places:
        return f"a {type(value).__name__}"
    return _reasons.name_of(places[id(value)].name)


def _account_for_code(frame: Frame, codes: list[CodeType], facts: Facts) -> None:
    """Every function that was inlined must be one that the conditions would miss if it changed."""
    # Dynamo may inline an equal code object in the place of the one that it was given.
    covered = {*facts.describer.codes, *_bytecode.nested(frame.code)}
    for code in {id(it): it for it in codes}.values():
        if not _bytecode.comes_with_releases(code) and code not in covered:
            raise NotStorable(f"it inlines {code.co_name}, which no guard or class leads to")


def _find(value: Any, found: dict[Any, Any], traced: frames.Traced) -> tuple[Any, bool]:
    """The source at which the frame finds what one of Dynamo's globals holds."""
    is_weak = type(value) is weakref.ref
    wanted = value() if is_weak else value
    for source, it in found.items():
        if sources.global_of(source) not in traced.installed:
            if it is wanted:
                return source, is_weak
            if type(it) is wanted:
                return frames.TypeSource(source), is_weak
            if type(it) is FunctionType and it.__globals__ is wanted:
                return frames.AttributeSource(source, "__globals__"), is_weak
    raise NotStorable(f"it holds a {type(wanted).__name__} that only tracing makes")
