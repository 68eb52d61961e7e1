"""Compute cross-entropy on each rank's slice of the vocabulary, so that the logits are never gathered.

Ranks exchange two numbers for each token, as in Megatron-LM (Shoeybi et al., 2019, section 3).
"""

from collections import Counter

from msgspec.structs import replace

from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.shard.cut import even_cut
from neuronscope.runtime.ir.graph import Argument, Buffer, Graph, Node, View, dense_strides, mutated_buffers, new_view
from neuronscope.runtime.ops import operator_of

_STATISTICS_EACH = 2
"""A rank gives each token the log of its sum of exponentials, and the target's logit if that is in its slice."""


def split_loss(graph: Graph, ranks: int) -> Graph:
    """Rewrite each cross-entropy whose logits are gathered for it alone."""
    if ranks == 1:
        return graph
    writers = {view.buffer: node for node in graph.nodes for view in node.written}
    reads = Counter(view.buffer for node in graph.nodes for view in node.operands)
    reads.update(view.buffer for view in graph.delivered)
    reads.update(mutated_buffers(graph.nodes))
    private_writers = {buffer: node for buffer, node in writers.items() if reads[buffer] == 1}

    buffers = list(graph.buffers)
    nodes = []
    for node in graph.nodes:
        gather = None
        if operator_of(node).picks_targets and not node.get("weight") and not _reads_total_weight(node, reads):
            gather = _gather_of_logits(node, private_writers, buffers)
        nodes += _loss_from_slices(node, gather, buffers, ranks) if gather else [node]
    return drop_dead_code(replace(graph, buffers=tuple(buffers), nodes=tuple(nodes)))


def _reads_total_weight(loss: Node, reads: Counter[int]) -> bool:
    return any(reads[view.buffer] for view in loss.written[1:])


def _gather_of_logits(loss: Node, writers: dict[int, Node], buffers: list[Buffer]) -> Node | None:
    """Follow a loss back through its log-softmax and any casts, to the collective that gathers the logits."""
    view = loss["self"]
    if len(view.shape) != 2:
        return None
    classes = view.shape[-1]

    def is_all_rows(rows: View) -> bool:
        is_dense = rows.strides == dense_strides(rows.shape) and rows.elements == buffers[rows.buffer].elements
        return is_dense and rows.shape[-1:] == (classes,)

    has_softmax = False
    while view.buffer in writers and is_all_rows(view):
        node = writers[view.buffer]
        entry = operator_of(node)
        if not is_all_rows(node.output) or node.frozen:
            return None
        last_axis = len(node.output.shape) - 1
        if entry.collective == "all_gather":
            return node if has_softmax and node["axis"] == last_axis else None
        if entry.gives_log_probabilities and not has_softmax and node["dim"] in (-1, last_axis):
            has_softmax = True
        elif not entry.keeps_values:
            return None
        view = node["self"]
    return None


def _loss_from_slices(loss: Node, gather: Node, buffers: list[Buffer], ranks: int) -> list[Node]:
    tokens = loss["self"].shape[0]
    shape = (tokens, gather["size"])
    logits = replace(gather["self"], shape=shape, strides=dense_strides(shape))
    own = new_view(buffers, (tokens, _STATISTICS_EACH), "fp32")
    gathered = new_view(buffers, (tokens, _STATISTICS_EACH * ranks), "fp32")
    where = even_cut(ranks, ranks).arguments(1, _STATISTICS_EACH * ranks)
    target = {"target": loss["target"]}
    own_classes = {"starts": gather["starts"], "counts": gather["counts"]}
    settings = {"reduction": loss["reduction"], "ignore_index": loss["ignore_index"]}

    def step(op: str, arguments: dict[str, Argument], output: View) -> Node:
        return Node(op, arguments, (output,), module=loss.module, source=loss.source)

    return [
        step("neuronscope.logit_statistics", {"self": logits, **target, **own_classes}, own),
        step("neuronscope.all_gather", {"self": own, **where}, gathered),
        step("neuronscope.loss_of_ranks", {"self": gathered, **target, **settings}, loss.output),
    ]
