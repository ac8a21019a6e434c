"""What built code needs of the host that runs it."""

import contextlib
import functools
import os
import platform
import re
import sys
from typing import NamedTuple

import torch

from ..._native import __version__
from .._fingerprint import long_digest

# Goes up when what is stored changes its layout or its meaning.
_LAYOUT = "9"
# These tell of the hypervisor, the clock and mitigations. Any other flag may be an instruction.
_NO_INSTRUCTION = re.compile(r"hypervisor|tsc|ibrs|ibpb|stibp|ssbd|^pti$|^md_clear|^flush_|^arch_")


def kind() -> str:
    """The releases and the model of GPU, on which all code depends."""
    return long_digest([releases(), *_accelerator()])


@functools.cache
def releases() -> str:
    parts = [_LAYOUT, __version__, platform.machine(), sys.platform, str(sys.flags.optimize)]
    parts += [str(sys.version_info), str(sys.implementation.cache_tag)]
    parts.append(getattr(sys, "abiflags", ""))
    parts += [torch.__version__, str(torch.version.git_version), str(torch.version.cuda)]
    with contextlib.suppress(ImportError):
        import triton

        parts.append(triton.__version__)
    return long_digest(parts)


class Processor(NamedTuple):
    """What only code for the CPU depends on."""

    instructions: str
    threads: int
    # Then Inductor does not write the count of threads into its C++.
    uses_all_cores: bool


def processor() -> Processor:
    threads = torch.get_num_threads()
    return Processor(instructions(), threads, threads == os.cpu_count())


@functools.cache
def instructions() -> str:
    """Inductor builds for the very processor and C library that it runs on."""
    parts = [torch.backends.cpu.get_cpu_capability(), *_flags()]
    parts += (os.environ.get(f"{it}_MAX_CPU_ISA", "") for it in ("ONEDNN", "DNNL"))
    with contextlib.suppress(AttributeError, ValueError, OSError):
        parts.append(str(os.confstr("CS_GNU_LIBC_VERSION")))
    return long_digest(parts)


def _flags() -> list[str]:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in lines:
            key, _, flags = line.partition(":")
            if key.strip() in ("flags", "Features"):
                return sorted(flag for flag in flags.split() if not _NO_INSTRUCTION.search(flag))
    # With no list to compare, code serves the host that built it.
    return [platform.node()]


def _accelerator() -> list[str]:
    if not torch.accelerator.is_available():
        return []
    name = torch.accelerator.current_accelerator().type
    read = getattr(torch.get_device_module(name), "get_device_properties", None)
    if read is None:
        return [name, platform.node()]
    devices = [read(index) for index in range(torch.accelerator.device_count())]
    fields = ("name", "major", "minor", "multi_processor_count", "gcnArchName")
    return [name, *sorted({repr([getattr(it, field, "") for field in fields]) for it in devices})]
