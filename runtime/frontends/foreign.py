"""What the files of ONNX and Keras have in common: inputs that are declared but not given, and weights with paths."""

from dataclasses import dataclass

import torch
from torch import nn

_MAX_PATH_PARTS = 32


@dataclass(frozen=True, kw_only=True)
class DeclaredInput:
    name: str
    dtype: torch.dtype
    dimensions: tuple[int | str, ...]
    """A dimension that the file leaves open is given by its name, which may be empty."""
    table_rows: int | None = None
    """The input's values are ids in a table of this many rows."""
    channels: int | None = None
    """If the input is an image, the model takes this many channels."""


def argument_name(input_name: str) -> str:
    """Return the keyword by which a module takes an input. One name is the module's own."""
    return "self_" if input_name == "self" else input_name


def hold_at(root: nn.Module, path: str, tensor: torch.Tensor) -> tuple[nn.Module, str]:
    """Put a parameter or a buffer in nested modules, so that PyTorch names it by a dotted path.

    Return the module and the attribute that hold it. A name that is taken gets an underscore.
    """
    *parents, name = [part.replace(".", "_") for part in path.split(".", _MAX_PATH_PARTS) if part] or ["_"]
    holder = root
    for part in parents:
        while hasattr(holder, part) and type(getattr(holder, part)) is not nn.Module:
            part += "_"
        if not hasattr(holder, part):
            holder.add_module(part, nn.Module())
        holder = getattr(holder, part)
    while hasattr(holder, name):
        name += "_"
    setattr(holder, name, tensor)
    return holder, name
