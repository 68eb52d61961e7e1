"""The options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from neuronscope.profiler.running.cache_folder import cache_switched
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.settings.options import Options
from neuronscope.viewer.cli.declared_flags import FlagsOf, typer_option

Verbose = Annotated[bool, Option("--verbose", help="Show the traceback of an error.")]
NoCache = Annotated[bool, Option("--no-cache", help="Capture the model afresh, and leave the cache of graphs alone.")]
Model = Annotated[
    str | None,
    Argument(
        metavar="[MODEL]",
        help="A Hugging Face id, a folder with a config.json, a PEFT adapter, a diffusers pipeline, "
        "file.py:name, a .nsprog or a .pt2. Without one, a built-in demo.",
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
# Outputs are taken as text, since `Path` would drop the slash that marks a folder.
TraceOutput = Annotated[
    str | None,
    Option("-o", "--output", metavar="PATH", help="The trace. Default: named after the model."),
]
TrainingTokens = Annotated[
    str | None, Option("--tokens", metavar="COUNT", help="Give the days and dollars to train on this many, such as 1T.")
]
Open = Annotated[bool, Option("--open", help="Open the report in a browser.")]
ShapeOnly = Annotated[bool | None, typer_option(Request, "shape_only")]
ModelFlags = Annotated[dict[str, Any], FlagsOf(Request)]
CompileFlags = Annotated[dict[str, Any], FlagsOf(Options)]


@dataclass(frozen=True)
class ViewFlags:
    """The flags that say how to present a trace."""

    html: Annotated[str | None, Option(metavar="PATH", help="The report. Default: beside the trace.")] = None
    chrome: Annotated[str | None, Option(metavar="PATH", help="Also write a Chrome trace (.json or .json.gz).")] = None
    open: Open = False
    advice: Annotated[
        bool, Option("--advice/--no-advice", help="Try changes that might help, and report what they give.")
    ] = True
    json: Annotated[
        bool, Option("--json", help="Print one JSON document, and write only the files that are named.")
    ] = False


class _Group(NamedTuple):
    """The flags that one parameter of a command stands for."""

    flags: list[inspect.Parameter]
    gather: Callable[..., Any]
    """This function takes the flags' values by name, and returns the value of that parameter."""


def _flag(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _group_of(annotation: Any) -> _Group | None:
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return _Group(list(inspect.signature(annotation).parameters.values()), annotation)
    for mark in getattr(annotation, "__metadata__", ()):
        if isinstance(mark, FlagsOf):
            flags = [_flag(name, hint, default=None) for name, hint in mark.annotations().items()]
            return _Group(flags, mark.gather)
    return None


def with_flag_groups(
    command: Callable[..., Any], *, add_verbose: bool = True, loads_models: bool = False
) -> Callable[..., Any]:
    """Spread each group of flags into the command's own parameters, and add `--verbose` and `--no-cache`.

    A group is a parameter that is a dataclass of flags, or that is marked with `FlagsOf`.
    """
    groups: dict[str, _Group] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        group = _group_of(parameter.annotation)
        if group is None:
            parameters.append(parameter)
        else:
            groups[name] = group
            parameters += group.flags
    if loads_models:
        parameters.append(_flag("no_cache", NoCache, default=False))
    if add_verbose:
        parameters.append(_flag("verbose", Verbose, default=False))

    @functools.wraps(command)
    def gathered(**values: Any) -> Any:
        values.pop("verbose", None)  # `run_command` reads it from the arguments, when there is an error to show.
        uses_cache = loads_models and not values.pop("no_cache")
        for name, group in groups.items():
            own_values = {flag.name: values.pop(flag.name) for flag in group.flags}
            values[name] = group.gather(**own_values)
        with cache_switched(on=uses_cache):
            return command(**values)

    # typer finds the flags in the signature and the annotations.
    keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    gathered.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered
