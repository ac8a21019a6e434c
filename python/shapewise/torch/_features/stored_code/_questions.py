"""What the tracer asked of real objects with no guard, in a form that can be asked again.

A question names an object by its place among those that a `Describer` has met. So it is asked after
the conditions on sources have held, and of the objects that correspond to the first process's.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ...._native import Cure
from ..._fingerprint import long_digest
from ..._pytorch import aten, inputs, ranks, sources, state, subclasses
from ..._pytorch.constants import Constants
from ..._pytorch.modes import Modes
from ..._pytorch.notes import NOTHING, Call, Trace
from ..._pytorch.watcher import Closure
from . import _additions, _answers, _describe, _kinds, _places, _reach
from ._authors import Author, has_programs_class
from ._describe import Describer
from ._reasons import NotStorable

_OTHER_INPUTS = "an input has another history or place in its storage, or other sizes are equal"
_OTHER_RANKS = "the rank or the process groups have changed"
_OTHER_SHARING = "a policy or a tensor subclass shares other objects with what it is handed"
_NAMED = (type, FunctionType, MethodType, ModuleType, tuple, list, dict)
_FIXED = ("builtins", "torch", "typing")


class Question(NamedTuple):
    ask: str
    about: tuple[Any, ...]
    answer: str
    # What to say if the answer is another.
    change: str
    # For a call of the program's code.
    modes: Modes | None = None


class _Pending(NamedTuple):
    ask: str
    about: tuple[Any, ...]
    change: str
    # Why the frame cannot be stored if the question cannot be, or `None` if it may be dropped.
    refusal: str | None = None
    call: Call | None = None


def changed(
    questions: Sequence[Question], describer: Describer, constants: Constants
) -> str | None:
    """Stops at the first other answer, so nothing is run that tracing would not run."""
    for question in questions:
        about = _places.decode(question.about, describer)
        if question.modes is None:
            answer = _answers.BY_ASK[question.ask](describer, *about)
        elif question.ask == "constant":
            answer = _answers.of_constant(describer, constants, question.modes, *about)
        else:
            outcome = question.modes.call(_answers.outcome_of, *about)
            answer = _answers.of_result(describer, about[0], about[1], outcome, False)
        if long_digest(answer) != question.answer:
            return question.change
    return None


def record(
    trace: Trace,
    describer: Describer,
    unsourced: dict[int, tuple[Any, bool]],
    tensors: tuple[list[Any], inputs.Needs],
    untraced: Sequence[Any],
    name_of: Callable[[Any], str],
) -> list[Question]:
    """`unsourced` are the objects that the tracer read with no guard, each with whether it may
    have made that object itself. `untraced` are those whose code the compiler runs. Any of them
    that no source leads to was made by another."""
    _require_plain(trace.handed_on, name_of)
    goes_by_hashes = trace.goes_by_hashes or any(it[1:] for it in trace.iterated)
    unguarded = (it for it in trace.held() if not (it.source and sources.has_value(it.source)))
    own = [it for it in tensors[0] if subclasses.is_wrapper(it) and has_programs_class(it)]
    pending = [
        _Pending("builtins", (sorted(trace.unbound),), "a builtin that it uses has changed"),
        _Pending("inputs", (tensors[0], tuple(tensors[1])), _OTHER_INPUTS, "it has odd inputs"),
        *_of_attributes(trace, unsourced, name_of),
        *_of_types(trace),
        *(
            _Pending("rules", (it,), f"the tracer has another rule for {name_of(it)}")
            for it in trace.ruled.values()
        ),
        # A set that the traced code has made may have come out in the order of its hashes.
        *[_Pending("seed", (), "PYTHONHASHSEED has changed")] * goes_by_hashes,
        _Pending("cells", (list(trace.cells),), "a variable of its closure is newly set, or gone"),
        *(_Pending("import", it, f"the import of {it[0]} has changed") for it in trace.statements),
        *(_Pending("fold", it, f"{it[0].__name__}() has another result") for it in trace.readings),
        *(_of_call("call", it) for it in trace.calls),
        *(_Pending("value", (it,), f"{name_of(it)} has another value") for it in trace.compared),
        *(
            _Pending("contents", (it,), f"{name_of(it)} has another value")
            for it in {id(it.value): it.value for it in unguarded}.values()
            if _kinds.is_opaque(it) and not issubclass(type(it), _NAMED)
        ),
        *(
            _Pending("reach", (it,), f"{name_of(it)}, or what it reads, has changed")
            for it in untraced
        ),
        *_of_handed_on(trace, name_of),
        # These may write, so all else must first say that the trace would get to them.
        *(_of_call("constant", it) for it in trace.folded),
    ]
    questions: dict[str, Question] = {}
    # An answer may describe an object that another question is about.
    while True:
        waiting = []
        for it in pending:
            try:
                about = _places.encode(it.about, describer)
            except _places.NotMet:
                waiting.append(it)
                continue
            modes = it.call and it.call.modes
            key = repr((it.ask, about, modes, len(questions) if it.ask == "constant" else None))
            if key not in questions:
                answer = long_digest(_first_answer(it, about, describer))
                questions[key] = Question(it.ask, about, answer, it.change, modes)
        if len(waiting) == len(pending):
            break
        pending = waiting
    if named := _answers.named_in_settings(describer):
        change = "a setting of the tracer names another function or class"
        questions["named"] = Question("named", (), long_digest(named), change)
    if refusal := next((it.refusal for it in waiting if it.refusal), None):
        raise NotStorable(refusal, Cure.MoveOut)
    if own or any(map(_additions.holds_programs_code, trace.handed_on)):
        questions["joint"] = _of_sharing(own, trace.handed_on, describer)
    return list(questions.values())


def _of_sharing(tensors: list[Any], handed_on: list[Any], describer: Describer) -> Question:
    """What has no place was made by the trace, of parts that have one."""
    placed = [it for it in handed_on if id(it) in describer.places]
    answer = _answers.joint_reach(tensors, placed).whole("a tensor subclass or a policy")
    about = _places.encode((tensors, placed), describer)
    return Question("joint", about, long_digest([answer]), _OTHER_SHARING)


def of_groups(describer: Describer, names: list[str]) -> Question:
    answer = long_digest(_answers.BY_ASK["groups"](describer, *names))
    return Question("groups", tuple(names), answer, _OTHER_RANKS)


def cut_at_constants(questions: list[Question]) -> tuple[list[Question], list[Question]]:
    first = next((at for at, it in enumerate(questions) if it.ask == "constant"), len(questions))
    return questions[:first], questions[first:]


def has_constants(questions: list[Question]) -> bool:
    return any(it.ask == "constant" for it in questions)


def may_have_effects(questions: Sequence[Question]) -> bool:
    """Whether asking runs code of the program's, other than the tracer's own lookups."""
    return any(it.modes is not None and it.ask != "lookup" for it in questions)


def of_settings() -> Question:
    """For a frame that imports a module or calls a constant, and so may be compiled under other
    settings than those that it began with."""
    change = "a module that it imports, or a constant, leaves the compiler with other settings"
    return Question("settings", (), long_digest(_answers.settings()), change)


def _first_answer(pending: _Pending, about: tuple[Any, ...], describer: Describer) -> list[str]:
    about = _places.decode(about, describer)
    if pending.ask == "reach":
        return [_reach.of(about[0], differentiates=True).whole(pending.change.partition(", or")[0])]
    if pending.call is None:
        return _answers.BY_ASK[pending.ask](describer, *about)
    return _answers.of_result(
        describer, about[0], about[1], pending.call.result, pending.ask == "constant"
    )


def _of_attributes(
    trace: Trace, unsourced: dict[int, tuple[Any, bool]], name_of: Callable[[Any], str]
) -> Iterator[_Pending]:
    held = {address: value for address, (value, _) in (*trace.asked.items(), *unsourced.items())}
    for address, value in (held | trace.listed).items():
        is_fixed = type(value).__module__ in _FIXED and not _kinds.has_state(value)
        names = sorted(trace.asked[address][1]) if address in trace.asked else []
        if names and (path := state.path_of_operators(value)):
            yield _Pending("operators", (path, names), f"torch.ops.{path} has other operators")
        if (is_operator := state.is_operator(value)) and address in trace.listed:
            raise NotStorable(f"it lists the attributes of {value}, which grow as they are used")
        is_moot = is_operator and (state.is_operator_family(value) or not names)
        if is_fixed or is_moot or ranks.is_placement(value):
            continue
        if address in unsourced and (question := _of_slice(value)):
            yield question
            continue
        is_unguarded, is_listed = address in unsourced and not is_operator, address in trace.listed
        refusal = None
        if is_unguarded:
            _describe.refuse_if_unrepeatable(value)
            if not (unsourced[address][1] or _places.is_standard(value)):
                refusal = f"it reads {name_of(value)}, which no guard or class leads to"
        change = f"{name_of(value)} has other attributes"
        yield _Pending("attributes", (value, names, is_unguarded, is_listed), change, refusal)


def _of_slice(value: Any) -> _Pending | None:
    """For the stand-in that the tracer gets when it slices a mesh, or asks a slice for a group."""
    if (real := aten.real_object(value)) is not value and ranks.is_mesh(real):
        refusal = "it reads a mesh, which no guard leads to"
        return _Pending("value", (ranks.root_of(real),), _OTHER_RANKS, refusal)
    is_group = real is not value and ranks.is_in_the_world(real)
    return _Pending("groups", (real.group_name,), _OTHER_RANKS) if is_group else None


def _require_plain(handed_on: list[Any], name_of: Callable[[Any], str]) -> None:
    """A policy and its arguments, since only one walk can tell what it does with them."""
    if own := next(filter(_additions.holds_programs_code, handed_on), None):
        _reach.of(handed_on, differentiates=True, author=Author.PROGRAM).whole(name_of(own))


def _of_handed_on(trace: Trace, name_of: Callable[[Any], str]) -> Iterator[_Pending]:
    for it in trace.handed_on:
        if (callable(it) or _kinds.has_state(it)) and not state.is_operator(it):
            # The parts of the first two are among the others.
            is_moot = type(it) in (functools.partial, MethodType) or _places.is_standard(it)
            refusal = None if is_moot else f"it makes {name_of(it)}, which then runs untraced"
            yield _Pending("reach", (it,), f"{name_of(it)}, or what it reads, has changed", refusal)


def _of_types(trace: Trace) -> Iterator[_Pending]:
    for value, kind, judge in trace.type_tests:
        change = f"{kind.__name__} has joined or left {judge.__name__}"
        refusal = f"it asks whether {kind.__name__}, which no guard leads to, is a {judge.__name__}"
        # Such a class may have no name, as that of generators has not.
        is_moot = kind.__module__ == "builtins" and _places.is_standard(judge)
        yield _Pending("call", (issubclass, (kind, judge), {}), change, "" if is_moot else refusal)
        if value is not NOTHING and _kinds.has_state(value):
            # An object that the tracer made has nothing but its class.
            yield _Pending("call", (isinstance, (value, judge), {}), change)
    for kind, judge in trace.own_tests.values():
        if not (_places.is_standard(kind) and _places.is_standard(judge)):
            change = f"{kind.__name__} has joined or left {judge.__name__}"
            yield _Pending("call", (issubclass, (kind, judge), {}), change)


def _of_call(ask: str, call: Call) -> _Pending:
    function = call.function
    name = function.code.co_qualname if type(function) is Closure else function.__name__
    code = function.code if type(function) is Closure else getattr(function, "__code__", None)
    place = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
    refusal = f"the tracer ran {name}{place}, which cannot be called again{call.where}"
    method = name.rpartition(".")[2]
    # The tracer probes objects that it has only made, and looks objects up in tables of its own.
    # What the traced code does with these methods is traced.
    is_probe = ask == "call" and (
        method in (*_answers.ATTRIBUTE_HOOKS, "__hash__")
        or (method == "__eq__" and callable(call.args[-1]))
    )
    about = (function, call.args, call.kwargs) if method != "__hash__" else (NOTHING,)
    ask = "lookup" if is_probe else ask
    return _Pending(ask, about, f"{name} has another result", None if is_probe else refusal, call)
