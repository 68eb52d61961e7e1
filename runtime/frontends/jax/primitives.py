"""JAX's primitives, written with PyTorch's operators.

Each function in `PRIMITIVES` takes its equation's parameters as attributes of `params`, and then its operands.
`params.result_dtype` is the type of the first result, and the caller converts every result to its proper type. A
function raises `NotImplementedError` for a case that it lacks, with words that complete "is not supported".
"""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import torch
from torch import Tensor

from neuronscope.runtime.frontends.jax import bits, indexing, windows


def _divide(x: Tensor, y: Tensor) -> Tensor:
    is_integer = not (x.is_floating_point() or x.is_complex())
    return torch.div(x, y, rounding_mode="trunc" if is_integer else None)


_SAME_NAME = (
    "abs neg sign floor ceil exp exp2 expm1 log log1p sqrt rsqrt square sin cos tan asin acos atan atan2 sinh cosh "
    "tanh asinh acosh atanh erf erfc lgamma digamma add sub mul pow eq ne lt le gt ge real imag complex nextafter"
)
_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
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
    "div": _divide,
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
_CUMULATIVE: dict[str, Callable[..., Tensor]] = {
    "cumsum": torch.cumsum,
    "cumprod": torch.cumprod,
    "cumlogsumexp": torch.logcumsumexp,
    "cummax": lambda x, axis: x.cummax(axis).values,
    "cummin": lambda x, axis: x.cummin(axis).values,
}


def _dot_general(params: Any, left: Tensor, right: Tensor) -> Tensor:
    """Equinox writes a layer as `weight @ x`, and the passes take the second factor for the weight."""
    inner_axes, batch_axes = params.dimension_numbers
    if not params.has_weight_on_left:
        return _multiply(left, right, inner_axes, batch_axes, params.result_dtype)
    swapped = _multiply(right, left, inner_axes[::-1], batch_axes[::-1], params.result_dtype)
    first_of_left = right.dim() - len(inner_axes[1])
    axes = range(swapped.dim())
    batch_count = len(batch_axes[0])
    return swapped.permute((*axes[:batch_count], *axes[first_of_left:], *axes[batch_count:first_of_left]))


def _multiply(left: Tensor, right: Tensor, inner_axes: Any, batch_axes: Any, result_dtype: torch.dtype) -> Tensor:
    """Bring both sides into the shape of a matmul, multiply them, and give the result its axes back."""
    left_inner, right_inner = inner_axes
    left_batch, right_batch = batch_axes
    row_axes = [axis for axis in range(left.dim()) if axis not in (*left_inner, *left_batch)]
    column_axes = [axis for axis in range(right.dim()) if axis not in (*right_inner, *right_batch)]
    batch_shape = [left.shape[axis] for axis in left_batch]
    row_shape = [left.shape[axis] for axis in row_axes]
    column_shape = [right.shape[axis] for axis in column_axes]
    inner = prod(left.shape[axis] for axis in left_inner)
    result_shape = (*batch_shape, *row_shape, *column_shape)
    dtype = torch.promote_types(left.dtype, right.dtype) if left.is_floating_point() else result_dtype

    matmul_rows = [prod(row_shape)] if batch_shape else row_shape
    left = left.permute((*left_batch, *row_axes, *left_inner)).reshape((*batch_shape, *matmul_rows, inner))
    right = right.permute((*right_batch, *right_inner, *column_axes)).reshape((*batch_shape, inner, prod(column_shape)))
    keeps_wide_sums = dtype.itemsize == 2 and dtype.is_floating_point and result_dtype == torch.float32
    if not keeps_wide_sums:
        return (left.to(dtype) @ right.to(dtype)).reshape(result_shape)

    # Only `mm` and `bmm` can multiply 16-bit values and return the sums in FP32.
    left = left.to(dtype).reshape(prod(batch_shape), -1, inner)
    right = right.to(dtype).reshape(prod(batch_shape), inner, -1)
    if batch_shape:
        return torch.bmm(left, right, torch.float32).reshape(result_shape)
    return torch.mm(left[0], right[0], torch.float32).reshape(result_shape)


def _broadcast_in_dim(params: Any, x: Tensor) -> Tensor:
    lengths = dict(zip(params.broadcast_dimensions, x.shape, strict=True))
    shape = [lengths.get(axis, 1) for axis in range(len(params.shape))]
    return x.reshape(shape).expand(params.shape)


def _iota(params: Any) -> Tensor:
    shape = [length if axis == params.dimension else 1 for axis, length in enumerate(params.shape)]
    return torch.arange(shape[params.dimension]).to(params.result_dtype).reshape(shape).expand(params.shape)


def _select_n(params: Any, which: Tensor, first_case: Tensor, *other_cases: Tensor) -> Tensor:
    result = first_case
    for number, case in enumerate(other_cases, start=1):
        is_chosen = which if which.dtype == torch.bool else which == number
        result = torch.where(is_chosen, case, result)
    return result


def _pad(params: Any, x: Tensor, value: Tensor) -> Tensor:
    """Pad each axis at both ends and between its elements. Negative padding crops the result afterwards."""
    padded_shape = []
    places_of_x = []
    kept = []
    for (low, high, gap), length in zip(params.padding_config, x.shape, strict=True):
        start = max(low, 0)
        end = start + length + max(length - 1, 0) * gap
        padded_length = end + max(high, 0)
        padded_shape.append(padded_length)
        places_of_x.append(slice(start, end, gap + 1))
        kept.append(slice(max(-low, 0), padded_length + min(high, 0)))
    result = value.expand(padded_shape).clone()
    result[tuple(places_of_x)] = x
    return result[tuple(kept)]


def _sort(params: Any, keys: Tensor, *others: Tensor) -> list[Tensor]:
    if params.num_keys > 1:
        raise NotImplementedError("with several keys")
    sorted_keys, order = keys.sort(dim=params.dimension, stable=True)
    return [sorted_keys, *(other.gather(params.dimension, order) for other in others)]


def _round(params: Any, x: Tensor) -> Tensor:
    if params.rounding_method:  # Method 1 rounds a half to the even neighbour, and method 0 away from zero.
        return x.round()
    return (x + 0.5 * x.sign()).trunc()


def _reshape(params: Any, x: Tensor) -> Tensor:
    if params.dimensions is not None:
        x = x.permute(params.dimensions)
    return x.reshape(params.new_sizes)


def _slice(params: Any, x: Tensor) -> Tensor:
    strides = params.strides or [1] * x.dim()
    return x[tuple(map(slice, params.start_indices, params.limit_indices, strides))]


def _apply_elementwise(function: Callable[..., Tensor], params: Any, *operands: Tensor) -> Tensor:
    return function(*operands)


def _apply_reduction(function: Callable[..., Tensor], params: Any, x: Tensor) -> Tensor:
    if not params.axes:  # PyTorch would take an empty list to mean every axis.
        return x
    return function(x, tuple(params.axes))


def _apply_cumulative(function: Callable[..., Tensor], params: Any, x: Tensor) -> Tensor:
    if params.reverse:
        return function(x.flip(params.axis), params.axis).flip(params.axis)
    return function(x, params.axis)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: partial(_apply_elementwise, function) for name, function in _ELEMENTWISE.items()},
    **{name: partial(_apply_reduction, function) for name, function in _REDUCTIONS.items()},
    **{name: partial(_apply_cumulative, function) for name, function in _CUMULATIVE.items()},
    **bits.PRIMITIVES,
    **indexing.PRIMITIVES,
    **windows.PRIMITIVES,
    "dot_general": _dot_general,
    "broadcast_in_dim": _broadcast_in_dim,
    "iota": _iota,
    "select_n": _select_n,
    "pad": _pad,
    "sort": _sort,
    "round": _round,
    "reshape": _reshape,
    "slice": _slice,
    "integer_pow": lambda params, x: x**params.y,
    "squeeze": lambda params, x: x.squeeze(params.dimensions),
    "transpose": lambda params, x: x.permute(params.permutation),
    "rev": lambda params, x: x.flip(params.dimensions),
    "tile": lambda params, x: x.repeat(params.reps),
    "concatenate": lambda params, *parts: torch.cat(parts, params.dimension),
    "stack": lambda params, *parts: torch.stack(parts, params.axis),
    "unstack": lambda params, x: x.unbind(params.axis),
    "split": lambda params, x: x.split([int(size) for size in params.sizes], params.axis),
    "top_k": lambda params, x: tuple(x.topk(params.k, getattr(params, "axis", -1))),
    "device_put": lambda params, *operands: operands,
    "optimization_barrier": lambda params, *operands: operands,
    "debug_print": lambda params, *operands: [],
    "debug_callback": lambda params, *operands: [],
}
