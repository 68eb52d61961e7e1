"""Drop operators whose results nothing needs."""

from collections.abc import Sequence

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import PERSISTENT_KINDS, Graph, Node


def drop_dead_code(graph: Graph, *, on_device: bool = False) -> Graph:
    """Drop the nodes that nothing needs. With `on_device`, also drop those that only the executor needs."""
    needed = {view.buffer for view in graph.delivered}
    nodes = _needed_nodes(graph, graph.nodes, needed, on_device=on_device)
    prelude = _needed_nodes(graph, graph.prelude, needed, on_device=on_device)
    return replace(graph, nodes=nodes, prelude=prelude)


def _needed_nodes(graph: Graph, nodes: Sequence[Node], needed: set[int], *, on_device: bool) -> tuple[Node, ...]:
    """Walk backwards from the `needed` buffers, and add to that set all that the kept nodes read."""
    kept = []
    for node in reversed(nodes):
        if on_device and node.is_executor_only:
            continue
        # A write to an input, a cache or the model's state outlives the call.
        kinds = {graph.buffers[view.buffer].kind for view in node.written}
        outlives_call = not kinds.isdisjoint(PERSISTENT_KINDS) or (bool(node.mutates) and kinds != {"activation"})
        # Python may have read a shape that depends on values, so the executor checks it even if nothing else needs it.
        is_guard = node.is_executor_only or ("dynamic" in node.traits and not on_device)
        if is_guard or outlives_call or any(view.buffer in needed for view in node.written):
            kept.append(node)
            needed.update(view.buffer for view in node.operands)
    return tuple(reversed(kept))
