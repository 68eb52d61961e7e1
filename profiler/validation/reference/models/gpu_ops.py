"""Single operators in BF16, in the shapes that were measured on GPUs."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

Example = tuple[nn.Module, tuple[Tensor, ...]]


def _gemm(outputs: int, inputs: int) -> Callable[[int], Example]:
    def build(batch: int = 1) -> Example:
        layer = nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)
        return layer, (torch.empty(batch, inputs, dtype=torch.bfloat16),)

    return build


gemm_1024x1024 = _gemm(1024, 1024)
gemm_4096x4096 = _gemm(4096, 4096)
gemm_8192x8192 = _gemm(8192, 8192)
gemm_6144x4096 = _gemm(6144, 4096)
gemm_16384x4096 = _gemm(16384, 4096)
gemm_4096x16384 = _gemm(4096, 16384)


class Attention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        is_prefill = query.shape[2] > 1
        return functional.scaled_dot_product_attention(query, key, value, is_causal=is_prefill, enable_gqa=True)


def _attention(batch: int, queries: int, keys: int) -> Example:
    shapes = (batch, 32, queries, 128), (batch, 8, keys, 128), (batch, 8, keys, 128)
    return Attention(), tuple(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes)


def prefill_attention(batch: int = 1, seq: int = 128) -> Example:
    return _attention(batch, seq, seq)


def decode_attention(batch: int = 1, seq: int = 128) -> Example:
    return _attention(batch, 1, seq)
