"""The events of a PyTorch profiler trace, by what they stand for. Kineto's ActivityType.h names the categories."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from sys import intern
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw, Struct

Role = Literal["operator", "scope", "launch", "allocation", "device", "device scope", "no work", "unknown"]

STEP_PREFIX = "ProfilerStep"
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("cpu_op", "operator"), "operator"),
    **dict.fromkeys(("user_annotation", "python_function"), "scope"),
    **dict.fromkeys(("runtime", "hpu_op"), "launch"),
    **dict.fromkeys(("kernel", "gpu_memcpy", "memcpy", "gpu_memset", "memset", "mtia_ccp_events"), "device"),
    "gpu_user_annotation": "device scope",
    **dict.fromkeys(("cuda_sync", "cuda_event", "overhead"), "no work"),
}
_MTIA_WAITS = ("event_wait", "event_record")
_PHASES_WITHOUT_CONTENT = frozenset("Mstf")
"""In Chrome's format, these are the names of tracks and the arrows between events."""
_COMMON_DURATION_US = 50
"""Most events are shorter than this, and at a nanosecond's resolution their durations have few distinct values."""
_NO_ARGUMENTS = Raw(b"{}")
_Microseconds = Annotated[float, Meta(ge=-1e17, le=1e17)]
Size = Annotated[int, Meta(ge=0, le=2**56)]


class Event(Struct, gc=False):
    """An event in Chrome's trace format, which gives the fields their names."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: _Microseconds = 0
    dur: _Microseconds = 0
    args: Raw = _NO_ARGUMENTS
    """The arguments are left unparsed, since most are never needed."""


class Links(Struct, gc=False):
    """The arguments that tie an event to other events and to a device, and the size of a copy."""

    correlation: int | None = None
    """A kernel has the same correlation id as its launch."""
    external_id: int | None = msgspec.field(name="External id", default=None)
    """In newer traces, a kernel has the same external id as its operator."""
    device: int | str | None = None
    bytes: Size | None = None
    size: Size | None = None
    """MTIA gives a copy's bytes under this name."""
    sequence: int | None = msgspec.field(name="Sequence number", default=None)
    """Autograd gives a backward operator the same sequence number as its forward one."""


class Gpu(Struct, rename="camel"):
    """A GPU or another accelerator, as its driver describes it."""

    id: int = 0
    name: str = ""
    total_global_mem: Size = 0
    num_sms: int = 0
    compute_major: int = 0
    compute_minor: int = 0


class Job(Struct):
    """The process's place in a distributed job."""

    rank: int | None = None
    world_size: int | None = None
    pg_count: int | None = None
    """The job has this many process groups."""


class TraceFile(Struct, rename="camel"):
    trace_events: list[Raw] | None = None
    device_properties: list[Gpu | None] | None = None
    distributed_info: Job | None = None


@dataclass
class Events:
    """A file's events, by what they stand for."""

    host: list[Event] = field(default_factory=list)
    """These are operators, scopes, launches and allocations, in order of start."""
    device: list[Event] = field(default_factory=list)
    steps: list[Event] = field(default_factory=list)
    unread_counts: Counter[tuple[str, Role]] = field(default_factory=Counter)
    unread_us: dict[tuple[str, Role], float] = field(default_factory=dict)
    """The events that were not read are counted and timed by their label, and by whether they may be work."""
    unknown_pids: set[int | str] = field(default_factory=set)
    """These processes have events of an unknown category. Each device is a process of its own."""

    def leave_unread(self, label: str, role: Role, duration_us: float = 0) -> None:
        self.unread_counts[label, role] += 1
        self.unread_us[label, role] = self.unread_us.get((label, role), 0) + duration_us


links_of = msgspec.json.Decoder(Links, strict=False).decode
_decode_event = msgspec.json.Decoder(Event, strict=False).decode


@cache
def role_of(category: str) -> Role:
    """Say what the events of a category stand for. Each backend, such as `xpu` or `privateuse1`, has its own calls."""
    if category == "[memory]":
        return "allocation"
    if category.endswith(("_runtime", "_driver")):
        return "launch"
    return _ROLES.get(category.lower(), "unknown")


@cache
def dotted_name(name: str) -> str:
    """Turn the profiler's `aten::mm` into `aten.mm`. A longer C++ name stays as it is."""
    return name.replace("::", ".", 1) if name.count("::") == 1 else name


def sort_events(file: TraceFile) -> Events:
    """Decode the file's events, and take them out of it. Equal values become one object, to save memory."""
    events = Events()
    launches: list[Event] = []
    device_steps: list[Event] = []
    ids: dict[int | str, int | str] = {}
    durations_us: dict[float, float] = {}
    texts = file.trace_events or []
    texts.reverse()
    while texts:
        event = _decode_event(texts.pop())
        if event.ph in _PHASES_WITHOUT_CONTENT:
            continue
        duration_us = event.dur
        if duration_us < _COMMON_DURATION_US:
            event.dur = durations_us.setdefault(duration_us, duration_us)
        event.cat = category = intern(event.cat)
        if category == "python_function":
            event.args = _NO_ARGUMENTS
        event.name = name = intern(event.name)
        event.pid = ids.setdefault(event.pid, event.pid)
        event.tid = ids.setdefault(event.tid, event.tid)
        role = role_of(category)
        if event.ph != "X" or duration_us < 0:  # "X" marks an event that has a duration.
            _add_without_duration(event, events)
        elif role == "operator" or role == "scope":
            is_step = name.startswith(STEP_PREFIX)
            (events.steps if is_step else events.host).append(event)
        elif role == "launch":
            launches.append(event)
        elif role == "device" and name in _MTIA_WAITS:
            events.leave_unread(name, "no work", event.dur)
        elif role == "device":
            events.device.append(event)
        elif role == "device scope":  # It repeats a scope of the host.
            if name.startswith(STEP_PREFIX):
                device_steps.append(event)
        elif event.cat != "Trace":  # That one spans the whole recording.
            events.leave_unread(event.cat or "no category", role, event.dur)
            if role == "unknown":
                events.unknown_pids.add(event.pid)

    # Among events that start together, the longest is the outermost, and a launch is the innermost.
    events.host.sort(key=_duration_us, reverse=True)
    events.host += launches
    events.steps = events.steps or device_steps
    for listed in events.host, events.device, events.steps:
        listed.sort(key=_start_us)
    return events


def _add_without_duration(event: Event, events: Events) -> None:
    if event.name == "[memory]":
        event.cat = event.name
        event.dur = 0
        events.host.append(event)
    elif event.ph in ("i", "I", "C"):
        if event.cat or event.ph == "C":  # The profiler marks its own start and end by instants with no category.
            events.leave_unread(event.cat or "counters", "no work")
    else:
        events.leave_unread(f"{event.cat or 'no category'} without a duration", "unknown")


_start_us = attrgetter("ts")
_duration_us = attrgetter("dur")
