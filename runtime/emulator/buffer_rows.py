"""The trace's `buffers` table: the owner, size and lifetime of everything in device and on-chip memory."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.execution import Execution, condensed_batches
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.runtime.emulator.schedule import Schedule
from neuronscope.runtime.emulator.timing import KernelWork


class _Lifetime(Struct, frozen=True, gc=False):
    """The time from an instant of a stage's schedule to the end of a kernel. It recurs whenever that kernel runs."""

    start_ns: int
    first_kernel: int
    """The instant lies in this kernel's pass."""
    last_kernel: int


class _Allocation(Struct, frozen=True, gc=False):
    """Some memory in HBM or SBUF, and what it holds."""

    space: str
    kind: str
    name: str
    owner: str
    size_bytes: int
    lifetime: _Lifetime | None = None
    """An allocation without a lifetime lasts for the whole execution."""


def buffer_rows(program: Program, stage: int, works: Sequence[KernelWork], execution: Execution) -> Iterator[Row]:
    """Yield a row for each time that a stage holds something in memory."""
    condensed = condensed_batches(program)
    for allocation in _allocations(program, stage, works, execution.schedules[stage]):
        if allocation.size_bytes:
            yield from _rows(allocation, stage, _spans_ns(allocation.lifetime, stage, execution, condensed))
    saved_bytes = program.stages[stage].plan.saved_bytes
    if condensed and saved_bytes:
        forward, backward, _ = execution.passes[stage]
        spans_ns = [
            (forward.offsets_ns[batch] + forward.start_ns, backward.offsets_ns[batch] + backward.end_ns)
            for batch in condensed
        ]
        yield from _rows(_Allocation("hbm", "saved activations", "(a whole batch)", "", saved_bytes), stage, spans_ns)


def _rows(allocation: _Allocation, stage: int, spans_ns: list[tuple[int, int]]) -> Iterator[Row]:
    for start_ns, end_ns in spans_ns:
        if end_ns > start_ns:
            yield {
                "stage": stage,
                "space": allocation.space,
                "kind": allocation.kind,
                "name": allocation.name,
                "owner": allocation.owner,
                "size_bytes": allocation.size_bytes,
                "start_ns": start_ns,
                "end_ns": end_ns,
            }


def _spans_ns(lifetime: _Lifetime | None, stage: int, execution: Execution, condensed: range) -> list[tuple[int, int]]:
    """Return a span for each batch. It may begin in one pass and end in another, which has its own offsets."""
    if lifetime is None:
        return [(0, execution.device_ns)]
    end_ns = execution.schedules[stage].slots[lifetime.last_kernel].end_ns
    first_offsets_ns = execution.starts_of(stage, lifetime.first_kernel)
    last_offsets_ns = execution.starts_of(stage, lifetime.last_kernel)
    if len(first_offsets_ns) != len(last_offsets_ns):
        return [(first_offsets_ns[-1] + lifetime.start_ns, last_offsets_ns[-1] + end_ns)]
    batches: Sequence[int] = range(len(first_offsets_ns))
    if condensed:
        batches = [*batches[: condensed.start], *batches[condensed.stop :]]
    return [(first_offsets_ns[batch] + lifetime.start_ns, last_offsets_ns[batch] + end_ns) for batch in batches]


def _allocations(
    program: Program, stage: int, works: Sequence[KernelWork], schedule: Schedule
) -> Iterator[_Allocation]:
    """Yield the planned buffers of a stage, then its prefetched weights, and then the tiles of its kernels."""
    if stage == 0:
        yield _Allocation("hbm", "weights", "(parameters that no kernel reads)", "", program.idle_weight_bytes)
    if program.resident_bytes:
        yield _Allocation("hbm", "weights", "(the other components)", "", program.resident_bytes[stage])

    for number, placement in program.stages[stage].plan.placements.items():
        buffer = program.graph.buffers[number]
        kind = buffer.purpose or placement.kind
        name = buffer.name or f"{buffer.dtype}[{buffer.elements}]"
        lifetime = None
        if placement.kind == "activations":
            lifetime = _Lifetime(schedule.slots[placement.first].start_ns, placement.first, placement.last)
        # Each microbatch has its own inputs, outputs and cache.
        copies = 1 if placement.kind in ("weights", "activations") else program.options.microbatches
        yield _Allocation("hbm", kind, name, placement.owner, placement.hbm_bytes * copies, lifetime)
        yield _Allocation("sbuf", kind, name, placement.owner, placement.on_chip_bytes, lifetime)

    owners = [kernel[0].node.module for kernel in program.stages[stage].kernels]
    for prefetch in schedule.prefetches:
        lifetime = _Lifetime(prefetch.start_ns, prefetch.for_kernel, prefetch.for_kernel)
        yield _Allocation("sbuf", "weights", "(prefetched)", owners[prefetch.for_kernel], prefetch.size_bytes, lifetime)

    for index, (owner, work) in enumerate(zip(owners, works, strict=True)):
        if work.collective:  # It goes from HBM to HBM, beside the kernels that have SBUF.
            continue
        lifetime = _Lifetime(schedule.slots[index].start_ns, index, index)
        yield _Allocation("sbuf", "tiles", "(tiles)", owner, work.tile_bytes, lifetime)
