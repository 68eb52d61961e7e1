"""Build the operators that compute one rank's slice of a tensor, by following it back to where it came from."""

from collections import defaultdict
from math import gcd, prod
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.axes import argument_axes
from neuronscope.runtime.compiler.shard.cut import Cut, Window, locate, rebased, resized
from neuronscope.runtime.compiler.shard.flow import Flow
from neuronscope.runtime.ir.graph import Buffer, Node, View, dense_strides
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.axes import Axes

MAX_DEPTH = 80
"""At most this many nodes are followed back. A transformer block needs under 30, but an unrolled scan would exhaust
Python's stack."""


class RecutError(Exception):
    """The cut splits something that must stay whole, such as a head. Try again with these units."""

    def __init__(self, units: int, groups: int | None = None) -> None:
        self.units = units
        self.groups = groups
        """Where the units are query heads, this is the number of KV heads."""


class Region(NamedTuple):
    """A window on a buffer, and how it is cut among the ranks."""

    buffer: int
    window: Window
    cut: Cut


class Slicer:
    """One attempt to slice a tensor. It has no effect on the program unless the pass accepts its `nodes`."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._depth = 0
        self.pieces: dict[Region, View] = {}
        """Each piece is the buffer that holds a rank's own part of a region."""
        self.nodes: dict[int, list[Node]] = defaultdict(list)
        """This maps a position in the graph to the nodes that replace the one there."""
        self.split_weights: list[View] = []
        """The attempt splits these weights by columns."""

    def slice(self, view: View, axis: int, cut: Cut, reader: int) -> View:
        """Return a rank's slice of a view, for the node at position `reader`.

        If possible the rank computes only that slice. Otherwise it copies the slice from the whole tensor.
        """
        flow = self._flow
        length = view.shape[axis]
        if length % cut.units:
            raise RecutError(gcd(length, cut.units))
        if view.strides[axis] == 0:
            return resized(view, axis, cut.local_length(length))
        computed = self._computed_slice(view, axis, cut)
        if computed is not None:
            return computed
        copied, nodes = flow.take(view, axis, cut, flow.nodes[reader])
        self.nodes[reader] += nodes
        return copied

    def shared_buffers(self, anchor: int) -> set[int]:
        """Return the sliced buffers that something still needs whole, so that slicing them would only repeat work.

        `anchor` is the position of the matmul from which the attempt started.
        """
        flow = self._flow
        sliced = {region.buffer for region in self.pieces}
        replaced = {anchor} | {position for buffer in sliced for position in flow.writers[buffer]}
        still_read = {view.buffer for nodes in self.nodes.values() for node in nodes for view in node.operands}
        return {buffer for buffer in sliced if buffer in still_read or not flow.readers[buffer] <= replaced}

    def _computed_slice(self, view: View, axis: int, cut: Cut) -> View | None:
        flow = self._flow
        layout = flow.layouts.get(view.buffer)
        if layout is None or view.buffer in flow.whole or self._depth >= MAX_DEPTH:
            return None
        window = locate(view, axis, layout)
        if window is None:
            return None
        piece = self._piece(Region(view.buffer, window, cut))
        if piece is None:
            return None
        return rebased(view, axis, cut.local_length(view.shape[axis]), layout, window, piece)

    def _piece(self, region: Region) -> View | None:
        """Rewrite each writer of a buffer to compute only a rank's piece, or return None if one of them cannot."""
        if region in self.pieces:
            return self.pieces[region]
        axes_by_writer = self._axes_by_writer(region)
        if axes_by_writer is None or self._would_fragment_cache(region):
            return None
        if region.window.length % region.cut.units:
            raise RecutError(gcd(region.window.length, region.cut.units))
        self.pieces[region] = self._new_piece(region)
        self._depth += 1
        for position, axes in axes_by_writer.items():
            writer = self._sliced_writer(position, axes, region)
            self.nodes[position].append(writer)
        self._depth -= 1
        return self.pieces[region]

    def _axes_by_writer(self, region: Region) -> dict[int, Axes] | None:
        """Return how each writer's arguments must be cut, or None if a writer cannot be cut along the region's axis."""
        flow = self._flow
        layout = flow.layouts[region.buffer]
        axes_by_writer = {}
        for position in flow.writers[region.buffer]:
            node = flow.nodes[position]
            axes = argument_axes(node, region.window.axis - len(layout.shape))
            if axes is None or not _writes_only_layout(node, layout, flow):
                return None
            axes_by_writer[position] = axes
        return axes_by_writer

    def _would_fragment_cache(self, region: Region) -> bool:
        """A cache outlives the call, so it can be cut in only one way, and only along the whole of an axis."""
        flow = self._flow
        if flow.buffers[region.buffer].kind != "cache":
            return False
        is_whole_axis = region.window.length == flow.layouts[region.buffer].shape[region.window.axis]
        return not is_whole_axis or any(other.buffer == region.buffer for other in self.pieces)

    def _new_piece(self, region: Region) -> View:
        flow = self._flow
        layout = flow.layouts[region.buffer]
        source = flow.buffers[region.buffer]
        shape = resized(layout, region.window.axis, region.cut.local_length(region.window.length)).shape
        flow.buffers.append(Buffer(source.kind, prod(shape), layout.dtype, source.name))
        return View(len(flow.buffers) - 1, shape, dense_strides(shape, layout.strides), layout.dtype)

    def _sliced_writer(self, position: int, axes: Axes, region: Region) -> Node:
        """Return the node at `position`, changed to write the region's piece from slices of its arguments."""
        node = self._flow.nodes[position]
        layout = self._flow.layouts[region.buffer]
        piece = self.pieces[region]
        arguments = dict(node.arguments)
        for name, axis in axes.items():
            value = node[name]
            if name in node.mutates:
                arguments[name] = piece
            elif isinstance(value, tuple):
                arguments[name] = tuple(self._sliced_operand(view, axis, position, region) for view in value)
            else:
                arguments[name] = self._sliced_operand(value, axis, position, region)
        weight = self._flow.weight_of(node)
        is_last_axis = region.window.axis == len(layout.shape) - 1
        if weight is not None and is_last_axis:
            self.split_weights.append(weight)
        outputs = tuple(piece if view == layout else None for view in node.outputs)
        return replace(node, arguments=arguments, outputs=outputs, unique_share=region.cut.unique_share)

    def _sliced_operand(self, view: View, axis_from_end: int, reader: int, region: Region) -> View:
        """Return the slice of an operand that the node at position `reader` needs to write the region's piece."""
        axis = len(view.shape) + axis_from_end
        if axis < 0 or view.shape[axis] == 1:  # The operand is broadcast along the axis.
            return view
        window, cut = region.window, region.cut
        result_length = self._flow.layouts[region.buffer].shape[window.axis]
        if operator_of(self._flow.nodes[reader]).family == "attention" and view.shape[axis] != result_length:
            # The operand has fewer heads than the queries, so the cut must keep each group with its KV head.
            kv_heads = view.shape[axis]
            if cut.groups is None or cut.units != result_length or cut.groups.units != kv_heads:
                raise RecutError(result_length, kv_heads)
            return self.slice(view, axis, cut.groups, reader)
        return self.slice(resized(view, axis, window.length, window.start), axis, cut, reader)


def _writes_only_layout(node: Node, layout: View, flow: Flow) -> bool:
    """Whether a node writes the buffer in the shape in which it was made, and writes nothing else that is needed."""
    others = [view.buffer for view in node.written if view != layout]
    return not any(flow.readers[buffer] or buffer in flow.whole for buffer in others)
