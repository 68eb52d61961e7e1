"""`--quantize int8`: matmul and convolution weights in one byte each, with an FP32 scale for each output channel."""

from math import prod

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.axes import PRODUCTS, weight_axes
from neuronscope.runtime.costs.matmul import FACTORS
from neuronscope.runtime.dtypes import FLOATS
from neuronscope.runtime.graph import Graph, Node, View, new_view, origin_of

_VALUE_BITS, _SCALE_BITS = 8, 32


def _weight_argument(node: Node) -> tuple[str, tuple[int, ...]] | None:
    """Its name, and the axes that one scale covers."""
    if node.op in PRODUCTS and len(node[name := FACTORS[node.op][1]].shape) > 1:
        return name, (len(node[name].shape) + weight_axes(node)[0],)
    if node.op == "aten.convolution":
        return "weight", tuple(axis for axis in range(len(node["weight"].shape)) if axis != int(node["transposed"]))
    return None


def quantize(graph: Graph, weight_format: str) -> Graph:
    if weight_format == "none":
        return graph
    buffers, prelude, nodes = list(graph.buffers), list(graph.prelude), []
    stored: dict[tuple[View, tuple[int, ...]], View] = {}
    for node in graph.nodes:
        name, axes = _weight_argument(node) or ("", ())
        weight = node.get(name)
        if (
            weight
            and weight.dtype in FLOATS
            and weight.elements
            and (origin := origin_of(buffers, weight.buffer)) is not None
        ):
            if (weight, axes) not in stored:
                bits = _VALUE_BITS + _SCALE_BITS / prod(weight.shape[axis] for axis in axes)
                fields = {"name": buffers[weight.buffer].name, "origin": origin, "stored_bits": bits}
                stored[weight, axes] = new_view(buffers, weight.shape, weight.dtype, like=weight.strides, **fields)
                buffers[-1] = replace(buffers[-1], kind="constant")
                prelude.append(Node("neuronscope.quantize", {"self": weight, "axes": axes}, (stored[weight, axes],)))
            node = replace(node, arguments=node.arguments | {name: stored[weight, axes]})
        nodes.append(node)
    return replace(graph, buffers=tuple(buffers), prelude=tuple(prelude), nodes=tuple(nodes))
