"""What the record of compiles costs: of a compile, of a call, and of `why` for a large fleet."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import measure
from measure import row

RANKS, COMPILES = 1024, 100


def main() -> None:
    measure.header("Work", "Without", "With", "Share")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"SHAPEWISE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        fleet(Path(folder))
        os.environ |= {"SHAPEWISE_JOB": "compiles", "_SHAPEWISE_REPORTS": folder}
        compiles()


def fleet(folder: Path) -> None:
    """Ranks that are killed leave the most: each its own segment, with no compaction."""
    from shapewise import CodeId, Session
    from shapewise._native import Miss

    os.environ["TORCHELASTIC_ERROR_FILE"] = "/launch/attempt_0/0/error.json"
    for rank in range(RANKS):
        if os.fork() == 0:
            session = Session("fleet", dir=folder / "ranks" / str(rank))
            for number in range(COMPILES):
                compile = session.compile(CodeId(f"model.Block{number % 20}.forward"))
                cause = ("size", f"L['batch']['feature_{number}']", "", 0, "16", str(rank))
                compile._in_frame(
                    keys=(number % 20, number, 0),
                    freed=[],
                    misses=[Miss(0, 0, cause, ("/project/model.py", number), False)],
                    names=("", "", ""),
                    is_automatic=True,
                    may_use_symbols=False,
                    graphs_left=8,
                    lockstep_setting=None,
                    is_evidence=True,
                    forbids_expiry=False,
                )
                compile._count_graph()
                compile.succeeded()
            session.flush()
            os._exit(0)
        os.wait()
    del os.environ["TORCHELASTIC_ERROR_FILE"]
    for path in folder.glob("ranks/*/*/*"):
        (folder / path.parent.name).mkdir(exist_ok=True)
        path.replace(folder / path.parent.name / path.name)

    for state in ("before", "after"):
        size = sum(path.stat().st_size for path in folder.glob("fleet*/*.shapes")) / 1e6
        seconds = statistics.median(measure.command("why", "--job", "fleet")[0] for _ in range(3))
        title = f"`why` for {RANKS:,} ranks of {COMPILES} compiles, {state} the job-end merge"
        row(title, "", f"{seconds:.2f} s, {size:.2f} MB", "")
        subprocess.run(
            [sys.executable, "-m", "shapewise", "merge", "--job", "fleet"], capture_output=True
        )


@contextlib.contextmanager
def timing(owner: Any, names: list[str]) -> Iterator[list[float]]:
    """Sums the time inside these methods of `owner`."""
    spent = [0.0]

    def timed(method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            try:
                return method(*args, **kwargs)
            finally:
                spent[0] += time.perf_counter() - start

        return call

    methods = {name: getattr(owner, name) for name in names}
    for name, method in methods.items():
        setattr(owner, name, timed(method))
    yield spent
    for name, method in methods.items():
        setattr(owner, name, method)


def compiles() -> None:
    """The cost is far below the noise of a compile, so it is timed where it arises: all of the
    frame's compile outside Dynamo's, which includes saving the facts, and the calls from inside."""
    import torch
    from transformers import BertConfig, BertModel

    import shapewise.torch

    def per_call(function: Any, x: Any) -> float:
        def batch() -> float:
            start = time.perf_counter()
            for _ in range(2000):
                function(x)
            return (time.perf_counter() - start) / 2000 * 1e6

        return min(batch() for _ in range(5))

    x = torch.ones(4)
    stock = torch.compile(lambda x: x + 1, backend="eager")
    stock(x)
    shapewise.torch.install()
    ours = torch.compile(lambda x: x + 2, backend="eager")
    pairs = [(per_call(stock, x), per_call(ours, x)) for _ in range(10)]
    before, after = (min(times) for times in zip(*pairs, strict=True))
    row(
        "A call of a graph of one operation",
        f"{before:.2f} µs",
        f"{after:.2f} µs",
        f"{after / before - 1:+.1%}",
    )

    from shapewise.torch._frame import FrameCompile
    from shapewise.torch._internals.dynamo import CompileCall

    def block() -> Any:
        return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))

    config = BertConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
    shapes = [(4, 16), (4, 24), (8, 24), (1, 24), (3, 1)]
    floats, ids = [torch.ones(*it, 8) for it in shapes], [torch.ones(it).long() for it in shapes]
    for title, model, inputs, backend in [
        ("Three layers, traced only", block(), floats, "eager"),
        ("Three layers, Inductor", block(), floats, "inductor"),
        ("A BERT of 2 layers, traced only", BertModel(config).eval(), ids, "eager"),
    ]:
        torch._dynamo.reset()
        inside = ["read_trace", "wants_integer", "wants_weight", "count_graph"]
        with (
            torch.no_grad(),
            timing(FrameCompile, ["run"]) as whole,
            timing(FrameCompile, inside) as within,
            timing(CompileCall, ["__call__"]) as dynamo,
        ):
            compiled = torch.compile(model, backend=backend)
            for argument in inputs:
                compiled(argument)
        added = whole[0] - dynamo[0] + within[0]
        row(
            f"{title}: all compiles",
            f"{whole[0] - added:.2f} s",
            f"+{added * 1e3:.1f} ms",
            f"{added / whole[0]:+.2%}",
        )


if __name__ == "__main__":
    main()
