"""What the traced graph shows of the code that will run on it untraced, and of its inputs."""

import enum
from collections.abc import Mapping
from typing import Any

import torch

from ...._native import Cure
from ..._model import sites
from ..._pytorch import (
    aten,
    backend,
    extensions,
    frames,
    inputs,
    operators,
    state,
    subclasses,
    watcher,
    writes,
)
from ..._pytorch.assembled import is_added_operator
from ..._pytorch.notes import Trace
from . import _checker, _keys, _surroundings
from ._authors import has_programs_class
from ._beginnings import Beginnings
from ._reasons import NotStorable


class GraphFacts:
    """Empty for a frame with no graph."""

    def __init__(self, trace: Trace, beginnings: Beginnings) -> None:
        self._trace, self._beginnings = trace, beginnings
        self.lines: list[str] = []
        self._operations: set[str] = set()
        self._writes = False
        #: What the graphs do that Inductor is given.
        self.lowered = _keys.Graphs()
        #: Whether the compiler may run a pass or the like on the graph.
        self.meets_added_code = False
        self._reinterprets = False
        self.subclasses: list[Any] = []
        # The graph, if a pass may change it.
        self._given_to_passes: Any = None
        self._calls: list[operators.Call] | NotStorable = []

    def take(self, module: Any, options: Mapping[str, Any]) -> None:
        """Must come before the backend, which consumes the graph."""
        with watcher.paused():
            self.lines = list(sites.lines(module))
            self._operations = {sites.name(it.target) for it in sites.calls(module)}
            held = map(backend.example, module.graph.find_nodes(op="get_attr"))
            tensors = [it for it in (*sites.examples(module), *held) if torch.is_tensor(it)]
            self._writes = writes.may_write(module, tensors)
            # Its gradient formula may write.
            custom = [it.target for it in sites.calls(module) if operators.is_custom(it.target)]
            self._writes |= bool(custom)
            self._reinterprets = any(map(inputs.reinterprets, sites.calls(module)))
            self.lowered.groups.update(aten.groups(module))
            self.meets_added_code = _surroundings.adds_code(options, extensions.found())
            is_read = self.meets_added_code or _surroundings.adds_rules(aten.operators(module))
            self._given_to_passes = module if _surroundings.passes(options) else None
            self._take_untraced(module)
            found = aten.added_objects(module) if is_read else []
            given = aten.given_to_subclasses(module) if self.subclasses else ()
            found += (it for it in given if has_programs_class(it) or not isinstance(it, enum.Enum))
            if found:
                reason = f"its graph hands a {type(found[0]).__name__} to code that is not traced"
                self._trace.refuse_as(reason, Cure.MoveOut)
            self.lines += _checker.storage_lines(module, self._writes)

    def _take_untraced(self, module: Any) -> None:
        nodes = [node for graph in sites.graphs(module) for node in graph.nodes]
        self.subclasses = [*subclasses.classes_of(map(backend.example, nodes))]
        self._trace.handed_on = frames.handed_on(module)
        given = subclasses.code_of(sites.examples(module))
        for it in (*self.subclasses, *given, *self._trace.handed_on):
            self._beginnings.note(it)
        if any(getattr(backend.example(it), "is_nested", False) for it in nodes):
            # A table of the process's says which tensors of offsets stand for one size.
            self._trace.refuse_as("it makes a nested tensor", Cure.MoveOut)
        # Stored code makes its results and gradients with a pickle of their metadata.
        results = map(backend.example, module.graph.output_node().all_input_nodes)
        trained = (it for it in sites.examples(module) if getattr(it, "requires_grad", False))
        if kind := next(subclasses.shared_metadata([*results, *trained]), None):
            reason = f"loading would copy the {kind.__name__} in the metadata of its result"
            self._trace.refuse_as(reason, Cure.MoveOut)
        try:
            self._calls = operators.calls_in(nodes, self._trace.operators, self._trace.operands)
        except operators.Unknowable as reason:
            self._calls = NotStorable(str(reason))

    def operator_calls(self) -> list[operators.Call]:
        if isinstance(self._calls, NotStorable):
            raise NotStorable(str(self._calls))
        made = {it.name for it in self._calls}
        others = (str(it) for it in self._trace.operators if str(it) not in made)
        return [*self._calls, *(operators.Call(it, None) for it in others)]

    def inserted_operators(self) -> list[str]:
        """The custom ones that the compile has met, and that a pass may have put there."""
        if self._given_to_passes is None:
            return []
        met = {*self.lowered.operators, *aten.operators(self._given_to_passes)}
        called = {".".join(it.name.split(".")[:2]) for it in self.operator_calls()}
        return sorted({str(state.family_of(it)) for it in met if is_added_operator(it)} - called)

    def has_autocast_block(self) -> bool:
        return any("_exit_autocast" in it for it in self._operations)

    def may_move_calls(self) -> bool:
        """Whether code that is not traced may call another overload of a custom operator."""
        return self.meets_added_code or any(map(has_programs_class, self.subclasses))

    def needs(self, *, has_untraced: bool) -> inputs.Needs:
        trace = self._trace
        used = self._operations.union(*trace.asked_of_tensors.values())
        has_code = has_untraced or self.meets_added_code or bool(trace.handed_on or self._calls)
        is_seen = has_code or self._writes or self.lowered.has_writer or self._reinterprets
        is_seen |= trace.may_have_caught_an_operation()
        return inputs.Needs.of(used, sees_offsets=is_seen, sees_ties=has_code)
