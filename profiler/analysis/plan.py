"""A service's plan: how each set-up serves the load, and why the best one behaves as it does."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec import Struct

from neuronscope.profiler.analysis.contest import Contest, Offer, contest_of_kinds
from neuronscope.traces.kinds import CoreKind, PriceKind
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Finding, Trace

if TYPE_CHECKING:
    from neuronscope.profiler.planning.history import History
    from neuronscope.profiler.planning.server import Server

Measure = Literal["ttft_s", "tpot_s", "latency_s"]
"""These are the time to the first token, the mean time between a request's tokens, and the time to its end."""
MEASURES: tuple[Measure, ...] = ("ttft_s", "tpot_s", "latency_s")


class Spread(Struct, frozen=True):
    """A time over all requests. It is unknown for an overloaded server, and where no request has such a time."""

    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None


class Targets(Struct, frozen=True, kw_only=True):
    """The most that each time may be, at the 99th percentile."""

    ttft_s: float | None = None
    tpot_s: float | None = None
    latency_s: float | None = None

    @property
    def given(self) -> dict[Measure, float]:
        return {measure: getattr(self, measure) for measure in MEASURES if getattr(self, measure) is not None}


class Miss(Struct, frozen=True):
    """A target that a set-up misses."""

    measure: Measure
    p99_s: float
    target_s: float
    is_alone: bool
    """The time is that of requests that have a replica to themselves, so more instances would not help."""

    @property
    def ratio(self) -> float:
        return self.p99_s / self.target_s


class PlanRow(Struct, frozen=True, kw_only=True):
    """How one set-up serves the load. Rates and costs are those of all its instances together."""

    args: str
    """These arguments reproduce the row under `plan`."""
    fits: bool = False
    meets_target: bool | None = None
    instances: int | None = None
    replicas: int | None = None
    usd_per_hour: float | None = None
    usd_per_million: float | None = None
    """This is the cost of a million output tokens, or of a million requests to a model that does not generate."""
    requests: int | None = None
    """The simulation served this many requests."""
    refused_requests: int | None = None
    requests_per_s: float | None = None
    output_tokens_per_s: float | None = None
    ttft_s: Spread = Spread()
    tpot_s: Spread = Spread()
    latency_s: Spread = Spread()
    is_overloaded: bool = False
    """Requests arrive at least as fast as the servers can answer them, so the queue grows without end."""
    saturated_rate_per_s: float | None = None
    """The servers answer this many requests a second when there are always some waiting."""
    highest_rate_per_s: float | None = None
    """The targets hold up to this rate. Without targets, it is the saturated rate."""
    headroom: float | None = None
    """The load can grow by this share before it reaches the highest rate."""
    error_band: float | None = None
    """This is the widest band of any of its steps, with the server's own time."""
    holds_at_slow_end: bool | None = None
    """The servers keep up, and meet any targets, when every step is slower by its error band."""
    instances_at_slow_end: int | None = None
    """This many instances would hold then. It is None if no number would, or the row has no band or does not hold."""
    miss: Miss | None = None
    """Of the targets that are missed, this one is missed by the most."""
    reason: str | None = None
    """The reason says why the set-up does not fit, or is invalid."""
    is_tp_supported: bool | None = None
    core_kind: CoreKind | None = None
    price_date: str | None = None
    price_kind: PriceKind | None = None
    peak_memory_bytes: int | None = None
    memory_capacity_bytes: int | None = None
    warnings: tuple[str, ...] = ()
    options: dict[str, Any] = {}
    """These are the set-up's options by name, such as `instance`, `tp`, `dp` and `max_batch`."""

    @property
    def is_roofline_bound(self) -> bool:
        return self.core_kind == "roofline"

    @property
    def usd_per_hour_at_slow_end(self) -> float | None:
        if self.usd_per_hour is None or self.instances is None or self.instances_at_slow_end is None:
            return None
        return self.usd_per_hour / self.instances * self.instances_at_slow_end

    @property
    def is_deployable(self) -> bool:
        return self.fits and self.is_tp_supported is not False


def rank_of(row: PlanRow) -> tuple[Any, ...]:
    """Order rows: those that serve the load by cost and then by headroom, and the others by how near they come."""
    return (
        not row.fits,
        row.is_tp_supported is False,
        row.is_roofline_bound,
        row.is_overloaded,
        round(row.miss.ratio, 2) if row.miss else 0,
        inf if row.usd_per_hour is None else row.usd_per_hour,
        -(row.highest_rate_per_s or 0),
        row.args,
    )


class PlanFinding(Finding, frozen=True, kw_only=True):
    """A piece of advice on a service. Its latency is the 99th percentile, and its throughput the highest rate."""

    row: PlanRow | None = None
    """The service gives this row with the change."""


class LoadPoint(NamedTuple):
    """The times of a set-up under another amount of the same load."""

    requests_per_s: float
    ttft_s: Spread
    tpot_s: Spread
    latency_s: Spread


class StepProgram(NamedTuple):
    """One of the programs in which the servers spend their time."""

    name: str
    trace: Trace


@dataclass(frozen=True, kw_only=True)
class PlanDetail:
    """A closer look at the first row."""

    server: Server
    history: History
    """This simulation has the steps and the padding. A made-up load is shorter here than for the row's figures."""
    curve: list[LoadPoint]
    """The points go by growing load, and stop short of the saturated rate."""
    programs: list[StepProgram]
    findings: tuple[PlanFinding, ...] | None = None
    """The findings are None where none were looked for."""


@dataclass(frozen=True, kw_only=True)
class ServicePlan:
    """The result of `plan`."""

    name: str
    load: str
    """This describes the load, as in "20 requests/s, 1,000 tokens in and 250 out"."""
    offered_rate_per_s: float | None
    """The rate is None for users who wait for their answers, and for requests that all come at once."""
    generates: bool
    targets: Targets
    rows: list[PlanRow]
    """The best row comes first. If none meets the targets, that is the nearest."""
    detail: PlanDetail | None = None
    notes: tuple[Note, ...] = ()
    is_complete: bool = True

    @property
    def unit(self) -> str:
        """`usd_per_million` counts this unit."""
        return "output tokens" if self.generates else "requests"

    @property
    def deployable(self) -> list[PlanRow]:
        """Return the rows that fit at a supported degree. Roofline bounds count only where there is no estimate."""
        possible = [row for row in self.rows if row.is_deployable]
        return [row for row in possible if not row.is_roofline_bound] or possible

    @property
    def eligible(self) -> list[PlanRow]:
        """Return the deployable rows that keep up with the load, and meet any targets."""
        return [row for row in self.deployable if not row.is_overloaded and row.meets_target is not False]

    @property
    def best(self) -> PlanRow | None:
        return next(iter(self.eligible), None)

    @property
    def finalists(self) -> list[PlanRow]:
        """Return the best set-up and, where Neuron and GPUs compete, the best of the other kind."""
        rows = self.eligible
        rivals = [row for row in rows if row.core_kind != rows[0].core_kind]
        return rows[:1] + rivals[:1]

    @property
    def contest(self) -> Contest | None:
        """Set the cheapest Neuron set-up against the cheapest GPU one, by their cost per million."""
        return contest_of_kinds(
            Offer(row.options["instance"], row.core_kind, row.usd_per_million, row.error_band, row.price_kind)
            for row in self.finalists
            if row.usd_per_million is not None
        )

    @property
    def safest(self) -> PlanRow | None:
        """Return the set-up that is cheapest with as many instances as hold at the slow end of its error band."""
        rows = [row for row in self.eligible if row.instances_at_slow_end]
        return min(rows, key=lambda row: row.usd_per_hour_at_slow_end or inf, default=None)
