"""What a program has put into the compiler: decompositions, lowerings, patterns and patches.

Nothing here imports Inductor's compiler unless it says so. A table whose module is not loaded is
as PyTorch ships it.
"""

import abc
import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from operator import is_
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
import torch._decomp

from .._fingerprint import long_digest
from . import layers, origins, state
from .layers import is_added

_DECOMPOSITIONS, _LOWERINGS = "torch._inductor.decomposition", "torch._inductor.lowering"
_TABLES = {
    _DECOMPOSITIONS: {"decompositions": "decomposition", "extra_random_decomps": "decomposition"},
    _LOWERINGS: {"lowerings": "lowering", "user_lowerings": "lowering"},
}
_COMPILER = tuple(f"torch._{it}" for it in ("inductor", "functorch", "decomp", "refs", "prims"))
_TRACER = "torch._dynamo"
# The other parts of PyTorch that run untraced as a graph is turned into ATen's operators.
_INNER = """
    distributed.tensor distributed._functional_collectives distributed.device_mesh nested masked
    nn._reduction nn.modules.utils nn.grad nn.attention signal utils.checkpoint _tensor _lowrank
    _linalg_utils _higher_order_ops _subclasses _meta_registrations _library fx.experimental
"""
_PUBLIC = (torch, torch.functional, torch.nn.functional, torch.linalg, torch.special, torch.fft)
# The functions in those call these.
_NATIVE = (torch._C._nn, torch._VF)
# The compiler's modules import functions and classes from these.
_OF_THE_COMPILER = {"torch", "torchgen", "functorch", "torch_xla", "jax", "flydsl", "cutlass"}
_OF_THE_COMPILER |= {"cutlass_cppgen", "cutlass_library", *origins.DEPENDENCIES}
_OF_THE_COMPILER |= sys.stdlib_module_names
_SHIPPED_SPACES = {"aten", "prims", "rngprims", "quantized", "quantized_decomposed", "sparse"}
_SHIPPED_SPACES |= {"mkl", "mkldnn", "onednn", "fsdp", "symm_mem"}
_PREFIX = re.compile("^(linalg|special|fft)_")
# A kernel may be traced through or run on constants, and PyTorch does not say which function it is.
_KERNEL = re.compile(r"aten/(.*)/(\w*)")
_REGISTERED_AT = re.compile(r"(?m)^(?!debug).*?: registered at (.*?):\d+ ")
_NATIVE_FILES = (".cpp", ".cc", ".cu", ".h", ".mm", ".hip", "/dev/null")
_COLLECTIVE_FORMULA = re.compile(r"(_c10d_functional)/(.*)/Autograd\w*")


class Extension(NamedTuple):
    title: str
    value: Any
    # The operator that it is for. `None` if it may bear on any graph.
    operator: Any
    # Whether it has run by the time that Inductor gets its graph.
    shows_in_aten: bool


class Table(NamedTuple):
    """Which of PyTorch's own functions one of Inductor's modules has for each operator. A program
    can take an entry out, or move one, with no function of its own."""

    module: str
    digest: str
    is_as_shipped: bool

    def is_in_effect(self) -> bool:
        """May import the module, if the program that stored this had imported it for itself."""
        if self.is_as_shipped and self.module not in sys.modules:
            return True
        return _table(self.module).digest == self.digest


# The modules that were not loaded when this compile began, and so the program has not touched.
_untouched: set[str] = set()
_as_shipped: dict[str, str] = {}
# For each module: copies of its tables, and their digest.
_latest: dict[str, tuple[list[dict[Any, Any]], str]] = {}
# By a table's address and a test: its keys and values when it was last read, and those that passed.
_selections: dict[tuple[int, Any], tuple[list[Any], list[tuple[Any, Any]]]] = {}
# By its address: a function, and the added ones that it holds.
_searched: dict[int, tuple[Any, list[Any]]] = {}


def begin_compile() -> None:
    _untouched.clear()
    _untouched.update(_TABLES.keys() - sys.modules.keys())


def end_load() -> None:
    """Loading may have imported the tables, which a later compile must know to be as shipped."""
    for module in _untouched & sys.modules.keys():
        _table(module)


def tables() -> tuple[Table, ...]:
    """Imports Inductor's compiler."""
    return tuple(map(_table, _TABLES))


def _table(module: str) -> Table:
    found = vars(importlib.import_module(module))
    contents = [found.get(name, {}) for name in _TABLES[module]]
    if module not in _latest or _latest[module][0] != contents:
        _latest[module] = [dict(it) for it in contents], long_digest(_entries(contents))
    digest = _latest[module][1]
    if module in _untouched:
        _as_shipped.setdefault(module, digest)
    return Table(module, digest, _as_shipped.get(module) == digest)


def _entries(contents: list[dict[Any, Any]]) -> Iterator[str]:
    for table in contents:
        # Inductor adds a fallback for each operator that it meets and has no lowering for.
        own = {str(key): it for key, it in table.items() if is_of_aten(key) and not _falls_back(it)}
        first: dict[int, str] = {}
        for name in sorted(own):
            yield f"{name} {layers.outline(own[name])} {first.setdefault(id(own[name]), name)}"


def _falls_back(lowering: Any) -> bool:
    return bool(getattr(lowering, "_is_fallback_handler", False))


def is_of_aten(operator: Any) -> bool:
    name = getattr(operator, "_name", None) or getattr(operator, "_qualified_op_name", "")
    return str(name).startswith(("aten::", "prims::"))


def found() -> Iterator[Extension]:
    """All that runs code from outside PyTorch."""
    for table in torch._decomp.global_decomposition_table.values():
        # Every start reads these, so their closures are left to Inductor's copy.
        for operator, it in _items(table, table, _is_added_decomposition):
            yield Extension(f"the decomposition of {operator}", it, operator, True)
    for module, names in _TABLES.items():
        loaded = vars(sys.modules[module]) if module in sys.modules else {}
        for name, kind in (it for it in names.items() if it[0] in loaded):
            for operator, it in _items(loaded[name], loaded[name], _is_added_rule):
                yield Extension(f"the {kind} of {operator}", it, operator, kind != "lowering")
    yield from _layout_constraints()
    yield from _no_ops()
    yield from _python_kernels()
    yield from _library_rules()
    yield from _generators()
    yield from _registered()
    for name, passes in _modules("torch._inductor.fx_passes."):
        yield from _patterns(name, passes)


def _is_added_decomposition(operator: Any, function: Any) -> bool:
    return type(function) is not FunctionType or is_added(function) or _is_added_operator(operator)


def _is_added_rule(operator: Any, function: Any) -> bool:
    is_for_added = _is_added_operator(operator) and not _falls_back(function)
    return is_for_added or is_added(function) or bool(_added_within(function))


def _is_added_operator(operator: Any) -> bool:
    """A rule for one is the program's choice, even if it is a function of PyTorch's."""
    space = str(getattr(operator, "namespace", None) or str(operator).partition(".")[0])
    is_shipped = space in _SHIPPED_SPACES or space.startswith("_")
    return not is_shipped and state.is_custom_operator(operator)


def rules_of(operator: Any) -> list[Extension]:
    """Those of the above that are for an operator, or for any of a family."""
    family = getattr(operator, "overloadpacket", operator)
    return [it for it in found() if getattr(it.operator, "overloadpacket", it.operator) is family]


def _select(table: Mapping[Any, Any], is_wanted: Callable[[Any], bool]) -> list[tuple[Any, Any]]:
    return _items(table, table, lambda _, it: is_wanted(it))


def _items(
    owner: Any, table: Mapping[Any, Any], is_wanted: Callable[[Any, Any], bool]
) -> list[tuple[Any, Any]]:
    """Every frame asks about thousands of entries, which seldom change."""
    contents = [*table, *table.values()]
    before, selected = _selections.get((id(owner), is_wanted.__code__), ([], []))
    if len(before) != len(contents) or not all(map(is_, before, contents)):
        selected = [it for it in list(table.items()) if is_wanted(*it)]
        _selections[id(owner), is_wanted.__code__] = contents, selected
    return selected


def _modules(prefix: str | tuple[str, ...]) -> list[tuple[str, ModuleType]]:
    loaded = _select(sys.modules, lambda it: type(it) is ModuleType and _is_pytorchs(it))
    return [(name, it) for name, it in loaded if name.startswith(prefix)]


def _is_pytorchs(module: ModuleType) -> bool:
    name = str(vars(module).get("__name__"))
    # The code that Inductor generates is loaded under this name.
    return name.startswith("torch.") and ".compile_tasks." not in name


def _layout_constraints() -> Iterator[Extension]:
    """What decides the strides that Inductor gives the inputs of an operator that it calls."""
    lowering = getattr(sys.modules.get(_LOWERINGS), "__dict__", {})
    for operator, constraint in list(lowering.get("_maybe_layout_constraints", {}).items()):
        is_own = is_of_aten(operator) or not isinstance(operator, torch._ops.OpOverload)
        if is_added(constraint) or not (is_own or _is_usual(operator, constraint, lowering)):
            yield Extension(f"the layout constraint of {operator}", constraint, operator, False)


def _no_ops() -> Iterator[Extension]:
    """The operators whose calls Inductor drops, or turns into writes."""
    passes = getattr(sys.modules.get("torch._inductor.fx_passes.post_grad"), "__dict__", {})
    for operator, rule in list(passes.get("noop_registry", {}).items()):
        if is_added(rule[0]):
            yield Extension(f"the rule that drops {operator}", rule, operator, False)
    passes = getattr(sys.modules.get("torch._inductor.fx_passes.reinplace"), "__dict__", {})
    for operator, rule in list(passes.get("inplaceable_ops", {}).items()):
        if state.is_custom_operator(operator):
            yield Extension(f"the form of {operator} that writes", rule, operator, False)


def _is_usual(operator: Any, constraint: Any, lowering: Mapping[str, Any]) -> bool:
    """Inductor goes by the tags of a custom operator for which it finds no lowering."""
    tag = torch._library.utils.get_layout_constraint_tag(operator, with_default=True)
    usual = lowering["tag_to_layout_constraint"](tag)
    if (lowered := lowering["lowerings"].get(operator)) is None:
        return constraint is usual or usual is not None
    # PyTorch's own lowerings come with constraints of their own.
    return constraint is usual or not (_falls_back(lowered) or is_added(lowered))


def _generators() -> Iterator[Extension]:
    """What writes the code for a kind of device, and what makes Inductor's choices."""
    common = getattr(sys.modules.get("torch._inductor.codegen.common"), "__dict__", {})
    for device, generator in list(common.get("device_codegens", {}).items()):
        parts = [*vars(generator).values(), common.get("custom_backend_passes", {}).get(device)]
        if added := [it for it in parts if is_added(it)]:
            yield Extension(f"Inductor's backend for {device}", added, None, False)
    handlers = getattr(sys.modules.get("torch._inductor.virtualized"), "threadlocal", None)
    if is_added(choices := getattr(handlers, "__torchinductor_choices", None)):
        yield Extension("Inductor's handler of choices", choices, None, False)


def _registered() -> Iterator[Extension]:
    """The entries of Inductor's other registries, such as that of fusions."""
    for module_name, module in _modules("torch._inductor."):
        for name, table in _items(module, vars(module), _is_registry):
            for key, it in list(table.items() if type(table) is dict else enumerate(table)):
                if type(it) in (FunctionType, type, abc.ABCMeta) and _is_outsider("", it):
                    yield Extension(f"an entry of {module_name}.{name}", [key, it], None, False)


def _is_registry(name: str, value: Any) -> bool:
    # Some modules have the lowerings under such a name.
    lowerings = getattr(sys.modules.get(_LOWERINGS), "lowerings", None)
    return type(value) in (dict, list) and name.isupper() and value is not lowerings


def _library_rules() -> Iterator[Extension]:
    """What `torch.library` keeps beside the dispatcher, for PyTorch's own operators."""
    entries = torch._library.simple_registry.singleton._data
    for name, entry in _items(entries, entries, lambda name, _: state.is_own_operator(name)):
        rules = entry.torch_dispatch_rules._data
        fake = getattr(entry.fake_impl.kernel, "func", None)
        effect = getattr(getattr(entry, "effect", None), "effect", None)
        has_effect = effect is not None and name.startswith("aten::") and "::_" not in name
        if rules or has_effect or (fake and (is_added(fake) or _added_within(fake))):
            yield Extension(f"a rule for {name}", [rules, fake, str(effect)], None, True)


def _python_kernels() -> Iterator[Extension]:
    families = list(filter(None, map(vars(torch.ops.aten).get, torch.ops.aten._dir)))
    operators = _overloads(sum(len(it._dir) for it in families))
    kernels = [kernel for it in operators for kernel in state.python_kernels(it)]
    for kernel in _added(tuple(kernels)):
        for operator in (it for it in operators if kernel in state.python_kernels(it)):
            yield Extension(f"a Python kernel of {operator}", kernel, operator, True)


@functools.lru_cache(maxsize=1)
def _added(functions: tuple[Any, ...]) -> list[Any]:
    return list(filter(is_added, functions))


@functools.lru_cache(maxsize=1)
def _overloads(_count: int) -> list[Any]:
    """Those of ATen's that have been named so far."""
    families = (getattr(torch.ops.aten, name) for name in list(torch.ops.aten._dir))
    return [getattr(it, name) for it in families for name in list(it._dir)]


def unknown_kernel() -> str | None:
    """An operator of PyTorch's for which the program has registered a kernel."""
    kernels = frozenset(torch.library._impls)
    return _first_added(kernels) or next(filter(_has_added_formula, _collectives(kernels)), None)


@functools.lru_cache(maxsize=1)
def _collectives(kernels: frozenset[str]) -> list[str]:
    """Those whose gradient formula is in Python."""
    matches = filter(None, map(_COLLECTIVE_FORMULA.fullmatch, kernels))
    return sorted(f"{it[1]}.{it[2]}" for it in matches)


def _has_added_formula(collective: str) -> bool:
    """PyTorch registers its own in the same way. The dispatcher keeps one that was replaced."""
    space, _, name = collective.partition(".")
    own = getattr(sys.modules.get("torch.distributed._functional_collectives"), "__dict__", {})
    kernels = torch._C._dispatch_dump(f"{space}::{name}")
    return f"{name}_backward" not in own or bool(re.search(r"Autograd\S* \(inactive\)", kernels))


@functools.lru_cache(maxsize=1)
def _first_added(kernels: frozenset[str]) -> str | None:
    # The compiler takes PyTorch's function for these, and not their kernels for `Meta`.
    tables = torch._decomp.global_decomposition_table.values()
    known = {getattr(it, "_name", None) for table in tables for it in table}
    found = filter(None, map(_KERNEL.fullmatch, kernels))
    for name in sorted({it[1] for it in found if it[2] != "Meta" or f"aten::{it[1]}" not in known}):
        paths = _REGISTERED_AT.findall(torch._C._dispatch_dump(f"aten::{name}"))
        if any(map(_registers_for_others, paths)):
            return f"aten.{name}"
    return None


def _registers_for_others(path: str) -> bool:
    inside = path.removeprefix(origins.TORCH)
    is_own = inside != path and not inside.startswith(("library", "_library"))
    return not (is_own or path.endswith(_NATIVE_FILES))


def _patterns(name: str, module: ModuleType) -> Iterator[Extension]:
    kind = getattr(sys.modules.get("torch._inductor.pattern_matcher"), "PatternMatcherPass", None)
    for label, held in [it for it in vars(module).items() if type(it[1]) in (kind, dict, list)]:
        members = held.values() if type(held) is dict else held if type(held) is list else [held]
        for place, matcher in enumerate(it for it in members if type(it) is kind):
            for entry in (it for entries in matcher.patterns.values() for it in entries):
                parts = list(filter(callable, vars(entry).values()))
                if added := [it for part in parts for it in _added_within(part)]:
                    title = f"the pattern {getattr(added[0], '__qualname__', '')}"
                    whole = [added, entry.pattern, name, label, place, *map(layers.outline, parts)]
                    yield Extension(title, whole, None, name.endswith(".pre_grad"))


def _added_within(function: Any) -> list[Any]:
    if (known := _searched.get(id(function))) is None:
        known = _searched[id(function)] = function, layers.added_within(function)
    return known[1]


def is_of_an_operator(title: str) -> bool:
    """Whether one of `patches` is in the place of an operator, which a decomposition may call."""
    *_, holder, name = title.split(".")
    names = {f"aten::{name}", f"aten::{name.strip('_')}", f"aten::{holder}_{name}"}
    return not names.isdisjoint(_operator_names())


@functools.cache
def _operator_names() -> set[str]:
    return {it.partition(".")[0] for it in torch._C._dispatch_get_all_op_names()}


def patches() -> Iterator[tuple[str, Any]]:
    """The functions of the program's that stand in PyTorch's place. They are called untraced."""
    for holder in (*_PUBLIC, *_NATIVE, torch.Tensor):
        yield from (
            (f"{holder.__name__}.{k}", it) for k, it in _items(holder, vars(holder), _is_patch)
        )


def compiler_patches() -> Iterator[tuple[str, Any]]:
    """What the program or a package has put in the place of the compiler's functions, classes and
    methods."""
    for title, module in _modules(_COMPILER):
        yield from _outsiders(title, module)


def inner_patches() -> Iterator[tuple[str, Any]]:
    """The same for DTensor, the helpers of `nn.functional`, and the like."""
    for title, module in _modules(tuple(f"torch.{it}" for it in _INNER.split())):
        yield from _outsiders(title, module)


def _outsiders(title: str, module: ModuleType) -> Iterator[tuple[str, Any]]:
    yield from ((f"{title}.{k}", it) for k, it in _items(module, vars(module), _is_outsider))
    for kind in _classes_of(module):
        for name, it in _items(kind, vars(kind), _is_outsider):
            yield f"{title}.{kind.__name__}.{name}", it


def _is_outsider(_: str, value: Any) -> bool:
    if type(value) in (staticmethod, classmethod, property):
        value = value.fget if type(value) is property else value.__func__
    for layer in layers.of(value) if callable(value) else ():
        if type(layer) is MethodType:
            if _is_outsider(_, layer.__func__):
                return True
        elif type(layer) is FunctionType:
            package = str(layer.__globals__.get("__name__")).partition(".")[0]
            # What the compiler generates has neither a file nor a module.
            is_written = package in sys.modules or not layer.__code__.co_filename.startswith("<")
            if is_written and package not in _OF_THE_COMPILER:
                return True
        else:
            kind = layer if issubclass(type(layer), type) else type(layer)
            is_mock = kind is not layer and hasattr(kind, "return_value")
            if is_mock or str(kind.__module__).partition(".")[0] not in _OF_THE_COMPILER:
                return True
    return False


def tracer_patches() -> Iterator[tuple[str, FunctionType]]:
    """The same for Dynamo's functions and methods, which programs wrap to count or time traces."""
    for title, module in _modules(_TRACER):
        yield from ((f"{title}.{k}", it) for k, it in _select(vars(module), _is_programs))
        for kind in _classes_of(module):
            for name, it in vars(kind).items():
                if type(it) in (staticmethod, classmethod):
                    it = it.__func__
                if type(it) is FunctionType and _is_foreign(it):
                    yield f"{kind.__name__}.{name}", it


@functools.cache
def _classes_of(module: ModuleType) -> list[type]:
    members = (it for it in vars(module).values() if issubclass(type(it), type))
    return [it for it in members if it.__module__ == module.__name__]


def _is_foreign(method: FunctionType) -> bool:
    """Dataclasses and `typing_extensions` generate methods."""
    if not layers.is_added_file(method.__code__.co_filename):
        return False
    package = str(method.__globals__.get("__name__")).partition(".")[0]
    return package not in ("torch", "typing_extensions") and not package.startswith("namedtuple_")


def holds_program_code(function: Any) -> bool:
    return any(map(_is_programs, (*layers.of(function), *_added_within(function))))


def _is_patch(name: str, value: Any) -> bool:
    """A public name may also have been given an operator, or another function of PyTorch's."""
    kind = type(value)
    if not callable(value) or issubclass(kind, type) or kind.__module__.startswith("typing"):
        return False
    if is_added(value) or name.startswith("_"):
        return is_added(value)
    is_own = kind in (FunctionType, BuiltinFunctionType, MethodDescriptorType)
    return not (is_own and _PREFIX.sub("", value.__name__) == name)


def _is_programs(value: Any) -> bool:
    """The compiler's modules import functions from other packages, and generate some."""
    if type(value) is not FunctionType:
        return False
    is_generated = str(value.__globals__.get("__name__")).startswith("torch.")
    return not is_generated and layers.is_of_program(value.__code__.co_filename)
