"""The conclusions that are drawn from a sweep's rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from neuronscope.profiler.analysis.contest import RIVAL_KINDS, Contest, Offer, contest_of_kinds

if TYPE_CHECKING:
    from neuronscope.profiler.sweep.rows import Sweep, SweepRow
    from neuronscope.traces.kinds import CoreKind

_ROUNDING_OPTIONS = ("quantize", "kv_dtype", "auto_cast")


def best_row(sweep: Sweep) -> SweepRow | None:
    """Return the best set-up among those that fit and meet the target."""
    eligible = sweep.eligible
    return eligible[0] if eligible else None


def quickest_row(sweep: Sweep, kind: CoreKind | None = None) -> SweepRow | None:
    """Return the set-up with the lowest latency among those that can be deployed, or among those of one kind."""
    rows = [row for row in sweep.deployable if kind in (None, row.core_kind)]
    return min(rows, key=lambda row: row.latency_s or 0, default=None)


def finalists(sweep: Sweep, *, with_band: bool = False) -> list[SweepRow]:
    """Return the best set-up and, where both kinds compete, the best of the other kind that does the same work."""
    rows = [row for row in sweep.eligible if row.error_band is not None or not with_band]
    if not rows:
        return []
    best = rows[0]
    rivals = [row for row in rows if row.core_kind != best.core_kind and row.work_unit == best.work_unit]
    return [best, *rivals[:1]]


def best_of_each_cluster(sweep: Sweep) -> list[SweepRow]:
    """Return the best eligible row on each instance and number of nodes, the cheapest first."""
    best: dict[tuple[str, int], SweepRow] = {}
    for row in sweep.eligible:
        best.setdefault(_cluster(row), row)
    return list(best.values())


def best_with_whole_weights(sweep: Sweep, like: SweepRow) -> SweepRow | None:
    """Return the best layout on a row's cluster that does without `--zero 3`, which the estimate flatters."""
    return next((row for row in sweep.eligible if _cluster(row) == _cluster(like) and row.options["zero"] != 3), None)


def _cluster(row: SweepRow) -> tuple[str, int]:
    return row.options["instance"], row.options.get("nodes", 1)


def contest_among(rows: Sequence[SweepRow]) -> Contest | None:
    """Set the cheapest Neuron row against the cheapest GPU one, by their cost per million."""
    return contest_of_kinds(
        Offer(row.options["instance"], row.core_kind, row.work_usd, row.error_band, row.price_kind)
        for row in rows
        if row.work_usd is not None
    )


def beaten_kind(sweep: Sweep) -> CoreKind | None:
    """Where both kinds were swept, return the one that has no eligible set-up, if the other has one."""
    swept = {row.core_kind for row in sweep.rows}
    eligible = {row.core_kind for row in sweep.eligible}
    lacking = [kind for kind in RIVAL_KINDS if kind not in eligible]
    return lacking[0] if swept.issuperset(RIVAL_KINDS) and len(lacking) == 1 else None


def leading_bound(sweep: Sweep) -> SweepRow | None:
    """Return the roofline bound that would have been the answer, had it been ranked with the estimates."""
    bound = next((row for row in sweep.bounds_apart if row.meets_target is not False), None)
    best = best_row(sweep)
    if bound is None or best is None:
        return bound
    return bound if bound.cost_order < best.cost_order else None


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
