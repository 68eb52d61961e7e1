"""How a finished call counts."""

from collections.abc import Iterable

import torch

from neuronscope.runtime.executor.tensors import all_finite


def outcome_of(outputs: Iterable[torch.Tensor]) -> str:
    """Return AWS's name for how a call with these outputs ended."""
    return "completed" if all_finite(outputs) else "completed_with_num_err"
