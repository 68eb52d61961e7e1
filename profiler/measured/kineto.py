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
_BACKWARD = "autograd::engine::evaluate_function"
_Microseconds = Annotated[float, Meta(ge=-1e17, le=1e17)]


class Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: _Microseconds = 0
    dur: _Microseconds = 0
    args: Raw = Raw(b"{}")
    """Left unparsed, since most are never needed."""


class Links(Struct, gc=False):
    correlation: int | None = None
    device: int | None = None
    bytes: Annotated[int, Meta(ge=0, le=2**56)] | None = None
    sequence: int | None = field(name="Sequence number", default=None)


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
    """An operator or a scope on a thread's stack."""

    event: Event
    module: str = ""
    source: str | None = None
    operator: Event | None = None
    """The outermost operator that can be counted, or else the innermost of all."""
    is_countable: bool = False

    @property
    def end_us(self) -> float:
        return self.event.ts + self.event.dur


@cache
def dotted_name(name: str) -> str:
    return name.replace("::", ".", 1) if name.count("::") == 1 else name


@cache
def _scope(category: str, name: str) -> tuple[str, str | None]:
    """What it adds to the module's path, and its source line."""
    if category == "user_annotation":
        return "" if name.startswith("ProfilerStep") else name, None
    if name.startswith("nn.Module: "):
        return re.sub(r"_(\d+)$", r".\1", name.removeprefix("nn.Module: ")), None
    found = re.match(r"(?!torch/)([^<].*)\((\d+)\): ", name)
    return "", f"{found[1]}:{found[2]}" if found else None


def _frame(event: Event, outer: Frame, forward: dict[int, Frame]) -> Frame:
    frame = Frame(event, outer.module, outer.source, outer.operator, outer.is_countable)
    if event.cat in _SCOPE_CATEGORIES:
        name, source = _scope(event.cat, event.name)
        frame.module, frame.source = ".".join(filter(None, (outer.module, name))), source or outer.source
    elif event.cat in OPERATOR_CATEGORIES:
        if not outer.is_countable:
            frame.operator, frame.is_countable = event, signature_of(dotted_name(event.name)) is not None
        # Autograd numbers a backward operator as its forward one.
        if event.name.startswith(_BACKWARD):
            if twin := forward.get(links_of(event.args).sequence or 0):
                frame.module, frame.source = twin.module, twin.source
        elif (frame.module or frame.source) and (sequence := links_of(event.args).sequence) is not None:
            forward[sequence] = (
                frame if not event.name.rstrip("0123456789").endswith("Backward") else forward.get(sequence, frame)
            )
    return frame


def stack_frames(events: list[Event]) -> Iterator[tuple[Frame, Frame]]:
    """Each operator, scope and launch in order of start, with the innermost frame around it."""
    wanted = {*OPERATOR_CATEGORIES, *LAUNCH_CATEGORIES, *_SCOPE_CATEGORIES}
    stacks: dict[object, list[Frame]] = defaultdict(list)
    forward: dict[int, Frame] = {}
    root = Frame(Event())
    ordered = sorted(
        (item for item in events if item.cat in wanted),
        key=lambda item: (item.ts, item.cat in LAUNCH_CATEGORIES, -item.dur),
    )
    for event in ordered:
        stack = stacks[event.pid, event.tid]
        # Times are rounded, so neighbours may touch. An event that ends after a frame is not inside it.
        while stack and (stack[-1].end_us < event.ts + event.dur / 2 or (stack[-1].end_us <= event.ts and event.dur)):
            stack.pop()
        outer = stack[-1] if stack else root
        frame = _frame(event, outer, forward)
        if event.cat not in LAUNCH_CATEGORIES:
            stack.append(frame)
        yield frame, outer
