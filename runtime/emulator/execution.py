"""Emulate one call of a program: the host's part, and each pipeline stage's schedule."""

from msgspec import Struct

from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.cores.kinds import core_of
from neuronscope.runtime.emulator.host_fallback import copy_ns
from neuronscope.runtime.emulator.schedule import Schedule, schedule_stage
from neuronscope.runtime.emulator.timing import KernelWork
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import PERSISTENT_KINDS
from neuronscope.traces.settings.dtypes import SIZE_BYTES


class Execution(Struct, frozen=True, kw_only=True):
    schedules: list[Schedule]
    starts_ns: list[list[int]]
    """When each stage starts each microbatch."""
    looped_kernels: int | None
    """With accumulated gradients, the kernels that run at each of those starts. The rest follow the last."""
    device_ns: int
    queued_ns: int | None
    launch_ns: int
    input_copy_ns: int
    output_copy_ns: int

    def starts_of(self, stage: int, kernel: int) -> list[int]:
        is_once = self.looped_kernels is not None and kernel >= self.looped_kernels
        return self.starts_ns[stage][-1:] if is_once else self.starts_ns[stage]


def program_work(program: Program) -> list[list[KernelWork]]:
    return [core_of(program.device).stage_work(stage, program.graph, program.options) for stage in program.stages]


def dma_bytes_per_s(program: Program, device: Device) -> float:
    """Cores on one chip share its memory, which holds them back only on Inf1 and, barely, on Trn2."""
    options = program.options
    sharing = min(device.cores_per_chip, options.tp * options.dp * (1 if device.pins_pipeline_weights else options.pp))
    own = device.bandwidth_bytes_per_s * device.constants.dma_efficiency
    return min(own, device.chip_bandwidth_bytes_per_s / sharing)


def schedule_execution(program: Program, demands: list[list[KernelWork]], device: Device) -> Execution:
    """`device` is the program's own, except when calibration tries other constants."""
    options, graph, constants = program.options, program.graph, device.constants
    core = core_of(device)
    rate = dma_bytes_per_s(program, device)
    looped = program.stages[0].looped_kernels if options.grad_accum > 1 else None
    schedules = [
        schedule_stage(stage_demand, stage.plan, core, rate, overlap=options.overlap, barrier=looped)
        for stage_demand, stage in zip(demands, program.stages, strict=True)
    ]
    start_ns, finish_ns = core.start_ns, core.finish_ns
    ready_ns = [start_ns] * options.microbatches
    starts_ns = []
    for schedule in schedules:
        starts, free_ns = [], 0
        for microbatch, arrival_ns in enumerate(ready_ns):
            starts.append(max(arrival_ns, free_ns))
            ready_ns[microbatch] = free_ns = starts[-1] + schedule.duration_ns
        starts_ns.append(starts)
    slowest_ns = max(schedule.duration_ns for schedule in schedules)
    if looped:
        loop_ns = schedules[0].slots[looped - 1].end_ns + round(constants.kernel_gap_us * 1000)
        starts_ns = [[start_ns + loop_ns * repeat for repeat in range(options.grad_accum)]]
        slowest_ns += loop_ns * (options.grad_accum - 1)
        ready_ns = [start_ns + slowest_ns]

    on_host = {view.buffer: node.host_reason for node in graph.nodes for view in node.written}
    returned = {view for view in graph.outputs if graph.buffers[view.buffer].kind not in PERSISTENT_KINDS}
    input_bytes = sum(buffer.size_bytes for buffer in graph.buffers if buffer.kind == "input")
    output_bytes = sum(
        view.distinct_elements * SIZE_BYTES[view.dtype] for view in returned if not on_host.get(view.buffer)
    )
    return Execution(
        schedules=schedules,
        starts_ns=starts_ns,
        looped_kernels=looped,
        device_ns=ready_ns[-1] + finish_ns,
        queued_ns=None
        if graph.workload.phase == "decode"
        else start_ns + slowest_ns * options.microbatches + finish_ns,
        launch_ns=round(constants.launch_us * 1000),
        input_copy_ns=copy_ns(input_bytes * options.microbatches * options.grad_accum, device),
        output_copy_ns=copy_ns(output_bytes * options.microbatches, device),
    )
