"""The events of a PyTorch profiler trace, and which operator each belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct, field

from neuronscope.profiler.measured.signatures import signature_of

OPERATOR_CATEGORIES = ("cpu_op", "Operator")
LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver", "Runtime")
DEVICE_CATEGORIES = ("kernel", "Kernel", "gpu_memcpy", "Memcpy", "gpu_memset", "Memset")
_SCOPE_CATEGORIES = ("user_annotation", "python_function")
_BACKWARD_PREFIX = "autograd::engine::evaluate_function"
_Microseconds = Annotated[float, Meta(ge=-1e17, le=1e17)]


class Event(Struct, gc=False):
    """An event in Chrome's trace format, which gives the fields their names."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: _Microseconds = 0
    dur: _Microseconds = 0
    args: Raw = Raw(b"{}")
    """The arguments are left unparsed, since most are never needed."""


class Links(Struct, gc=False):
    """The arguments that tie an event to other events and to a device, and the size of a copy."""

    correlation: int | None = None
    """A kernel has the same correlation id as its launch."""
    device: int | None = None
    bytes: Annotated[int, Meta(ge=0, le=2**56)] | None = None
    sequence: int | None = field(name="Sequence number", default=None)
    """Autograd gives a backward operator the same sequence number as its forward one."""


class Gpu(Struct, rename="camel"):
    id: int = 0
    name: str = ""
    total_global_mem: int = 0
    num_sms: int = 0


class TraceFile(Struct, rename="camel"):
    trace_events: list[Event] | None = None
    device_properties: list[Gpu] = []


links_of = msgspec.json.Decoder(Links, strict=False).decode


class Frame(Struct, gc=False):
    """An operator, a scope or a launch on a thread's stack."""

    event: Event
    module: str = ""
    source: str | None = None
    operator: Event | None = None
    """The frame's work belongs to the outermost operator that can be counted, or else to the innermost of all."""
    is_countable: bool = False
    """An operator can be counted if it has a signature, from which its FLOPs and bytes follow."""

    @property
    def end_us(self) -> float:
        return self.event.ts + self.event.dur


@cache
def dotted_name(name: str) -> str:
    """Turn the profiler's `aten::mm` into `aten.mm`. A longer C++ name stays as it is."""
    return name.replace("::", ".", 1) if name.count("::") == 1 else name


@cache
def _parse_scope(category: str, name: str) -> tuple[str, str | None]:
    """Return what a scope adds to the module's path, and its source line if it is a function outside PyTorch."""
    if category == "user_annotation":
        return ("" if name.startswith("ProfilerStep") else name), None
    if name.startswith("nn.Module: "):  # "nn.Module: Linear_3" adds "Linear.3".
        return re.sub(r"_(\d+)$", r".\1", name.removeprefix("nn.Module: ")), None
    function = re.match(r"(?!torch/)(?P<file>[^<].*)\((?P<line>\d+)\): ", name)
    if function is None:
        return "", None
    return "", f"{function['file']}:{function['line']}"


def _enter_scope(frame: Frame) -> None:
    name, source = _parse_scope(frame.event.cat, frame.event.name)
    if name:
        frame.module = f"{frame.module}.{name}" if frame.module else name
    if source:
        frame.source = source


def _enter_operator(frame: Frame, forward_frames: dict[int, Frame]) -> None:
    """Make the frame's event its operator, and give a backward operator the module and source of its forward one.

    `forward_frames` holds the forward operators so far, by their sequence numbers.
    """
    event = frame.event
    if not frame.is_countable:
        frame.operator = event
        frame.is_countable = signature_of(dotted_name(event.name)) is not None
    if event.name.startswith(_BACKWARD_PREFIX):
        forward_frame = forward_frames.get(links_of(event.args).sequence or 0)
        if forward_frame is not None:
            frame.module = forward_frame.module
            frame.source = forward_frame.source
    elif frame.module or frame.source:
        sequence = links_of(event.args).sequence
        if sequence is None:
            return
        # A node such as MmBackward0 has the same number, and must not replace its forward operator.
        is_backward_node = event.name.rstrip("0123456789").endswith("Backward")
        if not (is_backward_node and sequence in forward_frames):
            forward_frames[sequence] = frame


def _has_ended_before(frame: Frame, event: Event) -> bool:
    """Times are rounded, so neighbours may touch or overlap a little. The event's middle decides where it lies."""
    end_us = frame.end_us
    return end_us < event.ts + event.dur / 2 or (end_us <= event.ts and event.dur > 0)


def _start_order(event: Event) -> tuple[float, bool, float]:
    """Among events that start together, the longest is the outermost, and a launch is the innermost."""
    return event.ts, event.cat in LAUNCH_CATEGORIES, -event.dur


def stack_frames(events: list[Event]) -> Iterator[tuple[Frame, Frame]]:
    """Yield the frame of each operator, scope and launch in order of start, with the innermost frame around it."""
    categories = {*OPERATOR_CATEGORIES, *LAUNCH_CATEGORIES, *_SCOPE_CATEGORIES}
    host_events = [event for event in events if event.cat in categories]
    host_events.sort(key=_start_order)
    stacks_by_thread: dict[object, list[Frame]] = defaultdict(list)
    forward_frames: dict[int, Frame] = {}
    root = Frame(Event())
    for event in host_events:
        stack = stacks_by_thread[event.pid, event.tid]
        while stack and _has_ended_before(stack[-1], event):
            stack.pop()
        outer = stack[-1] if stack else root
        frame = Frame(event, outer.module, outer.source, outer.operator, outer.is_countable)
        if event.cat in _SCOPE_CATEGORIES:
            _enter_scope(frame)
            stack.append(frame)
        elif event.cat in OPERATOR_CATEGORIES:
            _enter_operator(frame, forward_frames)
            stack.append(frame)
        yield frame, outer
