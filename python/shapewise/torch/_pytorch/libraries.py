"""Built libraries: Inductor's C++ kernels, and the C with which Triton launches its kernels.

A stored one is written to Inductor's folder, and is served from there before anything has looked
for a compiler. On a new host that search, with its probes and headers, takes longer than all else.
"""

import contextlib
import importlib
import inspect
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch._inductor.runtime.cache_dir_utils import cache_dir

from .._fingerprint import long_digest
from . import host, replacements
from .patching import Original

_OF_THE_HOST = ("cpp.cxx", "cpp.vec_isa_ok")
_MOST_REMEMBERED = 4096

# The C++ kernels that this process has asked for lately, each with its source and what waits for
# its build. Inductor asks only once for a kernel that two graphs share.
_kernels: dict[str, tuple[str, Callable[[], Any]]] = {}
# The files of Triton's modules. It has one for its driver, and in older releases a few launchers.
_launchers: dict[str, str] = {}
_unloadable: set[str] = set()
_is_set_aside = False


def needed_by(sources: Sequence[str]) -> dict[str, bytes]:
    """The libraries that the code of some graphs loads, by a digest of their sources and flags."""
    paths = {
        digest: built().__self__.__file__
        for digest, (kernel, built) in list(_kernels.items())
        if any(kernel in source for source in sources)
    }
    if any(map(launches_triton, sources)):
        paths |= _launchers
    found = {}
    for digest, path in paths.items():
        # The folder may have been cleared since, and then a new host builds it.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            found[digest] = file.read()
    return found


def launches_triton(source: str) -> bool:
    return "async_compile.triton(" in source


def unpack(libraries: Mapping[str, bytes]) -> None:
    for digest, library in libraries.items():
        os.makedirs(folder := os.path.dirname(_path(digest)), exist_ok=True)
        # Another process may have the old file open, or be about to read this one.
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(library)
        os.chmod(file.name, 0o755)
        os.replace(file.name, _path(digest))


def set_aside() -> None:
    """For a program that may have changed how Inductor builds a source."""
    global _is_set_aside
    _is_set_aside = True


def any_was_unloadable() -> bool:
    """Whether a stored kernel has had to be built again since this was last asked."""
    found = bool(_unloadable)
    _unloadable.clear()
    return found


def _path(digest: str) -> str:
    return os.path.join(cache_dir(), "shapewise", f"{digest}.so")


def _remember(table: dict[str, Any], digest: str, value: Any) -> None:
    table.pop(digest, None)
    table[digest] = value
    if len(table) > _MOST_REMEMBERED:
        del table[next(iter(table))]


def load_kernel(original: Original, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_set_aside or replacements.has_patched_builder():
        return original(cache, *args, **kwargs)
    given = dict(inspect.signature(original.function).bind(cache, *args, **kwargs).arguments)
    given.pop("submit_fn", None)
    config = torch._inductor.config
    names = (it for it in config._config if it.startswith("cpp.") and it not in _OF_THE_HOST)
    flags = (repr(getattr(config, name)) for name in names)
    digest = long_digest([host.releases(), host.instructions(), repr(given), *flags])
    built = _open_kernel(cache, digest) or original(cache, *args, **kwargs)
    _remember(_kernels, digest, (list(given.values())[2], built))
    return built


def _open_kernel(cache: Any, digest: str) -> Callable[[], Any] | None:
    """`None` if there is none, or this host cannot load it, as when its C++ runtime is older."""
    if not os.path.exists(path := _path(digest)):
        return None
    try:
        function = getattr(cache._load_library(path, f"stored_{digest}"), cache.entry_function)
    except (ImportError, OSError):
        _unloadable.add(digest)
        return None
    return lambda: function


def build_whole(original: Original, builder: Any) -> Any:
    """Inductor takes any file under a library's name for the library. So a compiler that is killed
    while it writes one would fail each later job that uses the cache."""
    target, output = builder._target_file, builder._output
    if not output.endswith(target):
        return original(builder)
    unfinished = f"{target}.{os.getpid()}.unfinished"
    builder._output = output.removesuffix(target) + unfinished
    try:
        original(builder)
    finally:
        builder._output = output
    return os.replace(unfinished, target)


def load_launcher(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original.function).bind(*args, **kwargs).arguments
    if not given["load_module"]:
        return original(*args, **kwargs)
    # The folders that it is built with differ by host, and say nothing of what it does.
    kept = (given[it] for it in ("src", "name", "libraries", "ccflags", "language"))
    digest, module = long_digest([host.releases(), *map(repr, kept)]), None
    if os.path.exists(path := _path(digest)):
        with contextlib.suppress(ImportError, OSError, RuntimeError):
            build = importlib.import_module("triton.runtime.build")
            module = build._load_module_from_path(given["name"], path)
    module = module or original(*args, **kwargs)
    _remember(_launchers, digest, module.__file__)
    return module
