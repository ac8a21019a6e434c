"""`--verify-code`: compares the frame that would have been loaded with a trace of the same call.

It looks only at what tracing gave, and never at the conditions, so a gap in them cannot hide here.
"""

import dis
import itertools
import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch

from ...._native import CodeEvent
from ..._model import sites
from ..._model.compilation import Compilation
from ..._pytorch import backend, frames
from ._kinds import is_plain

# Dynamo numbers the names that it makes, and puts addresses and lines in some.
_SERIAL = re.compile(
    r"\b(__compiled_fn|__resume_at|__builtins_dict_|___unnamed_scope|torch_dynamo_resume_in|tmp"
    r"|graph_out|__comprehension)_\w*|_\d{9,}\w*|(?<=\bat )0x[0-9a-f]+"
)
_SYMBOL = re.compile(r"\b(?:s|u|zf|zuf)\d+\b")
_FILLERS = {"NOP", "EXTENDED_ARG"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_MOST_SHOWN = 160
_OUTCOME = "outcome"


class Outline(NamedTuple):
    """A compiled frame as lines of text that are the same in every process."""

    parts: dict[str, list[str]]
    # For each input that could be a symbol: which of its sizes are, and which of those are equal.
    symbols: dict[str, list[str]]
    # What the profile said of each. The checker's trace is told the same, to get the same symbols.
    answers: dict[str, tuple[Any, Any, Any]]

    @classmethod
    def of(
        cls,
        this: Compilation,
        traced: frames.Traced,
        code: CodeType,
        graph: list[str],
        resumes: Mapping[str, tuple[Any, ...]],
    ) -> "Outline":
        symbols: dict[str, list[str]] = {name: [] for name in this.trace.inputs}
        for symbol in this.symbols or ():
            symbols.setdefault(symbol.source, []).append(str(symbol.dimension))
        for name, sizes in traced.sizes.items():
            if _SYMBOL.search(sizes):
                symbols.setdefault(name, []).append(sizes)

        def unnumbered(line: str) -> str:
            for name in traced.installed:
                if name in line and not _SERIAL.search(name):
                    line = line.replace(name, re.sub(r"\d", "", name))
            return _SERIAL.sub(r"\1", line)

        guards = {
            unnumbered(f"{check.kind} {source.name}")
            for source, checks in traced.guards.checks.items()
            for check in checks
        }
        # The first two say in which function, and on which line.
        after = [_constant(resumes[it][2:]) for it in resumes if it in traced.installed]
        parts = {
            _OUTCOME: ["code"],
            "graph": graph,
            "bytecode": list(map(unnumbered, _instructions(code))),
            "code after a graph break": after,
            "guards": sorted(guards),
        }
        return cls(parts, symbols, this.trace.answers)

    @classmethod
    def of_skip(cls, skip: frames.Skip) -> "Outline":
        return cls({_OUTCOME: [f"no code, {skip.actions}, {skip.applies_to_code}"]}, {}, {})

    @classmethod
    def of_error(cls, name: str) -> "Outline":
        return cls({_OUTCOME: [name]}, {}, {})


def storage_lines(module: Any, writes: bool) -> Iterator[str]:
    """The backend builds other code for the same graph if these differ."""
    nodes = module.graph.find_nodes(op="placeholder")
    has_offsets, firsts = sites.reads_offsets(module), dict[int, str]()
    for node in nodes:
        if backend.is_plain_tensor(tensor := backend.example(node)):
            name = _SERIAL.sub(r"\1", backend.source_name(node) or node.name)
            first = firsts.setdefault(frames.storage_of(tensor), name)
            if writes and first != name:
                yield f"{name} shares its storage with {first}"
            offset = tensor.storage_offset()
            if (has_offsets or writes) and not isinstance(offset, torch.SymInt):
                yield f"{name} starts at {offset}"


def compare(stored: Outline, traced: Outline | None) -> tuple[CodeEvent, str]:
    if traced is None:
        return CodeEvent.Unverified, "its trace could not be read"
    if stored.parts == traced.parts:
        return CodeEvent.Verified, ""
    for name in sorted(stored.symbols.keys() & traced.symbols.keys()):
        if stored.symbols[name] != traced.symbols[name]:
            return CodeEvent.Unverified, f"other sizes of {name} are symbols now"
    part = next(it for it in stored.parts if stored.parts[it] != traced.parts[it])
    old, new = stored.parts[part], traced.parts[part]
    if part == "guards":
        old, new = sorted({*old} - {*new}), sorted({*new} - {*old})
    pair = next(it for it in itertools.zip_longest(old, new) if it[0] != it[1])
    before, now = ("nothing" if it is None else f"`{it[:_MOST_SHOWN]}`" for it in pair)
    return CodeEvent.Differed, f"in the {part} it has {before} where tracing gives {now}"


def _instructions(code: CodeType) -> Iterator[str]:
    for it in dis.get_instructions(code):
        if it.opname not in _FILLERS:
            argument = "" if it.opcode in _JUMPS else _constant(it.argval)
            yield f"{it.opname} {argument}"


def _constant(value: Any) -> str:
    kind = type(value)
    if is_plain(value):
        return hex(value) if kind is int and value.bit_length() > 64 else repr(value)
    if kind is CodeType:
        return f"code({'; '.join(_instructions(value))})"
    if kind in (tuple, list):
        return f"({', '.join(map(_constant, value))})"
    if kind is frozenset:
        return f"{{{', '.join(sorted(map(_constant, value)))}}}"
    if kind is slice:
        return _constant((value.start, value.stop, value.step))
    return str(getattr(value, "__qualname__", None) or getattr(value, "_name_", kind.__qualname__))
