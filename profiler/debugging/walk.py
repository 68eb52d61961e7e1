"""Run a graph one operator at a time, with the freedom to try an operator on other operands first."""

from collections.abc import Callable

import torch
from msgspec.structs import replace

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.executor.interpreter import arguments_of, call_operator, dying_buffers, loaded_values, resolve
from neuronscope.runtime.executor.kernels import run_as_eager
from neuronscope.runtime.executor.memory import Memory, Tensors
from neuronscope.runtime.ir.graph import Graph, Node, View, views_in

ROUNDING_OPS = ("neuronscope.cast", "neuronscope.quantize")
Load = Callable[[View], torch.Tensor]


class Walk:
    """It changes neither the weights nor the inputs, and drops each tensor after its last use."""

    def __init__(self, graph: Graph, values: dict[int, torch.Tensor], inputs: Tensors) -> None:
        self.graph, self.nodes = graph, (*graph.prelude, *graph.nodes)
        self._dying = dying_buffers(self.nodes, {view.buffer for view in graph.outputs})
        own = {
            buffer: item.clone() if graph.buffers[buffer].kind == "state" else item for buffer, item in values.items()
        }
        self._memory = Memory(graph.buffers, set(), loaded_values(graph, own))
        for view, tensor in zip(graph.inputs, inputs, strict=True):
            self._memory.store(view, tensor.detach().clone())
        self.load: Load = self._memory.load
        self.resized: list[Node] = []
        """Operators whose results had another shape than at capture, and were cut or padded to it."""

    def attempt(self, position: int, load: Load | None = None) -> Tensors:
        """A value for each view that the operator writes. Nothing is stored."""
        node, load = self.nodes[position], load or self.load
        updated = {view: load(view).clone() for name in node.mutates for view in views_in(node[name])}
        named = arguments_of(node, lambda view: updated[view] if view in updated else load(view))
        if "random" in node.traits and node.seed is None:  # Every attempt, in any precision, draws the same numbers.
            node = replace(node, seed=position)
        results = call_operator(run_as_eager, resolve(node), node, named)
        made = {view: self._fitted(node, view, item) for view, item in zip(node.outputs, results, strict=False) if view}
        return [(made | updated)[view] for view in node.written]

    def _fitted(self, node: Node, view: View, tensor: torch.Tensor) -> torch.Tensor:
        if "empty" in node.op:  # What memory held before may look like NaN.
            tensor = torch.zeros_like(tensor)
        if tensor.shape != view.shape:
            self.resized.append(node)
            ends = [end for have, want in zip(tensor.shape, view.shape, strict=True) for end in (want - have, 0)]
            tensor = torch.nn.functional.pad(tensor, ends[::-1])
        return tensor.to(TORCH_DTYPES[view.dtype])

    def commit(self, position: int, results: Tensors) -> None:
        node = self.nodes[position]
        for view, tensor in zip(node.written, results, strict=True):
            if view in node.outputs:
                self._memory.store(view, tensor)
            else:
                self.load(view).copy_(tensor)
        self._memory.free(self._dying[position])

    def dying(self, position: int) -> list[int]:
        return self._dying[position]

    def outputs(self) -> Tensors:
        return [self.load(view) for view in self.graph.outputs]

    def finish(self, on_result: Callable[[int, Node, Tensors], None] = lambda *_: None) -> Tensors:
        for position, node in enumerate(self.nodes):
            results = self.attempt(position)
            self.commit(position, results)
            on_result(position, node, results)
        return self.outputs()
