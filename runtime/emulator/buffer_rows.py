"""The trace's record of device and on-chip memory: each buffer's owner, size and lifetime."""

from collections.abc import Iterator, Sequence

from neuronscope.runtime.emulator.execution import Execution
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.runtime.emulator.timing import Demand
from neuronscope.runtime.program import Program


def buffer_rows(program: Program, index: int, demands: Sequence[Demand], execution: Execution) -> Iterator[Row]:
    stage, schedule, starts_ns = program.stages[index], execution.schedules[index], execution.starts_ns[index]
    slots = schedule.slots

    def rows(
        space: str, kind: str, name: str, owner: str, size_bytes: int, span_ns: tuple[int, int] | None
    ) -> list[Row]:
        """With a span, once for each microbatch; without, for the whole execution."""
        spans = (
            [(start + span_ns[0], start + span_ns[1]) for start in starts_ns] if span_ns else [(0, execution.device_ns)]
        )
        fields = {"stage": index, "space": space, "kind": kind, "name": name, "owner": owner, "size_bytes": size_bytes}
        return [fields | {"start_ns": start, "end_ns": end} for start, end in spans if size_bytes and end > start]

    if index == 0:
        yield from rows("hbm", "weights", "(parameters that no kernel reads)", "", program.idle_weight_bytes, None)
    for buffer, placement in stage.plan.placements.items():
        entry, kind = program.graph.buffers[buffer], placement.kind
        name = entry.name or f"{entry.dtype}[{entry.elements}]"
        if kind == "activations":
            span_ns, copies = (slots[placement.first].start_ns, slots[placement.last].end_ns), 1
        else:
            span_ns, copies = None, 1 if kind == "weights" else len(starts_ns)
        yield from rows("hbm", kind, name, placement.owner, placement.hbm_bytes * copies, span_ns)
        yield from rows("sbuf", kind, name, placement.owner, placement.on_chip_bytes, span_ns)
    for prefetch in schedule.prefetches:
        owner = stage.kernels[prefetch.kernel][0].node.module
        span_ns = prefetch.start_ns, slots[prefetch.kernel].end_ns
        yield from rows("sbuf", "weights", "(prefetched)", owner, prefetch.size_bytes, span_ns)
    for kernel, demand, slot in zip(stage.kernels, demands, slots, strict=True):
        yield from rows(
            "sbuf", "tiles", "(tiles)", kernel[0].node.module, demand.tile_bytes, (slot.start_ns, slot.end_ns)
        )
