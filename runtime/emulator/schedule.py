"""Place one core's kernels in time.

Kernels run one after another, as their data dependencies force them to in nearly every network. Within a kernel
the engines and DMA overlap, and whenever DMA would be idle it fetches the weights of later kernels into free SBUF.
"""

from collections.abc import Sequence

from msgspec import Struct

from neuronscope.runtime.compiler.memory import MemoryPlan
from neuronscope.runtime.emulator.cores.base import Core
from neuronscope.runtime.emulator.timing import KernelWork, Timing
from neuronscope.traces.units import NS_PER_US

PREFETCH_WINDOW_KERNELS = 64
"""The compiler looks this far ahead for weights. The limit keeps scheduling linear in the number of kernels."""


class Slot(Struct, gc=False):
    """A kernel's place in the schedule. Its loads begin at its start, and its stores finish at its end."""

    timing: Timing
    start_ns: int = 0
    compute_start_ns: int = 0
    end_ns: int = 0
    prefetched_ns: int = 0
    """This much of its loading was done before it started."""


class Prefetch(Struct, frozen=True, gc=False):
    """An early load of some of a kernel's weights."""

    for_kernel: int
    during_kernel: int
    """This kernel was running at the time, or had just ended."""
    start_ns: int
    end_ns: int
    size_bytes: int


class Schedule(Struct, frozen=True):
    """One run through a stage's kernels. Times count from the start of the first."""

    slots: list[Slot]
    prefetches: list[Prefetch]
    duration_ns: int


def schedule_stage(
    works: Sequence[KernelWork],
    plan: MemoryPlan,
    core: Core,
    dma_bytes_per_s: float,
    *,
    overlap: bool,
    barrier: int | None = None,
) -> Schedule:
    """Schedule the kernels of one stage. Nothing is prefetched across a host fallback or the kernel `barrier`."""
    device = core.device
    timings = {work: core.time_kernel(work, dma_bytes_per_s) for work in set(works)}
    slots = [Slot(timings[work]) for work in works]
    prefetcher = None
    if overlap and device.sbuf_bytes:
        prefetcher = _Prefetcher(slots, _prefetch_room_bytes(works, plan, device.sbuf_bytes, barrier))

    gap_ns = round(device.constants.kernel_gap_us * NS_PER_US)
    now_ns = 0
    for index, slot in enumerate(slots):
        timing = slot.timing
        load_ns = timing.load_ns - slot.prefetched_ns
        dma_ns = load_ns + timing.store_ns
        duration_ns = max(dma_ns, timing.compute_ns) if overlap else dma_ns + timing.compute_ns
        # Where DMA takes longer, compute waits for loads at the start, and stores go on after its end.
        wait_ns = (duration_ns - timing.compute_ns) * load_ns // dma_ns if dma_ns else 0
        slot.start_ns = now_ns
        slot.compute_start_ns = now_ns + wait_ns
        slot.end_ns = now_ns + duration_ns
        now_ns = slot.end_ns + gap_ns
        if prefetcher is None:
            continue

        # DMA is idle from the end of the kernel's loads to the start of the next kernel, except while it stores.
        idle_from_ns = slot.start_ns + load_ns
        if works[index].collective:
            # A collective moves its data with the same DMA engines.
            idle_from_ns += int(device.constants.collective_dma_share * (duration_ns - dma_ns))
        if timing.store_ns:
            prefetcher.fill(index, idle_from_ns, slot.end_ns - timing.store_ns)
            idle_from_ns = slot.end_ns
        prefetcher.fill(index, idle_from_ns, now_ns)

    prefetches = prefetcher.prefetches if prefetcher else []
    return Schedule(slots, prefetches, duration_ns=slots[-1].end_ns if slots else 0)


def _prefetch_room_bytes(
    works: Sequence[KernelWork], plan: MemoryPlan, sbuf_bytes: int, barrier: int | None
) -> list[int]:
    """Return how much of SBUF is free for prefetched weights during each kernel."""
    reserved_tile_bytes = plan.tile_bytes
    room_bytes = []
    for index, (work, held_bytes) in enumerate(zip(works, plan.on_chip_bytes, strict=True)):
        if work.fallback or index == barrier:
            room_bytes.append(0)
        else:
            room_bytes.append(sbuf_bytes - max(reserved_tile_bytes, work.tile_bytes) - held_bytes)
    return room_bytes


class _Prefetcher:
    """It spends DMA's idle time on the weights of later kernels, in the order in which they are needed."""

    def __init__(self, slots: list[Slot], room_bytes: list[int]) -> None:
        self._slots = slots
        self._room_bytes = room_bytes
        self._next_kernel = 0
        self.prefetches: list[Prefetch] = []

    def fill(self, running_kernel: int, start_ns: int, end_ns: int) -> None:
        """Use a stretch of time in which DMA is idle, during or just after the running kernel."""
        self._next_kernel = max(self._next_kernel, running_kernel + 1)
        window_end = min(len(self._slots), running_kernel + PREFETCH_WINDOW_KERNELS)
        while start_ns < end_ns and self._next_kernel < window_end:
            slot = self._slots[self._next_kernel]
            timing = slot.timing
            remaining_ns = timing.prefetchable_ns - slot.prefetched_ns
            if not remaining_ns:
                self._next_kernel += 1
                continue

            # The bytes occupy SBUF until the kernel that needs them has ended.
            occupied_kernels = slice(running_kernel, self._next_kernel + 1)
            rooms_bytes = self._room_bytes[occupied_kernels]
            until_full_ns = min(rooms_bytes) * timing.prefetchable_ns // timing.prefetchable_bytes
            duration_ns = min(end_ns - start_ns, remaining_ns, until_full_ns)
            if duration_ns <= 0:
                return
            size_bytes = duration_ns * timing.prefetchable_bytes // timing.prefetchable_ns
            self._room_bytes[occupied_kernels] = [room_bytes - size_bytes for room_bytes in rooms_bytes]
            prefetch = Prefetch(self._next_kernel, running_kernel, start_ns, start_ns + duration_ns, size_bytes)
            self.prefetches.append(prefetch)
            slot.prefetched_ns += duration_ns
            start_ns += duration_ns
