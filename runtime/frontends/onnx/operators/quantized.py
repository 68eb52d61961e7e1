"""Quantized operators. Their products are computed in floats, on weights that are stored narrow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from neuronscope.runtime.frontends.onnx.known import is_scalar, number
from neuronscope.runtime.frontends.onnx.operators.windows import Ints, convolve


def _along(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Any:
    """Lay out scales or zero points to broadcast with `x`. There is one in all, or for each channel, or each block."""
    if is_scalar(values):
        return number(values)
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if values.dim() == 1 and values.numel() > 1:
        return values.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))
    return values.reshape(()) if values.numel() == 1 else values


def _centred(x: Tensor, zero_point: Tensor | None, axis: int, dtype: torch.dtype, block_size: int = 0) -> Any:
    if zero_point is None or (is_scalar(zero_point) and number(zero_point) == 0):
        return x.to(dtype)
    return x.to(dtype) - _along(zero_point.to(dtype), x, axis, block_size)


def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: torch.dtype | None = None,
) -> Any:
    # FP16 would not hold every 16-bit integer.
    exact_type = torch.float32 if x.itemsize > 1 and not x.is_floating_point() else scale.dtype
    values = _centred(x, zero_point, axis, exact_type, block_size) * _along(scale, x, axis, block_size)
    return values.to(output_dtype or scale.dtype)


def _quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: torch.dtype | None = None,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    dtype = (output_dtype or torch.uint8) if zero_point is None else zero_point.dtype
    values = x / _along(scale, x, axis, block_size)
    if dtype.is_floating_point:
        return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    values = values.round()
    if zero_point is not None:
        values = values + _along(zero_point.to(values.dtype), x, axis, block_size)
    return values.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    lowest, highest = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = torch.where(highest == lowest, 1, (highest - lowest) / 255)
    zero_point = (-lowest / scale).round().clamp(0, 255).to(torch.uint8)
    return _quantize(x, scale, zero_point), scale, zero_point


def _integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None, *, float_type: torch.dtype
) -> Any:
    dtype = _summing_type(float_type)
    return (_centred(a, a_zero, -2, dtype) @ _centred(b, b_zero, -1, dtype)).to(torch.int32)


def _summing_type(float_type: torch.dtype) -> torch.dtype:
    """The sums of 8-bit products overflow FP16."""
    return torch.bfloat16 if float_type == torch.float16 else float_type


def _scaled_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Any:
    product = _dequantize(a, a_scale.float(), a_zero, -2) @ _dequantize(b, b_scale.float(), b_zero, -1)
    return _quantize(product, scale.float(), zero, -2)


def _integer_convolution(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    float_type: torch.dtype,
) -> Tensor:
    dtype = _summing_type(float_type)
    x, weight = _centred(x, x_zero, 1, dtype), _centred(weight, weight_zero, 0, dtype)
    sums = convolve(x, weight, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
    return sums.round().to(torch.int32)


def _scaled_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Any:
    x, weight = _dequantize(x, x_scale, x_zero), _dequantize(weight, weight_scale, weight_zero, 0)
    if bias is not None:
        bias = bias.to(x.dtype) * (x_scale * weight_scale)
    sums = convolve(x, weight, bias, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
    return _quantize(sums, scale, zero)


OPERATORS: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "MatMulInteger": _integer_matmul,
    "QLinearMatMul": _scaled_matmul,
    "ConvInteger": _integer_convolution,
    "QLinearConv": _scaled_convolution,
}
