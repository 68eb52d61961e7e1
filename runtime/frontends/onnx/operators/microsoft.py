"""The fused operators that onnxruntime's optimizer and its builder of language models write.

They follow onnxruntime's `docs/ContribOperators.md`, and are taken apart again, so that the compiler fuses them itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from neuronscope.runtime.frontends.onnx.known import numbers
from neuronscope.runtime.frontends.onnx.operators.layers import attend


def _refuse(**features: Any) -> None:
    """Raise if a node has any of these inputs or settings."""
    for name, value in features.items():
        if isinstance(value, Tensor) or value:
            raise NotImplementedError(f"with {name}")


def _plus(x: Tensor, *addends: Tensor | None) -> Tensor:
    for addend in addends:
        if addend is not None:
            x = x + addend
    return x


def _matmul(
    a: Tensor, b: Tensor, alpha: float = 1, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0
) -> Tensor:
    _refuse(transBatchA=transBatchA, transBatchB=transBatchB)
    product = (a.mT if transA else a) @ (b.mT if transB else b)
    return product if alpha == 1 else product * alpha


def _packed_matmul(
    a: Tensor,
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """The weight was unpacked on reading, to a row of whole blocks for each output."""
    _refuse(g_idx=g_idx)
    if bits not in (4, 8):
        raise NotImplementedError(f"with {bits} bits")
    blocks = weight.reshape(N, -1, block_size).to(scales.dtype)
    zeros: Any = 2 ** (bits - 1)
    if zero_points is not None:
        zeros = zero_points.reshape(N, -1)
        if bits == 4 and not zeros.is_floating_point():
            zeros = torch.stack([zeros & 15, zeros >> 4], 2).flatten(1)
        zeros = zeros[:, : blocks.shape[1], None].to(scales.dtype)
    return functional.linear(a, ((blocks - zeros) * scales.reshape(N, -1, 1)).flatten(1)[:, :K], bias)


def _skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: tuple[str, ...],
) -> tuple[Tensor | None, ...]:
    _refuse(statistics=any(outputs[1:3]))
    total = _plus(x, bias, skip)
    return functional.layer_norm(total, gamma.shape, gamma, beta, epsilon), None, None, total


def _skip_rms_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: tuple[str, ...],
) -> tuple[Tensor | None, ...]:
    _refuse(statistics=any(outputs[1:3]))
    total = _plus(x, bias, skip)
    return functional.rms_norm(total, gamma.shape, gamma, epsilon), None, None, total


def _embed(
    ids: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    total = functional.embedding(ids, word_table)
    if segments is not None and segment_table is not None:
        total = total + functional.embedding(segments, segment_table)
    total = total + functional.embedding(torch.arange(ids.shape[1]) if positions is None else positions, position_table)
    lengths = torch.zeros(len(ids)) if mask is None else mask.sum(1)
    return functional.layer_norm(total, gamma.shape, gamma, beta, epsilon), lengths.int(), total


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """Return [batch, heads, tokens, width]. A tensor with four axes has that form already."""
    split: Tensor = x if x.dim() == 4 else x.unflatten(2, (heads, -1)).transpose(1, 2)
    return split


def _rotate(x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, interleaved: int) -> Tensor:
    """Rotate pairs among the first channels of each head, by the angles that the tables hold for each position."""
    cosine, sine = cosines[positions].unsqueeze(-3), sines[positions].unsqueeze(-3)
    width = 2 * cosines.shape[-1]
    first, second = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, -1)
    pair = [first * cosine - second * sine, second * cosine + first * sine]
    rotated = torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], -1)


def _rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Tensor:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    heads = _split_heads(x, num_heads or x.shape[-1] // (2 * cosines.shape[-1]))
    if positions.dim() < 2:  # It is the position of the first token.
        positions = positions + torch.arange(heads.shape[2])
    rotated = _rotate(heads, positions, cosines, sines, interleaved)
    return rotated if x.dim() == 4 else rotated.transpose(1, 2).flatten(2)


def _multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10_000,
    scale: float = 0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None or value is None:
        raise NotImplementedError("with packed keys and values")
    if bias is not None:
        width = query.shape[-1]
        query = query + bias[:width]
        if key.dim() == 3:  # Keys that are already split into heads come from a cache, and have their bias.
            key, value = key + bias[width : 2 * width], value + bias[2 * width :]
    query, key, value = (_split_heads(tensor, num_heads) for tensor in (query, key, value))
    mask = attention_bias
    if padding is not None:
        if padding.shape == query.shape[:1]:  # It holds each sample's length.
            keys = key.shape[2] + (0 if past_key is None else past_key.shape[2])
            padding = torch.arange(keys) < padding[:, None]
        _refuse(starts_in_its_mask=padding.dim() == 1)
        is_kept = padding.bool().reshape(len(padding), 1, -1, padding.shape[-1])
        mask = _plus(torch.where(is_kept, 0, mask_filter_value).to(query.dtype), attention_bias)
    result, key, value = attend(query, key, value, mask, past_key, past_value, bool(unidirectional), scale or None)
    return result.transpose(1, 2).flatten(2), key, value


def _self_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10_000,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: list[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
    outputs: tuple[str, ...],
) -> tuple[Tensor, ...]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    query, key, value = _plus(x @ weight, bias).split(qkv_hidden_sizes or weight.shape[1] // 3, 2)
    past_key, past_value = (None, None) if past is None else past.unbind()
    result, *present = _multi_head_attention(
        *(query, key, value, None, padding, attention_bias, past_key, past_value),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return (result, torch.stack(present)) if any(outputs[1:]) else (result,)


def _grouped_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *others: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    _refuse(softcap=softcap, smooth_softmax=smooth_softmax == 1, sinks_or_norms=any(x is not None for x in others))
    if key is None or value is None:
        width = query.shape[-1] // (num_heads + 2 * kv_num_heads)
        query, key, value = query.split([num_heads * width, kv_num_heads * width, kv_num_heads * width], 2)
    query = _split_heads(query, num_heads)
    key, value = _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    past = 0 if past_key is None else past_key.shape[2]
    total = past + query.shape[2]
    if set(numbers(last_positions)) != {total - 1}:
        raise NotImplementedError("with padding, or with a cache that is longer than its tokens")
    if do_rotary and cosines is not None and sines is not None:
        positions = torch.arange(past, total) if positions is None else positions
        query, key = (_rotate(tensor, positions, cosines, sines, rotary_interleaved) for tensor in (query, key))
    mask = attention_bias
    if 0 < local_window_size < total:
        too_old = torch.full((query.shape[2], total), -torch.inf, dtype=query.dtype).tril(past - local_window_size)
        mask = _plus(too_old, attention_bias)
    result, key, value = attend(query, key, value, mask, past_key, past_value, True, scale or None)
    return result.transpose(1, 2).flatten(2), key, value


_BY_NAME: dict[str, Callable[..., Any]] = {
    "Gelu": lambda x: functional.gelu(x),
    "BiasGelu": lambda x, bias: functional.gelu(x + bias),
    "FastGelu": lambda x, bias=None: functional.gelu(_plus(x, bias), approximate="tanh"),
    "QuickGelu": lambda x, alpha=1.702: functional.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x),
    "FusedMatMul": _matmul,
    "MatMulNBits": _packed_matmul,
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "EmbedLayerNormalization": _embed,
    "RotaryEmbedding": _rotary_embedding,
    "Attention": _self_attention,
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _grouped_query_attention,
}
OPERATORS = {f"com.microsoft.{name}": function for name, function in _BY_NAME.items()}
