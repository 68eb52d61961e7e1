"""A PyTorch profiler trace, GPU or CPU, as one execution."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from neuronscope.profiler.measured.counting import Recorded, counted
from neuronscope.profiler.measured.kineto import (
    DEVICE_CATEGORIES,
    LAUNCH_CATEGORIES,
    OPERATOR_CATEGORIES,
    Event,
    Frame,
    Gpu,
    Links,
    TraceFile,
    dotted_name,
    links_of,
    stack_frames,
)
from neuronscope.profiler.measured.timeline import measured_hardware, measured_trace
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.options import device_for, parse_options
from neuronscope.traces.errors import FileError
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Measured, ProgramRecord, Trace
from neuronscope.traces.units import GIB, plural

_COLLECTIVE = re.compile(r"nccl|rccl|^c10d[.:]|^gloo[.:]", re.IGNORECASE)
# On an A100 or later, a float GEMM may run on the tensor cores.
_TF32_KERNEL = re.compile(r"tf32|tensorop_s16|s1688gemm")
# These do no work themselves: views, allocations, and wrappers of other operators.
_WEIGHTLESS = re.compile(
    r"aten\.(t|transpose|permute|view|view_as|_unsafe_view|reshape|_reshape_alias|expand|expand_as|as_strided|select|slice"
    r"|narrow|(un)?squeeze|(un)?flatten|split|split_with_sizes|chunk|unbind|detach|alias|to|contiguous|dropout|item"
    r"|linear|matmul|einsum|conv(_transpose)?\dd|(layer|batch|group|rms)_norm|_batch_norm_impl_index|(log_)?softmax|max_pool\dd"
    r"|scaled_dot_product_attention|lstm|clone|_to_copy|type_as|(new_)?(zeros|ones|full)(_like)?|stack"
    r"|_local_scalar_dense|(new_)?empty\w*|resize|resolve_\w+|lift_fresh|result_type|numpy_T)_?$|detach|autograd::|.*Backward\d*$"
)
MIN_OWN_SHARE = 0.1
"""An operator that spends less of its time outside those that it calls only dispatches them."""
MAX_RECORDING_S = 7 * 86_400
_Span = tuple[int, str, float, float]


class _Rows:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.spans: list[_Span] = []
        self.has_shapes = False
        self._numbers: dict[int, int] = {}
        self._counted: dict[bytes, Row] = {}
        self._list_dtype = "fp32"

    def add(self, op: str, frame: Frame | None, **columns: Any) -> int:
        place = {"module": frame.module, "source": frame.source} if frame else {}
        self.rows.append({"op": op, "kernel": len(self.rows), "modelled": True} | place | columns)
        return len(self.rows) - 1

    def of_operator(self, frame: Frame) -> int:
        event = frame.operator
        assert event is not None
        if id(event) not in self._numbers:
            op, recorded = dotted_name(event.name), msgspec.json.decode(event.args, type=Recorded)
            self.has_shapes |= recorded.shapes is not None
            key = msgspec.msgpack.encode((op, recorded, self._list_dtype))
            if key not in self._counted:
                self._counted[key] = counted(op, recorded, self._list_dtype)
            if (columns := self._counted[key]).get("engine") == "tensor":
                self._list_dtype = columns["dtype"]
            self._numbers[id(event)] = self.add(op, frame, modelled=frame.is_countable, **columns)
        return self._numbers[id(event)]


def _kernel_name(name: str) -> str:
    """Without its return type, template arguments and parameters."""
    return (
        re.split(r"[<(]", name.replace("(anonymous namespace)::", "").removeprefix("void "), maxsplit=1)[0].strip()[:80]
        or "kernel"
    )


def _from_gpu(events: list[Event], kernels: list[tuple[Event, Links]], found: _Rows) -> Note:
    """A kernel's correlation leads to its launch, and that lies within its operator."""
    launches = {
        links_of(frame.event.args).correlation: frame
        for frame, _ in stack_frames(events)
        if frame.event.cat in LAUNCH_CATEGORIES
    }
    tied = total = 0
    for event, links in kernels:
        frame, lane = launches.get(links.correlation) if links.correlation is not None else None, "kernels"
        is_copy, is_kernel = "memcpy" in event.cat.lower(), event.cat.lower() == "kernel"
        has_operator = frame is not None and frame.operator is not None
        tied, total = tied + (has_operator and is_kernel), total + is_kernel
        if _COLLECTIVE.search(event.name[:40]):
            row, lane = found.add(_kernel_name(event.name), frame, limiter="link"), "link"
        elif is_copy or not (is_kernel or has_operator):
            size_bytes = links.bytes and links.bytes * (1 + ("DtoD" in event.name))
            counts = dict.fromkeys(("model_flops", "flops", "engine_flops", "tensor_flops"), 0)
            row, lane = found.add(_kernel_name(event.name), frame, limiter="dma", min_bytes=size_bytes, **counts), "dma"
        elif frame is not None and has_operator:
            row = found.of_operator(frame)
            if (
                found.rows[row].get("engine") == "tensor"
                and found.rows[row]["dtype"] == "fp32"
                and _TF32_KERNEL.search(event.name)
            ):
                found.rows[row] |= {"dtype": "tf32", "engine_dtype": "tf32"}
        else:
            row = found.add(_kernel_name(event.name), frame, modelled=False)
        found.spans.append((row, lane, event.ts, event.ts + event.dur))
    return Note(f"{tied:,} of {plural(total, 'kernel')} could be tied to an operator.")


def _from_cpu(events: list[Event], found: _Rows) -> None:
    """An operator that can be counted has all its time. Any other has what is left between those that it calls."""
    frames: list[Frame] = []
    inside: dict[int, list[Event]] = defaultdict(list)
    for frame, outer in stack_frames(events):
        if frame.operator is frame.event:
            frames.append(frame)
            inside[id(outer.operator)].append(frame.event)
    for frame in frames:
        event, op = frame.event, dotted_name(frame.event.name)
        edges_us = [
            event.ts,
            *(edge for item in inside[id(event)] for edge in (item.ts, item.ts + item.dur)),
            frame.end_us,
        ]
        own = [(start, end) for start, end in zip(edges_us[::2], edges_us[1::2], strict=True) if end > start]
        is_wrapper = sum(end - start for start, end in own) < MIN_OWN_SHARE * event.dur
        if _COLLECTIVE.search(op):
            row = found.add(op, frame, limiter="link")
            found.spans += [(row, "link", *span) for span in own]
        elif frame.is_countable or not (is_wrapper or _WEIGHTLESS.match(op)):
            found.spans += [(found.of_operator(frame), "kernels", *span) for span in own or [(event.ts, event.ts)]]


def _built_in_device(gpu: Gpu) -> str | None:
    """Only where the card has the figures of the file: the PCIe H100 is far slower."""
    name = gpu.name.upper()
    if "AMD" in name and gpu.num_sms == 104:  # Each die of an MI250 reports itself so, without its name.
        return "mi250"
    if "A100" in name:
        return "a100-80gb" if gpu.total_global_mem > 60 * GIB else "a100"
    return next(
        (known for known in ("v100", "h100") if known.upper() in name and not re.search("H100.*(PCIE|NVL)", name)), None
    )


def read_pytorch_trace(file: TraceFile, name: str, device: Device | None) -> Callable[[], Trace]:
    """The tables are built by the function that it returns, once the file has left memory."""
    events = [event for event in file.trace_events or () if event.ph == "X" and event.dur >= 0]
    kernels = [(event, links_of(event.args)) for event in events if event.cat in DEVICE_CATEGORIES]
    found, notes, label = _Rows(), [], "a CPU"
    if kernels:
        counts = Counter(links.device for _, links in kernels)
        ((busiest, _),) = counts.most_common(1)
        notes += [Note(f"It has {len(counts)} GPUs, and only the one with the most kernels is shown.")] * (
            len(counts) > 1
        )
        notes.append(
            _from_gpu(
                events,
                sorted((pair for pair in kernels if pair[1].device == busiest), key=lambda pair: pair[0].ts),
                found,
            )
        )
        gpu = next((item for item in file.device_properties if item.id == busiest), Gpu(name="an unknown GPU"))
        label, built_in = gpu.name, _built_in_device(gpu)
        device = device or (device_for(parse_options({"instance": built_in})) if built_in else None)
    else:
        _from_cpu(events, found)
    if not found.spans:
        raise FileError(
            f"{name} is not a .nstrace file, and holds no PyTorch operators or kernels. Record it with torch.profiler."
        )
    if not found.has_shapes:
        notes.append(
            Note.warning(
                "the trace has no shapes, so FLOPs, bytes and bounds are unknown. Record it with record_shapes=True."
            )
        )
    elif device is None:
        remedy = (
            "name a GPU or a device file"
            if kernels
            else "write a device file with `neuron-profile ls --measure-host`, and name it"
        )
        notes.append(
            Note.warning(
                f"the device's peaks are unknown, so nothing is on a roofline. To get one, {remedy} with --instance."
            )
        )
    if found.has_shapes:
        notes.append(
            Note(
                "Intensity rests on min_bytes, the least that an operator must move, since the file has no traffic. "
                "Causes follow from the bounds."
            )
        )
    if steps := sum(event.name.startswith("ProfilerStep") for event in events if event.cat != "gpu_user_annotation"):
        notes.append(Note(f"The figures are for the whole recording, of {plural(steps, 'step')}."))
    first_us, last_us = min(span[2] for span in found.spans), max(span[3] for span in found.spans)
    on_host = [event for event in events if event.cat in OPERATOR_CATEGORIES]
    whole_us = max((last_us, *(item.ts + item.dur for item in on_host))) - min(
        (first_us, *(item.ts for item in on_host))
    )
    if whole_us > MAX_RECORDING_S * 1e6:
        raise ValueError("its events lie more than a week apart")
    device_ns = max(round((last_us - first_us) * 1000), 1)
    record = ProgramRecord(
        name=name,
        hardware=measured_hardware(device, device.name if device else label),
        model_flops=sum(row.get("model_flops") or 0 for row in found.rows) if found.has_shapes else None,
        launch_ns=max(round(whole_us * 1000) - device_ns, 0),
        device_ns=device_ns,
        notes=tuple(notes),
        measured=Measured(tool="pytorch", steps=steps or None),
    )
    return partial(_as_trace, record, found.rows, found.spans, first_us)


def _as_trace(record: ProgramRecord, rows: list[Row], spans: list[_Span], first_us: float) -> Trace:
    table = pd.DataFrame(spans, columns=["row", "lane", "start_ns", "end_ns"])
    table[["start_ns", "end_ns"]] = ((table[["start_ns", "end_ns"]] - first_us) * 1000).round().astype(np.int64)
    return measured_trace(record, rows, table, ("kernels", "dma", "link"))
