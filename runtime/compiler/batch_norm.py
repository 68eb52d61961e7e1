"""Fold an inference batch norm into the weights of the convolution or linear layer before it."""

from collections import Counter

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import FIXED_KINDS, Buffer, Graph, Node, mutated_buffers, new_view, origin_of
from neuronscope.runtime.ops import operator_of


def fold_batch_norms(graph: Graph) -> Graph:
    buffers = list(graph.buffers)
    readers = Counter(view.buffer for node in graph.nodes for view in node.operands)
    readers.update(view.buffer for view in graph.outputs)
    mutated = mutated_buffers(graph.nodes)
    producers: dict[int, int] = {}
    groups: list[list[Node]] = []
    for node in graph.nodes:
        if operator_of(node).is_foldable_norm and (source := node["input"].buffer) in producers:
            layer = groups[producers[source]][0]
            is_private = readers[source] == 1 and source not in mutated
            if (
                is_private
                and _can_fold(layer, node, buffers)
                and not any(readers[view.buffer] for view in node.written[1:])
            ):
                groups[producers[source]] = _folded(layer, node, buffers)
                continue
        if operator_of(node).absorbs_norm:
            producers[node.output.buffer] = len(groups)
        groups.append([node])
    return replace(graph, buffers=tuple(buffers), nodes=tuple(node for group in groups for node in group))


def _can_fold(layer: Node, norm: Node, buffers: list[Buffer]) -> bool:
    weights = [view for node in (layer, norm) for view in node.operands if view != node["input"]]
    absorbs_norm = operator_of(layer).absorbs_norm
    channels_match = absorbs_norm is not None and absorbs_norm(layer)
    return (
        channels_match
        and not norm.get("training")
        and norm["input"] == layer.output
        and all(buffers[view.buffer].kind in FIXED_KINDS and not buffers[view.buffer].is_trainable for view in weights)
    )


def _folded(layer: Node, norm: Node, buffers: list[Buffer]) -> list[Node]:
    old = layer["weight"]
    name = buffers[old.buffer].name
    weight = new_view(buffers, old.shape, old.dtype, name=name, origin=origin_of(buffers, old.buffer))
    bias = new_view(buffers, old.shape[:1], old.dtype)
    scale = {"running_var": norm["running_var"], "weight": norm.get("weight"), "eps": norm["eps"]}
    shift = {"self": layer.get("bias"), "running_mean": norm["running_mean"], "bias": norm.get("bias")}
    return [
        Node("neuronscope.fold_norm_weight", {"self": old} | scale, (weight,), module=norm.module, source=norm.source),
        Node("neuronscope.fold_norm_bias", shift | scale, (bias,), module=norm.module, source=norm.source),
        replace(layer, arguments=layer.arguments | {"weight": weight, "bias": bias}, outputs=(norm.output,)),
    ]
