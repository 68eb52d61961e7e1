"""Emulate one call of a program: the host's part, and each pipeline stage's schedule."""

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.cores.kinds import core_of
from neuronscope.runtime.emulator.host_fallback import copy_ns
from neuronscope.runtime.emulator.schedule import Schedule, schedule_stage
from neuronscope.runtime.emulator.timing import KernelWork
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import FIXED_KINDS, PERSISTENT_KINDS, Graph
from neuronscope.traces.settings.dtypes import SIZE_BYTES
from neuronscope.traces.units import NS_PER_US


class Execution(Struct, frozen=True, kw_only=True):
    """The timing of one call of a program."""

    schedules: list[Schedule]
    """Each stage has one schedule, which it follows for every microbatch."""
    starts_ns: list[list[int]]
    """Each stage starts each microbatch, or each batch whose gradients are accumulated, at these times."""
    looped_kernels: int | None
    """With accumulated gradients, this many kernels run at each of those starts. The rest follow only the last."""
    device_ns: int
    busy_ns: list[int]
    """Each stage is busy for this long. The first one's time has the device's start, and the last one's its finish."""
    queued_ns: int | None
    """With calls queued, one completes this often. It is None where each call needs the last one's result."""
    launch_ns: int
    input_copy_ns: int
    output_copy_ns: int

    @property
    def host_ns(self) -> int:
        return self.launch_ns + self.input_copy_ns + self.output_copy_ns

    @property
    def without_host(self) -> "Execution":
        """This is the device's part alone."""
        return replace(self, launch_ns=0, input_copy_ns=0, output_copy_ns=0)

    def starts_of(self, stage: int, kernel: int) -> list[int]:
        """Return those starts of a stage after which the kernel runs."""
        runs_once = self.looped_kernels is not None and kernel >= self.looped_kernels
        return self.starts_ns[stage][-1:] if runs_once else self.starts_ns[stage]


def program_work(program: Program) -> list[list[KernelWork]]:
    """Return the work of each kernel of each stage. It does not depend on the calibrated constants."""
    core = core_of(program.device)
    return [core.stage_work(stage, program.graph, program.options) for stage in program.stages]


def schedule_execution(program: Program, works: list[list[KernelWork]], device: Device) -> Execution:
    """Place a program's work in time. `device` is the program's own, except when calibration tries other constants."""
    options = program.options
    graph = program.graph
    core = core_of(device)
    dma_bytes_per_s = _dma_bytes_per_s(program, device)
    looped_kernels = program.stages[0].looped_kernels if options.grad_accum > 1 else None
    schedules = [
        schedule_stage(stage_works, stage.plan, core, dma_bytes_per_s, overlap=options.overlap, barrier=looped_kernels)
        for stage_works, stage in zip(works, program.stages, strict=True)
    ]

    busy_ns = [schedule.duration_ns * options.microbatches for schedule in schedules]
    if looped_kernels:
        gap_ns = round(device.constants.kernel_gap_us * NS_PER_US)
        last_looped = schedules[0].slots[looped_kernels - 1]
        loop_ns = last_looped.released_ns + last_looped.waiting_ns + gap_ns
        starts_ns = [[core.start_ns + loop_ns * repeat for repeat in range(options.grad_accum)]]
        busy_ns[0] += loop_ns * (options.grad_accum - 1)
        end_ns = core.start_ns + busy_ns[0]
    else:
        starts_ns = _pipeline_starts_ns(schedules, options.microbatches, core.start_ns)
        end_ns = starts_ns[-1][-1] + schedules[-1].duration_ns

    queued_ns = core.start_ns + max(busy_ns) + core.finish_ns
    busy_ns[0] += core.start_ns
    busy_ns[-1] += core.finish_ns
    input_bytes = sum(buffer.size_bytes for buffer in graph.buffers if buffer.kind == "input")
    return Execution(
        schedules=schedules,
        starts_ns=starts_ns,
        looped_kernels=looped_kernels,
        device_ns=end_ns + core.finish_ns,
        busy_ns=busy_ns,
        queued_ns=None if graph.workload.phase == "decode" else queued_ns,
        launch_ns=round(device.constants.launch_us * NS_PER_US),
        input_copy_ns=copy_ns(input_bytes * options.microbatches * options.grad_accum, device),
        output_copy_ns=copy_ns(_returned_bytes(graph) * options.microbatches, device),
    )


def _dma_bytes_per_s(program: Program, device: Device) -> float:
    """Return one core's DMA rate.

    The cores of a chip share its memory, which holds them back only on Inf1 and, barely, on Trn2. Pipeline stages
    that keep their weights on chip do not compete for it.
    """
    options = program.options
    competing_stages = 1 if device.pins_pipeline_weights else options.pp
    competing_cores = min(device.cores_per_chip, options.ranks * options.dp * competing_stages)
    own_bytes_per_s = device.bandwidth_bytes_per_s * device.constants.dma_efficiency
    return min(own_bytes_per_s, device.chip_bandwidth_bytes_per_s / competing_cores)


def _pipeline_starts_ns(schedules: list[Schedule], microbatches: int, first_start_ns: int) -> list[list[int]]:
    """Return when each stage starts each microbatch: as soon as that has arrived and the stage is free."""
    starts_ns = []
    arrivals_ns = [first_start_ns] * microbatches
    for schedule in schedules:
        stage_starts_ns = []
        free_ns = 0
        for arrival_ns in arrivals_ns:
            start_ns = max(arrival_ns, free_ns)
            stage_starts_ns.append(start_ns)
            free_ns = start_ns + schedule.duration_ns
        starts_ns.append(stage_starts_ns)
        arrivals_ns = [start_ns + schedule.duration_ns for start_ns in stage_starts_ns]
    return starts_ns


def _returned_bytes(graph: Graph) -> int:
    """Count the bytes of the results that are copied to the host: not those that stay, nor those that it has."""
    host_reasons = {view.buffer: node.host_reason for node in graph.nodes for view in node.written}
    size_bytes = 0
    for view in set(graph.delivered):
        needs_no_copy = graph.buffers[view.buffer].kind in (*PERSISTENT_KINDS, *FIXED_KINDS)
        if not needs_no_copy and not host_reasons.get(view.buffer):
            size_bytes += view.distinct_elements * SIZE_BYTES[view.dtype]
    return size_bytes
