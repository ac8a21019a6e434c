"""What an exception during a sweep means."""

import contextlib
import re
from collections.abc import Iterator

# These mean that the code is wrong whatever the config.
_PROGRAMMING_ERRORS = (TypeError, NameError, AttributeError, ImportError, SyntaxError)
# How PyTorch, on a GPU and on the CPU, and Triton say it.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory", re.IGNORECASE)


class CannotTryError(Exception):
    """Nothing can be run on this call's arguments, through no fault of any config."""


def costs_one_config(error: BaseException) -> bool:
    """Otherwise it propagates."""
    is_general = isinstance(error, (CannotTryError, *_PROGRAMMING_ERRORS))
    return isinstance(error, Exception) and not is_general


def is_out_of_memory(error: BaseException) -> bool:
    is_said = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None
    return is_said or isinstance(error, MemoryError)


@contextlib.contextmanager
def needing_room(purpose: str) -> Iterator[None]:
    """Surrounds work that only tuning needs, so that a lack of memory is blamed on no config."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise CannotTryError(f"there is no room for {purpose} ({describe(error)})") from error


def describe(error: BaseException) -> str:
    """The exception, with the one at the root of it."""
    root = error
    while root.__cause__ is not None and root.__cause__ is not error:
        root = root.__cause__
    texts = [f"{type(one).__name__}: {one}".removesuffix(": ") for one in (error, root)]
    return texts[0] if root is error or str(root) in texts[0] else "\n".join(texts)
