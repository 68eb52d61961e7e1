"""Tell a file's weights from its other tensors, which ONNX stores alike."""

import re
from typing import NamedTuple

from neuronscope.runtime.frontends.onnx.graph import PACKED_MATMUL, SHAPE_READERS, Graph, Node
from neuronscope.runtime.frontends.onnx.known import MAX_KNOWN_ELEMENTS, SHAPE_ARITHMETIC
from neuronscope.runtime.frontends.onnx.stored import Stored
from neuronscope.runtime.ir.storage import format_name

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu")
_TABLES = {
    "BatchNormalization": (3, 4),
    "RotaryEmbedding": (1, 2),
    "Attention": (3,),
    "com.microsoft.RotaryEmbedding": (2, 3),
    "com.microsoft.GroupQueryAttention": (7, 8),
}
"""At these positions, operators take floats that are not learned."""
_SETTINGS = {"Resize": (1, 2), "Upsample": (1,), "OneHot": (1, 2)}
"""At these positions, operators take floats that say what to do."""
_QUANTIZED_OPERANDS = {
    "DequantizeLinear": 0,
    "MatMulInteger": 1,
    "ConvInteger": 1,
    "QLinearMatMul": 3,
    "QLinearConv": 3,
    PACKED_MATMUL: 1,
}
"""Each of these operators takes a quantized weight at this position. Its scales and zero points come after it."""


class Role(NamedTuple):
    name: str
    """This is a dotted path, like the name of a PyTorch parameter."""
    is_weight: bool
    stored_as: str | None = None
    """A quantized weight is held as floats, and timed in this format."""
    scales: Stored | None = None
    """These are the scales of a quantized weight, unless the graph applies them only after its product."""


def roles_of(graph: Graph) -> dict[Stored, Role]:
    roles: dict[Stored, Role] = {}
    for inner in graph.with_subgraphs():
        unlearned = _unlearned(inner)
        for name, stored in inner.stored.items():
            readers = inner.readers.get(name, [])
            stored_as = _quantized_format(name, stored, inner)
            scales = _scales_of(name, inner) if stored_as else None
            is_layers = stored.elements > 1 or any(node.op in _LAYERS for node in readers)
            is_read = name in inner.outputs or any(node.op not in SHAPE_READERS for node in readers)
            is_weight = stored_as is not None or (stored.is_float and is_layers and is_read and name not in unlearned)
            roles.setdefault(stored, Role(_dotted_name(name, readers), is_weight, stored_as, scales))
    return roles


def _dotted_name(name: str, readers: list[Node]) -> str:
    """Keep a name that PyTorch gave, and put any other under the module that reads the tensor."""
    if re.fullmatch(r"[\w-]+(\.[\w-]+)+", name):
        return name
    module = readers[0].module if readers else ""
    return ".".join([module, re.sub(r"\W+", "_", name.rpartition("/")[2])])


def _unlearned(graph: Graph) -> set[str]:
    """Return the names of the statistics, masks, scales and sizes among a graph's floats."""
    tables: set[str] = set()
    settings: set[str] = set()
    for node in reversed(graph.nodes):
        tables.update(name for at, name in enumerate(node.inputs) if at in _TABLES.get(node.op, ()))
        settings.update(name for at, name in enumerate(node.inputs) if at in _SETTINGS.get(node.op, ()))
        if node.op in _QUANTIZED_OPERANDS or node.op == "QuantizeLinear":
            tables.update(node.inputs[1:])
        is_cast = node.op == "Cast" and node.attributes.get("to") in (6, 7)  # These are int32 and int64.
        if is_cast or (node.op in SHAPE_ARITHMETIC and not settings.isdisjoint(node.outputs)):
            settings.update(node.inputs)
        if node.op == "Add" and _masks_scores(node, graph):
            tables.update(node.inputs)
    return tables | {
        name for name in settings & graph.stored.keys() if graph.stored[name].elements <= MAX_KNOWN_ELEMENTS
    }


def _masks_scores(addition: Node, graph: Graph) -> bool:
    """Tell the mask before a softmax, which has an axis of queries, from a classifier's bias."""
    has_matrix = any(len(graph.stored[name].shape) > 1 for name in addition.inputs if name in graph.stored)
    return has_matrix and any(node.op == "Softmax" for node in graph.readers.get(addition.outputs[0], []))


def _quantized_format(name: str, stored: Stored, graph: Graph) -> str | None:
    """Return the format of a weight that is only ever dequantized, or None for any other tensor."""
    if stored.bits > 8 or len(stored.shape) < 2 or not _is_dequantized(name, graph):
        return None
    element = "fp8" if stored.dtype.is_floating_point else f"int{stored.bits}"
    block = graph.readers[name][0].attributes.get("block_size")
    return format_name(element, block if isinstance(block, int) and 0 < block < 10**6 else None)


def _scales_of(name: str, graph: Graph) -> Stored | None:
    reader = graph.readers[name][0]
    position = _QUANTIZED_OPERANDS.get(reader.op, len(reader.inputs)) + 1
    scales = graph.stored.get(reader.inputs[position]) if position < len(reader.inputs) else None
    return scales if scales and scales.is_float else None


def _is_dequantized(name: str, graph: Graph, *, after_lookup: bool = False) -> bool:
    def dequantizes(node: Node) -> bool:
        position = node.inputs.index(name) if name in node.inputs else -1
        if node.op == "Gather" and position == 0 and not after_lookup:  # A table's rows are dequantized once picked.
            return _is_dequantized(node.outputs[0], graph, after_lookup=True)
        return _QUANTIZED_OPERANDS.get(node.op) == position

    return name in graph.readers and name not in graph.outputs and all(map(dequantizes, graph.readers[name]))
