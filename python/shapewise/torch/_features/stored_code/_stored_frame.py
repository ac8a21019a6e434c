"""A compiled frame as it is stored: a head that says when it applies, and a body to run.

Neither holds an object of the user's. The globals that Dynamo added get new names at each load, and
the body names any object that it needs by its place among those that the conditions describe.
"""

import enum
import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Mapping, Sequence, Set
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from ...._native import Cure
from ..._fingerprint import long_digest
from ..._model.causes import Uncompiled
from ..._model.sites import Site
from ..._pytorch import frames, installing, optimizers
from ._checker import Outline
from ._conditions import Conditions
from ._describe import Describer
from ._graph_code import GraphCode
from ._lines import Lines
from ._operators import Operator
from ._program import Program
from ._reasons import Mismatch, NotStorable

_COPIED = (str, bytes, tuple, frozenset, int, float, complex)
_VALUES = (slice, range, complex, type(...), torch.dtype, torch.device, torch.Size, torch.layout)


class Import(NamedTuple):
    """The traced code's first import of a module, which may be repeated if `before` holds."""

    before: Conditions
    module: str
    has_succeeded: bool


class Optimizer(NamedTuple):
    """What the tracer did to a real optimizer, and what it got."""

    source: Any
    starts: list[optimizers.Start]
    outcome: str


class Head(NamedTuple):
    settings: dict[str, str]
    imports: list[Import]
    optimizers: list[Optimizer]
    conditions: Conditions
    operators: list[Operator]
    site: Site | None
    hint: list[int] | None
    # The sources of the input tensors, each with its mark from `mark_static_address`.
    static_addresses: dict[Any, str | None]
    graph: GraphCode | None = None


class Compiled(NamedTuple):
    code: CodeType
    # Globals: the graph's, and the code after each graph break.
    graph_name: str | None
    wrappers: frames.Wrappers
    resumes: dict[str, tuple[Any, ...]]
    # For the record of the compile.
    inputs: list[Any]
    symbols: list[tuple[str, int | None, str | None]]
    # The symbols with an unlisted use, which stock PyTorch had too in the process that traced them.
    unchecked: list[tuple[str, int | None]]
    # Those that the program did not ask for.
    unasked: list[tuple[str, int | None]]
    is_whole: bool
    compile_nanos: int


class Body(NamedTuple):
    # The latter if the function has no operation on a tensor, or the tracer gave it up.
    outcome: Compiled | frames.Skip
    uncompiled: Uncompiled | None
    lines: Lines
    # The sources of the weights and modules that tracing marks as static.
    marked: list[Any]
    is_caller_guarded: bool
    # The tracer's tables that it has used.
    tables: list[str]


class Named(NamedTuple):
    """The objects that a body names by their places, in an order that every process shares."""

    met: Sequence[Any] = ()
    # A copy of one would be another object, and that of a set would have another order.
    constants: Sequence[Any] = ()

    @classmethod
    def of(cls, code: CodeType, describer: Describer) -> "Named":
        constants = [it for owner in (code, *describer.codes) for it in owner.co_consts]
        for it in constants:
            if type(it) in (tuple, frozenset):
                constants += it if type(it) is tuple else sorted(it, key=repr)
        return cls(describer.met, [it for it in constants if type(it) in _COPIED])

    def places(self) -> dict[int, str]:
        """Pickle would look for a place of each part of a key, so a key is one text."""
        numbered = ((side, *it) for side in (1, 0) for it in enumerate(self[side]))
        return {id(it): f"{side} {at}" for side, at, it in numbered}

    def at(self, place: str) -> Any:
        side, at = map(int, place.split())
        return self[side][at]


def generality(body: Body) -> int:
    symbols = body.outcome.symbols if isinstance(body.outcome, Compiled) else []
    return sum(pinned_at is None for _, _, pinned_at in symbols)


class _Pickler(pickle.Pickler):
    def __init__(
        self, added: Sequence[str], places: Mapping[int, str] | None, addresses: Set[int]
    ) -> None:
        self._addresses = addresses
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self._added, self._places = {name: at for at, name in enumerate(added)}, places

    def persistent_id(self, value: Any) -> Any:
        if type(value) is int and value in self._addresses:
            raise NotStorable("it keeps an answer of id() or hash()", Cure.MoveOut)
        if type(value) is str and value in self._added:
            return self._added[value]
        if self._places and id(value) in self._places and not _is_standard(value):
            return self._places[id(value)]
        return None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:
            rest = marshal.dumps(value.replace(co_consts=(), co_names=()))
            return _code, (rest, value.co_consts, value.co_names)
        if frames.only_takes_a_null(value):
            # It becomes `tuple`, whose call does as little.
            return type, ((),)
        if kind is ModuleType and _is_standard(value):
            return importlib.import_module, (value.__name__,)
        is_named = isinstance(value, type | FunctionType | BuiltinFunctionType | enum.Enum)
        # In the head, a class or an enum is a key that a guard looks up, and nothing of it is run.
        if kind in _VALUES or _is_standard(value if is_named else kind):
            if not isinstance(value, torch.Tensor | torch.nn.Module):
                return NotImplemented
        elif is_named and self._places is None:
            return NotImplemented
        raise NotStorable(
            f"it holds a {kind.__name__} that another process could not find", Cure.MoveOut
        )


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, added: Sequence[str], named: Named) -> None:
        super().__init__(io.BytesIO(content))
        self._added, self._named = added, named

    def persistent_load(self, key: Any) -> Any:
        return self._added[key] if type(key) is int else self._named.at(key)

    def find_class(self, module: str, name: str) -> Any:
        if module not in sys.modules and not _is_standard_package(module):
            raise Mismatch(f"it names {module}, which is not loaded yet", 2)
        return super().find_class(module, name)


def _is_standard(value: Any) -> bool:
    """Whether a class, function or module has the same meaning under its name in every process."""
    if not isinstance(value, type | FunctionType | BuiltinFunctionType | ModuleType | enum.Enum):
        return False
    name = value.__name__ if type(value) is ModuleType else getattr(value, "__module__", None)
    return _is_standard_package(str(name))


def _is_standard_package(module: str) -> bool:
    package = module.partition(".")[0]
    return package in ("torch", "shapewise") or package in sys.stdlib_module_names


def _code(rest: bytes, constants: tuple[Any, ...], names: tuple[str, ...]) -> Any:
    return marshal.loads(rest).replace(co_consts=constants, co_names=names)


class Draft:
    """A frame but for its graph's code, which a worker may still be building."""

    def __init__(
        self,
        program: Program,
        head: Head,
        body: Body,
        outline: Outline,
        added: Sequence[str],
        named: Named,
        addresses: Set[int],
    ) -> None:
        """`added` are the names of the globals that Dynamo added."""
        self._program, self._added, self._addresses = program, added, addresses
        self._parts = (
            self._dump(head, None),
            self._dump(body, named.places()),
            pickle.dumps(outline),
        )

    def finish(self, graph: GraphCode | None, guards: list[str]) -> tuple[str, bytes]:
        """Its slot and its content. `guards` are those on sizes that Dynamo has not seen."""
        if any(name in guard for name in self._added for guard in guards):
            raise NotStorable("a guard on its shapes names an object by its address")
        built = self._dump((graph, guards), None)
        slot = long_digest([self._program.identity(), self._parts[0].hex(), built.hex()])
        return slot, pickle.dumps((self._program, self._added, built, *self._parts))

    def _dump(self, value: Any, places: Mapping[int, str] | None) -> bytes:
        pickler = _Pickler(self._added, places, self._addresses)
        try:
            pickler.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise NotStorable("it holds an object that another process could not find") from error
        return pickler.file.getvalue()


class Packed:
    """Each one of these gives the added globals names of its own."""

    def __init__(self, content: bytes) -> None:
        self.program: Program
        self.program, added, self._built, *parts = pickle.loads(content)
        self._head, self._body, self._outline = parts
        self._names = [installing.fresh_name(name) for name in added]

    def head(self) -> Head:
        head: Head = self._read(self._head, Named())
        graph, guards = self._read(self._built, Named())
        head.conditions.guards.on_shapes.extend(guards)
        return head._replace(graph=graph)

    def body(self, named: Named) -> Body:
        return self._read(self._body, named)  # type: ignore[no-any-return]

    def outline(self) -> Outline:
        return pickle.loads(self._outline)  # type: ignore[no-any-return]

    def _read(self, content: bytes, named: Named) -> Any:
        return _Unpickler(content, self._names, named).load()
