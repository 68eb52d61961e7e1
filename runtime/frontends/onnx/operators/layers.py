"""Matmuls, norms and attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    is_layer = alpha == 1 and (c is None or (beta == 1 and c.shape == b.shape[:1]))
    if transA and a.dim() > 1:
        a = a.mT
    if transB and b.dim() > 1:
        if is_layer and b.dim() == 2:
            return functional.linear(a, b, c)
        b = b.mT
    if c is not None and a.dim() == b.dim() == 2:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if c is None else product + beta * c


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if not spatial:
        raise NotImplementedError("with statistics for each position")
    if training_mode:
        return functional.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon)
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: tuple[str, ...],
) -> Tensor:
    row = x.shape[axis:]
    if any(outputs[1:]):
        raise NotImplementedError("with its statistics as results")
    if scale.shape == row and (bias is None or bias.shape == row):
        return functional.layer_norm(x, row, scale, bias, epsilon)
    scaled = functional.layer_norm(x, row, eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


def _rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    row = x.shape[axis:]
    if scale.shape == row:
        return functional.rms_norm(x, row, scale, epsilon)
    return functional.rms_norm(x, row, eps=epsilon) * scale


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if len(scale) != x.shape[1]:  # Before opset 21, there is one scale and one bias for each group.
        scale, bias = (vector.repeat_interleave(x.shape[1] // num_groups) for vector in (scale, bias))
    return functional.group_norm(x, num_groups, scale, bias, epsilon)


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return functional.instance_norm(x, weight=scale, bias=bias, eps=epsilon)


def _local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    if size % 2:
        return functional.local_response_norm(x, size, alpha, beta, bias)
    # An even window reaches further forwards in ONNX, and further backwards in PyTorch.
    return functional.local_response_norm(x.flip(1), size, alpha, beta, bias).flip(1)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend to the past and the new keys. Return the result, and all the keys and values."""
    past = 0
    if past_key is not None and past_value is not None and past_key.numel():
        past = past_key.shape[2]
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    queries, keys = query.shape[2], key.shape[2]
    is_causal = is_causal and past + 1 < keys  # A lone new token sees every key.
    if attn_mask is not None:
        hidden = False if attn_mask.dtype == torch.bool else -torch.inf
        if attn_mask.shape[-1] < keys:
            attn_mask = functional.pad(attn_mask, (0, keys - attn_mask.shape[-1]), value=hidden)
        if is_causal:
            attn_mask = torch.where(torch.ones(queries, keys, dtype=torch.bool).tril(past), attn_mask, hidden)
    elif is_causal and past:
        attn_mask = torch.ones(queries, keys, dtype=torch.bool).tril(past)
    result = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask,
        is_causal=is_causal and attn_mask is None,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return result, key, value


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    outputs: tuple[str, ...],
) -> tuple[Tensor, Tensor, Tensor]:
    if softcap or nonpad_kv_seqlen is not None or any(outputs[3:]) or value.dtype != query.dtype:
        raise NotImplementedError("with more than PyTorch's attention does")
    has_joined_heads = query.dim() == 3
    if has_joined_heads:
        query = query.unflatten(2, (q_num_heads, -1)).transpose(1, 2)
        key, value = (tensor.unflatten(2, (kv_num_heads, -1)).transpose(1, 2) for tensor in (key, value))
    result, key, value = attend(query, key, value, attn_mask, past_key, past_value, bool(is_causal), scale)
    return result.transpose(1, 2).flatten(2) if has_joined_heads else result, key, value


OPERATORS: dict[str, Callable[..., Any]] = {
    "MatMul": lambda a, b: torch.matmul(a, b),
    "Gemm": _gemm,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Det": lambda x: torch.linalg.det(x),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "SimplifiedLayerNormalization": _rms_norm,  # onnxruntime had this name for it before ONNX had one.
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LRN": _local_response_norm,
    "Attention": _attention,
}
