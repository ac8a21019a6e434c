"""Packages that `torch.compile` imports, and that PyTorch uses only under rare settings. For the
releases that store frames."""

import importlib
import importlib.util
import sys
import threading
from types import ModuleType
from typing import Any

_CHECKPOINTING = "torch._functorch._activation_checkpointing"
_OF_GRAPHS = ("graph_info_provider", "knapsack_evaluator", "min_cut")
# Each with the modules that import it. Outside their functions they name it only in annotations.
_IMPORTERS = {
    "networkx": [f"{_CHECKPOINTING}.{it}" for it in _OF_GRAPHS],
    "redis": ["torch._inductor.remote_cache"],
}


class _Package(ModuleType):
    """Imports the package of its name when it is first asked for something."""

    # The thread that is importing the modules which are to hold it.
    importer: int | None = None

    def __getattr__(self, name: str) -> Any:
        if threading.get_ident() == self.importer:
            if name.startswith("__"):
                raise AttributeError(name)
            return Any
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            sys.modules.pop(self.__name__, None)


def import_their_users() -> None:
    """With a stand-in for each package that is not loaded yet."""
    for name, modules in _IMPORTERS.items():
        is_loaded = name in sys.modules or any(it in sys.modules for it in modules)
        if is_loaded or (spec := importlib.util.find_spec(name)) is None:
            continue
        # This imports their packages, which are to have no stand-in.
        modules = [it for it in modules if importlib.util.find_spec(it)]
        package = _Package(name)
        package.__spec__, package.importer = spec, threading.get_ident()
        try:
            sys.modules.setdefault(name, package)
            for module in modules:
                importlib.import_module(module)
        finally:
            package.importer = None
            package.withdraw()
