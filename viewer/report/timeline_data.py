"""What the report's timeline draws."""

from typing import Any

import pandas as pd

from neuronscope.profiler.analysis.condensed import Listing
from neuronscope.profiler.analysis.modules import bound_or_limiter
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.recorded import steps_with_work
from neuronscope.profiler.analysis.timeline import (
    LaneUtilization,
    intervals_by_lane,
    step_parts_by_stage,
    utilization_by_lane,
)
from neuronscope.traces.schema import STEP_PARTS
from neuronscope.traces.units import NS_PER_S, format_seconds
from neuronscope.traces.vocabulary import vocabulary_of
from neuronscope.viewer.report.columns import encode_column
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording.training import explain_timeline

MAX_INTERVALS = 30_000
MAX_INTERVALS_IF_CONDENSED = 6_000
MAX_STEP_MARKS = 500
MAX_STEP_SPANS = 10_000
UTILIZATION_PERIODS = 200


def timeline_data(program: ProgramTables, listing: Listing) -> dict[str, Any]:
    busy = utilization_by_lane(program, UTILIZATION_PERIODS)
    return {
        "lanes": _lanes(program, listing),
        "steps": _steps(program),
        "timeline_legend": _legend(program),
        "timeline_hint": explain_timeline(program),
        "utilization": _strips(program, busy.overall),
        "stage_utilization": [_strips(program, lanes) for lanes in busy.by_stage],
    }


def _steps(program: ProgramTables) -> list[dict[str, Any]]:
    return [
        {"name": step.name, "start_ns": step.start_ns, "duration": format_seconds(step.duration_ns / NS_PER_S)}
        for step in steps_with_work(program.record)[:MAX_STEP_MARKS]
    ]


def _lanes(program: ProgramTables, listing: Listing) -> list[dict[str, Any]]:
    """Return each stage's lanes. In a training step, the first one holds the step's parts."""
    lanes = []
    for stage, spans in step_parts_by_stage(program, MAX_STEP_SPANS).items():
        lane = _lane(program, stage, "step", "Step", spans.assign(activity=spans["part"]))
        lanes.append(lane | {"batch": spans["microbatch"].tolist()} if "microbatch" in spans else lane)
    names = vocabulary_of(program.record).lanes
    limit = MAX_INTERVALS if listing.lists_every_operator else MAX_INTERVALS_IF_CONDENSED
    for stage, name, intervals in intervals_by_lane(program, limit):
        rows = listing.rows[intervals["row"]].tolist()
        lanes.append(_lane(program, stage, name, names[name], intervals) | {"row": rows})
    return sorted(lanes, key=lambda lane: lane["stage"])


def _lane(program: ProgramTables, stage: int, lane: str, label: str, intervals: pd.DataFrame) -> dict[str, Any]:
    return {
        "stage": stage,
        "lane": lane,
        "prefix": f"Stage {stage} · " if program.record.stages > 1 else "",
        "label": label,
        "activity": encode_column(intervals["activity"]),
        "start_ns": intervals["start_ns"].tolist(),
        "end_ns": intervals["end_ns"].tolist(),
    }


def _legend(program: ProgramTables) -> list[dict[str, str]]:
    """Explain the colours that no lane's name explains: those of a step's parts, and of measured kernels."""
    entries = []
    if program.repeats_passes:
        entries += [{"name": name, "label": label} for name, label in labels.PASS_NAMES.items()]
    elif program.step_parts:
        drawn = set(program.step_part_spans["part"])
        for part in (part for part in STEP_PARTS if part in drawn or program.step_parts[part]):
            figure = format_seconds(program.step_parts[part])
            entries.append({"name": part, "label": labels.describe_step_part(part), "figure": figure})
    if (program.intervals["lane"] == "kernels").any():
        shown = set(bound_or_limiter(program.ops))
        entries += [{"name": name, "label": label} for name, label in labels.BOUND_NAMES.items() if name in shown]
    return entries


def _strips(program: ProgramTables, lanes: list[LaneUtilization]) -> list[dict[str, Any]]:
    names = vocabulary_of(program.record).lanes
    return [
        {
            "label": names[busy.lane],
            "start_ns": busy.shares.index.tolist(),
            "mean": busy.mean,
            "share": busy.shares.round(3).tolist(),
        }
        for busy in lanes
    ]
