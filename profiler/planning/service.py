"""The question that `plan` answers: a load, the server's settings, and the targets."""

from dataclasses import dataclass, field
from typing import Any

from neuronscope.profiler.analysis.plan import Targets
from neuronscope.profiler.planning.overhead import Overhead
from neuronscope.profiler.planning.traffic import Traffic


@dataclass(frozen=True, kw_only=True)
class Speculation:
    draft: str
    guesses: int
    acceptance: float


@dataclass(frozen=True, kw_only=True)
class Service:
    """What the user asked for. A limit that is None, or empty, is left to the planner."""

    traffic: Traffic
    targets: Targets = field(default_factory=Targets)
    max_batches: tuple[int, ...] = ()
    max_len: int | None = None
    buckets: tuple[int, ...] | None = None
    """None stands for powers of two. With no buckets at all, everything is padded to `max_len`."""
    chunk_tokens: int | None = None
    has_prefix_cache: bool = False
    speculation: Speculation | None = None
    overhead: Overhead = field(default_factory=Overhead)
    flags: dict[str, Any] = field(default_factory=dict)
    """These flags, by name, ask for all of the above but `max_batches`."""
