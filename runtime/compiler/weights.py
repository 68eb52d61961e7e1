"""How many bytes the model's parameters take, as the compiled program stores them."""

from neuronscope.runtime.ir.graph import Graph, origin_of


def stored_parameters(graph: Graph) -> tuple[dict[int, int], set[int]]:
    """Bytes of each parameter, and those that the device never reads, whole or in a derived form.

    One that is stored in two forms, as a tied embedding and head may be, counts once, at the larger.
    """
    element_bytes: dict[int, float] = {}
    for buffer in {view.buffer for node in graph.nodes for view in node.operands}:
        origin = origin_of(graph.buffers, buffer)
        if origin is not None and graph.buffers[buffer].kind != "activation":
            element_bytes[origin] = max(element_bytes.get(origin, 0), graph.buffers[buffer].element_bytes)
    parameters = {index: buffer for index, buffer in enumerate(graph.buffers) if buffer.kind == "parameter"}
    sizes = {
        index: round(buffer.elements * element_bytes.get(index, buffer.element_bytes))
        for index, buffer in parameters.items()
    }
    return sizes, parameters.keys() - element_bytes.keys()
