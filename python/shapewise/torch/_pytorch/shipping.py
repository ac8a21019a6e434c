"""Takes a traced graph, with no weights, to another process and compiles it there. 2.14 to 2.16."""

import dataclasses
import importlib
import io
import operator
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.source import FloatTensorSource, LocalSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv, free_symbols, guard_scalar
from torch.utils._pytree import tree_map_only

from . import backend, hints, layers

# These hold real tensors or the program's classes, and say only where a node came from.
_LEFT_BEHIND = {"grapharg", "source_fn_stack", "nn_module_stack", "fwd_source_fn_stack"}
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SYMBOL = re.compile(r"L\['t(\d+)'\]")


class CannotTravel(Exception):
    """Its text is the reason."""


class Symbols(NamedTuple):
    """The inputs that give a graph's symbols their values. A guard calls them `L['t0']` and on."""

    positions: list[int]
    # Each in the terms of the frame, such as `L['x'].size()[0]`.
    sources: list[str]

    def check_of(self, guards: Sequence[str]) -> Callable[[Sequence[Any]], bool]:
        """Of a call's arguments."""
        text = _SYMBOL.sub(lambda it: f"n(a[{self.positions[int(it[1])]}])", _all(guards))
        return eval(f"lambda a: {text}", {**SYMPY_INTERP, "n": _number})  # type: ignore[no-any-return]

    def in_frame(self, guards: Sequence[str]) -> list[str]:
        return [_SYMBOL.sub(lambda it: self.sources[int(it[1])], guard) for guard in guards]


def _all(guards: Sequence[str]) -> str:
    return " and ".join(f"({it})" for it in guards)


def _number(argument: Any) -> Any:
    return argument.item() if isinstance(argument, torch.Tensor) else argument


def pack(module: Any, inputs: Sequence[Any]) -> tuple[bytes, Symbols]:
    """For the graph and inputs that a backend was given."""
    context = torch._guards.TracingContext.get()
    held = {id(it): _fake(context, it) for it in held_tensors(module)}
    fakes = [_fake(context, it) for it in inputs]
    memos = [it.item_memo if isinstance(it, FakeTensor) else None for it in fakes]
    numbers = _numbers(fakes, memos)
    given = {symbol for it in numbers.values() for symbol in it.node.expr.free_symbols}
    if not free_symbols([it for it in fakes if isinstance(it, FakeTensor)]) <= given:
        raise CannotTravel("one of its sizes is a symbol that no input gives")
    placeholders = module.graph.find_nodes(op="placeholder")
    sources = [_source_of(placeholders[at], fakes[at]) for at in numbers]
    constants = TensorifyState.force_specializations
    # The shapes come first, since the symbols of all else are theirs.
    content = dumps((context.fake_mode.shape_env, module, fakes, memos, constants), held)
    return content, Symbols(list(numbers), sources)


def forget_examples(module: Any, inputs: Sequence[Any]) -> None:
    """For a copy of a graph that gets other inputs. Its values have the symbols of the original."""
    for child in (it for it in module.modules() if isinstance(it, torch.fx.GraphModule)):
        for node in child.graph.nodes:
            node.meta.pop("example_value", None)
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        node.meta["example_value"] = value


def held_tensors(module: Any) -> list[Any]:
    """Built code takes these before the graph's arguments."""
    held = (it(remove_duplicate=False) for it in (module.named_parameters, module.named_buffers))
    return [tensor for named in held for _, tensor in named]


def _fake(context: Any, value: Any) -> Any:
    """As AOTAutograd would make it."""
    if isinstance(value, torch.SymInt):
        return value
    is_dense = type(value) in (torch.Tensor, torch.nn.Parameter, FakeTensor)
    if not (is_dense and value.layout == torch.strided and not value.is_nested):
        raise CannotTravel(f"it takes a {type(value).__name__} that is not a dense tensor")
    if isinstance(value, FakeTensor):
        return value
    if (known := context.tensor_to_context.get(value)) is None:
        return context.fake_mode.from_tensor(value, static_shapes=True)
    return context.fake_mode.from_tensor(
        value, symbolic_context=known, source=known.tensor_source, trace=False
    )


def _numbers(inputs: Sequence[Any], memos: Sequence[Any]) -> dict[int, Any]:
    """A float is passed as a tensor, which remembers the symbol of its one element."""
    pairs = zip(inputs, memos, strict=True)
    found = (it if isinstance(it, torch.SymInt) else memo for it, memo in pairs)
    return {at: it for at, it in enumerate(found) if isinstance(it, _NUMBERS)}


def _source_of(placeholder: Any, fake: Any) -> str:
    source = placeholder._dynamo_source
    if isinstance(source, FloatTensorSource):
        return str(source.base.name)
    return str(source.name) + (".item()" if isinstance(fake, FakeTensor) else "")


def dumps(value: Any, held: Mapping[int, Any] = {}) -> bytes:
    pickler = _Pickler(file := io.BytesIO(), held)
    pickler.dump(value)
    return file.getvalue()


def loads(content: bytes, mode: Any = None) -> Any:
    return GraphPickler.loads(content, mode or FakeTensorMode())


class _Pickler(GraphPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, held: Mapping[int, Any]) -> None:
        super().__init__(file, Options(ops_filter=None))
        self._held = held

    def reducer_override(self, value: Any) -> Any:
        kind, state = type(value), self._unpickle_state
        if kind in _NUMBERS:
            node = value.node
            return _symbolic, (state, kind, node._expr, node.pytype, node._hint)
        if kind is hints.Steered:
            return _steered, (state, value.hints)
        if kind is FakeTensorMode:
            return operator.attrgetter("fake_mode"), (state,)
        if isinstance(value, torch.fx.GraphModule):
            return _module, _parts_of(value)
        if isinstance(value, torch._guards.Source):
            # The backend only tells sources apart, and a real one may hold the program's objects.
            return LocalSource, (value.name,)
        if isinstance(value, torch._ops.HigherOrderOperator):
            if layers.is_added(value):
                raise CannotTravel(f"its operator {value.name()} is not PyTorch's")
            return _higher_order, (kind.__module__, value.name())
        if isinstance(value, torch.Tensor) and kind is not FakeTensor:
            if id(value) not in self._held:
                raise CannotTravel("it holds a tensor as a constant")
            return super().reducer_override(self._held[id(value)])
        if kind is FunctionType or isinstance(value, type):
            return _by_name(value)
        return super().reducer_override(value)


def _by_name(value: Any) -> Any:
    name = value.__name__
    module = sys.modules.get(value.__module__)
    file = getattr(module, "__file__", None)
    if value.__module__ in ("__main__", "__mp_main__") or (file and layers.is_of_program(file)):
        raise CannotTravel(f"it needs {value.__qualname__}, which is the program's own")
    # A decorator of PyTorch's leaves the qualified name of its own function.
    if "<locals>" in value.__qualname__ and getattr(module, name, None) is value:
        return _attribute, (value.__module__, name)
    return NotImplemented


def _attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _higher_order(module: str, name: str) -> Any:
    importlib.import_module(module)
    return getattr(torch.ops.higher_order, name)


def _symbolic(state: Any, kind: Any, expression: Any, pytype: type, hint: Any) -> Any:
    return kind(SymNode(expression, state.fake_mode.shape_env, pytype, hint))


def _steered(state: Any, chosen: dict[Any, Any]) -> hints.Steered:
    return hints.Steered(state.fake_mode.shape_env, chosen)


@dataclasses.dataclass
class _Use:
    """Of the node at this position."""

    at: int


@dataclasses.dataclass
class _Example:
    """What passes read of the tensor that a node was traced with."""

    layout: tuple[Any, Any]
    dtype: Any
    device: Any
    requires_grad: bool
    marks: dict[str, bool]

    @classmethod
    def of(cls, fake: Any) -> "_Example":
        if not backend.is_plain_tensor(fake):
            raise CannotTravel("it computes a sparse or wrapped tensor, as torch.func does")
        marks = {it: True for it in ("_is_param", "_ddp_ignored") if vars(fake).get(it)}
        layout = tuple(fake.shape), fake.stride()
        return cls(layout, fake.dtype, fake.device, fake.requires_grad, marks)

    def fake(self) -> Any:
        mode = torch._guards.TracingContext.get().fake_mode
        with mode, mode.shape_env.suppress_guards():
            fake = torch.empty_strided(*self.layout, dtype=self.dtype, device=self.device)
            vars(fake).update(self.marks)
            return fake.requires_grad_(self.requires_grad)


def _parts_of(module: Any) -> tuple[Any, ...]:
    uses, nodes = {node: _Use(at) for at, node in enumerate(module.graph.nodes)}, []
    for node in uses:
        notes = {name: it for name, it in node.meta.items() if name not in _LEFT_BEHIND}
        if (example := notes.get("example_value")) is not None:
            notes["example_value"] = tree_map_only(torch.Tensor, _Example.of, example)
        operands = torch.fx.node.map_arg((node.args, node.kwargs), uses.__getitem__)
        source = getattr(node, "_dynamo_source", None)
        nodes.append((node.op, node.target, operands, node.name, notes, source))
    members = [dict(it) for it in (module._parameters, module._buffers, module._modules)]
    return nodes, members, module.meta, getattr(module, "_param_name_to_source", None)


def _module(
    nodes: list[tuple[Any, ...]], members: list[dict[str, Any]], notes: Any, sources: Any
) -> Any:
    graph, made = torch.fx.Graph(), list[Any]()
    for kind, target, operands, name, meta, source in nodes:
        args, kwargs = torch.fx.node.map_aggregate(
            operands, lambda it: made[it.at] if type(it) is _Use else it
        )
        made.append(node := graph.create_node(kind, target, args, kwargs, name))
        if "example_value" in meta:
            meta["example_value"] = tree_map_only(_Example, _Example.fake, meta["example_value"])
        node.meta = meta
        if kind == "placeholder":
            node._dynamo_source = source
    module = torch.fx.GraphModule({}, torch.fx.Graph())
    # Their order is that of the built code's first inputs.
    tables = module._parameters, module._buffers, module._modules
    for table, given in zip(tables, members, strict=True):
        table.update(given)
    module.graph, graph.owning_module = graph, module
    module.meta = notes
    if sources is not None:
        module._param_name_to_source = sources
    return module


class _Arrived:
    """A graph in the process that builds it."""

    def __init__(self, content: bytes, mode: Any) -> None:
        self._shapes, self.module, self.inputs, memos, constants = loads(content, mode)
        TensorifyState.force_specializations.update(constants)
        for fake, memo in zip(self.inputs, memos, strict=True):
            if memo is not None:
                fake.item_memo = memo
        self._numbers = list(_numbers(self.inputs, memos).values())
        self._traced = len(self._shapes.guards)
        self._known = set(self._guards())
        for node, memo in zip(self.module.graph.find_nodes(op="placeholder"), memos, strict=True):
            if isinstance(memo, torch.SymFloat) and TensorifyState.should_specialize(
                str(memo.node._expr)
            ):
                self._make_constant(node, memo)

    def _make_constant(self, node: Any, number: Any) -> None:
        for user in [it for it in node.users if it.target == "item"]:
            user.replace_all_uses_with(guard_scalar(number))
            self.module.graph.erase_node(user)
        self.module.recompile()

    def added_guards(self) -> list[str]:
        """What compiling has assumed of the symbols, beyond what tracing had."""
        if torch._guards.TracingContext.get().guards_context.aotautograd_guards:
            raise CannotTravel("it writes to inputs that share storage")
        return [it for it in self._guards() if it not in self._known]

    def _guards(self) -> list[str]:
        sources = [LocalSource(f"t{at}") for at in range(len(self._numbers))]
        given = {it for number in self._numbers for it in number.node._expr.free_symbols}
        own = []
        for at, guard in enumerate(self._shapes.guards):
            if self._shapes.simplify(guard.expr).free_symbols <= given:
                own.append(guard)
            elif at >= self._traced:
                raise CannotTravel("its build has a guard on a size that no input gives")
        made = self._shapes.produce_guards(self._numbers, sources, guards=own, ignore_static=False)
        return list(made)


def compile(content: bytes, compiler: backend.Compiler) -> tuple[Any, list[str]]:
    """Gives the code, and the guards that it has added."""
    TensorifyState.clear()
    while True:
        with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            mode = FakeTensorMode(shape_env=ShapeEnv())
        with backend.compiling_outside_dynamo(mode):
            graph = _Arrived(content, mode)
            constants = len(TensorifyState.force_specializations)
            try:
                return compiler(graph.module, graph.inputs), graph.added_guards()
            except TensorifyScalarRestartAnalysis:
                # It has named floats that it cannot keep as symbols. Dynamo would trace again.
                if len(TensorifyState.force_specializations) == constants:
                    raise


def has_float_symbols(module: Any) -> bool:
    return any(isinstance(backend.example(it), torch.SymFloat) for it in module.graph.nodes)


def cut_for_ddp(compile: backend.Compiler, buckets: tuple[int, int]) -> backend.Compiler:
    from torch._dynamo.backends.distributed import DDPOptimizer

    return DDPOptimizer(buckets[0], compile, buckets[1]).compile_fn  # type: ignore[no-any-return]
