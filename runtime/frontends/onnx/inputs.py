"""What a graph shows about its inputs, beyond their shapes and types."""

from neuronscope.runtime.frontends.foreign import DeclaredInput
from neuronscope.runtime.frontends.onnx.graph import Graph, Model
from neuronscope.runtime.frontends.onnx.stored import TORCH_TYPES

_KEEPING_VALUES = ("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Expand")


def declared_inputs(model: Model) -> list[DeclaredInput]:
    channels = _image_channels(model.graph)
    return [
        DeclaredInput(
            name=item.name,
            dtype=TORCH_TYPES[item.element_type],
            dimensions=item.dimensions,
            table_rows=_rows_looked_up(item.name, model.graph),
            channels=channels,
        )
        for item in model.inputs
    ]


def _image_channels(graph: Graph) -> int | None:
    """Return the channels that the first convolution takes."""
    for node in graph.nodes:
        weight = graph.stored.get(node.inputs[1]) if node.op == "Conv" and len(node.inputs) > 1 else None
        if weight and len(weight.shape) > 2 and node.attributes.get("group", 1) == 1:
            return weight.shape[1]
    return None


def _rows_looked_up(name: str, graph: Graph) -> int | None:
    """Return the length of the shortest stored table that an input indexes, or None if it indexes none."""
    lengths: list[int] = []
    for inner in graph.with_subgraphs():
        aliases = {name}
        for node in inner.nodes:
            if node.op in _KEEPING_VALUES and not aliases.isdisjoint(node.inputs[:1]):
                aliases.update(filter(None, node.outputs))
            elif node.op == "Gather" and not aliases.isdisjoint(node.inputs[1:]) and not node.attributes.get("axis"):
                table = inner.stored.get(node.inputs[0]) or graph.stored.get(node.inputs[0])
                lengths += table.shape[:1] if table else ()
            elif node.op == "com.microsoft.EmbedLayerNormalization" and not aliases.isdisjoint(node.inputs[:1]):
                table = inner.stored.get(node.inputs[2]) if len(node.inputs) > 2 else None
                lengths += table.shape[:1] if table else ()
    return min(lengths, default=None)
