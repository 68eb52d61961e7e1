"""Flexible attention: fused attention that applies formulas to its scores, and skips the blocks that a mask hides.

`score_mod` and `mask_mod` are formulas (`ir/score_formula.py`) over `score_values` and `mask_values`. `heads` numbers
the query heads, so that a rank knows which are its own. Of all blocks of scores, `visited_share` are computed, and
`masked_share` are partly hidden and so need `mask_mod`. They cover `key_share` of the keys.
"""

from math import ceil, prod

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import Node
from neuronscope.runtime.ir.score_formula import LOOKUP, POSITIONS, SCORE, read_formula
from neuronscope.runtime.ops.attention import ATTENTION, attention_work
from neuronscope.runtime.ops.axes import Axes
from neuronscope.runtime.ops.pointwise import function_work
from neuronscope.runtime.ops.registry import declare, operator_named
from neuronscope.runtime.ops.work import ElementPass, PassKind, Work

FLEX_ATTENTION = "neuronscope.flex_attention"


def flex_attention_work(node: Node) -> Work:
    """Count attention in which each query meets only the keys of its visited blocks."""
    visited_share = node.get("visited_share", 1)
    keys = node["key"].shape[-2]
    work = attention_work(node, keys_each=ceil(keys * visited_share))
    scoring, *rest = work.steps
    passes = _formula_passes(node, "score_mod", visited_share)
    reads = {name: ceil(node[name].distinct_elements * node.get("key_share", 1)) for name in ("key", "value")}
    # A table is read only where it is looked up, and so a bias only for the visited blocks of a rank's own heads.
    reads["score_values"] = max((step.elements for step in passes if step.kind == "copy"), default=1)
    if node.get("mask_mod"):
        masked_share = node.get("masked_share", 1)
        masked_scores = ceil(prod(node["query"].shape[:-1]) * keys * masked_share)
        passes += _formula_passes(node, "mask_mod", masked_share)
        passes.append(ElementPass("add", masked_scores, node["query"].dtype))
    return replace(work, steps=(scoring, *(step for step in passes if step.elements), *rest), reads=reads)


def _formula_passes(node: Node, name: str, share: float) -> list[ElementPass]:
    """Count each step once for each combination of the positions that it depends on."""
    if not node.get(name):
        return []
    lengths = dict(zip(POSITIONS, (*node["query"].shape[:-1], node["key"].shape[-2]), strict=True))
    depends_on = {position: {position} for position in POSITIONS} | {SCORE: set(POSITIONS)}
    passes = []
    for step in read_formula(node[name])[0]:
        operands = [depends_on.get(operand, set()) for operand in step.operands]
        positions = depends_on[step.result] = set().union(*operands)
        elements = prod(lengths[position] for position in positions)
        if {"query", "key"} <= positions:
            elements = ceil(elements * share)
        kind = _pass_kind(step.function, full_operands=sum("key" in operand for operand in operands))
        passes.append(ElementPass(kind, elements, node["query"].dtype))
    return passes


def _pass_kind(function: str, full_operands: int) -> PassKind:
    if function == LOOKUP:
        return "copy"
    if full_operands > 1:
        return "add"
    entry = operator_named(f"aten.{function.partition('.')[0]}", is_pointwise=True)
    return "function" if entry.work is function_work else "scale"


def _head_axes(node: Node, axis: int) -> Axes | None:
    """The tensors that the formulas read stay whole, and each rank looks up its own heads in them."""
    return dict.fromkeys(("query", "key", "value", "heads"), axis) if axis == -3 else None


declare(FLEX_ATTENTION, ATTENTION, work=flex_attention_work, axes=_head_axes, modifies_scores=True)
