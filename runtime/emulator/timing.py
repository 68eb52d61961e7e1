"""One kernel's demands on a core, and what they take once the calibrated constants are applied."""

from itertools import accumulate, pairwise
from math import ceil

from msgspec import Struct

from neuronscope.runtime.emulator.engines import Phase, kernel_phases
from neuronscope.runtime.emulator.host import Trip, trip_ns, trips_of
from neuronscope.runtime.emulator.links import link_ns
from neuronscope.runtime.emulator.traffic import Transfer, kernel_transfers
from neuronscope.runtime.graph import Graph, Node
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.options import Options
from neuronscope.runtime.program import Stage
from neuronscope.traces.schema import HOST_ACTIVITIES
from neuronscope.traces.units import NS_PER_S

DMA_INSTRUCTION_NS = 600
"""The least that a transfer takes, however small (Trainium2 architecture guide; matches AWS's matmul profiles)."""


class Demand(Struct, frozen=True, cache_hash=True):
    """It holds no calibrated constant and no buffer, so the kernels of repeated layers share one."""

    phases: tuple[Phase, ...]
    transfers: tuple[Transfer, ...]
    tile_bytes: int
    collective: tuple[str, int, int, int] | None = None
    """Its operator, bytes and members, and how many cores apart they are."""
    trip: Trip | None = None


class Timing(Struct, frozen=True):
    phase_spans_ns: list[tuple[int, int]]
    """Start and end of each phase, from the start of the kernel's compute."""
    compute_ns: int
    transfer_ns: list[int]
    load_ns: int
    store_ns: int
    early_ns: int
    early_bytes: int
    """The part of the loads that can be prefetched."""


def stage_demands(stage: Stage, graph: Graph, device: Device, options: Options) -> list[Demand]:
    distinct: dict[Demand, Demand] = {}
    demands, trips = [], trips_of(stage.kernels, graph)
    for index, kernel in enumerate(stage.kernels):
        node, traffic = kernel[0].node, kernel_transfers(kernel, graph, stage.plan, index)
        if index in trips:
            phases = (Phase(0, "host", 0, node.output.dtype),) * len(HOST_ACTIVITIES)
            demand = Demand(phases, (), 0, trip=trips[index])
        elif kernel[0].work.role == "collective":
            collective = _collective(node, graph, options)
            demand = Demand((Phase(0, "link", 0, node.output.dtype),), *traffic, collective)
        else:
            demand = Demand(kernel_phases(kernel, graph, device), *traffic)
        demands.append(distinct.setdefault(demand, demand))
    return demands


def _collective(node: Node, graph: Graph, options: Options) -> tuple[str, int, int, int]:
    size_bytes = sum(graph.buffers[view.buffer].size_bytes for view in node.written)
    if node.op == "neuronscope.average_gradients":
        return "neuronscope.all_reduce", size_bytes, options.dp, options.tp
    return node.op, size_bytes, options.tp, 1


def time_kernel(demand: Demand, device: Device, dma_bytes_per_s: float) -> Timing:
    if demand.trip:
        edges_ns = [0, *accumulate(trip_ns(demand.trip, device))]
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

    least_ns = DMA_INSTRUCTION_NS if device.is_neuron else 0
    transfer_ns = []
    load_ns = store_ns = early_ns = early_bytes = 0
    for transfer in demand.transfers:
        duration_ns = max(ceil(transfer.size_bytes / dma_bytes_per_s * NS_PER_S), transfer.instructions * least_ns)
        transfer_ns.append(duration_ns)
        if transfer.is_store:
            store_ns += duration_ns
        else:
            load_ns += duration_ns
            early_ns += duration_ns * transfer.early_bytes // transfer.size_bytes
            early_bytes += transfer.early_bytes
    return Timing(spans, end_ns, transfer_ns, load_ns, store_ns, early_ns, early_bytes)
