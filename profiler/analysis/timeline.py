"""A program's activity and memory over time, reduced to as many points as a chart can hold."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuronscope.profiler.analysis.memory import memory_curve
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.utilization import utilization
from neuronscope.traces.schema import LANES


class LaneIntervals(NamedTuple):
    stage: int
    lane: str
    intervals: pd.DataFrame


def intervals_by_lane(program: ProgramTables, limit: int) -> list[LaneIntervals]:
    """Return the intervals of each lane of each stage, in order. Neighbours merge to leave about `limit` in all."""
    intervals = program.intervals.sort_values("start_ns", kind="stable")
    lanes = []
    for (stage, lane), in_lane in intervals.groupby(["stage", "lane"]):
        if len(intervals) > limit:
            in_lane = _merge_neighbours(in_lane, math.ceil(len(intervals) / limit))
        lanes.append(LaneIntervals(int(stage), lane, in_lane))
    return sorted(lanes, key=lambda item: (item.stage, LANES.index(item.lane)))


def step_parts_by_stage(program: ProgramTables, limit: int) -> dict[int, pd.DataFrame]:
    """Return each stage's spans of the parts of a training step. Like neighbours merge to leave about `limit`."""
    spans = program.step_part_spans
    if len(spans) > limit:
        run_length = math.ceil(len(spans) / limit)
        spans = pd.concat(_merge_neighbours(alike, run_length) for _, alike in spans.groupby(["stage", "part"]))
    return {int(stage): in_stage for stage, in_stage in spans.groupby("stage")}


def _merge_neighbours(intervals: pd.DataFrame, run_length: int) -> pd.DataFrame:
    """Merge each run of intervals into one, which keeps their busy time and the operator of the longest."""
    intervals = intervals.assign(length_ns=intervals["end_ns"] - intervals["start_ns"]).reset_index(drop=True)
    runs = intervals.groupby(intervals.index // run_length)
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
