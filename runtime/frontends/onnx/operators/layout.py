"""Operators that reshape, cut, join or create tensors, and those on sequences of tensors."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from neuronscope.runtime.frontends.onnx.known import number, numbers


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    lengths = numbers(shape)
    return x.reshape(
        [x.shape[axis] if length == 0 and not allowzero else length for axis, length in enumerate(lengths)]
    )


def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    chosen = [] if axes is None else numbers(axes)
    if any(x.shape[axis] != 1 for axis in chosen):
        raise ValueError(f"the axes {chosen} are not all of length 1")
    return x.squeeze(chosen) if chosen else x.squeeze()


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    chosen = numbers(axes)
    rank = x.dim() + len(chosen)
    for axis in sorted(axis + rank if axis < 0 else axis for axis in chosen):
        x = x.unsqueeze(axis)
    return x


def _expand(x: Tensor, shape: Tensor) -> Tensor:
    """Unlike PyTorch's, this broadcasts both ways, so a length of 1 keeps that of `x`."""
    lengths = numbers(shape)
    lengths = [1] * (x.dim() - len(lengths)) + lengths
    own = [1] * (len(lengths) - x.dim()) + list(x.shape)
    return x.expand([kept if length == 1 else length for length, kept in zip(lengths, own, strict=True)])


def _concatenate(*parts: Tensor, axis: int) -> Tensor:
    filled = [part for part in parts if part.shape[axis]] or [parts[0]]
    return filled[0] if len(filled) == 1 else torch.cat(filled, axis)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts = numbers(starts)
    axes = range(len(starts)) if axes is None else numbers(axes)
    steps = [1] * len(starts) if steps is None else numbers(steps)
    for axis, start, end, step in zip(axes, starts, numbers(ends), steps, strict=True):
        length = x.shape[axis]
        # Going backwards, ONNX takes a start before the first element for the first, and Python for none.
        chosen = range(length)[max(start, -length) : end : step]
        if step < 0 and chosen:
            chosen = chosen[::-1]
        cut = slice(chosen[0], chosen[-1] + 1, min(abs(step), length)) if chosen else slice(0)
        x = x[(*[slice(None)] * (axis % x.dim()), cut)]
        if step < 0 and len(chosen) > 1:
            x = x.flip(axis)
    return x


def _split(
    x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int | None = None, outputs: tuple[str, ...]
) -> tuple[Tensor, ...]:
    if split is not None:
        return tuple(x.split(numbers(split), axis))
    length = -(-x.shape[axis] // len(outputs))
    return tuple(_slice(x, part * length, (part + 1) * length, axis) for part in range(len(outputs)))


def _pad(
    x: Tensor, pads: Any, constant_value: Any = None, axes: Any = None, *, mode: str = "constant", value: float = 0
) -> Tensor:
    amounts = numbers(pads)
    axes = range(x.dim()) if axes is None else [axis % x.dim() for axis in numbers(axes)]
    ends = dict(zip(axes, zip(amounts[: len(axes)], amounts[len(axes) :], strict=True), strict=True))
    padded_axes = sorted(axis for axis, pair in ends.items() if any(pair))
    if not padded_axes:
        return x
    if mode == "constant":
        if constant_value is not None and constant_value.numel():
            value = number(constant_value)
        pairs = [ends.get(axis, (0, 0)) for axis in reversed(range(padded_axes[0], x.dim()))]
        return functional.pad(x, [amount for pair in pairs for amount in pair], value=value)
    # PyTorch's other modes pad the last axes, which follow one axis of channels.
    last_axes = list(range(-len(padded_axes), 0))
    moved = x.movedim(padded_axes, last_axes)
    kept_shape = moved.shape[: -len(padded_axes)]
    planes = moved.reshape(1, prod(kept_shape), *moved.shape[len(kept_shape) :])
    amounts = [amount for axis in reversed(padded_axes) for amount in ends[axis]]
    padded = functional.pad(planes, amounts, {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode])
    return padded.reshape(*kept_shape, *padded.shape[2:]).movedim(last_axes, padded_axes)


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "CRD":
        return functional.pixel_shuffle(x, blocksize)
    batch, _, height, width = x.shape
    blocks: Tensor = x.unflatten(1, (blocksize, blocksize, -1)).permute(0, 3, 4, 1, 5, 2)
    return blocks.reshape(batch, -1, height * blocksize, width * blocksize)


def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "CRD":
        return functional.pixel_unshuffle(x, blocksize)
    blocks: Tensor = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


def _triangle(x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else number(k)
    return x.triu(diagonal) if upper else x.tril(diagonal)


def _filled(shape: Tensor, *, value: Tensor | None = None, float_type: torch.dtype) -> Tensor:
    """The result is a view of one number, so that its size costs nothing until it is known to be no shape."""
    scalar = torch.zeros((), dtype=float_type) if value is None else value.reshape(())
    return scalar.expand(numbers(shape))


def _range(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    first, end, step = number(start), number(limit), number(delta)
    return torch.arange(first, end if (end - first) * step > 0 else first, step, dtype=start.dtype)


def _eye(x: Tensor, dtype: torch.dtype | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return (torch.arange(rows)[:, None] + k == torch.arange(columns)).to(dtype or x.dtype)


def _uniform(
    *, shape: Any, dtype: Any = None, low: float = 0, high: float = 1, seed: float = 0, float_type: torch.dtype
) -> Tensor:
    return torch.empty(shape, dtype=dtype or float_type).uniform_(low, high)


def _normal(
    *, shape: Any, dtype: Any = None, mean: float = 0, scale: float = 1, seed: float = 0, float_type: torch.dtype
) -> Tensor:
    return torch.empty(shape, dtype=dtype or float_type).normal_(mean, scale)


def _uniform_like(x: Tensor, dtype: Any = None, low: float = 0, high: float = 1, seed: float = 0) -> Tensor:
    return _uniform(shape=x.shape, dtype=dtype, low=low, high=high, float_type=x.dtype)


def _normal_like(x: Tensor, dtype: Any = None, mean: float = 0, scale: float = 1, seed: float = 0) -> Tensor:
    return _normal(shape=x.shape, dtype=dtype, mean=mean, scale=scale, float_type=x.dtype)


def _split_to_sequence(x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(numbers(split) if split.dim() else number(split), axis))


def _insert(sequence: list[Tensor], tensor: Tensor, position: Tensor | None = None) -> list[Tensor]:
    at = len(sequence) if position is None else number(position)
    return [*sequence[:at], tensor, *sequence[at:]]


def _erase(sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    kept = list(sequence)
    del kept[-1 if position is None else number(position)]
    return kept


OPERATORS: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Size": lambda x: torch.tensor(x.numel()),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:])),
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.dim())))),
    "Expand": _expand,
    "Tile": lambda x, repeats: x.repeat(numbers(repeats)),
    "Concat": _concatenate,
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Trilu": _triangle,
    "BitCast": lambda x, to: x.view(to),
    "ConstantOfShape": _filled,
    "Range": _range,
    "EyeLike": _eye,
    "RandomUniform": _uniform,
    "RandomNormal": _normal,
    "RandomUniformLike": _uniform_like,
    "RandomNormalLike": _normal_like,
    "SequenceEmpty": lambda dtype=None: [],
    "SequenceConstruct": lambda *tensors: list(tensors),
    "SequenceAt": lambda sequence, position: sequence[number(position)],
    "SequenceLength": lambda sequence: torch.tensor(len(sequence)),
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SplitToSequence": _split_to_sequence,
    "ConcatFromSequence": lambda parts, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(parts, axis),
    "Optional": lambda value=None, type=None: value,
    "OptionalGetElement": lambda value: value,
    "OptionalHasElement": lambda value=None: torch.tensor(value is not None),
}
