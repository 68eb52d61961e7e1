"""The operators through which the ranks of a sharded graph differ, and those through which they agree again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from neuronscope.runtime.executor.kernels import widen


def take(
    self: torch.Tensor,
    axis: int,
    size: int,
    starts: list[int],
    counts: list[int],
    rank: int,
    zero_padding: bool = False,
) -> torch.Tensor:
    """Padding repeats real values, so that it stays finite, except in the weight that discards it."""
    piece = self.index_select(
        axis, (starts[rank] + torch.arange(size)).clamp_max(starts[rank] + max(counts[rank], 1) - 1)
    )
    if zero_padding:
        piece.narrow(axis, counts[rank], size - counts[rank]).zero_()
    return piece


def embedding_shard(
    weight: torch.Tensor, indices: torch.Tensor, starts: list[int], counts: list[int], rank: int
) -> torch.Tensor:
    if indices.numel() and not 0 <= int(indices.min()) <= int(indices.max()) < sum(counts):
        raise IndexError("index out of range in the embedding table")
    rows = indices - starts[rank]
    is_own = (rows >= 0) & (rows < counts[rank])
    return weight[rows * is_own].masked_fill(~is_own.unsqueeze(-1), 0)


def all_reduce(self: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([widen(part) for part in self]).sum(0)


def all_gather(
    self: Sequence[torch.Tensor], axis: int, size: int, starts: list[int], counts: list[int]
) -> torch.Tensor:
    """Of ranks that hold copies of one head, the first is taken."""
    owners = {start: rank for rank, start in reversed(list(enumerate(starts))) if counts[rank]}
    return torch.cat([self[rank].narrow(axis, 0, counts[rank]) for _, rank in sorted(owners.items())], axis)


RANKED: dict[str, Callable[..., Any]] = {"neuronscope.take": take, "neuronscope.embedding_shard": embedding_shard}
COLLECTIVES: dict[str, Callable[..., Any]] = {
    "neuronscope.all_reduce": all_reduce,
    "neuronscope.all_gather": all_gather,
}
