"""What a PyTorch profiler trace's figures rest on, what was not read, and what contradicts the roof."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa

from neuronscope.profiler.measured.kineto import Events, Role, role_of
from neuronscope.profiler.measured.pytorch_rows import RowCollector
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Hardware
from neuronscope.traces.units import MIB, NS_PER_S, format_bandwidth, format_flops, format_seconds, plural

ONLY_THE_HOST = Note.warning(
    "this host drives an accelerator, but the file has no kernels or copies of it that could be read. All times are "
    "the host's, and nothing is on a roofline. Record the device's activity too, or open its own profiler's export."
)
CPU_MEMORY = Note.warning(
    "on a CPU, PyTorch counts only the memory that is allocated while it records. The peak leaves out what was there "
    "before, such as the weights and the optimizer's state."
)
_HOST_COPY = re.compile(r"memcpy.*(HtoD|DtoH|H2D|D2H)", re.IGNORECASE)
_NOTABLE_COPY_SHARE = 0.1
_CHECKED_EVENTS = 1000
_MAX_NAMES = 6
_ROOF_TOLERANCE = 1.05
"""A clock may boost a little past the rate that the vendor quotes."""
_CLOCK_RESOLUTION_NS = 1000
_LARGEST_CACHE_BYTES = 256 * MIB
"""An MI300X has the largest cache of the built-in GPUs."""


def _listed(names: list[str]) -> str:
    rest = f", and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + rest


def _describe_unread(events: Events, role: Role) -> str:
    parts = []
    for (label, its_role), count in events.unread_counts.most_common():
        if its_role == role:
            time_us = events.unread_us[label, role]
            parts.append(f"{label} ({plural(count, 'event')}{f', {format_seconds(time_us / 1e6)}' if time_us else ''})")
    return _listed(parts)


def unread_notes(events: Events) -> list[Note]:
    notes = []
    if unknown := _describe_unread(events, "unknown"):
        notes.append(Note.warning(f"events of an unknown kind were not read, so their time is missing: {unknown}."))
    if no_work := _describe_unread(events, "no work"):
        notes.append(Note(f"Waits, markers and counters are not work, and were not read: {no_work}."))
    return notes


def other_devices_note(counts_by_id: Counter[int | str]) -> Note:
    (shown_id, shown_count), *_ = counts_by_id.most_common(1)
    return Note.warning(
        f"it has {len(counts_by_id)} devices, and only the one with the most kernels, {shown_id}, is shown. "
        f"That leaves {plural(counts_by_id.total() - shown_count, 'event')} of the others unread."
    )


def drives_a_device(events: Events) -> bool:
    """Say whether the host handed work to a device. A CPU's trace may hold a few queries of CUDA's runtime."""
    for event in events.host:
        if role_of(event.cat) == "launch" and (not event.cat.startswith("cuda") or "Launch" in event.name):
            return True
    return bool(events.unknown_pids - {event.pid for event in events.host})


def records_shapes(events: Events) -> bool:
    """The setting holds for a whole recording, so its first operators and scopes tell."""
    described = (event for event in events.host if event.cat != "python_function")
    return any(b'"Input Dims"' in bytes(event.args) for event in islice(described, _CHECKED_EVENTS))


def roofline_notes(
    device: Device | None, collector: RowCollector, *, is_cpu: bool, file_has_shapes: bool
) -> Iterator[Note]:
    """Say what the roofline rests on, or why there is none."""
    if not collector.has_shapes and file_has_shapes:
        if any(facts.lacks_count for facts in collector.distinct_facts()):
            yield Note.warning(
                "the trace has shapes, but none of its work could be tied to an operator with them, so FLOPs and the "
                "roofline are unknown."
            )
        return
    if not collector.has_shapes:
        yield Note.warning(
            "the trace has no shapes for its work, so FLOPs, bytes and the roofline are unknown. Record it with "
            "record_shapes=True."
        )
        return
    uncounted = {facts.op for facts in collector.distinct_facts() if facts.modelled and facts.lacks_count}
    if uncounted:
        yield Note(
            "The file lacks a size, a type or an argument of some calls, or has one that cannot be read, so their "
            f"FLOPs and bytes are unknown: {_listed(sorted(uncounted))}."
        )
    if device is None:
        remedy = "name a GPU or a device file"
        if is_cpu:
            remedy = "write a device file with `neuron-profile ls --measure-host`, and name it"
        yield Note.warning(
            f"the device's peaks are unknown, so nothing is on a roofline. To get one, {remedy} with --instance."
        )
    yield Note(
        "Intensity rests on min_bytes, the least that an operator must move, since the file has no traffic. "
        "Causes follow from the bounds."
    )


def host_copy_notes(ops: pa.Table) -> Iterator[Note]:
    """Say where copies to and from the host, which count as memory-bound, are a notable part of the work."""
    times_ns = ops.group_by("op").aggregate([("time_ns", "sum")]).to_pandas().set_index("op")["time_ns_sum"]
    copies_ns = sum(time_ns for op, time_ns in times_ns.items() if _HOST_COPY.match(str(op)))
    if copies_ns > _NOTABLE_COPY_SHARE * times_ns.sum():
        yield Note.warning(
            f"{format_seconds(copies_ns / NS_PER_S)} of the memory-bound time is copies between the host and the "
            "device. Their link limits those, so a device with faster memory would not shorten them."
        )


def above_roof_notes(ops: pa.Table, spans: pd.DataFrame, hardware: Hardware) -> Iterator[Note]:
    """Say that the roof is wrong where operators ran faster than it allows."""
    bandwidth = hardware.bandwidth_bytes_per_s
    if not bandwidth:
        return
    busy_ns = np.bincount(spans["row"], weights=spans["end_ns"] - spans["start_ns"], minlength=len(ops))
    rows = ops.select(["engine", "engine_dtype", "engine_flops", "min_bytes"]).to_pandas()
    rows = rows.assign(busy_s=(busy_ns + _CLOCK_RESOLUTION_NS) / NS_PER_S).dropna()
    remedy = "Bounds and MFU cannot be trusted. Name the right GPU, or a device file, with --instance."

    for (engine, dtype), alike in rows.groupby(["engine", "engine_dtype"]):
        peak = hardware.peak_flops_per_s.get(engine, {}).get(dtype)
        rates = alike["engine_flops"] / alike["busy_s"]
        if peak and rates.max() > _ROOF_TOLERANCE * peak:
            yield Note.warning(
                f"the roof is wrong: {plural(int((rates > _ROOF_TOLERANCE * peak).sum()), 'operator')} ran above the "
                f"{dtype} peak of {format_flops(peak)}/s, at up to {format_flops(rates.max())}/s. Either the device is "
                f"another, or it computed in a faster type or with fewer FLOPs. {remedy}"
            )

    rates = rows["min_bytes"] / rows["busy_s"]
    is_above = rates > _ROOF_TOLERANCE * bandwidth
    if is_above.any():
        evidence = (
            f"{plural(int(is_above.sum()), 'operator')} ran above the bandwidth of {format_bandwidth(bandwidth)}, "
            f"at up to {format_bandwidth(rates.max())}"
        )
        if rows["min_bytes"][is_above].max() > _LARGEST_CACHE_BYTES:
            yield Note.warning(f"the roof is wrong: {evidence}, on more data than a cache holds. {remedy}")
        else:
            yield Note(f"{evidence}. The roof is wrong for those, most likely because their data was in a cache.")
