"""Reductions, losses, scans, sorting and searching."""

from functools import partial
from math import log2, prod

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.axes import Axes, axes_except_dim, elementwise_axes
from neuronscope.runtime.ops.entry import Operator
from neuronscope.runtime.ops.registry import declare
from neuronscope.runtime.ops.signature import Arguments, Signature, node_with_result, rebuild_along_rows
from neuronscope.runtime.ops.work import ElementPass, Work

_REDUCTION = Operator(family="reduction")


def reduction_work(
    node: Node, *, flops_each: int = 1, before: tuple[ElementPass, ...] = (), scales_result: bool = False
) -> Work:
    """Count a reduction of the first operand, with any passes `before` it and perhaps one over its result."""
    source, output = node.operands[0], node.output
    steps = [*before, ElementPass("reduce", source.elements, source.dtype, flops_each)]
    if scales_result:
        steps.append(ElementPass("scale", output.elements, output.dtype))
    return Work(tuple(steps), reduced=source.elements // max(output.elements, 1))


def mean_work(node: Node) -> Work:
    return reduction_work(node, scales_result=True)


def norm_work(node: Node) -> Work:
    return reduction_work(node, flops_each=2, scales_result=True)


def variance_work(node: Node) -> Work:
    return reduction_work(node, flops_each=3, scales_result=True)


def logsumexp_work(node: Node) -> Work:
    source = node["self"]
    maximum = ElementPass("reduce", source.elements, source.dtype)
    exponentials = ElementPass("function", source.elements, source.dtype, flops_each=2)
    return reduction_work(node, before=(maximum, exponentials), scales_result=True)


def _rebuild(op: str, named: Arguments) -> Node:
    """Where the axes were not recorded, the result is taken to be a scalar. It is small beside the operand."""
    shape = named["self"].shape
    dims = named.get("dim")
    if not isinstance(dims, tuple) or not dims:
        return node_with_result(op, named, ())
    reduced_axes = {dim % max(len(shape), 1) for dim in dims}
    return node_with_result(op, named, [length for axis, length in enumerate(shape) if axis not in reduced_axes])


_WITH_DIM = Signature("self dim", _rebuild)
_WITH_ORDER_AND_DIM = Signature("self _ dim", _rebuild)
_WITHOUT_DIM = Signature("self", _rebuild)

declare(
    "sum",
    _REDUCTION,
    work=reduction_work,
    axes=axes_except_dim,
    reduces_by="sum",
    is_linear_in_self=True,
    saves="indices",
    signature=_WITH_DIM,
)
declare("amax", _REDUCTION, work=reduction_work, axes=axes_except_dim, reduces_by="max", signature=_WITH_DIM)
declare("amin", _REDUCTION, work=reduction_work, axes=axes_except_dim, signature=_WITH_DIM)
declare("max min", _REDUCTION, work=reduction_work, axes=axes_except_dim, signature=_WITHOUT_DIM)
declare("any all", _REDUCTION, work=reduction_work, signature=_WITHOUT_DIM)
declare("argmax argmin", _REDUCTION, work=reduction_work, signature=_WITH_DIM)
declare("neuronscope.best_of_slice neuronscope.best_of_ranks", _REDUCTION, work=reduction_work)
declare("nansum prod count_nonzero", _REDUCTION, work=reduction_work)
declare("aminmax", _REDUCTION, work=partial(reduction_work, flops_each=2))
declare(
    "mean", _REDUCTION, work=mean_work, axes=axes_except_dim, reduces_by="mean", saves="indices", signature=_WITH_DIM
)
declare(
    "linalg_vector_norm",
    _REDUCTION,
    work=norm_work,
    axes=axes_except_dim,
    reduces_by="norm",
    signature=_WITH_ORDER_AND_DIM,
)
declare("norm", _REDUCTION, work=norm_work, signature=_WITH_ORDER_AND_DIM)
declare("var", _REDUCTION, work=variance_work, axes=axes_except_dim, signature=_WITH_DIM)
declare("std", _REDUCTION, work=variance_work, axes=axes_except_dim, signature=_WITH_DIM)
declare("var_mean std_mean", _REDUCTION, work=variance_work)
declare("logsumexp", _REDUCTION, work=logsumexp_work, axes=axes_except_dim, reduces_by="logsumexp")


def distances_work(node: Node) -> Work:
    """Count a difference, a power and a sum for each coordinate of each pair of points."""
    elements = node.output.elements * node["x1"].shape[-1]
    dtype = node.output.dtype
    steps = (
        ElementPass("add", elements, dtype),
        ElementPass("function", elements, dtype),
        ElementPass("reduce", elements, dtype),
    )
    return Work(steps, "anchor")


def distance_loss_work(node: Node) -> Work:
    source = node["self"]
    differences = ElementPass("add", source.elements, source.dtype)
    penalties = ElementPass("function", source.elements, source.dtype)
    return reduction_work(node, before=(differences, penalties))


def picked_loss_work(node: Node) -> Work:
    """Count a loss that reads one score for each target."""
    picks = node["target"].elements
    steps = (ElementPass("reduce", picks, node.output.dtype),)
    return Work(steps, "anchor", reads={"self": picks}, gathered={"self": 1})


declare("_cdist_forward", _REDUCTION, work=distances_work)
declare(
    "mse_loss binary_cross_entropy binary_cross_entropy_with_logits",
    _REDUCTION,
    work=distance_loss_work,
    signature=Signature("self target", _rebuild),
)
declare("smooth_l1_loss huber_loss", _REDUCTION, work=distance_loss_work)
declare(
    "nll_loss_forward", _REDUCTION, work=picked_loss_work, saves="indices", also_saves=("weight",), picks_targets=True
)
declare("nll_loss2d_forward", _REDUCTION, work=picked_loss_work, saves="indices", also_saves=("weight",))


def scan_work(node: Node) -> Work:
    source = node["self"]
    row = source.shape[node["dim"]] if source.shape else 1
    return Work((ElementPass("scan", source.elements, source.dtype, row=row),), reduced=row)


_SCAN_SIGNATURE = Signature("self", rebuild_along_rows)

declare("cumsum", _REDUCTION, work=scan_work, axes=axes_except_dim, saves="indices", signature=_SCAN_SIGNATURE)
declare("cumprod", _REDUCTION, work=scan_work, signature=_SCAN_SIGNATURE)
declare("cummax cummin logcumsumexp", _REDUCTION, work=scan_work)


def linear_scan_work(node: Node) -> Work:
    """One instruction multiplies and adds along a row, which holds all the time steps of one element of the state."""
    states = node.output
    steps = states.shape[0]
    return Work((ElementPass("scan", states.elements, states.dtype, flops_each=2, row=steps),), reduced=steps)


def _linear_scan_axes(node: Node, axis: int) -> Axes | None:
    return None if axis == -len(node.output.shape) else elementwise_axes(node, axis)


declare("neuronscope.linear_scan", _REDUCTION, work=linear_scan_work, axes=_linear_scan_axes)


def _sorted_row(node: Node) -> int:
    source = node["self"]
    return int(source.shape[node.get("dim", -1)]) if source.shape else 1


def _comparison_work(node: Node, row: int, kept: int) -> Work:
    """Count the comparisons of a merge sort, or of keeping the best `kept` of each row in a heap."""
    source = node["self"]
    passes = max((kept - 1).bit_length(), 1)
    return Work((ElementPass("index", source.elements, source.dtype, row=row),) * passes, "alone")


def sort_work(node: Node) -> Work:
    row = _sorted_row(node)
    return _comparison_work(node, row, kept=row)


def top_k_work(node: Node) -> Work:
    return _comparison_work(node, _sorted_row(node), kept=node["k"])


def median_work(node: Node) -> Work:
    """Without a `dim`, a median sorts the whole tensor."""
    row = node["self"].elements if node.get("dim") is None else _sorted_row(node)
    return _comparison_work(node, row, kept=row)


declare("sort kthvalue", _REDUCTION, work=sort_work)
declare("topk", _REDUCTION, work=top_k_work)
declare("median", _REDUCTION, work=median_work)


def fourier_work(node: Node, flops_per_stage: float) -> Work:
    """The usual count is 5 N log2 N for a complex transform, and half of that for a real one (fftw.org/speed)."""
    signal = max(node["self"], node.output, key=lambda view: view.elements)
    length = prod(signal.shape[axis] for axis in node["dim"])
    flops_each = round(flops_per_stage * log2(max(length, 1)))
    return Work((ElementPass("combine", signal.elements, node.output.dtype, flops_each),), "alone")


declare("_fft_c2c", _REDUCTION, work=partial(fourier_work, flops_per_stage=5))
declare("_fft_r2c _fft_c2r", _REDUCTION, work=partial(fourier_work, flops_per_stage=2.5))


def tally_work(node: Node) -> Work:
    """Count one pass that must see the whole tensor together."""
    source = node["self"]
    return Work((ElementPass("index", source.elements, source.dtype, row=source.elements),), "alone")


def search_work(node: Node) -> Work:
    """Count a binary search of the table's last axis for each result."""
    table = node.get("sorted_sequence") or node.get("boundaries") or node.operands[-1]
    length = table.shape[-1] if table.shape else 1
    passes = max(length.bit_length(), 1)
    return Work((ElementPass("index", node.output.elements, table.dtype),) * passes, "alone")


declare(
    "_unique2 unique_dim unique_consecutive histc bincount nonzero masked_select multinomial",
    _REDUCTION,
    work=tally_work,
)
declare("searchsorted bucketize isin", _REDUCTION, work=search_work)

# A digest reduces a tensor to a hash, which the executor compares with the one from capture. The device never runs it.
declare("neuronscope.digest", Operator(family="guard"))
