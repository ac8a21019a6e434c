"""Stands where a GPU's driver would, below Triton's real compiler and launch path."""

import types

import triton
from triton.backends.compiler import GPUTarget

from shapewise import _log, _process


class Driver:
    """It notes what it is asked to run, and has `effect` do to the arguments what a GPU would."""

    def __init__(self):
        self.launches = []
        self.kernels = []
        self.fault = None
        self.effect = lambda *arguments: None
        self.utils = types.SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 1 << 17},
            load_binary=lambda *_: (None, 1, 32, 0, 1024),
        )

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def launcher_cls(self, source, metadata):
        def launch(*arguments):
            self.launches.append(arguments[9:])
            self.kernels.append(metadata.hash)
            if self.fault:
                raise self.fault
            self.effect(*arguments[9:])

        return launch


def install(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    monkeypatch.setenv("SHAPEWISE_JOB", "job")
    monkeypatch.setattr(_log, "_warned", set())
    slot = "_active" if "_active" in vars(triton.runtime.driver) else "active"
    monkeypatch.setattr(triton.runtime.driver, slot, Driver())
    _process.start_afresh()
    return triton.runtime.driver.active
