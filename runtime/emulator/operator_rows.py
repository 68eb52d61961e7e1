"""The trace's row for each operator, and its intervals on each lane."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from neuronscope.runtime.compiler.fuse import Kernel
from neuronscope.runtime.emulator.critical_path import Blame
from neuronscope.runtime.emulator.schedule import Slot
from neuronscope.runtime.emulator.timing import KernelWork
from neuronscope.runtime.ops.work import is_multiplication, split
from neuronscope.traces.schema import HOST_ACTIVITIES

Row = dict[str, Any]
_MAX_SHAPES_SHOWN = 6


def waited_transfers_ns(demand: KernelWork, slot: Slot) -> list[int]:
    """Each transfer's time within the kernel, after what was prefetched."""
    pairs = list(zip(demand.transfers, slot.timing.transfer_ns, strict=True))
    early = split(slot.prefetched_ns, [ns * transfer.early_bytes // transfer.size_bytes for transfer, ns in pairs])
    return [ns - early_ns for (_, ns), early_ns in zip(pairs, early, strict=True)]


def kernel_rows(
    kernel: Kernel, demand: KernelWork, slot: Slot, blame: Blame, repeats: int, critical_repeats: int
) -> Iterator[Row]:
    """The kernel runs `repeats` times, once for each microbatch, and `critical_repeats` of them hold up the result."""
    timing = slot.timing
    busy: list[Counter[str]] = [Counter() for _ in kernel]
    arithmetic: Counter[str] = Counter()
    for phase, (start_ns, end_ns) in zip(demand.phases, timing.phase_spans_ns, strict=True):
        busy[phase.position][phase.engine] += end_ns - start_ns
        if phase.flops:
            arithmetic[phase.engine] += end_ns - start_ns
    engine = arithmetic.most_common(1)[0][0] if arithmetic else None
    counted = [phase for phase in demand.phases if phase.engine == engine and phase.flops]
    engine_dtype = max(counted, key=lambda phase: phase.ideal_ns).dtype if counted else None

    dma_ns = [0] * len(kernel)
    for transfer, ns in zip(demand.transfers, timing.transfer_ns, strict=True):
        dma_ns[transfer.position] += ns
    weights = [own.total() + ns * blame.is_dma for own, ns in zip(busy, dma_ns, strict=True)]
    times_ns = split(blame.time_ns * critical_repeats, weights)
    busiest = sum(busy, Counter()).most_common(1) or [("dma", 0)]

    for position, operator in enumerate(kernel):
        node, work = operator.node, operator.work
        phases = [phase for phase in demand.phases if phase.position == position]
        transfers = [transfer for transfer in demand.transfers if transfer.position == position]
        products = [step for step in work.steps if is_multiplication(step)]
        shown = node.operands[:_MAX_SHAPES_SHOWN]
        counts = {
            "model_flops": round(work.model_flops * node.unique_share) if work.modelled else None,
            "flops": work.flops if work.modelled else None,
            "engine_flops": sum(phase.flops for phase in phases if phase.engine == engine),
            "tensor_flops": sum(phase.flops for phase in phases if phase.engine == "tensor"),
            "padded_flops": sum(phase.padded_flops for phase in phases),
            "min_bytes": sum(access.size_bytes for access in (*operator.reads, *operator.writes)),
            "hbm_bytes": sum(transfer.size_bytes for transfer in transfers),
            "weight_bytes": sum(transfer.size_bytes for transfer in transfers if transfer.kind == "weights"),
            "spill_bytes": sum(transfer.size_bytes for transfer in transfers if transfer.kind == "activations"),
            "written_bytes": sum(transfer.size_bytes for transfer in transfers if transfer.is_store),
        }
        yield {name: count and count * repeats for name, count in counts.items()} | {
            "op": node.op,
            "module": node.module,
            "source": node.source or None,
            "shapes": ", ".join(map(str, shown))
            + ", …" * (len(node.operands) > len(shown))
            + "".join(f" → {view}" for view in node.written[:1]),
            "dtype": products[0].dtype if products else node.output.dtype,
            "engine": engine,
            "engine_dtype": engine_dtype,
            "limiter": "dma"
            if blame.is_dma and not demand.collective
            else (busy[position].most_common(1) or busiest)[0][0],
            "time_ns": times_ns[position],
            "modelled": work.modelled,
            "host_reason": node.host_reason,
        }


def kernel_intervals(demand: KernelWork, slot: Slot) -> Iterator[tuple[int, str, str, int, int, int | None]]:
    """Position of the operator, lane, activity, start, end and bytes. Each stands for all of that step's tiles."""
    timing = slot.timing
    if demand.trip:
        sizes = demand.trip.to_host_bytes, None, demand.trip.to_device_bytes, None
        for activity, (start_ns, end_ns), size_bytes in zip(HOST_ACTIVITIES, timing.phase_spans_ns, sizes, strict=True):
            yield 0, "host", activity, slot.start_ns + start_ns, slot.start_ns + end_ns, size_bytes
        return
    for phase, (start_ns, end_ns) in zip(demand.phases, timing.phase_spans_ns, strict=True):
        activity = (
            "compute"
            if phase.flops
            else {"tensor": "transpose", "link": "transfer", "gpsimd": "compute"}.get(phase.engine, "copy")
        )
        yield (
            phase.position,
            phase.engine,
            activity,
            slot.compute_start_ns + start_ns,
            slot.compute_start_ns + end_ns,
            None,
        )
    cursors_ns = {False: slot.start_ns, True: slot.end_ns - timing.store_ns}
    waited = waited_transfers_ns(demand, slot)
    for transfer, whole_ns, ns in zip(demand.transfers, timing.transfer_ns, waited, strict=True):
        start_ns = cursors_ns[transfer.is_store]
        cursors_ns[transfer.is_store] += ns
        activity = f"{'store' if transfer.is_store else 'load'} {transfer.kind}"
        yield transfer.position, "dma", activity, start_ns, start_ns + ns, transfer.size_bytes * ns // whole_ns
