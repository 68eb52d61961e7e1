"""The operators through which the ranks of a sharded graph differ, and those through which they agree again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from neuronscope.runtime.executor.kernels import multiply_by_experts, widen
from neuronscope.runtime.executor.losses import logit_statistics


def take(
    self: torch.Tensor,
    axis: int,
    size: int,
    starts: list[int],
    counts: list[int],
    rank: int,
    zero_padding: bool = False,
    zero: float = 0.0,
) -> torch.Tensor:
    """Return a rank's shard of a tensor, padded to `size` along `axis`.

    Padding repeats real values, so that it stays finite. It is zero only in the weight that discards it, and
    before a reduction, for which `zero` is the value that changes nothing.
    """
    first = starts[rank]
    last = first + max(counts[rank], 1) - 1
    piece = self.index_select(axis, (first + torch.arange(size)).clamp_max(last))
    if zero_padding:
        piece.narrow(axis, counts[rank], size - counts[rank]).fill_(zero)
    return piece


def embedding_shard(
    weight: torch.Tensor, indices: torch.Tensor, starts: list[int], counts: list[int], rank: int
) -> torch.Tensor:
    """Look up the indices that lie in a rank's part of an embedding table, and give zeros for the others."""
    if indices.numel() and not 0 <= int(indices.min()) <= int(indices.max()) < sum(counts):
        raise IndexError("index out of range in the embedding table")
    rows = indices - starts[rank]
    is_own = (rows >= 0) & (rows < counts[rank])
    return weight[rows.masked_fill(~is_own, 0)].masked_fill(~is_own.unsqueeze(-1), 0)


def expert_shard(
    self: torch.Tensor, mat2: torch.Tensor, offs: torch.Tensor, starts: list[int], rank: int
) -> torch.Tensor:
    """Multiply the rows that chose one of a rank's experts, and give zeros for the others."""
    bounds = [0, *offs.tolist()]
    return multiply_by_experts(self, mat2, bounds[starts[rank] :])


def all_reduce(self: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the sum of the ranks' tensors."""
    return torch.stack([widen(part) for part in self]).sum(0)


def all_gather(
    self: Sequence[torch.Tensor], axis: int, size: int, starts: list[int], counts: list[int]
) -> torch.Tensor:
    """Join the ranks' shards without their padding. Where several ranks hold copies of one head, the first is taken."""
    shards_by_start: dict[int, torch.Tensor] = {}
    for shard, start, count in zip(self, starts, counts, strict=False):
        if count and start not in shards_by_start:
            shards_by_start[start] = shard.narrow(axis, 0, count)
    return torch.cat([shards_by_start[start] for start in sorted(shards_by_start)], axis)


def scatter_tokens(self: Sequence[torch.Tensor], rank: int) -> torch.Tensor:
    """Return a rank's own rows of the sum of the ranks' matrices."""
    return all_reduce([part.chunk(len(self))[rank] for part in self])


def gather_tokens(self: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat(list(self))


RANKED: dict[str, Callable[..., Any]] = {
    "neuronscope.take": take,
    "neuronscope.embedding_shard": embedding_shard,
    "neuronscope.expert_shard": expert_shard,
    "neuronscope.logit_statistics": logit_statistics,
}
COLLECTIVES: dict[str, Callable[..., Any]] = {
    "neuronscope.all_reduce": all_reduce,
    "neuronscope.all_gather": all_gather,
    "neuronscope.scatter_tokens": scatter_tokens,
    "neuronscope.gather_tokens": gather_tokens,
}
