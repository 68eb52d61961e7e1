"""One set-up's result, and how results are ranked."""

from collections.abc import Iterable
from math import inf
from typing import Any, Literal

from msgspec import Struct


class SweepRow(Struct, frozen=True, kw_only=True):
    args: str
    """They reproduce it under `run`."""
    fits: bool = False
    meets_target: bool | None = None
    latency_s: float | None = None
    throughput_per_s: float | None = None
    throughput_unit: str | None = None
    usd_per_million: float | None = None
    usd_per_hour: float | None = None
    price_date: str | None = None
    error_band: float | None = None
    bound: Literal["memory", "compute"] | None = None
    """That of the operators with more of the time."""
    memory_bound_share: float | None = None
    peak_memory_bytes: int | None = None
    memory_capacity_bytes: int | None = None
    reason: str | None = None
    """Why it does not fit, or is invalid."""
    warnings: tuple[str, ...] = ()
    options: dict[str, Any] = {}


class Sweep(Struct, frozen=True, kw_only=True):
    name: str
    rows: list[SweepRow]
    """Best first."""
    max_latency_s: float | None
    is_complete: bool

    @property
    def eligible(self) -> list[SweepRow]:
        return [row for row in self.rows if row.fits and row.meets_target is not False]

    @property
    def frontier(self) -> list[SweepRow]:
        """The priced rows that no other beats in both latency and cost, quickest first."""
        best: list[SweepRow] = []
        priced = (row for row in self.rows if row.usd_per_million is not None)
        for row in sorted(priced, key=lambda row: (row.latency_s, row.usd_per_million)):
            if not best or (row.usd_per_million or 0) < (best[-1].usd_per_million or 0):
                best.append(row)
        return best

    @property
    def batch_curves(self) -> list[list[SweepRow]]:
        """Rows that differ in their batch alone, by growing batch. The curve with the best row comes first."""
        curves: dict[object, list[SweepRow]] = {}
        for row in self.rows:
            if row.fits and "batch" in row.options:
                curves.setdefault(tuple((row.options | {"batch": None}).items()), []).append(row)
        return [sorted(rows, key=lambda row: row.options["batch"]) for rows in curves.values() if len(rows) > 1]


def ranked(rows: Iterable[SweepRow]) -> list[SweepRow]:
    """Those that meet the target, then those that fit; each by cost, and without a price by throughput."""
    return sorted(
        rows,
        key=lambda row: (
            not row.fits,
            row.meets_target is False,
            inf if row.usd_per_million is None else row.usd_per_million,
            -(row.throughput_per_s or 0),
            row.peak_memory_bytes is None,
            row.args,
        ),
    )
