"""Small questions about tensors, which the front ends, the executor and the profiler all ask."""

import math
from collections.abc import Iterable
from typing import Any

import torch


def tensors_in(values: Any) -> list[torch.Tensor]:
    """Return the tensors among `values`, including those in nested lists and tuples."""
    found: list[torch.Tensor] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def as_reals(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor in FP64. A complex number becomes a pair of real ones."""
    return torch.view_as_real(tensor.resolve_conj()).double() if tensor.is_complex() else tensor.double()


def is_finite(tensor: torch.Tensor) -> bool:
    """Return whether a tensor holds neither NaN nor Inf."""
    if tensor.is_complex():
        return bool(tensor.isfinite().all())
    if not tensor.is_floating_point() or not tensor.numel() or tensor.is_meta:
        return True
    if tensor.itemsize == 1:  # PyTorch cannot find the extremes of FP8 values.
        tensor = tensor.float()
    # The extremes show any NaN or Inf, in one pass and with no temporary.
    lowest, highest = tensor.detach().aminmax()
    return math.isfinite(lowest) and math.isfinite(highest)


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    return all(map(is_finite, tensors))
