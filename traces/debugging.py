"""What `debug` finds. docs/reference.md defines each figure."""

from typing import Literal

from msgspec import Struct

from neuronscope.traces.notes import Note


class OutputError(Struct, frozen=True, kw_only=True):
    """How far outputs lie from a reference. Where they hold NaN or Inf and it does not, the figures are None."""

    relative_error: float | None
    cosine: float | None
    top1_agreement: float | None = None
    """The largest logit is the same at this share of the positions. It is None where no output is logits."""


class Operand(Struct, frozen=True, kw_only=True):
    """A summary of the values in one of an operator's tensors."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    low: float | None
    high: float | None
    """`low` and `high` are the extremes of the finite values."""
    nan_count: int
    inf_count: int

    @property
    def faults(self) -> list[str]:
        """List the values that are not finite, as in `["3 NaN", "1 Inf"]`."""
        counts = {"NaN": self.nan_count, "Inf": self.inf_count}
        return [f"{count:,} {name}" for name, count in counts.items() if count]


class Site(Struct, frozen=True, kw_only=True):
    """An operator whose result holds NaN or Inf."""

    op: str
    module: str
    source: str | None
    position: int
    inputs: tuple[Operand, ...]
    output: Operand
    limit: float
    """The type at fault holds no value larger than this."""
    kind: Literal["overflow", "invalid", "weight", "input", "mask", "inherited"]
    explanation: str


class Drift(Struct, frozen=True, kw_only=True):
    """One operator beside the reference. Errors are relative, over the values that are finite in both."""

    position: int
    op: str
    module: str
    source: str | None
    dtype: str
    own_error: float | None
    inherited_error: float | None
    error: float | None
    overflow_share: float
    flushed_share: float
    output_share: float = 0.0
    """This share of the outputs' error began at this operator."""


class KeepTrial(Struct, frozen=True, kw_only=True):
    """The result of a run that kept some modules at full precision."""

    modules: tuple[str, ...]
    change: str
    error: OutputError
    latency_s: float


class Debugging(Struct, frozen=True, kw_only=True):
    """All that one run of `debug` found."""

    error: OutputError | None = None
    """The error is None where no outputs were computed."""
    tolerance: float | None = None
    cause: Site | None = None
    first_inf: Site | None = None
    first_nan: Site | None = None
    symptom: Site | None = None
    """The symptom is the first NaN that follows from the cause."""
    is_first_inf_harmless: bool = False
    drift: tuple[Drift, ...] = ()
    keep_trials: tuple[KeepTrial, ...] = ()
    notes: tuple[Note, ...] = ()

    def accepts(self, error: OutputError) -> bool:
        """Say whether the outputs are finite, and within the tolerance if there is one."""
        if error.relative_error is None:
            return False
        return self.tolerance is None or error.relative_error <= self.tolerance

    @property
    def passed(self) -> bool | None:
        """Say whether the run found no fault, or return None if it computed no outputs."""
        if self.error is None:
            return None
        return self.cause is None and self.accepts(self.error)
