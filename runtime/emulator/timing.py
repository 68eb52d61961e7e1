"""The records of a kernel's work on a core, and of the time that it takes there."""

from msgspec import Struct

from neuronscope.runtime.emulator.host_fallback import HostFallback
from neuronscope.runtime.emulator.traffic import Transfer
from neuronscope.runtime.ir.mesh import CollectiveKind, Group


class EngineStep(Struct, frozen=True, gc=False):
    """One engine's part in one operator of a kernel."""

    position: int
    """The step belongs to the operator at this position in the kernel."""
    engine: str
    ideal_ns: float
    """The step takes this long at the engine's published rate."""
    dtype: str
    flops: int = 0
    padded_flops: int = 0
    """The systolic array does this many FLOPs for the step, padding included."""
    ns_per_stall_cycle: float = 0.0
    """The step grows by this much if each of its matmul instructions stalls for one cycle."""
    overlap: float | None = None
    """This is 0 or 1 if the step overlaps the one before it not at all or wholly. None means the calibrated share."""
    is_attention: bool = False


class Collective(Struct, frozen=True, gc=False):
    """An exchange of one buffer among a group of cores."""

    kind: CollectiveKind
    size_bytes: int
    """The size is that of the whole buffer, and not of one rank's part."""
    group: Group
    in_background: bool = False
    """Replicas exchange gradients and weights on a queue of their own, beside the kernels and other collectives."""
    is_partly_hidden: bool = False
    """In training, a tensor-parallel collective runs partly beside the matmuls around it."""


class KernelWork(Struct, frozen=True, cache_hash=True):
    """What one kernel asks of the engines, DMA, the links and the host.

    It holds no calibrated constant and names no buffer, so the kernels of repeated layers share one record.
    """

    steps: tuple[EngineStep, ...]
    transfers: tuple[Transfer, ...]
    tile_bytes: int
    """The kernel's tiles take this much of SBUF while it runs."""
    collective: Collective | None = None
    fallback: HostFallback | None = None
    awaits: tuple[int, ...] = ()
    """The kernel is the first to need the collectives that come these many kernels before it."""
    is_training: bool = False


class Timing(Struct, frozen=True, kw_only=True):
    """How long each part of a `KernelWork` takes, before the kernel has a place in the schedule."""

    step_spans_ns: list[tuple[int, int]]
    """Each step starts and ends at these times, counted from the start of the kernel's compute."""
    compute_ns: int
    transfer_ns: list[int] = []
    """Each transfer takes this long."""
    load_ns: int = 0
    store_ns: int = 0
    prefetchable_ns: int = 0
    """This much of `load_ns` could be spent before the kernel starts."""
    prefetchable_bytes: int = 0
    stall_ns: int = 0
    """DMA and the engines wait for each other for this long."""
    held_ns: int | None = None
    """A collective holds up the core for this long. Other kernels and prefetches may run during the rest of it."""
