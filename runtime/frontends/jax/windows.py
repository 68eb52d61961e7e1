"""JAX's convolution and pooling, in any layout, written with PyTorch's."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _pad(x: Tensor, padding: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    """Pad both ends of the last axes. A negative amount crops."""
    amounts = [int(amount) for pair in reversed(padding) for amount in pair]
    return functional.pad(x, amounts, value=value) if any(amounts) else x


def _convolution(params: Any, x: Tensor, weight: Tensor) -> Tensor:
    spatial_axis_count = x.dim() - 2
    if params.batch_group_count > 1 or not 1 <= spatial_axis_count <= 3:
        raise NotImplementedError("with batch groups, or with more than three axes")
    layout = params.dimension_numbers
    x = x.permute(layout.lhs_spec)
    weight = weight.permute(layout.rhs_spec)
    if set(params.lhs_dilation) == {1}:
        result = _plain_convolution(params, x, weight)
    else:
        result = _transposed_convolution(params, x, weight)
    return result.movedim(tuple(range(x.dim())), layout.out_spec)


def _plain_convolution(params: Any, x: Tensor, weight: Tensor) -> Tensor:
    # PyTorch's convolution pads both ends alike, so any uneven rest is added first.
    even = [max(min(pair), 0) for pair in params.padding]
    rest = [(low - both, high - both) for (low, high), both in zip(params.padding, even, strict=True)]
    return torch.convolution(
        _pad(x, rest),
        weight,
        bias=None,
        stride=params.window_strides,
        padding=even,
        dilation=params.rhs_dilation,
        transposed=False,
        output_padding=[0] * (x.dim() - 2),
        groups=params.feature_group_count,
    )


def _transposed_convolution(params: Any, x: Tensor, weight: Tensor) -> Tensor:
    """Convolve an input that JAX spreads out with zeros. A transposed convolution multiplies none of those zeros."""
    groups = params.feature_group_count
    no_padding = [0] * (x.dim() - 2)
    flipped = weight.flip(*range(2, x.dim()))
    with_channels_swapped = flipped.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    full = torch.convolution(
        x,
        with_channels_swapped,
        bias=None,
        stride=params.lhs_dilation,
        padding=no_padding,
        dilation=params.rhs_dilation,
        transposed=True,
        output_padding=no_padding,
        groups=groups,
    )
    # The full result is that of an input padded by the filter's whole reach, so only the difference is left to add.
    reaches = [(taps - 1) * step for taps, step in zip(weight.shape[2:], params.rhs_dilation, strict=True)]
    rest = [(low - reach, high - reach) for (low, high), reach in zip(params.padding, reaches, strict=True)]
    strided = tuple(slice(None, None, stride) for stride in (1, 1, *params.window_strides))
    return _pad(full, rest)[strided]


def _reduce_window(kind: str, params: Any, x: Tensor) -> Tensor:
    """Take the sum, max or min of each window. PyTorch has no min pooling, so that is the max of the negated input."""
    window = params.window_dimensions
    strides = params.window_strides
    pooled_axes = [axis for axis in range(x.dim()) if window[axis] * strides[axis] > 1]
    is_dilated = any(step != 1 for step in (*params.base_dilation, *params.window_dilation))
    if len(pooled_axes) > 3 or is_dilated:
        raise NotImplementedError("with dilation, or over more than three axes")
    values = x if x.is_floating_point() else x.float()
    if kind == "min":
        values = -values
    values = _pad(values, params.padding, 0 if kind == "sum" else -math.inf)

    # PyTorch pools over the last two or three axes, which follow a batch axis and a channel axis.
    other_axis_count = x.dim() - len(pooled_axes)
    last_axes = list(range(other_axis_count, x.dim()))
    moved = values.movedim(pooled_axes, last_axes)
    other_lengths = moved.shape[:other_axis_count]
    batch = other_lengths[0] if other_lengths else 1
    filler = [1] * max(2 - len(pooled_axes), 0)
    planes = moved.reshape((batch, -1, *filler, *moved.shape[other_axis_count:]))
    pool_sizes = filler + [window[axis] for axis in pooled_axes]
    pool_strides = filler + [strides[axis] for axis in pooled_axes]
    pooled = _pool(kind, planes, pool_sizes, pool_strides)

    pooled_lengths = pooled.shape[2 + len(filler) :]
    result = pooled.reshape((*other_lengths, *pooled_lengths)).movedim(last_axes, pooled_axes)
    return -result if kind == "min" else result


def _pool(kind: str, planes: Tensor, sizes: list[int], strides: list[int]) -> Tensor:
    is_3d = len(sizes) == 3
    if kind == "sum":
        average_pool = functional.avg_pool3d if is_3d else functional.avg_pool2d
        return average_pool(planes, sizes, strides, divisor_override=1)
    max_pool = functional.max_pool3d if is_3d else functional.max_pool2d
    return max_pool(planes, sizes, strides)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": _convolution,
    "reduce_window_sum": partial(_reduce_window, "sum"),
    "reduce_window_max": partial(_reduce_window, "max"),
    "reduce_window_min": partial(_reduce_window, "min"),
}
