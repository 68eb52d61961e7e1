"""Compute products and attention one token at a time.

The CPU's kernels add up in an order that depends on how many tokens they are given. In 16 bits that is enough to
change which logit is largest, so that a pass that checks guesses would not give greedy decoding's tokens.
"""

from typing import Any

import torch

from neuronscope.runtime.executor.kernels import run_as_eager, widen
from neuronscope.runtime.fences.pytorch import map_tensors
from neuronscope.runtime.ops.matmul import FACTORS

_WITH_WEIGHTS = ("aten.linear", "aten.addmm", "aten.mm", "aten.matmul")


def run_by_rows(func: Any, op: str, named: dict[str, Any]) -> Any:
    if op == "aten.scaled_dot_product_attention" and named.get("attn_mask") is not None:
        return torch.cat([_attend(func, named, row) for row in range(named["query"].shape[-2])], -2)
    if op in ("aten.bmm", "aten.baddbmm", "aten.matmul") and named[FACTORS[op][1]].dim() > 2:
        # Attention that is written out. In FP64, the order of a sum cannot reach the 16 bits that are kept.
        return func(**map_tensors(torch.Tensor, torch.Tensor.double, named))
    if op not in _WITH_WEIGHTS or named[FACTORS[op][1]].dim() != 2 or (op == "aten.addmm" and named["self"].dim() > 1):
        return run_as_eager(func, op, named)
    named, name = named if op == "aten.linear" else map_tensors(torch.Tensor, widen, named), FACTORS[op][0]
    rows = named[name].reshape(-1, 1, named[name].shape[-1])
    return torch.cat([func(**named | {name: row.clone()}) for row in rows]).reshape(*named[name].shape[:-1], -1)


def _attend(func: Any, named: dict[str, Any], row: int) -> Any:
    """Over the keys that this query sees, wherever in the cache they lie."""
    mask = named["attn_mask"]
    mask = mask.narrow(-2, min(row, mask.shape[-2] - 1), 1)
    hidden = ~mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min / 2
    seen = (~hidden).flatten(0, -2).any(0).nonzero()[:, 0]
    mask = mask[..., seen]
    is_plain = bool(mask.all()) if mask.dtype == torch.bool else not mask.any()
    parts = {name: named[name][..., seen, :] for name in ("key", "value")}
    query = named["query"][..., row : row + 1, :].contiguous()
    return func(**named | parts | {"query": query, "attn_mask": None if is_plain else mask})
