"""`--sequence-parallel`: between the layers that `--tp` splits, each rank keeps only its own run of the tokens.

An all-reduce becomes a reduce-scatter. Residual sums, dropout and norms work on the rank's tokens, which are gathered
where an operator needs them all (Korthikanti et al., 2022, section 4.2.2).
"""

from math import prod

from msgspec.structs import replace

from neuronscope.runtime.compiler.shard.cut import even_cut
from neuronscope.runtime.compiler.shard.ranks import varying_buffers
from neuronscope.runtime.ir.graph import Argument, Graph, Node, View, dense_strides, mutated_buffers, new_view
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.notes import Note

_TOKEN_WISE_FAMILIES = ("elementwise", "normalization", "reduction", "rounding")


def split_tokens(graph: Graph, ranks: int) -> Graph:
    """Rewrite a sharded forward graph."""
    if ranks == 1:
        return graph.noting(Note.warning("--sequence-parallel has no effect without --tp."))
    splitter = _Splitter(graph, ranks)
    split = splitter.run()
    if splitter.token_wise_nodes:
        return split
    return graph.noting(
        Note.warning(
            f"--sequence-parallel has no effect. It needs a number of tokens that {ranks} ranks divide evenly, and "
            "norms or residual sums that are not done in place."
        )
    )


class _Splitter:
    """Rewrites the nodes in order. Throughout, a split buffer is a dense matrix with one row for each token."""

    def __init__(self, graph: Graph, ranks: int) -> None:
        self._graph = graph
        self._ranks = ranks
        self._buffers = list(graph.buffers)
        self._unsplittable = mutated_buffers(graph.nodes)
        self._varying = varying_buffers(graph)
        self._nodes: list[Node] = []
        self._pieces: dict[int, View] = {}
        """This maps a buffer to the matrix of a rank's own rows of it."""
        self._ungathered: set[int] = set()
        """These buffers exist only as pieces so far."""
        self.token_wise_nodes = 0

    def run(self) -> Graph:
        for node in self._graph.nodes:
            if self._is_sum_over_tokens(node):
                rows = _as_matrix(node["self"])
                self._emit("neuronscope.scatter_tokens", {"self": rows}, self._new_piece(node.output), node)
            elif self._is_token_wise(node):
                self._nodes.append(self._on_own_tokens(node))
                self.token_wise_nodes += 1
            else:
                self._gather(node.operands, node)
                self._nodes.append(node)
        self._gather(self._graph.outputs, self._graph.nodes[-1])
        return replace(self._graph, buffers=tuple(self._buffers), nodes=tuple(self._nodes))

    def _is_sum_over_tokens(self, node: Node) -> bool:
        if operator_of(node).collective != "all_reduce" or len(node.output.shape) < 2 or node.output.shape[-1] == 1:
            return False
        tokens = _tokens(node.output)
        return tokens % self._ranks == 0 and self._has_rows(node.output, tokens) and _is_dense(node["self"])

    def _has_rows(self, view: View, tokens: int) -> bool:
        """Whether a view is all of its buffer, with a row for each token."""
        if view.buffer in self._unsplittable or view.elements != self._buffers[view.buffer].elements:
            return False
        piece = self._pieces.get(view.buffer)
        if piece and piece.shape[0] * self._ranks != tokens:
            return False
        return len(view.shape) >= 2 and _tokens(view) == tokens and _is_dense(view)

    def _is_token_wise(self, node: Node) -> bool:
        """Whether a node reads a piece, and computes each token's row from that token's rows alone."""
        entry = operator_of(node)
        if node.is_executor_only or node.mutates or entry.axes is None:
            return False
        if entry.family not in _TOKEN_WISE_FAMILIES and not entry.keeps_values:
            return False
        if not any(view.buffer in self._pieces for view in node.operands):
            return False
        tokens = _tokens(node.output)
        if tokens % self._ranks or not all(self._has_rows(view, tokens) for view in node.written):
            return False
        for view in node.operands:
            if view.buffer in self._varying:
                return False
            is_own_rows = self._has_rows(view, tokens) and view.shape[:-1] == node.output.shape[:-1]
            if not is_own_rows and (_tokens(view) > 1 or view.buffer in self._pieces):
                return False
        return all(entry.axes(node, axis) is not None for axis in range(-len(node.output.shape), -1))

    def _on_own_tokens(self, node: Node) -> Node:
        for view in node.operands:
            if _tokens(view) > 1 and view.buffer not in self._pieces:
                self._take(view, node)
        for view in node.written:
            self._new_piece(view)

        def own_rows(view: View) -> View:
            if view.buffer not in self._pieces:
                return view
            piece = self._pieces[view.buffer]
            shape = (1,) * (len(view.shape) - 2) + piece.shape  # The rank of the tensor stays, so that `dim` holds.
            return replace(piece, shape=shape, strides=dense_strides(shape))

        return replace(node.with_views(own_rows), unique_share=1.0)

    def _new_piece(self, view: View) -> View:
        piece = new_view(self._buffers, (_tokens(view) // self._ranks, view.shape[-1]), view.dtype)
        self._pieces[view.buffer] = piece
        self._ungathered.add(view.buffer)
        return piece

    def _take(self, view: View, reader: Node) -> None:
        """Give each rank its own rows of a tensor that all of them have whole."""
        where = even_cut(self._ranks, self._ranks).arguments(0, _tokens(view))
        self._emit("neuronscope.take", {"self": _as_matrix(view), **where}, self._new_piece(view), reader)
        self._ungathered.remove(view.buffer)

    def _gather(self, views: tuple[View, ...], reader: Node) -> None:
        for view in views:
            if view.buffer in self._ungathered:
                self._ungathered.remove(view.buffer)
                piece = self._pieces[view.buffer]
                shape = (piece.shape[0] * self._ranks, piece.shape[1])
                whole = View(view.buffer, shape, dense_strides(shape), piece.dtype)
                self._emit("neuronscope.gather_tokens", {"self": piece}, whole, reader)

    def _emit(self, op: str, arguments: dict[str, Argument], output: View, owner: Node) -> None:
        self._nodes.append(Node(op, arguments, (output,), module=owner.module, source=owner.source))


def _tokens(view: View) -> int:
    return prod(view.shape[:-1])


def _is_dense(view: View) -> bool:
    return view.strides == dense_strides(view.shape)


def _as_matrix(view: View) -> View:
    shape = (_tokens(view), view.shape[-1])
    return replace(view, shape=shape, strides=dense_strides(shape))
