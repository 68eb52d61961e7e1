"""How a finished call counts."""

import math
from collections.abc import Iterable

import torch


def outcome_of(outputs: Iterable[torch.Tensor]) -> str:
    for tensor in outputs:
        # The extremes show any NaN or Inf, in one pass and with no temporary.
        is_checked = tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() and not tensor.is_meta
        if is_checked and not all(map(math.isfinite, tensor.detach().aminmax())):
            return "completed_with_num_err"
    return "completed"
