"""What an exception during a sweep means."""

# These mean that the code is wrong whatever the config.
_PROGRAMMING_ERRORS = (TypeError, NameError, AttributeError, ImportError, SyntaxError)


class CannotTryError(Exception):
    """Nothing can be run on this call's arguments, through no fault of any config."""


def costs_one_config(error: BaseException) -> bool:
    """Otherwise it propagates."""
    is_general = isinstance(error, (CannotTryError, *_PROGRAMMING_ERRORS))
    return isinstance(error, Exception) and not is_general


def describe(error: BaseException) -> str:
    """The exception, with the one at the root of it."""
    root = error
    while root.__cause__ is not None and root.__cause__ is not error:
        root = root.__cause__
    texts = [f"{type(one).__name__}: {one}".removesuffix(": ") for one in (error, root)]
    return texts[0] if root is error or str(root) in texts[0] else "\n".join(texts)
