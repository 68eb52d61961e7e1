"""Fold constants: move what depends on no input into the prelude, which runs once when the program is loaded."""

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import FIXED_KINDS, Buffer, Graph, Node, mutated_buffers
from neuronscope.runtime.ops import operator_of, work_of
from neuronscope.traces.units import MIB

MAX_GROWTH_BYTES = 8 * MIB
"""A folded constant may be this much larger than the constants that it is computed from."""


def fold_constants(graph: Graph) -> Graph:
    buffers = list(graph.buffers)
    prelude = list(graph.prelude)
    nodes = []
    mutated = mutated_buffers(graph.nodes)
    learned = _learned_buffers(graph)
    for node in graph.nodes:
        if _can_fold(node, buffers, mutated) and _is_worth_folding(node, buffers, learned):
            prelude.append(node)
            _make_results_constant(node, buffers)
        else:
            nodes.append(node)
    return replace(graph, buffers=tuple(buffers), prelude=tuple(prelude), nodes=tuple(nodes))


def _learned_buffers(graph: Graph) -> set[int]:
    """Return the parameters, and every buffer that depends on one."""
    learned = {index for index, buffer in enumerate(graph.buffers) if buffer.kind == "parameter"}
    for node in (*graph.prelude, *graph.nodes):
        if any(view.buffer in learned for view in node.operands):
            learned.update(view.buffer for view in node.written)
    return learned


def _can_fold(node: Node, buffers: list[Buffer], mutated: set[int]) -> bool:
    if any(buffers[view.buffer].kind not in FIXED_KINDS for view in node.operands):
        return False
    if any(buffers[view.buffer].kind != "activation" or view.buffer in mutated for view in node.written):
        return False
    # A weight that is being trained changes with each step. A rank's slice of it can be trained in its place.
    return operator_of(node).takes_slice or not any(buffers[view.buffer].is_trainable for view in node.operands)


def _is_worth_folding(node: Node, buffers: list[Buffer], learned: set[int]) -> bool:
    if operator_of(node).is_own:  # The passes insert casts, slices and the like so that their results are stored.
        return True
    if "random" in node.traits:
        return False
    # A layer applied to fixed data, such as a recurrent cell's first state, is still the model's work.
    is_learned = [view.buffer in learned for view in node.operands]
    if any(is_learned) and not all(is_learned) and work_of(node).model_flops > 0:
        return False
    # A constant far larger than its sources, such as a long sequence's mask, is cheaper to compute than to store.
    read_bytes = sum(buffers[view.buffer].size_bytes for view in node.operands)
    written_bytes = sum(buffers[view.buffer].size_bytes for view in node.written)
    return written_bytes <= read_bytes + MAX_GROWTH_BYTES


def _make_results_constant(node: Node, buffers: list[Buffer]) -> None:
    """Turn a folded node's results into constants, named after its first named operand or else its module."""
    sources = [buffers[view.buffer] for view in node.operands]
    name = next((source.name for source in sources if source.name), node.module)
    trained_weight = next((source for source in sources if source.is_trainable), None)
    for view in node.written:
        constant = replace(buffers[view.buffer], kind="constant", name=name)
        if trained_weight is not None:  # A rank's slice of a weight is trained as the whole would be.
            constant = replace(constant, is_trainable=True, optimizer=trained_weight.optimizer)
        buffers[view.buffer] = constant
