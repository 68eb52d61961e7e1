"""Undo the copying of key and value heads that models do before attention, so that each rank copies only its own."""

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Graph, Node, View, dense_strides, mutated_buffers
from neuronscope.runtime.ops import operator_of


def share_repeated_heads(graph: Graph) -> Graph:
    """Make attention read the keys and values from before they were copied once for each query head."""
    clone_positions = {
        node.output.buffer: index for index, node in enumerate(graph.nodes) if operator_of(node).is_clone
    }
    last_write = {view.buffer: index for index, node in enumerate(graph.nodes) for view in node.written}
    mutated = mutated_buffers(graph.nodes)

    def original(view: View) -> View | None:
        """Return what a view's heads were copied from, provided that neither it nor the copy changes afterwards."""
        position = clone_positions.get(view.buffer)
        if position is None or view.buffer in mutated:
            return None
        source = _unrepeated(view, graph.nodes[position])
        if source is None or last_write.get(source.buffer, -1) > position:
            return None
        return source

    def with_shared_heads(node: Node) -> Node:
        entry = operator_of(node)
        if entry.family != "attention":
            return node
        key, value = original(node["key"]), original(node["value"])
        if key is None or value is None or key.shape[1] != value.shape[1]:
            return node
        arguments = node.arguments | {"key": key, "value": value}
        if entry.grouped_heads_flag:
            arguments[entry.grouped_heads_flag] = True
        return replace(node, arguments=arguments)

    return replace(graph, nodes=tuple(map(with_shared_heads, graph.nodes)))


def _unrepeated(view: View, clone: Node) -> View | None:
    """Return the clone's source without its repeats, or None if the clone does not repeat heads.

    It repeats them if `view`, as [batch, heads, ...], is a dense copy of a broadcast [batch, KV heads, repeats, ...].
    """
    source: View = clone["self"]
    if len(view.shape) != 4 or len(source.shape) != 5 or source.strides[2] != 0:
        return None
    batch, kv_heads, repeats, tokens, depth = source.shape
    if view.shape != (batch, kv_heads * repeats, tokens, depth):
        return None
    if view.strides != dense_strides(view.shape) or clone.output.strides != dense_strides(source.shape):
        return None
    return replace(source, shape=(batch, kv_heads, tokens, depth), strides=source.strides[:2] + source.strides[3:])
