"""Small questions about tensors, which the front ends, the executor and the profiler all ask."""

import math
from typing import Any

import torch


def tensors_in(values: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def as_reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()).double() if tensor.is_complex() else tensor.double()


def is_finite(tensor: torch.Tensor) -> bool:
    """The extremes show any NaN or Inf, in one pass and with no temporary."""
    if tensor.is_complex():
        return bool(tensor.isfinite().all())
    if not (tensor.is_floating_point() and tensor.numel()) or tensor.is_meta:
        return True
    return all(map(math.isfinite, (tensor.float() if tensor.itemsize == 1 else tensor).detach().aminmax()))
