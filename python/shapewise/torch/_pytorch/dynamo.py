"""Dynamo's compile of a frame."""

import dataclasses
import functools
import inspect
import os
import re
import sys
import threading
from collections.abc import Iterable, Mapping
from types import CellType, CodeType
from typing import Any, NamedTuple

import torch
import torch._dynamo

from ..._native import Outcome
from .patching import Original

#: Why a cache entry serves no call: it only let a thread that had waited run another's graph, or
#: it stood in for a graph while that was built.
SPENT = "it has served its turn"
_COUNTED_GRAPHS = "num_cache_entries_with_same_id_matched_objs"
_ADAPTER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_signature = functools.cache(inspect.signature)


class _Thread(threading.local):
    collective: Any = None


_thread = _Thread()


class Frame(NamedTuple):
    """A function about to be compiled."""

    code: CodeType
    globals: Mapping[str, Any]
    locals: Mapping[str, Any]
    closure: tuple[CellType, ...]


class CompileCall:
    """One call of Dynamo's compile of a frame, which can be made again."""

    def __init__(self, original: Original, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._original = original
        self._bound = _signature(original.function).bind(*args, **kwargs)
        named = self.arguments = self._bound.arguments
        self.frame = Frame(named["code"], named["globals"], named["locals"], named["closure"] or ())
        self._skip: int = named.get("skip", 0)
        self.is_export = bool(named.get("export"))
        # Whether PyTorch's precompile is to save the graph.
        self.is_saved = named.get("package") is not None
        self.is_plain = not (self.is_export or self.is_saved)
        self.frame_number: int = named["compile_id"].frame_id or 0
        self.graph_number: int = named["compile_id"].frame_compile_id or 0
        #: The cache entries that the call was checked against.
        self.entries = [it for it in self._all_entries() if not _is_spent(it)]
        self._size = named["cache_size"] = self._size_without_spent_entries()
        # How many graphs count against the recompile limit.
        self.counted_graphs: int = getattr(self._size, _COUNTED_GRAPHS)

    def _all_entries(self) -> list[Any]:
        # Older releases hand over the head of a list as it was before this thread got its turn.
        entries = self.arguments.get("cache_entries_for_reasons")
        if entries is None:
            entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(self.frame.code)
        return list(entries)

    @property
    def own_entries(self) -> list[Any]:
        """Without those of other regions, under `isolate_recompiles`."""
        own = self.arguments.get("cache_entries")
        return self.entries if own is None else [it for it in own if not _is_spent(it)]

    def _size_without_spent_entries(self) -> Any:
        size, entries = self.arguments["cache_size"], self.arguments.get("cache_entries")
        if entries is None:
            entries, entry = [], self.arguments.get("cache_entry")
            while entry is not None:
                entries.append(entry)
                entry = entry.next
        spent = sum(map(_is_spent, entries))
        fewer = {name: max(0, count - spent) for name, count in vars(size).items()}
        return dataclasses.replace(size, **fewer) if spent else size

    @property
    def graphs_left(self) -> int:
        return max(0, int(torch._dynamo.config.recompile_limit) - self.counted_graphs)

    @property
    def must_compile(self) -> bool:
        """Whether reaching the recompile limit is an error, and no fall back."""
        asks_for_error = torch._dynamo.config.fail_on_recompile_limit_hit
        return bool(self.arguments.get("one_graph") or asks_for_error)

    @property
    def is_at_limit(self) -> bool:
        limits = torch._dynamo.cache_size.exceeds_recompile_limit
        return bool(limits(self.arguments["cache_size"], self.arguments["compile_id"])[0])

    @property
    def backends(self) -> list[Any]:
        """The backend that `torch.compile` made, after all that Dynamo has wrapped it in."""
        found = [self.arguments.get("compiler_fn")]
        # The first name is the newer.
        names = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "backend_compile_fn")
        for _ in range(8):
            # DDP's optimizer gives Dynamo one of its methods.
            owner = getattr(found[-1], "__self__", None)
            inner = [getattr(found[-1], name, None) for name in names]
            inner.append(owner if hasattr(owner, "backend_compile_fn") else None)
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
            fewer = {_COUNTED_GRAPHS: max(1, self.counted_graphs - graphs)}
            self.arguments["cache_size"] = dataclasses.replace(self._size, **fewer)

    def outcome(self, error: Exception) -> Outcome:
        """What becomes of the function, now that its compile has raised `error`."""
        config, named = torch._dynamo.config, self.arguments
        if isinstance(error, torch._dynamo.exc.RecompileError):
            return Outcome.Failed
        if self.is_at_limit:
            return Outcome.LimitError if self.must_compile else Outcome.Limit
        must_raise = getattr(named.get("convert_frame_box"), "error_on_graph_break", False)
        if given_up(error) is not None and not (must_raise or named.get("one_graph")):
            return Outcome.GivenUp
        # Code that cannot be traced is a graph break, which the program has not asked to avoid.
        is_break = isinstance(error, torch._dynamo.exc.Unsupported)
        is_suppressed = config.suppress_errors and not (is_break or named.get("one_graph"))
        return Outcome.FailedToEager if is_suppressed else Outcome.Failed

    def __call__(self, collective: Any = None) -> Any:
        """Given the `collective` of an earlier try, the ranks exchange nothing this time."""
        # Keeps our frames, and the original's stand-in, out of the stacks that Dynamo logs.
        ours, frame = 1, sys._getframe()
        while frame.f_code.co_filename.startswith(_ADAPTER) and frame.f_back is not None:
            ours, frame = ours + 1, frame.f_back
        del frame
        self.arguments["skip"] = self._skip + ours
        _thread.collective = collective
        try:
            return self._original(*self._bound.args, **self._bound.kwargs)
        finally:
            _thread.collective = None


def _is_spent(entry: Any) -> bool:
    return getattr(entry.guard_manager, "invalidation_reason", None) is SPENT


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


def numbers_in(compile_id: str) -> tuple[int, int] | None:
    """Of a frame and of its graph, from text such as `0/1`."""
    found = re.fullmatch(r"(\d+)/(\d+)", compile_id)
    return found and (int(found[1]), int(found[2]))


def has_code(result: Any) -> bool:
    """Whether what Dynamo's compile has returned is compiled code."""
    return getattr(result, "guarded_code", None) is not None


def backend_failure(error: BaseException) -> BaseException | None:
    """What the backend raised, if the compile failed there and not in tracing."""
    is_backends = isinstance(error, torch._dynamo.exc.BackendCompilerFailed)
    return getattr(error, "inner_exception", error) if is_backends else None


def given_up(error: BaseException) -> tuple[str, list[tuple[str, int]]] | None:
    """If the tracer has met what it cannot trace: its name for that, and the user's stack."""
    exc = torch._dynamo.exc
    if not isinstance(error, exc.Unsupported | exc.UserError):
        return None
    # The line before each explanation is one of a fixed list. All else may hold a user's text.
    kinds = dict.fromkeys(re.findall(r"(?m)^(.+)\n  Explanation: ", getattr(error, "msg", "")))
    stack = [(it.filename, it.lineno) for it in getattr(error, "real_stack", None) or ()]
    return "; ".join(kinds) or type(error).__name__, stack


def collective_of(translator: Any) -> Any:
    """The compiler collective of this compile, if its ranks have exchanged their observations."""
    state = getattr(translator, "distributed_state", None)
    return state if state is not None and state.all_states is not None else None


def collective(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Lets a compile be repeated on one rank alone, with what the ranks have exchanged."""
    earlier, _thread.collective = _thread.collective, None
    return original(*args, **kwargs) if earlier is None else earlier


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


def hooks_within(module: Any) -> list[Any]:
    """The forward hooks on all modules, and those of a module and its parts, if one is given."""
    names, everywhere = ("_forward_hooks", "_forward_pre_hooks"), vars(torch.nn.modules.module)
    tables = [everywhere[f"_global{name}"] for name in names]
    pending, seen = [] if module is None else [module], set()
    for it in pending:
        if id(it) not in seen:
            seen.add(id(it))
            tables += (object.__getattribute__(it, "__dict__").get(name, {}) for name in names)
            pending += module_children(it)
    return [hook for table in tables for hook in table.values()]


def module_children(module: Any) -> list[Any]:
    """The children of an `nn.Module`, without running any of its code."""
    children = object.__getattribute__(module, "__dict__").get("_modules") or {}
    return [child for child in children.values() if child is not None]
