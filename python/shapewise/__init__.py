"""A profile-guided dynamic-shape optimizer.

Most programs need only `shapewise run`, or `shapewise.torch.install()`. The classes here are for
tools, and for compilers written in Python. Importing this package does not import PyTorch.
"""

from ._native import CodeId, Compile, Error, FrameStateSizeEntry, Profile, Session, __version__

__all__ = [
    "CodeId",
    "Compile",
    "Error",
    "FrameStateSizeEntry",
    "Profile",
    "Session",
    "__version__",
]

_SUBMODULES = ("torch",)

TYPE_CHECKING = False  # The command starts faster without `typing`.
if TYPE_CHECKING:
    from . import torch as torch
else:

    def __getattr__(name):
        if name not in _SUBMODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return import_module(f"{__name__}.{name}")
