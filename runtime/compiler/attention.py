"""`--attention materialized`: attention becomes two matmuls and a softmax, and stores its whole score matrix."""

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Argument, Buffer, Graph, Node, View, new_view
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.notes import Note


def materialize_attention(graph: Graph) -> Graph:
    buffers = list(graph.buffers)
    nodes: list[Node] = []
    for node in graph.nodes:
        entry = operator_of(node)
        if entry.family == "attention" and not entry.modifies_scores:
            nodes += _materialized(node, buffers)
        else:
            nodes.append(node)
    if any(operator_of(node).modifies_scores for node in nodes):
        graph = graph.noting(
            Note.warning("--attention materialized has no effect on flex_attention, which stays fused.")
        )
    return replace(graph, buffers=tuple(buffers), nodes=tuple(nodes))


def _materialized(node: Node, buffers: list[Buffer]) -> list[Node]:
    query, key, value = node["query"], node["key"], node["value"]
    node = replace(node, traits=tuple(trait for trait in node.traits if trait != "random"))
    shape = (*node.output.shape[:-1], key.shape[-2])
    scores = new_view(buffers, shape, query.dtype)
    weights = new_view(buffers, shape, query.dtype)
    has_heads = len(query.shape) > 2 and len(key.shape) > 2
    is_grouped = has_heads and key.shape[-3] not in (1, query.shape[-3])

    def matmul(left: View, right: View, result: View) -> Node:
        if is_grouped:
            left, right, result = (_in_groups(view, key.shape[-3]) for view in (left, right, result))
        arguments: dict[str, Argument] = {"self": left, "other": right}
        return replace(node, op="aten.matmul", overload="default", arguments=arguments, outputs=(result,))

    rank = len(key.shape)
    transposed_key = key.permuted((*range(rank - 2), rank - 1, rank - 2))
    softmax = {
        "self": scores,
        "attn_mask": node.get("attn_mask"),
        "is_causal": node.get("is_causal", False),
        "scale": node.get("scale", query.shape[-1] ** -0.5),
    }
    nodes = [
        matmul(query, transposed_key, scores),
        replace(node, op="neuronscope.attention_weights", overload="default", arguments=softmax, outputs=(weights,)),
    ]
    if node.get("dropout_p"):
        dropout: dict[str, Argument] = {"input": weights, "p": node["dropout_p"], "train": True}
        weights = new_view(buffers, shape, query.dtype)
        outputs = (weights, new_view(buffers, shape, "bool"))
        traits = (*node.traits, "random")
        nodes.append(replace(nodes[-1], op="aten.native_dropout", arguments=dropout, outputs=outputs, traits=traits))
    return [*nodes, matmul(weights, value, node.output)]


def _in_groups(view: View, groups: int) -> View:
    """View [..., heads, rows, columns] as [..., groups, heads of a group, rows, columns]."""
    heads_each = view.shape[-3] // groups
    stride = view.strides[-3]
    # An axis of length 1 has stride 0.
    group_stride = stride * heads_each if groups > 1 else 0
    head_stride = stride if heads_each > 1 else 0
    shape = (*view.shape[:-3], groups, heads_each, *view.shape[-2:])
    strides = (*view.strides[:-3], group_stride, head_stride, *view.strides[-2:])
    return replace(view, shape=shape, strides=strides)
