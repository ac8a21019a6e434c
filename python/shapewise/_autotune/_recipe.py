"""The decorator's arguments, checked."""

import copy
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._native import Tuner

_PRUNING = ("early_config_prune", "perf_model", "top_k")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Recipe:
    def __init__(
        self,
        configs: Iterable[Any],
        pruning: Mapping[str, Any] | None,
        settings: dict[str, Any],
        *,
        key: Sequence[str] | None,
        reset_to_zero: Sequence[str] | None,
        restore_value: Sequence[str] | None,
        check: bool | Sequence[str],
        pre_hook: Callable[[dict[str, Any]], object] | None,
        post_hook: Callable[..., object] | None,
        reference: Callable[..., Any] | None,
        use_cuda_graph: bool,
    ) -> None:
        if isinstance(configs, Mapping | str) or not isinstance(configs, Iterable):
            raise ValueError(f"configs: {configs!r} is not a list of dicts or of triton.Config")
        self.configs = list(configs)
        self.keywords = [_keywords(config) for config in self.configs]
        self.labels = [_label(keywords) for keywords in self.keywords]
        self.tuned_names = frozenset().union(*self.keywords)

        pruning = pruning or {}
        if unknown := [name for name in pruning if name not in _PRUNING]:
            raise ValueError(
                f"prune_configs_by: {unknown[0]!r} is not one of {', '.join(_PRUNING)}"
            )
        self.early_prune, self.perf_model, top_k = (pruning.get(name) for name in _PRUNING)
        Tuner.check(self.labels, {**settings, "top_k": top_k})
        self.settings = {**settings, "top_k": top_k if self.perf_model else None}

        self.key = None if key is None else _names("key", key)
        self.reset_to_zero = _names("reset_to_zero", reset_to_zero or ())
        self.restore_value = _names("restore_value", restore_value or ())
        self.checks = check is not False
        self.checked = None if isinstance(check, bool) else _names("check", check)
        self.pre_hook, self.post_hook, self.reference = pre_hook, post_hook, reference
        self.use_cuda_graph = use_cuda_graph
        for name in ("pre_hook", "post_hook", "reference", "early_prune", "perf_model"):
            if (hook := getattr(self, name)) is not None and not callable(hook):
                raise ValueError(f"{name}: {hook!r} cannot be called")

    def narrowed(self, positions: Sequence[int], keywords: list[dict[str, Any]]) -> "Recipe":
        """The same for some configs, which pruning has chosen, and with these keywords."""
        made = copy.copy(self)
        made.configs = [self.configs[position] for position in positions]
        made.labels = [self.labels[position] for position in positions]
        made.keywords, made.early_prune = keywords, None
        if len(positions) < len(self.configs):
            made.perf_model, made.settings = None, {**self.settings, "top_k": None}
        return made

    def position_of(self, config: Any) -> int:
        """Where a config that the pruning callback returned stands, even if it is a copy."""
        for position, known in enumerate(self.configs):
            if known is config:
                return position
        label = _label(_keywords(config))
        if label not in self.labels:
            raise ValueError(f"early_config_prune: it returned {label}, which is not a config")
        return self.labels.index(label)

    def check_against(self, name: str, signature: inspect.Signature, open_ended: bool) -> None:
        """`open_ended` says that configs may hold more than parameters, as Triton's options."""
        if clash := sorted(self.tuned_names.intersection(self.key or ())):
            raise ValueError(f"key: {', '.join(clash)} is set by the configs, not by the caller")
        if any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values()):
            return
        for setting, names in {
            "key": self.key or (),
            "reset_to_zero": self.reset_to_zero,
            "restore_value": self.restore_value,
            "check": self.checked or (),
            "configs": () if open_ended else sorted(self.tuned_names),
        }.items():
            if unknown := [one for one in names if one not in signature.parameters]:
                raise ValueError(
                    f"{setting}: {name} has no parameter {', '.join(map(repr, unknown))}; "
                    f"it has {', '.join(signature.parameters)}"
                )


def stable_text(value: Any) -> str:
    """Like `repr`, but the same in every process."""
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(stable_text, value))) + "}"
    return _ADDRESS.sub("", repr(value))


def _keywords(config: Any) -> dict[str, Any]:
    keywords = config.all_kwargs() if hasattr(config, "all_kwargs") else config
    if not isinstance(keywords, Mapping) or not all(isinstance(name, str) for name in keywords):
        raise ValueError(f"configs: {config!r} is neither a dict of keywords nor a triton.Config")
    return dict(keywords)


def _label(keywords: dict[str, Any]) -> str:
    return ", ".join(f"{name}={stable_text(keywords[name])}" for name in sorted(keywords)) or "{}"


def _names(setting: str, names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise ValueError(f"{setting}: {names!r} is not a list of argument names")
    return tuple(names)
