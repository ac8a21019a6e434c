"""A process that compiles Triton kernels into Triton's cache, where its parent then finds them."""

import pickle
from typing import Any

from .. import _log, _process
from .._native import serve_compiles
from ._failures import describe


def main() -> None:
    serve_compiles(_compile)


def _compile(request: bytes) -> bytes | str | None:
    """The binary, why there is none, or `None` if the kernel did not arrive as it left."""
    try:
        from triton.runtime import driver

        kernel, source_hash, name, target, args, kwargs = pickle.loads(request)
        if kernel.cache_key != source_hash:
            raise ValueError("its source hashes differently here")
        kernel._repr = lambda _: name
        driver.set_active(_NoGpu(target))
    except Exception as error:
        _process.settings()
        _log.logger.debug("a worker leaves a kernel to its parent: %s", describe(error))
        return None
    try:
        return bytes(kernel.run(*args, grid=(1,), warmup=True, **kwargs).kernel)
    except Exception as error:
        return describe(error)


class _NoGpu:
    """As much of a driver as compiling needs, so that a worker takes no memory on the GPU."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0
