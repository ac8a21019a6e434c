"""The manual's job in trouble: each count of steps needs a graph, until PyTorch gives up."""

import torch


@torch.compile(backend="eager")
def rollout(state, steps):
    for _ in range(steps):
        state = state.tanh()
    return state


for steps in range(2, 14):
    rollout(torch.ones(4), steps)
