"""Drop operators whose results nothing needs."""

from collections.abc import Sequence
from operator import attrgetter

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import PERSISTENT_KINDS, Graph, Node

_buffer_of = attrgetter("buffer")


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
        is_read = not needed.isdisjoint(map(_buffer_of, node.written))
        # Python may have read a shape that depends on values, so the executor checks it even if nothing else needs it.
        if is_read or node.is_executor_only or ("dynamic" in node.traits and not on_device) or _outlives(node, graph):
            kept.append(node)
            needed.update(map(_buffer_of, node.operands))
    return tuple(reversed(kept))


def _outlives(node: Node, graph: Graph) -> bool:
    """Whether a node writes to an input, a cache or the model's state, which outlives the call."""
    kinds = {graph.buffers[view.buffer].kind for view in node.written}
    return not kinds.isdisjoint(PERSISTENT_KINDS) or (bool(node.mutates) and kinds != {"activation"})
