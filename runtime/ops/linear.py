"""Tell the simplest linear operators by their entries, for the passes that regroup sums."""

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.registry import operator_of


def is_addition(node: Node) -> bool:
    """Whether a node adds its operands without scaling either."""
    entry = operator_of(node)
    return entry.sums_operands and entry.passes_gradient_on and node.get("alpha", 1) == 1


def is_cast(node: Node) -> bool:
    """Whether a node only converts a tensor to another type."""
    entry = operator_of(node)
    return entry.is_linear_in_self and entry.family == "movement" and len(node.operands) == 1
