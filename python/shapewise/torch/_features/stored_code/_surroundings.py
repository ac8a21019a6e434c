"""What a compile depends on beyond its frame: the settings, and what the program has added to the
compiler. Both levels are keyed by it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils._pytree import tree_leaves

from ...._native import Cure
from ..._fingerprint import long_digest
from ..._pytorch import (
    configuration,
    declarations,
    extensions,
    layers,
    overrides,
    replacements,
    state,
)
from ..._pytorch.declarations import Hidden
from ..._pytorch.extensions import Extension
from . import _private_uses, _reach
from ._authors import Author
from ._describe import Describer
from ._reach import Reach
from ._reasons import NotStorable

_PLAIN = (type(None), bool, int, float, str)
_BEFORE_INDUCTOR = ("torch.distributed", "torch._dynamo", "torch._TorchCompile")
_ANY_PART = Hidden("any part of the compiler", Cure.UseHooks)
_UNNAMED = Hidden("the real inputs and the functions of its graph", Cure.NamePass)


class _Entry(NamedTuple):
    title: str
    reach: Reach
    shows_in_aten: bool = False


def settings(more: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, str]:
    """Of a frame, by the name that a message gives each. `options` are Inductor's."""
    _private_uses.require_harmless()
    if kernel := overrides.unknown_kernel():
        raise NotStorable(f"the program has a kernel of its own for {kernel}, which no key covers")
    described: dict[str, str] = {}
    for name, value in (*configuration.tracer_settings(), *more.items()):
        described[name] = repr(value) if type(value) in _PLAIN else Describer().exactly(value)
    for title, reach, _ in _entries(options, (), extensions.found()):
        described[title] = described.get(title, "") + reach.whole(title)
    # The effect of these shows in the ATen graph.
    described |= {title: _reach.roughly(it).digest for title, it in replacements.tracer_patches()}
    return described


def of_aten_graph(operators: Collection[Any], added: Iterable[Extension]) -> Reach:
    """For a graph that has reached Inductor, whose options are among its settings by then."""
    _private_uses.require_harmless()
    lines, covered = [], set(map(state.family_of, operators))
    for title, reach, shows_in_aten in _entries({}, operators, added):
        lines.append(f"{title} {reach.digest if shows_in_aten else reach.whole(title)}")
        covered.update(() if shows_in_aten else reach.operators)
    return Reach(long_digest(sorted(lines)), operators=covered)


def of_operators(operators: Collection[Any], *, may_change_calls: bool) -> str:
    """The same for the custom ones among those that it calls."""
    parts = []
    for it in filter(state.is_custom_operator, operators):
        is_run = may_change_calls or declarations.takes_other_strides(it)
        fake = _reach.trusting_packages(declarations.fake_kernels(it) if is_run else ())
        run = [*declarations.rules_for_modes(it), *declarations.kernels_traced_again(it, operators)]
        rules = _reach.trusting_packages(run).whole(f"a rule for {it}") if run else ""
        declared = _reach.roughly([*declarations.of(it)]).digest
        parts.append(declared + fake.whole(f"the fake kernel of {it}") + rules)
    return long_digest(sorted(parts))


def of_held(values: list[Any]) -> str:
    """For the objects that added code can find in a graph."""
    reach = _reach.trusting_packages(values, Author.PROGRAM)
    return reach.whole("code that the program has added to the compiler")


def adds_rules(operators: Collection[Any]) -> bool:
    """Whether the program has a lowering or the like for a custom one among them."""
    return any(map(extensions.rules_of, filter(state.is_custom_operator, operators)))


def adds_code(options: Mapping[str, Any], added: Iterable[Extension]) -> bool:
    """Whether the compiler may run code of the program's on any graph, and on its fake inputs."""
    rules = (it for it in added if not state.is_custom_operator(it.operator))
    return bool([*rules, *replacements.compiler_patches(), *passes(options)])


def passes(options: Mapping[str, Any]) -> list[Any]:
    named = configuration.settings(options)
    held = (it for title, it in named if configuration.may_hold_passes(title))
    return [*filter(callable, tree_leaves([*held, *options.values()]))]


def _entries(
    options: Mapping[str, Any], operators: Iterable[Any], added: Iterable[Extension]
) -> Iterator[_Entry]:
    chosen = ((f"the option {name} of torch.compile", it) for name, it in options.items())
    for title, value in (*configuration.settings(options), *chosen):
        if type(value) in _PLAIN or (type(value) in (list, dict, set) and not value):
            yield _Entry(title, Reach(repr(value)))
        elif configuration.may_hold_passes(title) or title.startswith("the option"):
            is_early = configuration.shows_in_aten(title)
            reach = _reach.of_added(value, is_pass=True, differentiates=is_early, trusts_uuids=True)
            yield _Entry(title, reach.of_packages(_UNNAMED) if is_early else reach, is_early)
        else:
            try:
                yield _Entry(title, Reach(Describer().exactly(value)))
            except NotStorable:
                yield _Entry(title, Reach("", Hidden("an object with no name")), shows_in_aten=True)
    for it in added:
        is_custom = state.is_operator(it.operator) and state.foreign_operator(it.operator)
        if not is_custom or it.operator in operators:
            reach = _reach.of_added(
                it.entry,
                is_pass=it.is_pass,
                differentiates=it.shows_in_aten,
                trusts_uuids=not it.may_be_programs,
            )
            runs_again = it.runs_again or (reach.has_programs_code and not it.is_pass)
            is_done = it.shows_in_aten and not runs_again
            yield _Entry(
                it.title, reach if it.may_be_programs else reach.of_packages(_ANY_PART), is_done
            )
        elif not it.shows_in_aten and replacements.holds_program_code(it.value):
            # A pass may yet put the operator into the graph.
            yield _Entry(it.title, _reach.roughly(it.entry))
    for title, value in replacements.compiler_patches():
        yield _Entry(title, _reach.of(value).of_packages(_ANY_PART))
    yield from _patches()


def _patches() -> Iterator[_Entry]:
    """Inductor may call one too, as it lowers a graph or traces what a pattern puts into it."""
    for title, value in replacements.inner_patches():
        reach = _reach.trusting_packages(value)
        is_early = title.startswith(_BEFORE_INDUCTOR) or not reach.has_programs_code
        yield _Entry(title, reach, is_early)
    for title, value in replacements.patches():
        is_own = (rough := _reach.roughly(value)).has_programs_code
        is_operators = layers.is_added(value) and replacements.is_of_an_operator(title)
        if is_operators or (is_own and replacements.may_be_called(title)):
            yield _Entry(title, _reach.of(value, differentiates=True), shows_in_aten=not is_own)
        elif layers.is_added(value) and replacements.may_be_called(title):
            yield _Entry(title, _reach.trusting_packages(value)._replace(unknown=None))
        else:
            # Most are wrappers of functions that no compile calls, such as `torch.load`.
            yield _Entry(title, rough)
