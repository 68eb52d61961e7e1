"""The figures that only a trace from PyTorch's profiler has: its steps, collectives, ranks and inferred kernels."""

from statistics import median
from typing import Any, NamedTuple

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.recordings import MULTIPLYING_KINDS, Collective, Rank, Step
from neuronscope.traces.schema import OVERHEAD_ROW, Measured, ProgramRecord
from neuronscope.traces.units import NS_PER_S


class TypicalStep(NamedTuple):
    """The steps that have any work, taken together."""

    steps: int
    median_s: float
    shortest_s: float
    longest_s: float
    busy_s: float
    """This is the median time for which a step's work kept the device busy."""


def steps_with_work(record: ProgramRecord) -> list[Step]:
    return [step for step in record.measured.marked_steps if not step.is_empty] if record.measured else []


def typical_step(record: ProgramRecord) -> TypicalStep | None:
    steps = steps_with_work(record)
    if not steps:
        return None
    durations_s = [step.duration_ns / NS_PER_S for step in steps]
    busy_s = median(step.busy_ns for step in steps) / NS_PER_S
    return TypicalStep(len(steps), median(durations_s), min(durations_s), max(durations_s), busy_s)


def idle_share(program: ProgramTables) -> float:
    """Return the share of the device's time, from its first work to its last, in which nothing ran."""
    ops = program.ops
    return program.share_of_rows(float(ops.loc[ops["op"] == OVERHEAD_ROW, "time_s"].sum()))


def bandwidth_bytes_per_s(collective: Collective) -> float | None:
    if collective.size_bytes is None or not collective.duration_ns:
        return None
    return collective.size_bytes * NS_PER_S / collective.duration_ns


def bus_bandwidth_bytes_per_s(collective: Collective) -> float | None:
    """Return the rate on each rank's link, by the factors of NVIDIA's nccl-tests (doc/PERFORMANCE.md)."""
    rate = bandwidth_bytes_per_s(collective)
    name = collective.name.lower().replace("_", "")
    if any(word in name for word in ("allreduce", "gather", "scatter", "alltoall")):
        if rate is None or not collective.group_size:
            return None
        passes = 2 if "allreduce" in name else 1
        return rate * passes * (collective.group_size - 1) / collective.group_size
    return rate if any(word in name for word in ("broadcast", "reduce", "send", "recv")) else None


class InferredKind(NamedTuple):
    kind: str
    time_s: float
    compute_s: float
    unbound_s: float
    """No bound could be inferred for this much of the time. What is left of it is memory-bound."""


def inferred_kinds(program: ProgramTables) -> list[InferredKind]:
    """Total the time whose kind was inferred from names. The largest comes first."""
    ops = program.ops
    times_s = ops[["time_s"]].assign(
        compute_s=ops["time_s"].where(ops["bound"] == "compute", 0),
        unbound_s=ops["time_s"].where(ops["bound"].isna(), 0),
    )
    totals_s = times_s.groupby(ops["inferred_kind"]).sum().sort_values("time_s", ascending=False)
    return [InferredKind(*row) for row in totals_s.itertuples() if row.time_s]


def inferred_bound_s(program: ProgramTables) -> float:
    return sum(kind.time_s - kind.unbound_s for kind in inferred_kinds(program))


def uncounted_matmuls_s(program: ProgramTables) -> float:
    """Return the time of the kernels that multiply matrices, but whose FLOPs are unknown."""
    ops = program.ops
    return float(ops.loc[ops["inferred_kind"].isin(MULTIPLYING_KINDS), "time_s"].sum())


def straggler_of(measured: Measured) -> Rank | None:
    return next((rank for rank in measured.ranks if rank.rank == measured.straggler), None)


def recorded_section(record: ProgramRecord) -> dict[str, Any]:
    """Return the keys that a trace from PyTorch's profiler adds to the JSON document."""
    measured = record.measured
    if measured is None or measured.tool != "pytorch":
        return {}
    typical = typical_step(record)
    return {
        "steps": [
            {"name": step.name, "duration_s": step.duration_ns / NS_PER_S, "busy_s": step.busy_ns / NS_PER_S}
            for step in measured.marked_steps
        ],
        "typical_step": typical._asdict() if typical else None,
        "collectives": [_collective_entry(collective) for collective in measured.collectives],
        "ranks": [_rank_entry(rank) for rank in measured.ranks],
        "straggler": measured.straggler,
    }


def _collective_entry(collective: Collective) -> dict[str, Any]:
    return {
        "name": collective.name,
        "group_size": collective.group_size,
        "calls": collective.calls,
        "size_bytes": collective.size_bytes,
        "duration_s": collective.duration_ns / NS_PER_S,
        "bandwidth_bytes_per_s": bandwidth_bytes_per_s(collective),
        "bus_bandwidth_bytes_per_s": bus_bandwidth_bytes_per_s(collective),
        "best_bandwidth_bytes_per_s": collective.best_bytes_per_s,
    }


def _rank_entry(rank: Rank) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "file": rank.file,
        "work_s": rank.work_ns / NS_PER_S,
        "communication_s": rank.communication_ns / NS_PER_S,
        "idle_s": rank.idle_ns / NS_PER_S,
        "collectives_s": rank.collectives_ns / NS_PER_S,
    }
