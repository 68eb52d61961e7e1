"""Matrix multiplication in all its forms."""

from math import prod
from typing import Any

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Blocks, Node, View
from neuronscope.runtime.ops.axes import Axes, elementwise_axes
from neuronscope.runtime.ops.entry import Operator, Quantization, WeightAxes
from neuronscope.runtime.ops.registry import declare, operator_named, operator_of
from neuronscope.runtime.ops.signature import Arguments, Signature, node_with_result
from neuronscope.runtime.ops.work import ElementPass, Matmul, Pairing, Step, Work, ceil_div, even_matmuls


def addend_name(node: Node) -> str | None:
    """Return the name of the argument that a matmul adds to its result, or None if it adds nothing."""
    name = operator_of(node).addend
    return name if node.get(name) is not None and node.get("beta", 1) != 0 else None


def _factors(node: Node) -> tuple[View, View]:
    """Return the left factor as [..., rows, inner] and the right as [..., inner, columns]. Either may be a vector."""
    entry = operator_of(node)
    left_name, right_name = entry.factors
    left, right = node[left_name], node[right_name]
    if entry.weight_axes.inner == -1 and len(right.shape) == 2:
        right = right.permuted((1, 0))
    return left, right


def _distinct_matrices(view: View) -> int:
    return prod(length for length, stride in zip(view.shape[:-2], view.strides[:-2], strict=True) if stride)


def matmul_work(node: Node, summed_batches: int = 1) -> Work:
    left, right = _factors(node)
    names = operator_of(node).factors
    rows, inner = (1, *left.shape)[-2:]  # A vector is a single row.
    columns = right.shape[-1] if len(right.shape) > 1 else 1
    count = node.output.elements * summed_batches // max(rows * columns, 1)
    # Without a batch on one side, the batch on the other is only more rows or more columns of one matmul.
    if len(right.shape) <= 2 or (_distinct_matrices(right) == 1 and len(left.shape) == 3):
        rows *= count
        count = 1
    elif len(left.shape) <= 2:
        columns *= count
        count = 1
    repeats = {}
    if count > 1:
        for name, view in zip(names, (left, right), strict=True):
            repeats[name] = count // max(_distinct_matrices(view), 1)

    steps: list[Step] = [Matmul(rows, inner, columns, left.dtype, count)]
    reads = {}
    if addend := addend_name(node):
        is_full = node[addend].distinct_elements > columns
        steps.append(ElementPass("add" if is_full else "bias", node.output.elements, node.output.dtype))
    elif "self" not in names:  # With a beta of zero, `self` is given but not read.
        reads["self"] = 0
    pairing = Pairing(names[:1], names[1:], count, rows * columns)
    return Work(tuple(steps), "anchor", reads=reads, repeats=repeats, pairing=pairing)


def summed_matmul_work(node: Node) -> Work:
    """Count a batch of matmuls whose results are added into one matrix."""
    left, _ = _factors(node)
    return matmul_work(node, summed_batches=left.shape[0])


def activated_matmul_work(node: Node) -> Work:
    work = matmul_work(node)
    activation = ElementPass("function", node.output.elements, node.output.dtype)
    return replace(work, steps=(*work.steps, activation))


def routes_rows(node: Node) -> bool:
    """Whether a node multiplies rows that are sorted by expert, each by its own expert's weight."""
    return operator_of(node).routes_to_experts and (len(node["self"].shape), len(node["mat2"].shape)) == (2, 3)


def experts_work(node: Node) -> Work:
    """Rows spread evenly over as many experts as they can reach, and only those experts' weights are read."""
    left, right = _factors(node)
    inner, columns = right.shape[-2:]
    if not routes_rows(node):
        count = left.shape[0] if len(right.shape) == 3 else 1
        return Work((Matmul(left.shape[-2], inner, columns, left.dtype, count),), "anchor")
    if node.blocks:
        return _blocks_work(node.blocks, left, right)
    # Under `--ep`, the offsets cover all the experts, and the weights only this core's.
    rows = ceil_div(left.shape[0] * right.shape[0], max(node["offs"].elements, 1))
    active_experts = max(min(right.shape[0], rows), 1)
    return Work(
        tuple(even_matmuls(rows, active_experts, inner, columns, left.dtype)),
        "anchor",
        reads={"self": rows * inner, "mat2": active_experts * inner * columns},
        gathered={"mat2": inner * columns},
        pairing=Pairing(("self",), ("mat2",), active_experts, rows // active_experts * columns),
    )


def _blocks_work(blocks: Blocks, left: View, right: View) -> Work:
    """Each block loads its expert's weight, even if the block before it had the same expert."""
    experts, inner, columns = right.shape
    loaded_experts = min(blocks.count, experts)
    routed = {}
    if blocks.gathers:
        routed["self"] = blocks.count * blocks.rows * inner
    if blocks.scatters:
        routed[""] = blocks.count * blocks.rows * columns
    return Work(
        (Matmul(blocks.rows, inner, columns, left.dtype, blocks.count),),
        "anchor",
        reads={"self": blocks.count * blocks.rows * inner, "mat2": loaded_experts * inner * columns},
        gathered={"mat2": inner * columns} if blocks.is_chosen else {},
        routed=routed,
        repeats={"mat2": blocks.count / loaded_experts},
        pairing=Pairing(("self",), ("mat2",), blocks.count, blocks.rows * columns),
    )


def _matmul_axes(node: Node, axis: int) -> Axes | None:
    """Columns come from the right factor, rows from the left, and a batch from both."""
    entry = operator_of(node)
    left, right = entry.factors
    if len(node[right].shape) < 2:
        return None
    addend = addend_name(node)
    axes = {addend: axis} if addend else {}
    if axis == -1:
        return axes | {right: entry.weight_axes.columns}
    if entry.routes_to_experts or len(node[left].shape) < 2:
        return None
    if axis == -2:
        return axes | {left: axis}
    return axes | {left: axis, right: axis}


def _quantization(node: Node) -> Quantization | None:
    """On both sides, one scale covers the inner axis."""
    entry = operator_of(node)
    left, right = entry.factors
    weight_rank = len(node[right].shape)
    if weight_rank < 2:
        return None
    return Quantization(right, (weight_rank + entry.weight_axes.inner,), left, (len(node[left].shape) - 1,))


def _absorbs_norm(node: Node) -> bool:
    """A batch norm scales the second axis, which holds a linear layer's features only if it is also the last."""
    return len(node.output.shape) == 2


def _rebuild(op: str, named: Arguments) -> Node:
    left, right = (named[name].shape for name in operator_named(op).factors)
    columns = right[-1:] if len(right) > 1 else ()
    return node_with_result(op, named, (*left[:-1], *columns))


def _declare(names: str, defaults: Operator, factors: str, *, measured_as: str | None = None, **facts: Any) -> None:
    """Declare matmuls by the names of their two factors, and of the arguments that a measured trace records."""
    pair = tuple(factors.split())
    signature = Signature(measured_as, _rebuild) if measured_as else None
    declare(names, defaults, factors=pair, multiplied=pair, signature=signature, **facts)


_MATMUL = Operator(family="matmul", work=matmul_work)
_LAYER = replace(_MATMUL, takes_weight=True, axes=_matmul_axes, quantization=_quantization)
_NOT_A_LAYER = {"takes_weight": False, "quantization": None, "multiplies_batches": False}
"""A matmul that accumulates in place has no result of its own for a pass to replace."""

_declare(
    "linear",
    _LAYER,
    "input weight",
    weight_axes=WeightAxes(inner=-1, columns=-2),
    absorbs_norm=_absorbs_norm,
    is_kept_whole=True,
)
_declare("matmul", _LAYER, "self other", multiplies_batches=True, is_kept_whole=True)
_declare("mm", _LAYER, "self mat2", measured_as="self mat2")
_declare("bmm", _LAYER, "self mat2", measured_as="self mat2", multiplies_batches=True)
_declare("addmm", _LAYER, "mat1 mat2", measured_as="self mat1 mat2", addend="self", in_place=_NOT_A_LAYER)
_declare(
    "baddbmm",
    _LAYER,
    "batch1 batch2",
    measured_as="self batch1 batch2",
    addend="self",
    multiplies_batches=True,
    in_place=_NOT_A_LAYER,
)
_declare("_grouped_mm", _LAYER, "self mat2", work=experts_work, routes_to_experts=True)
_declare("neuronscope.expert_shard", _LAYER, "self mat2", work=experts_work, routes_to_experts=True, needs_rank=True)
_declare("_int_mm _scaled_mm", _MATMUL, "self mat2", measured_as="self mat2")
_declare("mv", _MATMUL, "self vec", measured_as="self vec")
_declare("dot", _MATMUL, "self tensor", measured_as="self tensor")
_declare("vdot", _MATMUL, "self other")
_declare("addmv", _MATMUL, "mat vec", measured_as="self mat vec", addend="self")
_declare("addbmm", _MATMUL, "batch1 batch2", addend="self", work=summed_matmul_work)
_declare(
    "_addmm_activation", _MATMUL, "mat1 mat2", measured_as="self mat1 mat2", addend="self", work=activated_matmul_work
)


def outer_product_work(node: Node) -> Work:
    rows, columns = node.output.shape
    dtype = node.output.dtype
    return Work((Matmul(rows, 1, columns, dtype), ElementPass("add", rows * columns, dtype)), "anchor")


def bilinear_work(node: Node) -> Work:
    """Count the first input times the weight, and then, for each row, that result times the second input."""
    features, first_width, second_width = node["weight"].shape
    rows = node.output.elements // max(features, 1)
    dtype = node["weight"].dtype
    steps: list[Step] = [
        Matmul(rows, first_width, features * second_width, dtype),
        Matmul(1, second_width, features, dtype, count=rows),
    ]
    if node.get("bias"):
        steps.append(ElementPass("bias", node.output.elements, node.output.dtype))
    return Work(tuple(steps), "anchor")


def substitution_work(node: Node) -> Work:
    """In a triangular solve, each result needs a multiply-add for half of a row, on average."""
    row = node["self"].shape[-1]
    return Work((ElementPass("combine", node.output.elements, node.output.dtype, flops_each=row),), "alone")


def _substitution_axes(node: Node, axis: int) -> Axes | None:
    return elementwise_axes(node, axis) if axis < -2 else None


def inverse_work(node: Node) -> Work:
    """Count Gauss-Jordan elimination, which updates the whole matrix once for each row. AWS's method is unpublished."""
    rows = node.output.shape[-1]
    return Work((ElementPass("combine", node.output.elements * rows, node.output.dtype, flops_each=2),), "alone")


def distance_work(node: Node) -> Work:
    """Count Euclidean distances as a matmul, the addition of both squared norms, and a square root."""
    left, output = node["x1"], node.output
    steps = (
        Matmul(output.shape[-2], left.shape[-1], output.shape[-1], left.dtype, count=prod(output.shape[:-2])),
        ElementPass("scale", output.elements, output.dtype, flops_each=2),
        ElementPass("function", output.elements, output.dtype),
    )
    return Work(steps, "anchor")


declare("addr", _MATMUL, work=outer_product_work)
declare("bilinear", _MATMUL, work=bilinear_work, multiplied=("input1", "input2", "weight"), is_kept_whole=True)
declare("linalg_solve_triangular", _MATMUL, work=substitution_work, axes=_substitution_axes)
declare("linalg_inv_ex", _MATMUL, work=inverse_work)
declare("_euclidean_dist", _MATMUL, work=distance_work)
