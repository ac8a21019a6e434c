"""What the program's untraced code may use of PyTorch, and of the packages that PyTorch runs.

Their code is not followed. A function or a class is listed only if it reads nothing but its
arguments and what every key holds, and code that uses any other is not stored. The ways out of fake
mode are not listed: beyond them, any operator that the code is handed computes on real tensors.
"""

import enum
import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch

from . import layers, origins, replacements, scans

# Every key holds their settings and tables, and they load their parts as they need them.
_COMPILER = """
    ops _ops _inductor _functorch _decomp _refs _prims _prims_common _subclasses _higher_order_ops
    _library fx backends _dynamo.config compiler.config
"""
_PARTS_OF_THE_COMPILER = r"""
    ops _ops.[A-Z]\w+ _decomp _refs _prims _prims_common _higher_order_ops \w+.config
    backends.(cpu|cuda|cudnn|mha|mkl|mkldnn|mps|openmp|opt_einsum)(?!.*((?i:cufft)|benchmark_limit))
    _functorch.(apis|compile_utils.get_aten_target) _library.(custom_ops|fake_impl|triton)
    _subclasses.(fake|functional)_tensor.(F\w+Tensor(Mode)?|is_fake)
    _inductor.(custom_graph_pass|lowering|decomposition|virtualized.(ops|OpsWrapper))
    _inductor.ir.(Pointwise|Reduction|Loops|TensorBox|F(ixed|lexible)Layout)(?=(.create|.contiguous_strides)?$)
    fx.(Node|Graph|GraphModule|immutable_collections|subgraph_rewriter|operator_schemas)
    fx.(node|graph|graph_module|proxy|_symbolic_trace|interpreter)(?!._)
    fx.experimental.symbolic_shapes.(statically_known_|guard_|sym_|is_concrete_|has_free_)\w+
"""
_MODULES = """
    functional linalg special fft nn.functional nn.parameter nn.Parameter nn.attention nn._reduction
    nn.modules.utils amp.autocast_mode _tensor autograd.function autograd.grad_mode autograd.grad
    utils._contextlib utils._ordered_set utils._sympy testing._internal.two_tensor
    distributed.tensor distributed.device_mesh distributed._functional_collectives
    _dynamo.decorators _dynamo.disable _dynamo.eval_frame.DisableContext _guards.detect_fake_mode
"""
_NAMES = r"""
    Tensor Size Tag dtype device layout memory_format finfo iinfo Sym(Int|Float|Bool) sym_\w+
    _check\w* cond while_loop tensor as_tensor asarray from_numpy is_tensor numel is_grad_enabled
    is_inference_mode_enabled is_autocast_enabled get_autocast_dtype get_default_dtype
    get_float32_matmul_precision are_deterministic_algorithms_enabled get_num_threads
    _C\.(TensorBase|_TensorMeta|_FunctionBase|DispatchKey\w*|DisableTorchFunction\w*)
    _C\.(_disabled_torch_\w+_impl|_AutoDispatchBelowAutograd)
    _C\._(nn|linalg|special|fft) cuda\.(is_available|device|current_device)
    compiler\.(is_\w+|disable) utils\.checkpoint\.(CheckpointPolicy|noop_context_fn)
    utils\.checkpoint\.(create_selective_checkpoint_contexts|SelectiveCheckpointContext)
    utils\._pytree\.((arg_)?tree_\w+|TreeSpec|LeafSpec|SequenceKey|MappingKey)
    utils\._python_dispatch\.(return_and_correct_aliasing|is_traceable_\w+)
    overrides\.(ha\w+_torch_function\w*|get_default_nowrap_functions|is_tensor_like)
    library\.(get_ctx|wrap_triton|capture_triton) cuda\.get_device_(name|capability|properties)
    distributed\.(distributed_c10d\.)?(is_available|is_initialized|get_rank|get_world_size)
    distributed\.(distributed_c10d\.)?(ProcessGroup|ReduceOp|_WorldMeta\.WORLD)
"""
# Any other function that takes no argument answers with state that no key holds.
_ABOUT_THE_COMPILE = re.compile(
    r"is_(\w+_)?(compiling|exporting|available|initialized)|current_device|get_ctx|noop_context_fn"
    r"|_?get_\w+_mode(_stack)?|get_default_nowrap_functions|get_float32_matmul_precision"
    r"|are_deterministic_algorithms_enabled|select_decomp_table|core_aten_decompositions"
)
_OF_WHAT_IS_GIVEN = """
    _ops _subclasses.fake_tensor _subclasses.functional_tensor autograd.function fx.graph
    fx.graph_module fx.node nn.modules.module utils.checkpoint
"""
# The compiler's tables that every key holds.
_KEYED = re.compile(
    r".*\.((user_)?lowerings|decompositions|extra_random_decomps|(global_)?decomposition_table)"
)
# The modules of the classes of its settings and of `ops`.
_OF_KEYED_OBJECTS = re.compile(r"torch\.(backends.*|utils\._config_module|_inductor\.virtualized)")
_KEYED_FLAG = re.compile(r"torch\.backends\..*_(enabled|allowed)")
_OF_THE_COMPILER = re.compile(rf"torch\.({'|'.join(_COMPILER.split())})(\..*)?")
_ALL = "|".join((_PARTS_OF_THE_COMPILER + _MODULES + _NAMES).split())
_LISTED = re.compile(rf"torch\.({_ALL})(\..*)?")
# Of the packages that PyTorch runs itself, what only does arithmetic or makes a number.
_OF_DEPENDENCIES = re.compile(
    r"numpy(\.\w+)*\.(_?ufunc(_reduce)?|_ArrayFunctionDispatcher|prod|sum)"
    r"|numpy\.((u?int|float|complex)\d+|bool_?|generic|number)"
    r"|sympy\.(core\.(?!random|parameters|cache|sympify)|functions\.elementary|logic\.boolalg).*"
    r"|typing_extensions\.((?!ForwardRef)[A-Z_].*|cast|deprecated.*|override|assert_never)"
    r"|einops\..*|triton\.(?!testing).*|shapewise\.(\w+\.)?_.*"
)
# The modules of decorators that hold nothing but what they were given.
_OF_WRAPPERS = re.compile(
    r"(contextlib|dataclasses|reprlib|collections|(_py_)?warnings|torch\.(library|_library\.\w+"
    r"|_compile|_dynamo\.(eval_frame|external_utils)|_export\.wrappers))\..+"
)
_OUTSIDE = {"environ", "getenv", "open"}


def is_of_the_compiler(path: str) -> bool:
    return bool(_OF_THE_COMPILER.fullmatch(path))


def is_keyed_data(path: str, value: Any) -> bool:
    """For what is found in one of the compiler's modules."""
    return bool(_KEYED.fullmatch(path)) or bool(_OF_KEYED_OBJECTS.fullmatch(type(value).__module__))


def is_refused(path: str) -> bool:
    """`path` names a function or a class."""
    path = path.replace("._VariableFunctionsClass.", ".")
    if path.partition(".")[0] != "torch":
        is_dependency = path.partition(".")[0] in origins.DEPENDENCIES
        return is_dependency and not _OF_DEPENDENCIES.fullmatch(path)
    is_operator = path.count(".") == 1 and replacements.is_of_an_operator(path)
    return not (is_operator or _LISTED.fullmatch(path))


def is_listed_wrapper(path: str) -> bool:
    """`path` names the code of a function that a decorator has made."""
    return bool(_OF_WRAPPERS.fullmatch(path))


def uses_state(value: Any) -> bool:
    """Whether it is a function of PyTorch's that reads a file or a variable, or that reads or
    sets unlisted state."""
    inner = value.__func__ if type(value) in (staticmethod, classmethod) else value
    *_, function = layers.of(inner)
    if type(function) is not FunctionType or inspect.isgeneratorfunction(function):
        return False
    code = function.__code__
    count = code.co_argcount + code.co_kwonlyargcount - (code.co_varnames[:1] == ("cls",))
    takes_nothing = not count and not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    is_own = code.co_filename.startswith(origins.TORCH)
    is_getter = takes_nothing and not _ABOUT_THE_COMPILE.fullmatch(function.__name__)
    is_getter &= not _KEYED_FLAG.fullmatch(f"{function.__module__}.{function.__name__}")
    registers = function.__name__.lstrip("_").startswith("register_")
    return is_own and (is_getter or registers or not _OUTSIDE.isdisjoint(code.co_names))


def has_only_operators(module: Any) -> bool:
    """Whether it is a namespace of PyTorch's own operators."""
    return module is torch.ops.aten or module is torch.ops.prims


def reads_settings(module: Any, value: Any) -> bool:
    """Whether it is a method by which a module of settings hands out those that no key holds."""
    is_config = issubclass(type(module), torch.utils._config_module.ConfigModule)
    return is_config and type(value) is FunctionType and value.__name__ != "patch"


@functools.cache
def given_classes() -> list[type]:
    """Those of the objects that the compiler hands to such code."""
    modules = (importlib.import_module(f"torch.{it}") for it in _OF_WHAT_IS_GIVEN.split())
    classes = (it for module in modules for it in scans.classes_of(module))
    others = (it for it in classes if not issubclass(it, enum.Enum | tuple))
    return [*torch.types.py_sym_types, *others]


def targets() -> Iterator[tuple[str, FunctionType]]:
    """The functions of Python that a node of Dynamo's graph may call."""
    for module in (torch, torch.functional, torch.nn.functional):
        yield from scans.select(vars(module), lambda it: type(it) is FunctionType)
