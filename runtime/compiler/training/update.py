"""Add what follows the backward pass: accumulating gradients, averaging them over the replicas, and the optimizer."""

from collections import defaultdict
from typing import Literal

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Buffer, Graph, Node, View, flat_view
from neuronscope.runtime.ops import operator_named
from neuronscope.traces.settings.options import Options

OPTIMIZER_STATES = {
    name: operator_named(f"neuronscope.{name}").optimizer_states or 0 for name in ("adamw", "sgd", "momentum")
}
"""This gives the number of tensors that each value of `--optimizer` keeps for each weight."""


def with_update(graph: Graph, gradients: dict[int, int], options: Options) -> Graph:
    """Complete a training step. `gradients` maps each trainable buffer to the buffer of its gradient."""
    update = _Update(graph, options)
    for buffer, gradient_buffer in gradients.items():
        update.add(buffer, gradient_buffer)
    return update.finish()


class _Update:
    """Collects the nodes that each trainable buffer needs, and then puts them in order."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self._graph = graph
        self._options = options
        self._buffers = list(graph.buffers)
        self._prelude = list(graph.prelude)
        self._modules = {view.buffer: node.module for node in reversed(graph.nodes) for view in node.operands}
        """This maps a buffer to the module that reads it first."""
        self._last_write = {view.buffer: index for index, node in enumerate(graph.nodes) for view in node.written}
        self._accumulations: dict[int, list[Node]] = defaultdict(list)
        """This maps a position in the graph to the nodes that accumulate the gradients that are complete there."""
        self._weight_gradients: list[View] = []
        self._optimizer_nodes: list[Node] = []
        self._resets: list[Node] = []

    def add(self, buffer: int, gradient_buffer: int) -> None:
        trainable = self._buffers[buffer]
        weight = flat_view(self._buffers, buffer)
        gradient = replace(weight, buffer=gradient_buffer)
        module = self._modules.get(buffer, "")
        if self._options.grad_accum > 1:
            gradient = self._accumulate(weight, gradient, module)
        else:  # PyTorch keeps a gradient until the next step.
            kept = replace(self._buffers[gradient_buffer], kind="state", purpose="gradients", name=trainable.name)
            self._buffers[gradient_buffer] = kept
        if trainable.kind not in FIXED_KINDS:  # An input may need a gradient, but is neither averaged nor updated.
            return
        self._weight_gradients.append(gradient)
        optimizer = trainable.optimizer or self._options.optimizer or "adamw"
        if optimizer != "none":
            self._optimizer_nodes.append(self._optimizer_node(optimizer, weight, gradient, module))

    def finish(self) -> Graph:
        nodes = []
        for index, node in enumerate(self._graph.nodes):
            nodes.append(node)
            nodes += self._accumulations.get(index, ())
        if self._options.dp > 1 and self._weight_gradients:
            gradients = tuple(self._weight_gradients)
            nodes.append(Node("neuronscope.average_gradients", {"tensors": gradients}, mutates=("tensors",)))
        if self._optimizer_nodes:
            nodes += self._optimizer_nodes + self._resets
        return replace(self._graph, buffers=tuple(self._buffers), prelude=tuple(self._prelude), nodes=tuple(nodes))

    def _accumulate(self, weight: View, gradient: View, module: str) -> View:
        """Add each pass's gradient to a running total, which is cleared after the update. Return that total."""
        total = self._zeros_like(weight, "gradients")
        add = Node(
            "aten.add_",
            {"self": total, "other": gradient},
            overload="Tensor",
            mutates=("self",),
            module=module,
            traits=("pointwise", "backward"),
        )
        self._accumulations[self._last_write[gradient.buffer]].append(add)
        self._resets.append(
            Node("aten.zero_", {"self": total}, mutates=("self",), module=module, traits=("optimizer",))
        )
        return total

    def _optimizer_node(self, optimizer: str, weight: View, gradient: View, module: str) -> Node:
        arguments: dict[str, Argument] = {"self": weight, "grad": gradient}
        mutates = ["self"]
        if OPTIMIZER_STATES[optimizer]:
            arguments["state"] = tuple(
                self._zeros_like(weight, "optimizer state") for _ in range(OPTIMIZER_STATES[optimizer])
            )
            mutates.append("state")
        return Node(f"neuronscope.{optimizer}", arguments, mutates=tuple(mutates), module=module, traits=("optimizer",))

    def _zeros_like(self, weight: View, purpose: Literal["gradients", "optimizer state"]) -> View:
        """Add a buffer that lasts from step to step, and is filled with zeros when the program is loaded."""
        name = self._buffers[weight.buffer].name
        self._buffers.append(Buffer("state", weight.elements, weight.dtype, name, purpose=purpose))
        view = replace(weight, buffer=len(self._buffers) - 1)
        self._prelude.append(Node("aten.zeros", {"size": view.shape}, (view,)))
        return view
