"""The manual's job: a small model that serves requests of several sizes."""

import torch
from torch import nn


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(16, 32), nn.Linear(32, 1)

    def forward(self, x):
        return self.head(self.hidden(x).relu())


model = torch.compile(Ranker())
with torch.no_grad():
    for rows in [4, 96, 96, 240, 96, 48] * 50:
        model(torch.randn(rows, 16))
