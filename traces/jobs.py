"""What a trace holds of a job, which is all its calls taken together."""

from msgspec import Struct


class CallForm(Struct, frozen=True, kw_only=True):
    """The module that a program is one shape of, and that shape."""

    module: str
    """Modules of one class whose weights have the same shapes share a name, as they would share a compilation."""
    variant: int = 0
    """The programs of one variant of a module take the same arguments, and differ only in their lengths."""
    inputs: dict[str, tuple[int, ...]] = {}
    """These are the shapes of the arguments, without the cache, whose length is the workload's context."""
    shared_weights: float = 0
    """A larger module of the job holds this share of the module's weights too."""


class Loop(Struct, frozen=True, kw_only=True):
    """The calls in which plain code generated one batch of sequences, as positions among the executions."""

    to_first_token: tuple[int, ...]
    """The last of these calls is the prefill."""
    later: tuple[int, ...]
    """These are the steps, with any calls between them."""


class JobOutcome(Struct, frozen=True, kw_only=True):
    """What a job takes with a finding's change to all its programs."""

    time_s: float
    replicas: int
    ttft_s: float | None = None
    tpot_s: float | None = None
    is_exact: bool = True
    """Each program was compiled again. Otherwise, shapes between those that were are taken to change alike."""
