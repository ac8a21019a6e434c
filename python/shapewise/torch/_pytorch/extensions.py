"""What a program has put into the compiler: decompositions, lowerings, patterns and rules.

Nothing here imports Inductor's compiler unless it says so. A table whose module is not loaded is
as PyTorch ships it.
"""

import functools
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import torch._decomp

from . import assembled, declarations, layers, replacements, scans, state, strays, tables
from .assembled import is_added_operator
from .layers import is_added
from .tables import DECOMPOSITIONS, LOWERINGS, falls_back, is_of_aten

_OF_FAKES = ("torch._subclasses.fake_", "torch._higher_order_ops.utils")


class Extension(NamedTuple):
    title: str
    value: Any
    # The operator that it is for. `None` if it may bear on any graph.
    operator: Any
    # Whether it has run by the time that Inductor gets its graph.
    shows_in_aten: bool
    # Whether it is handed a graph's nodes.
    is_pass: bool = False
    # Whether Inductor runs it too, as it does a decomposition on what a pattern puts into a graph.
    runs_again: bool = False
    is_lowering: bool = False
    # What it is registered in or under, where there is a choice.
    place: str = ""

    @property
    def entry(self) -> tuple[str, str, Any]:
        return self.title, self.place, self.value

    @property
    def may_be_programs(self) -> bool:
        """Whether a key can cover the program's own code in this place."""
        return self.is_lowering or (self.shows_in_aten and not self.is_pass)

    @classmethod
    def decomposition(cls, place: str, operator: Any, function: Any) -> "Extension":
        title = f"the decomposition of {operator}"
        return cls(title, function, operator, True, runs_again=True, place=place)

    @classmethod
    def lowering(
        cls, place: str, operator: Any, function: Any, kind: str = "lowering"
    ) -> "Extension":
        """Or another `kind` of rule that Inductor runs on a node."""
        title = f"the {kind} of {operator}"
        return cls(title, function, operator, False, is_pass=True, is_lowering=True, place=place)


def found() -> Iterator[Extension]:
    """All that runs code from outside PyTorch."""
    yield from _for_operators()
    yield from _library_rules()
    yield from _fake_rules()
    yield from _generators()
    yield from _registered()
    for name, passes in scans.modules("torch._inductor.fx_passes."):
        yield from _patterns(name, passes)


def _for_operators() -> Iterator[Extension]:
    for place, table in torch._decomp.global_decomposition_table.items():
        # Every start reads these, so their closures are left to Inductor's copy.
        for operator, it in scans.items(table, table, _is_added_decomposition):
            yield Extension.decomposition(place, operator, it)
    for name, make in ((DECOMPOSITIONS, Extension.decomposition), (LOWERINGS, Extension.lowering)):
        for place, table in tables.loaded(name).items():
            yield from (make(place, *it) for it in scans.items(table, table, _is_added_rule))
    for operator, it in tables.outdated_decompositions():
        yield Extension.decomposition("the copy in use", operator, it)
    yield from _autograds_decompositions()
    yield from _flop_formulas()
    yield from _layout_constraints()
    yield from _no_ops()
    yield from _python_kernels()
    folding = getattr(sys.modules.get("torch._inductor.constant_folding"), "__dict__", {})
    for operator in folding.get("_dont_constant_fold", ()):
        yield Extension(f"the rule not to fold {operator}", None, operator, True)


def _autograds_decompositions() -> Iterator[Extension]:
    own = getattr(sys.modules.get("torch._functorch.aot_autograd"), "__dict__", {})
    # PyTorch ships the first of these empty.
    for entry in list(own.get("aot_autograd_decompositions", {}).items()):
        yield Extension.decomposition("AOTAutograd", *entry)
    for entry in [it for it in own.get("rng_decompositions", {}).items() if is_added(it[1])]:
        yield Extension.decomposition("random numbers", *entry)


def _flop_formulas() -> Iterator[Extension]:
    """The compiler goes by these to choose what a backward pass recomputes, and what to overlap."""
    table = tables.flop_formulas()
    for key, formula in scans.items(table, table, _is_added_rule) if table else ():
        for it in state.overloads(key):
            yield Extension.lowering(type(key).__name__, it, formula, "FLOP formula")


def _is_added_decomposition(operator: Any, function: Any) -> bool:
    return type(function) is not FunctionType or is_added(function) or is_added_operator(operator)


def _is_added_rule(operator: Any, function: Any) -> bool:
    if is_added(function) or scans.added_within(function):
        return True
    if falls_back(operator, function) or _calls_own_kernel(operator, function):
        return False
    return is_added_operator(operator) or bool(assembled.parts_of(function))


def _is_chosen(function: Any) -> bool:
    return is_added(function) or bool(assembled.parts_of(function))


def _calls_own_kernel(operator: Any, function: Any) -> bool:
    """As it is imported, Inductor adds such a decomposition for each composite operator."""
    is_bound = type(function) is functools.partial and function.keywords.get("kernel") is operator
    return is_bound and getattr(function.func, "__name__", "") == "_special_op_to_decompose_cia"


def rules_of(operator: Any) -> list[Extension]:
    """Those of the above that are for an operator, or for any of a family."""
    family = state.family_of(operator)
    return [it for it in _for_operators() if state.family_of(it.operator) is family]


def all_of(operator: Any) -> list[Any]:
    """Whatever the compiler may run or read for a custom operator, other than its kernels."""
    entries = (it.entry for it in rules_of(operator))
    return [*entries, *declarations.of(operator), *declarations.formulas(operator)]


def _layout_constraints() -> Iterator[Extension]:
    """What decides the strides that Inductor gives the inputs of an operator that it calls."""
    lowering = getattr(sys.modules.get(LOWERINGS), "__dict__", {})
    rules = lowering.get("lowerings", {})
    # A fallback that may be given any strides has no entry.
    free = {it: None for it, _ in scans.items(rules, rules, _is_untagged_fallback)}
    for operator, constraint in (free | lowering.get("_maybe_layout_constraints", {})).items():
        is_own = is_of_aten(operator) or not isinstance(operator, torch._ops.OpOverload)
        if _is_chosen(constraint) or not (is_own or _is_usual(operator, constraint, lowering)):
            yield Extension(f"the layout constraint of {operator}", constraint, operator, False)


def _is_untagged_fallback(operator: Any, lowering: Any) -> bool:
    if not (isinstance(operator, torch._ops.OpOverload) and is_added_operator(operator)):
        return False
    tag = torch._library.utils.get_layout_constraint_tag(operator, with_default=False)
    return tag is None and falls_back(operator, lowering)


def _no_ops() -> Iterator[Extension]:
    """The operators whose calls Inductor drops, or turns into writes."""
    passes = getattr(sys.modules.get("torch._inductor.fx_passes.post_grad"), "__dict__", {})
    for operator, rule in list(passes.get("noop_registry", {}).items()):
        if any(map(_is_chosen, rule)):
            yield Extension(f"the rule that drops {operator}", rule, operator, False)
    passes = getattr(sys.modules.get("torch._inductor.fx_passes.reinplace"), "__dict__", {})
    rules = {**passes.get("inplaceable_ops", {}), **passes.get("inplaceable_foreach_ops", {})}
    for operator, rule in rules.items():
        if state.is_custom_operator(operator) or any(map(_is_chosen, vars(rule).values())):
            yield Extension(f"the form of {operator} that writes", rule, operator, False)


def _is_usual(operator: Any, constraint: Any, lowering: Mapping[str, Any]) -> bool:
    """Inductor goes by the tags of a custom operator for which it finds no lowering."""
    tag = torch._library.utils.get_layout_constraint_tag(operator, with_default=True)
    usual = lowering["tag_to_layout_constraint"](tag)
    if (lowered := lowering["lowerings"].get(operator)) is None:
        return constraint is usual or usual is not None
    # PyTorch's own lowerings come with constraints of their own.
    return constraint is usual or not (falls_back(operator, lowered) or is_added(lowered))


def _generators() -> Iterator[Extension]:
    """What writes the code for a kind of device, and what makes Inductor's choices."""
    common = getattr(sys.modules.get("torch._inductor.codegen.common"), "__dict__", {})
    for device, generator in list(common.get("device_codegens", {}).items()):
        parts = [*vars(generator).values(), common.get("custom_backend_passes", {}).get(device)]
        if added := [it for it in enumerate(parts) if is_added(it[1])]:
            yield Extension(f"Inductor's backend for {device}", added, None, False)
    handlers = getattr(sys.modules.get("torch._inductor.virtualized"), "threadlocal", None)
    if is_added(choices := getattr(handlers, "__torchinductor_choices", None)):
        yield Extension("Inductor's handler of choices", choices, None, False)


def _registered() -> Iterator[Extension]:
    """The entries of Inductor's other registries, such as those of fusions and of matchers."""
    for name, way, it in strays.found(tables.with_rules()):
        yield Extension(f"an entry of {name}", [way, it], None, False, is_pass=True)


def _library_rules() -> Iterator[Extension]:
    """What `torch.library` keeps beside the dispatcher, for PyTorch's own operators."""
    entries = torch._library.simple_registry.singleton._data
    for name, entry in scans.items(entries, entries, lambda name, _: state.is_own_operator(name)):
        rules = entry.torch_dispatch_rules._data
        fake = getattr(entry.fake_impl.kernel, "func", None)
        effect = getattr(getattr(entry, "effect", None), "effect", None)
        has_effect = effect is not None and name.startswith("aten::") and "::_" not in name
        if rules or has_effect or (fake and (is_added(fake) or scans.added_within(fake))):
            yield Extension(f"a rule for {name}", [rules, fake, str(effect)], None, True)


def _fake_rules() -> Iterator[Extension]:
    """What fake tensors try before an operator's kernels."""
    for title, module in scans.modules(_OF_FAKES):
        for name, table in scans.select(vars(module), lambda it: type(it) in (dict, list)):
            for key, it in () if name.startswith("__") else scans.entries(table, _is_fake_rule):
                if not (state.is_operator(key) and state.foreign_operator(key)):
                    yield Extension(f"an entry of {title}.{name}", [key, it], None, True)


def _is_fake_rule(_: Any, entry: Any) -> bool:
    parts = entry if type(entry) is tuple else [entry]
    return any(callable(it) and replacements.is_outsider("", it) for it in parts)


def _python_kernels() -> Iterator[Extension]:
    spaces = [it for name in sorted(state.OWN_SPACES) if (it := vars(torch.ops).get(name))]
    families = tuple(filter(None, (vars(it).get(name) for it in spaces for name in it._dir)))
    operators = _overloads(families, sum(len(it._dir) for it in families))
    operators = [*operators, *torch._ops._higher_order_ops.values()]
    kernels = (
        it for one in operators for table in state.kernel_tables(one) for it in table.values()
    )
    added = _added(tuple(kernels))
    # Only untraced code can put an added higher-order operator into a stored frame.
    for operator in (it for it in operators if added and not is_added(it)):
        for place, kernel in (it for it in state.python_kernels(operator) if it[1] in added):
            yield Extension(f"a Python kernel of {operator}", kernel, None, True, place=place)


@functools.lru_cache(maxsize=1)
def _added(functions: tuple[Any, ...]) -> list[Any]:
    return list(filter(is_added, functions))


@functools.lru_cache(maxsize=1)
def _overloads(families: tuple[Any, ...], _count: int) -> list[Any]:
    """Those that have been named so far."""
    return [getattr(it, name) for it in families for name in list(it._dir)]


def _patterns(name: str, module: ModuleType) -> Iterator[Extension]:
    kind = getattr(sys.modules.get("torch._inductor.pattern_matcher"), "PatternMatcherPass", None)
    for label, held in [it for it in vars(module).items() if type(it[1]) in (kind, dict, list)]:
        members = held.values() if type(held) is dict else held if type(held) is list else [held]
        for place, matcher in enumerate(it for it in members if type(it) is kind):
            for rank, entry in (it for same in matcher.patterns.values() for it in enumerate(same)):
                if added := _added_to(entry):
                    title = f"the pattern {getattr(added[0], '__qualname__', '')}"
                    outlines = map(layers.outline, filter(callable, vars(entry).values()))
                    whole = [added, entry.pattern, name, label, place, rank, *outlines]
                    yield Extension(title, whole, None, name.endswith(".pre_grad"), is_pass=True)


def _added_to(pattern: Any) -> list[Any]:
    handlers = [*filter(callable, vars(pattern).values())]
    added = [it for part in handlers for it in scans.added_within(part)]
    if not (added or assembled.has_no_author(handlers)):
        return []
    return [*added, *(it for part in handlers for it in assembled.parts_of(part))] or [None]
