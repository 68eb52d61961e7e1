"""Operators that read or write through indices. ONNX counts a negative index from the end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from neuronscope.runtime.fences.pytorch import ShapeOnlyTensor
from neuronscope.runtime.frontends.onnx.known import is_known, is_scalar, number, numbers
from neuronscope.runtime.frontends.pytorch.recorder import not_recording


def _reduction(name: str) -> str:
    names = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
    if name not in names:
        raise NotImplementedError(f"with the reduction '{name}'")
    return names[name]


def _from_the_start(indices: Tensor, length: int) -> Tensor:
    indices = indices.long()
    if is_known(indices) and min(numbers(indices), default=0) >= 0:
        return indices
    return torch.where(indices < 0, indices + length, indices)


def _is_embedding(table: Tensor, indices: Tensor) -> bool:
    """An embedding can be sharded and quantized as a layer, but it refuses negative ids in any call."""
    if not isinstance(table, torch.nn.Parameter) or table.dim() != 2:
        return False
    with not_recording():
        return isinstance(indices, ShapeOnlyTensor) or not bool((indices < 0).any())


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis = range(x.dim())[axis]
    if is_scalar(indices):
        row = x.select(axis, number(indices))
        return row.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    if axis == 0 and _is_embedding(x, indices):
        return functional.embedding(indices, x)
    # PyTorch would read an index without axes as a Python number.
    picked = x[(*[slice(None)] * axis, torch.atleast_1d(indices))]
    return picked if indices.dim() else picked.squeeze(axis)


def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    rows = indices.unsqueeze(0)  # The added axis keeps a lone index a tensor.
    batches = [torch.arange(x.shape[axis]).reshape(-1, *[1] * (indices.dim() - axis - 2)) for axis in range(batch_dims)]
    return x[(*batches, *rows.unbind(-1))].squeeze(0)


def _scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none") -> Tensor:
    indices = _from_the_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _reduction(reduction))


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    depth = indices.shape[-1]
    columns = indices.reshape(-1, depth).unbind(1)
    updates = updates.reshape(len(columns[0]), *x.shape[depth:])
    if reduction in ("none", "add"):
        return x.index_put(columns, updates, accumulate=reduction == "add")
    rows = torch.zeros_like(columns[0])
    for column, length in zip(columns, x.shape, strict=False):
        rows = rows * length + _from_the_start(column, length)
    spread = rows.reshape(-1, *[1] * (updates.dim() - 1)).expand(updates.shape)
    return x.flatten(0, depth - 1).scatter_reduce(0, spread, updates, _reduction(reduction)).reshape(x.shape)


def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    classes = int(number(depth))
    is_hot = _from_the_start(indices, classes).unsqueeze(-1) == torch.arange(classes)
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


def _compress(x: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    positions = condition.nonzero().flatten()
    return x.flatten().index_select(0, positions) if axis is None else x.index_select(axis, positions)


def _reverse_sequence(x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    x = x.movedim((batch_axis, time_axis), (0, 1))
    steps = torch.arange(x.shape[1])
    sources = torch.where(steps < lengths[:, None], lengths[:, None] - 1 - steps, steps)
    return x[torch.arange(len(x))[:, None], sources].movedim((0, 1), (batch_axis, time_axis))


def _update_cache(
    cache: Tensor, update: Tensor, write_indices: Tensor | None = None, axis: int = -2, mode: str = "linear"
) -> Tensor:
    cache, update = cache.movedim(axis, 1), update.movedim(axis, 1)
    positions = torch.arange(update.shape[1])[None]
    if write_indices is not None:
        positions = positions + write_indices[:, None]
    if mode == "circular":
        positions = positions % cache.shape[1]
    return cache.index_put((torch.arange(len(cache))[:, None], positions), update).movedim(1, axis)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, _from_the_start(indices, x.shape[axis])),
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _update_cache,
    "OneHot": _one_hot,
    "NonZero": lambda x: x.nonzero().T,
    "Compress": _compress,
    "ReverseSequence": _reverse_sequence,
}
