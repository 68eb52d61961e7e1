"""Every use of Keras's internals, so that an upgrade has one file to check."""

from typing import Any


def sublayers(layer: Any) -> list[Any]:
    """Return the layers directly inside a layer. Only a whole model lists them publicly."""
    return list(layer._flatten_layers(include_self=False, recursive=False))
