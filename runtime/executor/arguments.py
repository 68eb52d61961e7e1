"""Convert PyTorch's argument types to the graph's, and back."""

import math
from typing import Any

import torch

from neuronscope.runtime.ir.graph import Scalar, Symbol
from neuronscope.traces.errors import CaptureError
from neuronscope.traces.settings.dtypes import OWN_NAMES, TORCH_NAMES

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, torch_name) for name, torch_name in TORCH_NAMES.items()}
_DTYPE_NAMES = {TORCH_DTYPES[name]: name for name in OWN_NAMES.values()}
_ENUMERATIONS = {
    str(value): value
    for value in (
        torch.strided,
        torch.contiguous_format,
        torch.preserve_format,
        torch.channels_last,
        torch.channels_last_3d,
    )
}
SCALAR_TYPES = (
    bool,
    int,
    float,
    str,
    complex,
    type(None),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


def dtype_name(dtype: torch.dtype) -> str:
    """Return the name that a graph uses for one of PyTorch's types."""
    if dtype not in _DTYPE_NAMES:
        raise CaptureError(f"Tensors of type {dtype} are not supported. Pass the model in a floating-point type.")
    return _DTYPE_NAMES[dtype]


def encode_scalar(value: Any) -> Scalar:
    """Return an argument that is not a tensor in the form that a graph stores."""
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return float(value) if math.isfinite(value) else Symbol("float", str(value))
        case complex():
            return Symbol("complex", str(value))
        case torch.dtype():
            return Symbol("dtype", dtype_name(value))
        case torch.device():
            return Symbol("device", "cpu")
        case torch.layout():
            return Symbol("layout", str(value))
        case torch.memory_format():
            return Symbol("memory_format", str(value))
        case torch.Generator():
            return None
    raise CaptureError(
        f"An operator takes a {type(value).__name__}, which cannot be stored in a graph. "
        "Pass the model in a form that uses plain tensors, such as before it was quantized or packed."
    )


def decode_scalar(value: Scalar) -> Any:
    """Return a stored argument in the form that PyTorch takes."""
    match value:
        case Symbol("float", name):
            return float(name)
        case Symbol("complex", name):
            return complex(name)
        case Symbol("dtype", name):
            return TORCH_DTYPES[name]
        case Symbol("device", _):
            return torch.device("cpu")
        case Symbol(_, name):
            return _ENUMERATIONS[name]
    return value
