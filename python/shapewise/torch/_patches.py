"""Every name of PyTorch's that Shapewise replaces, and those that a feature cannot do without.

`_pytorch/patching.py` applies a feature's rows together, and `shapewise doctor` reports on them.
"""

import functools
from collections.abc import Iterator

from torch import distributed

from ._pytorch import patching
from ._pytorch.patching import Feature, How, Patch, Releases

# These only watch, or keep sizes static, and so are safe on a release that we have not read.
ANY = Releases(last=None)
READ = Releases()
# Stored frames rest on all that the tracer takes for granted, which differs by release.
FRAMES = Releases(14, 16)

BEFORE, AFTER = How.BEFORE, How.AFTER
DYNAMO, AOT = "torch._dynamo", "torch._functorch._aot_autograd"
PGO, CONVERT, OUTPUT = f"{DYNAMO}.pgo", f"{DYNAMO}.convert_frame", f"{DYNAMO}.output_graph"
VARIABLES, BUILDER = f"{DYNAMO}.variables", f"{DYNAMO}.variables.builder"
TRANSLATOR = f"{DYNAMO}.symbolic_convert:InstructionTranslatorBase"
HINTING = "torch.fx.experimental._size_hinting"
ARTIFACTS = "torch.compiler._cache:CacheArtifactManager"
CODECACHE, AOT_CACHE = "torch._inductor.codecache", f"{AOT}.autograd_cache:AOTAutogradCache"
KEYS = "_features.stored_code._keys"
INDUCTOR = "torch:_TorchCompileInductorWrapper"
# The compiler imports more modules of these packages.
_LEFT_INCOMPLETE = """
    _inductor _dynamo _dynamo.backends _functorch _decomp _export _subclasses
    utils nn.attention fx.passes fx.experimental export ao.quantization
"""


def _rows() -> Iterator[Patch]:
    row = functools.partial(Patch, Feature.PROFILE, ANY)
    yield row(f"{CONVERT}:_compile", "_pipeline:compile_frame")
    yield row(f"{OUTPUT}:OutputGraph.compile_subgraph", "_pipeline:end_trace", BEFORE)
    yield row(f"{OUTPUT}:OutputGraph.call_user_compiler", "_pipeline:compile_graph")
    yield row(f"{CONVERT}:put_code_state", "_pipeline:read_trace")
    yield row(f"{CONVERT}:DistributedState", "_pytorch.dynamo:collective")
    yield row(f"{PGO}:update_automatic_dynamic", "_features.profile:observe")
    yield row(f"{PGO}:get_code_state", "_features.profile:view")
    yield row(f"{PGO}:put_code_state", "_pipeline:read_trace")
    yield row(f"{PGO}:reset_code_state", "_pipeline:reset", AFTER)
    yield row(f"{DYNAMO}:reset_code_state", "_pipeline:reset", AFTER)
    for name in ("CodeId.make", "CodeState", "InferStride", "auto_unset", "auto_dynamic"):
        yield row(f"{PGO}:{name}")
    yield row(f"{DYNAMO}.cache_size:exceeds_recompile_limit")
    yield row(f"{DYNAMO}.resume_execution:ContinueExecutionCache.generated_code_metadata")
    yield row("torch.compiler.config:job_id")

    row = functools.partial(Patch, Feature.SYMBOLS, ANY)
    yield row(f"{TRANSLATOR}.step", "_features.symbols:before_instruction", BEFORE)
    yield row(f"{TRANSLATOR}.exception_handler", "_features.symbols:before_handler", BEFORE)
    yield row(f"{TRANSLATOR}.call_function", "_features.symbols:before_call", BEFORE)
    yield row(f"{VARIABLES}:SymNodeVariable.__init__", "_features.symbols:after_symbol", AFTER)
    yield row(f"{BUILDER}:_automatic_dynamic", "_features.symbols:read_marks")
    yield row(f"{OUTPUT}:SubgraphTracer.create_node", "_features.symbols:after_node", AFTER)
    yield row(f"{OUTPUT}:OutputGraph.cleanup", "_features.symbols:before_cleanup", BEFORE)
    yield row(f"{DYNAMO}.exc:RestartAnalysis")

    row = functools.partial(Patch, Feature.GRAPH_COUNT, ANY)
    yield row(f"{DYNAMO}.repro.after_dynamo:WrapBackendDebug.__call__", "_pipeline:count", BEFORE)

    row = functools.partial(Patch, Feature.BACKWARD_TIME, ANY)
    yield row(
        f"{DYNAMO}.callback:CompilationCallbackHandler.install_callbacks",
        "_features.record:time_backward",
    )

    row = functools.partial(Patch, Feature.CHECKPOINTS, ANY)
    yield row(
        f"{VARIABLES}.higher_order_ops:CheckpointHigherOrderVariable.call_function",
        "_features.record:note_checkpoint",
    )

    row = functools.partial(Patch, Feature.ARTIFACTS, ANY)
    yield row(f"{ARTIFACTS}.serialize", "_features.artifacts:export", BEFORE)
    yield row(f"{PGO}:PGOCacheArtifact.populate_cache", "_features.artifacts:load")

    row = functools.partial(Patch, Feature.JOB_FOR_ALL_THREADS, ANY)
    yield row("torch.compiler.config:__class__.__setattr__", "_pytorch.settings:note", AFTER)

    row = functools.partial(Patch, Feature.GRAPH_FOR_ALL_THREADS, READ)
    yield row(f"{DYNAMO}.guards:DeletedGuardManagerWrapper")
    yield row(f"{CONVERT}:FRAME_COMPILE_COUNTER")

    row = functools.partial(Patch, Feature.RETAINED_GRAPHS, ANY)
    yield row(
        f"{AOT}.runtime_wrappers:AOTDispatchAutograd.post_compile",
        "_pytorch.autograd:allow_retained_graphs",
    )

    row = functools.partial(Patch, Feature.INTEGERS, READ)
    yield row(f"{BUILDER}:is_int_specialization_case", "_features.remedies:keeps_integer")

    row = functools.partial(Patch, Feature.WEIGHTS, READ)
    yield row(f"{BUILDER}:_automatic_dynamic", "_features.remedies:choose_dimensions")
    yield row(f"{BUILDER}:tensor_always_has_static_shape")
    yield row(f"{BUILDER}:is_dynamic_source")

    row = functools.partial(Patch, Feature.ALLOWANCE, READ)
    yield row(f"{DYNAMO}.config:fail_on_recompile_limit_hit")
    yield row("torch.utils._config_module:_UNSET_SENTINEL")

    yield Patch(Feature.LOOKUP, READ, f"{DYNAMO}.guards:GuardManagerWrapper.check")

    row = functools.partial(Patch, Feature.CALLS, READ)
    yield row(f"{DYNAMO}.eval_frame:OptimizeContext.__init__", "_features.calls:watch", AFTER)

    row = functools.partial(Patch, Feature.HINTS, Releases(16, 16))
    yield row(f"{HINTING}:_optimization_hint_impl", "_pytorch.hints:answer")
    row = functools.partial(Patch, Feature.HINTS, Releases(12, 15))
    yield row(f"{HINTING}:_optimization_hint_base", "_pytorch.hints:answer")
    yield row("torch._inductor.sizevars:_optimization_hint_base", "_pytorch.hints:answer")

    yield Patch(Feature.VARIANTS, READ, f"{CONVERT}:compile_lock")
    yield Patch(Feature.SPECIALIZE, READ, f"{INDUCTOR}.__call__", "_features.variants:in_inductor")

    row = functools.partial(Patch, Feature.STORED_GRAPHS, READ)
    yield row("torch._inductor.compile_fx:compile_fx", "_pytorch.products:compile_fx")
    yield row(f"{ARTIFACTS}.record_artifact", "_pytorch.products:take_artifact", AFTER)
    yield row(f"{CODECACHE}:compiled_fx_graph_hash", f"{KEYS}:widen")
    yield row(f"{CODECACHE}:FxGraphCache._lookup_graph", f"{KEYS}:look_up")
    yield row(f"{CODECACHE}:FxGraphCache._save_graph", f"{KEYS}:save_unless_changed")
    yield row(f"{AOT}.autograd_cache:autograd_cache_key", f"{KEYS}:note_key", AFTER)
    yield row(f"{AOT_CACHE}._lookup", f"{KEYS}:skip_read")
    yield row(f"{AOT_CACHE}._write_to_local_cache", f"{KEYS}:skip_write")
    yield row(f"{AOT_CACHE}.save", "_pytorch.products:save")
    row = functools.partial(Patch, Feature.STORED_GRAPHS, FRAMES)
    yield row(f"{AOT_CACHE}.try_load", "_pytorch.products:try_load")
    yield row(f"{CODECACHE}:FxGraphCache.prepare_key", "_pytorch.products:note_bypass", AFTER)
    yield row(f"{DYNAMO}.utils:count_calls", "_pytorch.products:count_calls")
    yield row(f"{CODECACHE}:FxGraphCachePickler.reducer_override", f"{KEYS}:describe_mesh")
    yield row("torch._ops:HigherOrderOperator.cacheable", f"{KEYS}:allow_branches")

    row = functools.partial(Patch, Feature.STORED_LIBRARIES, READ)
    yield row(
        f"{CODECACHE}:CppPythonBindingsCodeCache.load_pybinding_async",
        "_pytorch.libraries:load_kernel",
    )
    yield Patch(
        Feature.STORED_LIBRARIES,
        Releases(16, 16),
        "torch._inductor.async_compile:AsyncCompile._precompile_module_level_kernels",
        "_pytorch.startup:precompile_kernels",
    )
    row = functools.partial(Patch, Feature.STORED_LAUNCHERS, Releases(16, 16))
    yield row("triton.runtime.build:_compile_so", "_pytorch.libraries:load_launcher")
    row = functools.partial(Patch, Feature.STORED_TUNINGS, READ)
    yield row(f"{ARTIFACTS}.record_artifact", "_features.stored_code._tunings:take", AFTER)

    row = functools.partial(Patch, Feature.STORED_FRAMES, FRAMES)
    yield row(f"{VARIABLES}.functions:invoke_and_store_as_constant", "_pytorch.watcher:fold")
    fake_mode = "torch._subclasses.fake_tensor:FakeTensorMode"
    yield row(f"{fake_mode}._dispatch_impl", f"{KEYS}:note_body", BEFORE)

    row = functools.partial(Patch, Feature.FAST_START, FRAMES)
    yield row(f"{INDUCTOR}.get_compiler_config", "_pytorch.startup:get_compiler_config")
    yield row(f"{DYNAMO}.eval_frame:get_compiler_fn", "_pytorch.startup:get_compiler_fn")
    for package in _LEFT_INCOMPLETE.split() + ["distributed.tensor"] * distributed.is_available():
        yield row(f"torch.{package}:__getattr__", "_pytorch.startup:submodule", How.ADDED)
    yield row("torch._ops:_OpNamespace.__getattr__", "_pytorch.startup:register_operators", BEFORE)

    row = functools.partial(Patch, Feature.BACKGROUND, FRAMES)
    yield row(f"{INDUCTOR}.__call__", "_features.background:in_inductor")
    yield row(
        f"{DYNAMO}.backends.distributed:DDPOptimizer.compile_fn", "_features.background:in_ddp"
    )

    row = functools.partial(Patch, Feature.WHOLE_FILES, FRAMES)
    yield row("torch._inductor.cpp_builder:CppBuilder.build", "_pytorch.libraries:build_whole")

    row = functools.partial(Patch, Feature.TUNED_KERNELS, READ)
    yield row(
        "torch._higher_order_ops.triton_kernel_wrap:TritonHOPifier.call_triton_kernel",
        "_pytorch.triton_kernels:call_triton_kernel",
    )


TABLE = list(_rows())
patching.declare(TABLE)


def report() -> str:
    """The line that `shapewise doctor` reads."""
    if obstacle := patching.obstacle_to(Feature.PROFILE):
        return obstacle
    obstacles = ((feature, patching.obstacle_to(feature)) for feature in Feature)
    return "ok " + "; ".join(f"{feature.value} is off: {it}" for feature, it in obstacles if it)
