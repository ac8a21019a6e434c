"""What the tracer keeps from one compile for the next. For the releases that store frames."""

from collections.abc import Iterable, Mapping

import torch
import torch._dynamo
from torch._dynamo import variables
from torch._numpy import _dtypes_impl
from torch._subclasses.fake_tensor import FakeTensorMode

# Each takes PyTorch's or NumPy's functions as they are when it is first called.
_TABLES = {
    it.__name__: it
    for it in (
        variables.torch.get_overridable_functions,
        variables.torch.tracing_state_functions,
        variables.TorchInGraphFunctionVariable._get_handlers,
        variables.misc.get_np_to_tnp_map,
    )
}
_DTYPES = "default_dtypes"
#: Stands for the casts that autocast keeps, which the end of its outermost block drops.
CASTS = "casts"
# What the fake results that are kept were made under.
_circumstances: object = None


def uses() -> dict[str, int]:
    counts = {name: sum(it.cache_info()[:2]) for name, it in _TABLES.items()}
    # Nothing counts the uses of these.
    has_dtypes = _dtypes_impl._default_dtypes is not None
    return counts | {_DTYPES: has_dtypes * (1 + counts["get_np_to_tnp_map"])}


def used_since(before: Mapping[str, int]) -> list[str]:
    return [name for name, count in uses().items() if count != before[name]]


def fill(names: Iterable[str]) -> None:
    """As the trace has, so that a later patch reaches no more than it would after that."""
    for name in names:
        {**_TABLES, _DTYPES: _dtypes_impl.default_dtypes, CASTS: _end_autocast}[name]()


def _end_autocast() -> None:
    torch.autocast_increment_nesting()
    if not torch.autocast_decrement_nesting():
        torch.clear_autocast_cache()


def forget_fakes(settings: object) -> None:
    """Unless they were made under these. A convolution's strides go by flags and by the count of
    threads, and its key has neither."""
    global _circumstances
    if _circumstances != (now := (settings, torch.get_num_threads())):
        FakeTensorMode.cache_clear()
    _circumstances = now


def forget_classes() -> None:
    """The tracer keeps each class's special methods and fields, even once the class has changed."""
    base, protocol = torch._dynamo.variables.base, torch._dynamo.variables.object_protocol
    tables = [base._tp_type, base._compute_slotdefs, protocol._get_cached_slots]
    for table in (*tables, torch._dynamo.utils.namedtuple_fields):
        table.cache_clear()
