"""Fourier transforms. In ONNX, a last axis of length 2 holds real and imaginary parts, and one of 1 real numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from neuronscope.runtime.frontends.onnx.known import number


def _values(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # PyTorch transforms no narrower type.
    return wide[..., 0] if x.shape[-1] == 1 else torch.view_as_complex(wide.contiguous())


def _parts(values: Tensor, dtype: torch.dtype) -> Tensor:
    return (torch.view_as_real(values) if values.is_complex() else values.unsqueeze(-1)).to(dtype)


def _transform(
    x: Tensor, length: Tensor | None = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> Tensor:
    default_axis = -2 if opset >= 20 else 1
    along = range(x.dim())[default_axis if axis is None else number(axis)]
    if inverse:
        function = torch.fft.irfft if onesided else torch.fft.ifft
    else:
        function = torch.fft.rfft if onesided else torch.fft.fft
    return _parts(function(_values(x), None if length is None else number(length), along), x.dtype)


def _short_time_transform(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, onesided: int = 1
) -> Tensor:
    frame_length = len(window) if window is not None else number(length)
    frames = _values(x if x.dim() == 3 else x.unsqueeze(-1)).unfold(1, frame_length, number(step))
    if window is not None:
        frames = frames * window
    return _parts(torch.fft.rfft(frames) if onesided else torch.fft.fft(frames), x.dtype)


OPERATORS: dict[str, Callable[..., Any]] = {"DFT": _transform, "STFT": _short_time_transform}
