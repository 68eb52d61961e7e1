"""Fold constants: move what depends on no input into the prelude, which runs once when the program is loaded."""

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import FIXED_KINDS, Buffer, Graph, Node, mutated_buffers
from neuronscope.runtime.ops import operator_of, work_of
from neuronscope.traces.units import MIB

MAX_GROWTH_BYTES = 8 * MIB


def fold_constants(graph: Graph) -> Graph:
    buffers, prelude, nodes = list(graph.buffers), list(graph.prelude), []
    mutated = mutated_buffers(graph.nodes)
    learned = {index for index, buffer in enumerate(buffers) if buffer.kind == "parameter"}
    for node in (*graph.prelude, *graph.nodes):
        if any(view.buffer in learned for view in node.operands):
            learned.update(view.buffer for view in node.written)
    for node in graph.nodes:
        if (
            all(buffers[view.buffer].kind in FIXED_KINDS for view in node.operands)
            and all(buffers[view.buffer].kind == "activation" and view.buffer not in mutated for view in node.written)
            and (operator_of(node).takes_slice or not any(buffers[view.buffer].is_trainable for view in node.operands))
            and _is_worth_folding(node, buffers, learned)
        ):
            prelude.append(node)
            source = next(filter(None, (buffers[view.buffer].name for view in node.operands)), node.module)
            # A rank's part of a weight is trained as the whole would be.
            weights = [buffers[view.buffer] for view in node.operands if buffers[view.buffer].is_trainable]
            trained = {"is_trainable": True, "optimizer": weights[0].optimizer} if weights else {}
            for view in node.written:
                buffers[view.buffer] = replace(buffers[view.buffer], kind="constant", name=source, **trained)
        else:
            nodes.append(node)
    return replace(graph, buffers=tuple(buffers), prelude=tuple(prelude), nodes=tuple(nodes))


def _is_worth_folding(node: Node, buffers: list[Buffer], learned: set[int]) -> bool:
    if operator_of(node).is_own:
        return True
    # A layer applied to fixed data, such as a recurrent cell's first state, is still the model's work.
    is_layer = len({view.buffer in learned for view in node.operands}) == 2 and work_of(node).model_flops > 0
    # A constant far larger than its sources, such as a long sequence's mask, is cheaper to compute than to store.
    read_bytes, made_bytes = (
        sum(buffers[view.buffer].size_bytes for view in views) for views in (node.operands, node.written)
    )
    return "random" not in node.traits and not is_layer and made_bytes <= read_bytes + MAX_GROWTH_BYTES
