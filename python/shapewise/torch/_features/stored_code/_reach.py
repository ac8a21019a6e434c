"""Describes code of the program's that the compiler runs, with all that the code can read.

A pass, a decomposition or a lowering is not traced, so nothing records what it has read. This
follows its closure, the globals that it names and their attributes. Where the trail leaves the
process, as to a file or the environment, the description says so. So it does where the program's
own code uses a part of Python or of PyTorch that is not listed.
"""

import enum
import logging
import secrets
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Set
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.utils._config_module

from ..._fingerprint import long_digest
from ..._pytorch import (
    layers,
    ranks,
    state,
    tables,
    triton_kernels,
    untraced,
)
from ..._pytorch.declarations import Hidden
from . import _additions, _data, _listed, _parts
from ._ambient import Mentions
from ._authors import KNOWN, Author, Trust, is_of_program, module_of
from ._classes import Classes
from ._functions import Functions
from ._kinds import (
    WRAPPERS,
    can_change,
    fields_of_wrapper,
    has_native_state,
    has_slots,
    has_uuid,
    is_annotation,
    is_native_enum,
    is_plain,
    members_of,
    own,
    parts_of_annotation,
    slots,
    text_of,
    text_of_uuid,
)
from ._named_operators import NamedOperators
from ._reasons import NotStorable

_MOST_VALUES = 50_000


class Reach(NamedTuple):
    digest: str
    # The first thing that the code can read and the digest does not cover.
    unknown: Hidden | None = None
    has_programs_code: bool = False
    # The families of the operators whose rules it covers.
    operators: Set[Any] = frozenset()

    def of_packages(self, reached: Hidden) -> "Reach":
        """For a place from which code gets to more than a walk finds, so that only a package's
        version can stand for it."""
        return self._replace(unknown=reached) if self.has_programs_code else self

    def whole(self, subject: str) -> str:
        """The digest, if it covers all that `subject` can read."""
        if self.unknown:
            reason = f"{subject} can read {self.unknown.what}, which no key covers"
            raise NotStorable(reason, self.unknown.cure)
        return self.digest


def of(
    value: Any,
    *,
    enters_packages: bool = True,
    differentiates: bool = False,
    sampled: Collection[Any] = (),
    author: Author = Author.RELEASE,
) -> Reach:
    """A package's version stands for its code, and `enters_packages` follows that code to the
    settings and tables that it reads. `differentiates` is for code that runs before autograd, so
    that the gradients of the operators that it names are compiled in. `sampled` are an operator
    that the caller has run and those that it has reached, and `author` is that of the code which is
    handed the value."""
    return _Walk(_Terms(enters_packages, differentiates, sampled)).reach(value, author)


def trusting_packages(value: Any, author: Author = Author.RELEASE) -> Reach:
    """It has what a package's code names, but only the program's code can make it unknown."""
    own, deep = (of(value, enters_packages=it, author=author) for it in (False, True))
    return own._replace(digest=own.digest + deep.digest)


def of_own_state(value: Any) -> str:
    """Without the modes and settings that it asks for, which a compile enters and leaves."""
    return _Walk(_Terms(differentiates=True, asks_the_process=False)).reach(value).digest


def roughly(value: Any) -> Reach:
    """For code that seldom bears on a graph, and so may not keep one from being stored."""
    walk = _Walk(_Terms(enters_packages=False, is_thorough=False))
    return walk.reach(value)._replace(unknown=None, operators=frozenset())


def of_added(value: Any, *, is_pass: bool, differentiates: bool, trusts_uuids: bool) -> Reach:
    """A pass can compute on real tensors, and read all that a graph's nodes have noted. If a
    `uuid()` is trusted, its owner does not count as the program's code."""
    terms = _Terms(differentiates=differentiates, trusts_uuids=trusts_uuids)
    reach = (walk := _Walk(terms._replace(has_real_tensors=is_pass))).reach(value)
    return reach._replace(unknown=reach.unknown or walk.beyond_the_graph()) if is_pass else reach


class _Terms(NamedTuple):
    enters_packages: bool = True
    differentiates: bool = False
    sampled: Collection[Any] = ()
    # Whether the walk looks for what the program has put on objects that its code does not name.
    is_thorough: bool = True
    # A `uuid()` answers for a pass where the compiler runs it, and not where other code reads it.
    trusts_uuids: bool = False
    # Whether it has started at a pass that has one.
    is_within_uuid: bool = False
    # Whether the program's code runs outside fake mode, and so can run an operator's body.
    has_real_tensors: bool = False
    asks_the_process: bool = True


class _Walk:
    def __init__(self, terms: _Terms) -> None:
        self._terms = terms
        self._trust = Trust(terms.enters_packages)
        self.parts: list[str] = []
        # By its address, and whether the program's code has led to it: each object with its place.
        self._seen: dict[tuple[int, bool], tuple[int, Any]] = {}
        self._mentions, self._additions = Mentions(), _additions.Search()
        self._functions = Functions(self._trust, self._mentions, self._additions)
        self._classes = Classes(self._trust, self._additions)
        self._operators = NamedOperators(self._trust, terms.differentiates, terms.sampled)
        # The modules outside Python and PyTorch, each with the attributes that have been followed.
        self._modules: list[tuple[ModuleType, set[str]]] = []
        # The values that are described apart from their addresses.
        self._copies: list[Any] = []

    def reach(self, value: Any, author: Author = Author.RELEASE) -> Reach:
        try:
            return self._reach(value, author)
        except RecursionError:
            # Not every caller asks what is unknown, so the digest must fit nothing.
            return Reach(secrets.token_hex(16), Hidden("objects that are nested too deeply"))

    def _reach(self, value: Any, author: Author = Author.RELEASE) -> Reach:
        self._trust.author = author
        self.visit(value)
        self.finish()
        # What is stored where nothing was left out does not fit where something is.
        is_whole = self._trust.unknown is None
        digest = long_digest([*self.parts, str(is_whole)])
        trust = self._trust
        return Reach(digest, trust.unknown, trust.has_met_program, self._operators.families)

    def _another(self, **changes: Any) -> "_Walk":
        return _Walk(self._terms._replace(has_real_tensors=False, **changes))

    def beyond_the_graph(self) -> Hidden | None:
        what = self._mentions.beyond_the_graph()
        return Hidden(what) if what else None

    def finish(self) -> None:
        """A package's module can be handed on, so any function that was met may look into it."""
        is_done = False
        while not is_done:
            is_done = True
            for module, followed in self._modules:
                members = _members_of(module, self._mentions.names)
                for name in sorted(members.keys() - followed):
                    is_done, value = False, members[name]
                    followed.add(name)
                    # An installed package's version stands for its code, but not for its settings.
                    if self._trust.enters(module) or not callable(value):
                        is_module = issubclass(type(value), ModuleType)
                        author = Author.PACKAGE if is_module else self._trust.author_of(module)
                        with self._trust.within(author):
                            self._visit_all([name, value])
            self._trust.author = Author.RELEASE
            looked_up = self._mentions.looked_up
            for name, value in self._additions.unseen(looked_up, self._terms.is_thorough):
                is_done = False
                with self._trust.within(Author.PROGRAM):
                    self._visit_all([name, value])
            for operator in state.custom_operators_among(self._mentions.names):
                is_programs = operator.__name__ in self._mentions.programs
                with self._trust.within(Author.RELEASE if is_programs else Author.PACKAGE):
                    is_new = (id(operator), False) not in self._seen
                    is_done &= not is_new
                    self._visit_all([operator] * is_new)
        bodies = self._operators.bodies
        is_real = self._terms.has_real_tensors and self._trust.has_met_program
        if bodies and (is_real or self._mentions.makes_constants()):
            self._trust.leaves_out(Hidden.kernel(f"{bodies[0]} gives for real tensors"))
        met = [it for _, it in self._seen.values()]
        has_logger = any(issubclass(type(it), logging.Logger) for it in met)
        for what in self._mentions.unlisted(has_logger=has_logger):
            self._trust.leaves_out(what)
        if any((id(it), True) in self._seen for it in self._functions.logs):
            self._trust.leaves_out("what it has added to a log")
        if self._mentions.programs:
            self.parts += _parts.registrations_among(met)
        if self._mentions.asks_for_identity():
            firsts: dict[int, int] = {}
            self.parts.append(repr([firsts.setdefault(id(it), len(firsts)) for it in self._copies]))
        has_lookups = any("__getattr__" in vars(it) for it, _ in self._modules)
        self.parts += self._mentions.answers(has_lookups) if self._terms.asks_the_process else ()

    def visit(self, value: Any) -> None:
        kind, key = type(value), (id(value), self._trust.is_within_program)
        if key[1] and (kind is tuple or is_plain(value)):
            self._copies.append(value)
        if is_plain(value):
            self._mentions.names.update([value] if kind is str else ())
            self._mentions.texts.update(value.split(".") if kind is str and key[1] else ())
            self.parts.append(text_of(value))
        elif key in self._seen and kind is not tuple:
            self.parts.append(f"#{self._seen[key][0]}")
        elif len(self.parts) > _MOST_VALUES:
            self._trust.leaves_out("too many objects")
        else:
            if kind is not tuple:
                self._seen[key] = len(self._seen), value
            # The other description of it may be less strict.
            self.parts.append(f"({self._seen.get((key[0], not key[1]), [''])[0]}")
            self._visit_all(self._contents(value))
            self.parts.append(")")

    def _visit_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self.visit(value)

    def _contents(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        is_run_as_pass = self._terms.trusts_uuids and not self._trust.is_within_program
        if is_run_as_pass and has_uuid(kind) and (uuid := value.uuid()):
            # Such a pass says for itself what else it depends on, so nothing in it is refused.
            inner = self._another(trusts_uuids=False, is_within_uuid=True)
            is_programs = is_of_program(module_of(kind))
            yield inner._reach(value).digest if is_programs else text_of_uuid(uuid)
            # That does not speak for the rules of the operators that it names.
            has_met_program = self._trust.has_met_program
            yield from inner._operators.rules
            self._operators.families |= inner._operators.families
            self._trust.has_met_program = has_met_program
            return
        if self._trust.is_within_program and not issubclass(kind, ModuleType | type):
            self._additions.holders += [value] if kind.__dictoffset__ else []
            self._additions.holders += filter(can_change, kind.__mro__)
        if self._trust.is_within_program and _is_code_of_others(value):
            self._mentions.called.update(value.__name__.split("."))
        if self._trust.is_within_program and _parts.is_method_of_others(value):
            self._mentions.attributes.add(value.__name__)
        if kind is FunctionType:
            yield from self._functions.contents(value)
        elif issubclass(kind, ModuleType):
            yield from self._module(value)
        elif issubclass(kind, type):
            yield from self._classes.contents(value)
        elif kind is dict and (title := tables.title_of(value)):
            yield title
        elif kind is Hidden:
            self._trust.leaves_out(value)
        elif kind in WRAPPERS:
            yield from self._functions.wrapper(value)
        elif state.is_operator(operator := state.operator_of(value) or value):
            yield str(operator)
            yield from self._operators.contents(operator)
        elif is_annotation(value):
            yield str(value)
            yield from parts_of_annotation(value) if self._trust.is_within_program else ()
        elif triton_kernels.is_kernel(value):
            yield kind
            yield from triton_kernels.parts_of(value)
        elif issubclass(kind, logging.Logger):
            added = own(value).keys() - vars(logging.root).keys() - {"manager"}
            yield from (value.name, {name: own(value)[name] for name in sorted(added)})
        elif kind is types.BuiltinFunctionType:
            yield from self._functions.native(value)
        elif issubclass(kind, enum.Enum) or is_native_enum(kind):
            yield from self._classes.member(value)
        elif ranks.is_group(value) or ranks.is_mesh(value):
            yield ranks.facts(value)
        elif issubclass(kind, torch.Tensor):
            yield from [Hidden("a tensor")] if self._trust.is_within_program else ()
            yield from _data.of_tensor(value)
        else:
            with self._trust.within(
                Author.PROGRAM if is_of_program(module_of(kind)) else self._trust.author
            ):
                yield from self._instance(value)
        # Whatever else it is, it has the methods that the program has given its class.
        yield from (it for it in kind.__mro__ if is_of_program(module_of(it)))

    def _module(self, module: ModuleType) -> Iterator[Any]:
        if self._trust.is_within_program and not untraced.has_only_operators(module):
            self._trust.leaves_out(f"any attribute of {module.__name__}")
        if not is_of_program(module):
            yield self._trust.version_of(module.__name__, is_whole=True)
        if module.__name__.startswith("torch.ops"):
            self._mentions.names.update(module.__name__.split("."))
        if module.__name__.partition(".")[0] not in (*KNOWN, *sys.stdlib_module_names):
            self._modules.append((module, set()))

    def _instance(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if has_uuid(kind):
            yield text_of_uuid(uuid := value.uuid())
            if self._terms.is_within_uuid and uuid and not is_of_program(module_of(kind)):
                return
        yield kind
        package = kind.__module__.partition(".")[0].lstrip("_")
        yield from (*slots(value), *fields_of_wrapper(value))
        is_set = issubclass(kind, set | frozenset)
        if is_set and not all(map(_data.hashes_alike, members_of(value))):
            yield from self._unordered(members_of(value))
        elif _data.is_data(value):
            yield from _data.of(value)
        elif self._trust.is_within_program and has_native_state(value):
            self._trust.leaves_out(f"a {kind.__name__}")
        elif not (has_slots(kind) or kind.__dictoffset__ or own(value) or kind is object):
            if kind.__name__.endswith("_descriptor"):
                owner = getattr(value, "__objclass__", object)
                yield from (value.__qualname__, *[owner] * is_of_program(module_of(owner)))
            else:
                self._trust.lacks(f"a {kind.__name__}")
        is_pythons = package in sys.stdlib_module_names and not is_of_program(module_of(kind))
        if package in (*_listed.PURE, "threading") or not is_pythons:
            yield own(value) or None

    def _unordered(self, members: Iterable[Any]) -> Iterator[Any]:
        """The order of such a set differs between processes."""
        reaches = ((self._another()._reach(it, self._trust.author), it) for it in members)
        for reach, member in sorted(reaches, key=lambda it: it[0].digest):
            # Only this walk can tell a member from a like object that it meets elsewhere.
            yield member if self._trust.is_within_program else reach.digest
            if reach.unknown:
                self._trust.leaves_out(reach.unknown)


def _is_code_of_others(value: Any) -> bool:
    is_named = type(value) in (FunctionType, types.BuiltinFunctionType, type)
    is_own = is_named and not (layers.is_added(value) or value.__name__.startswith("__"))
    return is_own or state.is_operator(value)


def _members_of(module: ModuleType, names: set[str]) -> dict[str, Any]:
    """Those that have one of the names, and what answers for the others."""
    members = vars(module)
    found = {it: members[it] for it in (*names & members.keys(), "__getattr__") if it in members}
    if isinstance(module, torch.utils._config_module.ConfigModule):
        found |= {it: getattr(module, it, None) for it in names & module._config.keys()}
    return found
