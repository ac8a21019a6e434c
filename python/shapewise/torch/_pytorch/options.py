"""Inductor's options, and the other private names that the presets and the autotuner use.

| Name | Releases |
|---|---|
| `torch._inductor.list_options`, `list_mode_options` | 2.8 to 2.16 |
| `torch._inductor.config._config`, and each entry's `alias` | 2.8 to 2.16 |
| `torch.cuda._sleep` | 2.8 to 2.16 |
"""

from collections.abc import Mapping
from typing import Any

_CONFIG = "torch._inductor.config."


def setting(options: Mapping[str, Any], name: str) -> Any:
    """As a compile with those options has it. `None` in a release that lacks it."""
    from torch._inductor import config

    return options.get(name, getattr(config, name) if name in config._config else None)


def current_name(option: str) -> str | None:
    """What the installed Inductor calls `option`, or `None` if it has no such option."""
    from torch._inductor import config

    entry = config._config.get(option)
    if entry is None:
        return None
    alias = getattr(entry, "alias", None) or ""
    return alias.removeprefix(_CONFIG) if alias.startswith(_CONFIG) else option


def option_names() -> list[str]:
    from torch import _inductor

    return list(_inductor.list_options())


def mode_options(mode: str) -> dict[str, Any]:
    """The options that one of `torch.compile`'s modes stands for."""
    from torch import _inductor

    return dict(_inductor.list_mode_options(mode))


def keep_gpu_busy(cycles: int) -> None:
    import torch

    torch.cuda._sleep(cycles)
