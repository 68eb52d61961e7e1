"""Build the operators that compute one rank's slice of a tensor, by following it back to where it came from."""

from collections import defaultdict
from math import gcd

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.axes import argument_axes
from neuronscope.runtime.compiler.shard.cut import Cut, Window, locate, rebased, resized
from neuronscope.runtime.ir.graph import (
    FIXED_KINDS,
    Argument,
    Buffer,
    Graph,
    Node,
    View,
    dense_strides,
    inherited,
    new_view,
)
from neuronscope.runtime.ops import operator_of

MAX_DEPTH = 80
"""Operators to follow back. A transformer block needs under 30; an unrolled scan would exhaust Python's stack."""


class RecutError(Exception):
    """The cut splits something that must stay whole, such as a head. Try again with these units."""

    def __init__(self, units: int, groups: int | None = None) -> None:
        self.units, self.groups = units, groups


class Flow:
    """Who writes and reads each buffer of the unsharded graph, and what the pass has settled so far."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.buffers = graph.nodes, list(graph.buffers)
        self.writers: dict[int, list[int]] = defaultdict(list)
        self.readers: dict[int, set[int]] = defaultdict(set)
        self.layouts = {view.buffer: view for view in graph.inputs if graph.buffers[view.buffer].kind == "cache"}
        self.inputs = set(self.layouts)
        for index, node in enumerate(graph.nodes):
            for view in node.operands:
                self.readers[view.buffer].add(index)
            for view in node.written:
                self.writers[view.buffer].append(index)
            self.layouts |= {view.buffer: view for view in node.outputs[:1] if view}
        self.whole = {view.buffer for view in graph.outputs if graph.buffers[view.buffer].kind != "cache"}
        """Buffers that every rank needs in full."""
        self.weight_pieces: dict[tuple[View, int, Cut, bool], View] = {}
        self.weight_nodes: list[Node] = []

    def weight_of(self, node: Node) -> View | None:
        """The right argument of a product, if it is a matrix known before the call."""
        weight: View | None = node[operator_of(node).factors[1]] if operator_of(node).takes_weight else None
        is_fixed = weight is not None and self.buffers[weight.buffer].kind in FIXED_KINDS
        return weight if weight is not None and is_fixed and len(weight.shape) > 1 else None

    def take(
        self, view: View, axis: int, cut: Cut, reader: Node, *, zero_padding: bool = False
    ) -> tuple[View, list[Node]]:
        """A rank's slice of a tensor that it has in full, with the operator that copies it unless it is a weight's."""
        key, source = (view, axis, cut, zero_padding), self.buffers[view.buffer]
        if key in self.weight_pieces:
            return self.weight_pieces[key], []
        lengths = zip(view.shape, view.strides, strict=True)  # A broadcast axis is copied once.
        compact = replace(
            view, shape=tuple(size if stride or at == axis else 1 for at, (size, stride) in enumerate(lengths))
        )
        length = cut.local_length(view.shape[axis])
        fields = inherited(self.buffers, view.buffer)
        piece = new_view(self.buffers, resized(compact, axis, length).shape, view.dtype, like=view.strides, **fields)
        arguments: dict[str, Argument] = {
            "self": compact,
            **cut.arguments(axis, view.shape[axis]),
            "zero_padding": zero_padding,
        }
        node = Node("neuronscope.take", arguments, (piece,), module=reader.module, source=reader.source)
        piece = replace(piece, shape=resized(view, axis, length).shape)
        if source.kind not in FIXED_KINDS:
            return piece, [node]
        self.weight_pieces[key] = piece
        self.weight_nodes.append(node)
        return piece, []


class Slicer:
    """One attempt. It changes nothing that counts until the pass accepts its `nodes`."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._depth = 0
        self.pieces: dict[tuple[int, Window, Cut], View] = {}
        self.nodes: dict[int, list[Node]] = defaultdict(list)
        """What replaces the operator at each position."""
        self.split_weights: list[View] = []

    def slice(self, view: View, axis: int, cut: Cut, reader: int) -> View:
        flow, length = self._flow, view.shape[axis]
        if length % cut.units:
            raise RecutError(gcd(length, cut.units))
        if view.strides[axis] == 0:
            return resized(view, axis, cut.local_length(length))
        layout = flow.layouts.get(view.buffer)
        if layout is not None and view.buffer not in flow.whole and self._depth < MAX_DEPTH:
            window = locate(view, axis, layout)
            if window is not None and (piece := self._piece(layout, window, cut)) is not None:
                return rebased(view, axis, cut.local_length(length), layout, window, piece)
        piece, nodes = flow.take(view, axis, cut, flow.nodes[reader])
        self.nodes[reader] += nodes
        return piece

    def _piece(self, layout: View, window: Window, cut: Cut) -> View | None:
        key = layout.buffer, window, cut
        if key in self.pieces:
            return self.pieces[key]
        flow, from_end = self._flow, window.axis - len(layout.shape)
        writers = {index: flow.nodes[index] for index in flow.writers[layout.buffer]}
        axes = {index: argument_axes(node, from_end) for index, node in writers.items()}
        is_cache = flow.buffers[layout.buffer].kind == "cache"
        if any(axes[index] is None or not _writes_simply(node, layout, flow) for index, node in writers.items()) or (
            is_cache
            and (
                window.length != layout.shape[window.axis] or any(buffer == layout.buffer for buffer, *_ in self.pieces)
            )
        ):
            return None
        if window.length % cut.units:
            raise RecutError(gcd(window.length, cut.units))
        shape = resized(layout, window.axis, cut.local_length(window.length)).shape
        source = flow.buffers[layout.buffer]
        flow.buffers.append(
            Buffer(
                source.kind,
                layout.elements // layout.shape[window.axis] * shape[window.axis],
                layout.dtype,
                source.name,
            )
        )
        piece = self.pieces[key] = View(
            len(flow.buffers) - 1, shape, dense_strides(shape, layout.strides), layout.dtype
        )
        self._depth += 1
        for index, node in writers.items():
            made = self._writer(index, node, axes[index] or {}, window, cut, layout, piece)
            self.nodes[index].append(made)
        self._depth -= 1
        return piece

    def _writer(
        self, index: int, node: Node, axes: dict[str, int], window: Window, cut: Cut, layout: View, piece: View
    ) -> Node:
        from_end, whole_length = window.axis - len(layout.shape), layout.shape[window.axis]

        def sliced(view: View, axis: int) -> View:
            if len(view.shape) < -axis or view.shape[axis] == 1:
                return view
            axis += len(view.shape)
            if operator_of(node).family == "attention" and view.shape[axis] != whole_length:
                if cut.groups is None or (cut.units, cut.groups.units) != (whole_length, view.shape[axis]):
                    raise RecutError(whole_length, view.shape[axis])
                return self.slice(view, axis, cut.groups, index)
            return self.slice(resized(view, axis, window.length, window.start), axis, cut, index)

        arguments = dict(node.arguments)
        for name, axis in axes.items():
            value = node[name]
            if name in node.mutates:
                arguments[name] = piece
            else:
                arguments[name] = (
                    tuple(sliced(item, axis) for item in value) if isinstance(value, tuple) else sliced(value, axis)
                )
        weight = self._flow.weight_of(node)
        if weight is not None and from_end == -1:
            self.split_weights.append(weight)
        outputs = tuple(piece if view == layout else None for view in node.outputs)
        return replace(node, arguments=arguments, outputs=outputs, unique_share=cut.unique_share)

    def shared_buffers(self, anchor: int) -> set[int]:
        """Sliced buffers that something still needs whole, so that slicing them would only repeat work."""
        flow = self._flow
        replaced = {anchor, *(index for buffer, *_ in self.pieces for index in flow.writers[buffer])}
        still_read = {view.buffer for nodes in self.nodes.values() for node in nodes for view in node.operands}
        return {buffer for buffer, *_ in self.pieces if buffer in still_read or not flow.readers[buffer] <= replaced}


def _writes_simply(node: Node, layout: View, flow: Flow) -> bool:
    """It writes the buffer in the shape in which it was made, and nothing else that is needed."""
    return all(view == layout or not (flow.readers[view.buffer] or view.buffer in flow.whole) for view in node.written)
