"""Convert between JAX's arrays and types, and PyTorch's."""

from typing import Any

import jax
import numpy as np
import torch

from neuronscope.runtime.fences.jax import generator_of
from neuronscope.runtime.frontends.jax.bits import KEY_DTYPE
from neuronscope.traces.errors import CaptureError

_GENERATOR = "threefry2x32"


def is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def torch_dtype(dtype: Any) -> torch.dtype:
    if is_key(dtype):
        if (name := generator_of(dtype).name) != _GENERATOR:
            raise CaptureError(
                f"Random keys of the kind '{name}' are not supported. Make them with jax.random.key(seed, "
                f"impl='{_GENERATOR}'), which is JAX's default."
            )
        return KEY_DTYPE
    found = getattr(torch, str(dtype), None)
    if not isinstance(found, torch.dtype):
        raise CaptureError(f"JAX's type {dtype} is not supported. Use a plain floating-point or integer type.")
    return found


def to_torch(array: Any) -> torch.Tensor:
    """Copy an array to a tensor. An array without values becomes a meta tensor."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    wanted = torch_dtype(dtype)
    if isinstance(array, jax.ShapeDtypeStruct):
        return torch.empty(array.shape, dtype=wanted, device="meta")
    if is_key(dtype):
        return torch.from_numpy(np.array(jax.random.key_data(array), order="C").view(np.int64).reshape(array.shape))
    values = np.array(array, dtype, order="C")
    if dtype.kind == "V":  # NumPy's own types lack BF16, so the bits cross as integers.
        values = values.view(f"i{dtype.itemsize}")
    return torch.from_numpy(values).view(wanted)


def to_jax(tensor: torch.Tensor, declared_dtype: Any) -> Any:
    """Copy a tensor to an array. A meta tensor becomes an array without values."""
    if tensor.is_meta:
        dtype = declared_dtype if is_key(declared_dtype) else str(tensor.dtype).removeprefix("torch.")
        return jax.ShapeDtypeStruct(tuple(tensor.shape), dtype)
    dense = tensor.clone(memory_format=torch.contiguous_format)
    if is_key(declared_dtype):
        return jax.random.wrap_key_data(dense.numpy()[..., None].view(np.uint32), impl=_GENERATOR)
    return jax.numpy.from_dlpack(dense)
