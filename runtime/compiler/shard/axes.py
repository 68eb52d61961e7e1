"""Along which axes an operator's result can be computed piece by piece, and from which pieces of its arguments."""

from neuronscope.runtime.ir.graph import Node, views_in
from neuronscope.runtime.ops.attention import ATTENTION_OPS
from neuronscope.runtime.ops.matmul import FACTORS, addend_name

_LIKE_POINTWISE = frozenset(
    f"aten.{name}" for name in ("_to_copy", "clone", "copy", "masked_fill", "where", "hardswish", "floor_divide")
)
_ALONG_DIM = frozenset(
    f"aten.{name}" for name in ("_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cat", "index_copy", "roll")
)
_REDUCTIONS = frozenset(f"aten.{name}" for name in ("mean", "sum", "amax", "amin", "max", "var", "linalg_vector_norm"))
_ROW_NORMS = frozenset(f"aten.{name}" for name in ("layer_norm", "native_layer_norm", "rms_norm"))
PRODUCTS = frozenset(f"aten.{name}" for name in ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "_grouped_mm"))

Axes = dict[str, int]
"""For each argument that must be cut too, its axis counted from the end, as broadcasting aligns them."""


def weight_axes(node: Node) -> tuple[int, int]:
    """The inner and column axes of a product's right argument."""
    return (-1, -2) if node.op == "aten.linear" else (-2, -1)


def argument_axes(node: Node, axis: int) -> Axes | None:
    """`axis` is the result's, counted from the end. None where the operator mixes values along it."""
    op, rank = node.op.removesuffix("_"), len(node.output.shape)
    every = {name: axis for name, value in node.arguments.items() if views_in(value)}
    if "random" in node.traits or "out" in node.arguments:
        return None
    if op in PRODUCTS:
        return _product_axes(node, axis)
    if op in ATTENTION_OPS:
        return every if axis < -2 else None
    if op in _ROW_NORMS:
        return {"input": axis} if axis < -len(node["normalized_shape"]) else None
    if op == "aten.stack":
        added = node.get("dim", 0) % rank - rank
        return None if axis == added else {"tensors": axis + (axis < added)}
    if op in _ALONG_DIM or (op in _REDUCTIONS and "pointwise" not in node.traits):
        given = node.get("dim", node.get("dims", 0 if op == "aten.cat" else ()))
        source_rank = max(len(view.shape) for view in node.operands)
        mixed = {dim % source_rank for dim in (given if isinstance(given, tuple) else (given,))}
        kept = [dim for dim in range(source_rank) if source_rank == rank or dim not in mixed]
        if not mixed or kept[axis] in mixed:
            return None
        return {name: kept[axis] - source_rank for name in every if name != "index"}
    return every if "pointwise" in node.traits or op in _LIKE_POINTWISE else None


def _product_axes(node: Node, axis: int) -> Axes | None:
    left, right = FACTORS[node.op.removesuffix("_")]
    addend = addend_name(node)
    axes = {addend: axis} if addend else {}
    if len(node[right].shape) < 2:
        return None
    if axis == -1:
        return axes | {right: weight_axes(node)[1]}
    if node.op == "aten._grouped_mm" or len(node[left].shape) < 2:
        return None
    return axes | ({left: axis, right: axis} if axis < -2 else {left: axis})
