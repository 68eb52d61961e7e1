"""Fold an inference batch norm into the weights of the convolution or linear layer before it."""

from collections import Counter

from msgspec.structs import replace

from neuronscope.runtime.compiler.written_out_norms import written_out_norms
from neuronscope.runtime.ir.graph import FIXED_KINDS, Buffer, Graph, Node, mutated_buffers, new_view, origin_of
from neuronscope.runtime.ops import operator_of


def fold_batch_norms(graph: Graph) -> Graph:
    return _fold_written_out(_fold_built_in(graph))


def _fold_built_in(graph: Graph) -> Graph:
    buffers = list(graph.buffers)
    readers = Counter(view.buffer for node in graph.nodes for view in node.operands)
    readers.update(view.buffer for view in graph.outputs)
    mutated = mutated_buffers(graph.nodes)

    def needs_only_norm_result(norm: Node) -> bool:
        """Whether nothing else uses the norm's input, and nothing uses the statistics that it returns."""
        source = norm["input"].buffer
        if readers[source] != 1 or source in mutated:
            return False
        return not any(readers[view.buffer] for view in norm.written[1:])

    groups: list[list[Node]] = []  # Each group is one node, or the nodes that replace a layer and its norm.
    layer_positions: dict[int, int] = {}  # This maps the buffer of a layer's result to the layer's group.
    for node in graph.nodes:
        entry = operator_of(node)
        if entry.is_foldable_norm and node["input"].buffer in layer_positions:
            position = layer_positions[node["input"].buffer]
            layer = groups[position][0]
            if needs_only_norm_result(node) and _can_fold(layer, node, buffers):
                groups[position] = _folded(layer, node, buffers)
                continue
        if entry.absorbs_norm:
            layer_positions[node.output.buffer] = len(groups)
        groups.append([node])
    return replace(graph, buffers=tuple(buffers), nodes=tuple(node for group in groups for node in group))


def _fold_written_out(graph: Graph) -> Graph:
    buffers = list(graph.buffers)
    groups = [[node] for node in graph.nodes]
    for positions, layer, norm in written_out_norms(graph):
        if _has_fixed_weights(layer, norm, buffers):
            groups[positions[0]] = _folded(layer, norm, buffers)
            for position in positions[1:]:
                groups[position] = []
    return replace(graph, buffers=tuple(buffers), nodes=tuple(node for group in groups for node in group))


def _can_fold(layer: Node, norm: Node, buffers: list[Buffer]) -> bool:
    absorbs_norm = operator_of(layer).absorbs_norm
    if absorbs_norm is None or not absorbs_norm(layer):
        return False
    if norm.get("training") or norm["input"] != layer.output:
        return False
    return _has_fixed_weights(layer, norm, buffers)


def _has_fixed_weights(layer: Node, norm: Node, buffers: list[Buffer]) -> bool:
    weights = [buffers[view.buffer] for node in (layer, norm) for view in node.operands if view != node["input"]]
    return all(weight.kind in FIXED_KINDS and not weight.is_trainable for weight in weights)


def _folded(layer: Node, norm: Node, buffers: list[Buffer]) -> list[Node]:
    """Return the nodes that compute a new weight and bias, and the layer that uses them to give the norm's result."""
    old_weight = layer["weight"]
    name = buffers[old_weight.buffer].name
    origin = origin_of(buffers, old_weight.buffer)
    weight = new_view(buffers, old_weight.shape, old_weight.dtype, name=name, origin=origin)
    bias = new_view(buffers, old_weight.shape[:1], old_weight.dtype)
    scale = {"running_var": norm.get("running_var"), "weight": norm.get("weight"), "eps": norm["eps"]}
    shift = {"self": layer.get("bias"), "running_mean": norm.get("running_mean"), "bias": norm.get("bias")}
    weight_arguments = {"self": old_weight} | scale
    return [
        Node("neuronscope.fold_norm_weight", weight_arguments, (weight,), module=norm.module, source=norm.source),
        Node("neuronscope.fold_norm_bias", shift | scale, (bias,), module=norm.module, source=norm.source),
        replace(layer, arguments=layer.arguments | {"weight": weight, "bias": bias}, outputs=(norm.output,)),
    ]
