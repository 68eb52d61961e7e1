"""Reverse-mode differentiation of a graph. A buffer's gradient is a buffer of the same layout."""

from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.ranks import varying_buffers
from neuronscope.runtime.compiler.training.gradient_buffers import GradientBuffers
from neuronscope.runtime.ir.graph import Argument, Gradient, Graph, Node, View, compact, new_view
from neuronscope.runtime.ops import operator_of, work_of
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.dtypes import FLOATS


class Differentiated(NamedTuple):
    graph: Graph
    gradients: dict[int, int]
    """For each trainable buffer that has one, the buffer of its gradient."""


def differentiate(graph: Graph) -> Differentiated:
    """Append the gradient of the sum of the outputs."""
    return _Differentiator(graph).run()


class _Differentiator:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._buffers, self._varying = graph, list(graph.buffers), varying_buffers(graph)
        self._last_write = {view.buffer: at for at, node in enumerate(graph.nodes) for view in node.written}
        self._forward = [
            [replace(node, seed=at) if "random" in node.traits else node] for at, node in enumerate(graph.nodes)
        ]
        self._gradients = GradientBuffers(self._buffers)

    def _wanted_operands(self) -> list[list[int]]:
        """For each operator, the positions of the operands that depend on something trainable."""
        active, wanted = {at for at, buffer in enumerate(self._buffers) if buffer.is_trainable}, []
        for node in self._graph.nodes:
            positions = [at for at, view in enumerate(node.operands) if view.buffer in active and at not in node.frozen]
            if positions and not node.is_executor_only:
                work, names = work_of(node), node.operand_names
                unread = {"out"} | {name for name, count in work.reads.items() if not count and not work.written}
                positions = [at for at in positions if names[at] not in unread]
            wanted.append([] if node.is_executor_only else positions)
            for view in (*(node.operands[at] for at in wanted[-1]), *node.written) if wanted[-1] else ():
                if view.dtype != self._buffers[view.buffer].dtype or "complex" in view.dtype:
                    raise InputError(
                        f"{node.op} at {node.source} works on complex values or on bits, and its gradient is not "
                        "modelled. Write it with real values, or profile the forward pass."
                    )
                active |= {view.buffer} if view.dtype in FLOATS and view not in _statistics(node) else set()
        return wanted

    def run(self) -> Differentiated:
        graph, gradients, wanted = self._graph, self._gradients, self._wanted_operands()
        gradients.place = graph.nodes[-1] if graph.nodes else gradients.place
        for view in graph.outputs:
            gradients.add(view, gradients.filled("aten.ones", view), is_partial=False)
        for index in reversed(range(len(graph.nodes))):
            node = gradients.place = self._forward[index][0]
            if node.is_executor_only:
                continue
            incoming = [gradients.take(view, is_overwritten=view not in node.outputs) for view in node.written]
            if wanted[index] and any(incoming):
                self._step(index, node, wanted[index], tuple(incoming))
        found = {}
        for buffer, entry in enumerate(graph.buffers):
            gradients.place = Node("", {}, module=entry.name.rpartition(".")[0])
            if entry.is_trainable and (total := gradients.total(buffer)) is not None:
                found[buffer] = total
        if not found:
            raise InputError(
                f"The loss of {graph.name} depends on no trainable weight. Check requires_grad and detach."
            )
        saved = {
            view.buffer
            for node in gradients.nodes
            if node.gradient
            for view in (*node["saved"], node.get("result"))
            if view
        }
        for buffer in saved:
            if self._buffers[buffer].kind == "activation":
                self._buffers[buffer] = replace(self._buffers[buffer], purpose="saved activations")
        nodes = (*(node for group in self._forward for node in group), *gradients.nodes)
        return Differentiated(replace(graph, buffers=tuple(self._buffers), nodes=nodes), found)

    def _step(self, index: int, node: Node, wanted: list[int], incoming: tuple[View | None, ...]) -> None:
        entry, names, grad = operator_of(node), node.operand_names, incoming[0]
        if entry.collective == "all_gather":
            piece = self._gradients.blank(node["self"])
            self._gradients.emit("neuronscope.take", node.arguments | {"self": grad, "zero_padding": True}, piece)
            return self._give(node, 0, piece)
        if entry.passes_gradient_on and grad and node.get("alpha", 1) == 1:
            for position in [
                at
                for at in wanted
                if (compact(node.operands[at]).shape, node.operands[at].dtype) == (grad.shape, grad.dtype)
            ]:
                self._give(node, position, grad)
                wanted = [at for at in wanted if at != position]
        pairing = None if entry.family == "attention" else work_of(node).pairing
        factors = (*pairing.left, *pairing.right) if pairing else entry.factors if entry.saves == "other factor" else ()
        is_linear = entry.saves == "indices" or (entry.saves == "operands if several" and len(node.operands) == 1)
        exact = {
            at for at, view in enumerate(node.operands) if view.dtype not in FLOATS or names[at] in entry.also_saves
        }
        # The input's gradient comes last, so that what follows can fuse with it.
        for group in (
            [[at] for at in sorted(wanted, key=lambda at: (names[at] in factors, -at))] if factors else [wanted]
        ):
            if entry.saves == "result":
                needed = set()
            elif factors:
                needed = exact | {
                    at
                    for at, name in enumerate(names)
                    if name in factors and names[group[0]] in factors and at not in group
                }
            else:
                needed = (
                    exact
                    if is_linear
                    else {at for at, view in enumerate(node.operands) if view not in _statistics(node)}
                )
            if group:
                self._emit(index, node, Gradient(node, tuple(group), tuple(sorted(needed))), incoming)
        return None

    def _emit(self, index: int, node: Node, gradient: Gradient, incoming: tuple[View | None, ...]) -> None:
        op = node.op.removesuffix("_")
        saved = tuple(self._kept(index, node.operands[at], is_result=False) for at in gradient.saved)
        result = self._kept(index, node.written[-1], is_result=True) if operator_of(node).saves == "result" else None
        outputs = [self._gradients.blank(node.operands[at]) for at in gradient.wanted]
        arguments: dict[str, Argument] = {"grad": incoming, "saved": saved, "result": result}
        name = f"{op.removesuffix('_forward')}_backward"
        self._gradients.emit(name, arguments, *outputs, gradient=gradient, unique_share=node.unique_share)
        for position, output in zip(gradient.wanted, outputs, strict=True):
            self._give(node, position, output)

    def _give(self, node: Node, position: int, part: View) -> None:
        """Where ranks use one value in different ways, each has only a part of its gradient."""
        view = node.operands[position]
        is_partial = node.output.buffer in self._varying and view.buffer not in self._varying
        self._gradients.add(view, part, is_partial=is_partial)

    def _kept(self, index: int, view: View, *, is_result: bool) -> View:
        """A copy, if an operator will overwrite it before the backward pass."""
        if self._last_write.get(view.buffer, -1) < index + is_result:
            return view
        group = self._forward[index]
        copy = new_view(self._buffers, view.shape, view.dtype)
        clone = Node("aten.clone", {"self": view}, (copy,), module=group[0].module, source=group[0].source)
        group.insert(len(group) if is_result else 0, clone)
        return copy


def _statistics(node: Node) -> list[View]:
    """A norm's running mean and variance, which it updates on the side."""
    return [node[name] for name in node.mutates if name.startswith("running_")]
