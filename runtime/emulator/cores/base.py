"""What every kind of core provides, and the timing that all kinds share.

A kernel is timed in two steps. `stage_work` counts what it asks of the hardware, at the published rates, and
`time_kernel` turns that into time with the calibrated constants. Calibration repeats only the second step.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import ceil

from msgspec.structs import replace

from neuronscope.runtime.compiler.fuse import Kernel, template_of
from neuronscope.runtime.compiler.memory import TILE_SHARE
from neuronscope.runtime.compiler.program import Stage
from neuronscope.runtime.emulator.host_fallback import HostFallback, activity_durations_ns, find_fallbacks
from neuronscope.runtime.emulator.links import LinkTime, link_time
from neuronscope.runtime.emulator.timing import Collective, EngineStep, KernelWork, Timing
from neuronscope.runtime.emulator.traffic import kernel_traffic, memory_around
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Graph, Node
from neuronscope.runtime.ir.mesh import group_along
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import HOST_ACTIVITIES
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import NS_PER_S, NS_PER_US


class Core(ABC):
    """A kind of core times kernels on one device. It is also the compiler's `Target`.

    A new kind defines `engine_steps`, and overrides the fixed costs and the limits that it has.
    """

    start_ns = 0
    """The device takes this long before its first kernel."""
    finish_ns = 0
    """The device takes this long after its last kernel."""
    least_transfer_ns = 0
    """A DMA instruction takes at least this long, however little it moves."""
    needs_static_shapes = False

    def __init__(self, device: Device) -> None:
        self.device = device

    # Each kind of core has its own answers to these.

    @abstractmethod
    def engine_steps(self, kernel: Kernel, graph: Graph) -> tuple[EngineStep, ...]:
        """List what each engine does for a kernel, in order, with its time at the published rate."""

    def step_ns(self, step: EngineStep) -> int:
        """Return how long a step takes, with the calibrated constants."""
        return ceil(step.ideal_ns)

    def stall_ns(self, work: KernelWork, timing: Timing) -> int:
        """Return how long a kernel takes beyond the longer of its transfers and its compute."""
        return 0

    def notes(self, graph: Graph, matmul_dtypes: set[str]) -> tuple[Note, ...]:
        """Say what this kind of core assumes of a program that multiplies in these types."""
        return ()

    def why_on_host(self, node: Node) -> str | None:
        """Say why no core of this kind can run the operator, or return None if it can."""
        return None

    def check_cast_type(self, dtype: str) -> None:
        """Raise if `--auto-cast` cannot cast to this type. By default, a wider type stands in for a missing one."""
        return None

    # The emulator calls these two.

    def stage_work(self, stage: Stage, graph: Graph, options: Options) -> list[KernelWork]:
        """Work out what each kernel asks of the engines, DMA, the links and the host."""
        fallbacks = find_fallbacks(stage.kernels, graph)
        awaited = _awaited_collectives(stage.kernels)
        distinct: dict[KernelWork, KernelWork] = {}
        known: dict[object, KernelWork] = {}
        works = []
        for index, kernel in enumerate(stage.kernels):
            if index in fallbacks:
                work = _host_work(kernel[0].node, fallbacks[index])
            else:
                key = template_of(kernel), memory_around(kernel, stage.plan, index)
                if key not in known:
                    known[key] = self._device_work(stage, index, graph, options)
                work = known[key]
            if index in awaited:
                work = replace(work, awaits=awaited[index])
            # Equal kernels share one record, which saves memory and makes looking it up quick.
            works.append(distinct.setdefault(work, work))
        return works

    def time_kernel(self, work: KernelWork, dma_bytes_per_s: float) -> Timing:
        """Turn a kernel's work into time, with the calibrated constants."""
        if work.fallback:
            return self._time_fallback(work.fallback)

        transfer_ns = []
        load_ns = store_ns = prefetchable_ns = prefetchable_bytes = 0
        for transfer in work.transfers:
            moving_ns = ceil(transfer.size_bytes / (dma_bytes_per_s * transfer.dma_share) * NS_PER_S)
            duration_ns = max(moving_ns, transfer.instructions * self.least_transfer_ns)
            transfer_ns.append(duration_ns)
            if transfer.is_store:
                store_ns += duration_ns
            else:
                load_ns += duration_ns
                prefetchable_ns += transfer.prefetchable_ns(duration_ns)
                prefetchable_bytes += transfer.prefetchable_bytes

        spans_ns = self._step_spans_ns(work)
        compute_ns = spans_ns[-1][1] if spans_ns else 0
        timing = Timing(
            step_spans_ns=spans_ns,
            compute_ns=compute_ns,
            transfer_ns=transfer_ns,
            load_ns=load_ns,
            store_ns=store_ns,
            prefetchable_ns=prefetchable_ns,
            prefetchable_bytes=prefetchable_bytes,
        )
        if work.collective:
            return self._time_collective(work.collective, timing)
        stall_ns = self.stall_ns(work, timing)
        if work.is_training:
            inference_ns = max(load_ns + store_ns, compute_ns) + stall_ns
            stall_ns += round(inference_ns / self.device.constants.training_efficiency) - inference_ns
        return replace(timing, stall_ns=stall_ns)

    # The compiler calls these two to divide a program into pipeline stages.

    def kernel_costs_ns(self, stage: Stage, graph: Graph, options: Options) -> list[float]:
        """Estimate the time of each kernel alone, less that of loading the weights that a pipeline keeps on chip."""
        constants = self.device.constants
        dma_bytes_per_s = self.device.bandwidth_bytes_per_s * constants.dma_efficiency
        gap_ns = constants.kernel_gap_us * NS_PER_US
        pinned_share = self._pinned_weight_share(stage, options)
        costs_ns = []
        for work in self.stage_work(stage, graph, options):
            timing = self.time_kernel(work, dma_bytes_per_s)
            dma_ns = timing.load_ns + timing.store_ns - pinned_share * timing.prefetchable_ns
            costs_ns.append(max(timing.compute_ns, dma_ns) + gap_ns)
        return costs_ns

    def send_ns(self, size_bytes: int, options: Options) -> float:
        """Return how long one stage takes to send a buffer to the next."""
        return link_time(Collective("send", size_bytes, group_along("pp", options)), self.device).total_ns

    def _device_work(self, stage: Stage, index: int, graph: Graph, options: Options) -> KernelWork:
        kernel = stage.kernels[index]
        transfers, tile_bytes = kernel_traffic(kernel, graph, stage.plan, index)
        if kernel[0].work.role == "collective":
            node = kernel[0].node
            link_step = EngineStep(position=0, engine="link", ideal_ns=0, dtype=node.output.dtype)
            return KernelWork((link_step,), transfers, tile_bytes, collective=_collective_of(node, graph, options))
        return KernelWork(
            self.engine_steps(kernel, graph), transfers, tile_bytes, is_training=stage.plan.passes is not None
        )

    def _step_spans_ns(self, work: KernelWork) -> list[tuple[int, int]]:
        """Return when each step starts and ends.

        Tiles flow from one step to the next, so a step may start before the previous one has ended. It cannot end
        before that one does, and it must wait until its own engine is free.
        """
        constants = self.device.constants
        spans_ns = []
        engine_free_ns: dict[str, int] = {}
        previous_end_ns = previous_duration_ns = 0
        for step in work.steps:
            duration_ns = self.step_ns(step)
            overlap = constants.engine_overlap if step.overlap is None else step.overlap
            hidden_ns = int(overlap * min(duration_ns, previous_duration_ns))
            start_ns = max(previous_end_ns - hidden_ns, engine_free_ns.get(step.engine, 0))
            end_ns = start_ns + duration_ns
            spans_ns.append((start_ns, end_ns))
            engine_free_ns[step.engine] = end_ns
            previous_end_ns = end_ns
            previous_duration_ns = duration_ns
        return spans_ns

    def _time_collective(self, collective: Collective, transfers: Timing) -> Timing:
        """Add the time on the links to that of a collective's transfers."""
        time = link_time(collective, self.device)
        # The schedule has only the part that holds the core up. That share is known only for the links inside a node.
        if collective.is_partly_hidden and collective.group.ranks <= self.device.node_cores:
            share = self.device.constants.exposed_collective_share
            time = LinkTime(time.latency_ns * share, time.moving_ns * share)
        total_ns = ceil(time.total_ns)
        if collective.in_background:
            # Its bytes trickle out at the links' pace, which is a small share of what DMA and HBM can move.
            no_waits_ns = [0] * len(transfers.transfer_ns)
            return Timing(step_spans_ns=[(0, total_ns)], compute_ns=total_ns, transfer_ns=no_waits_ns, held_ns=0)
        # A collective moves its data with the core's own DMA engines, and keeps them for part of its latency too.
        held_ns = ceil(time.moving_ns + self.device.constants.collective_dma_share * time.latency_ns)
        return replace(transfers, step_spans_ns=[(0, total_ns)], compute_ns=total_ns, held_ns=min(held_ns, total_ns))

    def _time_fallback(self, fallback: HostFallback) -> Timing:
        """Time an operator on the host, whose activities follow one another with no overlap."""
        durations_ns = activity_durations_ns(fallback, self.device, restart_ns=self.finish_ns + self.start_ns)
        edges_ns = list(accumulate(durations_ns, initial=0))
        return Timing(step_spans_ns=list(pairwise(edges_ns)), compute_ns=edges_ns[-1])

    def _pinned_weight_share(self, stage: Stage, options: Options) -> float:
        """Return the share of the weights that would stay in SBUF if they were spread over the pipeline's cores."""
        if not self.device.pins_pipeline_weights:
            return 0.0
        placements = stage.plan.placements.values()
        weight_bytes = sum(placement.size_bytes for placement in placements if placement.kind == "weights")
        room_bytes = options.pp * (self.device.sbuf_bytes or 0) * (1 - TILE_SHARE)
        return min(1.0, room_bytes / max(weight_bytes, 1))


def _host_work(node: Node, fallback: HostFallback) -> KernelWork:
    """Describe an operator that runs on the host. It has a step for each activity there, and uses no DMA or SBUF."""
    step = EngineStep(position=0, engine="host", ideal_ns=0, dtype=node.output.dtype)
    return KernelWork(steps=(step,) * len(HOST_ACTIVITIES), transfers=(), tile_bytes=0, fallback=fallback)


def _collective_of(node: Node, graph: Graph, options: Options) -> Collective:
    entry = operator_of(node)
    assert entry.collective is not None
    assert entry.mesh_axis is not None
    # The whole buffer is the result of a gather, and the operand of a scatter.
    whole = node.operands if entry.collective == "reduce_scatter" else node.written
    size_bytes = sum(graph.buffers[view.buffer].size_bytes for view in whole)
    is_partly_hidden = graph.workload.phase == "train" and entry.mesh_axis == "tp" and options.overlap
    group = group_along(entry.mesh_axis, options)
    return Collective(entry.collective, size_bytes, group, _is_in_background(node), is_partly_hidden)


def _is_in_background(collective: Node) -> bool:
    return operator_of(collective).mesh_axis == "dp"


def _awaited_collectives(kernels: Sequence[Kernel]) -> dict[int, tuple[int, ...]]:
    """Map each kernel that is the first to touch a collective's buffers to how far before it that collective comes.

    The collectives of one queue finish in order, so waiting for one is waiting for all before it. The host waits for
    them all.
    """
    distances: dict[int, tuple[int, ...]] = {}
    for in_background in (False, True):
        in_flight: dict[int, int] = {}  # This maps a buffer to the latest collective that uses it.
        for index, kernel in enumerate(kernels):
            role = kernel[0].work.role
            is_in_queue = role == "collective" and _is_in_background(kernel[0].node) == in_background
            if not in_flight and not is_in_queue:
                continue
            buffers = {access.view.buffer for counted in kernel for access in (*counted.reads, *counted.writes)}
            if is_in_queue:
                in_flight |= dict.fromkeys(buffers, index)
                continue
            needed = [in_flight[buffer] for buffer in in_flight.keys() & (in_flight if role == "host" else buffers)]
            if needed:
                latest = max(needed)
                distances[index] = (*distances.get(index, ()), index - latest)
                in_flight = {buffer: collective for buffer, collective in in_flight.items() if collective > latest}
    return distances
