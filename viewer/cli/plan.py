"""`neuron-profile plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from neuronscope.runtime.frontends.models.reference import parse_model
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.files import write_text
from neuronscope.traces.settings.options import Options
from neuronscope.viewer.api.service_flags import ServiceFlags, grid_of, service_of
from neuronscope.viewer.cli.declared_flags import FlagsOf
from neuronscope.viewer.cli.flags import Model, Open
from neuronscope.viewer.cli.inputs import device_files, model_files
from neuronscope.viewer.cli.messages import counting, say
from neuronscope.viewer.cli.outputs import (
    check_outputs,
    command_line,
    open_in_browser,
    optional_output_path,
    output_path,
    say_saved,
)
from neuronscope.viewer.cli.signals import INTERRUPTED_STATUS


def plan(
    *,
    invocation: typer.Context,
    model: Model = None,
    service_flags: ServiceFlags,
    model_lists: Annotated[dict[str, list[Any]], FlagsOf(Request, takes_lists=True)],
    compile_lists: Annotated[dict[str, list[Any]], FlagsOf(Options, takes_lists=True)],
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    output: Annotated[
        str | None, typer.Option("-o", "--output", "--csv", metavar="PATH", help="The rows as CSV, or as .json.")
    ] = None,
    chrome: Annotated[str | None, typer.Option(metavar="PATH", help="A Chrome trace of the best set-up.")] = None,
    html: Annotated[
        str | None, typer.Option(metavar="PATH", help="The report. Default: named after the model.")
    ] = None,
    open_report: Open = False,
    advice: Annotated[
        bool, typer.Option("--advice/--no-advice", help="Try changes that might help, and report what they give.")
    ] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and write only the files named.")] = False,
) -> None:
    """Find what to rent for a load, and how many.

    With a target, it searches the instances, parallel degrees, batch limits and the number of instances. Without one,
    the load goes to one instance. The options of `run` take lists, as in `sweep`.
    """
    service = service_of(service_flags)
    grid = grid_of(model_lists | compile_lists, service)
    stem = f"{parse_model(model).output_stem}-plan"
    table = optional_output_path(output, f"{stem}.csv")
    timeline = optional_output_path(chrome, f"{stem}.trace.json")
    page = None
    if html is not None or open_report or not as_json:
        page = output_path(html, f"{stem}.html")
    reading = model_files(model) + model_files(service_flags.draft) + device_files(*compile_lists.get("instance", ()))
    if service_flags.requests:
        reading.append(Path(service_flags.requests))
    check_outputs(table, page, timeline, reading=reading, prints_json=as_json)

    from neuronscope.profiler.planning import search
    from neuronscope.viewer.export import plan_csv, plan_json
    from neuronscope.viewer.export.plan_chrome import export_service_trace
    from neuronscope.viewer.report.plan import render_plan
    from neuronscope.viewer.terminal.blocks import make_console
    from neuronscope.viewer.terminal.plan import print_plan

    with counting() as progress:
        result = search.plan(
            model, grid, service, progress, scheduler=scheduler, wants_detail=bool(page or timeline), advice=advice
        )
    if table:
        write_text(table, plan_json.as_json(result) if table.suffix == ".json" else plan_csv.as_csv(result))
    if page:
        write_text(page, render_plan(result, command_line(invocation.obj)))
    if timeline and result.detail:
        export_service_trace(result.detail.history, timeline, {"command": command_line(invocation.obj)})
    if as_json:
        print(plan_json.as_json(result))
        for note in result.notes:
            say(str(note))
    else:
        print_plan(make_console(), result)
    say_saved(table, page, timeline if result.detail else None)
    if page and open_report:
        open_in_browser(page)
    if not result.is_complete:
        raise typer.Exit(INTERRUPTED_STATUS)
    if not result.deployable or (service.targets.given and result.best is None):
        raise typer.Exit(1)
