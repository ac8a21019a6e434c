"""Puts off a change to one of PyTorch's modules until something else needs that module."""

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_actions: dict[str, Callable[[ModuleType], None]] = {}


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Runs it at once if the module is loaded."""
    if name in sys.modules:
        return action(sys.modules[name])
    _actions[name] = action
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _actions else None
        if spec is None or type(spec.loader) is not importlib.machinery.SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if action := _actions.pop(self.name, None):
            action(module)
