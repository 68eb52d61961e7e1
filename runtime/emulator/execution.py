"""Emulate one call of a program: the host's part, and each pipeline stage's schedule."""

from itertools import dropwhile, pairwise

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.runtime.compiler.program import Program, Stage
from neuronscope.runtime.emulator.cores.kinds import core_of
from neuronscope.runtime.emulator.host_fallback import copy_ns
from neuronscope.runtime.emulator.pipelines import forward_only, one_forward_one_backward
from neuronscope.runtime.emulator.schedule import Schedule, schedule_stage
from neuronscope.runtime.emulator.tasks import start_times_ns
from neuronscope.runtime.emulator.timing import KernelWork
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import FIXED_KINDS, PERSISTENT_KINDS, Graph, mutated_buffers
from neuronscope.traces.settings.dtypes import SIZE_BYTES
from neuronscope.traces.units import NS_PER_US

DETAILED_BATCHES = 8
"""A training step of up to this many batches is recorded in full."""


class Pass(Struct, frozen=True):
    """A run of a stage's kernels that is one task: forward, backward or the update, or all of them in inference."""

    kernels: range
    start_ns: int
    end_ns: int
    """These two are times in the stage's schedule."""
    offsets_ns: list[int]
    """Each time that the pass runs, it is this much later than in the schedule."""
    last_batch_only: frozenset[int] = frozenset()
    """These kernels run only the last time."""


class Execution(Struct, frozen=True, kw_only=True):
    """The timing of one call of a program."""

    schedules: list[Schedule]
    """Each stage has one schedule, whose passes it follows for every batch."""
    passes: list[list[Pass]]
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
        """Return how much later than in the stage's schedule a kernel runs, for each time that it does."""
        for own in self.passes[stage]:
            if kernel in own.kernels:
                return own.offsets_ns[-1:] if kernel in own.last_batch_only else own.offsets_ns
        raise IndexError(kernel)


def condensed_batches(program: Program) -> range:
    """Return the batches of a long training step that the trace only sums up, as they repeat the ones before them.

    It has in full the batches that fill the pipeline, and so the peak of memory, and the last one.
    """
    return range(max(program.options.pp, DETAILED_BATCHES - 1), program.options.grad_accum - 1)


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
    schedules = [
        schedule_stage(own, stage.plan, core, dma_bytes_per_s, overlap=options.overlap, barriers=stage.pass_starts[1:])
        for own, stage in zip(works, program.stages, strict=True)
    ]
    passes = _place_passes(program, schedules, core.start_ns)
    busy_ns = [sum((each.end_ns - each.start_ns) * len(each.offsets_ns) for each in own) for own in passes]
    device_ns = max(own[-1].offsets_ns[-1] + own[-1].end_ns for own in passes) + core.finish_ns

    # The next training step needs this one's weights, so it cannot fill the bubbles as the next call can.
    queued_ns = device_ns if graph.workload.phase == "train" else core.start_ns + max(busy_ns) + core.finish_ns
    busy_ns[0] += core.start_ns
    busy_ns[-1] += core.finish_ns
    return Execution(
        schedules=schedules,
        passes=passes,
        device_ns=device_ns,
        busy_ns=busy_ns,
        queued_ns=None if graph.workload.phase == "decode" else queued_ns,
        launch_ns=round(device.constants.launch_us * NS_PER_US),
        input_copy_ns=copy_ns(_sent_bytes(graph) * options.microbatches * options.grad_accum, device),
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


def _place_passes(program: Program, schedules: list[Schedule], first_start_ns: int) -> list[list[Pass]]:
    """Make a task of each run of each stage's passes, and find when they start."""
    passes = [_passes_of(stage, schedule) for stage, schedule in zip(program.stages, schedules, strict=True)]
    durations_ns = [[each.end_ns - each.start_ns for each in own] for own in passes]
    if program.graph.workload.phase == "train":
        queues = one_forward_one_backward(durations_ns, program.options.grad_accum)
    else:
        queues = forward_only(durations_ns, program.options.microbatches)
    # A stage starts the runs of a pass in the order of their batches.
    for run, start_ns in start_times_ns(queues, first_start_ns).items():
        placed = passes[run.stage][run.which_pass]
        placed.offsets_ns.append(start_ns - placed.start_ns)
    return passes


def _passes_of(stage: Stage, schedule: Schedule) -> list[Pass]:
    """Return a stage's passes, which have no runs yet."""
    starts_ns = [*(slot.start_ns for slot in schedule.slots), schedule.duration_ns]
    once = frozenset(index for index, kernel in enumerate(stage.kernels) if "once" in kernel[0].node.traits)
    return [
        Pass(range(first, end), starts_ns[first], starts_ns[end], [], once)
        for first, end in pairwise([*stage.pass_starts, len(stage.kernels)])
    ]


def _sent_bytes(graph: Graph) -> int:
    """Count the bytes of the inputs that some operator uses. A decoder's step is handed its encoder's output unused."""
    inputs = {number for number, buffer in enumerate(graph.buffers) if buffer.kind == "input"}
    unused = set(inputs)
    for node in graph.nodes:
        if not unused:
            break
        unused.difference_update(view.buffer for view in node.operands)
    return sum(graph.buffers[number].size_bytes for number in inputs - unused)


def _returned_bytes(graph: Graph) -> int:
    """Count the bytes of the results that are copied to the host: not those that stay, nor those that it has."""
    from_first_on_host = dropwhile(lambda node: not node.host_reason, graph.nodes)
    host_reasons = {view.buffer: node.host_reason for node in from_first_on_host for view in node.written}
    size_bytes = 0
    for view in set(graph.delivered):
        kind = graph.buffers[view.buffer].kind
        is_unchanged_input = kind == "input" and view.buffer not in mutated_buffers(graph.nodes)
        needs_no_copy = is_unchanged_input or kind in (*PERSISTENT_KINDS, *FIXED_KINDS)
        if not needs_no_copy and not host_reasons.get(view.buffer):
            size_bytes += view.distinct_elements * SIZE_BYTES[view.dtype]
    return size_bytes
