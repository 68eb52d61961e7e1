"""`neuron-profile sweep`."""

from typing import Annotated, Any

import typer

from neuronscope.runtime.frontends.models.reference import parse_model
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.files import write_text
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import parse_count, parse_seconds
from neuronscope.viewer.cli.declared_flags import FlagsOf
from neuronscope.viewer.cli.flags import Model, Open, TrainingTokens
from neuronscope.viewer.cli.inputs import device_files, model_files
from neuronscope.viewer.cli.messages import counting
from neuronscope.viewer.cli.outputs import (
    check_outputs,
    command_line,
    open_in_browser,
    optional_output_path,
    output_path,
    say_saved,
)
from neuronscope.viewer.cli.signals import INTERRUPTED_STATUS


def sweep(
    *,
    invocation: typer.Context,
    model: Model = None,
    model_lists: Annotated[dict[str, list[Any]], FlagsOf(Request, takes_lists=True)],
    compile_lists: Annotated[dict[str, list[Any]], FlagsOf(Options, takes_lists=True)],
    max_latency: Annotated[str | None, typer.Option(metavar="TIME", help="The target, such as 30ms.")] = None,
    global_batch: Annotated[
        int | None,
        typer.Option(metavar="N", help="With --phase train, find the fastest layout for this many samples a step."),
    ] = None,
    tokens: TrainingTokens = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    output: Annotated[
        str | None, typer.Option("-o", "--output", "--csv", metavar="PATH", help="The rows as CSV, or as .json.")
    ] = None,
    html: Annotated[
        str | None, typer.Option(metavar="PATH", help="The report. Default: named after the model.")
    ] = None,
    open_report: Open = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and write only the files named.")] = False,
) -> None:
    """Find the cheapest set-up.

    Each option takes a list with commas between. `--instance all` tries every Neuron instance at sensible degrees,
    `gpu` every GPU instance, and `all,gpu` says which kind is cheaper.
    Replicas fill each instance, unless --dp is given.
    With --phase train and --global-batch, it searches the degrees, the batch, --zero and --recompute for the --nodes.
    """
    from neuronscope.profiler.sweep import search

    training_tokens = None if tokens is None else parse_count("--tokens", tokens)
    set_ups = search.search_of(model, model_lists | compile_lists, global_batch, training_tokens)
    max_latency_s = None if max_latency is None else parse_seconds("--max-latency", max_latency)
    stem = f"{parse_model(model).output_stem}-sweep"
    table = optional_output_path(output, f"{stem}.csv")
    page = None
    if html is not None or open_report or not as_json:
        page = output_path(html, f"{stem}.html")
    reading = model_files(model) + device_files(*compile_lists.get("instance", ()))
    check_outputs(table, page, reading=reading, prints_json=as_json)

    from neuronscope.viewer.export import sweep as sweep_export
    from neuronscope.viewer.report.sweep import render_sweep
    from neuronscope.viewer.terminal.blocks import make_console
    from neuronscope.viewer.terminal.sweep import print_sweep

    with counting() as progress:
        result = search.sweep(set_ups, max_latency_s, scheduler, progress)
    if table:
        write_text(table, sweep_export.as_json(result) if table.suffix == ".json" else sweep_export.as_csv(result))
    if page:
        write_text(page, render_sweep(result, command_line(invocation.obj)))
    if as_json:
        print(sweep_export.as_json(result))
    else:
        print_sweep(make_console(), result)
    say_saved(table, page)
    if page and open_report:
        open_in_browser(page)
    if not result.is_complete:
        raise typer.Exit(INTERRUPTED_STATUS)
