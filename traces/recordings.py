"""What a trace from PyTorch's profiler holds beside its operators: steps, collectives and the job's other ranks."""

from msgspec import Struct

MULTIPLYING_KINDS = ("matmul", "convolution", "attention")
"""The bound of these kinds of kernel depends on their shapes. All others do a few FLOPs a byte: memory-bound."""


class Step(Struct, frozen=True, kw_only=True):
    """One `ProfilerStep`."""

    name: str
    duration_ns: int
    """This is the step's length on the host."""
    busy_ns: int
    """The work that the step launched kept the device busy for this long."""
    start_ns: int
    end_ns: int
    """That work lies between these times on the device. They are equal if the step launched nothing."""

    @property
    def is_empty(self) -> bool:
        """The last call of `step()` opens a step that ends at once, with the recording."""
        return self.start_ns == self.end_ns


class Collective(Struct, frozen=True, kw_only=True):
    """All the calls of one collective, in groups of one size."""

    name: str
    group_size: int | None
    calls: int
    size_bytes: int | None
    """This adds up each call's input or output, whichever is larger."""
    duration_ns: int
    """This includes the time that other work hid, and the time spent waiting for the other ranks."""
    best_bytes_per_s: float | None


class Rank(Struct, frozen=True, kw_only=True):
    """How one rank of a job spent its recording. No instant counts in two of work, communication and idle."""

    rank: int
    file: str
    steps: int
    work_ns: int
    communication_ns: int
    idle_ns: int
    collectives_ns: int
    """This is the whole length of its collectives, of which `communication_ns` is what no work hid."""
