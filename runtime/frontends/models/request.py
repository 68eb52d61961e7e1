"""Which model to load, and at what size. Each of the model's options is declared here, and nowhere else."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Protocol

from neuronscope.runtime.frontends.models.reference import HubId, ModelReference, parse_model
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.declaration import (
    Choice,
    Count,
    DtypeChoice,
    Name,
    Option,
    Switch,
    declared_options,
    flag_of,
    parse_values,
)
from neuronscope.traces.settings.dtypes import NARROW_FLOATS
from neuronscope.traces.settings.workload import PHASES, Workload

MODEL_DTYPES = ("fp32", "bf16", "fp16")
DEFAULT_TOKENS = 128
DEFAULT_IMAGE_SIDE = 224
DIFFUSION_OPTIONS = ("steps", "guidance")
MAX_STEPS = 1000
MAX_PIXELS = 2**27
"""A diffusers pipeline's own code holds its images as real tensors, which take 1.5 GiB at this size."""


class _ImageSize(Name):
    """A width and a height in pixels, or one number for a square."""

    def parse(self, name: str, value: Any) -> str:
        found = re.fullmatch(r"\s*([1-9][0-9]{0,4})\s*(?:[x×]\s*([1-9][0-9]{0,4})\s*)?", str(value).lower())
        if found is None:
            raise InputError(f"{flag_of(name)} takes pixels, as in 512 or 1344x768, and not '{value}'.")
        return f"{found[1]}x{found[2] or found[1]}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """A MODEL with its options. An option that the user did not give is None, so that a loader can tell."""

    model: str | None = None
    """None stands for the built-in demo."""
    batch: Annotated[int | None, Count("Samples in a call.", when_unset="1")] = None
    seq: Annotated[int | None, Count("Tokens in a sample.", when_unset=str(DEFAULT_TOKENS))] = None
    phase: Annotated[str | None, Choice("What one call does.", choices=PHASES, when_unset="forward")] = None
    context: Annotated[int | None, Count("Positions in the cache, for prefill and decode.")] = None
    prompt: Annotated[str | None, Option("Real text, in place of made-up tokens.", "TEXT")] = None
    image_size: Annotated[
        str | None,
        _ImageSize(
            "Pixels in a diffusion model's image, or in one that a prompt starts with.",
            "WxH",
            when_unset="its own, or none",
        ),
    ] = None
    steps: Annotated[
        int | None,
        Count(
            "Denoising steps for an image.",
            when_unset="the pipeline's own",
            most=MAX_STEPS,
            why_limited="Time grows in proportion.",
        ),
    ] = None
    guidance: Annotated[
        str | None,
        Choice(
            "Denoise the guidance pair as one batch, split it over twice the cores, or do without.",
            choices=("pair", "split", "none"),
            when_unset="as the pipeline does",
        ),
    ] = None
    dtype: Annotated[
        str | None, DtypeChoice("Load the model in this type.", choices=MODEL_DTYPES, when_unset="its own")
    ] = None
    shape_only: Annotated[
        bool | None,
        Switch(
            "No weights and no outputs; the same timing. Automatic where weights are absent or the model is too big "
            "for this machine."
        ),
    ] = None
    revision: Annotated[
        str | None, Option("A branch, tag or commit of a model on the Hub.", "NAME", when_unset="main")
    ] = None
    trust_remote_code: Annotated[
        bool, Switch("Let a Hugging Face, Keras or TensorFlow model run its own code.", has_negative=False)
    ] = False

    def __post_init__(self) -> None:
        given = {name: getattr(self, name) for name in declared_options(Request)}
        for name, value in parse_values(Request, given).items():
            object.__setattr__(self, name, value)
        if self.context is not None and not self.uses_cache:
            raise InputError("--context sizes the cache of a language model. Add --phase decode or --phase prefill.")
        if self.revision is not None and not isinstance(self.reference, HubId):
            raise InputError(f"--revision is for a model on the Hub, and {self.model or 'the demo'} is not one.")

    @property
    def reference(self) -> ModelReference:
        return parse_model(self.model)

    @property
    def uses_cache(self) -> bool:
        """Tell whether the phase is one of the two in which a language model works against its cache."""
        return self.phase in ("prefill", "decode")

    @property
    def image_sides(self) -> tuple[int, int]:
        """Return the width and the height of `image_size`, which must have been given."""
        width, height = str(self.image_size).split("x")
        return int(width), int(height)

    @property
    def largest_image_batch(self) -> int:
        """Return the most images that a diffusers pipeline is given. Their usual size stands in for an unknown one."""
        width, height = self.image_sides if self.image_size else (1024, 1024)
        return MAX_PIXELS // (width * height)

    @property
    def narrow_dtype(self) -> str | None:
        """Return the type that was asked for, if it is narrower than FP32."""
        return self.dtype if self.dtype in NARROW_FLOATS else None

    def check_not_given(self, *names: str, reason: str) -> None:
        """Fail on options that this form of MODEL would otherwise ignore. Any form can run forward or train."""
        for name in names:
            if getattr(self, name) not in (None, "forward", "train"):
                raise InputError(f"{flag_of(name)} cannot be used with {self.model or 'the demo'}: {reason}.")


class Unrounded(NamedTuple):
    """The model as it was before `--dtype` cast it."""

    weights: Callable[[], dict[str, Any]]
    inputs: list[Any] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Built:
    """A model with the example inputs to call it on."""

    model: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    workload: Workload | None = None
    """The workload is None where only the shapes of the inputs can tell it."""
    notes: tuple[Note, ...] = ()
    unrounded: Unrounded | None = None
    annotate: Callable[[Graph], Graph] | None = None
    """This adds to the captured graph what only the loader knows."""


class Source(Protocol):
    """A loader for one form of MODEL."""

    name: str
    request: Request
    takes_batch: bool

    def check_has_weights(self) -> None:
        """Raise `NoWeightsError` if that much is known without loading them."""

    def build(self, *, shape_only: bool, batch: int | None = None) -> Built:
        """Build the model and its example inputs. A `batch` replaces that of the request."""


class NoWeightsError(InputError):
    """The model's shapes are known, but its weights cannot be had."""


def why_no_weights(source: Source) -> str | None:
    """Return the reason that not even `--no-shape-only` could run a model, if one is known without loading it."""
    try:
        source.check_has_weights()
    except NoWeightsError as absent:
        return str(absent)
    return None
