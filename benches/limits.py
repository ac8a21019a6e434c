"""Time and memory of the command as a profile grows, and as it refuses input past the limits."""

import struct
import tempfile
import zlib
from pathlib import Path

import measure
import synthetic

MEGA = 1_000_000


def framed(body: bytes) -> bytes:
    fields = struct.pack("<IQ", 1, len(body))
    return b"\x89SHAPES\n" + fields + struct.pack("<I", zlib.crc32(fields + body)) + body


def array(count: int) -> bytes:
    return b"\xdd" + struct.pack(">I", count)


def oversized() -> dict[str, bytes]:
    long_name = b"\x93\x00\x00\xc5\xea\x60" + b"a" * 60_000
    table = b"\x80\x04ccollections\ndefaultdict\nctorch._dynamo.pgo\nCodeState\n\x85R"
    return {
        "A file of 200 MiB": bytes(200 << 20),
        ".shapes: 60 GB of names once decoded": framed(
            b"\x94\x00"
            + array(MEGA + 1)
            + long_name
            + b"\x93\xcd\xea\x60\x00\xc4\x00" * MEGA
            + b"\x90\x90"
        ),
        ".shapes: 100 million values": framed(
            b"\x94\x00\x90" + array(100 * MEGA) + bytes(100 * MEGA)
        ),
        ".shapes: 10 million distinct entries": framed(
            b"\x94\x00\x90" + array(30 * MEGA) + bytes(30 * MEGA) + b"\x90"
        ),
        ".shapes: 3 million functions": framed(
            b"\x94\x00\x90\x90" + array(3 * MEGA) + b"\x96\x00\x00\x00\x90\x90\x90" * (3 * MEGA)
        ),
        ".shapes: nested a million deep": framed(b"\x91" * MEGA),
        "Pickle: 25 million entries": table + b"N" + (b"(" + b"NN" * 1000 + b"u") * 25_000,
        "Pickle: 50 million values in tuples": table + (b"N(" + b"N" * 250 + b"ts") * 200_000,
        "Pickle: a million dimensions": b"\x80\x04(" + b"K\x01" * MEGA + b"t.",
        "JSON: 50 million values": b'{"functions":[' + b"0," * (50 * MEGA) + b"0]}",
        "JSON: 2.1 million entries": b'{"functions":[{"versions":[{"entries":['
        + b'{"source":"x","scalar":1,"sizes":"unset","strides":"unset"},' * 2_100_000,
        "JSON: a name of 100 MB": b'{"name":"' + b"a" * (100 * MEGA) + b'"}',
        "JSON: nested a million deep": b'{"a":' * MEGA,
    }


def round_trip(folder: Path, name: str, entries: int) -> str:
    export = ["export", folder / "source", "--format", name, "--torch", "2.16", "-o", folder / name]
    is_refused = (name, entries) == ("json", MEGA)
    measure.command(*export, runs=1, status=2 if is_refused else 0)
    if is_refused:
        return "past the limit on bytes"
    seconds, megabytes = measure.command("merge", folder / name, "-o", folder / "out", runs=3)
    return f"{seconds:.2f} s, {megabytes:.0f} MB"


def main(folder: Path) -> None:
    formats = ["shapes", "torch-pickle", "json"]
    measure.header("Entries read and written again", *formats)
    for entries in (10_000, 100_000, MEGA // 2, MEGA):
        (folder / "source").write_bytes(synthetic.profile(entries).to_bytes())
        measure.row(f"{entries:,}", *(round_trip(folder, name, entries) for name in formats))

    print()
    measure.header("Refused input", "Time", "Peak memory")
    for label, content in oversized().items():
        (folder / "bad").write_bytes(content)
        seconds, megabytes = measure.command("show", folder / "bad", runs=3, status=2)
        measure.row(label, f"{seconds:.2f} s", f"{megabytes:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
