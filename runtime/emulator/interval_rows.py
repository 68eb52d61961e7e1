"""The trace's `intervals` table: when each operator keeps each engine, DMA, the links or the host busy."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import attrgetter

import numpy as np
import pyarrow as pa
from msgspec import Struct

from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.execution import Execution, Pass, condensed_batches
from neuronscope.runtime.emulator.host_fallback import HostFallback
from neuronscope.runtime.emulator.schedule import Prefetch, Slot
from neuronscope.runtime.emulator.timing import KernelWork
from neuronscope.runtime.ops.work import split
from neuronscope.traces.schema import (
    BACKGROUND_TRANSFER,
    BACKGROUND_WAIT,
    CONDENSED_ACTIVITIES,
    HOST_ACTIVITIES,
    STEP_PARTS,
    TABLES,
)

_ACTIVITIES_WITHOUT_FLOPS = {"tensor": "transpose", "link": "transfer", "gpsimd": "compute"}
"""A step with no FLOPs has this name on these engines. On the others it is a copy."""


class Interval(Struct, frozen=True, gc=False):
    """A stretch of time on one lane, counted from the stage's start. It stands for all the tiles of one step."""

    row: int
    """The interval belongs to the operator in this row of the `ops` table."""
    lane: str
    activity: str
    start_ns: int
    end_ns: int
    size_bytes: int | None = None


def interval_tables(
    program: Program, stage: int, works: Sequence[KernelWork], execution: Execution, first_row: int, overhead_row: int
) -> Iterator[pa.Table]:
    """Yield the intervals of a stage whose first operator has the row `first_row`, in several parts."""
    schedule = execution.schedules[stage]
    first_rows = list(accumulate(map(len, program.stages[stage].kernels), initial=first_row))
    by_kernel: list[list[Interval]] = []
    for work, slot, row in zip(works, schedule.slots, first_rows, strict=False):
        if work.fallback:
            by_kernel.append([*_host_intervals(work.fallback, slot, row)])
        else:
            by_kernel.append([*_engine_intervals(work, slot, row), *_dma_intervals(work, slot, row)])
        if slot.awaited is not None and _is_in_background(works[slot.awaited]):
            end_ns = slot.released_ns + slot.waiting_ns
            by_kernel[-1].append(Interval(row, "link", BACKGROUND_WAIT, slot.released_ns, end_ns))
    for prefetch in schedule.prefetches:
        index = prefetch.for_kernel
        by_kernel[index].append(_prefetch_interval(prefetch, works[index], first_rows[index]))

    condensed = condensed_batches(program)
    last_batch = program.options.grad_accum * program.options.microbatches - 1
    for number, each in enumerate(execution.passes[stage]):
        runs = list(enumerate(each.offsets_ns, start=last_batch + 1 - len(each.offsets_ns)))
        repeated: list[Interval] = []
        once: list[Interval] = []
        for index in each.kernels:
            (once if index in each.last_batch_only else repeated).extend(by_kernel[index])
        yield _repeated_table(repeated, stage, [run for run in runs if run[0] not in condensed])
        yield _repeated_table(once, stage, runs[-1:])
        if condensed_runs := [run for run in runs if run[0] in condensed]:
            totals = _one_for_each_lane(repeated, each, overhead_row, CONDENSED_ACTIVITIES[STEP_PARTS[number]])
            yield _repeated_table(list(totals), stage, condensed_runs)


def _is_in_background(work: KernelWork) -> bool:
    return work.collective is not None and work.collective.in_background


def _one_for_each_lane(intervals: list[Interval], own_pass: Pass, row: int, activity: str) -> Iterator[Interval]:
    """Condense a pass. Each lane gets one interval, which is as long as all of its own.

    DMA's ends with the pass and the others begin with it, so that together they give the pass's own span.
    """
    busy_ns: Counter[str] = Counter()
    moved_bytes: Counter[str] = Counter()
    for interval in intervals:
        if interval.activity != BACKGROUND_WAIT:
            busy_ns[interval.lane] += interval.end_ns - interval.start_ns
            moved_bytes[interval.lane] += interval.size_bytes or 0
    for lane, lane_ns in busy_ns.items():
        length_ns = min(lane_ns, own_pass.end_ns - own_pass.start_ns)
        start_ns = own_pass.end_ns - length_ns if lane == "dma" else own_pass.start_ns
        yield Interval(row, lane, activity, start_ns, start_ns + length_ns, moved_bytes[lane] or None)


def _host_intervals(fallback: HostFallback, slot: Slot, row: int) -> Iterator[Interval]:
    sizes_bytes = (fallback.to_host_bytes, None, fallback.to_device_bytes, None)
    spans_ns = slot.timing.step_spans_ns
    for activity, (start_ns, end_ns), size_bytes in zip(HOST_ACTIVITIES, spans_ns, sizes_bytes, strict=True):
        yield Interval(row, "host", activity, slot.start_ns + start_ns, slot.start_ns + end_ns, size_bytes)


def _engine_intervals(work: KernelWork, slot: Slot, first_row: int) -> Iterator[Interval]:
    offset_ns = slot.compute_start_ns
    for step, (start_ns, end_ns) in zip(work.steps, slot.timing.step_spans_ns, strict=True):
        activity = "compute" if step.flops else _ACTIVITIES_WITHOUT_FLOPS.get(step.engine, "copy")
        if _is_in_background(work):
            activity = BACKGROUND_TRANSFER
        yield Interval(first_row + step.position, step.engine, activity, offset_ns + start_ns, offset_ns + end_ns)


def _dma_intervals(work: KernelWork, slot: Slot, first_row: int) -> Iterator[Interval]:
    """Yield what is left of each transfer after prefetching. Loads open the kernel's span, and stores close it."""
    timed_transfers = list(zip(work.transfers, slot.timing.transfer_ns, strict=True))
    prefetchable_ns = [transfer.prefetchable_ns(whole_ns) for transfer, whole_ns in timed_transfers]
    prefetched_ns = split(slot.prefetched_ns, prefetchable_ns)

    next_load_ns = slot.start_ns
    next_store_ns = slot.released_ns - slot.timing.store_ns
    for (transfer, whole_ns), done_ns in zip(timed_transfers, prefetched_ns, strict=True):
        duration_ns = whole_ns - done_ns
        if not duration_ns:
            continue
        if transfer.is_store:
            activity = f"store {transfer.kind}"
            start_ns = next_store_ns
            next_store_ns += duration_ns
        else:
            activity = f"load {transfer.kind}"
            start_ns = next_load_ns
            next_load_ns += duration_ns
        size_bytes = transfer.size_bytes * duration_ns // whole_ns
        yield Interval(first_row + transfer.position, "dma", activity, start_ns, start_ns + duration_ns, size_bytes)


def _prefetch_interval(prefetch: Prefetch, work: KernelWork, first_row: int) -> Interval:
    """Give a prefetch to the operator, in the kernel that it serves, that has the most to prefetch."""
    largest = max(work.transfers, key=lambda transfer: transfer.prefetchable_bytes)
    row = first_row + largest.position
    return Interval(row, "dma", "prefetch weights", prefetch.start_ns, prefetch.end_ns, prefetch.size_bytes)


def _repeated_table(intervals: list[Interval], stage: int, runs: list[tuple[int, int]]) -> pa.Table:
    """Return the same intervals for each run, which is a batch's number and its offset. Empty intervals are dropped."""
    schema = TABLES["intervals"]
    intervals = [interval for interval in intervals if interval.end_ns > interval.start_ns]
    batches, offsets_ns = np.repeat(np.array(runs, dtype=np.int64).reshape(-1, 2), len(intervals), axis=0).T
    positions = np.tile(np.arange(len(intervals)), len(runs))
    columns = {
        name: pa.array(list(map(attrgetter(name), intervals)), schema.field(name).type).take(positions)
        for name in Interval.__struct_fields__
    }
    own_columns = {
        "program": np.full(len(positions), 0),
        "stage": np.full(len(positions), stage),
        "microbatch": batches,
        "start_ns": columns["start_ns"].to_numpy() + offsets_ns,
        "end_ns": columns["end_ns"].to_numpy() + offsets_ns,
    }
    return pa.table(columns | own_columns, schema=schema)
