"""Reductions, running sums, softmax and top-k."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from neuronscope.runtime.frontends.onnx.known import number, numbers

Reduction = Callable[[Tensor, list[int], bool], Tensor]


def _reducing(function: Reduction) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = [] if axes is None else numbers(axes)
        if x.dim() == 0 or (noop_with_empty_axes and not chosen):
            # The steps around the reduction, such as squaring, still apply.
            return function(x.unsqueeze(0), [0], False).to(x.dtype)
        return function(x, chosen or list(range(x.dim())), bool(keepdims)).to(x.dtype)

    return reduce


def _as_float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keep else x.squeeze(axes)


def _extreme(function: Reduction, of_nothing: float) -> Reduction:
    """ONNX defines the largest and the smallest of no elements, and PyTorch does not."""

    def extreme(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        if x.numel():
            return function(x, axes, keep)
        value = of_nothing > 0 if x.dtype == torch.bool else of_nothing
        return torch.full(x.sum(axes, keep).shape, value, dtype=x.dtype)

    return extreme


def _position_of(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def position(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return position


def _running(function: Callable[[Tensor, int], Tensor], start: float) -> Callable[..., Tensor]:
    def running(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
        along = number(axis)
        values = x.flip(along) if reverse else x
        if exclusive:
            first = torch.full_like(values.narrow(along, 0, 1), start)
            values = torch.cat([first, values.narrow(along, 0, x.shape[along] - 1)], along)
        values = function(values, along).to(x.dtype)
        return values.flip(along) if reverse else values

    return running


def _over_rows(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def over_rows(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, range(x.dim())[-1 if axis is None else axis])  # A shape-only call checks no axis.
        # In earlier versions, a row is all the axes from `axis` on.
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return over_rows


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def _top(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    return tuple(x.topk(number(k), axis, bool(largest)))


def _normalize(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    return torch.nn.functional.normalize(x, p, axis, eps=torch.finfo(x.dtype).tiny)


OPERATORS: dict[str, Callable[..., Any]] = {
    "ReduceSum": _reducing(torch.sum),
    "ReduceMean": _reducing(lambda x, axes, keep: _as_float(x).mean(axes, keep)),
    "ReduceProd": _reducing(_product),
    "ReduceMax": _reducing(_extreme(torch.amax, -inf)),
    "ReduceMin": _reducing(_extreme(torch.amin, inf)),
    "ReduceL1": _reducing(lambda x, axes, keep: torch.linalg.vector_norm(_as_float(x), 1, axes, keep)),
    "ReduceL2": _reducing(lambda x, axes, keep: torch.linalg.vector_norm(_as_float(x), 2, axes, keep)),
    "ReduceSumSquare": _reducing(lambda x, axes, keep: x.square().sum(axes, keep)),
    "ReduceLogSum": _reducing(lambda x, axes, keep: x.sum(axes, keep).log()),
    "ReduceLogSumExp": _reducing(torch.logsumexp),
    "ArgMax": _position_of(torch.argmax),
    "ArgMin": _position_of(torch.argmin),
    "CumSum": _running(torch.cumsum, 0),
    "CumProd": _running(torch.cumprod, 1),
    "Softmax": _over_rows(torch.softmax),
    "LogSoftmax": _over_rows(torch.log_softmax),
    "Hardmax": _over_rows(_hardmax),
    "TopK": _top,
    "LpNormalization": _normalize,
}
