"""The trace's record of device and on-chip memory: each buffer's owner, size and lifetime."""

from collections.abc import Iterator, Sequence

from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.execution import Execution
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.runtime.emulator.timing import KernelWork


def buffer_rows(program: Program, index: int, demands: Sequence[KernelWork], execution: Execution) -> Iterator[Row]:
    stage, schedule = program.stages[index], execution.schedules[index]
    slots = schedule.slots

    def rows(space: str, kind: str, name: str, owner: str, size_bytes: int, span: tuple[int, int] | None) -> list[Row]:
        """From an instant to the end of a kernel, each time that it runs; without a span, for the whole execution."""
        spans = [(0, execution.device_ns)]
        if span:
            spans = [(start + span[0], start + slots[span[1]].end_ns) for start in execution.starts_of(index, span[1])]
        fields = {"stage": index, "space": space, "kind": kind, "name": name, "owner": owner, "size_bytes": size_bytes}
        return [fields | {"start_ns": start, "end_ns": end} for start, end in spans if size_bytes and end > start]

    if index == 0:
        yield from rows("hbm", "weights", "(parameters that no kernel reads)", "", program.idle_weight_bytes, None)
    for buffer, placement in stage.plan.placements.items():
        entry, kind = program.graph.buffers[buffer], placement.kind
        name = entry.name or f"{entry.dtype}[{entry.elements}]"
        if kind == "activations":
            span, copies = (slots[placement.first].start_ns, placement.last), 1
        else:
            span, copies = None, 1 if kind == "weights" else program.options.microbatches
        yield from rows("hbm", entry.purpose or kind, name, placement.owner, placement.hbm_bytes * copies, span)
        yield from rows("sbuf", entry.purpose or kind, name, placement.owner, placement.on_chip_bytes, span)
    for prefetch in schedule.prefetches:
        owner = stage.kernels[prefetch.kernel][0].node.module
        yield from rows(
            "sbuf", "weights", "(prefetched)", owner, prefetch.size_bytes, (prefetch.start_ns, prefetch.kernel)
        )
    for number, (kernel, demand) in enumerate(zip(stage.kernels, demands, strict=True)):
        yield from rows(
            "sbuf", "tiles", "(tiles)", kernel[0].node.module, demand.tile_bytes, (slots[number].start_ns, number)
        )
