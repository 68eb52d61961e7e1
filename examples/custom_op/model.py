"""A chain of five operators that falls back to the host, and the one C++ operator that replaces it."""

from pathlib import Path

import torch
from torch import nn

import neuronscope

LIMIT = 1.0


class Network(nn.Module):
    def __init__(self, center):
        super().__init__()
        self.up, self.down, self.center = nn.Linear(512, 1024), nn.Linear(1024, 10), center

    def forward(self, features):
        return self.down(self.center(self.up(features), LIMIT))


def center_in_pytorch(values, limit):
    return values - values[values.abs() < limit].mean()


def chain():
    return Network(center_in_pytorch), torch.randn(8, 512)


def custom():
    robust = neuronscope.custom_op.load("robust", Path(__file__).with_name("center.cpp"))
    # For each value: its magnitude, a comparison, a sum and a difference.
    neuronscope.register_cost(robust.center, flops=lambda values, limit: 4 * values.numel())
    return Network(robust.center), torch.randn(8, 512)
