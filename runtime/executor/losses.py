"""Cross-entropy over a vocabulary that is split among ranks."""

import torch

_MEAN, _SUM = 1, 2
"""These are ATen's codes for a loss's reduction."""


def logit_statistics(
    self: torch.Tensor, target: torch.Tensor, starts: list[int], counts: list[int], rank: int
) -> torch.Tensor:
    """Return, for each token, the log-sum-exp of a rank's logits, and the target's logit or else zero."""
    logits = self[:, : counts[rank]].float()
    is_target = torch.arange(counts[rank]) + starts[rank] == target.unsqueeze(-1)
    return torch.stack([logits.logsumexp(-1), logits.where(is_target, 0).sum(-1)], -1)


def loss_of_ranks(self: torch.Tensor, target: torch.Tensor, reduction: int, ignore_index: int) -> torch.Tensor:
    """Return the cross-entropy from every rank's statistics."""
    log_sums, target_logits = self.unflatten(-1, (-1, 2)).unbind(-1)
    is_counted = target != ignore_index
    losses: torch.Tensor = (log_sums.logsumexp(-1) - target_logits.sum(-1)).where(is_counted, 0)
    if reduction == _MEAN:
        return losses.sum() / is_counted.sum()
    return losses.sum() if reduction == _SUM else losses
