"""Reverse-mode differentiation of a graph. A buffer's gradient is a buffer of the same layout."""

from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.cut import even_cut
from neuronscope.runtime.compiler.shard.ranks import varying_buffers
from neuronscope.runtime.compiler.training.dependence import plan_gradients, wanted_operands
from neuronscope.runtime.compiler.training.gradient_buffers import GradientBuffers
from neuronscope.runtime.ir.graph import Argument, Gradient, Graph, Node, View, compact, new_view
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.errors import InputError

_ResultGradients = tuple[View | None, ...]
"""This holds the gradient of each view that a node writes, or None where the loss does not depend on that view."""


class Differentiated(NamedTuple):
    graph: Graph
    gradients: dict[int, int]
    """This maps each trainable buffer that has a gradient to the buffer of that gradient."""


def differentiate(graph: Graph) -> Differentiated:
    """Append the nodes that compute the gradient of the sum of the outputs."""
    return _Differentiator(graph).run()


class _Differentiator:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._buffers = list(graph.buffers)
        self._varying = varying_buffers(graph)
        self._last_write = {view.buffer: index for index, node in enumerate(graph.nodes) for view in node.written}
        self._gradients = GradientBuffers(self._buffers)
        self._forward: list[list[Node]] = []
        """Each group is a forward node, with any copies that save its values from being overwritten."""
        for index, node in enumerate(graph.nodes):
            # A random operator must draw the same numbers when its gradient is computed.
            self._forward.append([replace(node, seed=index) if "random" in node.traits else node])

    def run(self) -> Differentiated:
        graph, gradients = self._graph, self._gradients
        wanted_by_node = wanted_operands(graph)
        if graph.nodes:
            gradients.owner = graph.nodes[-1]
        for view in graph.outputs:
            gradients.add(view, gradients.filled("aten.ones", view), is_partial=False)

        last_first = reversed(list(enumerate(graph.nodes)))
        first_reads = {view.buffer: index for index, node in last_first for view in node.operands}
        totals: dict[int, int] = {}
        for index in reversed(range(len(graph.nodes))):
            node = self._forward[index][0]
            gradients.owner = node
            if operator_of(node).gathers_tokens:
                self._scatter_gradient(node)
            elif not node.is_executor_only and not self._edits_weight(node):
                incoming = tuple(gradients.take(view, is_overwritten=view not in node.outputs) for view in node.written)
                if wanted_by_node[index] and any(incoming):
                    self._differentiate_node(index, node, wanted_by_node[index], incoming)
            for view in node.operands:
                is_complete = first_reads[view.buffer] == index and graph.buffers[view.buffer].is_trainable
                if is_complete and (total := gradients.total(view.buffer)) is not None:
                    totals[view.buffer] = total
        if not totals:
            raise InputError(
                f"The loss of {graph.name} depends on no trainable weight. Check requires_grad and detach."
            )

        forward_nodes = [node for group in self._forward for node in group]
        backward_nodes = [replace(node, traits=(*node.traits, "backward")) for node in gradients.nodes]
        nodes = (*forward_nodes, *backward_nodes)
        return Differentiated(replace(graph, buffers=tuple(self._buffers), nodes=nodes), dict(sorted(totals.items())))

    def _edits_weight(self, node: Node) -> bool:
        """Whether a node updates a parameter in place. Autograd does not see that, so it is still trained."""
        return bool(node.mutates) and all(self._buffers[view.buffer].is_parameter for view in node.written)

    def _scatter_gradient(self, node: Node) -> None:
        """Give each rank the gradient of its own tokens. Partial sums are added up as they are scattered."""
        whole, piece = node.output, node["self"]
        partial_sum, complete_sum = self._gradients.take_sums(whole.buffer)
        if partial_sum is not None:
            part = self._gradients.blank(piece)
            self._gradients.emit("neuronscope.scatter_tokens", {"self": replace(whole, buffer=partial_sum)}, part)
            self._gradients.add(piece, part, is_partial=False)
        if complete_sum is not None:
            ranks = whole.shape[0] // piece.shape[0]
            where = even_cut(ranks, ranks).arguments(0, whole.shape[0])
            part = self._gradients.blank(piece)
            self._gradients.emit("neuronscope.take", {"self": replace(whole, buffer=complete_sum), **where}, part)
            self._gradients.add(piece, part, is_partial=False)

    def _differentiate_node(self, index: int, node: Node, wanted: list[int], incoming: _ResultGradients) -> None:
        entry = operator_of(node)
        result_gradient = incoming[0]
        if entry.collective == "all_gather":  # The gradient of a rank's piece is its own slice of the whole gradient.
            piece = self._gradients.blank(node["self"])
            arguments = node.arguments | {"self": result_gradient, "zero_padding": True}
            self._gradients.emit("neuronscope.take", arguments, piece)
            self._add_to_operand(node, 0, piece)
            return
        if entry.collective == "reduce_scatter":
            whole = self._gradients.blank(node["self"])
            self._gradients.emit("neuronscope.gather_tokens", {"self": result_gradient}, whole)
            self._add_to_operand(node, 0, whole)
            return
        if entry.passes_gradient_on and result_gradient and node.get("alpha", 1) == 1:
            wanted = self._pass_on(node, wanted, result_gradient)
        for gradient in plan_gradients(node, wanted):
            self._emit_backward(index, gradient, incoming)

    def _pass_on(self, node: Node, wanted: list[int], result_gradient: View) -> list[int]:
        """Give the result's gradient to each operand of the same shape and type. Return the other operands."""
        others = []
        for position in wanted:
            operand = node.operands[position]
            if compact(operand).shape == result_gradient.shape and operand.dtype == result_gradient.dtype:
                self._add_to_operand(node, position, result_gradient)
            else:
                others.append(position)
        return others

    def _emit_backward(self, index: int, gradient: Gradient, incoming: _ResultGradients) -> None:
        node = gradient.forward
        saved = tuple(self._saved(index, node.operands[position], is_result=False) for position in gradient.saved)
        result = None
        if operator_of(node).saves == "result":
            result = self._saved(index, node.written[-1], is_result=True)
        outputs = [self._gradients.blank(node.operands[position]) for position in gradient.wanted]
        arguments: dict[str, Argument] = {"grad": incoming, "saved": saved, "result": result}
        op = node.op.removesuffix("_").removesuffix("_forward") + "_backward"
        self._gradients.emit(op, arguments, *outputs, gradient=gradient, unique_share=node.unique_share)
        for position, output in zip(gradient.wanted, outputs, strict=True):
            self._add_to_operand(node, position, output)

    def _add_to_operand(self, node: Node, position: int, part: View) -> None:
        """Add to an operand's gradient. Where ranks use one value in different ways, each has only a partial sum."""
        view = node.operands[position]
        is_partial = node.output.buffer in self._varying and view.buffer not in self._varying
        self._gradients.add(view, part, is_partial=is_partial)

    def _saved(self, index: int, view: View, *, is_result: bool) -> View:
        """Return an operand or result of the node at `index`, or a copy if it is overwritten before it is needed."""
        first_harmful_write = index + 1 if is_result else index
        if self._last_write.get(view.buffer, -1) < first_harmful_write:
            return view
        group = self._forward[index]
        copy = new_view(self._buffers, view.shape, view.dtype)
        owner = group[0]
        clone = Node("aten.clone", {"self": view}, (copy,), module=owner.module, source=owner.source, stage=owner.stage)
        if is_result:
            group.append(clone)
        else:
            group.insert(0, clone)
        return copy
