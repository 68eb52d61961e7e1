"""Which values of a sharded graph differ from rank to rank."""

from neuronscope.runtime.ir.graph import Graph, Node

_RANKED_OPS = ("neuronscope.take", "neuronscope.embedding_shard")
_JOINING_OPS = ("neuronscope.all_reduce", "neuronscope.all_gather")


def needs_rank(node: Node) -> bool:
    return (node.gradient.forward if node.gradient else node).op in _RANKED_OPS


def varying_buffers(graph: Graph) -> set[int]:
    """The others are the same on every rank."""
    varying: set[int] = set()
    for node in (*graph.prelude, *graph.nodes):
        if needs_rank(node) or (node.op not in _JOINING_OPS and any(view.buffer in varying for view in node.operands)):
            varying.update(view.buffer for view in node.written)
    return varying
