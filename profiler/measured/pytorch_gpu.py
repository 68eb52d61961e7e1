"""Tie the kernels of a PyTorch profiler trace of a GPU to the operators that launched them."""

import re
from typing import NamedTuple

from neuronscope.profiler.measured.kineto import LAUNCH_CATEGORIES, Event, Frame, Gpu, Links, links_of, stack_frames
from neuronscope.profiler.measured.pytorch_rows import COLLECTIVE_NAME, RowCollector, Span
from neuronscope.traces.notes import Note
from neuronscope.traces.units import GIB, plural

# On an A100 or later, a float GEMM may run on the tensor cores.
_TF32_KERNEL = re.compile(r"tf32|tensorop_s16|s1688gemm")
_NO_FLOPS = {"model_flops": 0, "flops": 0, "engine_flops": 0, "tensor_flops": 0}


class GpuEvent(NamedTuple):
    """A kernel, a copy or a memset that ran on a GPU."""

    event: Event
    links: Links

    @property
    def is_kernel(self) -> bool:
        return self.event.cat.lower() == "kernel"

    @property
    def is_copy(self) -> bool:
        return "memcpy" in self.event.cat.lower()


def collect_gpu_rows(events: list[Event], gpu_events: list[GpuEvent], collector: RowCollector) -> Note:
    """Add a span for each of `gpu_events`, and return a note of how many kernels have a known operator.

    A kernel's correlation id leads to its launch on the host, and the launch lies within its operator.
    """
    launches = _launches_by_correlation(events)
    kernel_count = 0
    tied_count = 0
    for gpu_event in sorted(gpu_events, key=lambda item: item.event.ts):
        launch = launches.get(gpu_event.links.correlation)
        row, lane = _row_and_lane(gpu_event, launch, collector)
        event = gpu_event.event
        collector.spans.append(Span(row, lane, event.ts, event.ts + event.dur))
        if gpu_event.is_kernel:
            kernel_count += 1
            if launch is not None and launch.operator is not None:
                tied_count += 1
    return Note(f"{tied_count:,} of {plural(kernel_count, 'kernel')} could be tied to an operator.")


def _launches_by_correlation(events: list[Event]) -> dict[int | None, Frame]:
    launches: dict[int | None, Frame] = {}
    for frame, _ in stack_frames(events):
        if frame.event.cat in LAUNCH_CATEGORIES:
            correlation = links_of(frame.event.args).correlation
            if correlation is not None:
                launches[correlation] = frame
    return launches


def _row_and_lane(gpu_event: GpuEvent, launch: Frame | None, collector: RowCollector) -> tuple[int, str]:
    """Return the row that the event's time belongs to, and its lane. A new row is added where one is needed."""
    name = gpu_event.event.name
    if COLLECTIVE_NAME.search(name[:40]):
        return collector.add_row(_short_kernel_name(name), launch, limiter="link"), "link"
    if launch is not None and launch.operator is not None and not gpu_event.is_copy:
        row = collector.row_of_operator(launch)
        columns = collector.rows[row]
        if columns.get("engine") == "tensor" and columns["dtype"] == "fp32" and _TF32_KERNEL.search(name):
            columns.update(dtype="tf32", engine_dtype="tf32")
        return row, "kernels"
    if gpu_event.is_kernel:
        return collector.add_row(_short_kernel_name(name), launch, modelled=False), "kernels"
    # What is left is a copy, or a memset outside any operator.
    moved_bytes = gpu_event.links.bytes
    if moved_bytes is not None and "DtoD" in name:
        moved_bytes *= 2  # A copy within the device both reads and writes its memory.
    return collector.add_row(_short_kernel_name(name), launch, limiter="dma", min_bytes=moved_bytes, **_NO_FLOPS), "dma"


def _short_kernel_name(name: str) -> str:
    """Return a kernel's name without its return type, template arguments and parameters."""
    name = name.replace("(anonymous namespace)::", "").removeprefix("void ")
    name = re.split(r"[<(]", name, maxsplit=1)[0].strip()
    return name[:80] or "kernel"


def built_in_device_name(gpu: Gpu) -> str | None:
    """Return the name of the built-in device that has this card's peaks, if there is one."""
    name = gpu.name.upper()
    if "AMD" in name and gpu.num_sms == 104:  # Each die of an MI250 reports itself so, without its name.
        return "mi250"
    if "A100" in name:
        return "a100-80gb" if gpu.total_global_mem > 60 * GIB else "a100"
    if re.search("H100.*(PCIE|NVL)", name):  # These have other peaks than the built-in H100: the PCIe is far slower.
        return None
    if "V100" in name:
        return "v100"
    if "H100" in name:
        return "h100"
    return None
