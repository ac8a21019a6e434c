"""What Inductor goes by in an ATen graph and its inputs, and leaves out of its own key."""

import enum
import functools
import hashlib
import operator
import re
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.utils._pytree import tree_leaves

from . import layers, replacements, state, subclasses, tables

# An operation that can tell where in its storage a tensor lies.
_SEES_STORAGE = re.compile(
    r"as_strided|storage|resize|\bset_?\b|auto_functionalized|_reshape_alias"
)
# ATen chooses a kernel for these, and so strides, by the processor and the threads.
_CHOOSES_A_LAYOUT = re.compile(r"conv(\dd|olution|_)")
_COLLECTIVE = re.compile(r"(_?c10d\w*|_dtensor|fsdp|symm_mem)\.")
_FILE_AND_LINE = re.compile(r'File ".*", line \d+|#.*')
_ALIGNMENT = 16
_CONTAINERS = (tuple, list, dict)
#: The names by which a pass gets from a graph to the call's own tensors.
REAL_INPUTS = {"grapharg", "graphargs", "tensor_dict", "real_inputs", "params_flat", "real_tensor"}
#: Those by which it gets a symbol's value with no guard.
HINTS = re.compile(r"(?!realize_|reduction_|ReductionHint)(\w+_)?hints?(_\w+)?|_hint|\w*var_to_val")
_PLACES = {"stack_trace", "output_stack_traces", "from_node", "torch_fn", "seq_nr", "ac_graph_id"}
_PLACES |= {f"{it}{kind}_stack" for it in ("", "fwd_") for kind in ("nn_module", "source_fn")}
# What a node notes is in the key, unless it says where the node came from or repeats its value.
_FOR_MESSAGES = _PLACES | {"tensor_meta"}
_OF_THE_COMPILER = _FOR_MESSAGES | {"val", "example_value", "eager_input_vals", "tensor_dict"}
#: The notes that the key does not hold whole. Of the last it has the kinds of the results.
ORIGINS = _PLACES | {"desc", "get_stack_traces", "stack_traces", "traceback", "get_traceback"}
_WITH_TEXT = (
    type(None),
    int,
    float,
    str,
    enum.Enum,
    sympy.Basic,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    slice,
    torch._ops.OperatorBase,
    torch._ops.OpOverloadPacket,
    *torch.types.py_sym_types,
)
_assumed: "weakref.WeakKeyDictionary[Any, list[str]]" = weakref.WeakKeyDictionary()


def operators(module: Any) -> set[Any]:
    named = (it for node in _calls(module) for it in _named(node))
    return {it for it in named if isinstance(it, torch._ops.OperatorBase)}


def calls_a_function(module: Any) -> bool:
    """Whether a node's target is code that Inductor runs, and has only the name of in its key."""
    targets = (it.target for it in _calls(module) if not state.is_operator(it.target))
    return any(layers.is_added(it) or hasattr(it, "_inductor_lowering_function") for it in targets)


def _named(node: Any) -> list[Any]:
    """The operators of a call. Some are the arguments of a higher-order operator."""
    kinds = torch._ops.OperatorBase, torch._ops.OpOverloadPacket
    return [it for it in (node.target, *node.args[:2]) if isinstance(it, kinds)]


@functools.cache
def is_factory(name: str) -> bool:
    """Whether an operator of that name makes a tensor out of none."""
    is_operator = (name := f"aten::{name}") in replacements.operator_names()
    schemas = torch._C._jit_get_schemas_for_operator(name) if is_operator else ()
    signatures = (str(it).partition("(")[2].partition("->") for it in schemas)
    return any("Tensor" in results and "Tensor" not in given for given, _, results in signatures)


def real_object(value: Any) -> Any:
    """What a fake of an opaque object stands for, or else the value itself."""
    return value.real_obj if type(value).__name__ == "FakeScriptObject" else value


def computes_on_cpu(module: Any) -> bool:
    """A graph for a GPU has only scalars there."""
    values = (node.meta.get("val", node.meta.get("example_value")) for node in _nodes(module))
    return any(isinstance(it, torch.Tensor) and it.is_cpu and it.dim() for it in values)


def groups(module: Any) -> list[str]:
    """The texts that its collectives take, among which are the names of their process groups.

    Fake kernels, gradient formulas and passes compile in a group's size and the rank in it.
    """
    found = (it for it in _calls(module) if any(_COLLECTIVE.match(str(op)) for op in _named(it)))
    texts = (it for node in found for it in ("", *tree_leaves((node.args, node.kwargs))))
    return sorted({it for it in texts if type(it) is str})


def has_chosen_layouts(module: Any) -> bool:
    """Of Dynamo's graph. The trace may have gone by the strides of a result that is then unused."""
    return any(_CHOOSES_A_LAYOUT.search(str(node.target)) for node in _calls(module))


def facts(module: Any, inputs: Sequence[Any], *, sees_offsets: bool) -> Iterator[str]:
    called = operators(module)
    sees_storage = any(_SEES_STORAGE.search(str(it)) for it in called)
    yield from _first_assumptions()
    yield _frozen_weights(module)
    # A backward pass may overwrite the saved tensors that the program does not get too.
    yield str(getattr(_autograds_metadata(), "bw_donated_idxs", None) or [])
    for node in _nodes(module):
        yield _text({name: it for name, it in node.meta.items() if name not in _FOR_MESSAGES})
    firsts: dict[int, int] = {}
    for position, it in enumerate(inputs):
        if isinstance(it, torch.Tensor) and it.layout == torch.strided:
            offset, storage = it.storage_offset(), it.untyped_storage()
            yield str(firsts.setdefault(storage._cdata, position))
            # Slices of one buffer differ from run to run, and few graphs can tell.
            if sees_storage:
                yield f"{offset} {_bytes_of(storage)}"
            elif sees_offsets:
                yield str(offset)
            elif not it.is_cpu and type(offset) is int:
                yield str(offset * it.element_size() % _ALIGNMENT == 0)
    for node in _calls(module):
        if isinstance(node.target, torch._ops.OperatorBase) and not tables.is_of_aten(node.target):
            # What a custom operator's fake kernel has returned.
            for it in tree_leaves(node.meta.get("val")):
                if isinstance(it, torch.Tensor) and it.layout == torch.strided:
                    yield str(it.storage_offset())


def annotations(module: Any) -> list[Any]:
    """What the program has noted on the nodes, which may be anything."""
    return [node.meta.get("custom") for node in _nodes(module)]


def side_notes(module: Any) -> Iterator[str]:
    """Those that only added code goes by. Inductor's IR tells a lowering where a node came from."""
    for node in _nodes(module):
        yield _FILE_AND_LINE.sub("", node.meta.get("stack_trace") or "")
        yield _text(node.meta.get("tensor_meta"))


def added_objects(module: Any) -> list[Any]:
    """Those in its nodes' notes and among its calls' arguments that are more than their text."""
    found = tree_leaves(_arguments(module), _has_added_class)
    found += filter(_has_added_class, map(real_object, _opaque_values(module)))
    for node in _nodes(module):
        notes = (it for name, it in node.meta.items() if name not in _OF_THE_COMPILER)
        found += (it for note in notes for it in layers.held(note))
    return [it for it in map(real_object, found) if _is_more_than_text(it)]


def given_to_subclasses(module: Any) -> Iterator[Any]:
    """The objects of others that a subclass's code may find among the arguments of a call, as
    `DTensor` finds a placement, or inside its own tensors."""
    for it in map(real_object, (*tree_leaves(_arguments(module)), *_opaque_values(module))):
        yield from [it] if state.is_custom_operator(it) or _has_added_class(it) else ()


def _arguments(module: Any) -> list[Any]:
    return [(it.args, it.kwargs) for it in _nodes(module)]


def _opaque_values(module: Any) -> Iterator[Any]:
    """Those that its nodes stand for, and those that their tensors wrap."""
    values = tree_leaves(
        [it.meta.get("val", it.meta.get("example_value")) for it in _nodes(module)]
    )
    for it in values:
        if subclasses.is_wrapper(it):
            values += (getattr(it, name) for name in it.__tensor_flatten__()[0])
        elif not isinstance(it, (torch.Tensor, *_WITH_TEXT)):
            yield it


def _has_added_class(value: Any) -> bool:
    return layers.is_added(value) and not isinstance(value, sympy.Basic)


def _is_more_than_text(value: Any) -> bool:
    if isinstance(value, (*_WITH_TEXT, *_CONTAINERS, torch.fx.Node)):
        return _has_added_class(value)
    is_data = type(value) in (torch.Tensor, torch.nn.Parameter, set, frozenset, bytes, complex)
    return is_data or isinstance(value, torch.nn.Module) or layers.is_added(value)


def writes_to_inputs() -> bool:
    """Whether AOTAutograd has found that in the graph that it is handing to Inductor."""
    if (metadata := _autograds_metadata()) is None:
        return False
    in_backward = metadata.indices_of_inputs_that_requires_grad_with_mutations_in_bw
    return bool(in_backward) or any(
        it.mutates_data or it.mutates_metadata for it in metadata.input_info
    )


def holds_programs_memory(module: Any) -> bool:
    """Built code would go on reading that memory, where a cached graph has a copy of it. In the
    place of an object such as a generator, it has `None`."""
    if any(not isinstance(it, torch.Tensor | torch.fx.GraphModule) for _, it in _held(module)):
        return True
    for node, tensor in _constants(module):
        is_made = all(it.target is torch.ops.aten.lift_fresh_copy.default for it in node.users)
        is_own = is_made and tensor.layout == torch.strided and tensor.untyped_storage().resizable()
        is_weight = _is_frozen(tensor) and getattr(module, "_has_frozen_params", False)
        if not (is_own or is_weight or _is_inlined(tensor)):
            return True
    return False


def _is_inlined(tensor: Any) -> bool:
    from torch._inductor import config, lowering

    keeps_all = config.always_keep_tensor_constants
    keeps_all |= config.aot_inductor.use_runtime_constant_folding
    return not (tensor.dim() or keeps_all or lowering.unsupported_output_tensor(tensor))


def assumptions(shapes: Any) -> list[str]:
    """All that a `ShapeEnv` has learned of its symbols."""
    checks = (it for group in shapes.deferred_runtime_asserts.values() for it in group)
    known = (*shapes.var_to_range.items(), *shapes.replacements.items(), *shapes.divisible)
    return sorted(map(str, {*known, *(it.expr for it in (*shapes.guards, *checks))}))


def _text(note: Any) -> str:
    if isinstance(note, torch.Tensor):
        strides = note.stride() if note.layout == torch.strided else note.layout
        return f"{note.dtype} {note.device.type} {note.shape} {strides}"
    if isinstance(note, dict):
        return str(sorted(map(_text, note.items())))
    if isinstance(note, list | tuple):
        return f"[{' '.join(map(_text, note))}]"
    return str(note) if isinstance(note, _WITH_TEXT) else type(note).__name__


def _autograds_metadata() -> Any:
    return getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)


def _first_assumptions() -> list[str]:
    """What the trace has learned of its symbols, as it was before the first graph was built.
    Inductor builds on that, and a cached graph brings the guards of its own trace along."""
    mode = getattr(torch._guards.TracingContext.try_get(), "fake_mode", None)
    if (shapes := getattr(mode, "shape_env", None)) is None:
        return []
    if shapes not in _assumed:
        _assumed[shapes] = assumptions(shapes)
    return _assumed[shapes]


def _frozen_weights(module: Any) -> str:
    """Inductor's key has their layouts alone, but it inlines some, merges some and packs some."""
    digest = hashlib.blake2b(digest_size=16)
    with torch.utils._python_dispatch._disable_current_modes():
        if weights := [it.detach() for _, it in _constants(module) if _is_frozen(it)]:
            sink: Any = types.SimpleNamespace(write=digest.update, flush=lambda: None)
            # Two storages can lie over the same memory.
            dense = (it for it in weights if it.layout == torch.strided)
            starts = [it.untyped_storage().data_ptr() for it in dense]
            torch.save([weights, [*map(starts.index, starts)]], sink)
    return digest.hexdigest()


def _is_frozen(tensor: Any) -> bool:
    return bool(getattr(tensor, "_is_frozen_param", False))


def _constants(module: Any) -> Iterator[tuple[Any, Any]]:
    return (it for it in _held(module) if torch.is_tensor(it[1]))


def _held(module: Any) -> Iterator[tuple[Any, Any]]:
    for node in (it for it in _nodes(module) if it.op == "get_attr"):
        yield node, operator.attrgetter(node.target)(node.graph.owning_module)


def _bytes_of(storage: Any) -> str:
    size = storage.nbytes()
    return str(size) if type(size) is int else ""


def _nodes(module: Any) -> Iterator[Any]:
    children = (it for it in module.modules() if isinstance(it, torch.fx.GraphModule))
    return (node for child in children for node in child.graph.nodes)


def _calls(module: Any) -> Iterator[Any]:
    return (node for node in _nodes(module) if node.op == "call_function")
