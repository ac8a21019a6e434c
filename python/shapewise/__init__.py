"""A profile-guided dynamic-shape optimizer.

Most programs need only `shapewise run`, or `shapewise.torch.install()`. The classes here are for
tools, and for compilers written in Python. Importing this package does not import PyTorch.
"""

from ._native import (
    CodeId,
    Compile,
    Error,
    FrameStateSizeEntry,
    Profile,
    Session,
    Target,
    __version__,
)

__all__ = [
    "CodeId",
    "Compile",
    "Error",
    "FrameStateSizeEntry",
    "Profile",
    "Session",
    "Target",
    "__version__",
    "autotune",
]

TYPE_CHECKING = False  # The command starts faster without `typing`.
if TYPE_CHECKING:
    from . import torch as torch
    from . import triton as triton
    from ._autotune import autotune as autotune
else:

    def __getattr__(name):
        from importlib import import_module

        if name in ("torch", "triton"):
            return import_module(f"{__name__}.{name}")
        if name == "autotune":
            return import_module(f"{__name__}._autotune").autotune
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
