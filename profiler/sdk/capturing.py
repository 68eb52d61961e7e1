"""Capture a model as AWS's `trace` does: with aliased outputs, and for any values of its inputs."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from msgspec.structs import replace

from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.frontends.pytorch.call import Captured, Model, capture, name_of, owner_of, split_example
from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph
from neuronscope.traces.errors import CaptureError, InputError

Aliases = Mapping[torch.Tensor, int]


def capture_for_any_values(model: Model, example_inputs: Any, aliases: Aliases) -> Captured:
    args, kwargs = _arguments(model, example_inputs)
    if aliases:
        model = _Aliased(model, aliases, args, kwargs)
    captured = capture(model, args, kwargs)
    if _reads_its_inputs(captured.graph):
        # transformers skips a mask of all ones, unless it is being traced. The program must serve every mask.
        with suppress(CaptureError), _seeming_to_trace():
            captured = capture(model, args, kwargs)
    if isinstance(model, _Aliased):
        return replace(captured, graph=model.with_resident_state(captured.graph))
    return captured


def _arguments(model: Model, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple holds the arguments. So does a list or a dictionary, unless the model takes it only whole."""
    args, kwargs = split_example(example)
    if isinstance(example, list | Mapping):
        try:
            inspect.signature(getattr(model, "forward", model)).bind(*args, **kwargs)
        except (TypeError, ValueError):
            return (example,), {}
    return args, kwargs


def _reads_its_inputs(graph: Graph) -> bool:
    """Tell whether Python read a value that follows from the inputs, so that another call could take another path."""
    varying = {view.buffer for view in graph.inputs}
    for node in graph.nodes:
        if any(view.buffer in varying for view in node.operands):
            if node.result is not None:
                return True
            varying.update(view.buffer for view in node.written)
    return False


@contextmanager
def _seeming_to_trace() -> Iterator[None]:
    original = torch.jit.is_tracing  # type: ignore[attr-defined]
    torch.jit.is_tracing = lambda: True  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.jit.is_tracing = original  # type: ignore[attr-defined]


class _Aliased:
    """A model that ends by writing some of its outputs over weights or inputs, which then stay on the device."""

    def __init__(self, model: Model, aliases: Aliases, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model = model
        self._aliases = aliases
        self._input_positions = {id(tensor): at for at, tensor in enumerate(trees.flatten((args, kwargs), {})[0])}
        # Capture names the weights and arguments by these.
        self.__name__ = name_of(model)
        self.__self__ = owner_of(model)
        with suppress(TypeError, ValueError):  # Built-in and scripted functions have no signature.
            self.__signature__ = inspect.signature(getattr(model, "forward", model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, _ = trees.flatten((args, kwargs), {})
        live: trees.Live = {}
        outputs, tree = trees.flatten(self._model(*args, **kwargs), live)
        targets = {}
        for tensor, position in self._aliases.items():
            if not isinstance(position, int) or not 0 <= position < len(outputs):
                raise InputError(f"input_output_aliases names output {position!r}, of {len(outputs)} counted from 0.")
            if not isinstance(tensor, torch.Tensor) or tensor.shape != outputs[position].shape:
                raise InputError(
                    f"In input_output_aliases, the key of output {position} must be a tensor of its shape."
                )
            at = self._input_positions.get(id(tensor))
            targets[position] = tensor if at is None else inputs[at]
        for position, output in enumerate(outputs):
            # An output that is the earlier state itself must not change with it.
            if any(output is target for other, target in targets.items() if other != position):
                outputs[position] = output.clone()
        for position, target in targets.items():
            if outputs[position] is not target:
                outputs[position] = target.copy_(outputs[position])
        return trees.rebuild(tree, iter(outputs), live)

    def with_resident_state(self, graph: Graph) -> Graph:
        buffers = list(graph.buffers)
        for tensor, position in self._aliases.items():
            if id(tensor) in self._input_positions:
                buffer = graph.inputs[self._input_positions[id(tensor)]].buffer
                buffers[buffer] = replace(buffers[buffer], kind="cache")
            elif buffers[buffer := graph.outputs[position].buffer].kind in FIXED_KINDS:
                # The model only reads it, but the script may fill it between calls, so nothing is folded from it.
                is_parameter = buffers[buffer].is_parameter
                buffers[buffer] = replace(buffers[buffer], kind="state", is_written_parameter=is_parameter)
        return replace(graph, buffers=tuple(buffers))
