"""Turn the `[memory]` events that `profile_memory=True` records into buffers."""

from collections import Counter
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct, field

from neuronscope.profiler.measured.kineto import Event, Size, dotted_name
from neuronscope.profiler.measured.stacks import Frame
from neuronscope.traces.schema import TABLES

_CPU = 0
"""This is c10's number for the CPU's type of device."""
_EARLIER = "allocated earlier"
_RECORDED = "allocated while recording"
_Change = Annotated[int, Meta(ge=-(2**48), le=2**48)]


class _Allocation(Struct, gc=False):
    """An allocation, or a release if its bytes are negative. The totals are the allocator's, after the change."""

    change_bytes: _Change = field(name="Bytes", default=0)
    address: int | None = field(name="Addr", default=None)
    device_type: int = field(name="Device Type", default=_CPU)
    device_id: int = field(name="Device Id", default=-1)
    allocated_bytes: _Change | None = field(name="Total Allocated", default=None)
    reserved_bytes: Size | None = field(name="Total Reserved", default=None)
    time_us: float = 0
    operator: str = ""
    path: tuple[str, ...] = ()


class _Buffer(Struct, gc=False):
    """A buffer lives from one event to another, which are given by their positions."""

    kind: str
    name: str
    owner: str
    size_bytes: int
    first: int
    last: int


class Memory(NamedTuple):
    buffers: pa.Table
    peak_bytes: int
    reserved_bytes: int | None


_decode = msgspec.json.Decoder(_Allocation, strict=False).decode


class Allocations:
    """A collector of the allocations on all devices."""

    def __init__(self) -> None:
        self._all: list[_Allocation] = []

    def __len__(self) -> int:
        return len(self._all)

    def add(self, event: Event, frame: Frame) -> None:
        allocation = _decode(event.args)
        allocation.time_us = event.ts
        allocation.operator = dotted_name(frame.operator.name) if frame.operator else "(outside operators)"
        allocation.path = frame.place.path
        self._all.append(allocation)

    def memory(self, device_id: int | str | None, first_us: float, device_ns: int) -> Memory | None:
        """Return the memory of one device, or of the CPU if `device_id` is None. It is None if none was recorded."""
        own = [item for item in self._all if (item.device_type == _CPU) == (device_id is None)]
        if not own:
            return None
        # ROCm numbers a GPU in one way for its kernels, and in another for its memory.
        counts = Counter(item.device_id for item in own)
        shown_id = device_id if device_id in counts else counts.most_common(1)[0][0]
        own = [item for item in own if item.device_id == shown_id]

        buffers = _pair(own)
        times_ns = _distinct_times_ns(own, first_us, device_ns)
        columns = {
            "program": [0] * len(buffers),
            "stage": [0] * len(buffers),
            "space": ["hbm"] * len(buffers),
            **{name: [getattr(item, name) for item in buffers] for name in ("kind", "name", "owner", "size_bytes")},
            "start_ns": times_ns[[item.first for item in buffers]],
            "end_ns": times_ns[[item.last for item in buffers]],
        }
        reserved_bytes = max(item.reserved_bytes or 0 for item in own)
        return Memory(pa.table(columns, schema=TABLES["buffers"]), _peak_bytes(own, buffers), reserved_bytes or None)


def _pair(allocations: list[_Allocation]) -> list[_Buffer]:
    """Pair each allocation with its release. Position 0 is the recording's start, and the last position its end."""
    end = len(allocations) + 1
    buffers = []
    alive: dict[tuple[int | None, int], list[_Buffer]] = {}
    earlier_bytes = (allocations[0].allocated_bytes or 0) - allocations[0].change_bytes
    for position, item in enumerate(allocations, 1):
        size_bytes = abs(item.change_bytes)
        key = (item.address, size_bytes)
        if item.change_bytes > 0:
            buffers.append(_Buffer(_RECORDED, item.operator, ".".join(item.path), size_bytes, position, end))
            alive.setdefault(key, []).append(buffers[-1])
        elif alive.get(key):
            alive[key].pop().last = position
        elif size_bytes:
            buffers.append(_Buffer(_EARLIER, "(unknown)", "", size_bytes, 0, position))
            earlier_bytes -= size_bytes
    if earlier_bytes > 0:
        buffers.append(_Buffer(_EARLIER, "(unknown)", "", earlier_bytes, 0, end))
    return buffers


def _peak_bytes(allocations: list[_Allocation], buffers: list[_Buffer]) -> int:
    """Return the allocator's own highest total. An old trace has no totals, and there the changes are added up."""
    earlier_bytes = sum(item.size_bytes for item in buffers if item.first == 0)
    if allocations[0].allocated_bytes is None:
        totals_bytes = earlier_bytes + np.cumsum([item.change_bytes for item in allocations])
        return max(earlier_bytes, int(totals_bytes.max()))
    return max(earlier_bytes, *(item.allocated_bytes or 0 for item in allocations))


def _distinct_times_ns(allocations: list[_Allocation], first_us: float, device_ns: int) -> np.ndarray:
    """Return the time of each position on the device's clock.

    The host allocates before the device's first kernel and after its last. Those events are moved to the edges, a
    nanosecond apart, so that their order and the peak are kept.
    """
    times_ns = (np.array([item.time_us for item in allocations]) - first_us) * 1000
    times_ns = np.concatenate(([0], times_ns.clip(0, device_ns).round(), [device_ns])).astype(np.int64)
    positions = np.arange(len(times_ns))
    latest_ns = max(device_ns - len(allocations) - 1, 0)
    return np.asarray(np.maximum.accumulate(times_ns - positions).clip(0, latest_ns) + positions)
