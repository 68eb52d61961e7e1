"""Execute a graph in the executor's loop, with the freedom to try each operator on other operands first."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.executor.calls import Load, arguments_of, call_operator
from neuronscope.runtime.executor.loop import Instruction, execute, instructions_for
from neuronscope.runtime.executor.memory import Memory, Tensors
from neuronscope.runtime.ir.graph import Graph, Node, View
from neuronscope.runtime.ops import operator_of


def is_rounding(node: Node) -> bool:
    """Say whether the compiler inserted this node to cast or to quantize."""
    return operator_of(node).family == "rounding"


ChooseResults = Callable[[int], Tensors]
"""A function that takes a node's position, and returns the tensor to keep for each view that the node writes."""


class DebugExecution:
    """One execution of an unsharded graph, prelude included.

    It checks no guards, changes neither the weights nor the inputs, and drops each tensor after its last use.
    """

    def __init__(self, graph: Graph, values: dict[int, torch.Tensor], inputs: Tensors) -> None:
        self.graph = graph
        self.nodes = (*graph.prelude, *graph.nodes)
        self.resized: list[Node] = []
        """These operators gave results of another shape than at capture, which were cut or padded to that shape."""
        self._instructions = instructions_for(self.nodes, kept={view.buffer for view in graph.outputs})
        self._memory = Memory(graph.buffers)
        state = {buffer: tensor.clone() for buffer, tensor in values.items() if graph.buffers[buffer].kind == "state"}
        self._memory.store_values(values | state)
        for view, tensor in zip(graph.inputs, inputs, strict=True):
            self._memory.store(view, tensor.detach().clone())

    def load(self, view: View) -> torch.Tensor:
        return self._memory.load(view)

    def outputs(self) -> Tensors:
        return [self.load(view) for view in self.graph.outputs]

    def dead_buffers(self, position: int) -> list[int]:
        """Return the buffers that nothing needs after a node."""
        return self._instructions[position].dead_buffers

    def run(self, choose_results: ChooseResults | None = None) -> Tensors:
        """Execute every node, and return the outputs. By default, a node's results are those of a plain `attempt`."""
        execute(self._instructions, self._memory, partial(self._compute, choose_results or self.attempt))
        return self.outputs()

    def commit(self, position: int, results: Tensors) -> None:
        """Execute one node with the given results. This lets an execution keep in step with another's `run`."""
        execute([self._instructions[position]], self._memory, partial(self._compute, lambda _: results))

    def attempt(self, position: int, load: Load | None = None) -> Tensors:
        """Compute a node without changing any buffer, and return a tensor for each view that it writes.

        `load` supplies other operands than the stored ones.
        """
        instruction = self._instructions[position]
        node = instruction.node
        load_operand = load or self.load
        copies = {view: load_operand(view).clone() for view in _updated_views(instruction)}
        arguments = arguments_of(node, lambda view: copies[view] if view in copies else load_operand(view))
        if "random" in node.traits and node.seed is None:  # Every attempt, in any precision, draws the same numbers.
            node = replace(node, seed=position)
        results = call_operator(instruction.function, node, arguments)
        created = [
            self._as_captured(node, view, result)
            for view, result in zip(node.outputs, results, strict=False)
            if view is not None
        ]
        return created + [copies[view] for view in _updated_views(instruction)]

    def _as_captured(self, node: Node, view: View, tensor: torch.Tensor) -> torch.Tensor:
        """Give a result the shape and type that it had at capture."""
        if operator_of(node).family == "allocation":  # What memory held before may look like NaN.
            tensor = torch.zeros_like(tensor)
        if tensor.shape != view.shape:
            self.resized.append(node)
            padding: list[int] = []
            # `pad` takes the last axis first, and cuts where the padding is negative.
            for length, captured_length in zip(reversed(tensor.shape), reversed(view.shape), strict=True):
                padding += [0, captured_length - length]
            tensor = torch.nn.functional.pad(tensor, padding)
        return tensor.to(TORCH_DTYPES[view.dtype])

    def _compute(self, choose_results: ChooseResults, instruction: Instruction, _rank: int) -> Tensors:
        """Make the in-place updates that an attempt made only on copies, and hand the other results to the loop."""
        results = choose_results(instruction.position)
        new_count = len(instruction.new_views)
        for view, tensor in zip(_updated_views(instruction), results[new_count:], strict=True):
            self.load(view).copy_(tensor)
        return results[:new_count]


def _updated_views(instruction: Instruction) -> tuple[View, ...]:
    """Return the operands that a node updates in place. They follow its new views in `written`."""
    return instruction.node.written[len(instruction.new_views) :]
