"""Every use of Keras's internals, so that an upgrade has one file to check."""

from typing import Any


def sublayers(layer: Any) -> list[Any]:
    """Return the layers directly inside a layer. Only a whole model lists them publicly."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def set_input_type(tensor: Any, name: str) -> None:
    """A model casts each input to the type that it was declared with, which has no public setter."""
    tensor._dtype = name
    tensor._keras_history.operation._dtype = name  # A Sequential asks the layer that made the tensor.
