"""`--attention materialized`: two products and a softmax, with the whole score matrix stored between them."""

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Buffer, Graph, Node, View, new_view
from neuronscope.runtime.ops import operator_of


def materialize_attention(graph: Graph) -> Graph:
    buffers = list(graph.buffers)
    nodes: list[Node] = []
    for node in graph.nodes:
        nodes += (
            _materialized(node, buffers)
            if operator_of(node).family == "attention" and "random" not in node.traits
            else [node]
        )
    return replace(graph, buffers=tuple(buffers), nodes=tuple(nodes))


def _in_groups(view: View, groups: int) -> View:
    """[..., heads, rows, columns] as [..., groups, heads of a group, rows, columns]."""
    heads, stride = view.shape[-3], view.strides[-3]
    each = heads // groups
    shape = (*view.shape[:-3], groups, each, *view.shape[-2:])
    strides = (*view.strides[:-3], stride * each * (groups > 1), stride * (each > 1), *view.strides[-2:])
    return replace(view, shape=shape, strides=strides)


def _materialized(node: Node, buffers: list[Buffer]) -> list[Node]:
    query, key, value, output = node["query"], node["key"], node["value"], node.output
    shape = (*output.shape[:-1], key.shape[-2])
    scores, weights = new_view(buffers, shape, query.dtype), new_view(buffers, shape, query.dtype)
    is_grouped = min(len(query.shape), len(key.shape)) > 2 and key.shape[-3] not in (1, query.shape[-3])

    def product(left: View, right: View, result: View) -> Node:
        if is_grouped:
            left, right, result = (_in_groups(view, key.shape[-3]) for view in (left, right, result))
        return replace(
            node, op="aten.matmul", overload="default", arguments={"self": left, "other": right}, outputs=(result,)
        )

    axes = len(key.shape)
    softmax = {
        "self": scores,
        "attn_mask": node.get("attn_mask"),
        "is_causal": node.get("is_causal", False),
        "scale": node.get("scale", query.shape[-1] ** -0.5),
    }
    return [
        product(query, key.permuted((*range(axes - 2), axes - 1, axes - 2)), scores),
        replace(node, op="neuronscope.attention_weights", overload="default", arguments=softmax, outputs=(weights,)),
        product(weights, value, output),
    ]
