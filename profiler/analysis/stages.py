"""How a pipeline's stages, and the parts of a training step, share the device's time."""

from typing import NamedTuple

import pandas as pd

from neuronscope.profiler.analysis.memory import peak_memory
from neuronscope.traces.schema import CONDENSED_ACTIVITIES, OVERHEAD_ROW, STEP_PARTS, ProgramRecord
from neuronscope.traces.units import NS_PER_S


class StageFigures(NamedTuple):
    """One stage of a pipeline. Its busy and idle times add up to the device's time."""

    stage: int
    busy_s: float
    idle_s: float
    idle_share: float
    peak_memory_bytes: int
    operators: int
    first_module: str
    last_module: str


def stage_figures(record: ProgramRecord, ops: pd.DataFrame, buffers: pd.DataFrame) -> list[StageFigures]:
    """Describe each stage. The list is empty without a pipeline, and where the rows do not hold the stages' times."""
    if record.concurrent_stages == 1:
        return []
    stages = []
    for stage, rows in ops.groupby("stage"):
        busy_ns = int(rows["time_ns"].sum())
        idle_ns = record.device_ns - busy_ns
        modules = rows.loc[rows["module"] != "", "module"].tolist() or [""]
        figures = StageFigures(
            stage=int(stage),
            busy_s=busy_ns / NS_PER_S,
            idle_s=idle_ns / NS_PER_S,
            idle_share=idle_ns / max(record.device_ns, 1),
            peak_memory_bytes=peak_memory(buffers[buffers["stage"] == stage]).size_bytes,
            operators=int((rows["op"] != OVERHEAD_ROW).sum()),
            first_module=modules[0],
            last_module=modules[-1],
        )
        stages.append(figures)
    return stages


def bubble_ns(record: ProgramRecord, ops: pd.DataFrame) -> float:
    """Return how long a stage is idle, on average. It is 0 without a pipeline."""
    return record.device_ns - int(ops["time_ns"].sum()) / record.concurrent_stages


def step_part_times_s(record: ProgramRecord, ops: pd.DataFrame) -> dict[str, float]:
    """Return a stage's mean time in each part of a training step, and as `overhead` its time outside the operators.

    A pipeline also has `bubbles`. Together they are the device's time. The result is empty for any other program.
    """
    if ops["step_part"].isna().all():
        return {}
    times_ns = ops["time_ns"].groupby(ops["step_part"].fillna("overhead")).sum() / record.concurrent_stages
    times_s = {part: float(times_ns.get(part, 0)) / NS_PER_S for part in (*STEP_PARTS, "overhead")}
    if record.concurrent_stages > 1:
        times_s["bubbles"] = bubble_ns(record, ops) / NS_PER_S
    return times_s


def is_condensed(intervals: pd.DataFrame) -> pd.Series:
    """Mark the intervals that each sum up a whole pass of a long training step."""
    return intervals["activity"].isin(CONDENSED_ACTIVITIES.values())


def step_part_spans(ops: pd.DataFrame, intervals: pd.DataFrame) -> pd.DataFrame:
    """Return each stretch in which a stage stays in one part of a step: `stage`, `part`, `start_ns` and `end_ns`."""
    own = intervals[intervals["activity"] != "prefetch weights"]
    condensed_parts = own["activity"].map({activity: part for part, activity in CONDENSED_ACTIVITIES.items()})
    parts = own["row"].map(ops["step_part"]).astype(object).fillna(condensed_parts)
    own = own.assign(part=parts).dropna(subset="part").sort_values(["stage", "start_ns"])
    starts_span = (own["part"] != own["part"].shift()) | (own["stage"] != own["stage"].shift())
    starts_span |= own["microbatch"].fillna(0).diff() != 0
    spans = own.groupby(starts_span.cumsum().to_numpy()).agg(
        stage=("stage", "first"), part=("part", "first"), start_ns=("start_ns", "min"), end_ns=("end_ns", "max")
    )
    return spans.reset_index(drop=True)
