"""What Inductor makes of a graph: the entries of its cache, and the libraries that they load.

Triton's binaries are inside those entries. AOTAutograd's entry makes a function of them. Collecting
and unpacking hold from 2.8; `load` is for the releases that store frames.
"""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import importlib
import io
import pickle
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch._inductor.config
from torch.compiler._cache import CacheArtifactFactory, CacheArtifactManager

from . import libraries, patching, retracing, startup, state, subclasses
from .options import setting
from .patching import Feature, Original

_GRAPH, _WRAPPERS, TUNING = "inductor", "aot_autograd", "autotune"
# Under this key AOTAutograd's entry comes to us alone, for a graph that its own cache passes over.
_OWN_KEY = "shapewise"
# The table of the kernels outside Inductor that its code calls.
_EXTERN = "extern_kernels"
_MOST_AWAITED = 1024
# C++ of Inductor's, or a library whose kernels and layouts it chose by the processor.
_FOR_THE_PROCESSOR = re.compile(
    r"async_compile\.(?!triton\(|wait\(|multi_kernel\()\w+\(|CodeCache\.load|mkldnn|mkl\.|onednn"
)
# ATen chooses a kernel, and so the strides of its result, by the processor and the threads.
_CALL_OF_ATEN = re.compile(r"extern_kernels\.(?!(add|b|badd?b)?mm\b)|torch\.ops\.aten\.\w+\.\w+\(")
_KERNEL_FOLDER = re.compile(r"# kernel path: .*/(\w\w)/\w+\.py")
_CALL = re.compile(r"(?:torch\.ops\.|findSchemaOrThrow\(\")(?!aten\b)(\w+)(?:\.|::)(\w+)")
# These differ between two compiles that give the same function.
_FOR_THE_RECORD = re.compile(r"\w+_str|\w+_time_taken_ns|serialized_bw_module|compiled_[fb]w")


class Called(NamedTuple):
    """An operator that may exist only once a compile has imported its module."""

    space: str
    name: str
    # The part of PyTorch that registers it, if one does.
    module: str

    @classmethod
    def of(cls, space: str, name: str) -> "Called":
        definition = state.definition_of(f"{space}::{name}")
        module = str(getattr(getattr(definition, "_init_fn", None), "__module__", ""))
        return cls(space, name, module if module.startswith("torch.") else startup.COMPILER)

    def register(self) -> bool:
        """Says whether it exists now."""
        if self.space == _EXTERN:
            importlib.import_module(self.module)
            return _has_extern_kernel(self.name)
        space = getattr(torch.ops, self.space)
        if not hasattr(space, self.name):
            importlib.import_module(self.module)
        return hasattr(space, self.name)


def _has_extern_kernel(name: str) -> bool:
    return hasattr(importlib.import_module("torch._inductor.select_algorithm").extern_kernels, name)


def lacks_a_kernel(graph: Any) -> bool:
    """Of an entry of Inductor's cache. Some are registered only by the pass or the lowering that
    uses them."""
    calls = _CALL.findall(startup.without_comments(graph.source_code))
    calls += ((_EXTERN, it) for it in startup.extern_kernels_in(graph.source_code))
    return not all(Called.of(*it).register() for it in set(calls))


@dataclasses.dataclass
class Parts:
    # The entries of Inductor's cache, by key.
    graphs: dict[str, bytes] = dataclasses.field(default_factory=dict)
    wrappers: bytes | None = None
    libraries: dict[str, bytes] = dataclasses.field(default_factory=dict)
    # Whether the graphs can run without the part of Inductor that compiles.
    runs_without_compiler: bool = False
    needs_processor: bool = True
    calls_aten: bool = True
    # The folders of its Triton kernels, in which Inductor keeps what it has found by timing them.
    kernel_folders: frozenset[str] = frozenset()
    compile_nanos: int = 0
    # The operators outside ATen that the code calls.
    operators: tuple["Called", ...] = ()
    # Why Inductor has left a graph out of its cache, in its own words.
    bypass: str | None = None

    def complete(self) -> list[str]:
        """Adds what the entries need to run. Returns the same for parts that mean the same."""
        graphs = {key: pickle.loads(it) for key, it in self.graphs.items()}
        sources = [it.source_code for it in graphs.values()]
        self.libraries = libraries.needed_by(sources)
        self.runs_without_compiler = all(map(startup.is_plain, sources))
        self.needs_processor = any(map(_FOR_THE_PROCESSOR.search, sources))
        self.calls_aten = any(_CALL_OF_ATEN.search(startup.without_comments(it)) for it in sources)
        self.kernel_folders = frozenset(it for s in sources for it in _KERNEL_FOLDER.findall(s))
        calls = [it for s in sources for it in _CALL.findall(startup.without_comments(s))]
        calls += ((_EXTERN, it) for s in sources for it in startup.own_kernels_in(s))
        self.operators = tuple(Called.of(*it) for it in sorted(set(calls)))
        self.compile_nanos = sum(it._time_taken_ns or 0 for it in graphs.values())
        identity = sorted(f"{key} {graph.guards_expr}" for key, graph in graphs.items())
        identity += sorted(self.libraries)
        if self.wrappers is not None:
            entry = pickle.loads(self.wrappers)
            passes = (entry.compiled_fw, entry.compiled_bw)
            keys = [
                it.fx_graph_cache_info[0] for it in passes if hasattr(it, "fx_graph_cache_info")
            ]
            if all(key in graphs for key in keys) and retracing.keeps_meaning(entry):
                return [*identity, *keys, _meaning(entry)]
        self.wrappers = None
        return identity

    def pack(self) -> bytes:
        return pickle.dumps(vars(self))

    @classmethod
    def read(cls, content: bytes) -> "Parts":
        return cls(**pickle.loads(content))


def _meaning(entry: Any) -> str:
    """AOTAutograd's key takes too much for granted to stand for its entry."""
    fields = {k: v for k, v in vars(entry).items() if not _FOR_THE_RECORD.fullmatch(k)}
    fields["runtime_metadata"] = metadata = copy.copy(entry.runtime_metadata)
    metadata.compile_id_str = None
    fields["sanitized_aot_config"] = vars(entry.sanitized_aot_config) | {"aot_id": 0}
    fields["backward"] = getattr(entry.compiled_bw, "num_symints_saved_for_bw_", None)
    pickler = pickle.Pickler(file := io.BytesIO())
    # Equal strings then give equal bytes, whether or not they are one object.
    pickler.fast = True
    try:
        pickler.dump(fields)
    except (ValueError, RecursionError):
        file = io.BytesIO(pickle.dumps(fields))
    return hashlib.blake2b(file.getvalue(), digest_size=16).hexdigest()


@dataclasses.dataclass
class _Awaited:
    """The backward passes of one frame that are compiled at their first use."""

    parts: Parts
    count: int
    take: Callable[[Parts], object]
    fetch: Callable[[str], bool]


class _Local(threading.local):
    parts: Parts | None = None
    graph: Any = None
    wants_wrappers = is_saving = False
    around: Callable[[Any, Callable[[], Any]], Any] | None = None


_local = _Local()
# By the compile's id.
_awaited: dict[str, _Awaited] = {}


@contextlib.contextmanager
def _setting(**values: Any) -> Iterator[None]:
    outer = {name: getattr(_local, name) for name in values}
    vars(_local).update(values)
    try:
        yield
    finally:
        vars(_local).update(outer)


def surrounding(around: Callable[[Any, Callable[[], Any]], Any]) -> Any:
    """Has `around(graph, compile)` run each compile that this thread asks of Inductor."""
    return _setting(around=around)


def collecting(parts: Parts, *, wants_wrappers: bool) -> Any:
    return _setting(parts=parts, wants_wrappers=wants_wrappers)


def await_backward(take: Callable[[Parts], object], fetch: Callable[[str], bool]) -> None:
    """`take` gets the graph's backward pass, with those of the frame's other graphs so far."""
    if (compile_id := torch._guards.CompileContext.current_compile_id()) is not None:
        awaited = _awaited.setdefault(str(compile_id), _Awaited(Parts(), 0, take, fetch))
        awaited.count, awaited.take, awaited.fetch = awaited.count + 1, take, fetch
        if len(_awaited) > _MOST_AWAITED:
            del _awaited[next(iter(_awaited))]


def fetcher_of_backward() -> Callable[[str], bool] | None:
    """What `await_backward` was given for the backward pass that is being compiled."""
    awaited = _awaited.get(str(torch._guards.CompileContext.current_compile_id()))
    return None if awaited is None else awaited.fetch


def reset() -> None:
    _awaited.clear()


def unpack(parts: Parts) -> None:
    """Puts the parts where a compile of their graph will find them."""
    for content in parts.graphs.values():
        pickle.loads(content)
    _settle(parts)
    # A hit in Inductor's cache skips the passes that would import these.
    for operator in parts.operators:
        operator.register()
    for key, content in parts.graphs.items():
        # A key becomes the name of a folder.
        if key.isalnum():
            CacheArtifactFactory.create(_GRAPH, key, content).populate_cache()


def _settle(parts: Parts) -> None:
    """Leaves what a build would: its libraries, and the recursion limit that Inductor sets."""
    libraries.unpack(parts.libraries)
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 3000))


def unpack_tunings(tunings: Mapping[str, bytes]) -> None:
    importlib.import_module("torch._inductor.runtime.autotune_cache")
    for key, content in tunings.items():
        # A key becomes a path.
        if re.fullmatch(r"\w\w/\w+\.best_config", key):
            CacheArtifactFactory.create(TUNING, key, content).populate_cache()


def encode_tuning(key: str, content: Any) -> bytes:
    return bytes(CacheArtifactFactory.encode_create(TUNING, key, content).content)


def watch_triton() -> None:
    """Must come before Triton starts its driver. A host with no GPU never does."""
    if "triton" in sys.modules and torch.cuda.is_available():
        patching.turn_on(Feature.STORED_LAUNCHERS)


def load(parts: Parts, options: Mapping[str, Any]) -> Callable[..., Any]:
    """What the backend returned for their graph, under the same options."""
    from torch._functorch._aot_autograd import aot_autograd_result as results
    from torch._inductor.cudagraph_utils import BoxedDeviceIndex
    from torch._inductor.utils import BoxedBool
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    patching.turn_on(Feature.STORED_LIBRARIES)
    _settle(parts)
    entry = pickle.loads(parts.wrappers or b"")
    for key, content in parts.graphs.items():
        # The program may call `save_cache_artifacts`.
        CacheArtifactManager.record_artifact(_GRAPH, key, content)

    def loader(stock: Any, bundled: Any, *names: str) -> Any:
        if not hasattr(stock, "fx_graph_cache_info"):
            return stock
        graph = graphs[stock.fx_graph_cache_info[0]]
        if is_plain:
            return startup.PlainGraph(graph, stock)
        return bundled(graph, *(getattr(stock, name) for name in names))

    is_plain = parts.runs_without_compiler and patching.is_on(Feature.FAST_START)
    is_plain &= startup.is_compiler_unused() and not setting(options, "cudagraph_policy")
    read = startup.read_plain_graph if is_plain else pickle.loads
    graphs = {key: read(it) for key, it in parts.graphs.items()}
    if not is_plain:
        # This registers the operators that only Inductor's code calls.
        importlib.import_module(startup.COMPILER)
    saved = "backward_state_indices", "num_symints_saved_for_bw_"
    entry.compiled_fw = loader(entry.compiled_fw, results.BundledCompiledForward)
    entry.compiled_bw = loader(entry.compiled_bw, results.BundledCompiledBackward, *saved)
    # They became Dynamo's guards on shapes when the graph was compiled, and are checked as those.
    entry.guards_expr = None
    context = torch._guards.TracingContext(FakeTensorMode(shape_env=ShapeEnv()))
    with torch._inductor.config.patch(dict(options)), torch._guards.tracing(context):
        settings = {
            "cudagraphs": BoxedBool(torch._inductor.config.triton.cudagraphs),
            "boxed_forward_device_index": BoxedDeviceIndex(None),
        }
        boxed = entry.wrap_post_compile([], entry.sanitized_aot_config, settings)
    # The entry's own time is short if Inductor's cache served the graphs.
    _wait_longer_for_ranks(parts.compile_nanos + entry.forward_time_taken_ns)
    return lambda *arguments: boxed(list(arguments))


def _wait_longer_for_ranks(nanos: int) -> None:
    """Another rank may be compiling what this one has loaded, and be that late for a collective."""
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        extra = timedelta(seconds=nanos // 10**9 + 1)
        distributed.distributed_c10d._add_ephemeral_timeout_for_all_pgs(extra)


def compile_fx(original: Original, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    around, run = _local.around, functools.partial(original, graph, *args, **kwargs)
    # It calls itself with the same graph. The wrappers of another are not the frame's.
    wants_wrappers = _local.wants_wrappers and graph is _local.graph
    with _setting(around=None, graph=graph, wants_wrappers=wants_wrappers):
        return around(graph, run) if around else run()


def take_artifact(_: None, __: type, artifact_type: str, key: str, content: Any) -> None:
    if (parts := _local.parts) is not None:
        if artifact_type == _GRAPH:
            parts.graphs[key] = content
        elif artifact_type == _WRAPPERS and _local.wants_wrappers:
            parts.wrappers = content
    elif artifact_type == _GRAPH:
        compile_id = str(torch._guards.CompileContext.current_compile_id())
        if (awaited := _awaited.get(compile_id)) is not None:
            awaited.parts.graphs[key] = content
            if len(awaited.parts.graphs) >= awaited.count:
                _awaited.pop(compile_id, None)
            awaited.take(awaited.parts)


def note_bypass(prepared: tuple[Any, dict[str, Any]], /, *_: Any, **__: Any) -> None:
    if prepared[0] is None:
        note_unsaved(prepared[1].get("cache_bypass_reason"))


def note_unsaved(reason: str | None) -> None:
    if _local.parts is not None:
        _local.parts.bypass = reason


def try_load(original: Original, module: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Has AOTAutograd make its entry for a graph that it would not cache, if the caller asks."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
    from torch._functorch._aot_autograd.schemas import AOTAutogradCacheInfo

    found = original(module, inputs, *args, **kwargs)
    if not _local.wants_wrappers or found[0] is not None or found[1].cache_info is not None:
        return found
    symbols = AOTAutogradCache._filter_backed_symints(inputs)
    wanted = AOTAutogradCacheInfo(_OWN_KEY, time.time_ns(), forward_symints=symbols)
    return None, dataclasses.replace(found[1], cache_info=wanted)


def count_calls(original: Original, graph: Any) -> Any:
    """Inductor makes no code of a graph with no calls, such as the backward pass of a sum, and then
    AOTAutograd makes no entry."""
    return max(original(graph), int(_local.wants_wrappers))


def is_saving() -> bool:
    """Whether AOTAutograd is saving an entry that it has just made."""
    return _local.is_saving


def save(original: Original, key: str, entry: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_wanted = _local.wants_wrappers and subclasses.pickles_whole(entry)
    if key != _OWN_KEY:
        with _setting(wants_wrappers=is_wanted, is_saving=True):
            return original(key, entry, *args, **kwargs)
    if not is_wanted:
        return None
    # Without an entry, the function is traced again in the next run.
    with contextlib.suppress(Exception), torch.utils._python_dispatch._disable_current_modes():
        entry.pre_save()
        take_artifact(None, type, _WRAPPERS, key, pickle.dumps(entry))


def refusal_to_cache(reason: str) -> Exception:
    """The error with which a key's maker has Inductor compile a graph afresh, and keep nothing."""
    from torch._inductor.codecache import BypassFxGraphCache

    return patching.Intended(BypassFxGraphCache(reason))
