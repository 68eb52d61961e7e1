"""What a kernel moves between HBM and the core, given what stays on chip."""

from math import ceil, sqrt
from typing import NamedTuple

from msgspec import Struct

from neuronscope.runtime.compiler.fuse import Kernel
from neuronscope.runtime.compiler.memory import MemoryPlan
from neuronscope.runtime.hardware.device import ARRAY_SIZE
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.ops import Access, BytesRead
from neuronscope.runtime.ops.work import Work, ceil_div
from neuronscope.traces.settings.dtypes import SIZE_BYTES

ROUTED_DMA_SHARE = 1 / 16
"""Rows move to and from experts' blocks at the rate of one of a core's 16 DMA engines.

AWS publishes no rate for this. It is inferred from the four measured prefills in docs/experts.md.
"""


class Transfer(Struct, frozen=True, gc=False):
    """A load from HBM, or a store to it."""

    position: int
    """The transfer serves the operator at this position in the kernel."""
    kind: str
    """This names what is moved, such as `weights` or `activations`."""
    size_bytes: int
    is_store: bool = False
    instructions: int = 1
    prefetchable_bytes: int = 0
    """This much could be fetched before the kernel starts."""
    dma_share: float = 1.0
    """The transfer reaches this share of the core's DMA rate."""

    def prefetchable_ns(self, duration_ns: int) -> int:
        """Return the part of the transfer's duration that could pass before the kernel starts."""
        return duration_ns * self.prefetchable_bytes // self.size_bytes


class _Load(Struct, frozen=True, gc=False):
    """A read, and the bytes of it that must come from HBM if it is loaded once."""

    access: Access
    size_bytes: int


class _Reuse(Struct, frozen=True, gc=False):
    """How an operator reuses what it loads."""

    times_loaded: dict[str, float]
    """Each argument is loaded this many times. An argument that is absent is loaded once."""
    held_bytes: int = 0
    """The operator holds this much in SBUF, so that it need not load more often."""


class _Tiling(NamedTuple):
    """How many times each side of a pairing is loaded."""

    left_loads: int
    right_loads: int


_LOADED_ONCE = _Reuse({})


def kernel_traffic(kernel: Kernel, graph: Graph, plan: MemoryPlan, index: int) -> tuple[tuple[Transfer, ...], int]:
    """Return the transfers of the stage's kernel number `index`, and the bytes of SBUF that its tiles take."""
    transfers = []
    held_bytes = plan.tile_bytes
    written: set[int] = set()
    already_read = BytesRead()
    last_writer = {access.view: position for position, operator in enumerate(kernel) for access in operator.writes}
    for position, operator in enumerate(kernel):
        work = operator.work
        reads = [access for access in operator.reads if access.view.buffer not in written]
        loads = _new_loads(reads, already_read, graph, plan)
        reuse = _plan_reuse(work, loads, plan.room_bytes(index)) if plan.sbuf_bytes else _LOADED_ONCE
        held_bytes = max(held_bytes, reuse.held_bytes)
        for load in loads:
            transfers.append(_load_transfer(position, load, work, reuse, graph, plan))
        if work.routed:
            transfers += _routed_transfers(position, work, [*operator.reads, *operator.writes])

        for access in operator.writes:
            buffer = access.view.buffer
            if access.view.distinct_elements == graph.buffers[buffer].elements:
                written.add(buffer)
            else:  # The rest of the buffer must still be loaded if the kernel reads it.
                already_read.hold(access)
            size_bytes = _off_chip_bytes(access.size_bytes, buffer, plan)
            if size_bytes and last_writer[access.view] == position:
                kind = _kind_of(buffer, graph, plan)
                instructions = _dma_instructions(access, work.gathered.get(""))
                transfers.append(Transfer(position, kind, size_bytes, is_store=True, instructions=instructions))

    moved_bytes = sum(transfer.size_bytes for transfer in transfers)
    return tuple(transfers), min(held_bytes, moved_bytes)


def memory_around(kernel: Kernel, plan: MemoryPlan, index: int) -> tuple[object, ...]:
    """Return all that `kernel_traffic` reads in the plan. Copies of a kernel that agree in this move the same bytes."""
    placements = [
        plan.placements.get(access.view.buffer) for operator in kernel for access in (*operator.reads, *operator.writes)
    ]
    places = [None if placement is None else (placement.kind, placement.on_chip_bytes) for placement in placements]
    return plan.room_bytes(index), *places


def _new_loads(reads: list[Access], already_read: BytesRead, graph: Graph, plan: MemoryPlan) -> list[_Load]:
    """Find the parts of `reads` that are neither on chip nor read earlier in the kernel. Extend `already_read`."""
    loads = []
    for access in reads:
        buffer = access.view.buffer
        new_bytes = already_read.read(access.view, access.size_bytes, graph.buffers[buffer])
        size_bytes = _off_chip_bytes(new_bytes, buffer, plan)
        if size_bytes:
            loads.append(_Load(access, size_bytes))
    return loads


def _load_transfer(position: int, load: _Load, work: Work, reuse: _Reuse, graph: Graph, plan: MemoryPlan) -> Transfer:
    access = load.access
    kind = _kind_of(access.view.buffer, graph, plan)
    run_elements = work.gathered.get(access.argument)
    # Weights can be fetched early, unless indices that are not known yet choose among them.
    is_prefetchable = kind == "weights" and run_elements is None
    return Transfer(
        position=position,
        kind=kind,
        size_bytes=round(load.size_bytes * reuse.times_loaded.get(access.argument, 1)),
        instructions=_dma_instructions(access, run_elements),
        prefetchable_bytes=load.size_bytes if is_prefetchable else 0,
    )


def _routed_transfers(position: int, work: Work, accesses: list[Access]) -> list[Transfer]:
    return [
        Transfer(
            position,
            "activations",
            work.routed[access.argument] * SIZE_BYTES[access.view.dtype],
            is_store=not access.argument,
            dma_share=ROUTED_DMA_SHARE,
        )
        for access in accesses
        if access.argument in work.routed
    ]


def _kind_of(buffer: int, graph: Graph, plan: MemoryPlan) -> str:
    """Name what a buffer holds. The plan counts all that persists as cache, so a purpose is more exact."""
    kind = plan.placements[buffer].kind
    if kind == "cache":
        return graph.buffers[buffer].purpose or kind
    return kind


def _off_chip_bytes(size_bytes: int, buffer: int, plan: MemoryPlan) -> int:
    """Return how much of an access reaches HBM, in proportion to the part of the buffer that is not in SBUF."""
    placement = plan.placements.get(buffer)
    if placement is None or not size_bytes:
        return 0
    return size_bytes - size_bytes * placement.on_chip_bytes // placement.size_bytes


def _dma_instructions(access: Access, run_elements: int | None) -> int:
    """Count the instructions of a transfer. An indexed one moves one contiguous run into each partition at a time."""
    if run_elements is None:
        return 1
    bytes_per_instruction = ARRAY_SIZE * max(run_elements, 1) * SIZE_BYTES[access.view.dtype]
    return ceil_div(access.size_bytes, bytes_per_instruction)


def _plan_reuse(work: Work, loads: list[_Load], room_bytes: int) -> _Reuse:
    """Decide how often each argument is loaded, given the room that the operator has in SBUF."""
    times_loaded = dict(work.repeats)
    if work.revisits:
        # A recurrent layer needs its weights at every time step. It holds them if they fit.
        name, time_steps = next(iter(work.revisits.items()))
        largest_bytes = max((load.size_bytes for load in loads if load.access.argument == name), default=0)
        if largest_bytes <= room_bytes:
            return _Reuse(times_loaded, largest_bytes)
        return _Reuse({name: time_steps})

    pairing = work.pairing
    if pairing is None:
        return _Reuse(times_loaded)
    problems = max(pairing.count, 1)
    left_bytes = _loaded_bytes(pairing.left, loads, times_loaded) // problems
    right_bytes = _loaded_bytes(pairing.right, loads, times_loaded) // problems
    smaller_bytes = min(left_bytes, right_bytes)
    if smaller_bytes <= room_bytes:
        return _Reuse(times_loaded, smaller_bytes)

    tiling = _cheapest_tiling(left_bytes, right_bytes, pairing.results, room_bytes)
    for names, factor in ((pairing.left, tiling.left_loads), (pairing.right, tiling.right_loads)):
        times_loaded |= {name: times_loaded.get(name, 1) * factor for name in names}
    return _Reuse(times_loaded, room_bytes)


def _loaded_bytes(arguments: tuple[str, ...], loads: list[_Load], times_loaded: dict[str, float]) -> int:
    own_loads = (load for load in loads if load.access.argument in arguments)
    return round(sum(load.size_bytes * times_loaded.get(load.access.argument, 1) for load in own_loads))


def _cheapest_tiling(left_bytes: int, right_bytes: int, results: int | None, room_bytes: int) -> _Tiling:
    """Choose the tiling that moves the fewest bytes, for a pairing of which neither side fits on chip."""
    # Hold one side, a panel at a time, while the other streams past.
    tilings = [
        _Tiling(left_loads=1, right_loads=ceil_div(left_bytes, room_bytes)),
        _Tiling(left_loads=ceil_div(right_bytes, room_bytes), right_loads=1),
    ]
    if results is not None:
        # Or hold a block of FP32 sums while both sides stream past.
        blocks = results * SIZE_BYTES["fp32"] / room_bytes
        blocks_across = max(1, round(sqrt(blocks * right_bytes / left_bytes)))
        blocks_down = max(1, ceil(blocks / blocks_across))
        tilings.append(_Tiling(left_loads=blocks_across, right_loads=blocks_down))
    return min(tilings, key=lambda tiling: tiling.left_loads * left_bytes + tiling.right_loads * right_bytes)
