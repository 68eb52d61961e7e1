"""Find which values of a sharded graph differ from rank to rank."""

from neuronscope.runtime.ir.graph import Graph, Node
from neuronscope.runtime.ops import forward_operator_of, operator_of


def needs_rank(node: Node) -> bool:
    """Whether a node must be told which rank it runs on."""
    return forward_operator_of(node).needs_rank


def _differs_by_rank(node: Node) -> bool:
    """A slice that is the same for every rank, such as the rows of a single KV head, sets no rank apart."""
    if operator_of(node).takes_slice:
        return len(set(zip(node["starts"], node["counts"], strict=True))) > 1
    return needs_rank(node)


def varying_buffers(graph: Graph) -> set[int]:
    """Return the buffers that differ between ranks. Every other buffer is the same on all of them."""
    varying: set[int] = set()
    for node in (*graph.prelude, *graph.nodes):
        entry = operator_of(node)
        if entry.is_only_timed or (entry.mesh_axis == "tp" and not entry.needs_rank):
            continue  # An all-reduce or an all-gather gives every rank the same result.
        if _differs_by_rank(node) or any(view.buffer in varying for view in node.operands):
            varying.update(view.buffer for view in node.written)
    return varying
