"""Read a PyTorch profiler trace, of a GPU or a CPU, as one execution."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd

from neuronscope.profiler.measured.kineto import DEVICE_CATEGORIES, OPERATOR_CATEGORIES, Event, Gpu, TraceFile, links_of
from neuronscope.profiler.measured.pytorch_cpu import collect_cpu_rows
from neuronscope.profiler.measured.pytorch_gpu import GpuEvent, built_in_device_name, collect_gpu_rows
from neuronscope.profiler.measured.pytorch_rows import RowCollector, Span
from neuronscope.profiler.measured.timeline import measured_hardware, measured_trace
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.options import device_for, parse_options
from neuronscope.traces.errors import DamageError, FileError
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Measured, ProgramRecord, Trace
from neuronscope.traces.units import plural

MAX_RECORDING_S = 7 * 86_400
_NS_PER_US = 1000
_LANE_PRIORITY = ("kernels", "dma", "link")


def read_pytorch_trace(file: TraceFile, name: str, device: Device | None) -> Callable[[], Trace]:
    """Return a function that builds the trace, so that the caller can first let the file leave memory."""
    # In Chrome's trace format, "X" marks an event that has a duration.
    events = [event for event in file.trace_events or () if event.ph == "X" and event.dur >= 0]
    gpu_events = [GpuEvent(event, links_of(event.args)) for event in events if event.cat in DEVICE_CATEGORIES]
    collector = RowCollector()
    if gpu_events:
        gpu, notes = _collect_busiest_gpu(file, events, gpu_events, collector)
        device = device or _built_in_device(gpu)
        recorded_on = gpu.name
    else:
        collect_cpu_rows(events, collector)
        notes = []
        recorded_on = "a CPU"
    if not collector.spans:
        raise FileError(
            f"{name} is not a .nstrace file, and holds no PyTorch operators or kernels. Record it with torch.profiler."
        )

    notes.extend(_roofline_notes(device, has_shapes=collector.has_shapes, is_gpu=bool(gpu_events)))
    steps = _count_steps(events)
    if steps:
        notes.append(Note(f"The figures are for the whole recording, of {plural(steps, 'step')}."))

    first_us = min(span.start_us for span in collector.spans)
    last_us = max(span.end_us for span in collector.spans)
    device_ns = max(round((last_us - first_us) * _NS_PER_US), 1)
    record = ProgramRecord(
        name=name,
        hardware=measured_hardware(device, device.name if device else recorded_on),
        model_flops=sum(row.get("model_flops") or 0 for row in collector.rows) if collector.has_shapes else None,
        launch_ns=max(_recording_ns(events, first_us, last_us) - device_ns, 0),
        device_ns=device_ns,
        notes=tuple(notes),
        measured=Measured(tool="pytorch", steps=steps or None),
    )
    return partial(_build_trace, record, collector.rows, collector.spans, first_us)


def _collect_busiest_gpu(
    file: TraceFile, events: list[Event], gpu_events: list[GpuEvent], collector: RowCollector
) -> tuple[Gpu, list[Note]]:
    """Collect the rows of the GPU with the most events. Return that GPU, and notes for the user."""
    counts_by_gpu = Counter(item.links.device for item in gpu_events)
    busiest_id, _ = counts_by_gpu.most_common(1)[0]
    notes = []
    if len(counts_by_gpu) > 1:
        notes.append(Note(f"It has {len(counts_by_gpu)} GPUs, and only the one with the most kernels is shown."))
    own_events = [item for item in gpu_events if item.links.device == busiest_id]
    notes.append(collect_gpu_rows(events, own_events, collector))
    gpu = next((gpu for gpu in file.device_properties if gpu.id == busiest_id), Gpu(name="an unknown GPU"))
    return gpu, notes


def _built_in_device(gpu: Gpu) -> Device | None:
    name = built_in_device_name(gpu)
    return None if name is None else device_for(parse_options({"instance": name}))


def _roofline_notes(device: Device | None, *, has_shapes: bool, is_gpu: bool) -> Iterator[Note]:
    """Say what the roofline rests on, or why there is none."""
    if not has_shapes:
        yield Note.warning(
            "the trace has no shapes, so FLOPs, bytes and bounds are unknown. Record it with record_shapes=True."
        )
        return
    if device is None:
        if is_gpu:
            remedy = "name a GPU or a device file"
        else:
            remedy = "write a device file with `neuron-profile ls --measure-host`, and name it"
        yield Note.warning(
            f"the device's peaks are unknown, so nothing is on a roofline. To get one, {remedy} with --instance."
        )
    yield Note(
        "Intensity rests on min_bytes, the least that an operator must move, since the file has no traffic. "
        "Causes follow from the bounds."
    )


def _count_steps(events: list[Event]) -> int:
    """A step may be marked on the GPU as well as on the host, and only the host's mark is counted."""
    return sum(1 for event in events if event.name.startswith("ProfilerStep") and event.cat != "gpu_user_annotation")


def _recording_ns(events: list[Event], first_us: float, last_us: float) -> int:
    """Return the length of the device's work, from `first_us` to `last_us`, widened to hold the host's operators."""
    for event in events:
        if event.cat in OPERATOR_CATEGORIES:
            first_us = min(first_us, event.ts)
            last_us = max(last_us, event.ts + event.dur)
    length_us = last_us - first_us
    if length_us > MAX_RECORDING_S * 1e6:
        raise DamageError("its events lie more than a week apart")
    return round(length_us * _NS_PER_US)


def _build_trace(record: ProgramRecord, rows: list[Row], spans: list[Span], first_us: float) -> Trace:
    table = pd.DataFrame(spans)
    for edge in ("start", "end"):
        offsets_us = table.pop(f"{edge}_us") - first_us
        table[f"{edge}_ns"] = (offsets_us * _NS_PER_US).round().astype(np.int64)
    return measured_trace(record, rows, table, _LANE_PRIORITY)
