"""The notes that are taken of one trace. For the releases that store frames."""

import dataclasses
import enum
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch._dynamo import variables
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._guards import Source, TracingContext

from ..._native import Cure
from . import optimizers, origins
from .constants import Constants
from .frames import Check
from .modes import Modes
from .operators import Layout

NOTHING: Any = object()
#: Those of one of Dynamo's functions, as an observer gets them.
Locals = Mapping[str, Any]
# The fields in which a variable has the real object that it stands for.
_FIELDS = ("value", "fn", "fn_cls", "wrapper_obj", "descriptor", "cv_obj")
_LASTING = (
    type,
    FunctionType,
    ModuleType,
    enum.Enum,
    functools.partial,
    torch.nn.Module,
    torch._ops.OperatorBase,
    torch._ops.OpOverloadPacket,
)
_KNOWN_CONTEXTS = re.compile("GradMode|AutocastMode|InferenceMode|NullContext|Profiler")
_OF_SIZES = re.compile(
    "size|shape|numel|nelement|stride|nbytes|__len__|contiguous|tolist|split|chunk|unbind|squeeze"
)


class Call(NamedTuple):
    """Code of the user's that the tracer ran in place of tracing it."""

    # A function, or the code and free variables of one.
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # `NOTHING` if it raised.
    result: Any
    where: str
    modes: Modes


class Held(NamedTuple):
    """A real object that a variable stood for."""

    value: Any
    source: Source | None
    is_new: bool


class Glance(NamedTuple):
    """Enough of a value to tell that it has been replaced, or has grown."""

    kind: type
    # Its text, its length, or its address if every read gives the same object.
    mark: object

    @classmethod
    def at(cls, value: Any) -> "Glance":
        kind = type(value)
        if kind in (bool, int, float, complex, str, bytes, range, torch.dtype, torch.device):
            return cls(kind, value if value == value else None)
        if kind is BuiltinFunctionType:
            return cls(kind, value.__qualname__)
        if issubclass(kind, _LASTING):
            return cls(kind, id(value))
        container = next((it for it in (dict, list, set, tuple) if issubclass(kind, it)), None)
        return cls(kind, container and container.__len__(value))


@dataclasses.dataclass
class Trace:
    # Called with the translator and a module's name, before the traced code first imports that.
    before_import: Callable[["Trace", Any, str], None]
    # Called with the translator and the error, before Dynamo clears a trace that has raised.
    take_end: "weakref.WeakMethod[Callable[[Any, BaseException], None]]"
    constants: Constants
    # Called with a subclass of tensors, a custom operator or one of its kernels before that runs,
    # and with each input of such a subclass.
    before_untraced: Callable[[Any], None]
    # The first thing that it did that keeps the frame from being stored.
    refusal: tuple[str, Cure] | None = None
    # Each source in the order in which it was met, and whether its value may have been compiled in.
    read: dict[Source, bool] = dataclasses.field(default_factory=dict)
    # Those that the traced code got, and may never have used.
    present: dict[Source, None] = dataclasses.field(default_factory=dict)
    first_seen: dict[Source, Glance] = dataclasses.field(default_factory=dict)
    # The guards that Dynamo has left out because they are on a part of Python's library.
    left_out: list[Any] = dataclasses.field(default_factory=list)
    # What it has gone by, and has set no guard for.
    implied: list[tuple[Source, Check]] = dataclasses.field(default_factory=list)
    variables: list[Any] = dataclasses.field(default_factory=list)
    # Each dict that was asked for a key with no guard, and a constant key or `NOTHING`.
    absent: list[tuple[Source, Any]] = dataclasses.field(default_factory=list)
    # The custom operators that were run on fake tensors, even if that failed, and in what modes.
    operators: dict[Any, dict[Modes, None]] = dataclasses.field(default_factory=dict)
    # For each node that calls one: its tensors as they were then, by their addresses.
    operands: dict[Any, dict[int, Layout]] = dataclasses.field(default_factory=dict)
    # By address: each object that was asked for attributes, with their names.
    asked: dict[int, tuple[Any, set[str]]] = dataclasses.field(default_factory=dict)
    asked_of_tensors: dict[Source | None, set[str]] = dataclasses.field(default_factory=dict)
    # The same where the variable keeps no real object, as that of a dict or a partial does not.
    asked_of_others: dict[Source, set[str]] = dataclasses.field(default_factory=dict)
    # The attributes that an object lacked when it was first asked for them.
    lacked: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    asked_of_torch: set[str] = dataclasses.field(default_factory=set)
    # Every name that was looked up, in whatever, and those of globals that were not found.
    names: set[str] = dataclasses.field(default_factory=set)
    unbound: set[str] = dataclasses.field(default_factory=set)
    # The callables that were looked up in the tracer's tables of rules.
    ruled: dict[int, Any] = dataclasses.field(default_factory=dict)
    # The objects whose attributes were listed.
    listed: dict[int, Any] = dataclasses.field(default_factory=dict)
    # The objects that the tracer has rules of its own for, and reads with no source.
    special: dict[int, Any] = dataclasses.field(default_factory=dict)
    # Each object or `NOTHING`, its class, and a class that decides for itself what belongs to it.
    type_tests: list[tuple[Any, Any, Any]] = dataclasses.field(default_factory=list)
    # The pairs of such classes that the tracer has tested for its own ends.
    own_tests: dict[tuple[int, int], tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    calls: list[Call] = dataclasses.field(default_factory=list)
    # The calls whose results were compiled in whole, and those that read the state of PyTorch.
    folded: list[Call] = dataclasses.field(default_factory=list)
    readings: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = dataclasses.field(
        default_factory=list
    )
    # The objects that the tracer compared or hashed with a method that is written in C.
    compared: list[Any] = dataclasses.field(default_factory=list)
    # The `import` statements, each as its module and the names that it takes.
    statements: dict[tuple[str, Any], None] = dataclasses.field(default_factory=dict)
    # Every function that it began to inline, in any try and however that ended.
    inlined: dict[int, CodeType] = dataclasses.field(default_factory=dict)
    # The cells of the frame's own closure.
    cells: tuple[Any, ...] = ()
    # The functions and objects that it has handed to AOTAutograd, as a checkpoint's policy.
    handed_on: list[Any] = dataclasses.field(default_factory=list)
    imported: set[str] = dataclasses.field(default_factory=set)
    # The modules and tensors whose addresses the tracer marked as static.
    marked: dict[Source, None] = dataclasses.field(default_factory=dict)
    # The arguments that give the code after a graph break, by the name of its global.
    resumes: dict[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    last_lookup: tuple[Any, ...] = ()
    # The answers of `id` and `hash`.
    addresses: set[int] = dataclasses.field(default_factory=set)
    # The program's sets that were read, and the constants of each set that was gone through.
    sets: list[Any] = dataclasses.field(default_factory=list)
    iterated: list[list[Any]] = dataclasses.field(default_factory=list)
    # The optimizers whose weights it marked, each with the calls that made its state.
    optimizers: "dict[Source, list[optimizers.Start]]" = dataclasses.field(default_factory=dict)
    # The addresses of those whose state the program's own code has read.
    states_read: set[int] = dataclasses.field(default_factory=set)
    # As Python's text, the operations on symbols that raise for some values.
    computations: dict[str, None] = dataclasses.field(default_factory=dict)
    goes_by_hashes: bool = False
    has_computed: bool = False
    has_caught: bool = False

    def refuse(self, act: str) -> None:
        self.refuse_as(f"it {act}{where()}", Cure.MoveOut)

    def refuse_as(self, reason: str, cure: Cure) -> None:
        self.refusal = self.refusal or (reason, cure)

    def ask(self, value: Any, name: str) -> None:
        if name not in (names := self.asked.setdefault(id(value), (value, set()))[1]):
            names.add(name)
            self.lacked += [(value, name)] if lacks(value, name) else []

    def is_in_known_modes(self) -> bool:
        """Whether `Modes` stands for all that the contexts which were made so far can turn on."""
        kinds = {type(it) for it in self.variables}
        contexts = (
            it for it in kinds if issubclass(it, variables.ctx_manager.ContextWrappingVariable)
        )
        return all(_KNOWN_CONTEXTS.match(it.__name__) for it in contexts)

    def kernels(self) -> list[Any]:
        return [it.kernel for it in self.variables if type(it).__name__ == "TritonKernelVariable"]

    def rebuilt_dicts(self) -> Iterator[tuple[Source, Any]]:
        """The code empties each and fills it again, and so depends on every key."""
        for it in self.variables:
            is_changed = getattr(it.mutation_type, "is_modified", False) and it.source is not None
            is_dict = issubclass(type(it), variables.ConstDictVariable)
            if is_changed and is_dict and it.should_reconstruct_all:
                yield it.source, NOTHING

    def has_read_sizes(self) -> bool:
        names = self.asked_of_torch.union(*self.asked_of_tensors.values())
        return any(map(_OF_SIZES.search, names)) or self.may_have_caught_an_operation()

    def may_have_caught_an_operation(self) -> bool:
        """One can raise for its inputs' sizes or offsets."""
        return self.has_computed and self.has_caught

    def held(self) -> Iterator[Held]:
        for variable in self.variables:
            if (value := real(variable)) is not NOTHING:
                fields = vars(variable)
                kind = type(fields.get("mutation_type"))
                is_new = issubclass(kind, AttributeMutationNew | ValueMutationNew)
                yield Held(value, fields.get("source"), is_new)


def lacks(value: Any, name: str) -> bool:
    """For certain: a `__getattr__` may make an attribute when it is asked, and so may PyTorch."""
    if issubclass(type(value), ModuleType):
        own = object.__getattribute__(value, "__dict__")
        if "__getattr__" in own or str(own.get("__name__")).startswith("torch"):
            return False
    hook = inspect.getattr_static(type(value), "__getattr__", torch.nn.Module.__getattr__)
    is_plain = hook is torch.nn.Module.__getattr__ and "dynamo" not in name
    return is_plain and inspect.getattr_static(value, name, NOTHING) is NOTHING


def where() -> str:
    """The line of the user's that is being traced."""
    stack = TracingContext.extract_stack() if TracingContext.try_get() else []
    lines = [it for it in stack if not origins.is_of_releases(it.filename)] or stack
    return f", at {lines[-1].filename}:{lines[-1].lineno}" if lines else ""


def is_in_programs_code() -> bool:
    """Or in a package's, as against Python's and PyTorch's."""
    stack = TracingContext.extract_stack()
    return bool(stack) and not origins.is_of_releases(stack[-1].filename)


def source_of(variable: Any) -> Source | None:
    """Without building a lazy one."""
    fields = vars(realized(variable))
    return vars(fields["_cache"]).get("source") if "_cache" in fields else fields.get("source")


def real(variable: Any) -> Any:
    """The object that a variable stands for, or `NOTHING`."""
    if not issubclass(type(variable), variables.VariableTracker):
        return NOTHING
    fields = vars(realized(variable))
    for name in _FIELDS:
        if name in fields and not issubclass(type(fields[name]), variables.VariableTracker):
            return fields[name]
    return NOTHING


def is_literal(value: Any) -> bool:
    """Whether the tracer takes it as a constant, which needs no source."""
    return bool(variables.ConstantVariable.is_literal(value))


def realized(variable: Any) -> Any:
    is_lazy = issubclass(type(variable), variables.LazyVariableTracker)
    return variable.unwrap() if is_lazy else variable
