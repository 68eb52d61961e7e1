"""JAX functions. A jaxpr is run with PyTorch's operators while those are recorded, so it gives the same graph."""

import sys
from typing import Any


def is_jax_call(model: Any, example: Any) -> bool:
    """Going by the example's arrays. It does not import JAX."""
    jax, torch = sys.modules.get("jax"), sys.modules["torch"]
    if jax is None or isinstance(getattr(model, "__self__", model), torch.nn.Module):
        return False
    arrays = [leaf for leaf in jax.tree.leaves(example) if hasattr(leaf, "shape")]
    return bool(arrays) and not any(isinstance(array, torch.Tensor) for array in arrays)
