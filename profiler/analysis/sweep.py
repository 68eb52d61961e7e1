"""The conclusions that are drawn from a sweep's rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from neuronscope.profiler.sweep.rows import Sweep, SweepRow

_ROUNDING_OPTIONS = ("quantize", "kv_dtype", "auto_cast")


def best_row(sweep: Sweep) -> SweepRow | None:
    """Return the best set-up among those that fit and meet the target."""
    eligible = sweep.eligible
    return eligible[0] if eligible else None


def quickest_row(sweep: Sweep) -> SweepRow | None:
    """Return the set-up with the lowest latency among those that can be deployed."""
    return min(sweep.deployable, key=lambda row: row.latency_s or 0, default=None)


def slower_rows(sweep: Sweep) -> list[SweepRow]:
    """Return the deployable set-ups that miss the sweep's target."""
    return [row for row in sweep.deployable if not row.meets_target]


def unsupported_rows(sweep: Sweep) -> list[SweepRow]:
    """Return the set-ups that fit, but at a `--tp` that AWS's runtime does not support."""
    return [row for row in sweep.rows if row.fits and row.is_tp_supported is False]


def refused_rows(sweep: Sweep) -> list[SweepRow]:
    """Return the set-ups that do not fit, or are invalid."""
    return [row for row in sweep.rows if not row.fits]


def may_miss_target(sweep: Sweep, row: SweepRow) -> bool:
    """Say whether a set-up's latency is over the target at the top of its error band."""
    if not sweep.max_latency_s or row.error_band is None:
        return False
    return (row.latency_s or 0) * (1 + row.error_band) > sweep.max_latency_s


def may_cost_accuracy(row: SweepRow) -> bool:
    return any(row.options.get(name, "none") != "none" for name in _ROUNDING_OPTIONS)


def memory_share(row: SweepRow) -> float:
    """Return a set-up's peak memory as a share of a core's capacity."""
    return (row.peak_memory_bytes or 0) / (row.memory_capacity_bytes or 1)


def unpriced_instances(sweep: Sweep) -> list[str]:
    """Return the instances that meet the target, but have no known price."""
    return sorted({row.options["instance"] for row in sweep.eligible if row.usd_per_million is None})


class PriceSources(NamedTuple):
    kinds_and_dates: list[tuple[str, str]]
    """The built-in rates are of these kinds, and were taken on these dates. The on-demand ones come first."""
    own_instances: list[str]
    """The user gave the prices of these instances."""


def price_sources(sweep: Sweep) -> PriceSources:
    priced = [row for row in sweep.rows if row.usd_per_hour is not None]
    built_in = {(row.price_kind, row.price_date) for row in priced if row.price_kind and row.price_date}
    return PriceSources(
        kinds_and_dates=sorted(built_in, reverse=True),
        own_instances=sorted({row.options["instance"] for row in priced if not row.price_date}),
    )


def mixes_price_kinds(sweep: Sweep) -> bool:
    """Say whether the ranking sets Capacity Block prices against on-demand ones."""
    return len({row.price_kind for row in sweep.rows if row.price_kind}) > 1


def best_on_demand_row(sweep: Sweep) -> SweepRow | None:
    return next((row for row in sweep.eligible if row.price_kind == "on-demand"), None)


class Crossing(NamedTuple):
    """The batches between which a set-up turns compute-bound. Either is None if the curve does not reach that side."""

    last_memory_bound: int | None
    first_compute_bound: int | None


def crossing_of(curve: Sequence[SweepRow]) -> Crossing:
    """Find where rows that are ordered by growing batch turn compute-bound."""
    previous_batch = None
    for row in curve:
        if row.bound == "compute":
            return Crossing(previous_batch, row.options["batch"])
        previous_batch = row.options["batch"]
    return Crossing(previous_batch, None)
