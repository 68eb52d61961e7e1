"""What `debug` finds. docs/reference.md defines each figure."""

from typing import Literal

from msgspec import Struct

from neuronscope.traces.notes import Note


class OutputError(Struct, frozen=True, kw_only=True):
    """How far outputs lie from a reference. Where they hold NaN or Inf and it does not, the figures are None."""

    relative_error: float | None
    cosine: float | None
    top1_agreement: float | None = None
    """The share of positions whose largest logit is the same. None where no output is logits."""


class Operand(Struct, frozen=True, kw_only=True):
    name: str
    dtype: str
    shape: tuple[int, ...]
    low: float | None
    high: float | None
    """Of its finite values."""
    nan_count: int
    inf_count: int

    @property
    def faults(self) -> list[str]:
        return [f"{count:,} {name}" for name, count in (("NaN", self.nan_count), ("Inf", self.inf_count)) if count]


class Site(Struct, frozen=True, kw_only=True):
    """An operator whose result holds NaN or Inf."""

    op: str
    module: str
    source: str | None
    position: int
    inputs: tuple[Operand, ...]
    output: Operand
    limit: float
    """The largest value of the type at fault."""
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
    """The part of the outputs' error that began here."""


class KeepTrial(Struct, frozen=True, kw_only=True):
    modules: tuple[str, ...]
    change: str
    error: OutputError
    latency_s: float


class Debugging(Struct, frozen=True, kw_only=True):
    error: OutputError | None = None
    """None where no outputs were computed."""
    tolerance: float | None = None
    cause: Site | None = None
    first_inf: Site | None = None
    first_nan: Site | None = None
    symptom: Site | None = None
    """The first NaN that follows from the cause."""
    is_first_inf_harmless: bool = False
    drift: tuple[Drift, ...] = ()
    keep_trials: tuple[KeepTrial, ...] = ()
    notes: tuple[Note, ...] = ()

    def accepts(self, error: OutputError) -> bool:
        return error.relative_error is not None and (self.tolerance is None or error.relative_error <= self.tolerance)

    @property
    def passed(self) -> bool | None:
        return None if self.error is None else self.cause is None and self.accepts(self.error)
