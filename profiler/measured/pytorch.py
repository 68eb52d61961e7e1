"""Read a PyTorch profiler trace, of a device or of a CPU, as one execution."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
from msgspec.structs import replace

from neuronscope.profiler.measured import pytorch_notes
from neuronscope.profiler.measured.allocations import Allocations
from neuronscope.profiler.measured.collectives import Collectives, is_host_collective
from neuronscope.profiler.measured.gpus import properties_of, recognise
from neuronscope.profiler.measured.kineto import Event, Events, Gpu, Job, TraceFile, role_of, sort_events
from neuronscope.profiler.measured.pytorch_cpu import collect_cpu_rows
from neuronscope.profiler.measured.pytorch_gpu import collect_device_rows, describe_ties, device_event, tie_to_host
from neuronscope.profiler.measured.pytorch_rows import Call, RowCollector, rows_of
from neuronscope.profiler.measured.sgemm_bound import SgemmBound
from neuronscope.profiler.measured.stacks import Frame, stack_frames
from neuronscope.profiler.measured.steps import Mark, step_notes, steps_of
from neuronscope.profiler.measured.timeline import measured_hardware, measured_trace
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.errors import DamageError, FileError
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Measured, ProgramRecord, Trace

MAX_RECORDING_S = 7 * 86_400
_NS_PER_US = 1000
_LANE_PRIORITY = ("kernels", "dma", "link")


@dataclass
class _Reading:
    """All that is kept of a file. It refers to no event, since an event keeps the file's bytes in memory."""

    name: str
    device: Device | None
    collector: RowCollector
    collectives: Collectives
    allocations: Allocations = field(default_factory=Allocations)
    recorded_on: str = "a CPU"
    device_id: int | str | None = None
    """The id is None where the times are the host's."""
    capacity_bytes: int | None = None
    marks: list[Mark] = field(default_factory=list)
    host_edges_us: tuple[float, ...] = ()
    """The host's operators and steps lie between these two times, if there are any."""
    file_has_shapes: bool = False
    notes: list[Note] = field(default_factory=list)


def read_pytorch_trace(file: TraceFile, name: str, device: Device | None) -> Callable[[], Trace]:
    """Return a function that builds the trace, so that the caller can first let the file leave memory."""
    events = sort_events(file)
    collector = RowCollector()
    reading = _Reading(name, device, collector, Collectives(collector, file.distributed_info or Job()))
    reading.host_edges_us = _host_edges_us(events)
    reading.file_has_shapes = pytorch_notes.records_shapes(events)
    gpus = [gpu for gpu in file.device_properties or () if gpu]
    if events.device:
        _read_device(events, gpus, reading)
    else:
        _read_host(events, gpus, reading)
    unread = pytorch_notes.unread_notes(events)
    if not collector.calls:
        raise FileError(
            f"{name} is not a .nstrace file, and holds no PyTorch operators or kernels. "
            + "".join(f"{note} " for note in unread)
            + "Record it with torch.profiler."
        )

    reading.notes += unread
    reading.marks = [Mark(event.name, event.ts, event.dur) for event in events.steps]
    return partial(_build_trace, reading)


def _host_edges_us(events: Events) -> tuple[float, ...]:
    """A step may start or end with a wait, such as for its data, that no operator covers."""
    spans = [event for event in events.host if role_of(event.cat) == "operator"] + events.steps
    return (min(event.ts for event in spans), max(event.ts + event.dur for event in spans)) if spans else ()


def _host_frames(events: Events, reading: _Reading) -> Iterator[tuple[Event, Frame]]:
    """Yield the operators, scopes and launches. The host's collectives and the allocations are collected on the way."""
    for event, frame in stack_frames(events.host):
        if event.cat == "[memory]":
            reading.allocations.add(event, frame)
            continue
        if is_host_collective(event):
            reading.collectives.add(event, frame, event.ts)
        yield event, frame


def _read_device(events: Events, gpus: list[Gpu], reading: _Reading) -> None:
    """Collect the rows of the device with the most events."""
    items = [device_event(event) for event in events.device]
    ids = [item.event.pid if item.links.device is None else item.links.device for item in items]
    counts_by_id = Counter(ids)
    reading.device_id, _ = counts_by_id.most_common(1)[0]
    if len(counts_by_id) > 1:
        items = [item for item, device_id in zip(items, ids, strict=True) if device_id == reading.device_id]
        reading.notes.append(pytorch_notes.other_devices_note(counts_by_id))

    gpu = properties_of(reading.device_id, gpus) or Gpu()
    reading.recorded_on = gpu.name or "an unknown device"
    reading.capacity_bytes = gpu.total_global_mem or None
    if reading.device is None:
        reading.device, note = recognise(gpu)
        if note:
            reading.notes.append(note)

    launches = ((event, frame) for event, frame in _host_frames(events, reading) if event is not frame.event)
    tie_to_host(items, launches, events.host)
    events.host.clear()  # The rows take the memory of the events that launched nothing.
    sgemm_bound = SgemmBound(measured_hardware(reading.device, reading.recorded_on), gpu.num_sms)
    collect_device_rows(items, reading.collector, reading.collectives, sgemm_bound)
    reading.notes.append(describe_ties(items))
    reading.notes += pytorch_notes.roofline_notes(
        reading.device, reading.collector, is_cpu=False, file_has_shapes=reading.file_has_shapes
    )


def _read_host(events: Events, gpus: list[Gpu], reading: _Reading) -> None:
    """Collect the rows of a CPU, or of a host whose accelerator left no events that can be read."""
    only_launches = pytorch_notes.drives_a_device(events)
    collect_cpu_rows(_host_frames(events, reading), reading.collector, with_launches=only_launches)
    if only_launches:
        reading.recorded_on = f"the host of {gpus[0].name if gpus and gpus[0].name else 'an accelerator'}"
        reading.device = None
        reading.notes.append(pytorch_notes.ONLY_THE_HOST)
    else:
        reading.notes += pytorch_notes.roofline_notes(
            reading.device, reading.collector, is_cpu=True, file_has_shapes=reading.file_has_shapes
        )


def _build_trace(reading: _Reading) -> Trace:
    collector = reading.collector
    positions: dict[Call, int] = {}
    repeats = np.array([positions.setdefault(call, len(positions)) for call in collector.calls])
    calls = list(positions)
    first_us = min(collector.span_starts_us)
    spans = _spans(collector, calls, repeats, first_us)
    device_ns = max(int(spans["end_ns"].max()), 1)
    edges_ns = [0, device_ns, *(round((edge_us - first_us) * _NS_PER_US) for edge_us in reading.host_edges_us)]
    _check_length_us((max(edges_ns) - min(edges_ns)) / _NS_PER_US)

    hardware = measured_hardware(reading.device, reading.device.name if reading.device else reading.recorded_on)
    record = ProgramRecord(
        name=reading.name,
        hardware=replace(hardware, memory_bytes=reading.capacity_bytes or hardware.memory_bytes),
        model_flops=_model_flops(calls, repeats, has_shapes=collector.has_shapes),
        launch_ns=max(edges_ns) - min(edges_ns) - device_ns,
        device_ns=device_ns,
    )
    trace = measured_trace(record, rows_of(calls), spans, _LANE_PRIORITY, repeats=repeats)
    ops = trace.tables["ops"].slice(0, len(repeats))

    steps = steps_of(reading.marks, np.asarray(collector.issued_us), ops)
    memory = reading.allocations.memory(reading.device_id, first_us, device_ns)
    notes = [*reading.notes, *pytorch_notes.above_roof_notes(ops, spans, hardware), *step_notes(steps, ops)]
    notes += pytorch_notes.host_copy_notes(ops)
    if memory:
        trace = Trace(trace.manifest, trace.tables | {"buffers": memory.buffers})
        if reading.device_id is None:
            notes.append(pytorch_notes.CPU_MEMORY)
    elif len(reading.allocations):
        notes.append(Note("The file records allocations, but none in the memory of this device."))
    measured = Measured(
        tool="pytorch",
        steps=len(steps) or None,
        marked_steps=steps,
        collectives=reading.collectives.totals(),
        peak_memory_bytes=memory.peak_bytes if memory else None,
        reserved_memory_bytes=memory.reserved_bytes if memory else None,
    )
    return trace.with_program(notes=tuple(notes), measured=measured)


def _check_length_us(length_us: float) -> None:
    if length_us > MAX_RECORDING_S * 1e6:
        raise DamageError("its events lie more than a week apart")


def _spans(collector: RowCollector, calls: list[Call], repeats: np.ndarray, first_us: float) -> pd.DataFrame:
    rows = np.asarray(collector.span_rows)
    starts_us = np.asarray(collector.span_starts_us) - first_us
    ends_us = starts_us + np.asarray(collector.span_lengths_us)
    _check_length_us(ends_us.max())
    lanes = pd.array([call.facts.limiter or "kernels" for call in calls], dtype="str")
    return pd.DataFrame(
        {
            "row": rows,
            "lane": lanes.take(repeats[rows]),
            "start_ns": (starts_us * _NS_PER_US).round().astype(np.int64),
            "end_ns": (ends_us * _NS_PER_US).round().astype(np.int64),
        }
    )


def _model_flops(calls: list[Call], repeats: np.ndarray, *, has_shapes: bool) -> int | None:
    """Return the FLOPs that could be counted. They are unknown, and not 0, if no matmul that ran could be."""
    counts = np.bincount(repeats).tolist()
    flops = sum(count * (call.facts.model_flops or 0) for call, count in zip(calls, counts, strict=True))
    if not flops and (not has_shapes or any(call.facts.may_hide_matmuls for call in calls)):
        return None
    return flops
