"""`shapewise.torch.sync` needs no device. `test_ranks.py` has it under `torchrun`, with Gloo."""

import json
import subprocess
import sys

import pytest
from harness import ROOT

RANK = """
    import datetime, json, os, sys
    import torch, torch.distributed as dist
    from facts import known, learn
    from shapewise import _process
    from shapewise.torch import _sync

    rank, backend = int(sys.argv[1]), sys.argv[2]
    os.environ.update(SHAPEWISE_JOB="job", SHAPEWISE_DIR=f"host{rank}")
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group(backend, f"file://{os.getcwd()}/met", patience, 2, rank)
    _sync._PIECE_BYTES = 50
    seen = []

    def sync(name, group=None):
        learn(_process.session(), name)
        _sync.sync(group)
        seen.append(len(known(_process.session())))

    if rank == 1:
        # As a rank of an attempt that was killed while it waited would have.
        _sync.store_of(dist.group.WORLD).add("shapewise/tickets", 1)
    sync(f"first{rank}")
    sync("same")
    sync(f"alone{rank}", dist.new_group([1]))
    sync(f"last{rank}", dist.group.WORLD)
    if backend != "nccl":
        dist.get_backend = lambda group: "mpi"
        sync(f"gathered{rank}", dist.new_group(backend="gloo"))
    print(json.dumps([seen, torch.cuda.is_initialized()]))
"""


def check(project, backend):
    project.write(
        "rank.py", f"    import sys; sys.path.append({str(ROOT / 'tests/python')!r})" + RANK
    )
    ranks = [
        subprocess.Popen(
            [sys.executable, "rank.py", str(rank), backend],
            cwd=project.folder,
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    expected = [2, 3, 4, 7, 9][: 4 if backend == "nccl" else 5]
    assert [json.loads(output.splitlines()[-1]) for output in outputs] == [[expected, False]] * 2


@pytest.mark.oldest
@pytest.mark.slow
def test_a_group_that_has_collectives_only_for_gpus_syncs_without_one(project):
    check(project, "cuda:gloo")


@pytest.mark.gpu
def test_ranks_that_never_chose_a_gpu_sync_over_nccl(project):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    check(project, "nccl")
