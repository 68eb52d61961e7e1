"""The figures of simulated requests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuronscope.profiler.analysis.plan import Measure, Miss, Spread, Targets


class Latencies(NamedTuple):
    ttft_s: Spread = Spread()
    tpot_s: Spread = Spread()
    latency_s: Spread = Spread()

    def tightest(self, targets: Targets, *, is_alone: bool = False) -> Miss | None:
        """Return the target of which the largest share is used, whether or not it is missed."""
        p99_s: dict[Measure, float | None] = {measure: getattr(self, measure).p99 for measure in targets.given}
        uses = [
            Miss(measure, time_s, targets.given[measure], is_alone)
            for measure, time_s in p99_s.items()
            if time_s is not None
        ]
        return max(uses, key=lambda use: use.ratio, default=None)

    def miss(self, targets: Targets, *, is_alone: bool = False) -> Miss | None:
        tightest = self.tightest(targets, is_alone=is_alone)
        return tightest if tightest and tightest.ratio > 1 else None


def _spread(times_s: np.ndarray, weights: np.ndarray) -> Spread:
    if not len(times_s):
        return Spread()
    percentiles = np.quantile(times_s, (0.5, 0.9, 0.99), weights=weights, method="inverted_cdf")
    return Spread(float(np.average(times_s, weights=weights)), *percentiles.tolist())


def latencies_of(groups: Sequence[np.ndarray], shares: Sequence[float]) -> Latencies:
    """Sum up groups of a `History`'s requests. Each group stands for a share of all the service's requests."""
    requests = np.concatenate(groups)
    weights = np.concatenate(
        [np.full(len(group), share / len(group)) for group, share in zip(groups, shares, strict=True)]
    )
    weights /= weights.max()
    has_first = requests["output_tokens"] > 0
    has_more = requests["output_tokens"] > 1
    longer = requests[has_more]
    return Latencies(
        ttft_s=_spread((requests["first_token_s"] - requests["arrival_s"])[has_first], weights[has_first]),
        tpot_s=_spread((longer["end_s"] - longer["first_token_s"]) / (longer["output_tokens"] - 1), weights[has_more]),
        latency_s=_spread(requests["end_s"] - requests["arrival_s"], weights),
    )


def rate_of_users(users: int, requests: np.ndarray) -> float:
    """Each user always has one request under way, so Little's law gives the rate in the steady state."""
    return users / float((requests["end_s"] - requests["arrival_s"]).mean())


def rate_of_recording(requests: np.ndarray) -> float:
    return len(requests) / float(requests["end_s"].max() - requests["arrival_s"].min())
