"""Decide what it costs that Python reads a tensor's values, as `tolist()`, `numpy()` and `item()` do.

A read that no work follows is an output. One in mid-model is a trip to the host, and the tensors that Python makes
after it are copied back. A mere check is free, because a model that is compiled for the device has it settled
beforehand: that is a read of masks, lengths or positions, or of a flag for which no layer runs.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.ir.graph import FIXED_KINDS, Buffer, Graph, Node, View, new_view
from neuronscope.runtime.ops import operator_of, work_of
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.dtypes import FLOATS


def place_host_reads(graph: Graph) -> Graph:
    """Mark the reads whose values the device must deliver, and add the trips to the host."""
    reads = _reads_of_results(graph)
    if not reads:
        return graph
    delivered = _delivered_reads(graph, reads)
    last_work = _last_work(graph, _live_nodes(graph, delivered))

    buffers = list(graph.buffers)
    nodes: list[Node] = []
    trip_end = None
    for position, node in enumerate(graph.nodes):
        if position in delivered and position < last_work:
            nodes += _trip_to_host(node, buffers)
            trip_end = len(nodes)
        elif position in delivered:
            nodes.append(_as_output(node))
        elif trip_end is not None and _is_literal(node, graph) and node.output.elements > 1:
            # The tensor is taken to come from what was read, and to go back on the same trip.
            nodes.insert(trip_end, replace(node, host_reason="made by Python"))
            trip_end += 1
        else:
            nodes.append(node)
    graph = replace(graph, buffers=tuple(buffers), nodes=tuple(nodes))
    if trip_end is None:
        return graph
    return graph.noting(
        Note(
            "Python reads a tensor's values in mid-model, which is a trip to the host. The copies and the further "
            "launch are timed, but not what Python or NumPy computes there."
        )
    )


def _reads_of_results(graph: Graph) -> list[int]:
    """Return the positions of the reads of what the device computes anew in each call. The host has all the rest."""
    varying = {index for index, buffer in enumerate(graph.buffers) if buffer.kind not in (*FIXED_KINDS, "activation")}
    computed: set[int] = set()
    reads = []
    for position, node in enumerate(graph.nodes):
        operands = {view.buffer for view in node.operands}
        if node.result is not None or operator_of(node).family == "guard":
            if not operands.isdisjoint(computed):
                reads.append(position)
        elif not operands.isdisjoint(varying) or "random" in node.traits or work_of(node).model_flops:
            varying.update(view.buffer for view in node.written)
            computed.update(view.buffer for view in node.written)
    return reads


def _delivered_reads(graph: Graph, reads: list[int]) -> set[int]:
    """Return those of the reads that are more than checks."""
    data = {index for index, buffer in enumerate(graph.buffers) if _is_data(buffer)}
    for node in graph.nodes:
        if _reads_any(node, data) or (node.written and work_of(node).model_flops):
            data.update(view.buffer for view in node.written)
    delivered = {at for at in reads if _reads_any(graph.nodes[at], data) and not _is_flag(graph.nodes[at])}
    last_work = _last_work(graph, range(len(graph.nodes)))
    delivered.update(at for at in reads if at > last_work)

    # A flag is more than a check if a layer runs for it alone, as the gate of an early exit does.
    live = _live_nodes(graph, delivered)
    from_idle_layers: set[int] = set()
    for position, node in enumerate(graph.nodes):
        if position not in live and (_reads_any(node, from_idle_layers) or work_of(node).model_flops):
            from_idle_layers.update(view.buffer for view in node.written)
    return delivered | {at for at in reads if _reads_any(graph.nodes[at], from_idle_layers)}


def _is_data(buffer: Buffer) -> bool:
    """Ids, masks and lengths are not data until they meet a weight."""
    if buffer.is_parameter:
        return True
    return buffer.kind in ("input", "state", "cache") and buffer.dtype in FLOATS and "mask" not in buffer.name


def _reads_any(node: Node, buffers: set[int]) -> bool:
    return any(view.buffer in buffers for view in node.operands)


def _is_flag(read: Node) -> bool:
    return read.result in ("[True]", "[False]")


def _is_literal(node: Node, graph: Graph) -> bool:
    """Whether a node is how capture records a tensor made from Python's or NumPy's values."""
    if not operator_of(node).is_clone:
        return False
    source = graph.buffers[node["self"].buffer]
    return source.kind == "constant" and not source.name


def _is_work(node: Node, graph: Graph) -> bool:
    return bool(node.operands and node.written) and not _is_literal(node, graph)


def _last_work(graph: Graph, positions: Iterable[int]) -> int:
    return max((position for position in positions if _is_work(graph.nodes[position], graph)), default=-1)


def _live_nodes(graph: Graph, delivered: set[int]) -> set[int]:
    """Return the positions of the nodes that the device runs, if it delivers these reads."""
    nodes = tuple(_as_output(node) if at in delivered else node for at, node in enumerate(graph.nodes))
    live = {id(node) for node in drop_dead_code(replace(graph, nodes=nodes), on_device=True).nodes}
    return {position for position, node in enumerate(nodes) if id(node) in live}


def _as_output(read: Node) -> Node:
    return replace(read, traits=(*read.traits, "output"))


def _trip_to_host(read: Node, buffers: list[Buffer]) -> list[Node]:
    """Return a copy to the host for each operand of a read, and then the read of those copies."""
    copies: dict[View, Node] = {}
    for view in read.operands:
        copies[view] = Node(
            "neuronscope.to_host",
            {"self": view},
            (new_view(buffers, view.shape, view.dtype),),
            module=read.module,
            source=read.source,
            host_reason="read by Python",
        )
    return [*copies.values(), _as_output(read.with_views(lambda view: copies[view].output))]
