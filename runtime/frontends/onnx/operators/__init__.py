"""ONNX's operators, written with PyTorch's.

Each function takes a node's inputs by position and its attributes by name, with ONNX's own names and defaults. What
was an attribute in one version of an operator and is an input in the next is therefore one parameter. A function with
several results returns a tuple, and one that lacks a case raises `NotImplementedError("with ...")`.

A function may also ask for `opset`, for the names of its `outputs`, and for the `float_type` that stands for FP32.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from neuronscope.runtime.frontends.onnx.operators import (
    elementwise,
    indexing,
    layers,
    layout,
    microsoft,
    quantized,
    recurrent,
    reductions,
    resizing,
    signals,
    windows,
)

_FAMILIES = (
    elementwise,
    indexing,
    layers,
    layout,
    microsoft,
    quantized,
    recurrent,
    reductions,
    resizing,
    signals,
    windows,
)
OPERATORS: dict[str, Callable[..., Any]] = {
    name: function for family in _FAMILIES for name, function in family.OPERATORS.items()
}
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
"""These attributes name an element type. A function is given PyTorch's."""


@cache
def parameters_of(op: str) -> frozenset[str]:
    return frozenset(inspect.signature(OPERATORS[op]).parameters)
