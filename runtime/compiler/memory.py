"""Plan memory by liveness: how long each buffer lives, and how much of it stays in SBUF rather than in HBM."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

from neuronscope.runtime.compiler.fuse import Kernel
from neuronscope.runtime.ir.graph import FIXED_KINDS, PERSISTENT_KINDS, Graph

# How the compiler divides SBUF is not published. Assumed: half may hold activations from one kernel to the next, and
# a quarter holds the running kernel's tiles. A product may borrow what activations leave free, and what is still
# free takes prefetched weights.
ACTIVATION_SHARE = 0.5
TILE_SHARE = 0.25

MemoryKind = Literal["weights", "cache", "inputs", "outputs", "activations"]


class Placement(Struct, gc=False):
    kind: MemoryKind
    size_bytes: int
    first: int
    last: int
    """The first and last kernel that need it."""
    owner: str
    """The module that makes it or first reads it."""
    on_chip_bytes: int = 0

    @property
    def hbm_bytes(self) -> int:
        return self.size_bytes - (0 if self.kind == "weights" else self.on_chip_bytes)


class MemoryPlan(Struct, frozen=True):
    placements: dict[int, Placement]
    """By buffer. A result that never leaves its kernel has none."""
    on_chip_bytes: list[int]
    """What SBUF holds during each kernel, apart from tiles and prefetched weights."""
    sbuf_bytes: int | None

    @property
    def tile_bytes(self) -> int:
        return int((self.sbuf_bytes or 0) * TILE_SHARE)

    def peak_hbm_bytes(self, microbatches: int) -> int:
        """Each microbatch has its own inputs, outputs and cache. They take turns with the room for activations."""
        changes = np.zeros(len(self.on_chip_bytes) + 1, dtype=np.int64)
        for item in self.placements.values():
            size_bytes = item.hbm_bytes * (1 if item.kind in ("weights", "activations") else microbatches)
            changes[item.first] += size_bytes
            changes[item.last + 1] -= size_bytes
        return int(changes.cumsum().max())

    def room_bytes(self, kernel: int) -> int:
        """The most that a kernel can hold for reuse."""
        return max(
            self.tile_bytes, int((self.sbuf_bytes or 0) * (TILE_SHARE + ACTIVATION_SHARE)) - self.on_chip_bytes[kernel]
        )


def plan_memory(
    graph: Graph, kernels: Sequence[Kernel], sbuf_bytes: int | None, *, leaving: set[int], pin_weights: bool = False
) -> MemoryPlan:
    """`leaving` are the buffers that must reach HBM because something after these kernels reads them."""
    placements = _lifetimes(graph, kernels, leaving)
    occupied = np.zeros(len(kernels), dtype=np.int64)
    if sbuf_bytes is None:
        return MemoryPlan(placements, occupied.tolist(), None)
    tile_bytes = int(sbuf_bytes * TILE_SHARE)
    pinned_bytes = 0
    for placement in placements.values() if pin_weights else ():
        if placement.kind == "weights" and placement.size_bytes <= sbuf_bytes:
            placement.on_chip_bytes = min(placement.size_bytes, sbuf_bytes - tile_bytes - pinned_bytes)
            pinned_bytes += placement.on_chip_bytes
    budget_bytes = min(int(sbuf_bytes * ACTIVATION_SHARE), sbuf_bytes - tile_bytes - pinned_bytes)
    # Indexed transfers work on HBM only.
    indexed = {
        access.view.buffer
        for kernel in kernels
        for operator in kernel
        for access in (*operator.reads, *operator.writes)
        if access.argument in operator.work.gathered or operator.work.in_hbm
    }
    # The host ends one graph and launches the next, and SBUF keeps nothing in between.
    splits = np.cumsum([kernel[0].work.role == "host" for kernel in kernels])
    # Short lives go first: they save as much traffic for each byte, and hold it for less time.
    activations = [
        item
        for buffer, item in placements.items()
        if item.kind == "activations" and buffer not in indexed and splits[item.first] == splits[item.last]
    ]
    for placement in sorted(activations, key=lambda item: item.last - item.first):
        during = occupied[placement.first : placement.last + 1]
        placement.on_chip_bytes = min(placement.size_bytes, budget_bytes - int(during.max()))
        during += placement.on_chip_bytes
    return MemoryPlan(placements, (occupied + pinned_bytes).tolist(), sbuf_bytes)


def _lifetimes(graph: Graph, kernels: Sequence[Kernel], leaving: set[int]) -> dict[int, Placement]:
    placements: dict[int, Placement] = {}
    for index, kernel in enumerate(kernels):
        for operator in kernel:
            for is_write, accesses in ((False, operator.reads), (True, operator.writes)):
                for access in accesses:
                    buffer = access.view.buffer
                    if buffer in placements:
                        placements[buffer].last = index
                    else:
                        kind = _kind(graph, buffer, is_write, leaving)
                        size_bytes = graph.buffers[buffer].size_bytes
                        placements[buffer] = Placement(kind, size_bytes, index, index, operator.node.module)
    for placement in placements.values():
        if placement.kind != "activations":  # The runtime allocates these before the call starts.
            placement.first, placement.last = 0, len(kernels) - 1
    return {buffer: item for buffer, item in placements.items() if item.kind != "activations" or item.first < item.last}


def _kind(graph: Graph, buffer: int, is_first_written: bool, leaving: set[int]) -> MemoryKind:
    kind = graph.buffers[buffer].kind
    if kind in FIXED_KINDS:
        return "weights"
    if kind in PERSISTENT_KINDS:
        return "cache"
    if kind == "input":
        return "inputs"
    if not is_first_written:  # An earlier pipeline stage made it.
        return "inputs"
    return "outputs" if buffer in leaving else "activations"
