"""Where a program's time goes: by bound, by limiter and by lane."""

from collections.abc import Mapping
from typing import NamedTuple

from neuronscope.profiler.analysis.operators import UNCLASSIFIED
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.schema import ENGINES, OVERHEAD_ROW
from neuronscope.traces.units import NS_PER_S

_BOUNDS = ("memory", "compute", "communication", "overhead", UNCLASSIFIED)
_LIMITERS = (*ENGINES, "dma", "link", "host", "overhead", "idle", UNCLASSIFIED)


class Part(NamedTuple):
    """One of the parts that a time is split into."""

    name: str
    time_s: float
    share: float


class BusyLane(NamedTuple):
    lane: str
    share: float


def bound_times(program: ProgramTables) -> list[Part]:
    """Split the device's time by bound."""
    times_s = program.summary.time_by_bound_s
    return _parts({bound: times_s.get(bound) for bound in _BOUNDS}, program.summary.device_time_s)


def limiter_times(program: ProgramTables) -> list[Part]:
    """Split the whole time by limiter. Launch and copies count as `host`, and a pipeline's bubbles as `idle`."""
    ops, record = program.ops, program.record
    rows_s = ops["time_s"].groupby(ops["limiter"].fillna(UNCLASSIFIED)).sum() / record.concurrent_stages
    times_s = {limiter: float(rows_s.get(limiter, 0)) for limiter in _LIMITERS}
    times_s["host"] += record.host_ns / NS_PER_S
    times_s["idle"] += program.bubble_s
    return _parts(times_s, program.whole_s)


def fallback_s(program: ProgramTables) -> float:
    """Return how much of the device's time goes to waiting for operators on the host, averaged over the stages."""
    ops = program.ops
    return float(ops.loc[ops["limiter"] == "host", "time_s"].sum()) / program.record.concurrent_stages


def step_part_times(program: ProgramTables) -> list[Part]:
    """Split a training step's latency. A part without time is listed too, and any other program has no parts."""
    times_s = dict(program.step_parts)
    if times_s:
        times_s["host"] = program.record.host_ns / NS_PER_S
    return [Part(name, time_s, program.share_of_whole(time_s)) for name, time_s in times_s.items()]


def _parts(times_s: Mapping[str, float | None], whole_s: float) -> list[Part]:
    return [Part(name, time_s, time_s / whole_s) for name, time_s in times_s.items() if time_s]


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
