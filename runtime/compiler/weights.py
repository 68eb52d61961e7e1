"""Count how many bytes the model's parameters take, as the compiled program stores them."""

from typing import NamedTuple

from neuronscope.runtime.ir.graph import Graph, origin_of


class StoredParameters(NamedTuple):
    size_bytes: dict[int, int]
    """The keys are the parameters' buffers."""
    idle: set[int]
    """The device never reads these parameters, either whole or in a derived form."""


def stored_parameters(graph: Graph) -> StoredParameters:
    """Size each parameter. One stored in two forms, as a tied embedding and head may be, counts once, at the larger."""
    element_bytes: dict[int, float] = {}
    for buffer in {view.buffer for node in graph.nodes for view in node.operands}:
        origin = origin_of(graph.buffers, buffer)
        if origin is not None and graph.buffers[buffer].kind != "activation":
            element_bytes[origin] = max(element_bytes.get(origin, 0), graph.buffers[buffer].element_bytes)
    parameters = {index: buffer for index, buffer in enumerate(graph.buffers) if buffer.is_parameter}
    sizes = {
        index: round(buffer.elements * element_bytes.get(index, buffer.element_bytes))
        for index, buffer in parameters.items()
    }
    return StoredParameters(sizes, idle=parameters.keys() - element_bytes.keys())
