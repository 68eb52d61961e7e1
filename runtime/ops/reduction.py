"""Reductions, scans and sorting."""

from math import log2, prod

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ops.work import ElementPass, Work, cost_rule


def _reduce(node: Node, flops_each: int, *before: ElementPass, finish: bool = False) -> Work:
    source, output = node.operands[0], node.output
    steps = [*before, ElementPass("reduce", source.elements, source.dtype, flops_each)]
    if finish:
        steps.append(ElementPass("scale", output.elements, output.dtype))
    return Work(tuple(steps), reduced=source.elements // max(output.elements, 1))


@cost_rule("sum nansum prod amax amin max min argmax argmin any all count_nonzero")
def reduction_work(node: Node) -> Work:
    return _reduce(node, 1)


@cost_rule("mean")
def mean_work(node: Node) -> Work:
    return _reduce(node, 1, finish=True)


@cost_rule("aminmax linalg_vector_norm norm")
def norm_work(node: Node) -> Work:
    return _reduce(node, 2, finish=node.op != "aten.aminmax")


@cost_rule("var std var_mean std_mean")
def variance_work(node: Node) -> Work:
    return _reduce(node, 3, finish=True)


@cost_rule("_cdist_forward")
def distances_work(node: Node) -> Work:
    depth, dtype = node["x1"].shape[-1], node.output.dtype
    pairs = node.output.elements * depth
    return Work(
        (ElementPass("add", pairs, dtype), ElementPass("function", pairs, dtype), ElementPass("reduce", pairs, dtype)),
        "anchor",
    )


@cost_rule("logsumexp")
def logsumexp_work(node: Node) -> Work:
    source = node["self"]
    largest, exponentials = (
        ElementPass("reduce", source.elements, source.dtype),
        ElementPass("function", source.elements, source.dtype, 2),
    )
    return _reduce(node, 1, largest, exponentials, finish=True)


@cost_rule("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits")
def distance_loss_work(node: Node) -> Work:
    source = node["self"]
    return _reduce(
        node,
        1,
        ElementPass("add", source.elements, source.dtype),
        ElementPass("function", source.elements, source.dtype),
    )


@cost_rule("nll_loss_forward nll_loss2d_forward")
def picked_loss_work(node: Node) -> Work:
    picks = node["target"].elements
    return Work(
        (ElementPass("reduce", picks, node.output.dtype),), "anchor", reads={"self": picks}, gathered={"self": 1}
    )


@cost_rule("cumsum cumprod cummax cummin logcumsumexp")
def scan_work(node: Node) -> Work:
    source = node["self"]
    row = source.shape[node["dim"]] if source.shape else 1
    return Work((ElementPass("scan", source.elements, source.dtype, row=row),), reduced=row)


@cost_rule("sort topk kthvalue median")
def sort_work(node: Node) -> Work:
    """Comparisons of a merge sort, or of keeping the best k in a heap."""
    source = node["self"]
    is_whole = node.op == "aten.median" and node.get("dim") is None
    row = source.shape[node.get("dim", -1)] if source.shape and not is_whole else source.elements
    kept = node["k"] if node.op == "aten.topk" else row
    passes = max((kept - 1).bit_length(), 1)
    return Work((ElementPass("index", source.elements, source.dtype, row=row),) * passes, "alone")


@cost_rule("_fft_r2c _fft_c2r _fft_c2c")
def fourier_work(node: Node) -> Work:
    """The usual count of 5 N log2 N for a complex transform, and half of it for a real one (fftw.org/speed)."""
    signal = max(node["self"], node.output, key=lambda view: view.elements)
    length = prod(signal.shape[axis] for axis in node["dim"])
    flops_each = round((5 if node.op.endswith("c2c") else 2.5) * log2(max(length, 1)))
    return Work((ElementPass("combine", signal.elements, node.output.dtype, flops_each),), "alone")


@cost_rule("_unique2 unique_dim unique_consecutive histc bincount nonzero masked_select multinomial")
def tally_work(node: Node) -> Work:
    source = node["self"]
    return Work((ElementPass("index", source.elements, source.dtype, row=source.elements),), "alone")


@cost_rule("searchsorted bucketize isin")
def search_work(node: Node) -> Work:
    table = node.get("sorted_sequence") or node.get("boundaries") or node.operands[-1]
    passes = max((1, *table.shape)[-1].bit_length(), 1)
    return Work((ElementPass("index", node.output.elements, table.dtype),) * passes, "alone")
