"""A JAX function as a module, whose weights are its parameters."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

from neuronscope.runtime.frontends.jax.lowering import Lowering, torch_dtype
from neuronscope.runtime.frontends.pytorch.call import name_of, positional_names
from neuronscope.traces.errors import CaptureError, InputError, describe
from neuronscope.traces.notes import Note

_WEIGHT_NAME = re.compile(r"param|weight|variables|kernel|bias|theta|^w(_\w*|\w)?\d*$|^b(_\w*|\d+)$", re.IGNORECASE)
_DATA_NAME = re.compile(r"batch|input|data|feature|cache|^xs?$", re.IGNORECASE)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def to_torch(array: Any) -> torch.Tensor:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        raise InputError("A random key cannot be compiled. Draw the numbers outside the function, and pass them in.")
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if isinstance(array, jax.ShapeDtypeStruct):
        return torch.empty(array.shape, dtype=torch_dtype(dtype), device="meta")
    values = np.array(array, dtype, order="C")  # NumPy's own types lack BF16, so the bits cross as integers.
    return torch.from_numpy(values.view(f"i{dtype.itemsize}") if dtype.kind == "V" else values).view(torch_dtype(dtype))


def to_jax(tensor: torch.Tensor) -> Any:
    if tensor.is_meta:
        return jax.ShapeDtypeStruct(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
    return jax.numpy.from_dlpack(tensor.clone(memory_format=torch.contiguous_format))


def _weight_arguments(named: dict[str, Any]) -> set[str]:
    """JAX passes weights like any input. They are told by their names, or as a tree beside a plain array."""
    with_arrays = [name for name, value in named.items() if any(map(_is_array, jax.tree.leaves(value)))]
    has_plain = any(_is_array(value) or _DATA_NAME.search(name) for name, value in named.items())
    weights = {
        name
        for name in with_arrays
        if _WEIGHT_NAME.search(name) or (has_plain and not _is_array(named[name]) and not _DATA_NAME.search(name))
    }
    return weights if len(weights) < len(with_arrays) else set()


class JaxFunction(nn.Module):
    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.__name__, self._positional = name_of(function), positional_names(function, len(args))
        named = dict(zip(self._positional, args, strict=False)) | kwargs
        self._order, weights = list(named), _weight_arguments(named)
        self._leaves, self._tree = self._flatten(args, kwargs)
        arrays = {path: leaf for path, leaf in self._leaves.items() if _is_array(leaf)}

        def on_arrays(*values: Any) -> Any:
            given = self._tree.unflatten((self._leaves | dict(zip(arrays, values, strict=True))).values())
            return function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))

        tensors = {path: to_torch(array) for path, array in arrays.items()}
        try:
            self._jaxpr, shapes = jax.make_jaxpr(on_arrays, return_shape=True)(*arrays.values())
        except Exception as error:
            raise CaptureError(
                f"JAX cannot trace {self.__name__}: {describe(error)}. Check that it runs under jax.jit."
            ) from error
        self.output_tree, self._arrays = jax.tree.structure(shapes), list(arrays)
        self.example = {path: tensor for path, tensor in tensors.items() if path.partition("/")[0] not in weights}
        self._constants = [f"constant {number}" for number in range(len(self._jaxpr.consts))]
        constants = dict(zip(self._constants, map(to_torch, self._jaxpr.consts), strict=True))
        for path, tensor in (tensors | constants).items():
            if path not in self.example:
                setattr(self, f"/{path}", nn.Parameter(tensor, requires_grad=tensor.is_floating_point()))
        self.float_type = nn.Buffer(torch.zeros(0))
        """It follows `to`, and stands for the jaxpr's float32."""
        listed = ", ".join(name for name in named if name in weights)
        self.notes = (Note(f"Taken for weights, which stay on the device: {listed}."),) if weights else ()

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        named = dict(zip(self._positional, args, strict=False)) | kwargs
        if len(args) > len(self._positional) or named.keys() != set(self._order):
            raise InputError(
                f"{self.__name__} was compiled with ({', '.join(self._order)}). Trace it again for this call."
            )
        leaves, tree = jax.tree.flatten_with_path([named[name] for name in self._order])
        paths = [
            "/".join((self._order[path[0].idx], *(jax.tree_util.keystr((key,), simple=True) for key in path[1:])))
            for path, _ in leaves
        ]
        return {path.replace(".", "_"): leaf for path, (_, leaf) in zip(paths, leaves, strict=True)}, tree

    def inputs_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
        """The tensors of a call. Weights that have changed are loaded into the parameters."""
        leaves, tree = self._flatten(args, kwargs)
        for path, old in self._leaves.items():
            new: Any = leaves.get(path)
            is_alike = (
                _is_array(new) and (path in self.example or new.shape == old.shape) if _is_array(old) else new == old
            )
            if tree != self._tree or not is_alike:
                raise InputError(f"{self.__name__} was compiled with another '{path}'. Trace it again for this call.")
            if _is_array(old) and path not in self.example and (new is not old or isinstance(new, np.ndarray)):
                weight, given = getattr(self, f"/{path}").detach(), to_torch(new)
                if not (weight.is_meta or given.is_meta or weight.equal(given)):
                    weight.copy_(given)
        self._leaves = leaves
        return {path: to_torch(leaves[path]) for path in self.example}

    def forward(self, **inputs: torch.Tensor) -> list[torch.Tensor]:
        constants, arrays = (
            [inputs[path] if path in inputs else getattr(self, f"/{path}") for path in paths]
            for paths in (self._constants, self._arrays)
        )
        return Lowering(self.float_type.dtype).run(self._jaxpr.jaxpr, constants, arrays, (), None)
