"""The work of an operator that makes one pass over its result."""

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.work import ElementPass, PassKind, Work


def function_work(node: Node) -> Work:
    """Count a function such as GELU. This is also the rule of any undeclared operator that is tagged as pointwise."""
    return one_pass(node, alone="function", together="combine")


def one_pass(node: Node, *, alone: PassKind, together: PassKind, flops_each: int = 1) -> Work:
    """Count one pass, whose kind is `together` if several operands are full tensors and `alone` otherwise."""
    kind = together if _count_full_operands(node) > 1 else alone
    dtypes = {view.dtype for view in (*node.operands, node.output) if view.shape}
    dtype = dtypes.pop() if len(dtypes) == 1 else "fp32"  # The engines' fast modes need one 16-bit type throughout.
    return Work((ElementPass(kind, node.output.elements, dtype, flops_each),))


def _count_full_operands(node: Node) -> int:
    """Count the operands that vary along the result's rows. The others are one scalar a row, which is cheaper."""
    axis = node.output.innermost_axis
    if axis is None:
        return 1
    from_end = axis - len(node.output.shape)
    return sum(len(view.shape) >= -from_end and view.strides[from_end] != 0 for view in node.operands)
