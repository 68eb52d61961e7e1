"""Every use of a private API of peft, so that an upgrade has one file to check. peft itself is never imported."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

_MOVE_ADAPTER = "_move_adapter_to_device_of_base_layer"


@contextmanager
def adapters_cast_without_weights() -> Iterator[None]:
    """Have peft give a new adapter the type of its base layer. It skips that step for weights on the meta device."""
    layers = set()

    def replace_step(parent: torch.nn.Module, _name: str, _child: torch.nn.Module) -> None:
        if hasattr(type(parent), _MOVE_ADAPTER):
            setattr(parent, _MOVE_ADAPTER, partial(_move_adapter, parent))
            layers.add(parent)

    try:
        with register_module_module_registration_hook(replace_step):
            yield
    finally:
        for layer in layers:
            delattr(layer, _MOVE_ADAPTER)


def _move_adapter(layer: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    getattr(type(layer), _MOVE_ADAPTER)(layer, adapter_name, *args, **kwargs)
    base_weight = next(layer.get_base_layer().parameters(), None)
    if base_weight is None or not base_weight.is_floating_point():
        return
    for name, weight in layer.named_parameters():
        holder, *path = name.split(".")
        if holder in layer.adapter_layer_names and path[:1] == [adapter_name] and weight.is_floating_point():
            weight.data = weight.data.to(base_weight.dtype)
