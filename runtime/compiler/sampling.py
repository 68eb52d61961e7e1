"""`--sampling device`: the program chooses the most likely token itself, and returns ids in place of logits."""

from msgspec.structs import replace

from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.shard.cut import even_cut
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
    views_in,
)
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note

LOGITS = "logits"
TOKEN_IDS = "token_ids"

_ON_HOST = Note(
    "The logits' copy to the host is timed, but not the sampling there. In one measured server that took 24 ms a "
    "step, at batch 32 with 128,256 logits."
)
_ON_DEVICE = Note("The device chooses the most likely token. Top-k, top-p and temperature would take a little longer.")


def has_logits(graph: Graph) -> bool:
    paths = list(graph.output_tree.tensor_paths())
    return LOGITS in paths and bool(graph.outputs[paths.index(LOGITS)].shape)


def logits_position(graph: Graph) -> int:
    """Return the position of the logits among a graph's outputs."""
    if not has_logits(graph):
        raise InputError(
            f"--sampling device chooses tokens from an output named logits, and {graph.name} has none. Leave it out."
        )
    return list(graph.output_tree.tensor_paths()).index(LOGITS)


def place_sampling(graph: Graph, sampling: str | None) -> Graph:
    """Make the choice of token part of a sharded graph, if it is to run on the device."""
    if sampling is None:
        return graph
    if sampling == "host":
        return graph.noting(_ON_HOST)
    position = logits_position(graph)
    logits = graph.outputs[position]
    buffers = list(graph.buffers)
    ids = new_view(buffers, logits.shape[:-1], "int64")
    nodes = _choice_from_slices(graph, logits, ids, buffers)
    if nodes is None:
        nodes = [Node("aten.argmax", {"self": logits, "dim": -1}, (ids,), module="(sampling)")]
    keys = tuple(TOKEN_IDS if key == LOGITS else key for key in graph.output_tree.keys)
    graph = replace(
        graph,
        buffers=tuple(buffers),
        nodes=(*graph.nodes, *nodes),
        outputs=(*graph.outputs[:position], ids, *graph.outputs[position + 1 :]),
        output_tree=replace(graph.output_tree, keys=keys, type_name="Sampled"),
    )
    return drop_dead_code(graph).noting(_ON_DEVICE)


def _choice_from_slices(graph: Graph, logits: View, ids: View, buffers: list[Buffer]) -> list[Node] | None:
    """Have each rank find the best of its own logits, so that only those are gathered.

    Return None if the logits are not gathered from the ranks.
    """
    slices = _Slices(graph, buffers, vocabulary=logits.shape[-1])
    own_logits = slices.of(logits)
    gather = slices.gather
    if own_logits is None or gather is None:
        return None
    ranks = len(gather["starts"])
    rows = ids.shape
    own_best = new_view(buffers, (*rows, 2), "int32")
    all_best = new_view(buffers, (*rows, 2 * ranks), "int32")
    pairs = even_cut(ranks, ranks).arguments(axis=len(rows), length=2 * ranks)
    steps: list[tuple[str, dict[str, Argument], View]] = [
        ("neuronscope.best_of_slice", {"self": own_logits}, own_best),
        ("neuronscope.all_gather", {"self": own_best, **pairs}, all_best),
        ("neuronscope.best_of_ranks", {"self": all_best, "starts": gather["starts"]}, ids),
    ]
    return [*slices.nodes, *(Node(op, arguments, (result,), module="(sampling)") for op, arguments, result in steps)]


class _Slices:
    """Follows the logits back to their gather, and repeats on a rank's slice what came after it, such as a soft cap."""

    def __init__(self, graph: Graph, buffers: list[Buffer], vocabulary: int) -> None:
        self.nodes: list[Node] = []
        self.gather: Node | None = None
        self._buffers = buffers
        self._vocabulary = vocabulary
        self._writers: dict[int, list[Node]] = {}
        for node in graph.nodes:
            for view in node.written:
                self._writers.setdefault(view.buffer, []).append(node)

    def of(self, view: View) -> View | None:
        """Return a rank's slice of a view whose last axis is the vocabulary, or None if it needs the whole."""
        writers = self._writers.get(view.buffer, [])
        if len(writers) != 1 or not self._has_whole_rows(view) or not self._has_whole_rows(writers[0].output):
            return None
        piece = self._result_of(writers[0])
        if piece is None:
            return None
        size = piece.shape[-1]
        strides = (*(stride // self._vocabulary * size for stride in view.strides[:-1]), piece.strides[-1])
        return View(piece.buffer, (*view.shape[:-1], size), strides, view.dtype, view.offset // self._vocabulary * size)

    def _has_whole_rows(self, view: View) -> bool:
        if view.shape[-1:] != (self._vocabulary,) or view.strides[-1] != 1:
            return False
        return all(step % self._vocabulary == 0 for step in (*view.strides[:-1], view.offset))

    def _result_of(self, node: Node) -> View | None:
        output = node.output
        entry = operator_of(node)
        if output.strides != dense_strides(output.shape):
            return None
        if entry.collective == "all_gather" and node["axis"] == len(output.shape) - 1:
            self.gather = node
            piece: View = node["self"]
            return piece
        axes = entry.axes(node, -1) if entry.axes and len(node.outputs) == 1 else None
        if axes is None or any(axis != -1 for axis in axes.values()):
            return None
        wide = {name: node[name] for name in axes if self._is_wide(node[name])}
        fixed = {name for name, view in wide.items() if self._is_fixed(view)}
        pieces = {name: self.of(view) if isinstance(view, View) else None for name, view in wide.items()}
        if self.gather is None or any(piece is None and name not in fixed for name, piece in pieces.items()):
            return None
        for name in fixed:
            pieces[name] = self._slice_of_weight(wide[name], self.gather)
        result = new_view(self._buffers, (*output.shape[:-1], self.gather["size"]), output.dtype)
        self.nodes.append(replace(node, arguments=node.arguments | pieces, outputs=(result,), unique_share=1.0))
        return result

    def _is_wide(self, argument: Argument) -> bool:
        return any(view.shape[-1:] == (self._vocabulary,) for view in views_in(argument))

    def _is_fixed(self, argument: Argument) -> bool:
        return isinstance(argument, View) and self._buffers[argument.buffer].kind in FIXED_KINDS

    def _slice_of_weight(self, weight: View, gather: Node) -> View:
        fields = inherited(self._buffers, weight.buffer)
        piece = new_view(self._buffers, (*weight.shape[:-1], gather["size"]), weight.dtype, **fields)
        cut = {name: gather[name] for name in ("size", "starts", "counts")}
        self.nodes.append(Node("neuronscope.take", {"self": weight, "axis": len(weight.shape) - 1, **cut}, (piece,)))
        return piece
