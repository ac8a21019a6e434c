"""What a traced graph is, in terms that hold across processes, and how to make it static."""

import collections
import operator
import random
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import _fingerprint
from .._internals import backend

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_SYMBOL = re.compile(r"\b(?:s|u|zf|zuf)\d+\b")
_OFFSET = ".storage_offset()"


class Dimension(NamedTuple):
    """One integer of a call's shape: an argument, or what `read` makes of that argument."""

    name: str
    position: int
    read: Callable[[Any], Any] | None


def find_dimensions(module: Any) -> list[Dimension]:
    """Integers that between them fix every size and stride, given Dynamo's guards."""
    placeholders = module.graph.find_nodes(op="placeholder")
    examples = [backend.example(node) for node in placeholders]
    # The boxed lists of compiled autograd must reach the generic graph with no other owner.
    if any(isinstance(value, list | tuple | dict) for value in examples):
        return []
    # Each slice of a buffer starts elsewhere, and few operations can tell.
    reads_offsets = any(re.search("as_strided|storage", _name(it.target)) for it in _calls(module))
    names = [backend.source_name(node) or node.name for node in placeholders]
    numbers, of_tensors = [], []
    for position, (name, value) in enumerate(zip(names, examples, strict=True)):
        if isinstance(value, torch.SymInt):
            if reads_offsets or placeholders[position].users or not name.endswith(_OFFSET):
                numbers.append((value, Dimension(name, position, None)))
        elif backend.is_plain_tensor(value):
            reads = [("size", dim) for dim in range(value.dim())]
            reads += [("stride", dim) for dim in range(value.dim())]
            for method, dim in reads:
                read = operator.methodcaller(method, dim)
                label = f"{name}.{method}()[{dim}]"
                of_tensors.append((read(value), Dimension(label, position, read)))
            if reads_offsets:
                read = operator.methodcaller("storage_offset")
                of_tensors.append((read(value), Dimension(name + _OFFSET, position, read)))
    dimensions = []
    known: set[Any] = set()
    for value, dimension in numbers + of_tensors:
        found = backend.expression(value)
        if found is not None and found not in known and not found.free_symbols <= known:
            known.add(found)
            dimensions.append(dimension)
    return dimensions


class Graph:
    """Must be made before the generic compile, which consumes the graph and adds to its guards."""

    def __init__(
        self, module: Any, dimensions: list[Dimension], inductor: backend.Inductor
    ) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        self._examples = [backend.example(node) for node in placeholders]
        self._tensors = [value for value in self._examples if isinstance(value, torch.Tensor)]
        self._targets = [_name(node.target) for node in _calls(module)]
        self.dimensions = dimensions
        self.operations = len(self._targets)
        self.fingerprint = f"{_fingerprint.digest(_with_symbols_numbered(module)):016x}"
        self.needs_grad = torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in [*self._tensors, *module.parameters()]
        )
        values = (backend.example(node) for node in module.graph.nodes)
        devices = (value.device for value in values if isinstance(value, torch.Tensor))
        self.device = next((it for it in devices if it.type != "cpu"), torch.device("cpu"))
        #: Why the graph gets no variants, if it gets none.
        self.obstacle = self._find_obstacle(inductor)
        self._inductor = inductor
        self._settings = backend.Settings()
        self._clean = None if self.obstacle else backend.copy_graph(module)

    def compile_for(self, arguments: Sequence[Any]) -> Callable[..., Any]:
        """A variant for all calls that have the same shape as this one."""
        module = backend.copy_graph(self._clean)
        graph = module.graph
        first = next(node for node in graph.nodes if node.op != "placeholder")
        kept = []
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            if isinstance(arguments[position], torch.Tensor):
                kept.append(position)
                continue
            # A node and not a literal, since its users may call its methods or return it.
            with graph.inserting_before(first):
                constant = graph.call_function(operator.add, (arguments[position], 0))
            node.replace_all_uses_with(constant)
            graph.erase_node(node)
        module.recompile()
        state = random.getstate()
        try:
            with self._settings.applied():
                tensors = [arguments[position] for position in kept]
                static = backend.compile_static(self._inductor.compile, module, tensors)
        finally:
            random.setstate(state)
        return _taking(static, kept)

    def _find_obstacle(self, inductor: backend.Inductor) -> str | None:
        for value in self._examples:
            if not (backend.is_plain_tensor(value) or isinstance(value, torch.SymInt | int)):
                return f"it takes a {type(value).__name__} that is not a dense tensor or an integer"
            if backend.is_unbacked(value):
                return "an input is marked unbacked"
        if any(re.search(r"c10d|torch\.distributed", name) for name in self._targets):
            return "it holds collectives, which all ranks must run alike"
        if backend.is_freezing(inductor):
            return "freezing would copy its weights"
        owners = collections.Counter(map(backend.storage_of, self._tensors))
        shared = (tensor for tensor in self._tensors if owners[backend.storage_of(tensor)] > 1)
        if any(map(backend.may_be_mutated, shared)):
            return "it may write to inputs that share storage"
        return None


def _taking(function: Callable[..., Any], positions: Sequence[int]) -> Callable[..., Any]:
    if len(positions) < 2:
        return lambda *arguments: function(*[arguments[position] for position in positions])
    pick = operator.itemgetter(*positions)
    return lambda *arguments: function(*pick(arguments))


def _graphs(module: Any) -> Iterator[Any]:
    return (child.graph for child in module.modules() if isinstance(child, torch.fx.GraphModule))


def _calls(module: Any) -> Iterator[Any]:
    return (node for graph in _graphs(module) for node in graph.nodes if node.op.startswith("call"))


def _name(target: Any) -> str:
    if hasattr(target, "__name__"):
        return f"{getattr(target, '__module__', '')}.{target.__name__}"
    return _ADDRESS.sub("", str(target))


def _with_symbols_numbered(module: Any) -> Iterator[str]:
    """A symbol's name depends on what else was symbolic, so it is replaced by its place."""
    places: dict[str, str] = {}
    for line in _description(module):
        yield _SYMBOL.sub(lambda found: places.setdefault(found[0], f"#{len(places)}"), line)


def _description(module: Any) -> Iterator[str]:
    yield f"grad {torch.is_grad_enabled()}"
    for kind in ("cpu", "cuda"):
        yield str(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))
    for graph in _graphs(module):
        places = {node: f"%{place}" for place, node in enumerate(graph.nodes)}
        for node in graph.nodes:
            value = backend.example(node)
            if node.op not in ("placeholder", "get_attr"):
                operands = torch.fx.node.map_arg((node.args, node.kwargs), places.__getitem__)
                yield f"{_name(node.target)} {_ADDRESS.sub('', repr(operands))}"
            elif backend.is_plain_tensor(value):
                layout = f"{tuple(value.shape)} {value.stride()}"
                yield f"{value.dtype} {value.device.type} {value.requires_grad} {layout}"
            else:
                yield str(value) if isinstance(value, torch.SymInt) else type(value).__name__
