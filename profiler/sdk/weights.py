"""A traced module's own copy of its weights, and `replace_weights`."""

from collections.abc import Mapping
from typing import Any

import torch

from neuronscope.profiler.sdk.process import sdk_process
from neuronscope.profiler.sdk.traced_module import model_of, require_traced
from neuronscope.runtime.frontends.pytorch.call import Captured
from neuronscope.runtime.frontends.pytorch.recorder import not_recording
from neuronscope.traces.errors import InputError, unknown_name
from neuronscope.traces.notes import Note


class WeightCopies:
    """Copies of the values of several buckets. A weight that two have alike is held once."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.states: list[torch.nn.Parameter] = []
        """These are also among `tensors`. Being the same objects, they stay so when a module is saved or copied."""
        self._positions: dict[str, list[int]] = {}

    def add(self, captured: Captured) -> dict[int, int] | None:
        """Return the position of each buffer's value."""
        if captured.values is None:
            return None
        buffers = captured.graph.buffers
        return {
            buffer: self._position_of(buffers[buffer].name, value.detach(), buffers[buffer].elements)
            for buffer, value in captured.values.items()
        }

    def make_state(self, position: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        """Make a parameter of an aliased weight, in the shape that the model gave it."""
        if not isinstance(self.tensors[position], torch.nn.Parameter):
            state = torch.nn.Parameter(self.tensors[position].as_strided(shape, strides), requires_grad=False)
            self.tensors[position] = state
            self.states.append(state)

    def _position_of(self, name: str, value: torch.Tensor, elements: int) -> int:
        namesakes = self._positions.setdefault(name, []) if name else []
        for position in namesakes:
            known = self.tensors[position]
            if known.dtype == value.dtype and known.stride() == value.stride() and torch.equal(known, value):
                return position
            if isinstance(known, torch.nn.Parameter) and (known.dtype, known.numel()) == (value.dtype, elements):
                return position  # Buckets share their state.
        # The graph's views address the weight's memory, so the copy keeps its layout.
        memory = value.as_strided((elements,), (1,)).clone()
        self.tensors.append(memory.as_strided(value.shape, value.stride()))
        namesakes.append(len(self.tensors) - 1)
        return namesakes[-1]


def replace_weights(neuron_model: Any, weights: torch.nn.Module | Mapping[str, torch.Tensor]) -> None:
    """Load new weights, from a module or a state dict, without tracing again. Nothing changes if any does not fit."""
    process = sdk_process()
    given = weights.state_dict() if isinstance(weights, torch.nn.Module) else weights
    if not isinstance(given, Mapping):
        raise InputError(f"replace_weights takes a module or a state dict, and not a {type(weights).__name__}.")
    models = [model_of(traced) for traced in require_traced(neuron_model, "replace_weights")]
    targets: dict[str, list[torch.Tensor]] = {}
    for model in models:
        for bucket in model.description.buckets:
            for buffer, position in (bucket.weights or {}).items():
                if name := bucket.graph.buffers[buffer].name:
                    targets.setdefault(name, []).append(model.weights[position])
    with not_recording():
        for target, source in _pairs(targets, given):
            with torch.inference_mode(target.is_inference()):
                target.copy_(source.detach().reshape(target.shape))
    for model in models:
        if any(tensor.is_inference() for tensor in model.weights):  # A program cannot see that these have changed.
            model.forget_programs()
        if model.description.has_inlined_weights:
            process.say_once(Note.warning("on AWS, replace_weights needs a trace with inline_weights_to_neff=False."))


def _pairs(
    targets: dict[str, list[torch.Tensor]], given: Mapping[str, torch.Tensor]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    pairs = []
    for name, source in tensors.items():
        # A tied weight has several names in a state dict, and one in the program.
        if name not in targets and not any(_is_same(source, tensors[other]) for other in targets if other in tensors):
            raise unknown_name("weight", name, targets)
        for target in targets.get(name, ()):
            is_flat_state = target.shape == (source.numel(),)
            if source.shape != target.shape and not is_flat_state:
                raise InputError(
                    f"The weight '{name}' was traced with shape {list(target.shape)}, and the new one has "
                    f"{list(source.shape)}. Trace the new model instead."
                )
            pairs.append((target, source))
    return pairs


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype and torch.equal(one, other)
