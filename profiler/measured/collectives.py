"""The collectives of a PyTorch profiler trace: their names, their sizes and the ranks that take part."""

import re
from collections import defaultdict
from collections.abc import Iterator

import msgspec
from msgspec import Struct, field

from neuronscope.profiler.measured.counting import MAX_COUNT, recorded_tensors
from neuronscope.profiler.measured.kernel_kinds import short_kernel_name
from neuronscope.profiler.measured.kineto import Event, Job, Size
from neuronscope.profiler.measured.pytorch_rows import Facts, RowCollector, inputs_of
from neuronscope.profiler.measured.stacks import COLLECTIVE_SCOPE, Frame, Place
from neuronscope.traces.recordings import Collective
from neuronscope.traces.settings.dtypes import SIZE_BYTES, canonical_dtype
from neuronscope.traces.units import NS_PER_S

COLLECTIVE_OPERATOR = re.compile(r"_?c10d(_functional)?[.:]|record_param_comms")
_COLLECTIVE_KERNEL = re.compile(
    r"(?!triton_).*([nrx]ccl|msccl|oneccl|cross_device_reduce|all_?(reduce|gather|to_?all)|reduce_?scatter)",
    re.IGNORECASE,
)
_HOST_BACKENDS = ("gloo:", "mpi:")
"""These run a collective on a thread of the host, so its scope is its whole time. Others only launch a kernel."""
_SCALAR_TYPES = {"byte": "uint8", "char": "int8", "short": "int16", "int": "int32", "long": "int64"}
_SCALAR_TYPES |= {"complexfloat": "complex64", "complexdouble": "complex128"}


class _Message(Struct):
    """What newer traces give with a collective's kernel, and with the `record_param_comms` around its launch."""

    elements_in: Size = field(name="In msg nelems", default=0)
    elements_out: Size = field(name="Out msg nelems", default=0)
    group_size: int | None = field(name="Group size", default=None)
    dtype: str = ""


_message_of = msgspec.json.Decoder(_Message, strict=False).decode


class _Run(Struct):
    """One call of a collective."""

    row: int
    name: str
    size_bytes: int | None
    group_size: int | None
    duration_us: float = 0


def is_collective_kernel(name: str) -> bool:
    return _COLLECTIVE_KERNEL.match(short_kernel_name(name)) is not None


def is_host_collective(event: Event) -> bool:
    return event.name.startswith(_HOST_BACKENDS)


def _describing_events(frame: Frame | None) -> Iterator[Event]:
    """Yield the scope and the operators of torch.distributed that lie directly around a launch."""
    while frame and (COLLECTIVE_SCOPE.match(frame.event.name) or COLLECTIVE_OPERATOR.match(frame.event.name)):
        yield frame.event
        frame = frame.outer


def _largest_tensor(name: str, message: _Message, events: list[Event], ranks: int | None) -> tuple[str, int] | None:
    """Return the type and the elements of the larger of a collective's input and output, as nccl-tests counts."""
    dtype = _SCALAR_TYPES.get(message.dtype.lower()) or canonical_dtype(message.dtype)
    if dtype in SIZE_BYTES:
        return dtype, max(message.elements_in, message.elements_out)
    tensors = [view for event in events for view in recorded_tensors(inputs_of(event.args))]
    largest = max(tensors, key=lambda view: view.elements, default=None)
    if largest is None:
        return None
    elements = largest.elements
    if "allgather" in name.lower().replace("_", "") and all(view.elements == elements for view in tensors):
        if ranks is None:
            return None
        elements *= ranks  # Only the input was recorded, and the output holds one from each rank.
    return (largest.dtype, elements) if elements < MAX_COUNT else None


class Collectives:
    """A collector of collectives, which adds a row for each call."""

    def __init__(self, collector: RowCollector, job: Job) -> None:
        self._collector = collector
        self._runs: dict[int, _Run] = {}
        has_one_group = job.pg_count == 1 or job.world_size == 2
        self._only_group_size = job.world_size if has_one_group else None

    def add(self, event: Event, frame: Frame | None, issued_us: float) -> None:
        """Add a kernel, or the scope of a collective on the host. The kernels of one scope are one call."""
        describing = list(_describing_events(frame))
        scope = next((item for item in describing if COLLECTIVE_SCOPE.match(item.name)), None)
        key = id(scope or event)
        if key not in self._runs:
            name = scope.name.split()[0] if scope else short_kernel_name(event.name)
            self._runs[key] = self._start(name, [event, *describing], frame.place if frame else Place(), issued_us)
        run = self._runs[key]
        run.duration_us += event.dur
        self._collector.add_span(run.row, event.ts, event.dur)

    def _start(self, name: str, events: list[Event], place: Place, issued_us: float) -> _Run:
        messages = (_message_of(event.args) for event in events)
        message = next((message for message in messages if message.dtype), _Message())
        facts = Facts(name, modelled=True, limiter="link")
        stated_size = message.group_size or self._only_group_size
        group_size = stated_size if stated_size and stated_size > 0 else None
        tensor = _largest_tensor(name, message, events, group_size)
        if tensor:
            dtype, elements = tensor
            size_bytes = elements * SIZE_BYTES[dtype]
            facts = msgspec.structs.replace(facts, shapes=f"{dtype}[{elements}]", dtype=dtype, min_bytes=size_bytes)
        row = self._collector.add_row(facts, place, issued_us)
        return _Run(row, name, facts.min_bytes, group_size)

    def totals(self) -> tuple[Collective, ...]:
        """Total like calls, longest first. Those of unknown size are kept apart, so that they lower no bandwidth."""
        alike: dict[tuple[str, int | None, bool], list[_Run]] = defaultdict(list)
        for run in self._runs.values():
            alike[run.name, run.group_size, run.size_bytes is not None].append(run)
        totals = []
        for (name, group_size, has_size), runs in alike.items():
            durations_ns = [max(round(run.duration_us * 1000), 1) for run in runs]
            sizes_bytes = [run.size_bytes or 0 for run in runs]
            rates = [size * NS_PER_S / time for size, time in zip(sizes_bytes, durations_ns, strict=True)]
            total = Collective(
                name=name,
                group_size=group_size,
                calls=len(runs),
                size_bytes=sum(sizes_bytes) if has_size else None,
                duration_ns=sum(durations_ns),
                best_bytes_per_s=max(rates) if has_size else None,
            )
            totals.append(total)
        return tuple(sorted(totals, key=lambda total: -total.duration_ns))
