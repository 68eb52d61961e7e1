"""Which model to load, and at what size."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.declaration import parse_choice, parse_count
from neuronscope.traces.settings.dtypes import NARROW_FLOATS, parse_dtype
from neuronscope.traces.settings.workload import PHASES, Workload

MODEL_DTYPES = ("fp32", "bf16", "fp16")


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    model: str | None = None
    """None is the built-in demo."""
    phase: str | None = None
    batch: int | None = None
    seq: int | None = None
    context: int | None = None
    dtype: str | None = None
    prompt: str | None = None
    shape_only: bool | None = None
    """None leaves the choice to the loader."""
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", parse_dtype(self.dtype, MODEL_DTYPES))
        if self.phase is not None:
            object.__setattr__(self, "phase", parse_choice("phase", self.phase, PHASES))
        for name in "batch", "seq", "context":
            if getattr(self, name) is not None:
                parse_count(f"--{name}", getattr(self, name))
        if self.context is not None and self.phase not in ("prefill", "decode"):
            raise InputError("--context sizes the cache of a language model. Add --phase decode or --phase prefill.")

    @property
    def narrow_dtype(self) -> str | None:
        return self.dtype if self.dtype in NARROW_FLOATS else None

    def refuse(self, reason: str, *names: str) -> None:
        """Fail on options that this form of MODEL would otherwise ignore."""
        for name in names:
            if getattr(self, name) not in (None, "forward", "train"):
                raise InputError(f"--{name} cannot be used with {self.model or 'the demo'}: {reason}.")


class Unrounded(NamedTuple):
    """The model as it was before `--dtype` cast it."""

    weights: Callable[[], dict[str, Any]]
    inputs: list[Any] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Built:
    model: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    workload: Workload | None = None
    """None where only the inputs' shapes can tell."""
    notes: tuple[Note, ...] = ()
    unrounded: Unrounded | None = None


class Source(Protocol):
    """One form of MODEL."""

    name: str
    request: Request
    takes_batch: bool

    def build(self, *, shape_only: bool, batch: int | None = None) -> Built:
        """`batch` replaces the request's."""


class NoWeightsError(InputError):
    """The model's shapes are known, but its weights cannot be had."""
