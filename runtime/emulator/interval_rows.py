"""The trace's `intervals` table: when each operator keeps each engine, DMA, the links or the host busy."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import attrgetter

import numpy as np
import pyarrow as pa
from msgspec import Struct

from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.execution import Execution
from neuronscope.runtime.emulator.host_fallback import HostFallback
from neuronscope.runtime.emulator.schedule import Prefetch, Slot
from neuronscope.runtime.emulator.timing import KernelWork
from neuronscope.runtime.ops.work import split
from neuronscope.traces.schema import HOST_ACTIVITIES, TABLES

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
    program: Program, stage: int, works: Sequence[KernelWork], execution: Execution, first_row: int
) -> Iterator[pa.Table]:
    """Yield the intervals of a stage whose first operator has the row `first_row`, in several parts."""
    schedule = execution.schedules[stage]
    first_rows = list(accumulate(map(len, program.stages[stage].kernels), initial=first_row))

    # With accumulated gradients, some kernels run at every start and the rest only at the last.
    by_repeats: dict[int, list[Interval]] = defaultdict(list)
    for index, (work, slot) in enumerate(zip(works, schedule.slots, strict=True)):
        intervals = by_repeats[len(execution.starts_of(stage, index))]
        if work.fallback:
            intervals.extend(_host_intervals(work.fallback, slot, first_rows[index]))
        else:
            intervals.extend(_engine_intervals(work, slot, first_rows[index]))
            intervals.extend(_dma_intervals(work, slot, first_rows[index]))
    for prefetch in schedule.prefetches:
        index = prefetch.for_kernel
        intervals = by_repeats[len(execution.starts_of(stage, index))]
        intervals.append(_prefetch_interval(prefetch, works[index], first_rows[index]))

    numbered_starts = list(enumerate(execution.starts_ns[stage]))
    for repeats, intervals in by_repeats.items():
        yield from _repeated_tables(intervals, stage, numbered_starts[-repeats:])


def _host_intervals(fallback: HostFallback, slot: Slot, row: int) -> Iterator[Interval]:
    sizes_bytes = (fallback.to_host_bytes, None, fallback.to_device_bytes, None)
    spans_ns = slot.timing.step_spans_ns
    for activity, (start_ns, end_ns), size_bytes in zip(HOST_ACTIVITIES, spans_ns, sizes_bytes, strict=True):
        yield Interval(row, "host", activity, slot.start_ns + start_ns, slot.start_ns + end_ns, size_bytes)


def _engine_intervals(work: KernelWork, slot: Slot, first_row: int) -> Iterator[Interval]:
    offset_ns = slot.compute_start_ns
    for step, (start_ns, end_ns) in zip(work.steps, slot.timing.step_spans_ns, strict=True):
        activity = "compute" if step.flops else _ACTIVITIES_WITHOUT_FLOPS.get(step.engine, "copy")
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


def _repeated_tables(
    intervals: list[Interval], stage: int, numbered_starts: list[tuple[int, int]]
) -> Iterator[pa.Table]:
    """Yield a table of the same intervals for each microbatch, shifted to its start. Empty intervals are dropped."""
    schema = TABLES["intervals"]
    intervals = [interval for interval in intervals if interval.end_ns > interval.start_ns]
    columns = {}
    for name in Interval.__struct_fields__:
        columns[name] = pa.array(list(map(attrgetter(name), intervals)), schema.field(name).type)
    for microbatch, offset_ns in numbered_starts:
        own_columns = {
            "program": np.full(len(intervals), 0),
            "stage": np.full(len(intervals), stage),
            "microbatch": np.full(len(intervals), microbatch),
            "start_ns": columns["start_ns"].to_numpy() + offset_ns,
            "end_ns": columns["end_ns"].to_numpy() + offset_ns,
        }
        yield pa.table(columns | own_columns, schema=schema)
