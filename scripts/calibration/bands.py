"""Work out the error bands from predictions that never saw their own architecture."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuronscope.runtime.hardware.error_band import MIN_ARCHITECTURES, WELL_MEASURED_SHARE, Evidence, KindOfWork

QUANTILE = 0.75


class Unseen(NamedTuple):
    """A measurement's error when its architecture was left out of the fit, and its time's shares by kind of work."""

    architecture: str
    error: float
    shares: dict[str, float]


def _quantile(errors: Sequence[float], weights: Sequence[float]) -> float:
    return float(np.quantile(errors, QUANTILE, weights=weights, method="inverted_cdf"))


def kinds_of_work(rows: Sequence[Unseen]) -> dict[str, KindOfWork]:
    """Give each kind of work the 75th percentile of the errors, weighted by its share of each row.

    Each architecture has the same weight in all, however many rows it has. A kind that mattered in too few
    architectures to speak for itself gets at least the percentile of all the rows.
    """
    counts = Counter(row.architecture for row in rows)
    errors = [abs(row.error) for row in rows]
    overall = _quantile(errors, [1 / counts[row.architecture] for row in rows])
    kinds = {}
    for kind in sorted({kind for row in rows for kind in row.shares}):
        shares = [row.shares.get(kind, 0) for row in rows]
        weights = [share / counts[row.architecture] for share, row in zip(shares, rows, strict=True)]
        band = _quantile(errors, weights)
        if (
            len({row.architecture for row in rows if row.shares.get(kind, 0) >= WELL_MEASURED_SHARE})
            < MIN_ARCHITECTURES
        ):
            band = max(band, overall)
        kinds[kind] = KindOfWork(band=round(band, 3), largest_share=round(max(shares), 3))
    return kinds


def evidence_from(rows: Sequence[Unseen]) -> Evidence:
    """Find the kinds' bands, and check each row against a band in which its own architecture had no part."""
    kinds = kinds_of_work(rows)
    architectures = {row.architecture for row in rows}
    rows_inside = rows_slower = 0
    for architecture in architectures:
        others = kinds_of_work([row for row in rows if row.architecture != architecture])
        for row in rows:
            if row.architecture != architecture:
                continue
            # Work that only this architecture has is left out of the mix, or it would widen the band until it held.
            known = {kind: share for kind, share in row.shares.items() if kind in others}
            band = sum(share * others[kind].band for kind, share in known.items()) / sum(known.values())
            if abs(row.error) <= band:
                rows_inside += 1
            elif row.error < 0:
                rows_slower += 1
    return Evidence(len(architectures), len(rows), rows_inside, rows_slower, kinds)
