"""The work of an operator that makes one pass over its result."""

from neuronscope.runtime.ir.graph import Node, View
from neuronscope.runtime.ops.work import ElementPass, PassKind, Work


def function_work(node: Node) -> Work:
    """Count a function such as GELU. This is also the rule of any undeclared operator that is tagged as pointwise."""
    return one_pass(node, alone="function", together="combine")


def one_pass(node: Node, *, alone: PassKind, together: PassKind, flops_each: int = 1) -> Work:
    """Count one pass, whose kind is `together` if several operands are full tensors and `alone` otherwise."""
    result = node.output
    full_operands = sum([varies_along_rows(view, result) for view in node.operands])
    kind = together if full_operands > 1 else alone
    dtypes = {view.dtype for view in (*node.operands, result) if view.shape}
    dtype = dtypes.pop() if len(dtypes) == 1 else "fp32"  # The engines' fast modes need one 16-bit type throughout.
    return Work((ElementPass(kind, result.elements, dtype, flops_each),))


def varies_along_rows(operand: View, result: View) -> bool:
    """Whether an operand is a full tensor. If not, it is one scalar for each of the result's rows, which is cheaper."""
    axis = result.innermost_axis
    if axis is None:
        return False
    from_end = axis - len(result.shape)
    return len(operand.shape) >= -from_end and operand.strides[from_end] != 0
