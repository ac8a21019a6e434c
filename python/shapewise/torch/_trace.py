"""Shows the profile in `TORCH_TRACE` logs, under the names that PyTorch's own has there."""

import torch

from .. import _process
from .._native import Session
from ._internals import dynamo


def log(action: str, session: Session) -> None:
    """Logs the profile as it is after a `get` or a `put`, once for each store."""
    if not dynamo.is_tracing_to_log():
        return
    profile = session._facts()
    text = str(profile)
    if sources := profile._dynamic_sources(torch.__version__):
        text += f'\nWithout Shapewise: export TORCH_COMPILE_DYNAMIC_SOURCES="{sources}"'
    for store, is_used in zip(("local", "remote"), _process.settings().stores, strict=True):
        if is_used and text:
            dynamo.log_to_trace(f"{action}_{store}_code_state", text)
