"""The spread of any number of times, in a fixed amount of memory."""

from math import ceil, log, log1p

import numpy as np

from neuronscope.profiler.analysis.plan import Spread

PERCENTILE_ERROR = 0.001
"""A percentile is a time that some request took. It is never below the exact one, and at most this share above it."""
_LEAST_S = 1e-6
_MOST_S = 1e8
"""The error holds between these times, which are a microsecond and three years."""
_BINS = ceil(log(_MOST_S / _LEAST_S) / log1p(PERCENTILE_ERROR)) + 1


class Histogram:
    """Each bin is wider than the one before by `PERCENTILE_ERROR`, and keeps its longest time. The mean is exact."""

    def __init__(self) -> None:
        self.weights = np.zeros(_BINS)
        self.longest_s = np.zeros(_BINS)
        self.total_s = 0.0

    def add(self, times_s: np.ndarray) -> None:
        bins = (np.log(times_s.clip(_LEAST_S, _MOST_S) / _LEAST_S) / log1p(PERCENTILE_ERROR)).astype(int)
        np.add.at(self.weights, bins, 1.0)
        np.maximum.at(self.longest_s, bins, times_s)
        self.total_s += float(times_s.sum())

    def merge(self, other: "Histogram", weight: float) -> None:
        """Add another's times, each of which counts as `weight` times."""
        self.weights += weight * other.weights
        np.maximum(self.longest_s, other.longest_s, out=self.longest_s)
        self.total_s += weight * other.total_s

    @property
    def spread(self) -> Spread:
        up_to_bin = self.weights.cumsum()
        count = float(up_to_bin[-1])
        if not count:
            return Spread()
        bins = np.searchsorted(up_to_bin, count * np.array([0.5, 0.9, 0.99]))
        return Spread(self.total_s / count, *self.longest_s[bins].tolist())
