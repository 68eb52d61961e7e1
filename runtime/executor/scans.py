"""How the scan that stands for a loop over time steps computes on the host."""

import torch


def linear_scan(decay: torch.Tensor, update: torch.Tensor, initial: torch.Tensor) -> torch.Tensor:
    """Return every state of `state = decay[t] * state + update[t]`, along the first axis."""
    states = [initial]
    for step_decay, step_update in zip(decay, update, strict=True):
        states.append(step_decay * states[-1] + step_update)
    return torch.stack(states[1:])
