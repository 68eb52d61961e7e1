"""How a pipeline's stages, and the parts of a training step, share the device's time."""

from typing import NamedTuple

import pandas as pd

from neuronscope.profiler.analysis.memory import peak_memory
from neuronscope.traces.schema import (
    BACKGROUND_TRANSFER,
    BACKGROUND_WAIT,
    CONDENSED_ACTIVITIES,
    OVERHEAD_ROW,
    STEP_PARTS,
    ProgramRecord,
)
from neuronscope.traces.units import NS_PER_S

_PASS_OF_PART = {"forward": "forward", "backward": "backward", "recomputation": "backward", "optimizer": "optimizer"}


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
        is_forward = rows["step_part"].isna() | (rows["step_part"] == "forward")
        modules = rows.loc[is_forward & (rows["module"] != ""), "module"].tolist() or [""]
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


def in_foreground(intervals: pd.DataFrame) -> pd.DataFrame:
    """Leave out the prefetches and the transfers that go on while other kernels run."""
    return intervals[~intervals["activity"].isin(("prefetch weights", BACKGROUND_TRANSFER))]


def passes_of(ops: pd.DataFrame) -> pd.Series:
    """Name the pass of each row of a training step: forward, backward or optimizer.

    A collective is in the pass of the operator before it, unless a send to another stage has ended that pass.
    """
    passes = ops["step_part"].astype(object).map(_PASS_OF_PART)
    is_send = ops["op"] == "neuronscope.send"
    starts_pass = (is_send.shift(fill_value=False) & ~is_send) | (ops["stage"] != ops["stage"].shift())
    passes = passes.mask(starts_pass, passes.bfill()).ffill()
    return passes.where(ops["step_part"].notna())


def _labelled(intervals: pd.DataFrame, **labels_by_row: pd.Series) -> pd.DataFrame:
    """Label a step's intervals in the foreground by their rows. A condensed one has the name of its pass."""
    own = in_foreground(intervals)
    condensed = own["activity"].map({activity: part for part, activity in CONDENSED_ACTIVITIES.items()})
    labels = {name: own["row"].map(by_row).astype(object).fillna(condensed) for name, by_row in labels_by_row.items()}
    return own.assign(**labels).dropna(subset=list(labels)).fillna({"microbatch": 0})


def pass_spans(ops: pd.DataFrame, intervals: pd.DataFrame) -> pd.DataFrame:
    """Return each pass of each batch of a step, in order: `stage`, `microbatch`, `part`, `start_ns` and `end_ns`."""
    passes = _labelled(intervals, part=passes_of(ops)).groupby(["stage", "microbatch", "part"], as_index=False)
    spans = passes.agg(start_ns=("start_ns", "min"), end_ns=("end_ns", "max"))
    return _without_overlap(spans.sort_values(["stage", "start_ns"], ignore_index=True))


def step_part_spans(ops: pd.DataFrame, intervals: pd.DataFrame) -> pd.DataFrame:
    """Return each stretch in which a stage stays in one part of a step: `stage`, `part`, `start_ns` and `end_ns`.

    A condensed pass is one stretch.
    """
    own = _labelled(intervals, part=ops["step_part"], in_pass=passes_of(ops)).sort_values(["stage", "start_ns"])
    own.loc[own["activity"] == BACKGROUND_WAIT, "part"] = "collective"
    keys = own[["stage", "microbatch", "in_pass", "part"]]
    starts_span = (keys != keys.shift()).any(axis=1)
    spans = own.groupby(starts_span.cumsum().to_numpy()).agg(
        stage=("stage", "first"), part=("part", "first"), start_ns=("start_ns", "min"), end_ns=("end_ns", "max")
    )
    return _without_overlap(spans.reset_index(drop=True))


def _without_overlap(spans: pd.DataFrame) -> pd.DataFrame:
    """End each span when its stage's next begins. A collective's tail runs on beside the kernels after it."""
    next_starts_ns = spans.groupby("stage")["start_ns"].shift(-1, fill_value=spans["end_ns"].max())
    spans = spans.assign(end_ns=spans["end_ns"].clip(upper=next_starts_ns))
    return spans[spans["end_ns"] > spans["start_ns"]]
