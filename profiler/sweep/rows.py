"""One set-up's result, and how results are ranked."""

from collections.abc import Iterable
from math import inf
from typing import Any, Literal

from msgspec import Struct

from neuronscope.traces.kinds import CoreKind, PriceKind


class SweepRow(Struct, frozen=True, kw_only=True):
    """The result of one set-up."""

    args: str
    """These arguments reproduce the row under `run`."""
    fits: bool = False
    is_tp_supported: bool | None = None
    """A degree that AWS's runtime lacks is emulated, but never recommended. It is None for an invalid set-up."""
    meets_target: bool | None = None
    latency_s: float | None = None
    throughput_per_s: float | None = None
    throughput_unit: str | None = None
    usd_per_million: float | None = None
    usd_per_hour: float | None = None
    price_date: str | None = None
    price_kind: PriceKind | None = None
    error_band: float | None = None
    bound: Literal["memory", "compute"] | None = None
    """This is the bound of the operators that take more than half of the time."""
    memory_bound_share: float | None = None
    peak_memory_bytes: int | None = None
    memory_capacity_bytes: int | None = None
    reason: str | None = None
    """The reason says why the set-up does not fit, or is invalid."""
    warnings: tuple[str, ...] = ()
    core_kind: CoreKind | None = None
    mfu: float | None = None
    tokens_per_s: float | None = None
    """Only a training step has this. Its `throughput_per_s` counts samples."""
    run_days: float | None = None
    run_usd: float | None = None
    """Training on `--tokens` takes this long, and costs this much."""
    options: dict[str, Any] = {}

    @property
    def is_roofline_bound(self) -> bool:
        """A device file gives a bound on the time, and not an estimate of it."""
        return self.core_kind == "roofline"

    @property
    def work_unit(self) -> str | None:
        """Rows are compared in this unit. Training counts tokens where it can, since samples differ in length."""
        return "tokens" if self.tokens_per_s else self.throughput_unit

    @property
    def work_per_s(self) -> float | None:
        return self.tokens_per_s or self.throughput_per_s

    @property
    def work_usd(self) -> float | None:
        """Return the cost of a million of `work_unit`."""
        if self.usd_per_million is None or not self.tokens_per_s or not self.throughput_per_s:
            return self.usd_per_million
        return self.usd_per_million * self.throughput_per_s / self.tokens_per_s

    @property
    def cost_order(self) -> tuple[float, float]:
        """Rows are ordered by cost, with the unpriced ones last, and then by throughput."""
        return inf if self.work_usd is None else self.work_usd, -(self.work_per_s or 0)


class Sweep(Struct, frozen=True, kw_only=True):
    """The results of all the set-ups of one model."""

    name: str
    rows: list[SweepRow]
    """The best row comes first."""
    max_latency_s: float | None
    is_complete: bool
    global_batch: int | None = None
    """With this, the rows are the layouts of a training step that a search tried."""
    training_tokens: int | None = None

    @property
    def deployable(self) -> list[SweepRow]:
        """Return the rows that fit, at a degree that the runtime supports. Bounds count only if no estimate does."""
        possible = [row for row in self.rows if row.fits and row.is_tp_supported is not False]
        return [row for row in possible if not row.is_roofline_bound] or possible

    @property
    def bounds_apart(self) -> list[SweepRow]:
        """Return the roofline bounds that fit, but are kept out of the ranking because it holds estimates."""
        if all(row.is_roofline_bound for row in self.deployable):
            return []
        return [row for row in self.rows if row.fits and row.is_roofline_bound]

    @property
    def eligible(self) -> list[SweepRow]:
        """Return the deployable rows that meet the target, or all of them if there is none."""
        return [row for row in self.deployable if row.meets_target is not False]

    @property
    def frontier(self) -> list[SweepRow]:
        """Return the priced rows that no other beats in both latency and cost, quickest first."""
        best: list[SweepRow] = []
        priced = (row for row in self.deployable if row.usd_per_million is not None)
        for row in sorted(priced, key=lambda row: (row.latency_s, row.work_usd)):
            if not best or (row.work_usd or 0) < (best[-1].work_usd or 0):
                best.append(row)
        return best

    @property
    def batch_curves(self) -> list[list[SweepRow]]:
        """Group the rows that differ in batch alone, by growing batch. The curve with the best row comes first."""
        curves: dict[object, list[SweepRow]] = {}
        for row in self.rows:
            if row.fits and "batch" in row.options:
                other_options = tuple((name, value) for name, value in row.options.items() if name != "batch")
                curves.setdefault(other_options, []).append(row)
        return [sorted(rows, key=lambda row: row.options["batch"]) for rows in curves.values() if len(rows) > 1]


def ranked(rows: Iterable[SweepRow]) -> list[SweepRow]:
    """Put the eligible rows first, then the slower ones, the roofline bounds, and those at an unsupported degree.

    Cost orders each group, and then throughput.
    """
    return sorted(
        rows,
        key=lambda row: (
            not row.fits,
            row.is_tp_supported is False,
            row.is_roofline_bound,
            row.meets_target is False,
            row.cost_order,
            row.peak_memory_bytes is None,
            row.args,
        ),
    )
