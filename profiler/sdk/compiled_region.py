"""One graph of `torch.compile`, run as a compiled program.

Dynamo passes the weights with the inputs at each call, and may leave lengths open. The device has fixed shapes, so
there is a program for each set of shapes and weights that a call brings.
"""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from neuronscope.profiler.live.publisher import publisher
from neuronscope.profiler.recording.compiled_model import CompiledModel
from neuronscope.runtime.fences.dynamo import describe_input, module_path
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.runtime.frontends.pytorch.fx_graphs import LocatingInterpreter
from neuronscope.runtime.frontends.pytorch.recorder import current_recording
from neuronscope.runtime.ir.graph import Graph, mutated_buffers
from neuronscope.traces.errors import CaptureError
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.options import Options


class _Program:
    """A region, compiled for the shapes, numbers and weights of one call."""

    def __init__(self, region: "CompiledRegion", arguments: Sequence[Any], *, updates_state: bool) -> None:
        self._region = region
        self.__name__ = region.name
        self._inputs = {region.paths[position]: position for position in region.input_positions(arguments)}
        self._fixed = [None if at in self._inputs.values() else argument for at, argument in enumerate(arguments)]
        self._weights = {
            region.paths[at]: argument for at, argument in enumerate(self._fixed) if isinstance(argument, torch.Tensor)
        }
        with publisher().ledger, torch.random.fork_rng(devices=[]):
            captured = capture(self, (), self._inputs_of(arguments))
            self.is_pure = _is_pure(captured.graph)
            if updates_state and captured.values is not None:  # The model's own tensors must change, as without us.
                for buffer, entry in enumerate(captured.graph.buffers):
                    if entry.kind == "state" and entry.name in self._weights:
                        captured.values[buffer] = self._weights[entry.name]
            captured = replace(captured, graph=captured.graph.noting(*region.notes), example=[])
            self._compiled = CompiledModel(captured, region.options, self)

    def __call__(self, **inputs: torch.Tensor) -> Any:
        """Run the graph with PyTorch, for a capture."""
        recording = current_recording()
        assert recording is not None
        for path, weight in self._weights.items():
            recording.builder.view(weight, name=path)
        arguments = list(self._fixed)
        for path, position in self._inputs.items():
            arguments[position] = inputs[path]
        return LocatingInterpreter(self._region.graph, module_path).run(*arguments)

    def _inputs_of(self, arguments: Sequence[Any]) -> dict[str, torch.Tensor]:
        return {path: arguments[position] for path, position in self._inputs.items()}

    def run(self, arguments: Sequence[Any]) -> Any:
        return self._compiled(**self._inputs_of(arguments))

    def run_on_copies(self, arguments: Sequence[Any]) -> Any:
        with torch.random.fork_rng(devices=[]):
            return self._compiled(**{path: item.detach().clone() for path, item in self._inputs_of(arguments).items()})


def _is_pure(graph: Graph) -> bool:
    """Tell whether a program gives the same result at each call, and changes nothing else."""
    is_random = any("random" in node.traits for node in graph.nodes)
    return not is_random and all(graph.buffers[buffer].kind == "activation" for buffer in mutated_buffers(graph.nodes))


class _WithHostGradient(torch.autograd.Function):
    """Gives one result, and passes its gradient to another, which PyTorch computed."""

    @staticmethod
    def forward(context: Any, on_host: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        context.dtype = on_host.dtype
        return result.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        warnings.warn(
            "The backward pass of a model under torch.compile runs on the host, and is not in the profile. To time "
            "training, leave torch.compile out, and run the loop under `inspect` or `profile()`.",
            stacklevel=1,
        )
        return gradient.to(context.dtype), None


class CompiledRegion:
    """What a backend returns to Dynamo."""

    def __init__(self, graph: torch.fx.GraphModule, name: str, options: Options, notes: list[Note]) -> None:
        self.graph = graph
        self.name = name
        self.options = options
        self.notes = notes
        self.paths: list[str] = []
        self._held: set[int] = set()
        """The arguments at these positions are tensors that a module holds, and stay on the device."""
        for position, node in enumerate(graph.graph.find_nodes(op="placeholder")):
            path, is_held = describe_input(node)
            self.paths.append(f"{path}_{position}" if not path or path in self.paths else path)
            if is_held:
                self._held.add(position)
        self._last_buffers: dict[Hashable, dict[int, int]] = {}
        self._programs: dict[Hashable, _Program | None] = {}

    def input_positions(self, arguments: Sequence[Any]) -> list[int]:
        return [
            position
            for position, argument in enumerate(arguments)
            if isinstance(argument, torch.Tensor) and not self._is_weight(position, argument)
        ]

    def _is_weight(self, position: int, argument: Any) -> bool:
        return isinstance(argument, torch.nn.Parameter) or position in self._held

    def _release_replaced_buffers(self, arguments: Sequence[Any]) -> None:
        """Make an input of each buffer that the model replaces between calls, or each call would be compiled anew."""
        parameters = tuple(id(item) for item in arguments if isinstance(item, torch.nn.Parameter))
        addresses = {at: arguments[at].data_ptr() for at in self._held if isinstance(arguments[at], torch.Tensor)}
        earlier = self._last_buffers.get(parameters, addresses)
        self._held = {position for position, address in addresses.items() if earlier[position] == address}
        self._last_buffers[parameters] = addresses

    def _key(self, position: int, argument: Any) -> Hashable:
        if not isinstance(argument, torch.Tensor):
            return repr(argument)
        address = argument.data_ptr() if self._is_weight(position, argument) else None
        return argument.shape, argument.dtype, address

    def __call__(self, *arguments: Any) -> Any:
        needs_gradient = torch.is_grad_enabled() and any(getattr(item, "requires_grad", False) for item in arguments)
        self._release_replaced_buffers(arguments)
        key = (needs_gradient, *(self._key(position, argument) for position, argument in enumerate(arguments)))
        if key not in self._programs:
            try:
                self._programs[key] = _Program(self, arguments, updates_state=not needs_gradient)
            except CaptureError as error:
                warnings.warn(
                    f"A part of {self.name} runs on the host, and is not in the profile. {error}", stacklevel=1
                )
                self._programs[key] = None
        program = self._programs[key]
        if program is None:
            return self.graph(*arguments)
        if not needs_gradient:
            return program.run(arguments)

        # A program has no backward pass, so PyTorch runs the graph too. Only its run may draw numbers or change state.
        results = program.run_on_copies(arguments)
        with publisher().ledger:
            on_host = self.graph(*arguments)
        if not program.is_pure:
            results = on_host
        return tuple(map(_with_gradient, on_host, results))


def _with_gradient(on_host: Any, result: Any) -> Any:
    if isinstance(on_host, torch.Tensor) and on_host.requires_grad:
        return _WithHostGradient.apply(on_host, result.detach())  # type: ignore[no-untyped-call]
    return result
