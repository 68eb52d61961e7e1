"""Give each instant of a schedule to the kernel that made the result wait."""

from collections import defaultdict

from msgspec import Struct

from neuronscope.runtime.emulator.schedule import Prefetch, Schedule


class Blame(Struct, gc=False):
    time_ns: int = 0
    is_dma: bool = False


def blame_kernels(schedule: Schedule) -> list[Blame]:
    """Walk back from the end.

    Usually a kernel is to blame for its own span. But if one waits for weights that DMA has been fetching without a
    pause, then the compute that ran meanwhile cost nothing: that time belongs to the kernels whose bytes were moving.
    """
    during: dict[int, list[Prefetch]] = defaultdict(list)
    for prefetch in schedule.prefetches:
        during[prefetch.during].append(prefetch)
    blames = [Blame() for _ in schedule.slots]
    waiting: int | None = None
    next_start_ns = schedule.duration_ns
    for index in reversed(range(len(blames))):
        slot, blame, fetches = schedule.slots[index], blames[index], during[index]
        timing = slot.timing
        own_dma_ns = timing.load_ns - slot.prefetched_ns + timing.store_ns
        fetched_ns = sum(fetch.end_ns - fetch.start_ns for fetch in fetches if fetch.kernel <= (waiting or 0))
        if waiting is not None and own_dma_ns + fetched_ns == next_start_ns - slot.start_ns:
            blame.time_ns, blame.is_dma = own_dma_ns, bool(timing.transfer_ns)
            for fetch in fetches:
                blames[fetch.kernel].time_ns += fetch.end_ns - fetch.start_ns
        else:
            blame.time_ns, blame.is_dma = slot.end_ns - slot.start_ns, own_dma_ns >= timing.compute_ns
            waiting = index if blame.is_dma and slot.prefetched_ns < timing.early_ns else None
        next_start_ns = slot.start_ns
    return blames
