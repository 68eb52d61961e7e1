"""How flexible attention computes on the host."""

import math
from typing import Any

import torch

from neuronscope.runtime.fences.pytorch import OpInfo, find_operator, op_info
from neuronscope.runtime.ir.score_formula import LOOKUP, POSITIONS, SCORE, read_formula, value_name
from neuronscope.runtime.ops import operator_named


def is_formula_operator(info: OpInfo) -> bool:
    """Whether a formula may use an operator. It must compute each element by itself, and change nothing."""
    is_elementwise = operator_named(info.name, "pointwise" in info.tags).family == "elementwise"
    is_pure = not info.mutates and "nondeterministic_seeded" not in info.tags
    return (is_elementwise or info.name == "aten._to_copy") and is_pure


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    heads: torch.Tensor,
    scale: float,
    score_mod: str | None,
    score_values: list[Any],
    mask_mod: str | None,
    mask_values: list[Any],
    **_shares: float | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the result, and each row's log-sum-exp and largest score. As in PyTorch, those two are in base 2."""
    dtype = torch.promote_types(query.dtype, torch.float32)
    group_size = query.shape[1] // key.shape[1]
    key, value = (tensor.to(dtype).repeat_interleave(group_size, dim=1) for tensor in (key, value))
    scores = query.to(dtype) @ key.mT * scale
    samples, _, queries, keys = scores.shape
    indices = torch.arange(samples).view(-1, 1, 1, 1), heads, torch.arange(queries).view(-1, 1), torch.arange(keys)
    positions = dict(zip(POSITIONS, indices, strict=True))
    if score_mod:
        scores = _evaluate(score_mod, positions | {SCORE: scores}, score_values).to(dtype).expand(scores.shape)
    if mask_mod:
        scores = torch.where(_evaluate(mask_mod, positions, mask_values), scores, -math.inf)
    is_hidden = scores.isneginf().all(-1, keepdim=True)  # A row that is masked throughout gives zeros.
    weights = scores.masked_fill(is_hidden, 0).softmax(-1).masked_fill(is_hidden, 0)
    return (weights @ value).to(query.dtype), scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def _evaluate(formula: str, inputs: dict[str, torch.Tensor], values: list[Any]) -> torch.Tensor:
    """Compute a formula for all scores at once, by broadcasting."""
    known = inputs | {value_name(index): value for index, value in enumerate(values)}
    steps, returned = read_formula(formula)
    for step in steps:
        operands = [known[name] for name in step.operands]
        if step.function == LOOKUP:
            known[step.result] = operands[0][tuple(operands[1:])]
            continue
        name, overload = step.function.split(".")
        function = find_operator(f"aten.{name}", overload)
        if function is None or not is_formula_operator(op_info(function)):
            raise ValueError(f"{step.function} is not an element-wise operator")
        known[step.result] = function(**dict(zip(op_info(function).argument_names, operands, strict=True)))
    return known[returned]
