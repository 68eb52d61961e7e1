"""Small tensors whose values follow from constants and shapes alone.

An exported graph works out its shapes with operators, where the model did so in Python. Those operators are run
without being recorded, and their results are marked as known. Reading a known tensor therefore needs no guard.
"""

import math
from typing import Any

import torch

from neuronscope.runtime.frontends.pytorch.recorder import not_recording

MAX_KNOWN_ELEMENTS = 64
SHAPE_ARITHMETIC = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Concat ConstantOfShape Div Equal Expand Flatten Floor Gather Greater
    GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Pow Reciprocal ReduceMax ReduceMin ReduceProd
    ReduceSum Reshape Round Slice Split Sqrt Squeeze Sub Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
"""On known operands, these operators take next to no memory, whatever the operands' values are."""
_VALUES = "neuronscope_known_values"


def mark_known(tensor: torch.Tensor) -> torch.Tensor:
    with not_recording():
        setattr(tensor, _VALUES, tensor.flatten().tolist())
    return tensor


def is_known(value: Any) -> bool:
    return hasattr(value, _VALUES)


def numbers(value: Any) -> list[Any]:
    """Return the numbers of an attribute or of a tensor. Reading a tensor that is not known makes it a guard."""
    if is_known(value):
        return list(getattr(value, _VALUES))
    if isinstance(value, torch.Tensor):
        return list(value.flatten().tolist())
    return list(value) if isinstance(value, list) else [value]


def number(value: Any) -> Any:
    (only,) = numbers(value)
    return only


def is_scalar(value: Any) -> bool:
    """Tell whether a value is one known number."""
    return is_known(value) and value.numel() == 1


def narrowed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast a known tensor of floats. Its numbers stay as precise as they were, since they may be a Resize's scales."""
    largest = torch.finfo(dtype).max
    # A mask's lowest value stays finite in a narrower type.
    values = [math.copysign(min(abs(item), largest), item) if math.isfinite(item) else item for item in numbers(tensor)]
    with not_recording():
        result = torch.tensor(values, dtype=dtype).reshape(tensor.shape)
    setattr(result, _VALUES, values)
    return result
