"""Dynamo's PGO, and its compile of a frame."""

import collections
import contextlib
import dataclasses
import importlib
import inspect
import logging
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, CodeType
from typing import Any, NamedTuple

import torch
import torch._dynamo

from ..._native import Vocabulary

OLDEST_RELEASE = (2, 8)
_REQUIRED = {
    "torch._dynamo": ["reset_code_state", "config.automatic_dynamic_local_pgo"],
    "torch._dynamo.pgo": [
        "update_automatic_dynamic",
        "put_code_state",
        "get_code_state",
        "get_cache_key",
        "CodeId.make",
        "CodeState",
        "PGOCacheArtifact.populate_cache",
        "FrameStateSizeEntry",
        "InferStride",
        "auto_unset",
        "auto_dynamic",
    ],
    "torch._dynamo.convert_frame": ["_compile", "put_code_state", "DistributedState"],
    "torch._dynamo.cache_size": ["exceeds_recompile_limit"],
    "torch._dynamo.output_graph": ["OutputGraph.call_user_compiler"],
    "torch._dynamo.source": ["TensorProperty", "TensorPropertySource"],
    "torch._dynamo.resume_execution": [
        "ContinueExecutionCache.cache",
        "ContinueExecutionCache.generated_code_metadata",
    ],
    "torch.compiler._cache": ["CacheArtifactManager.serialize"],
    "torch._logging._internal": ["trace_log"],
    "torch._inductor.runtime.cache_dir_utils": ["default_cache_dir"],
    "torch.compiler.config": ["job_id", "cache_key_tag"],
}
_COMPILE_PARAMETERS = ("code", "globals", "locals", "closure", "cache_size", "compile_id", "skip")
COUNTED_GRAPHS = "num_cache_entries_with_same_id_matched_objs"


def missing_hook() -> str | None:
    """What this release lacks of what the adapter needs, if anything."""
    if _release() < OLDEST_RELEASE:
        return "the hooks of 2.8"
    if missing := missing_name(_REQUIRED):
        return missing
    parameters = inspect.signature(torch._dynamo.convert_frame._compile).parameters
    for name in _COMPILE_PARAMETERS:
        if name not in parameters:
            return f"the parameter {name} of torch._dynamo.convert_frame._compile"
    return None


def stores_frames() -> bool:
    return _release() == (2, 16)


def _release() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def missing_name(names_by_module: Mapping[str, Iterable[str]]) -> str | None:
    for module, names in names_by_module.items():
        for name in names:
            try:
                found = importlib.import_module(module)
                for part in name.split("."):
                    found = getattr(found, part)
            except (ImportError, AttributeError):
                return f"{module}.{name}"
    return None


class Frame(NamedTuple):
    """A function about to be compiled."""

    code: CodeType
    globals: Mapping[str, Any]
    locals: Mapping[str, Any]
    closure: tuple[CellType, ...]


class CompileCall:
    """One call of Dynamo's compile of a frame, which can be made again."""

    def __init__(self, function: Callable[..., Any], arguments: inspect.BoundArguments) -> None:
        self._function = function
        self._arguments = arguments
        named = arguments.arguments
        self.frame = Frame(named["code"], named["globals"], named["locals"], named["closure"] or ())
        # Keeps our four frames out of the stacks that Dynamo logs.
        named["skip"] = named.get("skip", 0) + 4
        self.arguments = named
        self.is_export = bool(named.get("export"))
        # Whether PyTorch's precompile is to save the graph.
        self.is_saved = named.get("package") is not None
        self.frame_number: int = named["compile_id"].frame_id or 0
        self.graph_number: int = named["compile_id"].frame_compile_id or 0
        self._size = named["cache_size"]
        # How many graphs count against the recompile limit.
        self.counted_graphs: int = getattr(self._size, COUNTED_GRAPHS, 0)

    @property
    def graphs_left(self) -> int:
        return max(0, int(torch._dynamo.config.recompile_limit) - self.counted_graphs)

    @property
    def is_at_limit(self) -> bool:
        limits = torch._dynamo.cache_size.exceeds_recompile_limit
        return bool(limits(self.arguments["cache_size"], self.arguments["compile_id"])[0])

    @property
    def backends(self) -> list[Any]:
        """The backend that `torch.compile` made, after all that Dynamo has wrapped it in."""
        found = [self.arguments.get("compiler_fn")]
        # The first name is the newer.
        names = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "__self__")
        for _ in range(8):
            inner = (getattr(found[-1], name, None) for name in (*names, "backend_compile_fn"))
            if (backend := next((it for it in inner if it is not None), None)) is None:
                break
            found.append(backend)
        return found

    @property
    def backend_options(self) -> dict[str, Any]:
        """The options that `torch.compile` was given for Inductor."""
        backend = self.backends[-1]
        keywords = getattr(backend, "kwargs", {})
        options = getattr(backend, "config", None) or keywords.get("options")
        if getattr(backend, "compiler_name", None) == "shapewise" and keywords.get("mode"):
            options = torch._inductor.list_mode_options(keywords["mode"])
        return options if type(options) is dict else {}

    def discount(self, graphs: int) -> None:
        """Leaves that many earlier graphs out of the count against the recompile limit."""
        self.arguments["cache_size"] = self._size
        if graphs and self.counted_graphs:
            fewer = {COUNTED_GRAPHS: max(1, self.counted_graphs - graphs)}
            self.arguments["cache_size"] = dataclasses.replace(self._size, **fewer)

    def outcome(self, error: Exception) -> str:
        """What becomes of the function, now that its compile has raised `error`."""
        config, named = torch._dynamo.config, self.arguments
        must_raise = named.get("one_graph") or config.fail_on_recompile_limit_hit
        if isinstance(error, torch._dynamo.exc.RecompileError):
            return "failed"
        if self.is_at_limit:
            return "limit error" if must_raise else "limit"
        # Code that cannot be traced is a graph break, which the program has not asked to avoid.
        is_break = isinstance(error, torch._dynamo.exc.Unsupported)
        is_suppressed = config.suppress_errors and not (is_break or named.get("one_graph"))
        return "failed to eager" if is_suppressed else "failed"

    def __call__(self) -> Any:
        return self._function(*self._arguments.args, **self._arguments.kwargs)


def hook(
    *,
    observe: Callable[..., Any],
    compile_frame: Callable[[CompileCall], Any],
    save: Callable[[], None],
    reset: Callable[[], None],
    view: Callable[[], bytes | None],
) -> Callable[..., Any]:
    """Puts these functions in the place of PyTorch's PGO, and returns its own `observe`.

    `view` gives the profile as PyTorch's pickle, or `None` if it is PyTorch itself that asks."""
    pgo, convert_frame = torch._dynamo.pgo, torch._dynamo.convert_frame
    stock_observe: Callable[..., Any] = pgo.update_automatic_dynamic
    stock_compile, stock_reset = convert_frame._compile, torch._dynamo.reset_code_state
    signature = inspect.signature(stock_compile)
    # PyTorch still reads its state for telemetry. It gets one that touches no file or server.
    stock_state: dict[Any, Any] = collections.defaultdict(pgo.CodeState)

    def _compile(*args: Any, **kwargs: Any) -> Any:
        return compile_frame(CompileCall(stock_compile, signature.bind(*args, **kwargs)))

    def reset_code_state() -> None:
        stock_reset()
        stock_state.clear()
        reset()

    def get_code_state() -> dict[Any, Any]:
        # We wrote the pickle a moment ago.
        return stock_state if (pickled := view()) is None else pickle.loads(pickled)

    pgo.update_automatic_dynamic = observe
    pgo.get_code_state = get_code_state
    pgo.put_code_state = convert_frame.put_code_state = save
    pgo.reset_code_state = torch._dynamo.reset_code_state = reset_code_state
    convert_frame._compile = _compile
    return stock_observe


def hook_cache_artifacts(
    *, export: Callable[[], tuple[str, bytes] | None], load: Callable[[str, bytes], None]
) -> None:
    """Calls `export` when artifacts are about to be saved, and `load` for each of PGO's type."""
    manager, artifact = (
        torch.compiler._cache.CacheArtifactManager,
        torch._dynamo.pgo.PGOCacheArtifact,
    )
    stock_serialize = manager.serialize

    def serialize(_: type) -> Any:
        if (exported := export()) is not None:
            manager.record_artifact(artifact.type(), *exported)
        return stock_serialize()

    manager.serialize = classmethod(serialize)
    artifact.populate_cache = lambda self: load(self.key, self.content)


def is_tracing_to_log() -> bool:
    """Whether `TORCH_TRACE` or a test's handler takes structured logs."""
    # PyTorch's own handler is there with no folder too, until its first record.
    handlers = torch._logging._internal.trace_log.handlers
    return any(getattr(handler, "root_dir", True) is not None for handler in handlers)


def log_to_trace(name: str, text: str) -> None:
    metadata = {"name": name, "encoding": "string"}
    torch._logging.trace_structured("artifact", lambda: metadata, payload_fn=lambda: text)


def vocabulary() -> Vocabulary:
    pgo = torch._dynamo.pgo
    return Vocabulary(pgo.auto_unset, pgo.auto_dynamic, pgo.InferStride)


def entry_class() -> Any:
    return torch._dynamo.pgo.FrameStateSizeEntry


def is_automatic_dynamic_on() -> bool:
    """False under `dynamic=False`."""
    return bool(torch._dynamo.config.automatic_dynamic_shapes)


def root_translator(translator: Any) -> Any:
    """The translator of the frame being compiled, whose locals the sources are named after."""
    return getattr(getattr(translator, "output", None), "root_tx", None) or translator


def frame_of(translator: Any) -> Frame:
    return Frame(
        translator.f_code,
        getattr(translator, "f_globals", {}),
        getattr(translator, "f_locals", {}),
        getattr(translator, "closure", None) or (),
    )


def guards_any(translator: Any, names: Iterable[str]) -> bool:
    """Whether the code that was just compiled may depend on one of these locals."""
    sources = tuple(f"L[{name!r}]" for name in names)
    guards = getattr(getattr(translator, "output", None), "guards", None)
    return not guards or any(source in guard.name for guard in guards for source in sources)


def backend_failure(error: BaseException) -> BaseException | None:
    """What the backend raised, if the compile failed there and not in tracing."""
    is_backends = isinstance(error, torch._dynamo.exc.BackendCompilerFailed)
    return getattr(error, "inner_exception", error) if is_backends else None


def collective_of(translator: Any) -> Any:
    """The compiler collective of this compile, if its ranks have exchanged their observations."""
    state = getattr(translator, "distributed_state", None)
    return state if state is not None and state.all_states is not None else None


@contextlib.contextmanager
def reusing_collective(state: Any) -> Iterator[None]:
    """Lets a compile be repeated on one rank alone, with what the ranks have exchanged."""
    convert_frame = torch._dynamo.convert_frame
    stock = convert_frame.DistributedState
    if state is not None:
        convert_frame.DistributedState = lambda *_: state
    try:
        yield
    finally:
        convert_frame.DistributedState = stock


def stock_place(code: CodeType) -> tuple[str, str, int, str]:
    """PyTorch's name for `code`: its path, the file's hash, its line and its own name."""
    stock = torch._dynamo.pgo.CodeId.make(code)
    return stock.filename, stock.file_hash, stock.firstlineno, stock.name


def is_from_fx(code: CodeType) -> bool:
    """Whether FX generated `code`. Its file's name then ends in a count of such modules."""
    return code.co_filename.startswith("<eval_with_key>")


def resumed_from(code: CodeType) -> tuple[CodeType, int] | None:
    """For the continuation after a graph break: the user's code, and the offset it resumes at."""
    continuations = torch._dynamo.resume_execution.ContinueExecutionCache
    if code not in continuations.generated_code_metadata:
        return None
    original = continuations.generated_code_metadata[code].code
    for key, continuation in (continuations.cache.get(original) or {}).items():
        if continuation is code:
            return original, key[0]
    return original, 0


def module_children(module: Any) -> list[Any]:
    """The children of an `nn.Module`, without running any of its code."""
    children = object.__getattribute__(module, "__dict__").get("_modules") or {}
    return [child for child in children.values() if child is not None]


def log_dynamic(source: str, change: str) -> None:
    """Says why a source became dynamic, where `TORCH_LOGS` shows PyTorch's reasons."""
    for name, level in [
        ("torch.fx.experimental.symbolic_shapes", logging.INFO),
        ("torch._dynamo.pgo", logging.DEBUG),
    ]:
        logging.getLogger(name).log(level, "marking %s as dynamic: %s", source, change)


def settings_as_variables() -> dict[str, str | None]:
    """PyTorch's settings now, config patches included, as the variables that would set them."""
    compiler, dynamo = torch.compiler.config, torch._dynamo.config
    variables = {
        "TORCH_COMPILE_JOB_ID": compiler.job_id,
        "TORCH_COMPILE_STICKY_PGO_KEY": None,
        "TORCH_COMPILE_CACHE_KEY_TAG": compiler.cache_key_tag,
        "TORCH_COMPILE_FORCE_DISABLE_CACHES": _switch(are_caches_disabled()),
        "TORCH_DYNAMO_AUTOMATIC_DYNAMIC_LOCAL_PGO": _switch(dynamo.automatic_dynamic_local_pgo),
        "TORCH_DYNAMO_AUTOMATIC_DYNAMIC_REMOTE_PGO": _switch(dynamo.automatic_dynamic_remote_pgo),
        "TORCHINDUCTOR_CACHE_DIR": _inductor_cache(),
    }
    if hasattr(compiler, "pgo_extra_read_key"):  # 2.9 and later
        variables["TORCH_COMPILE_STICKY_PGO_READ"] = compiler.pgo_extra_read_key
        variables["TORCH_COMPILE_STICKY_PGO_WRITE"] = compiler.pgo_extra_write_key
    if (scheduled := torch._utils_internal.get_mast_job_name_version()) is not None:
        variables["_SHAPEWISE_DEFAULT_JOB"] = "mast:{}:{}".format(*scheduled)
    if rank() is not None:
        variables["RANK"] = rank()
    return {name: None if value is None else str(value) for name, value in variables.items()}


def are_caches_disabled() -> bool:
    # In `torch.compiler.config` from 2.9, and in Inductor's before.
    config = torch.compiler.config
    config = config if hasattr(config, "force_disable_caches") else torch._inductor.config
    return bool(config.force_disable_caches)


def rank() -> int | None:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_distributed else None


def check_job_id() -> None:
    """Raises PyTorch's own error if the program has chosen a reserved job id."""
    if str(torch.compiler.config.job_id).startswith("mast:"):
        torch._dynamo.pgo.get_cache_key()


def _switch(value: object) -> str | None:
    return None if value is None else "1" if value else "0"


def _inductor_cache() -> str:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return os.environ.get("TORCHINDUCTOR_CACHE_DIR") or str(default_cache_dir())
