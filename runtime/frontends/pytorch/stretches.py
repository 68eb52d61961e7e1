"""Make a graph of the operators that ran between two module calls."""

from msgspec.structs import replace

from neuronscope.runtime.frontends.pytorch.builder import GraphBuilder
from neuronscope.runtime.ir.graph import Graph, Node, View
from neuronscope.runtime.ops import work_of

STRETCH_NAME = "(outside modules)"


def stretch_graph(builder: GraphBuilder) -> Graph:
    """Return the graph of a stretch. Tensors made from nothing are its inputs, and unread results are its outputs."""
    nodes = [node for node in builder.nodes if node.operands and not node.is_executor_only]
    nodes = _around_matmuls(nodes, builder.parameters) or nodes
    buffers = list(builder.buffers)
    for node in builder.nodes:
        if not node.operands:
            for view in node.written:
                buffers[view.buffer] = replace(buffers[view.buffer], kind="input")
    for buffer in builder.parameters - {view.buffer for node in nodes for view in node.written}:
        buffers[buffer] = replace(buffers[buffer], kind="parameter")

    # Only the buffers in use are kept, so that the same work is the same program whatever came before it.
    used = dict.fromkeys(view.buffer for node in nodes for view in (*node.operands, *node.written))
    numbers = {buffer: number for number, buffer in enumerate(used)}
    nodes = [node.with_buffers(numbers) for node in nodes]
    buffers = [buffers[buffer] for buffer in used]

    unread: dict[int, View] = {}
    for node in nodes:
        for view in node.operands:
            unread.pop(view.buffer, None)
        for view in node.written:
            unread[view.buffer] = view
    return Graph(STRETCH_NAME, tuple(buffers), tuple(nodes), inputs=(), outputs=tuple(unread.values()))


def _around_matmuls(nodes: list[Node], parameters: set[int]) -> list[Node]:
    """Return the matmuls, what follows from them, and what those need.

    The rest is the host's own work. So is filling a weight, which a script does once, as it builds or loads a model.
    """
    follows = []
    results: set[int] = set()
    for node in nodes:
        follows.append(work_of(node).model_flops > 0 or any(view.buffer in results for view in node.operands))
        if follows[-1]:
            results.update(view.buffer for view in node.written)

    kept = []
    needed: set[int] = set()
    for node, is_following in zip(reversed(nodes), reversed(follows), strict=True):
        if is_following or any(view.buffer in needed for view in node.written):
            kept.append(node)
            needed.update(view.buffer for view in node.operands if view.buffer not in parameters)
    return kept[::-1]
