"""The steps, collectives, ranks and inferred kernels of a trace from PyTorch's profiler, in words and tables."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from neuronscope.profiler.analysis import recorded
from neuronscope.profiler.analysis.operators import UNCLASSIFIED
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.recordings import Rank, Step
from neuronscope.traces.schema import Measured, ProgramRecord
from neuronscope.traces.units import (
    NS_PER_S,
    UNKNOWN,
    format_bandwidth,
    format_bytes,
    format_seconds,
    format_share,
    plural,
)
from neuronscope.viewer.wording.figures import Figure

MAX_ROWS = 12
_NOTABLE_IDLE_SHARE = 0.1
_NOTABLE_INFERRED_SHARE = 0.01
_NOTABLE_UNKNOWN_SHARE = 0.1
_Item = TypeVar("_Item")


class Listed(NamedTuple):
    """A small table. Each row holds its cells by their headers, and its first cell is a name."""

    title: str
    rows: list[dict[str, str]]
    remark: str


def _seconds(time_ns: int) -> str:
    return format_seconds(time_ns / NS_PER_S)


def step_verdict(record: ProgramRecord) -> str | None:
    """Return a headline such as "115 ms a step: the median of 6, from 82.0 ms to 166 ms"."""
    typical = recorded.typical_step(record)
    if typical is None:
        return None
    time = f"{format_seconds(typical.median_s)} a step"
    if typical.steps == 1:
        return f"{time}; its work takes {format_seconds(typical.busy_s)} on the device."
    spread = f"from {format_seconds(typical.shortest_s)} to {format_seconds(typical.longest_s)}"
    return f"{time}: the median of {typical.steps}, {spread}."


def remarks_on_bounds(program: ProgramTables) -> list[str]:
    """Say how much of the device's time is idle, has an inferred bound, or has none, where each is notable."""
    remarks = []
    idle_share = recorded.idle_share(program)
    if idle_share >= _NOTABLE_IDLE_SHARE:
        remarks.append(f"It is idle for {format_share(idle_share)}")
    inferred_share = program.share_of_rows(recorded.inferred_bound_s(program))
    if inferred_share >= _NOTABLE_INFERRED_SHARE:
        remarks.append(f"The bound of {format_share(inferred_share)} is inferred")
    unknown_share = program.share_of_rows(program.summary.time_by_bound_s.get(UNCLASSIFIED) or 0)
    if unknown_share >= _NOTABLE_UNKNOWN_SHARE:
        remarks.append(f"The bound of {format_share(unknown_share)} is unknown")
    return remarks


def step_figure(program: ProgramTables) -> Figure | None:
    typical = recorded.typical_step(program.record)
    if typical is None:
        return None
    whole = f"the other figures cover the whole recording, {format_seconds(program.whole_s)}"
    return Figure("Step", format_seconds(typical.median_s), f"busy for {format_seconds(typical.busy_s)}; {whole}")


def memory_figure(record: ProgramRecord) -> Figure:
    measured = record.measured
    if measured is None or measured.peak_memory_bytes is None:
        return Figure("Memory", UNKNOWN, "record it with profile_memory=True" if record.knows_host else "")
    remarks = ["allocated at the peak"]
    if measured.reserved_memory_bytes:
        remarks.append(f"{format_bytes(measured.reserved_memory_bytes)} reserved")
    if record.hardware.memory_bytes:
        remarks.append(f"the device has {format_bytes(record.hardware.memory_bytes)}")
    return Figure("Memory", format_bytes(measured.peak_memory_bytes), "; ".join(remarks))


def describe_straggler(record: ProgramRecord) -> str | None:
    """Say which rank of a folder the others wait for, and which rank is shown."""
    measured = record.measured
    if measured is None or not measured.ranks:
        return None
    straggler = recorded.straggler_of(measured)
    if straggler is None:
        return f"No straggler was found among {len(measured.ranks)} ranks. Rank {measured.ranks[0].rank} is shown."
    others = [rank for rank in measured.ranks if rank is not straggler] or [straggler]
    times_ns = [(rank.work_ns, rank.idle_ns, rank.collectives_ns) for rank in others]
    work, idle, collectives = (_seconds(sum(column) // len(others)) for column in zip(*times_ns, strict=True))
    evidence = (
        f"it works for {_seconds(straggler.work_ns)}, idles for {_seconds(straggler.idle_ns)} and spends "
        f"{_seconds(straggler.collectives_ns)} in collectives, where the others average {work}, {idle} and "
        f"{collectives}"
    )
    return f"Rank {straggler.rank} is the straggler, and is shown: {evidence}."


def tables(program: ProgramTables) -> list[Listed]:
    """Return the tables that a measurement has the figures for."""
    measured = program.record.measured
    if measured is None:
        return []
    found = [_ranks(measured), _steps(measured.marked_steps), _collectives(measured), _inferred(program)]
    return [table for table in found if table.rows]


def _extremes(items: Sequence[_Item], key: Callable[[_Item], int]) -> list[_Item]:
    """Keep the least and the greatest of a long list, in their own order."""
    if len(items) <= MAX_ROWS:
        return list(items)
    ranked = sorted(range(len(items)), key=lambda position: key(items[position]))
    return [items[position] for position in sorted(ranked[: MAX_ROWS // 2] + ranked[-MAX_ROWS // 2 :])]


def _describe_omitted(count: int, noun: str) -> str:
    return f" These are the extremes of {plural(count, noun)}; the JSON has all." if count > MAX_ROWS else ""


def _steps(steps: Sequence[Step]) -> Listed:
    rows = [
        {"Step": step.name, "Duration": _seconds(step.duration_ns), "Device busy": _seconds(step.busy_ns)}
        for step in _extremes(steps, lambda step: step.duration_ns)
    ]
    remark = "A step's duration is the host's. The device is busy with what the step launched, whenever that ran."
    return Listed("Steps", rows if len(rows) > 1 else [], remark + _describe_omitted(len(steps), "step"))


def _ranks(measured: Measured) -> Listed:
    straggler = recorded.straggler_of(measured)

    def order(rank: Rank) -> int:
        return -1 if rank is straggler else rank.collectives_ns

    rows = [
        {
            "Rank": f"{rank.rank} (straggler)" if rank is straggler else str(rank.rank),
            "Work": _seconds(rank.work_ns),
            "Communication": _seconds(rank.communication_ns),
            "Idle": _seconds(rank.idle_ns),
            "In collectives": _seconds(rank.collectives_ns),
        }
        for rank in _extremes(measured.ranks, order)
    ]
    remark = "Communication is the time in collectives that no work hid. The last rank to join them waits least."
    return Listed("Ranks", rows, remark + _describe_omitted(len(measured.ranks), "rank"))


def _collectives(measured: Measured) -> Listed:
    rows = [
        {
            "Collective": collective.name,
            "Ranks": str(collective.group_size or UNKNOWN),
            "Calls": f"{collective.calls:,}",
            "Size": format_bytes(collective.size_bytes),
            "Time": _seconds(collective.duration_ns),
            "Bandwidth": format_bandwidth(recorded.bandwidth_bytes_per_s(collective)),
            "Best": format_bandwidth(collective.best_bytes_per_s),
            "Bus": format_bandwidth(recorded.bus_bandwidth_bytes_per_s(collective)),
        }
        for collective in measured.collectives[:MAX_ROWS]
    ]
    remark = (
        "Size and time are of all calls. The time includes waiting for other ranks, so the best call is nearer to the "
        "links' speed. Bus is the bandwidth on one rank's link, as nccl-tests gives it."
    )
    if len(measured.collectives) > MAX_ROWS:
        remark += f" The JSON has {len(measured.collectives) - MAX_ROWS} more."
    return Listed("Collectives", rows, remark)


def _inferred(program: ProgramTables) -> Listed:
    rows = [
        {
            "Kind": kind.kind,
            "Time": format_seconds(kind.time_s),
            "Share": format_share(program.share_of_rows(kind.time_s)),
            "Bound": _describe_inferred_bound(kind),
        }
        for kind in recorded.inferred_kinds(program)
    ]
    remark = "The file has too little to count these. Their kinds and bounds are inferred from names and grids."
    return Listed("Inferred kernels", rows, remark)


def _describe_inferred_bound(kind: recorded.InferredKind) -> str:
    times_s = {
        "compute": kind.compute_s,
        "memory": kind.time_s - kind.compute_s - kind.unbound_s,
        UNKNOWN: kind.unbound_s,
    }
    shares = {bound: time_s / kind.time_s for bound, time_s in times_s.items() if time_s >= 0.005 * kind.time_s}
    if len(shares) == 1:
        return next(iter(shares))
    return ", ".join(f"{bound} {format_share(share)}" for bound, share in shares.items())
