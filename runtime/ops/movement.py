"""Copies, gathers and scatters. A lookup is charged for the rows that it touches, taking its ids to be distinct."""

from functools import partial
from math import prod

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Node, View
from neuronscope.runtime.ops.axes import Axes, axes_except_dim, elementwise_axes
from neuronscope.runtime.ops.entry import Operator
from neuronscope.runtime.ops.registry import declare
from neuronscope.runtime.ops.signature import Arguments, Signature, node_with_result, rebuild_like_self
from neuronscope.runtime.ops.work import ElementPass, Work

_MOVEMENT = Operator(family="movement")
_LINEAR = replace(_MOVEMENT, saves="indices")
_WRITES_CACHE = {"writes_cache": True}


def copy_work(node: Node) -> Work:
    source = node.get("src") or node["self"]
    output = node.output
    is_transposed = source.shape == output.shape and source.innermost_axis not in (None, output.innermost_axis)
    step = ElementPass("transpose" if is_transposed else "copy", output.elements, source.dtype)
    return Work((step,), reads={"self": 0} if node.get("src") else {})


_COPY = replace(_LINEAR, work=copy_work, axes=elementwise_axes)

declare("clone", _COPY, is_clone=True, passes_gradient_on=True, keeps_values=True)
declare("_to_copy", _COPY, is_linear_in_self=True, keeps_values=True)
declare(
    "copy",
    _COPY,
    overwrites_self=True,
    in_place={"writes_cache": True, "signature": Signature("self src", rebuild_like_self)},
)
declare("lift_fresh_copy neuronscope.to_host", _MOVEMENT, work=copy_work)


def rearrangement_work(node: Node) -> Work:
    return Work((ElementPass("copy", node.output.elements, node.output.dtype),))


def _stack_axes(node: Node, axis: int) -> Axes | None:
    rank = len(node.output.shape)
    added_axis = node.get("dim", 0) % rank - rank
    if axis == added_axis:
        return None
    # The operands lack the added axis, so the axes before it lie one closer to their end.
    return {"tensors": axis + 1 if axis < added_axis else axis}


def _padding_axes(node: Node, axis: int) -> Axes | None:
    """The amounts come in pairs, from the last axis backwards. An axis that gets none can be cut."""
    first = 2 * (-axis - 1)
    return None if any(node["pad"][first : first + 2]) else {"self": axis}


def _rebuild_cat(op: str, named: Arguments) -> Node:
    return node_with_result(op, named, [sum(view.elements for view in named["tensors"])])


declare(
    "cat",
    _LINEAR,
    work=rearrangement_work,
    axes=partial(axes_except_dim, default_dim=0),
    concatenates=True,
    writes_cache=True,
    sums_operands=True,
    signature=Signature("tensors", _rebuild_cat),
)
declare("stack", _LINEAR, work=rearrangement_work, axes=_stack_axes, stacks=True)
declare("roll", _LINEAR, work=rearrangement_work, axes=axes_except_dim)
declare("constant_pad_nd", _LINEAR, work=rearrangement_work, axes=_padding_axes)
declare("repeat flip pixel_shuffle im2col", _LINEAR, work=rearrangement_work)
declare(
    "pixel_unshuffle channel_shuffle diag_embed block_diag slice_scatter select_scatter max_unpool2d max_unpool3d "
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d "
    "_pack_padded_sequence",
    _MOVEMENT,
    work=rearrangement_work,
)


def rank_slice_work(node: Node) -> Work:
    elements = node.output.elements
    return Work((ElementPass("copy", elements, node.output.dtype),), reads={"self": elements})


def column_sum_work(node: Node) -> Work:
    """Count adding overlapping patches back into an image."""
    return Work((ElementPass("add", node["self"].elements, node.output.dtype),))


def repeated_indices_work(node: Node) -> Work:
    return Work((ElementPass("index", node.output.elements, node.output.dtype),))


declare("neuronscope.take", _LINEAR, work=rank_slice_work, needs_rank=True, takes_slice=True)
declare("col2im", _LINEAR, work=column_sum_work)
declare("repeat_interleave", _MOVEMENT, work=repeated_indices_work)


def _run_length(table: View, indexed_axes: list[int]) -> int:
    """Return how many elements move together for each index."""
    return max(prod(length for axis, length in enumerate(table.shape) if axis not in indexed_axes), 1)


def _run_length_along_dim(node: Node) -> int:
    table = node["self"]
    return _run_length(table, [node["dim"] % max(len(table.shape), 1)])


def _run_length_of_indices(node: Node) -> int:
    """An index tensor addresses one axis of `self`, a mask addresses as many as it has, and None skips one."""
    indexed_axes: list[int] = []
    axis = 0
    for index in node["indices"]:
        width = len(index.shape) if index is not None and index.dtype == "bool" else 1
        if index is not None:
            indexed_axes += range(axis, axis + width)
        axis += width
    return _run_length(node["self"], indexed_axes)


def _run_length_of_broadcast(index: View) -> int:
    """An index for each element moves them one by one, unless it is broadcast along some axes."""
    return max(index.elements // max(index.distinct_elements, 1), 1)


def _gather(name: str, elements: int, run_length: int, *steps: ElementPass) -> Work:
    return Work(steps, "alone", reads={name: elements}, gathered={name: run_length})


def embedding_work(node: Node) -> Work:
    """Ids that are broadcast, such as positions across a batch, are known to repeat."""
    width = node["weight"].shape[1]
    return _gather("weight", node["indices"].distinct_elements * width, width)


def embedding_bag_work(node: Node) -> Work:
    weight = node["weight"]
    elements = node["indices"].elements * weight.shape[1]
    flops_each = 2 if node.get("per_sample_weights") else 1
    return _gather("weight", elements, weight.shape[1], ElementPass("reduce", elements, weight.dtype, flops_each))


def embedding_renorm_work(node: Node) -> Work:
    """Count the norm and the rescaling of each row that is looked up. The rest of the table is not touched."""
    table = node["self"]
    width = table.shape[1]
    elements = min(node["indices"].distinct_elements * width, table.elements)
    steps = ElementPass("reduce", elements, table.dtype, 2), ElementPass("scale", elements, table.dtype)
    return Work(steps, "alone", reads={"self": elements}, written=elements, gathered={"self": width, "": width})


def index_select_work(node: Node) -> Work:
    return _gather("self", node.output.elements, _run_length_along_dim(node))


def index_work(node: Node) -> Work:
    return _gather("self", node.output.elements, _run_length_of_indices(node))


def gather_work(node: Node) -> Work:
    return _gather("self", node.output.elements, _run_length_of_broadcast(node["index"]))


def _rebuild_embedding(op: str, named: Arguments) -> Node:
    return node_with_result(op, named, (*named["indices"].shape, named["weight"].shape[1]))


def _rebuild_index_select(op: str, named: Arguments) -> Node:
    shape = list(named["self"].shape)
    shape[named["dim"]] = named["index"].elements
    return node_with_result(op, named, shape)


def _rebuild_gather(op: str, named: Arguments) -> Node:
    """As with `index_select`, a call is counted only if a valid `dim` was recorded."""
    rank = len(named["self"].shape)
    if named["dim"] not in range(-rank, rank):
        raise IndexError(f"{op} has no such axis")
    return node_with_result(op, named, named["index"].shape)


declare(
    "embedding",
    _LINEAR,
    work=embedding_work,
    is_embedding=True,
    signature=Signature("weight indices", _rebuild_embedding),
)
declare("neuronscope.embedding_shard", _LINEAR, work=embedding_work, needs_rank=True)
declare("embedding_renorm", _MOVEMENT, work=embedding_renorm_work)
declare("embedding_bag", _MOVEMENT, work=embedding_bag_work, is_kept_whole=True)
declare("_embedding_bag _embedding_bag_forward_only", _MOVEMENT, work=embedding_bag_work)
declare(
    "index_select",
    _LINEAR,
    work=index_select_work,
    is_linear_in_self=True,
    signature=Signature("self dim index", _rebuild_index_select),
)
declare("index", _LINEAR, work=index_work, is_linear_in_self=True)
declare("_unsafe_index", _MOVEMENT, work=index_work)
declare("gather", _LINEAR, work=gather_work, signature=Signature("self dim index", _rebuild_gather))
declare("take", _MOVEMENT, work=gather_work)


def _scatter(node: Node, elements: int, run_length: int, *, accumulates: bool) -> Work:
    """In place, only the addressed elements move. Otherwise the whole tensor is copied first."""
    target = node.output
    steps = (ElementPass("add", elements, target.dtype),) if accumulates else ()
    if "self" not in node.mutates:
        return Work((ElementPass("copy", target.elements, target.dtype), *steps))
    touched = min(elements, target.distinct_elements)
    return Work(steps, reads={"self": touched if accumulates else 0}, written=touched, gathered={"": run_length})


def index_copy_work(node: Node, *, accumulates: bool = False) -> Work:
    run_length = _run_length_along_dim(node)
    return _scatter(node, node["index"].elements * run_length, run_length, accumulates=accumulates)


def index_put_work(node: Node) -> Work:
    """How many places a mask selects depends on values, so it is taken from the rows given, or else as all of them."""
    run_length = _run_length_of_indices(node)
    indices = [index for index in node["indices"] if index is not None]
    if any(index.dtype == "bool" for index in indices):
        elements = node["values"].elements if node["values"].elements > run_length else node["self"].elements
    else:
        rank = max(len(index.shape) for index in indices)
        shapes = [(1,) * (rank - len(index.shape)) + index.shape for index in indices]
        elements = run_length * prod(max(lengths) for lengths in zip(*shapes, strict=True))
    return _scatter(node, elements, run_length, accumulates=bool(node.get("accumulate")))


def scatter_work(node: Node, *, adds: bool = False) -> Work:
    index = node["index"]
    accumulates = adds or node.get("reduce") is not None
    return _scatter(node, index.elements, _run_length_of_broadcast(index), accumulates=accumulates)


def masked_scatter_work(node: Node) -> Work:
    return Work((ElementPass("combine", node.output.elements, node.output.dtype),))


declare("index_copy", _LINEAR, work=index_copy_work, axes=axes_except_dim, in_place=_WRITES_CACHE)
declare("index_fill", _MOVEMENT, work=index_copy_work)
declare("index_add", _LINEAR, work=partial(index_copy_work, accumulates=True))
declare("index_reduce", _MOVEMENT, work=partial(index_copy_work, accumulates=True))
declare("index_put", _LINEAR, work=index_put_work, in_place=_WRITES_CACHE)
declare("_index_put_impl", _MOVEMENT, work=index_put_work)
declare("scatter", _LINEAR, work=scatter_work, in_place=_WRITES_CACHE)
declare("scatter_add", _LINEAR, work=partial(scatter_work, adds=True))
declare("scatter_reduce", _MOVEMENT, work=scatter_work)
declare("masked_scatter", _MOVEMENT, work=masked_scatter_work)
