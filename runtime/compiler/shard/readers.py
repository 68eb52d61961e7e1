"""Serve the other readers of what an attempt has sliced, so that nothing needs those tensors whole.

- A reader that only leads to a cache is sliced too, so that each rank keeps its own part of a recurrent state.
- A reader that sums the cut axis into something small gives partial sums, as a norm over all heads does.
- A layer over some of the tokens gives partial sums too, as the projection of each stream of joint attention does.
- A reader of a small band that nobody cuts, such as a single KV head, gets a copy that each rank computes.
"""

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.axes import argument_axes
from neuronscope.runtime.compiler.shard.bands import band_of, gaps_between, lies_within, window_of
from neuronscope.runtime.compiler.shard.cut import Cut, copied_cut
from neuronscope.runtime.compiler.shard.flow import Flow
from neuronscope.runtime.compiler.shard.slicer import Region, Slicer
from neuronscope.runtime.compiler.shard.sums import first_factor, is_plain_layer, is_some_rows, path_to_sum
from neuronscope.runtime.ir.graph import Node, View
from neuronscope.runtime.ops import operator_of

MAX_COPIED_SHARE = 1 / 3
"""Every rank may compute this share of a tensor in full. Beyond it, slicing the rest saves too little."""


class Attempt:
    """A slicer, and the sums over the cut axis at which its slices end."""

    def __init__(self, flow: Flow, ranks: int) -> None:
        self._flow = flow
        self._ranks = ranks
        self.slicer = Slicer(flow)
        self.sums: dict[int, tuple[View, Cut]] = {}
        """This maps the position of each sum to a rank's slice of what is summed, and to the cut of that slice."""

    def add_sum(self, position: int, cut: Cut) -> None:
        """Slice the last axis of the operand that the node at `position` sums."""
        view = first_factor(self._flow.nodes[position])
        self.sums[position] = self.slicer.slice(view, len(view.shape) - 1, cut, position), cut

    def shared_buffers(self) -> set[int]:
        """Serve the readers that can be served, and return the sliced buffers that something still needs whole."""
        regions = self.slicer.regions
        visited = 0
        while visited < len(regions):  # Serving a reader may slice more buffers.
            buffers = list(regions)[visited:]
            visited = len(regions)
            for buffer in buffers:
                for position in sorted(self._flow.readers[buffer]):
                    if not self._is_replaced(position) and position not in self._flow.rewritten:
                        self._follow(position, buffer)
        shared = {buffer for buffer in list(regions) if not self._copy_gaps(buffer)}
        self._read_copies()
        still_read = {view.buffer for nodes in self.slicer.nodes.values() for node in nodes for view in node.operands}
        for buffer in regions:
            if buffer in still_read or not all(map(self._is_replaced, self._flow.readers[buffer])):
                shared.add(buffer)
        return shared

    def _is_replaced(self, position: int) -> bool:
        return position in self.sums or bool(self.slicer.nodes.get(position))

    def _follow(self, position: int, buffer: int) -> None:
        flow = self._flow
        node = flow.nodes[position]
        regions = list(self.slicer.regions[buffer])
        if position in flow.leading_to_caches:
            for name, view in zip(node.operand_names, node.operands, strict=True):
                if view.buffer == buffer:
                    for region in regions:
                        self._slice_result(node, name, view, region)
        if self._is_replaced(position):
            return
        view = next(view for view in node.operands if view.buffer == buffer)
        path = path_to_sum(flow, position, view)
        if path is None or self._is_replaced(path[-1]):
            return
        is_own_stream = is_some_rows(flow, view) and is_plain_layer(flow, path[-1])
        if not is_own_stream and not _is_small_sum(flow.nodes[path[-1]]):
            return
        for region in regions:
            window = window_of(view, region.band)
            is_last_axis = window == (len(view.shape) - 1, 0, view.shape[-1], 1)
            if is_last_axis and view.shape[-1] % region.cut.units == 0 and _counts_once(flow, path[-1], region.cut):
                self.add_sum(path[-1], region.cut)
                return

    def _slice_result(self, node: Node, name: str, view: View, region: Region) -> None:
        """Slice a node's result along the axis that follows from the cut axis of one of its operands."""
        window = window_of(view, region.band)
        result = node.output
        layout = self._flow.layouts.get(result.buffer)
        if window is None or layout is None:
            return
        for axis, length in enumerate(result.shape):
            axes = argument_axes(node, axis - len(result.shape)) or {}
            if axes.get(name) == window.axis - len(view.shape) and length == view.shape[window.axis]:
                band = band_of(window.of(result, axis), axis, window.blocks, layout)
                if band is not None:
                    self.slicer.compute(Region(result.buffer, band, region.cut))
                return

    def _copy_gaps(self, buffer: int) -> bool:
        """Have every rank compute the bands of a buffer that are needed but not cut.

        Return False for a cache that is not then covered exactly once. It outlives the call, so all of it is needed.
        """
        flow = self._flow
        regions = self.slicer.regions[buffer]
        is_cache = flow.buffers[buffer].kind == "cache"
        gaps = gaps_between([region.band for region in regions])
        if gaps == []:
            return True
        period = regions[0].band.period
        cut_extent = sum(region.band.extent for region in regions if not region.cut.is_copy)
        if gaps is None or period - cut_extent > MAX_COPIED_SHARE * period:
            return not is_cache
        readers = [self._current_nodes(position) for position in flow.readers[buffer]]
        reads = [view for nodes in readers for node in nodes for view in node.operands if view.buffer == buffer]
        needed = [gap for gap in gaps if is_cache or any(lies_within(view, gap) for view in reads)]
        computed = [self.slicer.compute(Region(buffer, gap, copied_cut(self._ranks))) for gap in needed]
        return all(computed) or not is_cache

    def _current_nodes(self, position: int) -> list[Node]:
        return self.slicer.nodes[position] if self._is_replaced(position) else [self._flow.nodes[position]]

    def _read_copies(self) -> None:
        """Make whatever reads a band that every rank computes read the rank's copy."""
        flow, slicer = self._flow, self.slicer
        copied = [region for regions in slicer.regions.values() for region in regions if region.cut.is_copy]

        def moved(view: View) -> View:
            for region in slicer.regions.get(view.buffer, ()):
                if region.cut.is_copy and lies_within(view, region.band):
                    return slicer.on_piece(view, region)
            return view

        for position in {position for region in copied for position in flow.readers[region.buffer]} - flow.rewritten:
            if not self._is_replaced(position):
                slicer.nodes[position] = [replace(flow.nodes[position], unique_share=1 / self._ranks)]
            slicer.nodes[position] = [node.with_views(moved) for node in slicer.nodes[position]]


def _is_small_sum(node: Node) -> bool:
    """Whether adding up the ranks' results moves clearly less than gathering the operand would."""
    return 2 * node.output.elements <= first_factor(node).elements


def _counts_once(flow: Flow, position: int, cut: Cut) -> bool:
    """Whether the ranks' sums can count each element once. A layer's weight discards padding, but not copies."""
    return sum(cut.counts) == cut.units or not operator_of(flow.nodes[position]).takes_weight
