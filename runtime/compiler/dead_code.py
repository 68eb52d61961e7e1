"""Drop operators whose results nothing needs."""

from collections.abc import Sequence

from msgspec.structs import replace

from neuronscope.runtime.graph import Graph, Node


def needed_nodes(graph: Graph, nodes: Sequence[Node], needed: set[int], *, keep_checks: bool) -> tuple[Node, ...]:
    """Walk backwards from the `needed` buffers, which grows to all that the kept operators read."""
    kept = []
    for node in reversed(nodes):
        # A write to an input, a cache or the model's state outlives the call.
        if (keep_checks and node.is_check) or any(
            view.buffer in needed or (node.mutates and graph.buffers[view.buffer].kind != "activation")
            for view in node.written
        ):
            kept.append(node)
            needed.update(view.buffer for view in node.operands)
    return tuple(reversed(kept))


def drop_dead_code(graph: Graph, *, keep_checks: bool = True) -> Graph:
    needed = {view.buffer for view in graph.outputs}
    nodes = needed_nodes(graph, graph.nodes, needed, keep_checks=keep_checks)
    return replace(graph, nodes=nodes, prelude=needed_nodes(graph, graph.prelude, needed, keep_checks=keep_checks))
