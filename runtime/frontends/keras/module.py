"""Wrap a Keras model as a PyTorch module, whose paths are the names of its layers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from neuronscope.runtime.fences.keras import set_input_type, sublayers
from neuronscope.runtime.frontends.foreign import DeclaredInput, argument_name, hold_at
from neuronscope.runtime.frontends.keras.reading import import_keras
from neuronscope.runtime.frontends.pytorch.recorder import current_recording
from neuronscope.traces.errors import InputError

_POLICIES = {torch.float32: "float32", torch.bfloat16: "mixed_bfloat16", torch.float16: "mixed_float16"}
"""Keras's variables keep the type that they were saved with, and only a mixed policy reads them as another."""


def _layers(layer: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a layer and those inside it, outermost first, with their paths."""
    yield path, layer
    for child in sublayers(layer):
        yield from _layers(child, f"{path}.{child.name}".lstrip("."))


def declared_inputs(model: Any, name: str) -> list[DeclaredInput]:
    inputs = getattr(model, "inputs", None)
    if not inputs:
        raise InputError(f"{name} does not say what its inputs are. Build it from a keras.Input, and save it again.")
    embedding = import_keras().layers.Embedding
    tables = [layer for _, layer in _layers(model) if isinstance(layer, embedding)]

    def table_rows(tensor: Any) -> int | None:
        """Keras's inputs are floats by default, even where they hold ids."""
        readers = [table for table in tables if getattr(table, "input", None) is tensor]
        if not readers and "int" in tensor.dtype:
            readers = tables
        return min((table.input_dim for table in readers), default=None)

    declared = []
    for tensor in inputs:
        dtype = getattr(torch, tensor.dtype, None)
        if not isinstance(dtype, torch.dtype):
            raise InputError(f"{name} takes values of type {tensor.dtype}. Save it again without its preprocessing.")
        rows = table_rows(tensor)
        if rows and dtype.is_floating_point:  # As floats, ids would be rounded by --dtype.
            dtype = torch.int32
        dimensions = tuple("" if length is None else length for length in tensor.shape)
        declared.append(DeclaredInput(name=tensor.name, dtype=dtype, dimensions=dimensions, table_rows=rows))
    return declared


def _set_types(layer: Any, float_type: torch.dtype | None) -> None:
    if float_type is not None and "float" in layer.compute_dtype:
        layer.dtype_policy = _POLICIES[float_type]
    if getattr(layer, "inputs", None):  # It is a whole model, which may lie inside another.
        for tensor, declared in zip(layer.inputs, declared_inputs(layer, layer.name), strict=True):
            dtype = float_type if float_type and declared.dtype.is_floating_point else declared.dtype
            set_input_type(tensor, str(dtype).removeprefix("torch."))


class KerasModule(nn.Module):
    """A module that takes the model's inputs by name. Its parameters are the very tensors of Keras's variables."""

    def __init__(self, model: Any, name: str, float_type: torch.dtype | None) -> None:
        """With `float_type`, the layers compute in that type. The caller casts the weights."""
        super().__init__()
        self.__name__ = name
        self._run = partial(_run, model)  # As an attribute, the model would be a submodule with paths of its own.
        self._locations = [("", "")]
        """The layers at these places are being called, the innermost last."""
        paths: dict[Any, str] = {}
        for path, layer in _layers(model):
            paths.setdefault(layer, path)
        names: dict[int, tuple[str, Any]] = {}
        for layer, path in paths.items():
            names |= {id(variable): (f"{path}.{variable.name}", variable) for variable in layer.weights}
            layer.register_forward_pre_hook(
                partial(self._enter, (path, f"Keras {type(layer).__name__} '{layer.name}'"))
            )
            layer.register_forward_hook(self._leave, always_call=True)
            _set_types(layer, float_type)
        for path, variable in names.values():
            hold_at(self, path, variable.value)

    def _enter(self, location: tuple[str, str], *_: Any) -> None:
        self._locations.append(location)
        self._tell_recording()

    def _leave(self, *_: Any) -> None:
        self._locations.pop()
        self._tell_recording()

    def _tell_recording(self) -> None:
        if recording := current_recording():
            recording.locations.fixed = self._locations[-1]

    def forward(self, /, **inputs: torch.Tensor) -> Any:
        return self._run(inputs, training=self.training)


def _run(model: Any, inputs: dict[str, torch.Tensor], *, training: bool) -> Any:
    keras = import_keras()
    tensors = [inputs[argument_name(tensor.name)] for tensor in model.inputs]
    structure = model.inputs[0] if isinstance(model, keras.Sequential) and len(tensors) == 1 else model.input
    return model(keras.tree.pack_sequence_as(structure, tensors), training=training)
