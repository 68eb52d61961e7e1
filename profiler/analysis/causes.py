"""Where a program's time goes: by cause, by lane and by type of operator."""

from typing import Literal, NamedTuple

import pandas as pd

from neuronscope.profiler.analysis.operators import CAUSES, UNCLASSIFIED
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.schema import OVERHEAD_ROW

Activity = Literal["weights", "spills", "host fallback", "matmul", "element-wise"]

# A cause is mostly one activity if that activity has `_MOST` of it, or if the only other one has `_LITTLE`.
_MOST = 0.8
_LITTLE = 0.2


class CauseTime(NamedTuple):
    cause: str
    time_s: float
    share: float
    """The share is taken of the program's whole time."""


class MainCause(NamedTuple):
    """The cause with the most time."""

    cause: str
    share: float
    """The share is taken of the program's whole time. For a host fallback, it counts only the fallback's time."""
    mostly: Activity | None = None
    """This activity makes up most of the cause. It is None if none does, and for a measurement."""


class BusyLane(NamedTuple):
    lane: str
    share: float


class TypeTime(NamedTuple):
    """The time of all the operators of one type."""

    op: str
    time_s: float
    share: float
    """The share is taken of the device's time."""
    by_cause_s: dict[str, float]
    """Causes without time are left out."""


def cause_times(program: ProgramTables) -> list[CauseTime]:
    """Return each cause that has any time."""
    return [
        CauseTime(cause, time_s, program.share_of_whole(time_s))
        for cause, time_s in program.summary.time_by_cause_s.items()
        if time_s
    ]


def main_cause(program: ProgramTables) -> MainCause:
    """Find the cause with the most time, and what it mostly is. The program must take some time."""
    times_s = {cause: time_s or 0 for cause, time_s in program.summary.time_by_cause_s.items()}
    cause = max(times_s, key=lambda cause: times_s[cause])
    time_s = times_s[cause]
    share = program.share_of_whole(time_s)
    if program.record.measured:
        return MainCause(cause, share)

    ops = program.ops[program.ops["cause"] == cause]
    if cause == "memory":
        return MainCause(cause, share, _main_traffic(ops))
    host_s = float(ops.loc[ops["limiter"] == "host", "time_s"].sum())
    if host_s > time_s / 2:
        return MainCause(cause, program.share_of_whole(host_s), "host fallback")
    if cause == "compute":
        return MainCause(cause, share, _main_arithmetic(ops, time_s))
    return MainCause(cause, share)


def _main_traffic(ops: pd.DataFrame) -> Activity | None:
    most_bytes = _MOST * ops["hbm_bytes"].sum()
    if ops["weight_bytes"].sum() >= most_bytes:
        return "weights"
    if ops["spill_bytes"].sum() >= most_bytes:
        return "spills"
    return None


def _main_arithmetic(ops: pd.DataFrame, time_s: float) -> Activity | None:
    is_matmul = ops["model_flops"].fillna(0) > 0
    matmul_share = ops.loc[is_matmul, "time_s"].sum() / time_s
    if matmul_share >= _MOST:
        return "matmul"
    if matmul_share <= _LITTLE:
        return "element-wise"
    return None


def unclassified_share(program: ProgramTables) -> float | None:
    """Return the share of the operators' time that has no known cause, or None if there is no such time."""
    unclassified_s = program.summary.time_by_cause_s.get(UNCLASSIFIED)
    if not unclassified_s or not program.has_operators:
        return None
    operators_s = program.ops.loc[program.ops["op"] != OVERHEAD_ROW, "time_s"].sum()
    return float(unclassified_s / operators_s)


def busiest_lane(program: ProgramTables) -> BusyLane | None:
    lanes = [BusyLane(lane, share) for lane, share in program.busy_shares.items()]
    return max(lanes, key=lambda lane: lane.share, default=None)


def slowest_types(program: ProgramTables, limit: int) -> list[TypeTime]:
    """Return the types of operator with the most time, slowest first. An in-place operator counts as its plain form."""
    types = program.ops["op"].str.removesuffix("_")
    times_s = program.ops.groupby([types, "cause"])["time_s"].sum().unstack(fill_value=0)
    times_s = times_s.reindex(columns=[*CAUSES, UNCLASSIFIED], fill_value=0)
    slowest_first = times_s.sum(axis=1).sort_values(ascending=False, kind="stable").index
    found = []
    for op, row in times_s.loc[slowest_first].head(limit).iterrows():
        total_s = row.sum()
        if total_s:
            by_cause_s = {cause: time_s for cause, time_s in row.items() if time_s}
            found.append(TypeTime(op, total_s, program.share_of_work(total_s), by_cause_s))
    return found
