"""Compute matmuls and attention one token at a time.

The CPU's kernels add up in an order that depends on how many tokens they are given. In 16 bits that is enough to
change which logit is largest, so that a pass that checks guesses would not give greedy decoding's tokens.
"""

from typing import Any

import torch

from neuronscope.runtime.executor.kernels import run_as_eager, widen
from neuronscope.runtime.fences.pytorch import map_tensors
from neuronscope.runtime.ops import operator_named


def run_by_rows(func: Any, op: str, named: dict[str, Any]) -> Any:
    """Call an operator as `run_as_eager` does, but so that no token's result depends on the number of tokens."""
    entry = operator_named(op)
    if op == "aten.scaled_dot_product_attention" and named.get("attn_mask") is not None:
        queries = named["query"].shape[-2]
        return torch.cat([_attend(func, named, row) for row in range(queries)], -2)
    if entry.multiplies_batches and _right_factor(op, named).dim() > 2:
        # This is attention that is written out. In FP64, the order of a sum cannot reach the 16 bits that are kept.
        return func(**map_tensors(torch.Tensor, torch.Tensor.double, named))
    if entry.takes_weight and not entry.routes_to_experts and _right_factor(op, named).dim() == 2:
        has_bias_for_each_row = op == "aten.addmm" and named["self"].dim() > 1
        if not has_bias_for_each_row:
            return _multiply_each_row(func, op, named)
    return run_as_eager(func, op, named)


def _right_factor(op: str, named: dict[str, Any]) -> Any:
    right_name = operator_named(op).factors[1]
    return named[right_name]


def _multiply_each_row(func: Any, op: str, named: dict[str, Any]) -> torch.Tensor:
    if op != "aten.linear":
        named = map_tensors(torch.Tensor, widen, named)
    left_name = operator_named(op).factors[0]
    left = named[left_name]
    rows = left.reshape(-1, 1, left.shape[-1])
    results = [func(**named | {left_name: row.clone()}) for row in rows]
    return torch.cat(results).reshape(*left.shape[:-1], -1)


def _attend(func: Any, named: dict[str, Any], row: int) -> Any:
    """Compute one query's attention over only the keys that it sees, wherever in the cache they lie."""
    mask = named["attn_mask"]
    mask = mask.narrow(-2, min(row, mask.shape[-2] - 1), 1)
    is_boolean = mask.dtype == torch.bool
    hidden = ~mask if is_boolean else mask <= torch.finfo(mask.dtype).min / 2
    seen_keys = (~hidden).flatten(0, -2).any(0).nonzero()[:, 0]
    mask = mask[..., seen_keys]
    mask_has_no_effect = bool(mask.all()) if is_boolean else not mask.any()
    for_this_row = {
        "query": named["query"][..., row : row + 1, :].contiguous(),
        "key": named["key"][..., seen_keys, :],
        "value": named["value"][..., seen_keys, :],
        "attn_mask": None if mask_has_no_effect else mask,
    }
    return func(**named | for_this_row)
