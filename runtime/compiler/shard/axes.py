"""Find which slices of an operator's arguments give one slice of its result."""

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.axes import Axes


def argument_axes(node: Node, axis: int) -> Axes | None:
    """Return how to cut the arguments for an axis of the result, counted from the end, or None if it cannot be cut."""
    rule = operator_of(node).axes
    if rule is None or "out" in node.arguments:
        return None
    return rule(node, axis)
