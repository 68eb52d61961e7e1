"""Find the weights that a model overwrites with the same values in every call, so that those writes can fold."""

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import FIXED_KINDS, Buffer, Graph, Node, View, flat_view
from neuronscope.runtime.ops import operator_of


def settle_written_weights(graph: Graph) -> Graph:
    """Make each such weight fixed again, and let the model write to a copy of it, which folding then stores."""
    for index, buffer in enumerate(graph.buffers):
        if buffer.is_written_parameter and not buffer.is_trainable and _is_settled_by_one_call(graph, index):
            graph = _with_working_copy(graph, index)
    return graph


def _is_settled_by_one_call(graph: Graph, weight: int) -> bool:
    """Whether the weight is made from fixed values, or clamped or the like once, before the model uses it."""
    fixed = {index for index, buffer in enumerate(graph.buffers) if buffer.kind in FIXED_KINDS}
    changes = {weight: 0}
    """Each form of the weight has been through this many idempotent operators."""
    is_used = False
    writes = 0
    for node in graph.nodes:
        operands = {view.buffer for view in node.operands}
        written = {view.buffer for view in node.written}
        forms = operands & changes.keys()
        entry = operator_of(node)
        is_copy = entry.is_clone or entry.overwrites_self
        is_fixed = operands - forms <= fixed and "random" not in node.traits
        if is_fixed and not forms:
            fixed |= {buffer for buffer in written if graph.buffers[buffer].kind == "activation"}
        elif is_fixed and (is_copy or entry.is_idempotent) and not is_used:
            count = max(changes[form] for form in forms) + (0 if is_copy else 1)
            changes.update(dict.fromkeys(written, count))
            writes += 1 if weight in written else 0
        elif not written.isdisjoint(changes):
            return False
        else:
            is_used = is_used or bool(forms)
            fixed -= written
    return writes == 1 and changes[weight] <= 1


def _with_working_copy(graph: Graph, weight: int) -> Graph:
    original = graph.buffers[weight]
    copy = len(graph.buffers)
    buffers = [*graph.buffers, Buffer("activation", original.elements, original.dtype, original.name, origin=weight)]
    buffers[weight] = replace(original, kind="parameter", is_written_parameter=False)

    def move(view: View) -> View:
        return replace(view, buffer=copy) if view.buffer == weight else view

    clone = Node("aten.clone", {"self": flat_view(buffers, weight)}, (flat_view(buffers, copy),))
    nodes = (clone, *(node.with_views(move) for node in graph.nodes))
    return replace(graph, buffers=tuple(buffers), nodes=nodes, outputs=tuple(map(move, graph.outputs)))
