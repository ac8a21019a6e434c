"""Puts off a change to one of PyTorch's modules until something else needs that module."""

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_actions: dict[str, list[Callable[[ModuleType], None]]] = {}


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Runs it at once if the module is loaded."""
    if name in sys.modules:
        return action(sys.modules[name])
    if action not in (actions := _actions.setdefault(name, [])):
        actions.append(action)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> Any:
        if (actions := _actions.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _actions[name] = actions
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for the real one until the module is run."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        for action in _actions.pop(module.__name__, ()):
            action(module)
