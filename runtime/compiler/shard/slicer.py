"""Build the operators that compute one rank's slice of a tensor, by following it back to where it came from."""

from collections import defaultdict, deque
from math import gcd
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.axes import argument_axes
from neuronscope.runtime.compiler.shard.bands import Band, Window, band_of, rebased, window_of
from neuronscope.runtime.compiler.shard.cut import Cut, resized
from neuronscope.runtime.compiler.shard.flow import Flow
from neuronscope.runtime.ir.graph import FIXED_KINDS, Buffer, Node, View, new_view
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.axes import Axes


class RecutError(Exception):
    """The cut splits something that must stay whole, such as a head. Try again with these units."""

    def __init__(self, units: int, groups: int | None = None) -> None:
        self.units = units
        self.groups = groups
        """Where the units are query heads, this is the number of KV heads."""


class Region(NamedTuple):
    """A band of a buffer, and how it is cut among the ranks."""

    buffer: int
    band: Band
    cut: Cut


class _Writer(NamedTuple):
    """A node that writes a region, and the slices of its arguments that give a slice of what it writes."""

    position: int
    node: Node
    target: View
    window: Window
    axes: Axes


class Slicer:
    """One attempt to slice a tensor. It has no effect on the program unless the pass accepts its `nodes`."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._pending: deque[tuple[Region, _Writer]] = deque()
        self._pieces: dict[Region, int] = {}
        """Each piece is the buffer that holds a rank's own part of a region."""
        self.regions: dict[int, list[Region]] = {}
        """This maps each sliced buffer to its regions."""
        self.nodes: dict[int, list[Node]] = defaultdict(list)
        """This maps a position in the graph to the nodes that replace the one there."""
        self.split_weights: list[View] = []
        """The attempt splits these weights by columns."""

    def slice(self, view: View, axis: int, cut: Cut, reader: int) -> View:
        """Return a rank's slice of a view, for the node at position `reader`.

        If possible the rank computes only that slice. Otherwise it copies the slice from the whole tensor.
        """
        sliced = self._slice(view, axis, cut, reader)
        self._rewrite_pending()
        return sliced

    def compute(self, region: Region) -> bool:
        """Have each rank compute its piece of a region, and return whether it can."""
        has_piece = self._make_piece(region)
        self._rewrite_pending()
        return has_piece

    def on_piece(self, view: View, region: Region) -> View:
        """Move a view that lies within a region onto the piece. The axis that is cut must still be resized."""
        return rebased(view, region.band, self._pieces[region], region.cut.local_length(region.band.extent))

    def part_of(self, view: View, window: Window, region: Region) -> View:
        """Return a rank's part of the window of a view that runs over a region."""
        moved = self.on_piece(window.of(view, window.axis), region)
        return resized(moved, window.axis, region.cut.local_length(window.length * window.blocks))

    def _rewrite_pending(self) -> None:
        """A queue takes the place of recursion, because an unrolled scan would exhaust Python's stack."""
        while self._pending:
            region, writer = self._pending.popleft()
            node = self._sliced_writer(writer, region)
            self.nodes[writer.position].append(node)

    def _slice(self, view: View, axis: int, cut: Cut, reader: int) -> View:
        flow = self._flow
        length = view.shape[axis]
        _check_divides(length // cut.blocks, cut)
        if view.strides[axis] == 0:
            return resized(view, axis, cut.local_length(length))
        layout = flow.layouts.get(view.buffer)
        band = band_of(view, axis, cut.blocks, layout) if layout else None
        is_needed_whole = band is not None and cut.is_copy and band.extent == band.period
        if layout and band and not is_needed_whole:
            region = Region(view.buffer, band, replace(cut, blocks=1))
            window = window_of(layout, band)
            if window and window.length % cut.units and cut.whole_groups:
                # The heads were copied out of a tensor that holds them group by group, beside their KV heads.
                region = region._replace(cut=cut.whole_groups)
            if self._make_piece(region):
                return resized(self.on_piece(view, region), axis, cut.local_length(length))
        if cut.is_copy and flow.buffers[view.buffer].kind not in FIXED_KINDS:
            return view
        copied, nodes = flow.take(view, axis, cut, flow.nodes[reader])
        self.nodes[reader] += nodes
        return copied

    def _make_piece(self, region: Region) -> bool:
        """Queue each writer of a buffer to compute only a rank's piece, or return False if one of them cannot."""
        if region in self._pieces:
            return True
        flow = self._flow
        source = flow.buffers[region.buffer]
        if region.buffer in flow.whole or source.elements % region.band.period:
            return False
        writers = []
        for position in flow.writers[region.buffer]:
            writer = self._writer(position, region)
            if writer is None:
                return False
            writers.append(writer)
        if source.kind == "cache":  # The caller's cache is divided along one axis of its layout.
            window = window_of(flow.layouts[region.buffer], region.band)
            if window is None or window.blocks > 1:
                return False
            _check_divides(window.length, region.cut)
        for writer in writers:
            _check_divides(writer.window.length, region.cut)

        elements = source.elements // region.band.period * region.cut.local_length(region.band.extent)
        flow.buffers.append(Buffer(source.kind, elements, source.dtype, source.name))
        self._pieces[region] = len(flow.buffers) - 1
        self.regions.setdefault(region.buffer, []).append(region)
        self._pending += [(region, writer) for writer in writers]
        return True

    def _writer(self, position: int, region: Region) -> _Writer | None:
        """Return how a node's arguments must be cut, or None if it cannot write a piece of the region."""
        flow = self._flow
        node = flow.nodes[position]
        target = next(view for view in node.written if view.buffer == region.buffer)
        window = window_of(target, region.band)
        others = [view.buffer for view in node.written if view != target]
        if window is None or position in flow.rewritten or target.dtype != flow.buffers[target.buffer].dtype:
            return None
        if any(flow.readers[buffer] or buffer in flow.whole for buffer in others):
            return None
        axis_from_end = window.axis - len(target.shape)
        if operator_of(node).concatenates and node.get("dim", 0) % len(target.shape) == window.axis:
            return _copy_of_one_part(position, node, window)
        axes = argument_axes(node, axis_from_end)
        return None if axes is None else _Writer(position, node, target, window, axes)

    def _sliced_writer(self, writer: _Writer, region: Region) -> Node:
        """Return the writer's node, changed to write the region's piece from slices of its arguments."""
        node = writer.node
        piece = self.part_of(writer.target, writer.window, region)
        arguments = dict(node.arguments)
        for name, axis in writer.axes.items():
            value = node[name]
            if name in node.mutates:
                arguments[name] = piece
            elif isinstance(value, tuple):
                parts = [view for view in value if view.elements]  # An empty part adds nothing to a concatenation.
                arguments[name] = tuple(self._sliced_operand(view, axis, writer, region.cut) for view in parts)
            else:
                arguments[name] = self._sliced_operand(value, axis, writer, region.cut)
        weight = self._flow.weight_of(node)
        if weight is not None and writer.window.axis == len(piece.shape) - 1 and not region.cut.is_copy:
            self.split_weights.append(weight)
        outputs = tuple(self._sliced_output(view, writer.target, piece) for view in node.outputs)
        sliced = replace(node, arguments=arguments, outputs=outputs, unique_share=region.cut.unique_share)
        if restate := operator_of(node).restates_shape:
            return replace(sliced, arguments=arguments | restate(sliced))
        return sliced

    def _sliced_output(self, view: View | None, target: View, piece: View) -> View | None:
        """Nothing reads a writer's other results. One of the same shape, such as a mask, is kept for training."""
        if view == target:
            return piece
        if view is None or view.shape != target.shape:
            return None
        return new_view(self._flow.buffers, piece.shape, view.dtype, like=piece.strides)

    def _sliced_operand(self, view: View, axis_from_end: int, writer: _Writer, cut: Cut) -> View:
        """Return the slice of an operand that a writer needs for its piece."""
        axis = len(view.shape) + axis_from_end
        if axis < 0 or view.shape[axis] == 1:  # The operand is broadcast along the axis.
            return view
        window, node = writer.window, writer.node
        result_length = writer.target.shape[window.axis]
        if operator_of(node).family == "attention" and view.shape[axis] != result_length:
            # The operand has fewer heads than the queries, so the cut must keep each group with its KV head.
            kv_heads = view.shape[axis]
            if cut.groups is None or cut.units != result_length or cut.groups.units != kv_heads:
                raise RecutError(result_length, kv_heads)
            return self._slice(view, axis, cut.groups, writer.position)
        if view.shape[axis] == result_length:
            view = window.of(view, axis)
        return self._slice(view, axis, replace(cut, blocks=window.blocks), writer.position)


def _check_divides(length: int, cut: Cut) -> None:
    if length % cut.units:
        raise RecutError(gcd(length, cut.units))


def _copy_of_one_part(position: int, node: Node, window: Window) -> _Writer | None:
    """Where a window of a concatenation lies within one of the joined tensors, write it as a copy from that one."""
    start = window.start
    for part in node["tensors"]:
        if len(part.shape) != len(node.output.shape):  # PyTorch lets an empty vector join any tensor.
            continue
        if 0 <= start <= part.shape[window.axis] - window.length * window.blocks and part.dtype == node.output.dtype:
            source = window._replace(start=start).of(part, window.axis)
            copy = replace(node, op="aten.clone", overload="default", arguments={"self": source})
            return _Writer(position, copy, node.output, window, {"self": window.axis - len(part.shape)})
        start -= part.shape[window.axis]
    return None
