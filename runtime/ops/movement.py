"""Copies, gathers and scatters. A lookup is charged for the rows that it touches, taking its ids to be distinct."""

from math import prod

from neuronscope.runtime.ir.graph import Node, View
from neuronscope.runtime.ops.work import ElementPass, Work, cost_rule


@cost_rule("clone _to_copy copy lift_fresh_copy neuronscope.cast")
def copy_work(node: Node) -> Work:
    source, output = node.get("src") or node["self"], node.output
    is_transposed = source.shape == output.shape and source.innermost_axis not in (None, output.innermost_axis)
    step = ElementPass("transpose" if is_transposed else "copy", output.elements, source.dtype)
    return Work((step,), reads={"self": 0} if node.get("src") else {})


@cost_rule(
    "cat stack repeat flip roll constant_pad_nd pixel_shuffle pixel_unshuffle channel_shuffle im2col diag_embed "
    "block_diag "
    "slice_scatter select_scatter max_unpool2d max_unpool3d _pack_padded_sequence "
    + " ".join(f"reflection_pad{axes}d replication_pad{axes}d" for axes in (1, 2, 3))
)
def rearrangement_work(node: Node) -> Work:
    return Work((ElementPass("copy", node.output.elements, node.output.dtype),))


@cost_rule("neuronscope.take")
def take_work(node: Node) -> Work:
    return Work((ElementPass("copy", node.output.elements, node.output.dtype),), reads={"self": node.output.elements})


@cost_rule("col2im")
def fold_work(node: Node) -> Work:
    return Work((ElementPass("add", node["self"].elements, node.output.dtype),))


@cost_rule("repeat_interleave")
def repeated_indices_work(node: Node) -> Work:
    return Work((ElementPass("index", node.output.elements, node.output.dtype),))


def _indexed_axes(node: Node) -> list[int]:
    """The axes of `self` that a list of index tensors addresses. A mask addresses as many as it has."""
    axes: list[int] = []
    axis = 0
    for index in node["indices"]:
        width = len(index.shape) if index is not None and index.dtype == "bool" else 1
        axes += range(axis, axis + width) if index is not None else ()
        axis += width
    return axes


def _run(table: View, axes: list[int]) -> int:
    """Elements that move together for each index."""
    return max(prod(length for axis, length in enumerate(table.shape) if axis not in axes), 1)


def _gather(name: str, elements: int, run: int, *steps: ElementPass) -> Work:
    return Work(steps, "alone", reads={name: elements}, gathered={name: run})


@cost_rule("embedding neuronscope.embedding_shard")
def embedding_work(node: Node) -> Work:
    """Ids that are broadcast, such as positions across a batch, are known to repeat."""
    width = node["weight"].shape[1]
    return _gather("weight", node["indices"].distinct_elements * width, width)


@cost_rule("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag_work(node: Node) -> Work:
    weight = node["weight"]
    elements = node["indices"].elements * weight.shape[1]
    flops_each = 2 if node.get("per_sample_weights") else 1
    return _gather("weight", elements, weight.shape[1], ElementPass("reduce", elements, weight.dtype, flops_each))


@cost_rule("index_select")
def index_select_work(node: Node) -> Work:
    table = node["self"]
    return _gather("self", node.output.elements, _run(table, [node["dim"] % max(len(table.shape), 1)]))


@cost_rule("index _unsafe_index")
def index_work(node: Node) -> Work:
    return _gather("self", node.output.elements, _run(node["self"], _indexed_axes(node)))


@cost_rule("gather take")
def gather_work(node: Node) -> Work:
    index = node["index"]
    return _gather("self", node.output.elements, max(index.elements // max(index.distinct_elements, 1), 1))


def _scatter(node: Node, elements: int, run: int, *, accumulates: bool) -> Work:
    """In place, only the addressed elements move. Otherwise the whole tensor is copied first."""
    target = node.output
    elements = min(elements, target.elements) if not accumulates else elements
    steps = (ElementPass("add", elements, target.dtype),) if accumulates else ()
    touched = min(elements, target.distinct_elements)
    if "self" not in node.mutates:
        return Work((ElementPass("copy", target.elements, target.dtype), *steps))
    return Work(steps, reads={"self": touched if accumulates else 0}, written=touched, gathered={"": run})


@cost_rule("index_copy index_add index_reduce index_fill")
def index_copy_work(node: Node) -> Work:
    target = node["self"]
    run = _run(target, [node["dim"] % max(len(target.shape), 1)])
    accumulates = node.op.startswith(("aten.index_add", "aten.index_reduce"))
    return _scatter(node, node["index"].elements * run, run, accumulates=accumulates)


@cost_rule("index_put _index_put_impl")
def index_put_work(node: Node) -> Work:
    """How many places a mask selects is a value, so it is taken from the rows given, or else as all of them."""
    run = _run(node["self"], _indexed_axes(node))
    indices = [index for index in node["indices"] if index is not None]
    if any(index.dtype == "bool" for index in indices):
        elements = node["values"].elements if node["values"].elements > run else node["self"].elements
    else:
        rank = max(len(index.shape) for index in indices)
        shapes = [(1,) * (rank - len(index.shape)) + index.shape for index in indices]
        elements = run * prod(max(lengths) for lengths in zip(*shapes, strict=True))
    return _scatter(node, elements, run, accumulates=bool(node.get("accumulate")))


@cost_rule("scatter scatter_add scatter_reduce")
def scatter_work(node: Node) -> Work:
    index = node["index"]
    accumulates = "add" in node.op or node.get("reduce") is not None
    return _scatter(
        node, index.elements, max(index.elements // max(index.distinct_elements, 1), 1), accumulates=accumulates
    )


@cost_rule("masked_scatter")
def masked_scatter_work(node: Node) -> Work:
    return Work((ElementPass("combine", node.output.elements, node.output.dtype),))
