"""The values that a narrow storage format gives back."""

import math

import torch

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.ir.storage import FORMATS

_LARGEST = {"int8": 127.0, "int4": 7.0, "fp8_e4m3": 448.0, "fp4_e2m1": 6.0}


def quantize(self: torch.Tensor, axes: list[int], to: str, largest: float | None = None) -> torch.Tensor:
    """Return the values that a tensor has once it is stored in the format `to` and read back.

    Quantization is symmetric, and rounds to the nearest value. Values along `axes` share a scale, in groups if the
    format has them. `largest` is where the chip's FP8 ends, if that is before the standard's limit.
    """
    storage = FORMATS[to]
    if not storage.scale_bits:
        return self.to(TORCH_DTYPES[storage.element])
    limit = largest if largest and storage.element == "fp8_e4m3" else _LARGEST[storage.element]

    last_axes = list(range(self.dim() - len(axes), self.dim()))
    moved = self.float().movedim(axes, last_axes)
    channels = moved.flatten(last_axes[0])
    length = channels.shape[-1]
    group_size = storage.group or length
    groups = torch.nn.functional.pad(channels, (0, -length % group_size)).unflatten(-1, (-1, group_size))

    scales = _scales(groups.abs().amax(-1, keepdim=True), limit, storage.scale_bits)
    rounded = _nearest((groups / scales).clamp_(-limit, limit), storage.element) * scales

    unpadded = rounded.flatten(-2)[..., :length]
    return unpadded.reshape(moved.shape).movedim(last_axes, axes)


def _scales(magnitudes: torch.Tensor, limit: float, bits: int) -> torch.Tensor:
    if bits == 8:  # An MX scale is the power of two that gives the largest value the format's top exponent.
        scales = (magnitudes.log2().floor() - math.floor(math.log2(limit))).exp2()
    else:
        scales = (magnitudes / limit).to(torch.bfloat16 if bits == 16 else torch.float32).float()
    return scales.clamp_min(torch.finfo(torch.float32).tiny)


def _nearest(values: torch.Tensor, element: str) -> torch.Tensor:
    if element == "fp8_e4m3":
        return values.to(TORCH_DTYPES[element]).float()
    if element == "fp4_e2m1":  # Its magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
        steps = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
        return (values / steps).round() * steps
    return values.round()
