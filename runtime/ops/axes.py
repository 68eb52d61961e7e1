"""Rules, shared by several families, that say which slices of an operator's arguments give a slice of its result."""

from collections.abc import Callable

from neuronscope.runtime.ir.graph import Node, views_in

Axes = dict[str, int]
"""This maps each argument that must be cut to its axis. Axes count from the end, as broadcasting aligns them."""

AxesRule = Callable[[Node, int], Axes | None]
"""A rule takes an axis of the result, counted from the end. It returns None if the operator mixes values along it."""


def elementwise_axes(node: Node, axis: int) -> Axes:
    """Cut every tensor argument along the same axis as the result."""
    return {name: axis for name, value in node.arguments.items() if views_in(value)}


def axes_except_dim(node: Node, axis: int, default_dim: int | tuple[int, ...] = ()) -> Axes | None:
    """Cut along any axis but those in the `dim` argument, which the operator mixes and may also remove."""
    dims = node.get("dim", node.get("dims", default_dim))
    if not isinstance(dims, tuple):
        dims = (dims,)
    source_rank = max(len(view.shape) for view in node.operands)
    mixed = {dim % source_rank for dim in dims}
    if not mixed:  # An operator that is given no axis mixes them all.
        return None
    keeps_dims = len(node.output.shape) == source_rank
    source_axes = [dim for dim in range(source_rank) if keeps_dims or dim not in mixed]
    if source_axes[axis] in mixed:
        return None
    axes = elementwise_axes(node, source_axes[axis] - source_rank)
    axes.pop("index", None)
    return axes
