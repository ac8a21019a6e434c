"""What the tracer reads and compiles in beside its guards. For the releases that
`dynamo.stores_frames` names."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch._dynamo import output_graph, source
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.variables import BuiltinVariable, builder, dicts, functions, sets, user_defined
from torch._guards import Source


@dataclasses.dataclass
class Trace:
    # Each source, and whether its value may have been compiled in.
    read: dict[Source, bool] = dataclasses.field(default_factory=dict)
    # The calls that were made while tracing, and their results compiled in.
    folded: list[tuple[Any, tuple[Any, ...], dict[str, Any], Any]] = dataclasses.field(
        default_factory=list
    )
    # The arguments that give the code after a graph break, by the name of its global.
    resumes: dict[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    last_lookup: tuple[Any, ...] = ()
    # Each answer of `id` or `hash`, with the code that asked.
    addresses: list[tuple[int, CodeType]] = dataclasses.field(default_factory=list)
    # The names that some object was asked for and did not have.
    absent: set[str] = dataclasses.field(default_factory=set)
    # The objects whose own attributes were listed.
    listed: set[Source] = dataclasses.field(default_factory=set)
    # The program's sets that were read, and the constants of each set that was gone through.
    sets: list[Any] = dataclasses.field(default_factory=list)
    iterated: list[list[Any]] = dataclasses.field(default_factory=list)
    # Of the try that gave the code. One that meets no tensor is seen nowhere else.
    translator: Any = None


class _Local(threading.local):
    trace: Trace | None = None


_local = _Local()


@contextlib.contextmanager
def watching() -> Iterator[Trace]:
    _hook()
    outer, _local.trace = _local.trace, Trace()
    try:
        yield _local.trace
    finally:
        _local.trace = outer


def _after(owner: Any, *names: str) -> Callable[[Callable[..., None]], None]:
    """Has the decorated function told of each call of these methods: with the trace, the result
    and the positional arguments."""

    def hook(note: Callable[..., None], name: str) -> None:
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            if _local.trace is not None:
                note(_local.trace, result, *args)
            return result

        setattr(owner, name, method)

    def decorate(note: Callable[..., None]) -> None:
        for name in names:
            hook(note, name)

    return decorate


@functools.cache
def _hook() -> None:
    @_after(builder.VariableBuilder, "__call__")
    def built(trace: Trace, variable: Any, self: Any, value: Any) -> None:
        # A lazy constant gets its guard when it is used, unless its source is to have none.
        is_lazy = issubclass(type(variable), builder.LazyVariableTracker)
        is_used = not is_lazy or source.is_from_skip_guard_source(self.source)
        trace.read[self.source] = is_used or trace.read.get(self.source, False)
        if issubclass(type(value), set | frozenset):
            trace.sets.append(value)

    @_after(sets.BaseSetVariable, "tp_iter_impl", "unpack_var_sequence", "tp_repr_impl")
    def iterated(trace: Trace, _: Any, self: Any, *__: Any) -> None:
        trace.iterated.append([vars(key.vt).get("value") for key in self.items])

    @_after(sets.SetVariable, "pop")
    def popped(trace: Trace, member: Any, self: Any, *_: Any) -> None:
        members = [member, *(key.vt for key in self.items)]
        trace.iterated.append([vars(it).get("value") for it in members])

    @_after(dicts.SideEffectsProxyDict, "__contains__", "get")
    def asked(trace: Trace, _: Any, self: Any, key: Any, *__: Any) -> None:
        if type(name := self._maybe_unwrap_key(key)) is str and name not in self.item_dict:
            trace.absent.add(name)

    @_after(dicts.SideEffectsProxyDict, "__iter__")
    def listed(trace: Trace, _: Any, self: Any) -> None:
        if self.item.source is not None:
            trace.listed.add(self.item.source)

    @_after(BuiltinVariable, "call_id", "call_hash")
    def addressed(trace: Trace, answer: Any, _: Any, translator: Any, *__: Any) -> None:
        trace.addresses.append((answer.value, translator.f_code))

    @_after(output_graph.OutputGraph, "install_resume_function_global")
    def resumed(trace: Trace, _: Any, __: Any, name: str, *___: Any) -> None:
        trace.resumes[name] = trace.last_lookup

    @_after(output_graph.OutputGraph, "compile_subgraph")
    def finished(trace: Trace, _: Any, self: Any, *__: Any) -> None:
        trace.translator = self.root_tx

    stock_fold, stock_lookup = functions.invoke_and_store_as_constant, ContinueExecutionCache.lookup
    stock_fall_back = user_defined.UserDefinedObjectVariable.call_getattr_fallback

    def fold(translator: Any, function: Any, *rest: Any) -> Any:
        def noted(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if _local.trace is not None:
                _local.trace.folded.append((function, args, kwargs, result))
            return result

        return stock_fold(translator, noted, *rest)

    def lookup(_: type, *arguments: Any) -> Any:
        if _local.trace is not None:
            _local.trace.last_lookup = arguments
        return stock_lookup(*arguments)

    def fall_back(self: Any, translator: Any, name: str) -> Any:
        if _local.trace is not None:
            _local.trace.absent.add(name)
        return stock_fall_back(self, translator, name)

    BuiltinVariable.call_function_handler_cache.clear()
    functions.invoke_and_store_as_constant = fold
    ContinueExecutionCache.lookup = classmethod(lookup)
    user_defined.UserDefinedObjectVariable.call_getattr_fallback = fall_back
