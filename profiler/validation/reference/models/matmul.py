"""The large matrix product of AWS's NKI tutorials."""

from collections.abc import Callable

import torch


def blocked_matmul() -> tuple[Callable[..., torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
    return torch.matmul, (torch.zeros(4096, 8192), torch.zeros(8192, 8192))
