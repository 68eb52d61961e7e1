"""`neuron-profile diff`."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from neuronscope.traces.errors import InputError
from neuronscope.traces.files import write_text
from neuronscope.viewer.cli.flags import MeasuredOn, Open
from neuronscope.viewer.cli.inputs import device_files, trace_files
from neuronscope.viewer.cli.messages import say
from neuronscope.viewer.cli.outputs import check_outputs, open_in_browser, output_path
from neuronscope.viewer.terminal.blocks import make_console

if TYPE_CHECKING:
    from neuronscope.profiler.analysis.diff import Diff


def parse_percentage(text: str) -> float:
    """Return the value of `--fail-above` as a share, so that 5% is 0.05."""
    found = re.fullmatch(r"\+?(\d*[.,]?\d+)\s*(%?)", text.strip())
    if found:
        percent = float(found[1].replace(",", "."))
        is_ambiguous = not found[2] and 0 < percent < 1  # A bare 0.05 may be meant as 5% or as 0.05%.
        if not is_ambiguous:
            return percent / 100
    raise InputError(f"--fail-above takes a percentage, such as 5%, and not '{text}'.")


def _as_json(result: "Diff") -> str:
    from neuronscope.profiler.analysis.diff import is_roofline_bound
    from neuronscope.profiler.analysis.document import JSON_FORMAT, price_keys
    from neuronscope.profiler.analysis.job_diff import JobDiff
    from neuronscope.profiler.analysis.job_document import job_totals
    from neuronscope.profiler.analysis.like_for_like import origin_of
    from neuronscope.profiler.analysis.records import records_of

    document: dict[str, Any] = {"format": JSON_FORMAT, "latency_change": result.latency_change}
    sides = zip(("before", "after"), (result.before, result.after), result.like_for_like, strict=True)
    for name, side, (summary, busy_shares) in sides:
        document[name] = {"origin": origin_of(side), "summary": asdict(summary), "busy_shares": busy_shares}
        hardware = side.record.hardware
        document[name] |= {"instance": hardware.instance, "is_roofline_bound": is_roofline_bound(side)}
        document[name] |= price_keys(hardware)
    if isinstance(result, JobDiff):
        document["before"]["job"], document["after"]["job"] = map(job_totals, result.jobs)
    document["ops"] = records_of(result.ops)
    return json.dumps(document)


def diff(
    *,
    before: Annotated[Path, typer.Argument(metavar="A", help="The earlier trace.")],
    after: Annotated[Path, typer.Argument(metavar="B", help="The later trace.")],
    fail_above: Annotated[
        str | None,
        typer.Option(metavar="N%", help="Exit 1 if B's time, over all its calls, is more than this above A's."),
    ] = None,
    html: Annotated[str | None, typer.Option(metavar="PATH", help="Also write the comparison as a page.")] = None,
    instance: MeasuredOn = None,
    open_report: Open = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Show what got slower, faster or changed bound between two traces."""
    limit = None if fail_above is None else parse_percentage(fail_above)
    page = None
    if html is not None or open_report:
        page = output_path(html, f"{before.stem}-against-{after.stem}.html")
    check_outputs(page, reading=trace_files(before) + trace_files(after) + device_files(instance), prints_json=as_json)
    from neuronscope.profiler.analysis.job_diff import diff_of
    from neuronscope.profiler.analysis.tables import Analysis
    from neuronscope.profiler.measured.open_file import open_for_diff
    from neuronscope.viewer.report.page import render_diff
    from neuronscope.viewer.terminal.diff import print_diff
    from neuronscope.viewer.wording.diff import subject_of

    result = diff_of(Analysis(open_for_diff(before, instance)).job, Analysis(open_for_diff(after, instance)).job)
    names = (str(before), str(after))
    if as_json:
        print(_as_json(result))
    else:
        print_diff(make_console(), result, names)
    if page:
        write_text(page, render_diff(result, names))
        say(f"Saved {page}")
        if open_report:
            open_in_browser(page)
    if limit is not None and result.latency_change > limit:
        rise = f"{subject_of(result)} rose by {result.latency_change:.2%}"
        say(f"Failed: {rise}, and the limit is {limit * 100:g}%.", "red")
        raise typer.Exit(1)
