"""Undo the copying of key and value heads that models do before attention, so that each rank copies only its own."""

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Graph, Node, View, dense_strides, mutated_buffers
from neuronscope.runtime.ops import operator_of


def share_repeated_heads(graph: Graph) -> Graph:
    made_by = {
        node.output.buffer: (index, node) for index, node in enumerate(graph.nodes) if operator_of(node).is_clone
    }
    last_write = {view.buffer: index for index, node in enumerate(graph.nodes) for view in node.written}
    mutated = mutated_buffers(graph.nodes)

    def original(view: View) -> View | None:
        """Where [batch, heads, ...] is a dense copy of a broadcast [batch, KV heads, repeats, ...]."""
        if view.buffer not in made_by or view.buffer in mutated or len(view.shape) != 4:
            return None
        index, clone = made_by[view.buffer]
        source: View = clone["self"]
        if len(source.shape) != 5 or source.strides[2] or last_write.get(source.buffer, -1) > index:
            return None
        merged = (source.shape[0], source.shape[1] * source.shape[2], *source.shape[3:])
        if (view.shape, view.strides, clone.output.strides) != (
            merged,
            dense_strides(merged),
            dense_strides(source.shape),
        ):
            return None
        return replace(
            source, shape=source.shape[:2] + source.shape[3:], strides=source.strides[:2] + source.strides[3:]
        )

    def shared(node: Node) -> Node:
        key, value = original(node["key"]), original(node["value"])
        if key is None or value is None or key.shape[1] != value.shape[1]:
            return node
        flag = operator_of(node).grouped_heads_flag
        grouped = {flag: True} if flag else {}
        return replace(node, arguments=node.arguments | {"key": key, "value": value} | grouped)

    return replace(
        graph, nodes=tuple(shared(node) if operator_of(node).family == "attention" else node for node in graph.nodes)
    )
