"""Tie the kernels of a GPU, or of another accelerator, to the operators that launched them."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from math import inf
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.profiler.measured.collectives import Collectives, is_collective_kernel
from neuronscope.profiler.measured.kernel_kinds import element_type_of, infer, short_kernel_name
from neuronscope.profiler.measured.kineto import Event, Links, links_of, role_of
from neuronscope.profiler.measured.pytorch_rows import Facts, RowCollector
from neuronscope.profiler.measured.sgemm_bound import SgemmBound
from neuronscope.profiler.measured.stacks import Frame, Place, stack_frames
from neuronscope.traces.notes import Note
from neuronscope.traces.units import plural

Activity = Literal["kernel", "collective", "copy", "memset"]

# On an A100 or later, a float GEMM may run on the tensor cores.
_TF32_KERNEL = re.compile(r"tf32|tensorop_s16|s1688gemm")
_CHECKED_IDS = 200
_FILLS = ("aten::zero_", "aten::fill_")
_NOWHERE = Place()


class DeviceEvent(Struct, gc=False):
    """A kernel, a copy or a memset that ran on a device."""

    event: Event
    links: Links
    activity: Activity
    issued_us: float
    """This is the time of its launch or, where that is unknown, of its start."""
    frame: Frame | None = None

    @property
    def is_tied(self) -> bool:
        return self.frame is not None and self.frame.operator is not None


@lru_cache(maxsize=2**14)
def _activity(category: str, name: str) -> Activity:
    if "memcpy" in category.lower() or name == "dma_request":
        return "copy"
    if "memset" in category.lower():
        return "memset"
    return "collective" if is_collective_kernel(name) else "kernel"


def device_event(event: Event) -> DeviceEvent:
    return DeviceEvent(event, links_of(event.args), _activity(event.cat, event.name), event.ts)


def tie_to_host(
    device_events: list[DeviceEvent], launches: Iterable[tuple[Event, Frame]], host_events: list[Event]
) -> None:
    """Give each event the frame that launched it.

    A kernel's correlation id leads to its launch on the host, and the launch lies within its operator. Where the launch
    is missing, or was made by another thread, the external id may lead to the operator directly.
    """
    by_correlation: dict[int | None, list[DeviceEvent]] = {}
    for item in device_events:
        by_correlation.setdefault(item.links.correlation, []).append(item)
    by_correlation.pop(None, None)
    first_correlation = None
    for launch, frame in launches:
        links = links_of(launch.args)
        first_correlation = first_correlation or links.correlation
        for item in by_correlation.get(links.correlation, ()):
            if not item.is_tied:
                item.frame = frame
                item.issued_us = launch.ts
                item.links.external_id = item.links.external_id or links.external_id
    for item in device_events:  # Correlation ids count up, so a lower one was launched before the recording began.
        if item.frame is None and 0 < (item.links.correlation or 0) < (first_correlation or 0):
            item.issued_us = -inf
    untied = [item for item in device_events if item.links.external_id and not item.is_tied]
    if untied and _external_ids_name_operators(device_events):
        _tie_by_external_id(untied, host_events)


def _external_ids_name_operators(device_events: list[DeviceEvent]) -> bool:
    """Check the ids of some kernels whose operator is known. Older traces only repeat the correlation id there."""
    pairs = (
        (item.links.external_id, links_of(item.frame.event.args).external_id)
        for item in device_events
        if item.frame and item.frame.operator and item.links.external_id
    )
    agreements = [own == operators for own, operators in islice(pairs, _CHECKED_IDS) if operators]
    return 2 * sum(agreements) >= len(agreements)


def _tie_by_external_id(untied: list[DeviceEvent], host_events: list[Event]) -> None:
    by_id: dict[int | None, list[DeviceEvent]] = {}
    for item in untied:
        by_id.setdefault(item.links.external_id, []).append(item)
    for event, frame in stack_frames(host_events):
        if role_of(event.cat) in ("operator", "scope"):
            for item in by_id.get(links_of(event.args).external_id, ()):
                if event.ts <= item.event.ts:
                    item.frame = frame
                    item.issued_us = event.ts


def describe_ties(device_events: list[DeviceEvent]) -> Note:
    kernels = [item for item in device_events if item.activity in ("kernel", "collective")]
    tied_count = sum(item.is_tied for item in kernels)
    return Note(f"{tied_count:,} of {plural(len(kernels), 'kernel')} could be tied to an operator.")


def collect_device_rows(
    device_events: list[DeviceEvent], collector: RowCollector, collectives: Collectives, sgemm_bound: SgemmBound
) -> None:
    """Add a span for each event. An operator that cannot be counted gets a row for each kind of its kernels."""
    facts_by_operator = _count_operators(device_events, collector)
    rows: dict[tuple[int, Facts], int] = {}
    for item in device_events:
        event, frame = item.event, item.frame
        if item.activity == "collective":
            collectives.add(event, frame, item.issued_us)
            continue
        place = frame.place if frame else _NOWHERE
        operator_id = id(frame.operator) if frame else 0
        facts = facts_by_operator.get(operator_id)
        if item.activity == "kernel" and facts is None:
            facts = _with_inference(_lone_kernel_facts(event.name), event.name, sgemm_bound.of(event))
            row = collector.add_row(facts, place, item.issued_us)
        elif facts is None or item.activity == "copy" or (item.activity == "memset" and not facts.is_counted):
            size_bytes = item.links.size if item.links.bytes is None else item.links.bytes
            row = collector.add_row(_copy_facts(event.name, size_bytes), place, item.issued_us)
        else:
            if not facts.is_counted:
                facts = _with_inference(facts, event.name, sgemm_bound.of(event))
            row = rows.setdefault((operator_id, facts), len(collector.calls))
            if row == len(collector.calls):
                collector.add_row(facts, place, item.issued_us)
        collector.add_span(row, event.ts, event.dur)


def _count_operators(device_events: list[DeviceEvent], collector: RowCollector) -> dict[int, Facts]:
    """Count each operator that has a kernel, by the id of its event.

    A recording may end between an operator's memset and its kernel, so a memset alone stands only for a fill.
    """
    counted: dict[int, Facts] = {}
    for item in device_events:
        frame, name = item.frame, item.event.name
        if frame is None or frame.operator is None:
            continue
        if item.activity == "kernel" or (item.activity == "memset" and frame.operator.name in _FILLS):
            facts = counted.get(id(frame.operator))
            if facts is None:
                list_dtype = element_type_of(name)
                facts = collector.count(frame.operator, is_countable=frame.is_countable, list_dtype=list_dtype)
            if facts.engine == "tensor" and facts.dtype == "fp32" and _TF32_KERNEL.search(name):
                facts = replace(facts, dtype="tf32", engine_dtype="tf32")
            counted[id(frame.operator)] = facts
    return counted


@lru_cache(maxsize=2**14)
def _lone_kernel_facts(name: str) -> Facts:
    return Facts(short_kernel_name(name), modelled=False)


@lru_cache(maxsize=2**14)
def _with_inference(facts: Facts, kernel_name: str, known_bound: str | None) -> Facts:
    kind, bound = infer(kernel_name)
    if kind is None and facts.op.startswith("triton_"):  # Older versions of Inductor call every kernel `triton_`.
        kind, bound = infer(facts.op)
    return replace(facts, inferred_kind=kind, inferred_bound=known_bound or bound)


@lru_cache(maxsize=2**14)
def _copy_facts(name: str, size_bytes: int | None) -> Facts:
    if size_bytes is not None and ("DtoD" in name or "D2D" in name):
        size_bytes *= 2  # A copy within the device both reads and writes its memory.
    no_flops = {"model_flops": 0, "flops": 0, "engine_flops": 0, "tensor_flops": 0}
    return replace(Facts(short_kernel_name(name), modelled=True, limiter="dma", min_bytes=size_bytes), **no_flops)
