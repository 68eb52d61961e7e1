"""Capture JAX functions.

JAX traces the function to a jaxpr. Its equations are then run with PyTorch's operators while those are recorded, so a
JAX function gives the same kind of graph as a PyTorch model. `function` wraps the jaxpr as a module, `lowering` walks
its equations, and `primitives`, `indexing`, `windows` and `bits` translate them. `modules` says where each belongs.
"""

import sys
from typing import Any


def is_jax_call(model: Any, example: Any) -> bool:
    """Return whether the model is to be treated as a JAX function, without importing JAX.

    It is if JAX has been imported, the model is no PyTorch module, and the example has arrays but no PyTorch tensor.
    """
    jax = sys.modules.get("jax")
    torch = sys.modules["torch"]
    if jax is None or isinstance(getattr(model, "__self__", model), torch.nn.Module):
        return False
    arrays = [leaf for leaf in jax.tree.leaves(example) if hasattr(leaf, "shape")]
    return bool(arrays) and not any(isinstance(array, torch.Tensor) for array in arrays)
