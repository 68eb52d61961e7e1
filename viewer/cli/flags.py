"""The options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from neuronscope.runtime.frontends.models.request import MODEL_DTYPES
from neuronscope.runtime.hardware.catalog import instance_names
from neuronscope.traces.settings.declaration import declared_options
from neuronscope.traces.settings.options import CACHE_FORMATS, CAST_TYPES, WEIGHT_FORMATS, Options
from neuronscope.traces.settings.workload import PHASES

Verbose = Annotated[bool, Option("--verbose", help="Show the traceback of an error.")]
Model = Annotated[
    str | None,
    Argument(
        metavar="[MODEL]",
        help="A Hugging Face id, a folder with a config.json, file.py:name, a .nsprog or a .pt2. Without one, a "
        "built-in demo.",
    ),
]
MeasuredOn = Annotated[
    str | None,
    Option(
        "--instance",
        metavar="NAME",
        help="For a measurement's roofline: an instance, v100, a100, a100-80gb, h100, mi250 or a TOML file.",
    ),
]
TraceOutput = Annotated[
    Path | None, Option("-o", "--output", metavar="PATH", help="The trace. Default: named after the model.")
]
Open = Annotated[bool, Option("--open", help="Open the report in a browser.")]
ShapeOnly = Annotated[
    bool | None,
    Option(
        "--shape-only/--no-shape-only",
        help="No weights and no outputs; the same timing. Automatic where weights are absent or the model is too big "
        "for this machine.",
    ),
]


def _one_of(*choices: str, help: str, metavar: str | None = None) -> Any:
    """The shell completes these. They are checked later, in any spelling."""

    def complete(incomplete: str) -> list[str]:
        return [choice for choice in choices if choice.startswith(incomplete.lower())]

    return Option(metavar=metavar or "|".join(choices), help=help, autocompletion=complete)


def _count(help_text: str) -> Any:
    return Option(metavar="N", help=help_text)


@dataclass(frozen=True)
class ModelFlags:
    batch: Annotated[int | None, _count("Samples in a call. Default: 1.")] = None
    seq: Annotated[int | None, _count("Tokens in a sample. Default: 128.")] = None
    phase: Annotated[str | None, _one_of(*PHASES, help="Default: forward.")] = None
    context: Annotated[int | None, _count("Positions in the cache, for prefill and decode.")] = None
    prompt: Annotated[str | None, Option(help="Real text, in place of made-up tokens.")] = None
    dtype: Annotated[str | None, _one_of(*MODEL_DTYPES, help="Load the model in this type. Default: its own.")] = None
    shape_only: ShapeOnly = None
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let a Hugging Face model run its own Python code.")
    ] = False


@dataclass(frozen=True)
class CompileFlags:
    instance: Annotated[
        str | None,
        _one_of(
            *instance_names(), metavar="NAME", help="One that `ls` lists, or a TOML device file. Default: inf2.xlarge."
        ),
    ] = None
    auto_cast: Annotated[
        str | None,
        _one_of(*declared_options(Options)["auto_cast"].choices, help="Which FP32 operators to cast. Default: none."),
    ] = None
    auto_cast_type: Annotated[str | None, _one_of(*CAST_TYPES, help="Default: bf16.")] = None
    quantize: Annotated[
        str | None,
        _one_of(
            *declared_options(Options)["quantize"].choices,
            metavar="FORMAT",
            help=f"Store weights as {', '.join(WEIGHT_FORMATS)} or none.",
        ),
    ] = None
    quantize_activations: Annotated[
        bool | None,
        Option(
            "--quantize-activations/--no-quantize-activations",
            help="Quantize the other side of each product too, where the chip gains from it.",
        ),
    ] = None
    kv_dtype: Annotated[str | None, _one_of(*CACHE_FORMATS, help="Store the cache so. Default: as the model.")] = None
    keep: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN",
            help="Modules to leave at full precision, such as lm_head or 'h.*.mlp'. It may be repeated.",
        ),
    ] = None
    tp: Annotated[int | None, _count("Tensor parallel: cores that share each layer.")] = None
    pp: Annotated[int | None, _count("Pipeline parallel: stages.")] = None
    dp: Annotated[int | None, _count("Data parallel: replicas.")] = None
    microbatches: Annotated[int | None, _count("Parts of the batch that follow one another through a pipeline.")] = None
    optimizer: Annotated[
        str | None, _one_of(*declared_options(Options)["optimizer"].choices, help="For --phase train. Default: adamw.")
    ] = None
    grad_accum: Annotated[int | None, _count("Batches whose gradients a training step adds up.")] = None
    lnc: Annotated[int | None, Option(metavar="1|2", help="Cores in a logical core. Default: 2 on Trn2 and Trn3.")] = (
        None
    )
    attention: Annotated[
        str | None, _one_of(*declared_options(Options)["attention"].choices, help="Default: flash.")
    ] = None
    fusion: Annotated[bool | None, Option("--fusion/--no-fusion", help="Fuse operators into kernels. Default: on.")] = (
        None
    )
    overlap: Annotated[
        bool | None,
        Option("--overlap/--no-overlap", help="Overlap DMA with compute, and prefetch weights. Default: on."),
    ] = None
    price: Annotated[
        list[str] | None, Option(metavar="INSTANCE=USD", help="Your own price for an hour. It may be repeated.")
    ] = None


@dataclass(frozen=True)
class ViewFlags:
    html: Annotated[Path | None, Option(metavar="PATH", help="The report. Default: beside the trace.")] = None
    chrome: Annotated[Path | None, Option(metavar="PATH", help="Also write a Chrome trace (.json or .json.gz).")] = None
    open: Open = False
    advice: Annotated[
        bool, Option("--advice/--no-advice", help="Try changes that might help, and report what they give.")
    ] = True
    json: Annotated[
        bool, Option("--json", help="Print one JSON document, and write only the files that are named.")
    ] = False


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each parameter that is a dataclass of flags into the command's own, and add `--verbose`."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            parameters.append(parameter)
    parameters.append(inspect.Parameter("verbose", keyword, default=False, annotation=Verbose))

    @functools.wraps(command)
    def gathered(verbose: bool, **values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    gathered.__signature__ = inspect.Signature([item.replace(kind=keyword) for item in parameters])  # type: ignore[attr-defined]
    gathered.__annotations__ = {item.name: item.annotation for item in parameters}
    return gathered
