"""The comparison of two programs, with their operators matched by module."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuronscope.profiler.analysis.comparisons import Comparison, compare
from neuronscope.profiler.analysis.contest import Contest, Offer, bands_overlap, contest_of
from neuronscope.profiler.analysis.like_for_like import Figures, figures_beside
from neuronscope.profiler.analysis.modules import fold_modules
from neuronscope.profiler.analysis.operators import CAUSES, UNCLASSIFIED
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.recorded import steps_with_work
from neuronscope.runtime.ir.graph import plain_name
from neuronscope.traces.schema import LANES
from neuronscope.traces.units import NS_PER_S

ALL_MODULES = "(all)"
HOST_ROW = "(host)"
OVERLAP_ROW = "(stage overlap)"
# The same layer appears under several names, depending on how it was recorded or split.
_MATMUL_NAMES = r"linear|(?:\b|_|add|b)mm\b|matmul|dot"
_COLUMNS = [
    "module",
    "op",
    "count",
    "status",
    "before_s",
    "after_s",
    "change_s",
    "bound_before",
    "bound_after",
    "bound_changed",
]


class Tally(NamedTuple):
    """How many operators are faster on the later side, slower there, and have another bound there."""

    faster: int
    slower: int
    changed_bound: int


@dataclass(frozen=True)
class Diff:
    """Two programs side by side. Each may be emulated or measured."""

    before: ProgramTables
    after: ProgramTables

    @property
    def programs(self) -> tuple[Sequence[ProgramTables], Sequence[ProgramTables]]:
        """These programs make up each side."""
        return [self.before], [self.after]

    def calls_of(self, program: ProgramTables) -> float:
        """Return how many calls of a program its side's time holds."""
        return 1

    @property
    def error_bands(self) -> tuple[float | None, float | None]:
        return self.before.record.error_band, self.after.record.error_band

    @property
    def offers(self) -> list[Offer | None]:
        """Each offer is the cost of a million of `unit`."""
        sides = self.before, self.after
        return [offer_of(side, side.summary.usd_per_million, side.record.error_band) for side in sides]

    @property
    def is_by_type(self) -> bool:
        """Each tool names modules in its own way, so across tools only types of operator can be matched."""
        return _tool_of(self.before) != _tool_of(self.after)

    @property
    def has_operators(self) -> bool:
        return self.before.has_operators and self.after.has_operators

    @property
    def has_measurement(self) -> bool:
        return self.before.record.measured is not None or self.after.record.measured is not None

    @property
    def compares_devices(self) -> bool:
        """Both sides are emulated, on different instances."""
        return not self.has_measurement and self.before.record.hardware.instance != self.after.record.hardware.instance

    @property
    def contest(self) -> Contest | None:
        """This sets the costs of two devices against each other. It is None unless both are known, in one unit."""
        before, after = self.offers
        if not self.compares_devices or not self.unit or before is None or after is None:
            return None
        return contest_of(before, after)

    @property
    def latencies_overlap(self) -> bool:
        """Two devices' latencies lie so close that their error bands leave the order open."""
        before_band, after_band = self.error_bands
        if not self.compares_devices or before_band is None or after_band is None:
            return False
        before_ns, after_ns = self.times_ns
        return bands_overlap(before_ns, before_band, after_ns, after_band)

    @property
    def tally(self) -> Tally:
        ops = self.ops[~self.ops["op"].isin((HOST_ROW, OVERLAP_ROW))]
        return Tally(
            faster=int(ops.loc[ops["change_s"] < 0, "count"].sum()),
            slower=int(ops.loc[ops["change_s"] > 0, "count"].sum()),
            changed_bound=int(ops.loc[ops["bound_changed"], "count"].sum()),
        )

    @property
    def knows_host(self) -> bool:
        return self.before.record.knows_host and self.after.record.knows_host

    @property
    def times_ns(self) -> tuple[int, int]:
        """These are the two latencies, or the device's times if either latency is unknown."""
        before, after = self.before.record, self.after.record
        if self.knows_host:
            return before.latency_ns, after.latency_ns
        return before.device_ns, after.device_ns

    @property
    def latency_change(self) -> float:
        """The time grew by this fraction. It is negative if the time fell."""
        before_ns, after_ns = self.times_ns
        return (after_ns - before_ns) / max(before_ns, 1)

    @property
    def change_s(self) -> float:
        """The time grew by this much. The rows of `ops` add up to it."""
        before_ns, after_ns = self.times_ns
        return (after_ns - before_ns) / NS_PER_S

    @property
    def steps(self) -> tuple[int, int]:
        """Each side holds this many steps. Only a measurement can hold more than one."""
        return steps_in(self.before), steps_in(self.after)

    @property
    def main_cause(self) -> str | None:
        """This cause moved furthest in the way that the latency did. It is None if any time has no known cause."""
        before_s, after_s = map(self._time_by_cause_s, self.programs)
        if not self.knows_host or UNCLASSIFIED in before_s or UNCLASSIFIED in after_s:
            return None
        changes_s = {cause: after_s.get(cause, 0) - before_s.get(cause, 0) for cause in CAUSES}
        pick = min if self.latency_change < 0 else max
        return pick(changes_s, key=lambda cause: changes_s[cause])

    def _time_by_cause_s(self, programs: Sequence[ProgramTables]) -> dict[str, float]:
        times_s: dict[str, float] = {}
        for program in programs:
            for cause, time_s in program.summary.time_by_cause_s.items():
                times_s[cause] = times_s.get(cause, 0) + self.calls_of(program) * (time_s or 0)
        return times_s

    @property
    def unit(self) -> str | None:
        """Both sides count throughput in this unit. It is None if they differ."""
        return self.after.record.unit if self.after.record.unit == self.before.record.unit else None

    @property
    def mixes_price_kinds(self) -> bool:
        """One side's cost rests on a Capacity Block price, and the other's on an on-demand one."""
        kinds = {side.record.hardware.price_kind for side in (self.before, self.after)}
        return len(kinds - {None}) > 1

    @cached_property
    def like_for_like(self) -> tuple[Figures, Figures]:
        """These are the two sides' figures, each on the terms that it shares with the other."""
        return figures_beside(self.before, self.after), figures_beside(self.after, self.before)

    @property
    def figures(self) -> dict[str, Comparison]:
        """These are the headline figures that both kinds of side can have, by their names in `Summary`."""
        before, after = (side.summary for side in self.like_for_like)
        figures = {"latency_s": compare(before.latency_s, after.latency_s, prefer="lower")} if self.knows_host else {}
        if self.has_measurement:
            figures["device_time_s"] = compare(before.device_time_s, after.device_time_s, prefer="lower")
            figures["model_flops"] = compare(before.model_flops, after.model_flops, prefer=None)
            figures["hbm_bytes"] = compare(before.hbm_bytes, after.hbm_bytes, prefer="lower")
        elif self.unit:
            figures["throughput_per_s"] = compare(before.throughput_per_s, after.throughput_per_s, prefer="higher")
            figures["usd_per_million"] = compare(before.usd_per_million, after.usd_per_million, prefer="lower")
        else:  # Figures in different units have no ratio.
            figures["throughput_per_s"] = Comparison(before.throughput_per_s, after.throughput_per_s)
            figures["usd_per_million"] = Comparison(before.usd_per_million, after.usd_per_million)
        figures["mfu"] = compare(before.mfu, after.mfu, prefer=None)
        figures["mbu"] = compare(before.mbu, after.mbu, prefer=None)
        if not self.has_measurement:
            figures["peak_memory_bytes"] = compare(before.peak_memory_bytes, after.peak_memory_bytes, prefer="lower")
        return figures

    @property
    def busy_times_s(self) -> dict[str, Comparison]:
        """These are the busy times of the lanes that both sides have."""
        before, after = self.like_for_like
        # PyTorch's profiler sees only explicit copies on that lane, where the others count all traffic.
        has_unlike_dma = self.is_by_type and (self.before.record.is_from_pytorch or self.after.record.is_from_pytorch)
        return {
            lane: compare(_busy_s(before, lane), _busy_s(after, lane), prefer="lower")
            for lane in LANES
            if lane in before.busy_shares and lane in after.busy_shares and not (lane == "dma" and has_unlike_dma)
        }

    @property
    def unmodelled_ops(self) -> list[str]:
        return sorted({op for side in self.programs for program in side for op in program.summary.unmodelled_ops})

    @property
    def unmodelled_origin(self) -> str:
        """An estimate that lacks a cost rule is too low, which matters more than a measurement that lacks one."""
        origins = {program.origin for side in self.programs for program in side if program.summary.unmodelled_ops}
        return "measured" if origins == {"measured"} else "emulated"

    @cached_property
    def ops(self) -> pd.DataFrame:
        """The table lists what changed, largest first. Repeated layers that changed alike are one row."""
        matched = _match(*self.totals)
        if self.has_operators:
            changed = matched[(matched["status"] != "same") | matched["bound_changed"]]
        else:
            changed = matched.iloc[:0]
        rows = _fold_like_changes(changed).sort_values("change_s", key=abs, ascending=False, kind="stable")
        return rows[_COLUMNS].reset_index(drop=True)

    @property
    def totals(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Each side's operators are totalled by module and kind."""
        return self.totals_of_call(self.before), self.totals_of_call(self.after)

    def totals_of_call(self, program: ProgramTables) -> pd.DataFrame:
        """Total one call's operators, and add the rows that make them up to its time."""
        totals = _by_module(program, by_type=self.is_by_type)
        outside_ns = {
            HOST_ROW: program.record.host_ns if self.knows_host else 0,
            # A pipeline's stages work at once, so their operators' times add up to more than the device's.
            OVERLAP_ROW: program.record.device_ns - int(program.ops["time_ns"].sum()) if program.stages else 0,
        }
        module = ALL_MODULES if self.is_by_type else ""
        for name, time_ns in outside_ns.items():
            if time_ns:
                totals.loc[(module, name), ["op", "model_flops", "time_s"]] = [name, 0, time_ns / NS_PER_S]
        return totals


def is_roofline_bound(program: ProgramTables) -> bool:
    """Say whether a program's time is a device file's bound. A measurement on such a device is not."""
    return program.record.measured is None and program.record.hardware.core_kind == "roofline"


def offer_of(program: ProgramTables, cost_usd: float | None, error_band: float | None) -> Offer | None:
    hardware = program.record.hardware
    if cost_usd is None:
        return None
    return Offer(hardware.instance, hardware.core_kind, cost_usd, error_band, hardware.price_kind)


def _tool_of(program: ProgramTables) -> str | None:
    return program.record.measured.tool if program.record.measured else None


def steps_in(program: ProgramTables) -> int:
    """Count a recording's steps that have any work. Any other program is one step."""
    measured = program.record.measured
    if measured and not measured.marked_steps:  # A trace of format 1 has only the number of its steps.
        return measured.steps or 1
    return len(steps_with_work(program.record)) or 1


def _busy_s(side: Figures, lane: str) -> float:
    return side.busy_shares[lane] * side.summary.device_time_s


def _by_module(program: ProgramTables, *, by_type: bool) -> pd.DataFrame:
    """Total a program's operators by module and kind. With `by_type`, all modules count as one."""
    ops = program.ops
    is_matmul = ops["op"].str.contains(_MATMUL_NAMES) & ~ops["op"].str.contains("upsample")
    kinds = ops["op"].mask(is_matmul, "matmul")
    if by_type:
        kinds = kinds.map({kind: plain_name(kind) for kind in kinds.unique()})
        kinds = kinds.mask(kinds.str.contains("scaled_dot_product|flex_attention"), "attention")
        ops = ops.assign(module=ALL_MODULES, op=kinds, shapes=None)
    return total_by_module_and_kind(ops.assign(kind=kinds))


def total_by_module_and_kind(rows: pd.DataFrame) -> pd.DataFrame:
    """Add up the rows of each module and kind. Each total takes its name, shapes and bound from its slowest row."""
    columns = {"op": "first", "shapes": "first", "bound": "first", "model_flops": "sum", "time_s": "sum"}
    return rows.sort_values("time_s", ascending=False, kind="stable").groupby(["module", "kind"]).agg(columns)


def _match(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """Join the totals of the two sides, and work out how each changed."""
    both = before.merge(after, how="outer", left_index=True, right_index=True, suffixes=("_before", "_after"))
    both = both.reset_index().rename(columns={"time_s_before": "before_s", "time_s_after": "after_s"})

    both["change_s"] = (both["after_s"].fillna(0) - both["before_s"].fillna(0)).round(9)
    conditions = [both["before_s"].isna(), both["after_s"].isna(), both["change_s"] > 0, both["change_s"] < 0]
    both["status"] = np.select(conditions, ["added", "removed", "slower", "faster"], "same")
    knows_bounds = both["bound_before"].notna() & both["bound_after"].notna()
    both["bound_changed"] = knows_bounds & (both["bound_before"] != both["bound_after"])

    both["op"] = both["op_after"].fillna(both["op_before"])
    both["shapes"] = both["shapes_before"].fillna("") + both["shapes_after"].fillna("")
    both["model_flops"] = both["model_flops_after"].fillna(both["model_flops_before"])
    both["folded"] = fold_modules(both)
    return both


def _fold_like_changes(changed: pd.DataFrame) -> pd.DataFrame:
    groups = changed.groupby(["folded", "op", "status", "bound_before", "bound_after", "bound_changed"], dropna=False)
    rows = groups[["before_s", "after_s", "change_s"]].sum(min_count=1)
    rows = rows.assign(count=groups.size(), module=groups["module"].first()).reset_index()
    rows["module"] = rows["folded"].where(rows["count"] > 1, rows["module"])
    return rows
