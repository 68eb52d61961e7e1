"""How single operators compute on the host: the project's own operators, and precision for PyTorch's."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import torch

from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.executor.flex_attention import flex_attention
from neuronscope.runtime.executor.losses import loss_of_ranks
from neuronscope.runtime.executor.rounding import quantize
from neuronscope.runtime.executor.scans import linear_scan
from neuronscope.runtime.fences.pytorch import map_tensors
from neuronscope.runtime.ops import operator_named
from neuronscope.traces.settings.dtypes import LARGEST

_HALVES = (torch.bfloat16, torch.float16)
_NARROW = (*_HALVES, torch.float8_e4m3fn, torch.float8_e5m2)


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """Convert a tensor of 16-bit or 8-bit floats to FP32, and return any other as it is."""
    return tensor.float() if tensor.dtype in _NARROW else tensor


def run_as_eager(func: Any, op: str, named: dict[str, Any]) -> Any:
    """Call an operator, and return the result that eager PyTorch gives, by a faster route where there is one."""
    entry = operator_named(op)
    if entry.routes_to_experts and not entry.is_own and (named["self"].dim(), named["mat2"].dim()) == (2, 3):
        return multiply_by_experts(named["self"], named["mat2"], [0, *named["offs"].tolist()])
    if op in ("aten.mm", "aten.bmm") and "out_dtype" in named:  # PyTorch has this kernel for GPUs only.
        return (widen(named["self"]) @ widen(named["mat2"])).to(named["out_dtype"])
    is_dense_layer = entry.quantization is not None and not entry.routes_to_experts
    if is_dense_layer and "out" not in named:
        # On a CPU without 16-bit arithmetic these are far faster in FP32, which is also how they accumulate.
        tensors = [value for value in named.values() if isinstance(value, torch.Tensor)]
        first = tensors[0]
        is_one_row = op == "aten.linear" and first.numel() == first.shape[-1]
        if first.dtype in _HALVES and not is_one_row and all(tensor.dtype == first.dtype for tensor in tensors):
            return func(**map_tensors(torch.Tensor, widen, named)).to(first.dtype)
    return func(**named)


def multiply_by_experts(rows: torch.Tensor, weights: torch.Tensor, bounds: list[int]) -> torch.Tensor:
    """Multiply each expert's rows, which lie between two neighbouring `bounds`, by its weight.

    PyTorch's kernel refuses widths that are not multiples of 16 bytes, which shards often have.
    """
    result = rows.new_zeros(len(rows), weights.shape[-1])
    for weight, start, end in zip(weights, bounds, bounds[1:], strict=False):
        if end > start:
            result[start:end] = widen(rows[start:end]) @ widen(weight)
    return result


def digest(self: torch.Tensor) -> str:
    """Return a hash of a tensor's values, by which a guard tells whether they are the captured ones."""
    data = self.detach().cpu().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)
    return hashlib.sha256(data.numpy().tobytes()).hexdigest()[:32]


def to_host(self: torch.Tensor) -> torch.Tensor:
    return self.clone()


def cast(self: torch.Tensor, to: str, largest: float | None = None) -> torch.Tensor:
    """Round to a device type. Where the chip's range ends before PyTorch's, values past it become NaN."""
    if to == "tf32":  # Keep 10 of FP32's 23 fraction bits, rounding to even.
        bits = self.float().view(torch.int32)
        rounded = ((bits + 0xFFF + ((bits >> 13) & 1)) & ~0x1FFF).view(torch.float32)
        return torch.where(self.isnan(), self.float(), rounded)
    result = self.to(TORCH_DTYPES[to], copy=True)
    if self.dtype == torch.float32 and to in ("bf16", "fp16"):  # FP32's limit, as in a mask, stays the type's limit.
        result = torch.where(self.abs() == LARGEST["fp32"], self.sign().to(result.dtype) * LARGEST[to], result)
    if largest is not None:
        result = torch.where(result.float().abs() > largest, math.nan, result.float()).to(result.dtype)
    return result


def fold_norm_weight(
    self: torch.Tensor, running_var: torch.Tensor | None, weight: torch.Tensor | None, eps: float
) -> torch.Tensor:
    """Return a layer's weight with the batch norm that follows the layer folded into it."""
    scale = torch.ones(()) if running_var is None else (widen(running_var) + eps).rsqrt()
    if weight is not None:
        scale = scale * widen(weight)
    one_per_channel = [-1] + [1] * (self.dim() - 1)
    return widen(self) * scale.reshape(one_per_channel)


def fold_norm_bias(
    self: torch.Tensor | None,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    """Return a layer's bias with the batch norm that follows the layer folded into it. Either may lack a bias."""
    layer_bias, mean, norm_bias = (
        torch.zeros(1) if item is None else widen(item) for item in (self, running_mean, bias)
    )
    return fold_norm_weight(layer_bias - mean, running_var, weight, eps) + norm_bias


def attention_weights(
    self: torch.Tensor, attn_mask: torch.Tensor | None, is_causal: bool, scale: float
) -> torch.Tensor:
    """Scale and mask attention's scores, and return their softmax."""
    scores = widen(self) * scale
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    # As in PyTorch's attention, a row that is masked throughout gives zeros.
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def best_of_slice(self: torch.Tensor) -> torch.Tensor:
    """Return the bits of each row's largest logit, and its index, as a pair of integers that no cast will round."""
    largest, index = self.float().max(-1)
    return torch.stack([largest.view(torch.int32), index.int()], -1)


def best_of_ranks(self: torch.Tensor, starts: list[int]) -> torch.Tensor:
    """Return the id of the largest logit, from the ranks' pairs. Ties go to the lowest id, as in `argmax`."""
    bits, indices = self.unflatten(-1, (-1, 2)).unbind(-1)
    best_rank = bits.view(torch.float32).argmax(-1, keepdim=True)
    return torch.gather(indices + torch.tensor(starts), -1, best_rank).squeeze(-1)


OWN_OPERATORS: dict[str, Callable[..., Any]] = {
    f"neuronscope.{function.__name__}": function
    for function in (
        digest,
        to_host,
        cast,
        quantize,
        fold_norm_weight,
        fold_norm_bias,
        attention_weights,
        flex_attention,
        linear_scan,
        best_of_slice,
        best_of_ranks,
        loss_of_ranks,
    )
}
