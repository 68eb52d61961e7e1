"""The data flow of the unsharded graph, and what the sharding pass has settled so far."""

from collections import defaultdict
from functools import cached_property

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.cut import Cut, resized, unmerged
from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Graph, Node, View, inherited, new_view
from neuronscope.runtime.ops import operator_of


class Flow:
    """Which nodes write and read each buffer. A node is named by its position in the unsharded graph."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.nodes
        self.buffers = list(graph.buffers)
        self.writers: dict[int, list[int]] = defaultdict(list)
        self.readers: dict[int, set[int]] = defaultdict(set)
        self.layouts = {view.buffer: view for view in graph.inputs if graph.buffers[view.buffer].kind == "cache"}
        """This maps each buffer that could be sliced to the view in which it was made or passed in."""
        self.input_caches = set(self.layouts)
        for index, node in enumerate(graph.nodes):
            for view in node.operands:
                self.readers[view.buffer].add(index)
            for view in node.written:
                self.writers[view.buffer].append(index)
            if node.outputs and node.outputs[0]:
                self.layouts[node.outputs[0].buffer] = node.outputs[0]
        self.whole = {view.buffer for view in graph.outputs if graph.buffers[view.buffer].kind != "cache"}
        """Every rank needs these buffers in full."""
        self.rewritten: set[int] = set()
        """The nodes at these positions have been replaced, and must not be replaced again."""
        self.weight_nodes: list[Node] = []
        """These nodes take each rank's slices of the weights. They are folded into constants later."""
        self._weight_pieces: dict[tuple[View, int, Cut, bool], View] = {}

    @cached_property
    def leading_to_caches(self) -> set[int]:
        """Return the nodes whose results are used only to update caches."""
        found: set[int] = set()
        for position in reversed(range(len(self.nodes))):
            written = [view.buffer for view in self.nodes[position].written]
            activations = [buffer for buffer in written if self.buffers[buffer].kind != "cache"]
            readers = {reader for buffer in activations for reader in self.readers[buffer] if reader > position}
            if written and readers <= found and (readers or not activations):
                found.add(position)
        return found

    def only_consumer(self, buffer: int) -> int | None:
        """Return the position of a buffer's only reader, not counting those that update it in place."""
        consumers = self.readers[buffer].difference(self.writers[buffer])
        return consumers.pop() if len(consumers) == 1 else None

    def weight_of(self, node: Node) -> View | None:
        """Return the right factor of a matmul, if that is a matrix known before the call."""
        entry = operator_of(node)
        if not entry.takes_weight:
            return None
        weight: View = node[entry.factors[1]]
        if self.buffers[weight.buffer].kind not in FIXED_KINDS or len(weight.shape) < 2:
            return None
        return weight

    def take(
        self, view: View, axis: int, cut: Cut, reader: Node, *, zero_padding: bool = False
    ) -> tuple[View, list[Node]]:
        """Return a rank's slice of a tensor that it has in full, and the nodes that must run before `reader`.

        A weight needs no such node, because it is sliced once for all its readers, in `weight_nodes`.
        """
        if cut.blocks > 1:
            blocks = unmerged(view, axis, cut.blocks)
            piece, nodes = self.take(blocks, axis + 1, replace(cut, blocks=1), reader, zero_padding=zero_padding)
            shape = resized(view, axis, cut.local_length(view.shape[axis])).shape
            stride = piece.strides[axis + 1] or piece.strides[axis]
            strides = (*piece.strides[:axis], stride, *piece.strides[axis + 2 :])
            return replace(piece, shape=shape, strides=strides), nodes
        key = view, axis, cut, zero_padding
        if key in self._weight_pieces:
            return self._weight_pieces[key], []
        source = _without_other_broadcasts(view, axis)
        length = cut.local_length(view.shape[axis])
        fields = inherited(self.buffers, view.buffer)
        copy = new_view(self.buffers, resized(source, axis, length).shape, view.dtype, like=view.strides, **fields)
        arguments: dict[str, Argument] = {
            "self": source,
            **cut.arguments(axis, view.shape[axis]),
            "zero_padding": zero_padding,
        }
        node = Node("neuronscope.take", arguments, (copy,), module=reader.module, source=reader.source)
        piece = replace(copy, shape=resized(view, axis, length).shape)  # This broadcasts the other axes again.
        if self.buffers[view.buffer].kind not in FIXED_KINDS:
            return piece, [node]
        self._weight_pieces[key] = piece
        self.weight_nodes.append(node)
        return piece, []


def _without_other_broadcasts(view: View, kept_axis: int) -> View:
    """Shrink each broadcast axis but one to length 1, so that its values are copied only once."""
    shape = list(view.shape)
    for axis, stride in enumerate(view.strides):
        if stride == 0 and axis != kept_axis:
            shape[axis] = 1
    return replace(view, shape=tuple(shape))
