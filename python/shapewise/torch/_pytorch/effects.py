"""Notices that a function of the program's changes something as the tracer runs it.

Checking would call it again, and then so would the trace that follows a miss.
"""

import contextlib
import dis
import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from . import layers, origins

_STORES = re.compile("(STORE|DELETE)_(GLOBAL|DEREF|ATTR|SUBSCR|SLICE)")
_FUNCTIONS_THAT_WRITE = re.compile(r"next|print|(set|del)(attr|item)|i(add|sub|mul|or|and|xor)")
# The other functions of these only compute.
_PLAIN_MODULES = re.compile(r"builtins|c?math|_operator|_abc|_functools|itertools|sys|torch\b.*")
_METHODS_THAT_READ = re.compile(
    r"get|keys|values|items|copy|index|count|mro|is\w+|\w*match|search|sub|split|findall|group\w*"
    r"|__(?!setattr|delattr|setitem|delitem|next)\w+__"
)
_NEVER_CHANGE = (str, bytes, int, float, tuple, frozenset, type(None))
_OF_THE_TRACER = {origins.TORCH + it for it in ("_guards.py", "_dynamo/symbolic_convert.py")}


def follow(call: FrameType, on_effect: Callable[[], None]) -> None:
    """Takes the place of the profile function until the call ends."""
    outer: Any = sys.getprofile()

    def hook(frame: FrameType, event: str, value: Any) -> None:
        if frame is call and event == "return":
            sys.setprofile(outer)
            outer(frame, event, value)
        elif _writes(frame, event, value):
            on_effect()

    hook(call, "call", None)
    sys.setprofile(hook)


@contextlib.contextmanager
def calls_to_the_tracer() -> Iterator[set[CodeType]]:
    """For a call that is made while nothing else has the profile function."""
    called, outer = set[CodeType](), sys.getprofile()

    def hook(frame: FrameType, event: str, value: Any) -> None:
        if frame.f_code.co_filename in _OF_THE_TRACER:
            called.add(frame.f_code)

    if outer is None:
        sys.setprofile(hook)
    try:
        yield called
    finally:
        if sys.getprofile() is hook:
            sys.setprofile(None)


def _writes(frame: FrameType, event: str, value: Any) -> bool:
    path = frame.f_code.co_filename
    if origins.is_of_releases(path):
        # A method of Python's, such as a counter's `update`, may write for its caller.
        caller = frame.f_back.f_code.co_filename if frame.f_back else path
        if path.startswith(origins.TORCH) or not layers.is_of_program(caller):
            return False
    return _stores(frame.f_code) if event == "call" else event == "c_call" and _may_write(value)


@functools.lru_cache(maxsize=256)
def _stores(code: CodeType) -> bool:
    """Other than to its own variables, or to an object that it is making."""
    own = {"STORE_ATTR"} if code.co_name in ("__init__", "__new__", "__post_init__") else set()
    steps = [*dis.get_instructions(code)]
    if layers.is_of_program(code.co_filename) and any(map(_is_in_place, steps)):
        return True
    stores = (it for it in steps if _STORES.fullmatch(it.opname))
    return any(it.opname not in own and it.argval not in code.co_cellvars for it in stores)


def _is_in_place(step: dis.Instruction) -> bool:
    return step.opname.startswith("INPLACE") or (step.opname == "BINARY_OP" and "=" in step.argrepr)


def _may_write(native: Any) -> bool:
    owner = getattr(native, "__self__", None)
    is_plain = type(owner) is ModuleType and _PLAIN_MODULES.fullmatch(owner.__name__)
    if is_plain or issubclass(type(owner), _NEVER_CHANGE):
        return bool(_FUNCTIONS_THAT_WRITE.fullmatch(native.__name__))
    return not _METHODS_THAT_READ.fullmatch(native.__name__)
