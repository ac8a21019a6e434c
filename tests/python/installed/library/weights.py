"""Draws numbers when it is imported."""

import torch

WEIGHT = torch.rand(4)
