"""What the program's untraced code may use of Python.

A walk can describe all that a function reads only if the function gets to its values in plain
ways: by its variables, and by items and by attributes whose names it spells out. Code that uses
anything else is not stored. `untraced.py` and `attributes.py` have the same lists for PyTorch.
"""

import logging
import re
from collections.abc import Iterator, Set

from ..._pytorch import attributes
from ._spelling import COMPUTED

# The functions and classes that read nothing but their arguments, by their modules.
_LISTED = {
    "abc": r"ABC|ABCMeta|abstractmethod",
    "argparse": "Namespace",
    "bisect": ".+",
    "builtins": r"(?!(input|eval|exec|compile|globals|locals|vars|dir|hash|(get|has)attr|breakpoint"
    r"|help|__\w+)$).+",
    "collections": r"OrderedDict|defaultdict|Counter|deque|_tuplegetter|abc\..+"
    r"|\w+\.(_make|_replace|_asdict|__repr__|__getnewargs__)",
    "contextlib": "nullcontext|suppress|ExitStack",
    "dataclasses": r"replace|is_dataclass|FrozenInstanceError|Field|_\w+",
    "enum": ".+",
    "functools": r"partial(method)?|reduce|cached_property|_lru_cache_wrapper",
    "heapq": ".+",
    "itertools": ".+",
    "logging": r"Logger|(Logger\.)?(debug|info|warning|error|exception|critical|log)",
    "math": ".+",
    "numbers": ".+",
    "operator": "(?!attrgetter|methodcaller).+",
    "re": "Pattern|RegexFlag|compile|(full)?match|search|findall|sub|split|escape",
    # The methods of a dataclass that has been made by a call are named as of this module.
    "types": r"SimpleNamespace|GenericAlias|UnionType|__create_fn__.*|\w+\.__\w+__",
    "typing": r"(?!ForwardRef)[A-Z]\w+|cast|_no_init_or_replace_init|_proto_hook",
    "warnings": "warn|deprecated.*",
}
#: A package may use all of these. Later Pythons have most of `warnings` in the last.
PURE = {*_LISTED, "annotationlib", "copy", "fractions", "hashlib", "reprlib", "string", "weakref"}
PURE |= {"py_warnings"}

_OF_VALUES = {it for kind in (int, float, str, list, dict, set) for it in dir(kind) if it[0] != "_"}
_SPECIAL = re.compile(
    r"__(class|name|qualname|module|members|init|new|post_init|init_subclass|call|enter|exit|repr"
    r"|str|format|hash|len|iter|next|bool|contains|(get|set|del)item|(set|del)attr|eq|ne|[lg][te]"
    r"|neg|abs|invert|[ri]?(add|sub|mul|matmul|(true|floor)div|mod|pow|and|or|xor|[lr]shift)"
    r"|(torch|tensor|coerce)_\w+)__"
)
# Any other special name, and those that lead to a frame, a cache or the insides of an object.
_BEYOND_A_VALUE = re.compile(
    r"__.+__|_\w+_(map|mask|bits)_|_member_\w+_|_inverted_|(gi|cr|ag|tb)_\w+|mapping|mro|_abc_\w+"
    r"|cache_(info|parameters)|format(_map)?"
)
_OF_A_LOG_LINE = {"name", "debug", "info", "warning", "error", "exception", "critical", "log"}


def is_refused(path: str) -> bool:
    """`path` names a function or a class."""
    module, _, name = path.lstrip("_").removeprefix("py_").partition(".")
    return module in PURE and not (module in _LISTED and re.fullmatch(_LISTED[module], name))


def unlisted_among(names: Set[str], *, has_logger: bool) -> Iterator[str]:
    """`names` are those of the attributes that the code uses."""
    of_loggers = {*dir(logging.root), "manager"} - _OF_A_LOG_LINE if has_logger else set()
    others = {it for it in names if not _SPECIAL.fullmatch(it)}
    found = {it for it in others if _BEYOND_A_VALUE.fullmatch(it) or it in of_loggers}
    yield from ["an attribute whose name it computes"] * (COMPUTED in names)
    found |= attributes.unlisted_among(others - _OF_VALUES)
    yield from (f"the attribute {it}" for it in sorted(found))
