"""Place one core's kernels in time.

Kernels run one after another, as their data dependencies force them to in nearly every network, except that a
collective goes on beside the kernels that do not need it. Within a kernel the engines and DMA overlap, and whenever
DMA would be idle it fetches the weights of later kernels into free SBUF.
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
    """A kernel's place in the schedule. Its loads begin at its start, and its stores finish when it frees the core."""

    timing: Timing
    start_ns: int = 0
    compute_start_ns: int = 0
    end_ns: int = 0
    prefetched_ns: int = 0
    """This much of its loading was done before it started."""
    released_ns: int = 0
    """The kernel frees the core at this time. A collective goes on after it."""
    waiting_ns: int = 0
    awaited: int | None = None
    """After that, the core waits for `waiting_ns`, until the collective with the index `awaited` has ended."""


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
    barriers: Sequence[int] = (),
) -> Schedule:
    """Schedule the kernels of one stage. Nothing is prefetched across a host fallback or one of the `barriers`.

    A pass begins at each of those kernels, and only a collective in the background may run on into it.
    """
    device = core.device
    timings = {work: core.time_kernel(work, dma_bytes_per_s) for work in set(works)}
    slots = [Slot(timings[work]) for work in works]
    prefetcher = None
    if overlap and device.sbuf_bytes:
        prefetcher = _Prefetcher(slots, _prefetch_room_bytes(works, plan, device.sbuf_bytes, barriers))

    gap_ns = round(device.constants.kernel_gap_us * NS_PER_US)
    now_ns = 0  # The core is free from this time on.
    last_collective: list[int] = []  # Each of these two lists has at most one kernel.
    last_in_background: list[int] = []
    for index, slot in enumerate(slots):
        _place(slot, now_ns, overlap=overlap)
        collective = works[index].collective
        if collective and collective.in_background:
            slot.compute_start_ns = max([now_ns, *(slots[earlier].end_ns for earlier in last_in_background)])
            slot.end_ns = slot.compute_start_ns + slot.timing.compute_ns
            last_in_background = [index]
        elif collective:
            last_collective = [index]
        slot.released_ns = _released_ns(slot, overlap=overlap)

        # The next kernel may have to wait for a collective: for its result, or for the links to be free.
        if index + 1 == len(works):
            awaited = last_collective + last_in_background
        else:
            following = works[index + 1]
            awaited = [index + 1 - distance for distance in following.awaits]
            if index + 1 in barriers or (following.collective and not following.collective.in_background):
                awaited += last_collective
        slot.awaited = max(awaited, key=lambda earlier: slots[earlier].end_ns, default=None)
        if slot.awaited is not None:
            slot.waiting_ns = max(slots[slot.awaited].end_ns - slot.released_ns, 0)
        now_ns = slot.released_ns + slot.waiting_ns + gap_ns

        if prefetcher:
            for start_ns, end_ns in _idle_dma_spans_ns(slot, now_ns):
                prefetcher.fill(index, start_ns, end_ns)

    prefetches = prefetcher.prefetches if prefetcher else []
    return Schedule(slots, prefetches, duration_ns=max(now_ns - gap_ns, 0))


def _place(slot: Slot, start_ns: int, *, overlap: bool) -> None:
    """Set a kernel's start, the start of its compute, and its end."""
    timing = slot.timing
    load_ns = timing.load_ns - slot.prefetched_ns
    dma_ns = load_ns + timing.store_ns
    duration_ns = max(dma_ns, timing.compute_ns) + timing.stall_ns
    if not overlap:
        duration_ns = max(duration_ns, dma_ns + timing.compute_ns)
    # Where DMA takes longer, compute waits for loads at the start, and stores go on after its end.
    wait_ns = (duration_ns - timing.compute_ns) * load_ns // dma_ns if dma_ns else 0
    slot.start_ns = start_ns
    slot.compute_start_ns = start_ns + wait_ns
    slot.end_ns = start_ns + duration_ns


def _released_ns(slot: Slot, *, overlap: bool) -> int:
    """Return when a kernel lets the next one start. Only a collective does so before its own end."""
    timing = slot.timing
    if timing.held_ns is None or not overlap:
        return slot.end_ns
    return slot.start_ns + max(timing.held_ns, timing.load_ns - slot.prefetched_ns + timing.store_ns)


def _idle_dma_spans_ns(slot: Slot, next_start_ns: int) -> list[tuple[int, int]]:
    """Return when DMA is idle between a kernel's start and the next one's: after its loads, and after its stores."""
    timing = slot.timing
    if timing.held_ns is not None:
        return [(slot.released_ns, next_start_ns)]
    loaded_ns = slot.start_ns + timing.load_ns - slot.prefetched_ns + timing.stall_ns
    if not timing.store_ns:
        return [(loaded_ns, next_start_ns)]
    return [(loaded_ns, slot.end_ns - timing.store_ns), (slot.end_ns, next_start_ns)]


def _prefetch_room_bytes(
    works: Sequence[KernelWork], plan: MemoryPlan, sbuf_bytes: int, barriers: Sequence[int]
) -> list[int]:
    """Return how much of SBUF is free for prefetched weights during each kernel."""
    reserved_tile_bytes = plan.tile_bytes
    room_bytes = []
    for index, (work, held_bytes) in enumerate(zip(works, plan.on_chip_bytes, strict=True)):
        if work.fallback or index in barriers:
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
