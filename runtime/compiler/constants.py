"""Fold constants: move what depends on no input into the prelude, which runs once when the program is loaded."""

from collections.abc import Sequence

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import FIXED_KINDS, Buffer, Graph, Node, mutated_buffers, origin_of
from neuronscope.runtime.ops import operator_of, work_of
from neuronscope.traces.units import MIB

MAX_GROWTH_BYTES = 8 * MIB
"""A folded constant may be this much larger than the constants that it is computed from."""


def fold_constants(graph: Graph) -> Graph:
    if not any(_can_fold(node, graph.buffers) for node in graph.nodes):
        return graph
    learned = _learned_buffers(graph)
    # A form of a weight may be updated in place, if all its updates fold too. That is assumed until it proves false.
    unfoldable = {
        buffer
        for buffer in mutated_buffers(graph.nodes)
        if buffer not in learned or graph.buffers[buffer].kind != "activation"
    }
    while True:
        folded, still_changing = _fold(graph, learned, unfoldable)
        if not still_changing:
            return folded
        unfoldable |= still_changing


def _fold(graph: Graph, learned: set[int], unfoldable: set[int]) -> tuple[Graph, set[int]]:
    """Return the folded graph, and the buffers that it made constant although they change during a call."""
    buffers = list(graph.buffers)
    prelude = list(graph.prelude)
    nodes = []
    read_in_call: set[int] = set()
    still_changing: set[int] = set()

    def may_write(node: Node) -> bool:
        written = {view.buffer for view in node.written}
        is_new = all(graph.buffers[buffer].kind == "activation" for buffer in written)
        return is_new and written.isdisjoint(unfoldable) and written.isdisjoint(read_in_call)

    for node in graph.nodes:
        if _can_fold(node, buffers) and may_write(node) and _is_worth_folding(node, buffers, learned):
            prelude.append(node)
            _make_results_constant(node, buffers)
        else:
            nodes.append(node)
            read_in_call.update([view.buffer for view in node.operands])
            for view in node.written:
                if buffers[view.buffer].kind != graph.buffers[view.buffer].kind:
                    still_changing.add(view.buffer)
    return replace(graph, buffers=tuple(buffers), prelude=tuple(prelude), nodes=tuple(nodes)), still_changing


def _learned_buffers(graph: Graph) -> set[int]:
    """Return the parameters, and every buffer that depends on one."""
    learned = {index for index, buffer in enumerate(graph.buffers) if buffer.is_parameter}
    for node in (*graph.prelude, *graph.nodes):
        if not learned.isdisjoint([view.buffer for view in node.operands]):
            learned.update([view.buffer for view in node.written])
    return learned


def _can_fold(node: Node, buffers: Sequence[Buffer]) -> bool:
    for view in node.operands:
        if buffers[view.buffer].kind not in FIXED_KINDS:
            return False
    if node.host_reason:
        return False
    # A weight that is being trained changes with each step. A rank's slice of it can be trained in its place.
    return operator_of(node).takes_slice or not any(buffers[view.buffer].is_trainable for view in node.operands)


def _is_worth_folding(node: Node, buffers: list[Buffer], learned: set[int]) -> bool:
    if operator_of(node).is_own:  # The passes insert casts, slices and the like so that their results are stored.
        return True
    if "random" in node.traits:
        return False
    # A layer applied to fixed data, such as a recurrent cell's first state, is still the model's work.
    # A vector that a module keeps beside its weight, as spectral normalization does, is not data.
    has_weight = any(view.buffer in learned for view in node.operands)
    others = [view for view in node.operands if view.buffer not in learned]
    has_data = any(len(view.shape) != 1 or not buffers[view.buffer].name for view in others)
    if has_weight and has_data and work_of(node).model_flops > 0:
        return False
    # A constant far larger than its sources, such as a long sequence's mask, is cheaper to compute than to store.
    read_bytes = sum(buffers[view.buffer].size_bytes for view in node.operands)
    written_bytes = sum(buffers[view.buffer].size_bytes for view in node.written)
    return written_bytes <= read_bytes + MAX_GROWTH_BYTES


def _same_sized_parameter(node: Node, buffers: list[Buffer], result: Buffer) -> int | None:
    for view in node.operands:
        origin = origin_of(buffers, view.buffer)
        if origin is not None and (buffers[origin].elements, buffers[origin].dtype) == (result.elements, result.dtype):
            return origin
    return None


def _make_results_constant(node: Node, buffers: list[Buffer]) -> None:
    """Turn a folded node's results into constants, named after its first named operand or else its module."""
    sources = [buffers[view.buffer] for view in node.operands]
    name = next((source.name for source in sources if source.name), node.module)
    trained_weight = next((source for source in sources if source.is_trainable), None)
    for view in node.written:
        constant = replace(buffers[view.buffer], kind="constant", name=name)
        if constant.origin is None:  # A normalized weight is stored, cast and quantized in its parameter's place.
            constant = replace(constant, origin=_same_sized_parameter(node, buffers, constant))
        if trained_weight is not None:  # A rank's slice of a weight is trained as the whole would be.
            constant = replace(constant, is_trainable=True, optimizer=trained_weight.optimizer)
        buffers[view.buffer] = constant
