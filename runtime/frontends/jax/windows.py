"""JAX's convolution and pooling, in any layout."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _padded(x: Tensor, padding: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    ends = [int(end) for pair in reversed(padding) for end in pair]
    return functional.pad(x, ends, value=value) if any(ends) else x


def convolution(params: Any, x: Tensor, weight: Tensor) -> Tensor:
    layout, groups, axes = params.dimension_numbers, params.feature_group_count, x.dim() - 2
    if params.batch_group_count > 1 or not 1 <= axes <= 3:
        raise NotImplementedError("with batch groups, or with more than three axes")
    x, weight, strides, dilations = (
        x.permute(layout.lhs_spec),
        weight.permute(layout.rhs_spec),
        params.window_strides,
        params.rhs_dilation,
    )
    if set(params.lhs_dilation) == {1}:
        shared = [max(min(pair), 0) for pair in params.padding]
        x = _padded(x, [(low - both, high - both) for (low, high), both in zip(params.padding, shared, strict=True)])
        result = torch.convolution(x, weight, None, strides, shared, dilations, False, [0] * axes, groups)
    else:  # Spreading the input is a transposed convolution, which multiplies none of the zeros between.
        turned = weight.flip(*range(2, x.dim())).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        full = torch.convolution(x, turned, None, params.lhs_dilation, [0] * axes, dilations, True, [0] * axes, groups)
        reaches = [(taps - 1) * step for taps, step in zip(weight.shape[2:], dilations, strict=True)]
        result = _padded(
            full, [(low - reach, high - reach) for (low, high), reach in zip(params.padding, reaches, strict=True)]
        )
        result = result[tuple(slice(None, None, stride) for stride in (1, 1, *strides))]
    return result.movedim(tuple(range(x.dim())), layout.out_spec)


def _pooled(kind: str, params: Any, x: Tensor) -> Tensor:
    window, strides = params.window_dimensions, params.window_strides
    axes = [axis for axis in range(x.dim()) if window[axis] * strides[axis] > 1]
    if len(axes) > 3 or {*params.base_dilation, *params.window_dilation} - {1}:
        raise NotImplementedError("with dilation, or over more than three axes")
    values = x if x.is_floating_point() else x.float()
    values = _padded(-values if kind == "min" else values, params.padding, 0 if kind == "sum" else -math.inf)
    last = list(range(x.dim() - len(axes), x.dim()))
    moved = values.movedim(axes, last)
    others, missing = moved.shape[: x.dim() - len(axes)], [1] * (2 - len(axes))
    planes = moved.reshape((others[0] if others else 1, -1, *missing, *moved.shape[len(others) :]))
    sizes, steps = ([*missing, *(each[axis] for axis in axes)] for each in (window, strides))
    if kind == "sum":
        result = (functional.avg_pool3d if len(axes) == 3 else functional.avg_pool2d)(
            planes, sizes, steps, divisor_override=1
        )
    else:
        result = (functional.max_pool3d if len(axes) == 3 else functional.max_pool2d)(planes, sizes, steps)
    result = result.reshape((*others, *result.shape[2 + len(missing) :])).movedim(last, axes)
    return -result if kind == "min" else result


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": convolution,
    **{f"reduce_window_{kind}": partial(_pooled, kind) for kind in ("sum", "max", "min")},
}
