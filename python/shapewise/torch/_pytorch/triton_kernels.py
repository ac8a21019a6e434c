"""PyTorch's private names by which a launch of a Triton kernel enters a graph.

| Name | Releases |
|---|---|
| `TritonHOPifier.call_triton_kernel`, `raise_unsupported` | 2.8 to 2.16 |
| A traced kernel's `kernel`, `kernel_idx` and `grid`, and `kernel_side_table` | 2.8 to 2.16 |
| `VariableTracker.as_proxy`, `as_python_constant`, and a node's `example_value` | 2.8 to 2.16 |
| `SymInt.node.hint` | 2.8 to 2.16 |
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .patching import Intended, Original

# An argument of which Dynamo has no example, such as a tensor descriptor.
UNKNOWN = object()

#: A test compares these with the attributes that the installed Triton sets.
PARTS = """
    fn src do_not_specialize do_not_specialize_on_alignment debug noinline configs keys values
    reset_to_zero restore_value early_config_prune perf_model configs_top_k
    user_defined_pre_hook user_defined_post_hook num_warmups num_reps use_cuda_graph
"""
_SYMBOLS = {torch.SymInt: int, torch.SymBool: bool, torch.SymFloat: float}

Replace = Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, list[str]] | None]
_replacers: dict[type, Replace] = {}


def replace_when_traced(kind: type, replace: Replace) -> None:
    """Has Dynamo and `wrap_triton` trace another kernel in place of each one of `kind`.

    `replace` gets the kernel and the launch's arguments, as fake tensors and symbols. It returns
    the other kernel with the keywords to leave out, or `None` if the launch cannot be traced.
    """
    _replacers[kind] = replace


def call_triton_kernel(
    original: Original, self: Any, variable: Any, args: Any, kwargs: dict[str, Any], tx: Any
) -> Any:
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    kinds = (it for kind, it in _replacers.items() if issubclass(type(variable.kernel), kind))
    if (replace := next(kinds, None)) is None:
        return original(self, variable, args, kwargs, tx)
    try:
        named = {name: _value(own, tx) for name, own in kwargs.items()}
        replacement = replace(variable.kernel, tuple(_value(own, tx) for own in args), named)
        if replacement is None:
            if tx is not None:
                self.raise_unsupported("the kernel runs under Triton's interpreter")
            return variable.kernel[variable.grid](*args, **kwargs)
    except Exception as error:
        # These run the user's heuristics and kernel, whose errors are the program's.
        raise Intended(error) from None
    variable = copy.copy(variable)
    variable.kernel, taken = replacement
    variable.kernel_idx = kernel_side_table.add_kernel(variable.kernel)
    rest = {name: own for name, own in kwargs.items() if name not in taken}
    return original(self, variable, args, rest, tx)


def _value(variable: Any, dynamo: Any) -> Any:
    """What an argument stands for. Without Dynamo that is itself."""
    if dynamo is None:
        return variable
    from torch._dynamo.variables import SymNodeVariable, TensorVariable

    variable = variable.realize()
    if isinstance(variable, TensorVariable | SymNodeVariable):
        return variable.as_proxy().node.meta["example_value"]
    return variable.as_python_constant() if variable.is_python_constant() else UNKNOWN


def is_kernel(value: Any) -> bool:
    classes = (it for it in type(value).__mro__ if it.__module__.startswith("triton."))
    return any(it.__name__ in ("JITFunction", "Autotuner", "Heuristics") for it in classes)


def parts_of(kernel: Any) -> list[Any]:
    """All of a kernel that bears on a graph, and none of its caches."""
    return [getattr(kernel, name, None) for name in PARTS.split()]


def launch_in(node: Any) -> tuple[str, str] | None:
    """The source and the constants of the kernel that a node launches. The node has only their
    places in a table of this process."""
    if not str(getattr(node.target, "__name__", "")).startswith("triton_kernel_wrapper_"):
        return None
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    kernel = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])
    constants = kernel_side_table.get_constant_args(node.kwargs["constant_args_idx"])
    while not hasattr(kernel, "src"):
        kernel = kernel.fn
    return kernel.src, repr(constants)


def is_symbolic(values: Iterable[Any]) -> bool:
    """Whether these arguments are being traced, and cannot be launched on."""
    from torch._subclasses.fake_tensor import is_fake

    return any(map(is_fake, values))


def example(value: Any) -> Any:
    """A symbol's value in the call that is being traced, with no guard; 0 if it depends on data."""
    kind = _SYMBOLS.get(type(value))
    return value if kind is None else kind(value.node.hint or 0)


def fixed(value: Any) -> Any:
    """A symbol's value, on which the graph is then guarded."""
    kind = _SYMBOLS.get(type(value))
    return value if kind is None else kind(value)
