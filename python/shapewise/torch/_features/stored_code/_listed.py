"""What the program's untraced code may use of Python.

A walk can describe all that a function reads only if the function gets to its values in plain
ways: by its variables, and by their attributes and items. Code that uses anything else is not
stored. `_pytorch/untraced.py` has the same list for PyTorch.
"""

import re
from collections.abc import Iterator, Set

import torch

# The functions of these modules read nothing but their arguments.
_WHOLE = """
    bisect collections contextlib copy dataclasses enum fractions functools hashlib heapq itertools
    math numbers operator re string reprlib
"""
# Of these, the functions and classes that do so.
_IN_PART = {
    "abc": r"ABC.*|abstract\w+",
    "argparse": "Namespace|_AttributeHolder",
    "builtins": r"(?!(input|eval|exec|compile|globals|locals|vars|dir|hash|breakpoint|__\w+)$).+",
    "logging": "Logger|Filterer|debug|info|warning|error|exception|critical|log",
    # The methods of a dataclass that has been made by a call are named as of this module.
    "types": r"[A-Z].*|__create_fn__.*|\w+\.__\w+__",
    "typing": "(?!get_|ForwardRef|evaluate_).+",
    "warnings": "warn|deprecated.*",
    "weakref": "[A-Z].*|ref|proxy",
    "annotationlib": "",
}
#: A package may use all of these. Later Pythons have most of `warnings` in the last.
PURE = {*_WHOLE.split(), *_IN_PART, "py_warnings"}

_METHODS = {it for kind in (torch.Tensor, float, list, dict, set) for it in dir(kind)}
_METHODS -= {"__doc__", "__annotations__", "__dir__", "__sizeof__", "__weakref__", "__hash__"}
_METHODS -= {"__reduce__", "__reduce_ex__", "__getstate__", "__static_attributes__"}
_OTHER_SPECIAL = re.compile(
    r"__(name|qualname|main|bases|mro|members|slots|func|wrapped|call|enter|exit|next"
    r"|getattr|post_init|copy|(torch|tensor|coerce)_\w+)__"
)
# Those that lead to a running frame, to the history of a tensor or a cache, and to an enum's table.
_BEYOND_A_VALUE = re.compile(
    r"(gi|cr|ag|tb)_(frame|code)|_version|cache_(info|parameters)|_value2member_map_"
)
_OF_A_LOGGER = {"parent", "root", "manager", "handlers", "hasHandlers", "filters", "propagate"}
_OF_A_LOGGER |= {"getChild", "getChildren", "findCaller"}
# Code with one of these names may look up an attribute under any text that it can reach or make.
_BY_COMPUTED_NAME = {"getattr", "hasattr", "__dict__", "__getattribute__", "__getattr__"}
_BY_COMPUTED_NAME |= {"attrgetter", "methodcaller", "format", "format_map", "Formatter"}
_INTROSPECTION = re.compile("__(globals|closure|code|builtins|subclasses)__|__")


def is_refused(path: str) -> bool:
    """`path` names a function or a class."""
    module, _, name = path.lstrip("_").removeprefix("py_").partition(".")
    return module in _IN_PART and bool(name) and not re.fullmatch(_IN_PART[module], name)


def refused_among(names: Set[str], texts: Set[str], *, has_logger: bool) -> Iterator[str]:
    """`names` are those in the code, and `texts` are the words in the values that it can reach."""
    for name in sorted(names):
        is_special = len(name) > 4 and name.startswith("__") and name.endswith("__")
        is_unlisted = is_special and not (name in _METHODS or _OTHER_SPECIAL.fullmatch(name))
        if is_unlisted or _BEYOND_A_VALUE.fullmatch(name) or (has_logger and name in _OF_A_LOGGER):
            yield name
    if names & _BY_COMPUTED_NAME:
        found = (it for it in texts | names if _INTROSPECTION.fullmatch(it))
        yield from sorted({*found, *filter(_BEYOND_A_VALUE.fullmatch, texts)})
