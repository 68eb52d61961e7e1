"""Place one core's kernels in time.

Kernels run one after another, as their data dependencies force them to in nearly every network. Within a kernel
the engines and DMA overlap, and whenever DMA would be idle it fetches the weights of later kernels into free SBUF.
"""

from collections.abc import Sequence

from msgspec import Struct

from neuronscope.runtime.compiler.memory import MemoryPlan
from neuronscope.runtime.emulator.cores.base import Core
from neuronscope.runtime.emulator.timing import KernelWork, Timing

PREFETCH_WINDOW_KERNELS = 64
"""How far ahead the compiler looks for weights. It keeps the schedule linear in the number of kernels."""


class Slot(Struct, gc=False):
    """When a kernel ran. Its loads begin at its start, and its stores finish at its end."""

    timing: Timing
    start_ns: int = 0
    compute_start_ns: int = 0
    end_ns: int = 0
    prefetched_ns: int = 0


class Prefetch(Struct, frozen=True, gc=False):
    kernel: int
    during: int
    """The kernel that was running, or had just ended."""
    start_ns: int
    end_ns: int
    size_bytes: int


class Schedule(Struct, frozen=True):
    slots: list[Slot]
    prefetches: list[Prefetch]
    duration_ns: int


def schedule_stage(
    demands: Sequence[KernelWork],
    plan: MemoryPlan,
    core: Core,
    dma_bytes_per_s: float,
    *,
    overlap: bool,
    barrier: int | None = None,
) -> Schedule:
    """Nothing is prefetched across a trip to the host, or across the kernel `barrier`."""
    device = core.device
    timings = {demand: core.time_kernel(demand, dma_bytes_per_s) for demand in set(demands)}
    slots = [Slot(timings[demand]) for demand in demands]
    room_bytes = [
        0 if demand.trip else (device.sbuf_bytes or 0) - max(plan.tile_bytes, demand.tile_bytes) - held_bytes
        for demand, held_bytes in zip(demands, plan.on_chip_bytes, strict=True)
    ]
    if barrier is not None and barrier < len(room_bytes):
        room_bytes[barrier] = 0
    prefetcher = _Prefetcher(slots, room_bytes if overlap and device.sbuf_bytes else None)
    gap_ns = round(device.constants.kernel_gap_us * 1000)
    now_ns = 0
    for index, slot in enumerate(slots):
        timing = slot.timing
        load_ns, compute_ns = timing.load_ns - slot.prefetched_ns, timing.compute_ns
        dma_ns = load_ns + timing.store_ns
        duration_ns = max(dma_ns, compute_ns) if overlap else dma_ns + compute_ns
        slot.start_ns, slot.end_ns = now_ns, now_ns + duration_ns
        # Where DMA takes longer, compute waits for loads at the start, and stores go on after its end.
        slot.compute_start_ns = now_ns + ((duration_ns - compute_ns) * load_ns // dma_ns if dma_ns else 0)
        now_ns = slot.end_ns + gap_ns
        idle_ns = slot.start_ns + load_ns
        if demands[index].collective:  # It moves its data with the same DMA engines.
            idle_ns += int(device.constants.collective_dma_share * (duration_ns - dma_ns))
        if timing.store_ns:
            prefetcher.fill(index, idle_ns, slot.end_ns - timing.store_ns)
            idle_ns = slot.end_ns
        prefetcher.fill(index, idle_ns, now_ns)
    return Schedule(slots, prefetcher.prefetches, slots[-1].end_ns if slots else 0)


class _Prefetcher:
    def __init__(self, slots: list[Slot], room_bytes: list[int] | None) -> None:
        self._slots = slots
        self._next = 0 if room_bytes else len(slots)
        self._room_bytes = room_bytes or []
        self.prefetches: list[Prefetch] = []

    def fill(self, running: int, start_ns: int, end_ns: int) -> None:
        """Use an idle stretch of DMA, during or just after kernel `running`."""
        self._next = max(self._next, running + 1)
        last = min(len(self._slots), running + PREFETCH_WINDOW_KERNELS)
        while start_ns < end_ns and self._next < last:
            slot = self._slots[self._next]
            timing = slot.timing
            if slot.prefetched_ns == timing.early_ns:
                self._next += 1
                continue
            # The bytes occupy SBUF until the kernel that needs them has ended.
            rooms = self._room_bytes[running : self._next + 1]
            fitting_ns = min(rooms) * timing.early_ns // timing.early_bytes
            duration_ns = min(end_ns - start_ns, timing.early_ns - slot.prefetched_ns, fitting_ns)
            if duration_ns <= 0:
                return
            size_bytes = duration_ns * timing.early_bytes // timing.early_ns
            self._room_bytes[running : self._next + 1] = [room - size_bytes for room in rooms]
            self.prefetches.append(Prefetch(self._next, running, start_ns, start_ns + duration_ns, size_bytes))
            slot.prefetched_ns += duration_ns
            start_ns += duration_ns
