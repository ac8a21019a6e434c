"""What a job and its worker tell one another.

The job reads these on a thread, which must import nothing. So PyTorch's objects travel as bytes.
"""

from typing import NamedTuple

from ..._pytorch.tables import Table
from ..stored_code import Packed


class Request(NamedTuple):
    graph: bytes
    # The settings, the options of `torch.compile`, and what the worker must find them to come to.
    scene: bytes
    # The sizes of DDP's buckets, if its optimizer is to cut the graph.
    buckets: tuple[int, int] | None


class Ready(NamedTuple):
    """The worker has ended its imports."""


class Lacking(NamedTuple):
    """Inductor's cache has no entry under `key`, and the worker asks what to do."""

    purpose: str
    key: str


class Answer(NamedTuple):
    # Stored code to look in. With none, the worker builds.
    blobs: list[bytes]
    is_called_off: bool = False


class CalledOff(NamedTuple):
    """The worker has left the request, as it was told to."""


class Built(NamedTuple):
    # By name, each with whether its one output is taken out of its tuple.
    pieces: dict[str, tuple[Packed, bool]]
    # The source of the function that calls the pieces, if there are several.
    glue: str | None
    # What the build has assumed of the symbols.
    guards: list[str]
    tables: tuple[Table, ...]


class Failed(NamedTuple):
    reason: str
