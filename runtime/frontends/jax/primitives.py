"""JAX's primitives in PyTorch's operators. Each takes its equation's parameters, and then its operands."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import torch
from torch import Tensor

from neuronscope.runtime.frontends.jax import indexing, windows

_SAME_NAME = (
    "abs neg sign floor ceil exp exp2 expm1 log log1p sqrt rsqrt square sin cos tan asin acos atan atan2 sinh cosh "
    "tanh asinh acosh atanh erf erfc lgamma digamma add sub mul pow eq ne lt le gt ge real imag complex"
)
_RENAMED: dict[str, Callable[..., Tensor]] = {
    "add_any": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "rem": torch.fmod,
    "logistic": torch.sigmoid,
    "erf_inv": torch.erfinv,
    "is_finite": torch.isfinite,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shift_left": torch.bitwise_left_shift,
    "shift_right_arithmetic": torch.bitwise_right_shift,
    "le_to": torch.le,
    "lt_to": torch.lt,
    "stop_gradient": torch.detach,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "div": lambda x, y: torch.div(x, y, rounding_mode=None if x.is_floating_point() or x.is_complex() else "trunc"),
    "clamp": lambda low, x, high: x.maximum(low).minimum(high),
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **dict.fromkeys(("convert_element_type", "copy", "name", "sharding_constraint", "reshard"), lambda x: x),
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "reduce_sum": torch.sum,
    "reduce_max": torch.amax,
    "reduce_min": torch.amin,
    "reduce_and": torch.all,
    "reduce_or": torch.any,
    "reduce_prod": lambda x, axes: reduce(torch.prod, sorted(axes, reverse=True), x),
    "argmax": lambda x, axes: x.argmax(axes[0]),
    "argmin": lambda x, axes: x.argmin(axes[0]),
}
_SCANS: dict[str, Callable[..., Tensor]] = {
    "cumsum": torch.cumsum,
    "cumprod": torch.cumprod,
    "cumlogsumexp": torch.logcumsumexp,
    "cummax": lambda x, axis: x.cummax(axis).values,
    "cummin": lambda x, axis: x.cummin(axis).values,
}


def dot_general(params: Any, left: Tensor, right: Tensor) -> Tensor:
    (left_inner, right_inner), (left_batch, right_batch) = params.dimension_numbers
    rows = [axis for axis in range(left.dim()) if axis not in (*left_inner, *left_batch)]
    columns = [axis for axis in range(right.dim()) if axis not in (*right_inner, *right_batch)]
    batch, inner = [left.shape[axis] for axis in left_batch], prod(left.shape[axis] for axis in left_inner)
    row_sizes, column_sizes = [left.shape[axis] for axis in rows], [right.shape[axis] for axis in columns]
    dtype = torch.promote_types(left.dtype, right.dtype) if left.is_floating_point() else params.result_dtype
    flat_rows = [prod(row_sizes)] if batch else row_sizes
    left = left.permute((*left_batch, *rows, *left_inner)).reshape((*batch, *flat_rows, inner))
    right = right.permute((*right_batch, *right_inner, *columns)).reshape((*batch, inner, prod(column_sizes)))
    if (
        dtype.itemsize == 2 and dtype.is_floating_point and params.result_dtype == torch.float32
    ):  # The sums are kept wide.
        left, right = left.to(dtype).reshape(prod(batch), -1, inner), right.to(dtype).reshape(prod(batch), inner, -1)
        wide = torch.bmm(left, right, torch.float32) if batch else torch.mm(left[0], right[0], torch.float32)
        return wide.reshape((*batch, *row_sizes, *column_sizes))
    return (left.to(dtype) @ right.to(dtype)).reshape((*batch, *row_sizes, *column_sizes))


def broadcast_in_dim(params: Any, x: Tensor) -> Tensor:
    sizes = dict(zip(params.broadcast_dimensions, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(params.shape))]).expand(params.shape)


def iota(params: Any) -> Tensor:
    sizes = [length if axis == params.dimension else 1 for axis, length in enumerate(params.shape)]
    return torch.arange(sizes[params.dimension]).to(params.result_dtype).reshape(sizes).expand(params.shape)


def select_n(_: Any, which: Tensor, chosen: Tensor, *others: Tensor) -> Tensor:
    for number, other in enumerate(others, 1):
        chosen = torch.where(which if which.dtype == torch.bool else which == number, other, chosen)
    return chosen


def pad(params: Any, x: Tensor, value: Tensor) -> Tensor:
    config = params.padding_config
    sizes = [
        max(low, 0) + max(high, 0) + length + max(length - 1, 0) * gap
        for (low, high, gap), length in zip(config, x.shape, strict=True)
    ]
    result = value.expand(sizes).clone()
    result[
        tuple(
            slice(max(low, 0), size - max(high, 0), gap + 1)
            for (low, high, gap), size in zip(config, sizes, strict=True)
        )
    ] = x
    return result[
        tuple(slice(max(-low, 0), size + min(high, 0)) for (low, high, _), size in zip(config, sizes, strict=True))
    ]


def sort(params: Any, *operands: Tensor) -> list[Tensor]:
    if params.num_keys > 1:
        raise NotImplementedError("with several keys")
    values, order = operands[0].sort(dim=params.dimension, stable=True)
    return [values, *(item.gather(params.dimension, order) for item in operands[1:])]


def _rounded(params: Any, x: Tensor) -> Tensor:
    return x.round() if params.rounding_method else (x + 0.5 * x.sign()).trunc()


def _ignoring_params(function: Callable[..., Tensor], _: Any, *operands: Tensor) -> Tensor:
    return function(*operands)


def _reduced(function: Callable[..., Tensor], params: Any, x: Tensor) -> Tensor:
    return function(x, tuple(params.axes)) if params.axes else x


def _scanned(function: Callable[..., Tensor], params: Any, x: Tensor) -> Tensor:
    return function(x.flip(params.axis), params.axis).flip(params.axis) if params.reverse else function(x, params.axis)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: partial(_ignoring_params, function) for name, function in _RENAMED.items()},
    **{name: partial(_reduced, function) for name, function in _REDUCTIONS.items()},
    **{name: partial(_scanned, function) for name, function in _SCANS.items()},
    **{function.__name__: function for function in (dot_general, broadcast_in_dim, iota, select_n, pad, sort)},
    **indexing.PRIMITIVES,
    **windows.PRIMITIVES,
    "round": _rounded,
    "integer_pow": lambda params, x: x**params.y,
    "reshape": lambda params, x: (x if params.dimensions is None else x.permute(params.dimensions)).reshape(
        params.new_sizes
    ),
    "squeeze": lambda params, x: x.squeeze(params.dimensions),
    "transpose": lambda params, x: x.permute(params.permutation),
    "rev": lambda params, x: x.flip(params.dimensions),
    "tile": lambda params, x: x.repeat(params.reps),
    "concatenate": lambda params, *parts: torch.cat(parts, params.dimension),
    "stack": lambda params, *parts: torch.stack(parts, params.axis),
    "unstack": lambda params, x: x.unbind(params.axis),
    "split": lambda params, x: x.split([*map(int, params.sizes)], params.axis),
    "slice": lambda params, x: x[
        tuple(map(slice, params.start_indices, params.limit_indices, params.strides or [1] * x.dim()))
    ],
    "top_k": lambda params, x: tuple(x.topk(params.k, getattr(params, "axis", -1))),
    **dict.fromkeys(("debug_print", "debug_callback"), lambda *_: []),
}
