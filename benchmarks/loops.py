"""The whole of `run` on Python loops of 5,000 steps, beside loops of 500."""

import torch
from torch import nn


class Loop(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, sequence):
        state, states = torch.zeros_like(sequence[0]), []
        for element in sequence:
            state = self.cell(element, state)
            states.append(state)
        return torch.stack(states)


def leaky(seq):
    """All the steps fuse into one kernel."""
    return Loop(lambda element, state: torch.tanh(0.9 * state + element)), torch.randn(seq, 8, 64)


def recurrent(seq):
    """Each step has kernels of its own."""
    return Loop(nn.RNNCell(64, 64)), torch.randn(seq, 8, 64)


if __name__ == "__main__":
    from processes import PROFILE, compared, cost_of

    for name in "leaky", "recurrent":
        short, long = (cost_of(PROFILE, "run", f"{__file__}:{name}", "--seq", steps) for steps in (500, 5000))
        print(f"{name}: {compared(long, short)}", flush=True)
