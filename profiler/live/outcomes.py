"""How a finished call counts."""

from collections.abc import Iterable

import torch

from neuronscope.runtime.executor.tensors import is_finite


def outcome_of(outputs: Iterable[torch.Tensor]) -> str:
    return "completed" if all(map(is_finite, outputs)) else "completed_with_num_err"
