"""Wrap an ONNX model as a PyTorch module, whose parameters are the model's weights."""

from typing import Any

import torch
from torch import nn

from neuronscope.runtime.frontends.foreign import argument_name, hold_at
from neuronscope.runtime.frontends.onnx.graph import Model
from neuronscope.runtime.frontends.onnx.interpreter import Interpreter
from neuronscope.runtime.frontends.onnx.known import MAX_KNOWN_ELEMENTS, mark_known
from neuronscope.runtime.frontends.onnx.stored import Stored
from neuronscope.runtime.frontends.onnx.weights import Role, roles_of
from neuronscope.runtime.frontends.pytorch.provenance import mark_storage
from neuronscope.runtime.frontends.pytorch.recorder import not_recording
from neuronscope.runtime.frontends.pytorch.shape_only import is_large


class OnnxModule(nn.Module):
    """A module that takes the model's inputs by name, and returns its outputs by name."""

    def __init__(self, model: Model, *, shape_only: bool, float_type: torch.dtype | None = None) -> None:
        """With `float_type`, that type takes the place of each that the nodes name. The caller casts the weights."""
        super().__init__()
        self.__name__ = model.name
        self._graph = model.graph
        self._float_type = float_type
        self._places: dict[Stored, tuple[nn.Module, str]] = {}
        """Capture swaps a module's tensors for stand-ins, so each is looked up where it is held."""
        self._known: dict[Stored, torch.Tensor] = {}
        roles = roles_of(model.graph)
        self.stored_formats = {role.stored_as for role in roles.values() if role.stored_as}
        """The file's quantized weights are in these formats."""
        for stored, role in roles.items():
            if role.is_weight or stored.elements > MAX_KNOWN_ELEMENTS:
                self._hold(stored, role, _tensor_for(stored, role, shape_only=shape_only))
            else:
                self._tensor_of(stored)

    def _hold(self, stored: Stored, role: Role, tensor: torch.Tensor) -> None:
        held = nn.Parameter(tensor) if role.is_weight else nn.Buffer(tensor)
        if role.stored_as:
            scale_bits = role.scales.elements * role.scales.bits if role.scales else 0
            mark_storage(held, role.stored_as, stored.bits + scale_bits / max(stored.elements, 1))
        self._places[stored] = hold_at(self, role.name, held)

    def _tensor_of(self, stored: Stored) -> Any:
        if stored in self._places:
            return getattr(*self._places[stored])
        if stored not in self._known:
            with not_recording():
                self._known[stored] = mark_known(stored.load())
        return self._known[stored]

    def forward(self, /, **inputs: Any) -> dict[str, Any]:
        arguments = [inputs[argument_name(name)] for name in self._graph.inputs]
        results = Interpreter(self._tensor_of, self._float_type).run(self._graph, arguments)
        return dict(zip(self._graph.outputs, results, strict=True))


def _tensor_for(stored: Stored, role: Role, *, shape_only: bool) -> torch.Tensor:
    """Load a tensor, or make one without values. As in any shape-only run, small masks and indices stay real."""
    dtype = stored.dtype
    if role.stored_as:
        dtype = role.scales.dtype if role.scales else torch.float32
    if shape_only and (role.is_weight or not stored.has_values or is_large(stored.shape, dtype)):
        return torch.empty(stored.shape, dtype=dtype, device="meta")
    return stored.load().to(dtype)
