"""Runs small generated programs, each in one or more states of the one thing that it depends on.

    python seeded_changes.py SEED FIRST LAST before|same|all|changed [NAME...]

`before` and `same` run each program in its first state, and `all` in every state. `changed` runs
the others, and saves time by ending a case at a miss. It prints what came of stored code in each
case. A program's text is the same in all states.
"""

import contextlib
import importlib.util
import json
import random
import sys
import textwrap
import warnings
from pathlib import Path
from unittest import mock

import torch._dynamo
from seeded_subjects import SUBJECTS

from shapewise.torch._features.stored_code import StoredCode
from shapewise.torch._model.compilation import Compilation

HEAD = """import abc, builtins, collections, contextlib, contextvars, dataclasses, enum, functools
import inspect, logging, os, re, threading, types, typing, weakref, torch
from torch.utils import _pytree as pytree
"""
# How the traced code gets at `it`, as text that defines `find(given)`. Dynamo has no source for
# what it reaches through an object that the traced code has made, or through an enum's lookup.
ROUTES = {
    "global": "def find(given): return it",
    "argument": "def find(given): return given",
    "closure": "find = (lambda kept: lambda given: kept)(it)",
    "default": "def find(given, kept=it): return kept",
    "container": "BOX = {'a': [it]}\ndef find(given): return BOX['a'][0]",
    "layer": "NET = torch.nn.Identity()\nvars(NET)['kept'] = it\ndef find(given): return NET.kept",
    "made": "class Made: kept = (it,)\ndef find(given): return Made().kept[0]",
    "method": """
        class Made:
            def find(self, kept=(it,)): return kept[0]
        def find(given): return Made().find()
    """,
    "member": """
        class Route(enum.Enum): A = 1
        Route.A.kept = (it,)
        def find(given): return Route(1).kept[0]
    """,
}
# The graphs only take views, so that nothing has to be built.
CALLERS = {
    "function": "def run(x, given): return x[: read(find(given))]",
    "no_grad": "@torch.no_grad()\ndef run(x, given): return x[: read(find(given))]",
    "module": """
        class Run(torch.nn.Module):
            def forward(self, x, given): return x[: read(find(given))]
        run = Run()
    """,
    "after_a_break": """
        def run(x, given):
            torch._dynamo.graph_break()
            return x[: read(find(given))]
    """,
}
# For each kind of condition: a subject whose change only that kind catches, and how to remove it.
STORED_CODE = "shapewise.torch._features.stored_code"
REMOVED = {
    "attribute_of_module_0": (f"{STORED_CODE}._answers._find", lambda *_: None),
    "order_of_dict_2": (f"{STORED_CODE}._conditions.Facts._keys", lambda *_: []),
    "type_registered_0": (f"{STORED_CODE}._questions._of_types", lambda *_: []),
    "enum_lookup_3": (f"{STORED_CODE}._answers.of_result", lambda *_: []),
    "storage_4": ("shapewise.torch._pytorch.inputs.facts", lambda *_: []),
}


def programs(seed, first, last):
    """Each one's name, text and states. The subjects take turns, in the seed's order."""
    subjects = random.Random(seed).sample(SUBJECTS, len(SUBJECTS))
    for number in range(first, last):
        draw, subject = random.Random(f"{seed} {number}"), subjects[number % len(subjects)]
        route, caller = draw.choice(list(ROUTES)), draw.choice(list(CALLERS))
        name = f"{subject.name}_by_{route}_in_{caller}_{number}"
        yield name, text_of(subject, route, caller), draw.sample(range(4), 4)


def text_of(subject, route, caller):
    reading = f"def read(it):\n{textwrap.indent(subject.reading, '    ')}"
    parts = (textwrap.dedent(it) for it in (ROUTES[route], CALLERS[caller]))
    return "\n".join([HEAD, subject.making, reading, *parts, ""])


class Missed(BaseException):
    pass


def tracing_only_to_check(feature, tracing=StoredCode.tracing):
    if feature._lookup.suspect is None:
        raise Missed(feature._lookup.miss)
    return tracing(feature)


def run(name, text, state):
    """The result, and what came of each frame's stored code."""
    path = Path("generated", f"{name}.py").absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.S, events, commit = state, [], Compilation.commit

    def noting(this, result):
        events.extend((str(it).rpartition(".")[2], reason) for it, reason, _ in this.code_events)
        commit(this, result)

    spec.loader.exec_module(module)
    with mock.patch.object(Compilation, "commit", noting):
        try:
            result = len(torch.compile(module.run)(torch.ones(32), module.it))
        except Missed as miss:
            result = events.append(("Missed", str(miss)))
        except Exception as error:
            result = f"{type(error).__name__}: {error}"[:200]
    del sys.modules[name]
    torch.set_autocast_dtype("cpu", torch.bfloat16)
    # Dynamo remembers the module by its name, and programs share the frames of its wrappers.
    for wrappers in (torch._dynamo.external_utils, torch.utils._contextlib):
        vars(wrappers).pop(f"__import_{name}", None)
    torch._dynamo.reset_code_caches()
    torch._dynamo.symbolic_convert._import_module.cache_clear()
    return {"name": name, "state": state, "result": result, "events": events}


def main(seed, first, last, part, *names):
    warnings.simplefilter("ignore")
    cases, chosen = [], {"all": slice(4), "changed": slice(1, 4)}.get(part, slice(1))
    if part == "changed":
        StoredCode.tracing = tracing_only_to_check
    for name, text, states in programs(int(seed), int(first), int(last)):
        if not names or any(it in name for it in names):
            for state in states[chosen]:
                cases.append(run(name, text, state) | {"is_changed": state != states[0]})
    removed = []
    for subject in SUBJECTS if part in ("before", "all") and first == "0" else ():
        if subject.name in REMOVED:
            target, replacement = REMOVED[subject.name]
            state = 0 if part == "before" else 2 if subject.name == "storage_4" else 1
            with contextlib.ExitStack() as stack:
                stack.enter_context(mock.patch(target, replacement))
                text = text_of(subject, "global", "function")
                removed.append(run(f"{subject.name}_with_a_gap", text, state))
    print(json.dumps({"cases": cases, "removed": removed}))


if __name__ == "__main__":
    main(*sys.argv[1:])
