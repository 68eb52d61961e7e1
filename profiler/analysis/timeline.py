"""A program's activity and memory over time, reduced to as many points as a chart can hold."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuronscope.profiler.analysis.memory import memory_curve
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.utilization import utilization
from neuronscope.traces.schema import LANES

_MAX_PERIODS = 500
"""Intervals are merged only within one of this many equal periods, which are about two pixels wide."""
_PERIODS_IN_ALL_LANES = 20_000


class LaneIntervals(NamedTuple):
    stage: int
    lane: str
    intervals: pd.DataFrame


def intervals_by_lane(program: ProgramTables, limit: int) -> list[LaneIntervals]:
    """Return the intervals of each lane of each stage, in order. Neighbours merge to leave about `limit` in all."""
    intervals = program.intervals.sort_values("start_ns", kind="stable")
    by_lane = intervals.groupby(["stage", "lane"])
    periods = min(_MAX_PERIODS, _PERIODS_IN_ALL_LANES // max(by_lane.ngroups, 1))
    lanes = []
    for (stage, lane), in_lane in by_lane:
        if len(intervals) > limit:
            in_lane = _merge_neighbours(in_lane, math.ceil(len(intervals) / limit), _period_ns(program, periods))
        lanes.append(LaneIntervals(int(stage), lane, in_lane))
    return sorted(lanes, key=lambda item: (item.stage, LANES.index(item.lane)))


def step_parts_by_stage(program: ProgramTables, limit: int) -> dict[int, pd.DataFrame]:
    """Return each stage's spans of a training step: its passes where they repeat, and otherwise its parts.

    Of more than `limit` spans, each period keeps one for each part.
    """
    spans = program.pass_spans if program.repeats_passes else program.step_part_spans
    if len(spans) > limit:
        periods = limit // (spans["part"].nunique() * program.record.stages)
        spans = _totals_by_period(spans, _period_ns(program, periods))
    return {int(stage): in_stage for stage, in_stage in spans.groupby("stage")}


def _period_ns(program: ProgramTables, periods: int) -> int:
    return program.record.device_ns // max(periods, 1) + 1


def _totals_by_period(spans: pd.DataFrame, period_ns: int) -> pd.DataFrame:
    """Add up the spans of each part that begin in a period, and lay the totals end to end."""
    spans = spans.assign(period=spans["start_ns"] // period_ns, length_ns=spans["end_ns"] - spans["start_ns"])
    totals = spans.groupby(["stage", "period", "part"], sort=False, as_index=False).agg(
        start_ns=("start_ns", "min"), length_ns=("length_ns", "sum")
    )
    periods = totals.groupby(["stage", "period"])
    ends_ns = periods["start_ns"].transform("min") + periods["length_ns"].cumsum()
    return totals.assign(start_ns=ends_ns - totals["length_ns"], end_ns=ends_ns)


def _merge_neighbours(intervals: pd.DataFrame, run_length: int, period_ns: int) -> pd.DataFrame:
    """Merge each run of intervals in a period into one, with their busy time and the operator of the longest."""
    intervals = intervals.assign(length_ns=intervals["end_ns"] - intervals["start_ns"]).reset_index(drop=True)
    runs = intervals.groupby([intervals.index // run_length, intervals["start_ns"] // period_ns])
    starts_ns = runs["start_ns"].min().to_numpy()
    longest = intervals.loc[runs["length_ns"].idxmax()]
    return longest.assign(start_ns=starts_ns, end_ns=starts_ns + runs["length_ns"].sum().to_numpy())


class LaneUtilization(NamedTuple):
    lane: str
    mean: float
    shares: pd.Series
    """The lane is busy for these shares of each period. The index holds the periods' starts, in nanoseconds."""


class Utilization(NamedTuple):
    overall: list[LaneUtilization]
    """These are averaged over the stages."""
    by_stage: list[list[LaneUtilization]]
    """The list is empty without a pipeline."""


def utilization_by_lane(program: ProgramTables, periods: int) -> Utilization:
    """Return how busy each lane is in equal periods of the device's time."""
    stages = program.record.stages
    busy = utilization(program.intervals, program.record.device_ns, periods)
    overall = _lane_utilizations(busy, stages, program.busy_shares)
    if stages == 1:
        return Utilization(overall, [])
    return Utilization(overall, [_lane_utilizations(busy[busy["stage"] == stage], 1, {}) for stage in range(stages)])


def _lane_utilizations(busy: pd.DataFrame, stages: int, known_means: dict[str, float]) -> list[LaneUtilization]:
    shares = busy.groupby(["lane", "start_ns"])["utilization"].sum() / stages
    lanes = []
    for lane in LANES:
        if lane in shares:
            mean = known_means.get(lane, float(shares[lane].mean()))
            lanes.append(LaneUtilization(lane, mean, shares[lane]))
    return lanes


def thinned_memory_curve(program: ProgramTables, space: str, stage: int, limit: int) -> pd.DataFrame:
    """Return a stage's memory curve, in at most `limit` points."""
    curve = memory_curve(program.buffers, space, stage)
    curve = curve[curve.index < program.record.device_ns]
    if len(curve) <= limit:
        return curve
    # Each stretch is shown by its fullest moment, so that the peak survives.
    stretches = np.arange(len(curve)) * limit // len(curve)
    return curve.loc[curve.sum(axis=1).groupby(stretches).idxmax()]
