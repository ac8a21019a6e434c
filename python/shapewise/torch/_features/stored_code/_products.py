"""The second level: what Inductor made of one graph, stored under that graph's fingerprint.

The fingerprint only says what to put in Inductor's cache, whose key for the ATen graph decides what
is used. A stored frame loads the code directly.
"""

import contextlib
import operator
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any, NamedTuple, TypeVar

import torch

from ...._native import CodeId, Cure, NoCode, Session
from ..._fingerprint import long_digest
from ..._model import sites
from ..._pytorch import (
    aten,
    backend,
    configuration,
    host,
    libraries,
    patching,
    products,
    ranks,
    settings,
    state,
    tables,
)
from ..._pytorch.options import setting
from ..._pytorch.patching import Feature
from . import _leases, _tunings
from ._bytecode import comes_with_releases
from ._cache import Cache, best_effort
from ._reasons import Mismatch, NotStorable, change

# These are put in a graph untraced, and are covered by their package's version.
_KNOWN_PACKAGES = ("einops",)
_FEATURES = (Feature.STORED_GRAPHS, Feature.STORED_LIBRARIES)
Made = TypeVar("Made", bound=tuple[Callable[..., Any], Any])


class Address(NamedTuple):
    purpose: str
    name: str
    # What the code needs and the frame's settings do not show. `None` serves any processor.
    processor: host.Processor | None
    rules: tuple[tables.Table, ...]
    operators: tuple[products.Called, ...]


class _Thread(threading.local):
    # The blobs that were unpacked for the compile under way, by Inductor's keys of their graphs.
    unpacked: Mapping[str, list[tuple[Cache, str]]] = {}
    # Takes a key that Inductor's cache lacks, and says whether to look again.
    fetch: Callable[[str], bool] | None = None


_thread = _Thread()


def note_unloadable(key: str) -> bool:
    """Says whether Inductor's entry under `key` may have come from the store."""
    for cache, name in _thread.unpacked.get(key, ()):
        cache.note_failure(name)
    return key in _thread.unpacked


def fetch_lacking(key: str) -> bool:
    """Says whether Inductor's cache may have the entry now."""
    fetch = _thread.fetch or products.fetcher_of_backward()
    with best_effort("waiting for another process's build"):
        return fetch is not None and fetch(key)
    return False


@contextlib.contextmanager
def _fetching(fetch: Callable[[str], bool], unpacked: Any) -> Iterator[None]:
    outer = _thread.fetch, _thread.unpacked
    _thread.fetch, _thread.unpacked = fetch, unpacked
    try:
        yield
    finally:
        _thread.fetch, _thread.unpacked = outer


class Owner(NamedTuple):
    """The function that code is stored for, with the options that its backend was given."""

    session: Session
    function: CodeId
    options: Mapping[str, Any]

    def cache(self, purpose: str) -> Cache:
        return Cache(self.session, self.function, purpose)

    def cache_of_backward(self, purpose: str) -> Cache:
        """For a backward pass that was compiled at its first use."""
        return self.cache(long_digest(["backward", purpose]))

    def turn(self, purpose: str, patience: float) -> _leases.Turn:
        return _leases.Turn([self.cache(purpose), self.cache_of_backward(purpose)], patience)

    def load_tunings(self, purpose: str, parts: products.Parts) -> None:
        if parts.kernel_folders and patching.turn_on(Feature.STORED_TUNINGS):
            _tunings.load(self.cache(long_digest(["tunings", purpose])), parts.kernel_folders)


class Packed(NamedTuple):
    """A graph's whole code, as a worker hands it over."""

    purpose: str
    slot: str
    content: bytes
    processor: host.Processor | None
    operators: tuple[products.Called, ...]

    def save(self, owner: Owner, rules: tuple[tables.Table, ...]) -> Address:
        name = owner.cache(self.purpose).save(self.slot, 0, self.content)
        return Address(self.purpose, name, self.processor, rules, self.operators)


def build_whole(
    graph: Any, compile: Callable[[], Any], ask: Callable[[str, str], list[bytes]]
) -> tuple[Any, Packed]:
    """In a worker, which has no store. `ask` gives blobs for a purpose and a key that it lacks."""
    purpose, parts, on_cpu = _purpose(graph), products.Parts(), _OnCpu.of(graph)

    def fetch(key: str) -> bool:
        for content in (blobs := ask(purpose, key)):
            products.unpack(products.Parts.read(content))
        return bool(blobs)

    with _fetching(fetch, {}), products.collecting(parts, wants_wrappers=True):
        compiled = compile()
    slot = long_digest(parts.complete())
    if parts.bypass is not None:
        raise NotStorable(f"Inductor does not cache its graph ({parts.bypass})")
    if parts.wrappers is None or not all(map(patching.is_on, _FEATURES)):
        raise NotStorable("PyTorch cannot serialize its graph's code")
    processor = on_cpu.processor_for(parts)
    return compiled, Packed(purpose, slot, parts.pack(), processor, parts.operators)


def turn_on() -> bool:
    return all(map(patching.turn_on, _FEATURES))


class Product:
    """A graph's code in the store, which can be made a function with no graph at hand."""

    def __init__(self, owner: Owner, address: Address) -> None:
        self.address, self._owner = address, owner

    def load(self) -> Callable[..., Any]:
        purpose, name, processor, rules, operators = self.address
        if processor is not None:
            _require_processor(processor)
        if not all(table.is_in_effect() for table in rules):
            raise Mismatch("Inductor's decompositions or lowerings have changed", 1 << 22)
        if absent := next((it for it in operators if not it.register()), None):
            reason = f"its code calls {absent.space}::{absent.name}, which is not registered yet"
            raise Mismatch(reason, 1 << 22, Cure.ImportEarly)
        if not patching.turn_on(Feature.RETAINED_GRAPHS):
            raise Mismatch(
                "its backward pass could refuse retain_graph=True", 1 << 22, Cure.Unknown
            )
        cache = self._owner.cache(purpose)
        with cache.reading(name) as content:
            parts = products.Parts.read(content)
            self._owner.load_tunings(purpose, parts)
            code = products.load(parts, self._owner.options)
        tables.end_load()
        tables.copy_decompositions(self._owner.options)
        if libraries.any_was_unloadable():
            cache.note_failure(name)
            _save(self._owner, purpose, cache, parts)
        cache.keep(name, 0)
        return code

    def load_variant(self, wanted: object) -> tuple[Callable[..., Any], Any] | None:
        """The variant's code and its recipe, or `None`."""
        with best_effort("loading a stored variant"):
            cache = self._variants(wanted)
            for name in cache.find():
                with contextlib.suppress(NoCode, Mismatch):
                    with cache.reading(name) as content:
                        address, recipe = pickle.loads(content)
                    code = Product(self._owner, address).load()
                    cache.keep(name, 0)
                    return code, recipe
        return None

    def save_variant(self, wanted: object, make: Callable[[], Made]) -> Made:
        collector = Collector(self._owner, wants_functions=True)
        with collector.collecting(builds_backward=False):
            code, recipe = made = make()
        if (product := collector.product_of(code)) is not None:
            self.note_variant(wanted, product.address, recipe)
        return made

    def note_variant(self, wanted: object, address: Address, recipe: Any) -> None:
        with best_effort("storing a variant"):
            content = pickle.dumps((address, recipe))
            self._variants(wanted).save(repr((address, recipe)), 0, content)

    def _variants(self, wanted: object) -> Cache:
        return self._owner.cache(long_digest(["variant", *self.address[:2], repr(wanted)]))


class Collector:
    """Surrounds the compiles of one function's graphs."""

    def __init__(self, owner: Owner, *, wants_functions: bool):
        self._owner, self._wants_functions = owner, wants_functions
        self._made: list[tuple[Any, Product]] = []
        self._builds_backward = False
        #: Why a graph's code cannot be loaded without tracing.
        self.obstacle: tuple[str, Cure] | None = None
        #: The sources of the tensors that the graphs hold.
        self.held: list[Any] = []
        self.has_unpacked = self.has_waited = self.has_built_backward = False

    @contextlib.contextmanager
    def collecting(self, *, builds_backward: bool) -> Iterator[None]:
        self._builds_backward = builds_backward
        with contextlib.ExitStack() as stack:
            if turn_on():
                patching.turn_on(Feature.STORED_TUNINGS)
                stack.enter_context(products.surrounding(self._compile))
            yield

    def product_of(self, compiled: Any) -> Product | None:
        return next((product for code, product in self._made if code is compiled), None)

    def _compile(self, graph: Any, compile: Callable[[], Any]) -> Any:
        purpose = None
        with best_effort("storing compiled code"):
            foreign, rules, needs_grad = (
                foreign_part(graph),
                tables.current(),
                sites.needs_grad(graph),
            )
            self.held += backend.held_sources(graph)
            patience = _leases.longest_build(graph, self._owner.options)
            on_cpu, purpose = _OnCpu.of(graph), _purpose(graph)
        if purpose is None:
            return compile()
        cache, of_backward = self._owner.cache(purpose), self._owner.cache_of_backward(purpose)
        if self.held and configuration.has_early_pass(self._owner.options):
            foreign = "a pass can read the tensors that its graph holds", Cure.MoveOut
        if setting(self._owner.options, "freezing"):
            foreign = "freezing compiles its weights in", Cure.TurnOff
        self.obstacle = self.obstacle or foreign
        wants_function = self._wants_functions and foreign is None
        builds_backward = wants_function and self._builds_backward and needs_grad
        parts, turn = products.Parts(), self._owner.turn(purpose, patience)
        unpacked: dict[str, list[tuple[Cache, str]]] = {}

        def fetch(key: str) -> bool:
            self._unpack(purpose, blobs := turn.wait(key), unpacked)
            self.has_waited |= turn.has_waited
            return bool(blobs)

        def save_backward(parts: products.Parts) -> None:
            _save(self._owner, purpose, of_backward, parts)
            turn.end()

        with contextlib.ExitStack() as stack:
            stack.callback(turn.end)
            stack.enter_context(_fetching(fetch, unpacked))
            with best_effort("loading compiled code"):
                self._unpack(purpose, turn.fetch(), unpacked)
            if builds_backward and patching.turn_on(Feature.RETAINED_GRAPHS):
                # A program that never calls it would otherwise never have its code complete.
                self.has_built_backward = True
                stack.enter_context(backend.backward_at_once())
            stack.enter_context(products.collecting(parts, wants_wrappers=wants_function))
            compiled = compile()
            for key in parts.graphs if libraries.any_was_unloadable() else ():
                note_unloadable(key)
            name = _save(self._owner, purpose, cache, parts)
        if needs_grad and len(parts.graphs) < 2:
            if wants_function and not builds_backward and parts.wrappers is None:
                self.obstacle = "its backward pass fails to compile ahead of use", Cure.UseNoGrad
            products.await_backward(save_backward, fetch)
        if parts.bypass is not None:
            cure = Cure.NamePass if parts.bypass.endswith("pass") else Cure.Unknown
            self.obstacle = f"Inductor does not cache its graph ({parts.bypass})", cure
        # If a patch has failed meanwhile, PyTorch's own keys have chosen the code.
        if name is not None and parts.wrappers is not None and all(map(patching.is_on, _FEATURES)):
            processor = on_cpu.processor_for(parts)
            address = Address(purpose, name, processor, rules, parts.operators)
            self._made.append((compiled, Product(self._owner, address)))
        return compiled

    def _unpack(
        self, purpose: str, blobs: list[_leases.Blob], unpacked: dict[str, list[tuple[Cache, str]]]
    ) -> None:
        for cache, name, content in blobs:
            with best_effort("loading compiled code"), cache.reading(name, content):
                products.unpack(parts := products.Parts.read(content))
                self._owner.load_tunings(purpose, parts)
                for key in parts.graphs:
                    unpacked.setdefault(key, []).append((cache, name))
                self.has_unpacked = True


def _require_processor(stored: host.Processor) -> None:
    now = host.processor()
    if stored.instructions != now.instructions:
        raise Mismatch("its C++ is for another processor or C library", 1 << 22)
    if stored.threads != now.threads:
        raise Mismatch(change("threads", str(stored.threads), str(now.threads)), 1 << 23)
    if stored != now:
        raise Mismatch("only one of the two hosts has as many threads as cores", 1 << 23)


class _OnCpu(NamedTuple):
    """What a graph does there. It must be read before the backend consumes the graph."""

    computes: bool
    has_chosen_layouts: bool

    @classmethod
    def of(cls, graph: Any) -> "_OnCpu":
        return cls(aten.computes_on_cpu(graph), aten.has_chosen_layouts(graph))

    def processor_for(self, parts: products.Parts) -> host.Processor | None:
        goes_by_aten = self.computes and (parts.calls_aten or self.has_chosen_layouts)
        return host.processor() if parts.needs_processor or goes_by_aten else None


def _purpose(graph: Any) -> str:
    """Tells apart what would otherwise crowd the few blobs that are unpacked."""
    devices = (it.device for it in sites.examples(graph) if isinstance(it, torch.Tensor))
    parts = [it.type if configuration.names_no_device() else str(it) for it in devices]
    parts.append(repr(host.processor()) if aten.computes_on_cpu(graph) else "")
    is_sharded = any(map(ranks.is_sharded, sites.examples(graph)))
    parts.append(str(settings.rank()) if is_sharded or aten.groups(graph) else "")
    return long_digest(["graph", sites.fingerprint(graph), *parts])


def _save(owner: Owner, purpose: str, cache: Cache, parts: products.Parts) -> str | None:
    with best_effort("storing compiled code"):
        if parts.graphs:
            slot = long_digest(parts.complete())
            owner.load_tunings(purpose, parts)
            # Each backward pass of DDP's pieces is saved with those before it.
            generality = 0 if cache.purpose == purpose else len(parts.graphs)
            return cache.save(slot, generality, parts.pack())
    return None


def foreign_part(module: Any) -> tuple[str, Cure] | None:
    """What in a graph means more than its text, its inputs and the frame's conditions say."""
    for graph in sites.graphs(module):
        for node in graph.nodes:
            if node.op == "call_function" and (name := _foreign_function(node.target)):
                cure = Cure.MoveOut if state.is_operator(node.target) else Cure.UseOperator
                return (
                    f"its graph calls {name}, which may mean something else in another process",
                    cure,
                )
            if node.op in ("get_attr", "call_module"):
                held = operator.attrgetter(node.target)(graph.owning_module)
                is_input = graph is module.graph and isinstance(held, torch.Tensor)
                if not (is_input or isinstance(held, torch.fx.GraphModule)):
                    return f"its graph holds a {type(held).__name__} as a constant", Cure.MoveOut
    return None


def _foreign_function(target: Any) -> str | None:
    if state.is_operator(target):
        return state.opaque_operator(target)
    package = str(getattr(target, "__module__", None) or type(target).__module__).partition(".")[0]
    if type(target) is FunctionType:
        is_known = comes_with_releases(target.__code__) or package in _KNOWN_PACKAGES
        cells = (cell.cell_contents for cell in target.__closure__ or ())
        wrapped = (it for it in cells if type(it) is FunctionType and it is not target)
        is_known = is_known and all(comes_with_releases(it.__code__) for it in wrapped)
    elif isinstance(target, BuiltinFunctionType | MethodDescriptorType):
        is_known = package in ("torch", "builtins", "_operator", "math")
    else:
        is_known = package == "torch"
    return None if is_known else sites.name(target)
