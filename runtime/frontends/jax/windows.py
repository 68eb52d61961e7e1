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
    if not 1 <= spatial_axis_count <= 3:
        raise NotImplementedError("with more than three axes")
    layout = params.dimension_numbers
    x = x.permute(layout.lhs_spec)
    weight = weight.permute(layout.rhs_spec)
    if params.batch_group_count > 1:  # These come from the gradient of grouped filters, and become groups of channels.
        x = x.unflatten(0, (params.batch_group_count, -1)).transpose(0, 1).flatten(1, 2)
        params.feature_group_count = params.batch_group_count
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


class _Pooling:
    """The windows of a pooling. PyTorch pools over the two or three axes that follow a batch and a channel axis."""

    def __init__(self, params: Any, x: Tensor) -> None:
        window, strides = params.window_dimensions, params.window_strides
        self._axes = [axis for axis in range(x.dim()) if window[axis] * strides[axis] > 1]
        dilations = (*getattr(params, "base_dilation", ()), *getattr(params, "window_dilation", ()))
        if len(self._axes) > 3 or any(step != 1 for step in dilations):
            raise NotImplementedError("with dilation, or over more than three axes")
        self._last_axes = list(range(x.dim() - len(self._axes), x.dim()))
        self._other_lengths = [
            length + sum(params.padding[axis]) for axis, length in enumerate(x.shape) if axis not in self._axes
        ]
        self._filler = [1] * max(2 - len(self._axes), 0)
        self._sizes = self._filler + [window[axis] for axis in self._axes]
        self._strides = self._filler + [strides[axis] for axis in self._axes]

    def as_planes(self, x: Tensor) -> Tensor:
        moved = x.movedim(self._axes, self._last_axes)
        batch = self._other_lengths[0] if self._other_lengths else 1
        return moved.reshape((batch, -1, *self._filler, *moved.shape[len(self._other_lengths) :]))

    def from_planes(self, planes: Tensor) -> Tensor:
        lengths = planes.shape[2 + len(self._filler) :]
        return planes.reshape((*self._other_lengths, *lengths)).movedim(self._last_axes, self._axes)

    def sums(self, planes: Tensor) -> Tensor:
        average_pool = functional.avg_pool3d if len(self._sizes) == 3 else functional.avg_pool2d
        return average_pool(planes, self._sizes, self._strides, divisor_override=1)

    def largest(self, planes: Tensor, *, return_indices: bool = False) -> Any:
        """An index counts the elements of a plane, and is that of the first of equal values, as in JAX."""
        max_pool: Callable[..., Any] = functional.max_pool3d if len(self._sizes) == 3 else functional.max_pool2d
        return max_pool(planes, self._sizes, self._strides, return_indices=return_indices)


def _planes_to_pool(kind: str, params: Any, pooling: _Pooling, x: Tensor) -> Tensor:
    """PyTorch has no min pooling, so that is the max of the negated input."""
    values = x if x.is_floating_point() else x.float()
    if kind == "min":
        values = -values
    return pooling.as_planes(_pad(values, params.padding, 0 if kind == "sum" else -math.inf))


def _reduce_window(kind: str, params: Any, x: Tensor) -> Tensor:
    """Take the sum, max or min of each window."""
    pooling = _Pooling(params, x)
    planes = _planes_to_pool(kind, params, pooling, x)
    result = pooling.from_planes(pooling.sums(planes) if kind == "sum" else pooling.largest(planes))
    return -result if kind == "min" else result


def _chosen_elements(params: Any, pooling: _Pooling, x: Tensor) -> tuple[torch.Size, Tensor]:
    """Return the shape of the padded planes, and the index of the element that each window chose."""
    planes = _planes_to_pool("max" if params.select_prim.name == "ge" else "min", params, pooling, x)
    _, indices = pooling.largest(planes, return_indices=True)
    return planes.shape, indices


def _select_and_scatter_add(params: Any, gradient: Tensor, x: Tensor) -> Tensor:
    """Add each window's gradient to the element that it chose. This is the backward pass of max or min pooling."""
    pooling = _Pooling(params, x)
    shape, indices = _chosen_elements(params, pooling, x)
    zeros = torch.zeros(shape, dtype=gradient.dtype).flatten(2)
    sums = zeros.scatter_add(2, indices.flatten(2), pooling.as_planes(gradient).flatten(2))
    return _pad(pooling.from_planes(sums.reshape(shape)), [(-low, -high) for low, high in params.padding])


def _select_and_gather_add(params: Any, tangent: Tensor, x: Tensor) -> Tensor:
    """Take the tangent of the element that each window chose. This is the same derivative in forward mode."""
    pooling = _Pooling(params, x)
    _, indices = _chosen_elements(params, pooling, x)
    chosen = pooling.as_planes(_pad(tangent, params.padding)).flatten(2).gather(2, indices.flatten(2))
    return pooling.from_planes(chosen.reshape(indices.shape))


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": _convolution,
    "reduce_window_sum": partial(_reduce_window, "sum"),
    "reduce_window_max": partial(_reduce_window, "max"),
    "reduce_window_min": partial(_reduce_window, "min"),
    "select_and_scatter_add": _select_and_scatter_add,
    "select_and_gather_add": _select_and_gather_add,
}
