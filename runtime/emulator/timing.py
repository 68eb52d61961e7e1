"""The records of a kernel's work on a core, and of the time that it takes there."""

from msgspec import Struct

from neuronscope.runtime.emulator.host_fallback import HostFallback
from neuronscope.runtime.emulator.traffic import Transfer


class EngineStep(Struct, frozen=True, gc=False):
    """One engine's part in one operator of a kernel."""

    position: int
    engine: str
    ideal_ns: float
    dtype: str
    flops: int = 0
    padded_flops: int = 0
    """What the systolic array does for it, padding included."""
    ns_per_stall_cycle: float = 0.0
    """What one cycle of stall in each of its matmul instructions adds."""
    overlap: float | None = None
    """Its overlap with the phase before, where that is none or whole rather than the calibrated share."""


class KernelWork(Struct, frozen=True, cache_hash=True):
    """It holds no calibrated constant and no buffer, so the kernels of repeated layers share one."""

    phases: tuple[EngineStep, ...]
    transfers: tuple[Transfer, ...]
    tile_bytes: int
    collective: tuple[str, int, int, int] | None = None
    """Its operator, bytes and members, and how many cores apart they are."""
    trip: HostFallback | None = None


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
