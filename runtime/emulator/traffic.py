"""What a kernel moves between HBM and the core, given what stays on chip."""

from math import ceil, sqrt

from msgspec import Struct

from neuronscope.runtime.compiler.fuse import CountedNode, Kernel
from neuronscope.runtime.compiler.memory import MemoryPlan
from neuronscope.runtime.hardware.device import ARRAY_SIZE
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.ops import Access, unread_bytes
from neuronscope.runtime.ops.work import ceil_div
from neuronscope.traces.settings.dtypes import SIZE_BYTES


class Transfer(Struct, frozen=True, gc=False):
    position: int
    """Of its operator in the kernel."""
    kind: str
    size_bytes: int
    is_store: bool = False
    instructions: int = 1
    early_bytes: int = 0
    """The part that could be fetched before the kernel starts."""


def kernel_transfers(kernel: Kernel, graph: Graph, plan: MemoryPlan, index: int) -> tuple[tuple[Transfer, ...], int]:
    """Also gives the bytes of SBUF that its tiles take."""
    transfers = []
    held_bytes = plan.tile_bytes
    made: set[int] = set()
    seen: list[Access] = []
    last_writes = {access.view: position for position, operator in enumerate(kernel) for access in operator.writes}
    for position, operator in enumerate(kernel):
        work = operator.work
        loads = []
        for access in operator.reads:
            buffer = access.view.buffer
            if buffer not in made and (
                size_bytes := unread_bytes(seen, access.view, access.size_bytes, graph.buffers[buffer])
            ):
                seen.append(Access(access.argument, access.view, size_bytes))
                loads.append((access, _off_chip(size_bytes, buffer, plan)))
        times, reused_bytes = _times_loaded(operator, loads, plan.room_bytes(index)) if plan.sbuf_bytes else ({}, 0)
        held_bytes = max(held_bytes, reused_bytes)
        for access, size_bytes in loads:
            if size_bytes:
                kind, run = _kind(access.view.buffer, graph, plan), work.gathered.get(access.argument)
                early_bytes = size_bytes if kind == "weights" and run is None else 0
                total_bytes = size_bytes * times.get(access.argument, 1)
                transfers.append(Transfer(position, kind, total_bytes, False, _instructions(access, run), early_bytes))
        for access in operator.writes:
            buffer = access.view.buffer
            made.add(buffer)
            if last_writes[access.view] == position and (size_bytes := _off_chip(access.size_bytes, buffer, plan)):
                instructions = _instructions(access, work.gathered.get(""))
                transfers.append(Transfer(position, _kind(buffer, graph, plan), size_bytes, True, instructions))
    return tuple(transfers), min(held_bytes, sum(transfer.size_bytes for transfer in transfers))


def _kind(buffer: int, graph: Graph, plan: MemoryPlan) -> str:
    kind = plan.placements[buffer].kind
    return graph.buffers[buffer].purpose or kind if kind == "cache" else kind


def _off_chip(size_bytes: int, buffer: int, plan: MemoryPlan) -> int:
    placement = plan.placements.get(buffer)
    if placement is None or not size_bytes:
        return 0
    return size_bytes - size_bytes * placement.on_chip_bytes // placement.size_bytes


def _instructions(access: Access, run_elements: int | None) -> int:
    """An indexed transfer moves one run into each partition at a time."""
    if run_elements is None:
        return 1
    return ceil_div(access.size_bytes, ARRAY_SIZE * max(run_elements, 1) * SIZE_BYTES[access.view.dtype])


def _times_loaded(
    operator: CountedNode, loads: list[tuple[Access, int]], room_bytes: int
) -> tuple[dict[str, int], int]:
    """How often each argument must be loaded, where that is more than once, and the bytes held to keep that low."""
    work = operator.work
    times = dict(work.repeats)
    for name, time_steps in work.revisits.items():
        largest_bytes = max((size_bytes for access, size_bytes in loads if access.argument == name), default=0)
        return (times, largest_bytes) if largest_bytes <= room_bytes else ({name: time_steps}, 0)
    pairing = work.pairing
    if pairing is None:
        return times, 0
    left_bytes, right_bytes = (
        sum(size_bytes * times.get(access.argument, 1) for access, size_bytes in loads if access.argument in names)
        // max(pairing.count, 1)
        for names in (pairing.left, pairing.right)
    )
    if min(left_bytes, right_bytes) <= room_bytes:
        return times, min(left_bytes, right_bytes)
    # Hold one side a panel at a time while the other streams past, or hold a block of FP32 sums while both do.
    plans = [(1, ceil_div(left_bytes, room_bytes)), (ceil_div(right_bytes, room_bytes), 1)]
    if pairing.results is not None:
        blocks = pairing.results * SIZE_BYTES["fp32"] / room_bytes
        across = max(1, round(sqrt(blocks * right_bytes / left_bytes)))
        plans.append((across, max(1, ceil(blocks / across))))
    best = min(plans, key=lambda loads_of: loads_of[0] * left_bytes + loads_of[1] * right_bytes)
    for names, factor in zip((pairing.left, pairing.right), best, strict=True):
        times |= {name: times.get(name, 1) * factor for name in names}
    return times, room_bytes
