"""Plan memory by liveness: how long each buffer lives, and how much of it stays in SBUF rather than in HBM."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from neuronscope.runtime.compiler.fuse import Kernel
from neuronscope.runtime.ir.graph import FIXED_KINDS, PERSISTENT_KINDS, Graph

# How the compiler divides SBUF is not published. Assumed: half may hold activations from one kernel to the next, and
# a quarter holds the running kernel's tiles. A matmul may borrow what activations leave free, and what is still
# free takes prefetched weights.
ACTIVATION_SHARE = 0.5
TILE_SHARE = 0.25

MemoryKind = Literal["weights", "cache", "inputs", "outputs", "activations"]


class Placement(Struct, gc=False):
    """When one buffer is needed, and how much of it is on chip."""

    kind: MemoryKind
    size_bytes: int
    first: int
    last: int
    """`first` and `last` are the indices of the first and the last kernel that need the buffer."""
    owner: str
    """The owner is the module that makes the buffer or first reads it."""
    on_chip_bytes: int = 0

    @property
    def hbm_bytes(self) -> int:
        if self.kind == "weights":  # A weight that is pinned on chip keeps its copy in HBM.
            return self.size_bytes
        return self.size_bytes - self.on_chip_bytes


class TrainingPasses(NamedTuple):
    """Where a stage's kernels divide into the forward pass, the backward pass and the update."""

    first_backward: int
    first_update: int
    batches_held: int
    """The stage holds the saved activations of at most this many batches at once."""


class MemoryPlan(Struct, frozen=True):
    """Where the buffers of one stage are kept."""

    placements: dict[int, Placement]
    """The keys are buffers. A result that never leaves its kernel has no placement."""
    on_chip_bytes: list[int]
    """This is what SBUF holds during each kernel, apart from tiles and prefetched weights."""
    sbuf_bytes: int | None
    passes: TrainingPasses | None = None

    @property
    def saved_bytes(self) -> int:
        """A training stage holds this much of each batch from its forward pass until its backward pass."""
        if self.passes is None:
            return 0
        return sum(
            placement.hbm_bytes
            for placement in self.placements.values()
            if placement.kind == "activations" and placement.first < self.passes.first_backward <= placement.last
        )

    @property
    def tile_bytes(self) -> int:
        return int((self.sbuf_bytes or 0) * TILE_SHARE)

    def peak_hbm_bytes(self, microbatches: int) -> int:
        """Return the most that HBM holds at once.

        Each microbatch has its own inputs, outputs and cache. Microbatches take turns with the room for activations.
        """
        changes = np.zeros(len(self.on_chip_bytes) + 1, dtype=np.int64)
        for placement in self.placements.values():
            copies = 1 if placement.kind in ("weights", "activations") else microbatches
            size_bytes = placement.hbm_bytes * copies
            changes[placement.first] += size_bytes
            changes[placement.last + 1] -= size_bytes
        held_bytes = changes.cumsum()
        if self.passes:
            held_bytes[: self.passes.first_update] += (self.passes.batches_held - 1) * self.saved_bytes
        return int(held_bytes.max())

    def room_bytes(self, kernel: int) -> int:
        """Return the most that a kernel can hold on chip for reuse."""
        usable_bytes = int((self.sbuf_bytes or 0) * (TILE_SHARE + ACTIVATION_SHARE))
        return max(self.tile_bytes, usable_bytes - self.on_chip_bytes[kernel])


def plan_memory(
    graph: Graph,
    kernels: Sequence[Kernel],
    sbuf_bytes: int | None,
    *,
    leaving: set[int],
    pin_weights: bool = False,
    passes: TrainingPasses | None = None,
) -> MemoryPlan:
    """Place every buffer that the kernels use.

    `leaving` are the buffers that must reach HBM because something after these kernels reads them.
    """
    placements = _lifetimes(graph, kernels, leaving)
    received = _hold_received_for_their_batch(graph, kernels, placements, passes) if passes else set()
    occupied_bytes = np.zeros(len(kernels), dtype=np.int64)
    if sbuf_bytes is None:
        return MemoryPlan(placements, occupied_bytes.tolist(), None, passes)
    free_bytes = sbuf_bytes - int(sbuf_bytes * TILE_SHARE)
    pinned_bytes = _pin_weights(placements, sbuf_bytes, free_bytes) if pin_weights else 0
    budget_bytes = min(int(sbuf_bytes * ACTIVATION_SHARE), free_bytes - pinned_bytes)
    candidates = _activations_that_may_stay(placements, kernels, received, passes)
    # Short lives go first: they save as much traffic for each byte, and hold it for less time.
    for placement in sorted(candidates, key=lambda candidate: candidate.last - candidate.first):
        bytes_during_life = occupied_bytes[placement.first : placement.last + 1]
        placement.on_chip_bytes = min(placement.size_bytes, budget_bytes - int(bytes_during_life.max()))
        bytes_during_life += placement.on_chip_bytes  # The slice is a view, so this updates `occupied_bytes`.
    return MemoryPlan(placements, (occupied_bytes + pinned_bytes).tolist(), sbuf_bytes, passes)


def _hold_received_for_their_batch(
    graph: Graph, kernels: Sequence[Kernel], placements: dict[int, Placement], passes: TrainingPasses
) -> set[int]:
    """Make what a training stage receives an activation, from the start of its pass. Return those buffers."""
    received = {
        buffer
        for buffer, placement in placements.items()
        if placement.kind == "inputs" and graph.buffers[buffer].kind == "activation"
    }
    readers: dict[int, list[int]] = {buffer: [] for buffer in received}
    for index, kernel in enumerate(kernels):
        for buffer in received.intersection(read.view.buffer for counted in kernel for read in counted.reads):
            readers[buffer].append(index)
    for buffer, indices in readers.items():
        placement = placements[buffer]
        placement.kind = "activations"
        placement.first = 0 if indices[0] < passes.first_backward else passes.first_backward
        placement.last = indices[-1]
    return received


def _pin_weights(placements: dict[int, Placement], sbuf_bytes: int, free_bytes: int) -> int:
    """Keep weights on chip, in the order of their first use, until `free_bytes` run out. Return the bytes pinned."""
    pinned_bytes = 0
    for placement in placements.values():
        if placement.kind == "weights" and placement.size_bytes <= sbuf_bytes:
            placement.on_chip_bytes = min(placement.size_bytes, free_bytes - pinned_bytes)
            pinned_bytes += placement.on_chip_bytes
    return pinned_bytes


def _activations_that_may_stay(
    placements: dict[int, Placement], kernels: Sequence[Kernel], received: set[int], passes: TrainingPasses | None
) -> list[Placement]:
    """Return the activations that nothing forces out to HBM."""
    # Indexed transfers work on HBM only, as do collectives and the host.
    in_hbm = set(received)
    for kernel in kernels:
        for counted in kernel:
            for access in (*counted.reads, *counted.writes):
                if access.argument in counted.work.gathered or counted.work.in_hbm:
                    in_hbm.add(access.view.buffer)
    # The host ends one graph and launches the next, and SBUF keeps nothing in between.
    breaks = np.array([kernel[0].work.role == "host" for kernel in kernels], dtype=np.int64)
    if passes:  # Other batches' passes may come between two of one batch's.
        breaks[passes.first_backward : passes.first_backward + 1] = 1
        breaks[passes.first_update : passes.first_update + 1] = 1
    breaks_so_far = breaks.cumsum()
    return [
        placement
        for buffer, placement in placements.items()
        if placement.kind == "activations"
        and buffer not in in_hbm
        and breaks_so_far[placement.first] == breaks_so_far[placement.last]
    ]


def _lifetimes(graph: Graph, kernels: Sequence[Kernel], leaving: set[int]) -> dict[int, Placement]:
    """Return a placement, wholly in HBM, for each buffer that outlives a kernel."""
    placements: dict[int, Placement] = {}
    for index, kernel in enumerate(kernels):
        for counted in kernel:
            for is_write, accesses in ((False, counted.reads), (True, counted.writes)):
                for access in accesses:
                    buffer = access.view.buffer
                    if buffer in placements:
                        placements[buffer].last = index
                    else:
                        kind = _kind(graph, buffer, is_write, leaving)
                        size_bytes = graph.buffers[buffer].size_bytes
                        placements[buffer] = Placement(kind, size_bytes, index, index, counted.node.module)
    for placement in placements.values():
        if placement.kind != "activations":  # The runtime allocates these before the call starts.
            placement.first = 0
            placement.last = len(kernels) - 1
    return {
        buffer: placement
        for buffer, placement in placements.items()
        if placement.kind != "activations" or placement.first < placement.last
    }


def _kind(graph: Graph, buffer: int, is_first_written: bool, leaving: set[int]) -> MemoryKind:
    kind = graph.buffers[buffer].kind
    if kind in FIXED_KINDS or graph.buffers[buffer].is_parameter:
        return "weights"
    if kind in PERSISTENT_KINDS:
        return "cache"
    if kind == "input":
        return "inputs"
    if not is_first_written:  # An earlier pipeline stage made it.
        return "inputs"
    return "outputs" if buffer in leaving else "activations"
