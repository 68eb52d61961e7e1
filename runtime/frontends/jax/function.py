"""Wrap a JAX function as a PyTorch module, whose parameters are the function's weights."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

from neuronscope.runtime.fences.jax import bodies_in, jaxpr_and_constants
from neuronscope.runtime.frontends.jax.arrays import is_key, to_jax, to_torch
from neuronscope.runtime.frontends.jax.lowering import Lowering, Weight
from neuronscope.runtime.frontends.jax.modules import Scope, has_own_scopes, holder_of, holders_around, path_parts
from neuronscope.runtime.frontends.pytorch.call import name_of, positional_names
from neuronscope.traces.errors import CaptureError, InputError, describe
from neuronscope.traces.notes import Note

_WEIGHT_NAME = re.compile(r"param|weight|variables|kernel|bias|theta|^w(_\w*|\w)?\d*$|^b(_\w*|\d+)$", re.IGNORECASE)
_DATA_NAME = re.compile(r"batch|input|data|feature|cache|^xs?$", re.IGNORECASE)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _is_key_array(leaf: Any) -> bool:
    """JAX's older keys are plain pairs of uint32."""
    return _is_array(leaf) and (is_key(leaf.dtype) or (leaf.dtype == np.uint32 and leaf.shape == (2,)))


def _is_numbers(leaf: Any) -> bool:
    return _is_array(leaf) and not _is_key_array(leaf)


def _weight_arguments(named: dict[str, Any]) -> list[str]:
    """Guess which arguments hold weights, which JAX passes like any other input.

    An argument holds weights if its name says so, or if it is a tree of arrays and another argument looks like data.
    At least one argument must be left as an input.
    """
    with_arrays = [name for name, value in named.items() if any(map(_is_numbers, jax.tree.leaves(value)))]
    like_data = {name for name, value in named.items() if _is_numbers(value) or _DATA_NAME.search(name)}
    weights = [name for name in with_arrays if _WEIGHT_NAME.search(name) or (like_data and name not in like_data)]
    return weights if len(weights) < len(with_arrays) else []


def _attribute_name(path: str) -> str:
    """Return the name of a weight's parameter. The slash keeps it apart from the module's own attributes."""
    return f"/{path}"


class JaxFunction(nn.Module):
    """A traced JAX function. Each leaf of its arguments is known by a path, such as `params/dense/kernel`."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.__name__ = name_of(function)
        self._positional = positional_names(function, len(args))
        named = dict(zip(self._positional, args, strict=False)) | kwargs
        self._argument_names = list(named)
        weights = _weight_arguments(named)
        self._leaves, self._input_tree = self._flatten(args, kwargs)
        self._array_paths = [path for path, leaf in self._leaves.items() if _is_array(leaf)]
        tensors = {path: to_torch(self._leaves[path]) for path in self._array_paths}

        self._jaxpr, output_shapes = self._trace(function, len(args), list(kwargs))
        self._output_shapes, self._output_tree = jax.tree.flatten(output_shapes)
        # A function under `jax.jit` keeps what it closes over in its own jaxpr.
        closed_over = {id(array): array for body in bodies_in(self._jaxpr) for array in jaxpr_and_constants(body)[1]}
        self._constant_paths = {identity: f"constant {number}" for number, identity in enumerate(closed_over)}
        constants = {path: to_torch(closed_over[identity]) for identity, path in self._constant_paths.items()}
        self._holders = {} if has_own_scopes(self._jaxpr) else self._find_holders(function, named)

        self.example = {
            path: tensor
            for path, tensor in tensors.items()
            if path.partition("/")[0] not in weights or _is_key_array(self._leaves[path])
        }
        """The arrays that are not weights are the module's inputs. So is any key, or its draws would be constants."""
        for path, tensor in (tensors | constants).items():
            if path not in self.example:
                setattr(self, _attribute_name(path), nn.Parameter(tensor, requires_grad=tensor.is_floating_point()))
        self.float_type = nn.Buffer(torch.zeros(0))
        """The jaxpr's float32 is computed in this buffer's type, which changes when the module is cast."""
        self.notes: tuple[Note, ...] = ()
        if weights:
            self.notes = (Note(f"Taken for weights, which stay on the device: {', '.join(weights)}."),)

    def _find_holders(self, function: Callable[..., Any], named: dict[str, Any]) -> dict[str, Scope]:
        """Return the module of each array, by its path."""
        keyed_leaves = jax.tree.leaves_with_path(list(named.values()))
        holders = {path: holder_of(keys[1:]) for path, (keys, _) in zip(self._leaves, keyed_leaves, strict=True)}
        around = holders_around(function) if self._constant_paths else {}
        return holders | {path: around.get(identity, ()) for identity, path in self._constant_paths.items()}

    def _trace(self, function: Callable[..., Any], positional_count: int, keyword_names: list[str]) -> tuple[Any, Any]:
        """Return the jaxpr and the shapes of its outputs. Leaves that are not arrays are fixed at their values."""

        def call_with_arrays(*arrays: Any) -> Any:
            leaves = self._leaves | dict(zip(self._array_paths, arrays, strict=True))
            arguments = self._input_tree.unflatten(leaves.values())
            keywords = dict(zip(keyword_names, arguments[positional_count:], strict=True))
            return function(*arguments[:positional_count], **keywords)

        example_arrays = [self._leaves[path] for path in self._array_paths]
        try:
            jaxpr, output_shapes = jax.make_jaxpr(call_with_arrays, return_shape=True)(*example_arrays)
        except Exception as error:
            raise CaptureError(
                f"JAX cannot trace {self.__name__}: {describe(error)}. Check that it runs under jax.jit."
            ) from error
        return jaxpr, output_shapes

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        """Return the leaves of a call's arguments by their paths, and the tree that holds them."""
        named = dict(zip(self._positional, args, strict=False)) | kwargs
        if len(args) > len(self._positional) or named.keys() != set(self._argument_names):
            raise InputError(
                f"{self.__name__} was compiled with ({', '.join(self._argument_names)}). Trace it again for this call."
            )
        keyed_leaves, tree = jax.tree.flatten_with_path([named[name] for name in self._argument_names])
        leaves = {}
        for (argument, *keys), leaf in keyed_leaves:
            path = "/".join([self._argument_names[argument.idx], *path_parts(keys)])
            leaves[path.replace(".", "_")] = leaf  # A parameter's name cannot hold a dot.
        return leaves, tree

    def inputs_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Return the input tensors of a call, and load any weights that have changed into the parameters."""
        leaves, tree = self._flatten(args, kwargs)
        for path, old in self._leaves.items():
            new = leaves.get(path)
            if tree != self._input_tree or not self._can_replace(path, old, new):
                raise InputError(f"{self.__name__} was compiled with another '{path}'. Trace it again for this call.")
            is_weight = _is_array(old) and path not in self.example
            may_have_changed = new is not old or isinstance(new, np.ndarray)  # JAX's own arrays are immutable.
            if is_weight and may_have_changed:
                self._load_weight(path, new)
        self._leaves = leaves
        return {path: to_torch(leaves[path]) for path in self.example}

    def result_of(self, outputs: list[torch.Tensor]) -> Any:
        """Return a call's outputs as the function does."""
        pairs = zip(outputs, self._output_shapes, strict=True)
        return self._output_tree.unflatten(to_jax(tensor, declared.dtype) for tensor, declared in pairs)

    def _can_replace(self, path: str, old: Any, new: Any) -> bool:
        """Return whether the jaxpr still holds for a new leaf. The compiled model checks the shapes of inputs."""
        if not _is_array(old):
            return bool(new == old)
        return _is_array(new) and (path in self.example or new.shape == old.shape)

    def _load_weight(self, path: str, array: Any) -> None:
        weight = getattr(self, _attribute_name(path)).detach()
        given = to_torch(array)
        if not (weight.is_meta or given.is_meta or weight.equal(given)):
            weight.copy_(given)

    def forward(self, **inputs: torch.Tensor) -> list[torch.Tensor]:
        def weight_at(path: str) -> Weight:
            return Weight(getattr(self, _attribute_name(path)), self._holders.get(path))

        closed_over = {identity: weight_at(path) for identity, path in self._constant_paths.items()}
        weights = {path: weight_at(path) for path in self._array_paths if path not in inputs}
        arguments = [inputs[path] if path in inputs else weights[path].tensor for path in self._array_paths]
        lowering = Lowering(self.float_type.dtype, closed_over, list(weights.values()))
        return lowering.run_function(self._jaxpr, arguments)
