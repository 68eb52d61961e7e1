"""What every kind of core provides, and the timing that all kinds share."""

from abc import ABC, abstractmethod
from itertools import accumulate, pairwise
from math import ceil

from neuronscope.runtime.compiler.fuse import Kernel
from neuronscope.runtime.compiler.memory import TILE_SHARE
from neuronscope.runtime.compiler.program import Stage
from neuronscope.runtime.emulator.host_fallback import trip_ns, trips_of
from neuronscope.runtime.emulator.links import link_ns
from neuronscope.runtime.emulator.timing import EngineStep, KernelWork, Timing
from neuronscope.runtime.emulator.traffic import kernel_transfers
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Graph, Node
from neuronscope.traces.schema import HOST_ACTIVITIES
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import NS_PER_S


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

    def __init__(self, device: Device) -> None:
        self.device = device

    @abstractmethod
    def engine_steps(self, kernel: Kernel, graph: Graph) -> tuple[EngineStep, ...]:
        """List what each engine does for a kernel, in order, with its time at the published rate."""

    def why_on_host(self, node: Node) -> str | None:
        """Say why no core of this kind can run the operator, or return None if it can."""
        return None

    def check_cast_type(self, dtype: str) -> None:
        """Raise if `--auto-cast` cannot cast to this type. By default, a wider type stands in for a missing one."""
        return None

    def stage_work(self, stage: Stage, graph: Graph, options: Options) -> list[KernelWork]:
        """Work out what each kernel asks of the engines, DMA, the links and the host."""
        distinct: dict[KernelWork, KernelWork] = {}
        demands, trips = [], trips_of(stage.kernels, graph)
        for index, kernel in enumerate(stage.kernels):
            node, traffic = kernel[0].node, kernel_transfers(kernel, graph, stage.plan, index)
            if index in trips:
                phases = (EngineStep(0, "host", 0, node.output.dtype),) * len(HOST_ACTIVITIES)
                demand = KernelWork(phases, (), 0, trip=trips[index])
            elif kernel[0].work.role == "collective":
                collective = _collective(node, graph, options)
                demand = KernelWork((EngineStep(0, "link", 0, node.output.dtype),), *traffic, collective)
            else:
                demand = KernelWork(self.engine_steps(kernel, graph), *traffic)
            demands.append(distinct.setdefault(demand, demand))
        return demands

    def time_kernel(self, demand: KernelWork, dma_bytes_per_s: float) -> Timing:
        """Turn a kernel's work into time, with the calibrated constants."""
        device = self.device
        if demand.trip:
            edges_ns = [0, *accumulate(trip_ns(demand.trip, device, self.finish_ns + self.start_ns))]
            return Timing(list(pairwise(edges_ns)), edges_ns[-1], [], 0, 0, 0, 0)
        constants = device.constants
        spans: list[tuple[int, int]] = []
        free_ns: dict[str, int] = {}
        end_ns = previous_ns = 0
        for phase in demand.phases:
            stalled_ns = phase.ideal_ns + phase.ns_per_stall_cycle * constants.tile_stall_cycles
            duration_ns = ceil(link_ns(*shared[:3], device, shared[3]) if (shared := demand.collective) else stalled_ns)
            # Tiles flow from step to step, so a step starts before the last has ended, but cannot end before it.
            hidden_ns = int(
                (constants.engine_overlap if phase.overlap is None else phase.overlap) * min(duration_ns, previous_ns)
            )
            start_ns = max(end_ns - hidden_ns, free_ns.get(phase.engine, 0))
            end_ns = free_ns[phase.engine] = start_ns + duration_ns
            previous_ns = duration_ns
            spans.append((start_ns, end_ns))

        transfer_ns = []
        load_ns = store_ns = early_ns = early_bytes = 0
        for transfer in demand.transfers:
            duration_ns = max(
                ceil(transfer.size_bytes / dma_bytes_per_s * NS_PER_S), transfer.instructions * self.least_transfer_ns
            )
            transfer_ns.append(duration_ns)
            if transfer.is_store:
                store_ns += duration_ns
            else:
                load_ns += duration_ns
                early_ns += duration_ns * transfer.early_bytes // transfer.size_bytes
                early_bytes += transfer.early_bytes
        return Timing(spans, end_ns, transfer_ns, load_ns, store_ns, early_ns, early_bytes)

    def kernel_costs_ns(self, stage: Stage, graph: Graph, options: Options) -> list[float]:
        """For balancing stages: each kernel alone, less the weights that a pipeline would hold on chip."""
        device = self.device
        held_share = 0.0
        if device.pins_pipeline_weights:
            weight_bytes = sum(item.size_bytes for item in stage.plan.placements.values() if item.kind == "weights")
            held_share = min(1.0, options.pp * (device.sbuf_bytes or 0) * (1 - TILE_SHARE) / max(weight_bytes, 1))
        rate = device.bandwidth_bytes_per_s * device.constants.dma_efficiency
        timings = [self.time_kernel(demand, rate) for demand in self.stage_work(stage, graph, options)]
        gap_ns = device.constants.kernel_gap_us * 1000
        return [
            max(item.compute_ns, item.load_ns + item.store_ns - held_share * item.early_ns) + gap_ns for item in timings
        ]

    def send_ns(self, size_bytes: int, ranks: int) -> float:
        """Return how long one stage of `ranks` cores takes to send a buffer to the next."""
        return link_ns("neuronscope.send", size_bytes, ranks, self.device)


def _collective(node: Node, graph: Graph, options: Options) -> tuple[str, int, int, int]:
    size_bytes = sum(graph.buffers[view.buffer].size_bytes for view in node.written)
    if node.op == "neuronscope.average_gradients":
        return "neuronscope.all_reduce", size_bytes, options.dp, options.tp
    return node.op, size_bytes, options.tp, 1
