"""How to compile, and for what. Each option is declared here, and nowhere else."""

import re
from typing import Annotated

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.declaration import (
    Choice,
    Count,
    DtypeChoice,
    Level,
    Name,
    Repeated,
    Switch,
    split_patterns,
)

MAX_GRAD_ACCUM = 1024
MAX_NODES = 4096
CAST_TYPES = ("bf16", "fp16", "tf32", "fp8_e4m3")
WEIGHT_FORMATS = ("int8", "int4", "fp8", "mxfp8", "mxfp4")
CACHE_FORMATS = ("fp8", "int8", "bf16", "fp16")


def parse_prices(text: str | None) -> dict[str, float]:
    """Return dollars an hour by instance, with an empty name for any instance. The last price given for one wins."""
    if not text:
        return {}
    prices = {}
    # A comma between digits is a decimal mark, since no instance's name starts with a digit.
    for entry in re.split(r",(?!\d)", text):
        found = re.fullmatch(r"\s*(?:(.+?)\s*=)?\s*\$?(\d{0,6}[.,]?\d{1,20})\s*(?:/h(?:r|our)?)?\s*", entry.lower())
        if found is None:
            raise InputError(f"--price takes dollars an hour, as in inf2.xlarge=0.76, and not '{entry}'.")
        prices[found[1] or ""] = float(found[2].replace(",", "."))
    return prices


def _normalize_prices(text: str) -> str:
    return ",".join(f"{name}={usd}" if name else str(usd) for name, usd in parse_prices(text).items())


def _normalize_patterns(text: str) -> str:
    return " ".join(pattern for pattern in split_patterns(text) if pattern != "none")


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    """The compiler's options. `runtime.options.parse_options` makes them from what a user gave."""

    instance: Annotated[str, Name("One that `ls` lists, or a TOML device file.", "NAME")] = "inf2.xlarge"
    auto_cast: Annotated[str, Choice("Which FP32 operators to cast.", choices=("none", "matmult", "all"))] = "none"
    auto_cast_type: Annotated[
        str, DtypeChoice("The type to cast them to.", choices=CAST_TYPES, noun="auto-cast type")
    ] = "bf16"
    quantize: Annotated[
        str, Choice(f"Store weights as {', '.join(WEIGHT_FORMATS)}.", "FORMAT", choices=("none", *WEIGHT_FORMATS))
    ] = "none"
    quantize_activations: Annotated[
        bool, Switch("Quantize the other side of each product too, where the chip gains from it.")
    ] = False
    kv_dtype: Annotated[
        str | None,
        Choice("How the cache is stored.", choices=CACHE_FORMATS, unset_by="none", when_unset="as the model"),
    ] = None
    keep: Annotated[
        str | None,
        Repeated(
            "Modules to leave at full precision, such as lm_head or 'h.*.mlp'.",
            "PATTERN",
            normalize=_normalize_patterns,
        ),
    ] = None
    attention: Annotated[
        str, Choice("Whether the score matrix is stored.", choices=("flash", "materialized"), listed_last=True)
    ] = "flash"
    sampling: Annotated[
        str | None,
        Choice(
            "Where the next token is chosen. The device returns ids in place of logits.",
            choices=("device", "host"),
            when_unset="host; device in generate",
        ),
    ] = None
    fusion: Annotated[bool, Switch("Fuse operators into kernels.", listed_last=True)] = True
    overlap: Annotated[bool, Switch("Overlap transfers with compute, and prefetch weights.", listed_last=True)] = True
    tp: Annotated[int, Count("Tensor parallel: cores or GPUs that share each layer.")] = 1
    ep: Annotated[int, Count("Expert parallel: groups of --tp cores, each with its own experts.")] = 1
    pp: Annotated[int, Count("Pipeline parallel: stages.")] = 1
    dp: Annotated[int, Count("Data parallel: replicas.")] = 1
    nodes: Annotated[
        int, Count("Instances, joined by their network.", most=MAX_NODES, why_limited="No larger cluster is modelled.")
    ] = 1
    microbatches: Annotated[int, Count("Parts of the batch that follow one another through a pipeline.")] = 1
    optimizer: Annotated[
        str | None, Choice("For --phase train.", choices=("adamw", "sgd", "momentum", "none"), when_unset="adamw")
    ] = None
    grad_accum: Annotated[
        int,
        Count(
            "Batches whose gradients a training step adds up.",
            most=MAX_GRAD_ACCUM,
            why_limited="Time grows in proportion.",
        ),
    ] = 1
    zero: Annotated[
        int,
        Level("What --dp shards in training: 1 the optimizer's state, 3 the weights too.", "0|1|3", levels=(0, 1, 3)),
    ] = 0
    sequence_parallel: Annotated[bool, Switch("Split the activations between --tp's layers along the tokens.")] = False
    recompute: Annotated[
        str | None,
        Choice(
            "What the backward pass computes again, in place of saving it.",
            choices=("none", "selective", "full"),
            when_unset="as the model",
        ),
    ] = None
    master_weights: Annotated[
        bool, Switch("Keep FP32 weights, gradient sums and optimizer state beside 16-bit compute.")
    ] = False
    lnc: Annotated[int | None, Count("Cores in a logical core.", "1|2", when_unset="2 on Trn2 and Trn3")] = None
    price: Annotated[
        str | None,
        Repeated(
            "Your own price for an hour.", "INSTANCE=USD", normalize=_normalize_prices, is_swept=False, listed_last=True
        ),
    ] = None
    device_text: str | None = None
    """Where `instance` is a file, this is its content, so that a stored program does not depend on that file."""

    @property
    def at_full_precision(self) -> "Options":
        """Return the same options without any quantizing or casting."""
        return replace(self, quantize="none", quantize_activations=False, kv_dtype=None, auto_cast="none", keep=None)

    @property
    def without_training(self) -> "Options":
        """Return the same options without those that only a training step takes."""
        return replace(
            self, optimizer=None, grad_accum=1, zero=0, sequence_parallel=False, recompute=None, master_weights=False
        )

    @property
    def rounds(self) -> bool:
        """Tell whether these options quantize or cast the modules, which is what `keep` spares a module from."""
        return self.quantize != "none" or self.auto_cast != "none"

    @property
    def ranks(self) -> int:
        """This many cores share each layer."""
        return self.tp * self.ep

    @property
    def cores(self) -> int:
        return self.ranks * self.pp * self.dp
