"""Give each instant of a schedule to the kernel that made the result wait."""

from collections import defaultdict

from msgspec import Struct

from neuronscope.runtime.emulator.schedule import Prefetch, Schedule


class Blame(Struct, gc=False):
    """A kernel's part of the critical path."""

    time_ns: int = 0
    is_dma: bool = False
    """The result waited for the kernel's transfers, and not for its compute."""


def blame_kernels(schedule: Schedule) -> list[Blame]:
    """Divide a schedule's time among its kernels, by walking back from the end.

    Usually a kernel is to blame for its own span. But if one waits for weights that DMA has been fetching without a
    pause, then the compute that ran meanwhile cost nothing: that time belongs to the kernels whose bytes were moving.
    """
    prefetches_during: dict[int, list[Prefetch]] = defaultdict(list)
    for prefetch in schedule.prefetches:
        prefetches_during[prefetch.during_kernel].append(prefetch)

    blames = [Blame() for _ in schedule.slots]
    waiting_kernel: int | None = None  # This is the later kernel, if any, that waits for its weights.
    next_start_ns = schedule.duration_ns
    for index in reversed(range(len(blames))):
        slot = schedule.slots[index]
        timing = slot.timing
        blame = blames[index]
        prefetches = prefetches_during[index]
        own_dma_ns = timing.load_ns - slot.prefetched_ns + timing.store_ns + timing.stall_ns
        if timing.held_ns is not None:
            own_dma_ns = slot.released_ns - slot.start_ns
        other_ns = next_start_ns - slot.start_ns - own_dma_ns
        if waiting_kernel is not None and _prefetching_ns(prefetches, waiting_kernel) == other_ns:
            # DMA never paused, so this kernel answers only for its own transfers.
            blame.time_ns += own_dma_ns
            blame.is_dma = bool(timing.transfer_ns)
            for prefetch in prefetches:
                blames[prefetch.for_kernel].time_ns += prefetch.end_ns - prefetch.start_ns
        else:
            blame.time_ns += slot.released_ns - slot.start_ns
            if slot.awaited is not None:
                blames[slot.awaited].time_ns += slot.waiting_ns
            blame.is_dma = own_dma_ns - timing.stall_ns >= timing.compute_ns
            waits_for_weights = blame.is_dma and slot.prefetched_ns < timing.prefetchable_ns
            waiting_kernel = index if waits_for_weights else None
        next_start_ns = slot.start_ns
    return blames


def _prefetching_ns(prefetches: list[Prefetch], last_kernel: int) -> int:
    """Add up the time of the prefetches for kernels up to and including `last_kernel`."""
    return sum(prefetch.end_ns - prefetch.start_ns for prefetch in prefetches if prefetch.for_kernel <= last_kernel)
