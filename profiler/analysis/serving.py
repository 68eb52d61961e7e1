"""The figures of simulated requests."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from neuronscope.profiler.analysis.histogram import Histogram
from neuronscope.profiler.analysis.plan import MEASURES, Measure, Miss, Spread, Targets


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


class Tally:
    """The figures of some replicas' requests, which are added as they end and then forgotten."""

    def __init__(self) -> None:
        self.requests = 0
        self.output_tokens = 0
        self.times = {measure: Histogram() for measure in MEASURES}
        self._total_latency_s = 0.0
        self._first_arrival_s = inf
        self._last_end_s = -inf

    def add(self, requests: np.ndarray) -> None:
        """Count items of `REQUEST_FIELDS`."""
        tokens = requests["output_tokens"]
        latency_s = requests["end_s"] - requests["arrival_s"]
        longer = requests[tokens > 1]
        self.times["ttft_s"].add((requests["first_token_s"] - requests["arrival_s"])[tokens > 0])
        self.times["tpot_s"].add((longer["end_s"] - longer["first_token_s"]) / (longer["output_tokens"] - 1))
        self.times["latency_s"].add(latency_s)
        self.requests += len(requests)
        self.output_tokens += int(tokens.sum())
        self._total_latency_s += float(latency_s.sum())
        self._first_arrival_s = float(requests["arrival_s"].min(initial=self._first_arrival_s))
        self._last_end_s = float(requests["end_s"].max(initial=self._last_end_s))

    def rate_per_s(self, users: int | None) -> float:
        """Each user always has one request under way, so Little's law gives their rate in the steady state.

        Without users, the rate is that from the first arrival to the last end.
        """
        if users:
            return users * self.requests / self._total_latency_s
        return self.requests / (self._last_end_s - self._first_arrival_s)


def latencies_of(groups: Sequence[Tally], rates_per_s: Sequence[float]) -> Latencies:
    """Sum up groups of requests. Each stands for a part of the service, which answers at a rate of its own."""
    weights = [rate / group.requests for group, rate in zip(groups, rates_per_s, strict=True)]
    spreads = []
    for measure in MEASURES:
        whole = Histogram()
        for group, weight in zip(groups, weights, strict=True):
            whole.merge(group.times[measure], weight / max(weights))
        spreads.append(whole.spread)
    return Latencies(*spreads)
