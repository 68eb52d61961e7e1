"""Pad the experts' matmuls to shapes that do not depend on the routing, as a Neuron core needs.

The rules are those of AWS's expert layers (moe-arch-deep-dive.rst in the Neuron documentation, and expert_mlps_v2.py
in aws-neuron/neuronx-distributed at fbac349). Padding changes no value, so the executor ignores it.
"""

from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Blocks, Copies, Graph, Node, View
from neuronscope.runtime.ops import model_flops, operator_of, work_of
from neuronscope.runtime.ops.matmul import routes_rows
from neuronscope.runtime.ops.work import ceil_div
from neuronscope.traces.notes import Note
from neuronscope.traces.units import format_share, plural

BLOCK_ROWS = 512
"""A prefill with at least this many choices is computed in blocks of this many tokens."""

_EVEN_ROUTING = Note("Tokens are assumed to spread evenly over the experts. Uneven routing reads fewer weights.")
_UNCONFIRMED_PREFILL = Note.warning(
    "Prefill of experts rests on four measured servers, from which the rate of routing rows to blocks is inferred. "
    "No other measurement confirms it."
)


class _Layer(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    """One core holds this many experts."""


def shape_experts(graph: Graph, copies: Copies, *, is_static: bool) -> Graph:
    """Give each expert matmul its static shape if the core needs that, and say what is assumed."""
    if not any(operator_of(node).routes_to_experts for node in graph.nodes):
        return graph
    workload = graph.workload
    if not is_static or workload.phase == "train":
        return graph.noting(_EVEN_ROUTING)

    is_decode = workload.phase == "decode" or workload.seq == 1
    makers = {view.buffer: node for node in graph.nodes for view in node.outputs if view}
    tokens_by_routing: dict[View, int] = {}
    last_by_routing = {node["offs"]: node for node in graph.nodes if routes_rows(node)}
    nodes = []
    causes = []
    for node in graph.nodes:
        if routes_rows(node) and node.output.elements:
            is_first = node["offs"] not in tokens_by_routing
            # The first matmul of a layer tells the tokens for all that share its routing.
            tokens = tokens_by_routing.setdefault(node["offs"], _count_tokens(node, makers))
            layer = _Layer(tokens, node["self"].shape[0] // tokens, node["mat2"].shape[0])
            blocks, cause = _blocks_of(layer, is_decode=is_decode)
            if blocks.is_chosen and not is_decode:
                blocks = replace(blocks, gathers=is_first, scatters=node is last_by_routing[node["offs"]])
            node = _padded(node, blocks)
            causes.append(cause)
        nodes.append(node)
    padded = replace(graph, nodes=tuple(nodes))
    padded = padded.noting(_padding_note(graph, padded, causes, copies) if causes else _EVEN_ROUTING)
    return padded if is_decode else padded.noting(_UNCONFIRMED_PREFILL)


def _count_tokens(matmul: Node, makers: dict[int, Node]) -> int:
    """Count the rows of the tensor from which a matmul's rows were gathered. Without a gather, each row is a token."""
    view: View = matmul["self"]
    rows = view.shape[0]
    while (maker := makers.get(view.buffer)) and maker.operands:
        entry = operator_of(maker)
        if entry.family not in ("elementwise", "rounding", "movement"):
            break
        # Beside the rows themselves, an operator may read indices, or a weight for each row.
        sources = [operand for operand in maker.operands if operand.dtype != "int64"]
        view = max(sources or maker.operands, key=lambda operand: operand.distinct_elements)
        if entry.family == "movement" and not entry.takes_slice and entry.axes is None:
            tokens = view.distinct_elements // maker.output.shape[-1]
            return tokens if tokens and rows % tokens == 0 else rows
    return rows


def _blocks_of(layer: _Layer, *, is_decode: bool) -> tuple[Blocks, str]:
    """Return what a core computes, with words for it.

    Under `--ep`, all of a token's choices may fall on one core, so each has room for as many as it holds experts.
    """
    tokens, top_k, experts = layer
    choices = tokens * top_k
    if is_decode and choices < experts:
        return Blocks(choices, 1, is_chosen=True), f"loads an expert for each of the {plural(choices, 'choice')}"
    if is_decode or choices < BLOCK_ROWS or experts <= top_k:
        cause = f"applies the {plural(experts, 'expert')} that it holds to every token"
        return Blocks(experts, tokens, is_chosen=False), cause
    count = ceil_div(choices, BLOCK_ROWS) + experts - 1
    cause = f"pads {choices:,} choices to {count:,} blocks of {BLOCK_ROWS} tokens"
    return Blocks(count, BLOCK_ROWS, is_chosen=True), cause


def _padded(node: Node, blocks: Blocks) -> Node:
    padded = replace(node, blocks=blocks)
    useful_share = work_of(node).model_flops / max(work_of(padded).model_flops, 1)
    return replace(padded, unique_share=node.unique_share * useful_share)


def _padding_note(graph: Graph, padded: Graph, causes: list[str], copies: Copies) -> Note:
    text = f"Neuron needs static shapes, so in a layer of experts each core {' or '.join(dict.fromkeys(causes))}."
    wasted_share = 1 - model_flops(graph, copies) / max(model_flops(padded, copies), 1)
    if wasted_share > 0:
        text += f" That wastes {format_share(wasted_share)} of the matmul arithmetic, and is not in the model's FLOPs."
    return Note(text)
