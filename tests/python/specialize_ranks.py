"""Trains under DDP on two ranks, in a graph that DDP's optimizer cuts in two, against eager."""

import copy
import json
import sys

import torch
import torch.distributed as dist
from specialize_cases import CALLS, Log
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        # Each layer is over the megabyte that DDP puts in its first bucket.
        self.first, self.second = (torch.nn.Linear(520, 520, bias=False) for _ in range(2))

    def forward(self, x):
        return self.second(self.first(x).flatten().view(-1, 520))


rank, rendezvous = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
torch.set_num_threads(1)
torch.manual_seed(0)
log = Log()

model = Model()
eager = DistributedDataParallel(copy.deepcopy(model))
ours = torch.compile(DistributedDataParallel(model, bucket_cap_mb=1), backend="shapewise")
torch.manual_seed(rank)
for _ in range(CALLS):
    x = torch.randn(3 + rank, 520)
    torch._dynamo.mark_dynamic(x, 0)
    results = []
    for module in (ours, eager):
        module.zero_grad()
        loss = module(x).square().mean()
        loss.backward()
        results.append((loss, [weight.grad for weight in module.parameters()]))
    assert_close(*results)
dist.destroy_process_group()
print(json.dumps(log.take()))
