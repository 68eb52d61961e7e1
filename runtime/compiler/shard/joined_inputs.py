"""Write a layer over attention's result, joined with other features, as a sum of layers that can be split by heads."""

from collections import Counter

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.cut import resized
from neuronscope.runtime.ir.graph import FIXED_KINDS, Buffer, Graph, Node, View, mutated_buffers, new_view
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.matmul import addend_name


def separate_joined_inputs(graph: Graph) -> Graph:
    """Turn `layer(cat(a, b))` into `layer_a(a) + layer_b(b)`, as in a block with attention beside its MLP."""
    makers = {node.output.buffer: node for node in graph.nodes if node.outputs and node.outputs[0]}
    reads = Counter(view.buffer for node in graph.nodes for view in node.operands)
    reads.update(view.buffer for view in graph.outputs)
    mutated = mutated_buffers(graph.nodes)
    buffers = list(graph.buffers)

    def is_attention(view: View) -> bool:
        maker = makers.get(view.buffer)
        while maker is not None and operator_of(maker).family == "movement" and len(maker.operands) == 1:
            maker = makers.get(maker.operands[0].buffer)
        return maker is not None and operator_of(maker).family == "attention"

    def separated(node: Node) -> list[Node]:
        entry = operator_of(node)
        if not entry.takes_weight or addend_name(node) == "self":  # `addmm` cannot do without its addend.
            return [node]
        joined, weight = (node[name] for name in entry.factors)
        join = makers.get(joined.buffer)
        if join is None or not operator_of(join).concatenates or join.output != joined or reads[joined.buffer] > 1:
            return [node]
        parts: tuple[View, ...] = join["tensors"]
        joins_features = all(part.shape[:-1] == joined.shape[:-1] and part.dtype == joined.dtype for part in parts)
        is_changed = any(view.buffer in mutated for view in (joined, *parts))
        is_layer = buffers[weight.buffer].kind in FIXED_KINDS and len(weight.shape) == 2
        if is_layer and joins_features and len(parts) > 1 and not is_changed and any(map(is_attention, parts)):
            return _sum_of_layers(node, parts, buffers)
        return [node]

    nodes = tuple(new for node in graph.nodes for new in separated(node))
    return replace(graph, buffers=tuple(buffers), nodes=nodes)


def _sum_of_layers(layer: Node, parts: tuple[View, ...], buffers: list[Buffer]) -> list[Node]:
    """Multiply each part by its own rows of the weight. The first product keeps the bias."""
    entry = operator_of(layer)
    input_name, weight_name = entry.factors
    weight, output = layer[weight_name], layer.output
    inner_axis = len(weight.shape) + entry.weight_axes.inner
    nodes: list[Node] = []
    start = 0
    for index, part in enumerate(parts):
        arguments = layer.arguments | {
            input_name: part,
            weight_name: resized(weight, inner_axis, part.shape[-1], start),
        }
        start += part.shape[-1]
        product = new_view(buffers, output.shape, output.dtype, like=output.strides)
        if index == 0:
            nodes.append(replace(layer, arguments=arguments, outputs=(product,)))
            continue
        arguments.pop(addend_name(layer) or "", None)
        earlier = nodes[-1].output
        total = (
            output if index == len(parts) - 1 else new_view(buffers, output.shape, output.dtype, like=output.strides)
        )
        addition = Node(
            "aten.add", {"self": earlier, "other": product}, (total,), module=layer.module, source=layer.source
        )
        nodes.append(replace(layer, arguments=arguments, outputs=(product,)))
        nodes.append(replace(addition, overload="Tensor", traits=("pointwise",)))
    return nodes
