"""`neuron-profile sweep`."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from neuronscope.traces.errors import InputError
from neuronscope.traces.files import write_text
from neuronscope.traces.units import parse_seconds
from neuronscope.viewer.cli.flags import CompileFlags, Model, ModelFlags, Open
from neuronscope.viewer.cli.messages import counting, say
from neuronscope.viewer.cli.outputs import check_outputs, command_line, file_stem, open_in_browser
from neuronscope.viewer.cli.runner import INTERRUPTED_STATUS

_FIELDS = [*dataclasses.fields(ModelFlags), *dataclasses.fields(CompileFlags)]
_COUNTS = {field.name for field in _FIELDS if get_args(field.type)[0] == int | None}


def _as_list(field: dataclasses.Field[Any]) -> tuple[str, Any, Any]:
    hint: Any = field.type
    if field.name in _COUNTS:
        hint = Annotated[str | None, typer.Option(metavar="N,N…", help=get_args(hint)[1].help)]
    return field.name, hint, dataclasses.field(default=field.default)


ListFlags: Any = dataclasses.make_dataclass("ListFlags", [*map(_as_list, _FIELDS)], frozen=True)


def _values(name: str, given: Any) -> list[Any]:
    if name == "keep":  # Commas part the choices, and each further --keep adds to all of them.
        return [" ".join((choice, *given[1:])) for choice in given[0].split(",")]
    if name == "prompt" or not isinstance(given, str):
        return [given]
    values = [value.strip() for value in re.split("[,;]", given) if value.strip()]
    if not values or (name in _COUNTS and not all(re.fullmatch(r"[1-9][0-9]{0,11}", value) for value in values)):
        example = "whole numbers from 1 with commas between, as in 1,8,1024" if name in _COUNTS else "a value"
        raise InputError(f"--{name.replace('_', '-')} takes {example}, and not '{given}'.")
    return [int(value) for value in values] if name in _COUNTS else values


def sweep(
    *,
    invocation: typer.Context,
    model: Model = None,
    flags: ListFlags,
    max_latency: Annotated[str | None, typer.Option(metavar="TIME", help="The target, such as 30ms.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", "--csv", metavar="PATH", help="The rows as CSV, or as .json.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The report. Default: named after the model.")
    ] = None,
    open_report: Open = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and write only the files named.")] = False,
) -> None:
    """Find the cheapest set-up.

    Each option takes a list with commas between, and `--instance all` tries every instance at sensible degrees.
    Replicas fill each instance, unless --dp is given.
    """
    from neuronscope.profiler.sweep.points import Grid

    given = {field.name: value for field in _FIELDS if (value := getattr(flags, field.name)) is not field.default}
    price = ",".join(given.pop("price", ()))
    grid = Grid({name: _values(name, value) for name, value in given.items()}, price)
    max_latency_s = None if max_latency is None else parse_seconds("--max-latency", max_latency)
    html = html or (Path(f"{file_stem(model)}-sweep.html") if open_report or not as_json else None)
    check_outputs(output, html, reading=model)

    from neuronscope.profiler.sweep import search
    from neuronscope.viewer.export import sweep as sweep_export
    from neuronscope.viewer.report.sweep import render_sweep
    from neuronscope.viewer.terminal.blocks import make_console
    from neuronscope.viewer.terminal.sweep import print_sweep

    with counting() as progress:
        result = search.sweep(model, grid, max_latency_s, scheduler, progress)
    if output:
        write_text(output, sweep_export.as_json(result) if output.suffix == ".json" else sweep_export.as_csv(result))
    if html:
        write_text(html, render_sweep(result, command_line(invocation.obj)))
    if as_json:
        print(sweep_export.as_json(result))
    else:
        print_sweep(make_console(), result)
    if written := [str(path) for path in (output, html) if path]:
        say(f"Saved {', '.join(written)}")
    if html and open_report:
        open_in_browser(html)
    if not result.is_complete:
        raise typer.Exit(INTERRUPTED_STATUS)
