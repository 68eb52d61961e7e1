"""Resize and GridSample. The usual cases are PyTorch's own operators, and the rest gather along each axis."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from neuronscope.runtime.frontends.onnx.known import numbers

MAX_LENGTH = 2**24
"""The positions along an axis are computed for real, even in a shape-only run."""
_NATIVE_MODES = {
    ("linear", 1): "linear",
    ("linear", 2): "bilinear",
    ("linear", 3): "trilinear",
    ("cubic", 2): "bicubic",
}
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Axis(NamedTuple):
    length: int
    new_length: int
    scale: float

    def positions(self, transformation: str) -> Any:
        """Return where in the input each element of the result lies."""
        steps = np.arange(self.new_length, dtype=np.float64)
        centres = (steps + 0.5) / self.scale - 0.5
        match transformation:
            case "half_pixel":
                return centres
            case "half_pixel_symmetric":
                return centres + self.length / 2 * (1 - self.new_length / (self.length * self.scale))
            case "pytorch_half_pixel":
                return centres if self.new_length > 1 else steps
            case "tf_half_pixel_for_nn":
                return centres + 0.5
            case "align_corners":
                return steps * (self.length - 1) / (self.new_length - 1) if self.new_length > 1 else steps
            case "asymmetric":
                return steps / self.scale
        raise NotImplementedError(f"with {transformation} coordinates")


def _resized_axes(x: Tensor, scales: Any, sizes: Tensor | None, axes: Any, policy: str) -> dict[int, _Axis]:
    axes = [axis % x.dim() for axis in axes or range(x.dim())]
    lengths = [x.shape[axis] for axis in axes]
    if sizes is None or not sizes.numel():
        factors = numbers(scales)
        new_lengths = [int(np.float32(factor) * length) for factor, length in zip(factors, lengths, strict=True)]
    else:
        new_lengths = numbers(sizes)
        factors = [new / old for new, old in zip(new_lengths, lengths, strict=True)]
        if policy != "stretch":
            factors = [min(factors) if policy == "not_larger" else max(factors)] * len(axes)
            new_lengths = [int(factors[0] * length + 0.5) for length in lengths]
    if not all(0 < length <= MAX_LENGTH for length in new_lengths):
        raise ValueError(f"the new lengths {new_lengths} are not between 1 and {MAX_LENGTH:,}")
    resized = dict(zip(axes, map(_Axis, lengths, new_lengths, factors), strict=True))
    return {axis: item for axis, item in resized.items() if item.scale != 1}


def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Any = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:  # The scales were then the second input, and there was one way to place and round.
        return _upsample(x, roi, mode=mode)
    resized = _resized_axes(x, scales, sizes, axes, keep_aspect_ratio_policy)
    positions = {axis: item.positions(coordinate_transformation_mode) for axis, item in resized.items()}
    if mode == "nearest":
        return _nearest(x, {axis: _ROUNDINGS[nearest_mode](places) for axis, places in positions.items()})
    if resized and not antialias and not exclude_outside and (mode == "linear" or cubic_coeff_a == -0.75):
        native = _interpolated_natively(x, positions, mode)
        if native is not None:
            return native
    values = x if x.is_floating_point() else x.float()
    for axis, item in resized.items():
        stretch = 1 / min(item.scale, 1) if antialias else 1
        values = _interpolated(values, axis, positions[axis], mode, cubic_coeff_a, stretch, bool(exclude_outside))
    return values.to(x.dtype)


def _upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    settings: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return _resize(x, None, scales, mode=mode.removeprefix("bi"), opset=11, **settings)


def _native_size(x: Tensor, positions: dict[int, Any]) -> list[int] | None:
    """Return the result's spatial lengths, or None if PyTorch cannot resize these axes."""
    if not positions or min(positions) < 2 or x.dim() > 5 or not x.is_floating_point():
        return None
    return [len(positions[axis]) if axis in positions else x.shape[axis] for axis in range(2, x.dim())]


def _nearest(x: Tensor, rounded: dict[int, Any]) -> Tensor:
    sources = {axis: places.clip(0, x.shape[axis] - 1).astype(np.int64) for axis, places in rounded.items()}
    size = _native_size(x, sources)
    if size and all(
        np.array_equal(places, np.arange(len(places)) * x.shape[axis] // len(places))
        for axis, places in sources.items()
    ):
        return functional.interpolate(x, size)
    for axis, places in sources.items():
        x = x.index_select(axis, torch.tensor(places))
    return x


def _interpolated_natively(x: Tensor, positions: dict[int, Any], mode: str) -> Tensor | None:
    """Return the result of PyTorch's operator, or None if that cannot read from these positions."""
    size = _native_size(x, positions)
    if size is None or (mode, len(size)) not in _NATIVE_MODES:
        return None
    axes = {axis: _Axis(x.shape[axis], size[axis - 2], size[axis - 2] / x.shape[axis]) for axis in positions}
    for transformation in ("half_pixel", "align_corners"):
        if all(np.allclose(positions[axis], item.positions(transformation)) for axis, item in axes.items()):
            aligns_corners = transformation == "align_corners"
            return functional.interpolate(x, size, mode=_NATIVE_MODES[mode, len(size)], align_corners=aligns_corners)
    return None


def _interpolated(
    x: Tensor, axis: int, positions: Any, mode: str, cubic_a: float, stretch: float, excludes_outside: bool
) -> Tensor:
    """Add up the weighted neighbours of each position. Against aliasing, the filter is `stretch` times as wide."""
    radius = math.ceil({"linear": 1, "cubic": 2}[mode] * stretch)
    neighbours = np.floor(positions)[:, None] + np.arange(1 - radius, radius + 1)
    distances = np.abs(neighbours - positions[:, None]) / stretch
    if mode == "linear":
        weights = np.maximum(1 - distances, 0)
    else:  # This is Keys's cubic convolution kernel.
        inner = ((cubic_a + 2) * distances - (cubic_a + 3)) * distances**2 + 1
        outer = cubic_a * (((distances - 5) * distances + 8) * distances - 4)
        weights = np.select([distances <= 1, distances < 2], [inner, outer])
    inside = neighbours.clip(0, x.shape[axis] - 1)
    if excludes_outside:
        weights[inside != neighbours] = 0
    weights /= weights.sum(1, keepdims=True)
    gathered = x.movedim(axis, -1)[..., torch.tensor(inside.astype(np.int64))]
    return (gathered * torch.tensor(weights, dtype=x.dtype)).sum(-1).movedim(-1, axis)


def _grid_sample(
    x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return functional.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


def _affine_grid(theta: Tensor, size: Tensor, align_corners: int = 0) -> Tensor:
    return functional.affine_grid(theta, numbers(size), bool(align_corners))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Resize": _resize,
    "Upsample": _upsample,
    "GridSample": _grid_sample,
    "AffineGrid": _affine_grid,
}
