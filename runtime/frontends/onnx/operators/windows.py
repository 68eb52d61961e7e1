"""Convolution and pooling. ONNX may pad the two ends of an axis differently, and PyTorch pads them alike."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Ints = Sequence[int] | None
Padding = list[tuple[int, int]]


class _Window(NamedTuple):
    """How a window moves over each spatial axis."""

    sizes: list[int]
    strides: list[int]
    dilations: list[int]
    padding: Padding

    @property
    def reaches(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.sizes, self.dilations, strict=True)]

    @property
    def is_native_pooling(self) -> bool:
        """Tell whether PyTorch's pooling can do the padding itself."""
        return all(low == high <= size // 2 for (low, high), size in zip(self.padding, self.sizes, strict=True))


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    smaller = total // 2
    return (smaller, total - smaller) if auto_pad == "SAME_UPPER" else (total - smaller, smaller)


def _window(x: Tensor, sizes: Sequence[int], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str) -> _Window:
    rank = x.dim() - 2
    if not 1 <= rank <= 3:
        raise NotImplementedError(f"with {rank} spatial axes")
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    window = _Window(list(sizes), list(strides or [1] * rank), list(dilations or [1] * rank), padding)
    if min(*window.sizes, *window.strides, *window.dilations) < 1:
        raise ValueError("its window's sizes, strides and dilations must be positive")
    if not auto_pad.startswith("SAME"):
        return window
    axes = zip(x.shape[2:], window.strides, window.reaches, strict=True)
    totals = [max((length - 1) // stride * stride + reach - length, 0) for length, stride, reach in axes]
    return window._replace(padding=[_halves(total, auto_pad) for total in totals])


def _pad(x: Tensor, padding: Padding, value: float = 0) -> Tensor:
    amounts = [amount for pair in reversed(padding) for amount in pair]
    return functional.pad(x, amounts, value=value) if any(amounts) else x


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _window(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    even = [max(min(pair), 0) for pair in window.padding]
    x = _pad(x, [(low - both, high - both) for (low, high), both in zip(window.padding, even, strict=True)])
    return torch.convolution(x, weight, bias, window.strides, even, window.dilations, False, [0] * len(even), group)


def _convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _window(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    rank = len(window.sizes)
    extra = list(output_padding or [0] * rank)
    cropping = window.padding
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape or [length * stride for length, stride in zip(x.shape[2:], window.strides, strict=True)]
        axes = zip(x.shape[2:], window.strides, window.reaches, extra, wanted[-rank:], strict=True)
        totals = [(length - 1) * stride + reach + more - goal for length, stride, reach, more, goal in axes]
        extra = [more + max(-total, 0) for more, total in zip(extra, totals, strict=True)]
        cropping = [_halves(max(total, 0), auto_pad) for total in totals]
    even = [min(pair) for pair in cropping]
    result = torch.convolution(x, weight, bias, window.strides, even, window.dilations, True, extra, group)
    return _pad(result, [(both - low, both - high) for (low, high), both in zip(cropping, even, strict=True)])


def _overhang(x: Tensor, window: _Window, ceil_mode: int) -> Padding:
    """Return the further padding that a last, partial window needs. No window starts past the input's end."""
    overhang = []
    for length, stride, reach, (low, high) in zip(
        x.shape[2:], window.strides, window.reaches, window.padding, strict=True
    ):
        last_start = -(-(low + length + high - reach) // stride) * stride
        has_partial_window = ceil_mode and last_start < low + length
        overhang.append((0, last_start + reach - low - length - high if has_partial_window else 0))
    return overhang


def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    outputs: tuple[str, ...],
) -> Any:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    pool = getattr(functional, f"max_pool{len(window.sizes)}d")
    values = x if x.is_floating_point() else x.float()
    wants_indices = any(outputs[1:])
    if wants_indices and (storage_order or not window.is_native_pooling):
        raise NotImplementedError("with indices, if those are column-major or its padding is uneven")
    if not window.is_native_pooling:
        padded = _pad(_pad(values, window.padding, -inf), _overhang(x, window, ceil_mode), -inf)
        return pool(padded, window.sizes, window.strides, 0, window.dilations).to(x.dtype)
    even = [low for low, _ in window.padding]
    pooled = pool(values, window.sizes, window.strides, even, window.dilations, bool(ceil_mode), wants_indices)
    if not wants_indices:
        return pooled.to(x.dtype)
    # PyTorch counts positions within a channel, and ONNX within the whole tensor.
    channel_starts = torch.arange(0, x.numel(), prod(x.shape[2:])).reshape(*x.shape[:2], *[1] * len(even))
    return pooled[0].to(x.dtype), pooled[1] + channel_starts


def _window_sums(padded: Tensor, window: _Window) -> Tensor:
    if set(window.dilations) == {1} and len(window.sizes) > 1:
        pool = getattr(functional, f"avg_pool{len(window.sizes)}d")
        sums: Tensor = pool(padded, window.sizes, window.strides, divisor_override=1)
        return sums
    for axis, (reach, stride, dilation) in enumerate(
        zip(window.reaches, window.strides, window.dilations, strict=True)
    ):
        padded = padded.unfold(axis + 2, reach, stride)[..., ::dilation].sum(-1)
    return padded


def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Any:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    if window.is_native_pooling and set(window.dilations) == {1}:
        pool = getattr(functional, f"avg_pool{len(window.sizes)}d")
        even = [low for low, _ in window.padding]
        return pool(x, window.sizes, window.strides, even, bool(ceil_mode), bool(count_include_pad))
    overhang = _overhang(x, window, ceil_mode)
    counted = _pad(torch.ones(1, 1, *x.shape[2:], dtype=x.dtype), window.padding, count_include_pad)
    sums = _window_sums(_pad(_pad(x, window.padding), overhang), window)
    return sums / _window_sums(_pad(counted, overhang), window)


def _norm_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    powers = _pad(_pad(x.abs().pow(p), window.padding), _overhang(x, window, ceil_mode))
    return _window_sums(powers, window).pow(1 / p)


def _spatial_axes(x: Tensor) -> list[int]:
    return list(range(2, x.dim()))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Conv": convolve,
    "ConvTranspose": _convolve_transposed,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "LpPool": _norm_pool,
    "GlobalAveragePool": lambda x: x.mean(_spatial_axes(x), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(_spatial_axes(x), keepdim=True),
    "GlobalLpPool": lambda x, p=2: torch.linalg.vector_norm(x, p, _spatial_axes(x), keepdim=True),
}
