"""One compile of one frame, step by step. Dynamo enters each function here through a patch.

compile_frame      identify, explain, then load, or else trace and store; commit
  end_trace        at the frame's end or a graph break: guard or pin the symbols
  compile_graph    plan and build the traced graph
  read_trace       the compile has succeeded, and Dynamo is about to drop the trace
"""

import time
from typing import Any

from .. import _log, _process
from .._native import Outcome, Retry, Stage
from ._features import (
    background,
    hints,
    profile,
    record,
    remedies,
    stored_code,
    symbols,
    traffic,
    variants,
)
from ._features.calls import Calls
from ._model import causes, compilation, progress, traces
from ._model.compilation import Compilation, Graph
from ._pytorch import dynamo, threads
from ._pytorch.patching import Original

# Each step goes through the features in this order.
FEATURES = (
    record.Record,
    profile.Profile,
    symbols.Symbols,
    traffic.Traffic,
    Calls,
    hints.Hints,
    remedies.Remedies,
    stored_code.StoredCode,
    variants.Variants,
    background.Background,
)


def compile_frame(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    call = dynamo.CompileCall(original, args, kwargs)
    result = threads.graph_made_meanwhile(call) or background.successor_for(call)
    if result is not None:
        return result
    with compilation.identify(call, FEATURES) as this:
        if this is None:
            return call()
        this.each(lambda feature: feature.explain())
        result = this.first(lambda feature: feature.load())
        if result is None:
            with progress.showing(this.title):
                result = _trace(this)
            result = _stand_in(this, result)
        threads.offer(call, result)
        this.commit(result)
        this.each(lambda feature: feature.committed(result))
        return result


def _trace(this: Compilation) -> Any:
    """Runs Dynamo's compile, and again with less of ours while that may be why it fails."""
    warning = None
    while True:
        this.begin_try()
        try:
            with this.within(lambda feature: feature.tracing()):
                result = this.call(dynamo.collective_of(this.trace.translator))
        except Exception as error:
            if any(this.each(lambda feature: feature.recover())):
                continue
            reason = _log.first_line(dynamo.backend_failure(error) or error)
            if (result := _fall_back(this, reason)) is not None:
                return result
            retry = _retry_after(this, error, reason)
            if retry == Retry.No:
                _give_up(this, error)
                raise
            if retry == Retry.WithLess:
                warning = warning or reason
        else:
            if any(this.each(lambda feature: feature.recover())):
                continue
            if not dynamo.has_code(result) and (kept := _fall_back(this, "Dynamo skipped it")):
                return kept
            if this.attempt.traced(this.symbols, this.is_whole) == Retry.No:
                break
    if warning is not None:
        _warn(this, "what the profile made dynamic", warning)
    elif this.dropped and (extra := this.dropped[-1][0]) is not None:
        this.attempt.note_failed_extra(extra.key)
        _warn(this, extra.value, this.dropped[-1][1])
    this.each(lambda feature: feature.store(result))
    return result


def _stand_in(this: Compilation, result: Any) -> Any:
    """Code that exists is better than none, until the new graph is built."""
    if this.graph is None or this.graph.later is None or not dynamo.has_code(result):
        return result
    if (kept := this.first(lambda feature: feature.stand_in())) is None:
        return result
    this.successor = result
    return kept


def _warn(this: Compilation, culprit: str, error: str) -> None:
    _log.warn_once(
        f"{this.title} does not compile with {culprit} ({error}); "
        "it was compiled without that, as it will be until it is edited or forgotten"
    )


def _fall_back(this: Compilation, reason: str) -> Any:
    return this.first(lambda feature: feature.fall_back(reason))


def _retry_after(this: Compilation, error: Exception, reason: str) -> Retry:
    _log.logger.debug("a try at %s has failed", this.title, exc_info=error)
    if dynamo.backend_failure(error) is None:
        return this.attempt.failed(Stage.Tracing)
    if this.drop_an_extra(reason):
        return Retry.Unchanged
    return this.attempt.failed(Stage.BackendInLockstep if this.lockstep else Stage.Backend)


def _give_up(this: Compilation, error: Exception) -> None:
    outcome, name = this.call.outcome(error), type(dynamo.backend_failure(error) or error).__name__
    this.uncompiled = causes.Uncompiled.of(error) if outcome == Outcome.GivenUp else None
    this.each(lambda feature: feature.store(None))
    this.give_up(outcome, name)


def end_trace(output: Any, /, *_: Any, **__: Any) -> None:
    symbols.end_trace(traces.of(output.root_tx))


def compile_graph(
    original: Original, output: Any, module: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if (this := compilation.of(output.root_tx)) is None:
        return original(output, module, *args, **kwargs)
    this.trace.read_guards()
    graph = this.graph = Graph()
    this.each(lambda feature: feature.plan(graph, module))
    with this.within(lambda feature: feature.building(graph)):
        start = time.perf_counter_ns()
        graph.built = graph.code = original(output, module, *args, **kwargs)
        # For a build that is still to come, there is an estimate already.
        graph.nanos += time.perf_counter_ns() - start
    this.wrap(graph)
    return graph.code


def count(*_: Any, **__: Any) -> None:
    """A graph reaches the user's backend. DDP's optimizer cuts one into several."""
    if (this := compilation.current()) is not None:
        this.graphs += 1


def read_trace(_: Original) -> None:
    if (this := compilation.current()) is None:
        traces.keep_outside_trace()
        _process.publish()
    elif (translator := this.trace.translator) is not None:
        this.trace.read_guards()
        this.each(lambda feature: feature.traced(translator))


def reset(_: None) -> None:
    """`torch._dynamo.reset()` makes the next compile behave as in a new process."""
    traces.end_outside_trace()
    for feature in FEATURES:
        feature.reset()
    _process.start_afresh()
