"""Decide which operands need a gradient, and which forward values each gradient needs.

Throughout, an operand is named by its position in `node.operands`.
"""

from neuronscope.runtime.ir.graph import Gradient, Graph, Node, View
from neuronscope.runtime.ops import operator_of, work_of
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.dtypes import FLOATS


def wanted_operands(graph: Graph) -> list[list[int]]:
    """Return, for each node, the operands that depend on something trainable."""
    active = {index for index, buffer in enumerate(graph.buffers) if buffer.is_trainable}
    wanted_by_node = []
    for node in graph.nodes:
        wanted = _active_operands(node, active)
        wanted_by_node.append(wanted)
        if not wanted:
            continue
        views = [node.operands[position] for position in wanted]
        for view in (*views, *node.written):
            _check_real(graph, node, view)
            if view.dtype in FLOATS and view not in _running_statistics(node):
                active.add(view.buffer)
    return wanted_by_node


def _active_operands(node: Node, active: set[int]) -> list[int]:
    """Return the operands that lie in `active` buffers, and whose values the node really reads."""
    positions = [
        position for position, view in enumerate(node.operands) if view.buffer in active and position not in node.frozen
    ]
    if not positions or node.is_executor_only:
        return []
    work = work_of(node)
    unread = {"out"}
    if not work.written:  # A node that writes only a part of a tensor passes the rest on, although it reads none of it.
        unread.update(name for name, elements in work.reads.items() if elements == 0)
    names = node.operand_names
    return [position for position in positions if names[position] not in unread]


def _check_real(graph: Graph, node: Node, view: View) -> None:
    if view.dtype != graph.buffers[view.buffer].dtype or "complex" in view.dtype:
        raise InputError(
            f"{node.op} at {node.source} works on complex values or on bits, and its gradient is not "
            "modelled. Write it with real values, or profile the forward pass."
        )


def plan_gradients(node: Node, wanted: list[int]) -> list[Gradient]:
    """Describe the backward nodes that give the gradients of the `wanted` operands, in the order in which they run.

    As in PyTorch, a multiplication has a backward node for each operand, and any other operator has one for all.
    """
    if not wanted:
        return []
    factor_names = _factor_names(node)
    if not factor_names:
        return [Gradient(node, tuple(wanted), _saved_operands(node))]
    factors = {position for position, name in enumerate(node.operand_names) if name in factor_names}
    always_saved = _always_saved(node)
    gradients = []
    # The bias comes first and the input last, so that what follows can fuse with the input's gradient.
    for position in sorted(wanted, key=lambda position: (position in factors, -position)):
        other_factors = factors - {position} if position in factors else set()
        gradients.append(Gradient(node, (position,), tuple(sorted(always_saved | other_factors))))
    return gradients


def backward_model_flops(graph: Graph) -> int:
    """Count the model's FLOPs in the backward pass of a forward graph, without deriving that pass."""
    reached = {view.buffer for view in graph.outputs}
    flops = 0
    for node, wanted in zip(reversed(graph.nodes), reversed(wanted_operands(graph)), strict=True):
        if not wanted or reached.isdisjoint(view.buffer for view in node.written):
            continue
        reached.update(node.operands[position].buffer for position in wanted)
        if work_of(node).model_flops:
            for gradient in plan_gradients(node, wanted):
                outputs = tuple(node.operands[position] for position in gradient.wanted)
                flops += work_of(Node(node.op, {"saved": ()}, outputs, gradient=gradient)).model_flops
    return flops


def _factor_names(node: Node) -> tuple[str, ...]:
    """Return the arguments that a node multiplies together, if the gradient of each needs only the others."""
    entry = operator_of(node)
    if entry.saves == "other factor":
        return entry.factors
    if entry.family == "attention":  # Its three gradients share most of their work.
        return ()
    pairing = work_of(node).pairing
    return (*pairing.left, *pairing.right) if pairing else ()


def _saved_operands(node: Node) -> tuple[int, ...]:
    saves = operator_of(node).saves
    if saves == "result":
        return ()
    if saves == "indices" or (saves == "operands if several" and len(node.operands) == 1):
        return tuple(sorted(_always_saved(node)))
    statistics = _running_statistics(node)
    return tuple(position for position, view in enumerate(node.operands) if view not in statistics)


def _always_saved(node: Node) -> set[int]:
    """Return the operands that even a linear operator's gradient needs, such as its masks and indices."""
    also_saves = operator_of(node).also_saves
    return {
        position
        for position, (name, view) in enumerate(zip(node.operand_names, node.operands, strict=True))
        if view.dtype not in FLOATS or name in also_saves
    }


def _running_statistics(node: Node) -> list[View]:
    """Return a norm's running mean and variance, which it updates on the side."""
    return [node[name] for name in node.mutates if name.startswith("running_")]
