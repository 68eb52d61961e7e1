"""JAX's unsigned integers and random keys, and the primitives that work on their bits.

PyTorch has little arithmetic on unsigned types wider than a byte, so a tensor holds their bits in the signed type of
the same width. A key's two words of 32 bits are held as one int64, so that an array of keys is indexed like any other.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

KEY_DTYPE = torch.int64
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_WIDER = {torch.int16: torch.int32, torch.int32: torch.int64}

_BLIND_TO_SIGN = (
    "add sub mul neg and or xor not eq ne shift_left shift_right_logical shift_right_arithmetic bitcast_convert_type "
    "threefry2x32 copy broadcast_in_dim reshape squeeze transpose slice rev concatenate stack unstack split pad "
    "random_wrap"
)
BLIND_TO_SIGN = frozenset(_BLIND_TO_SIGN.split())
"""These primitives give the same bits whether their operands are signed or not."""

# Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011), give these constants for Threefry-2x32.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_GROUPS_OF_ROUNDS = 5


def _ones(count: int) -> int:
    """Return the mask of the lowest `count` bits."""
    return (1 << count) - 1


def unsigned_value(bits: Tensor) -> Tensor:
    """Return the numbers that these bits stand for, in a wider type."""
    if bits.dtype not in _WIDER:
        raise NotImplementedError("on unsigned integers of 64 bits")
    return bits.to(_WIDER[bits.dtype]) & _ones(8 * bits.itemsize)


def reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Read the same bits as another type. A narrower one adds a last axis, and a wider one takes it away."""
    if x.dtype == dtype:
        return x
    if dtype.itemsize < x.itemsize:
        x = x[..., None]
    # The first copy is dense, as a view needs. The second gives the passes a buffer of the new type to cast.
    viewed = x.clone(memory_format=torch.contiguous_format).view(dtype).clone()
    return viewed[..., 0] if dtype.itemsize > x.itemsize else viewed


def _shift_right_logical(params: Any, x: Tensor, amount: Tensor) -> Tensor:
    if x.dtype == torch.uint8:
        return x >> amount
    width = 8 * x.itemsize
    if width < 32:  # AWS's compiler shifts signed integers only at 32 bits.
        return (x.int() & _ones(width)) >> amount.int()
    # A shift by the whole width or more gives 0, so the mask then keeps nothing.
    mask = torch.where(amount < width, ~(torch.full_like(amount, -1) << (width - amount)), 0)
    return (x >> amount) & mask


def _rotate_left(x: Tensor, distance: int) -> Tensor:
    return (x << distance) | ((x >> (32 - distance)) & _ones(distance))


def _threefry(params: Any, first_key: Tensor, second_key: Tensor, left: Tensor, right: Tensor) -> list[Tensor]:
    """Hash two counters under a key, in 20 rounds. Sums wrap around at 32 bits."""
    keys = [first_key, second_key, first_key ^ second_key ^ _KEY_PARITY]
    left, right = left + keys[0], right + keys[1]
    for group in range(1, _GROUPS_OF_ROUNDS + 1):
        for distance in _ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = left ^ _rotate_left(right, distance)
        left = left + keys[group % 3]
        right = right + (keys[(group + 1) % 3] + group)
    return [left, right]


def _counters(params: Any) -> list[Tensor]:
    """Return the high and the low word of each element's position."""
    if prod(params.shape) >= 2**31:
        raise NotImplementedError("for 2³¹ numbers or more at once")
    low = torch.arange(prod(params.shape), dtype=torch.int32).reshape(params.shape)
    return [torch.zeros((), dtype=torch.int32).expand(params.shape), low]


def _bitcast(params: Any, x: Tensor) -> Tensor:
    """Where the model was cast, its FP32 values are held in fewer bits, so the types are those that JAX declared."""
    before, after = params.declared_dtypes
    return reinterpret(x.to(before), after)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "shift_right_logical": _shift_right_logical,
    "bitcast_convert_type": _bitcast,
    "threefry2x32": _threefry,
    "iota_2x32_shape": _counters,
    "random_wrap": lambda params, words: reinterpret(words, KEY_DTYPE),
    "random_unwrap": lambda params, keys: reinterpret(keys, torch.int32),
    "random_clone": lambda params, keys: keys,
}
