"""`neuron-profile diff`."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from neuronscope.traces.errors import InputError
from neuronscope.traces.files import write_text
from neuronscope.viewer.cli.flags import MeasuredOn, Open
from neuronscope.viewer.cli.messages import say
from neuronscope.viewer.cli.outputs import check_outputs, open_in_browser
from neuronscope.viewer.terminal.blocks import make_console


def parse_percentage(text: str) -> float:
    found = re.fullmatch(r"\+?(\d*[.,]?\d+)\s*(%?)", text.strip())
    value = float(found[1].replace(",", ".")) if found else 0
    if found is None or (not found[2] and 0 < value < 1):  # 0.05 may be meant as 5% or as 0.05%.
        raise InputError(f"--fail-above takes a percentage, such as 5%, and not '{text}'.")
    return value / 100


def diff(
    *,
    before: Annotated[Path, typer.Argument(metavar="A", help="The earlier trace.")],
    after: Annotated[Path, typer.Argument(metavar="B", help="The later trace.")],
    fail_above: Annotated[
        str | None, typer.Option(metavar="N%", help="Exit 1 if B's latency is more than this above A's.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="PATH", help="Also write the comparison as a page.")] = None,
    instance: MeasuredOn = None,
    open_report: Open = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Show what got slower, faster or changed bound between two traces."""
    limit = None if fail_above is None else parse_percentage(fail_above)
    html = html or (Path(f"{before.stem}-against-{after.stem}.html") if open_report else None)
    for path in before, after:
        check_outputs(html, reading=path)
    from neuronscope.profiler.analysis.diff import Diff
    from neuronscope.profiler.analysis.tables import JSON_FORMAT, Analysis, records_of
    from neuronscope.profiler.measured.open_file import open_trace
    from neuronscope.viewer.report.page import render_diff
    from neuronscope.viewer.terminal.diff import print_diff

    result, names = (
        Diff(Analysis(open_trace(before, instance)).main, Analysis(open_trace(after, instance)).main),
        (str(before), str(after)),
    )
    if as_json:
        sides = {
            name: {"origin": side.origin, "summary": asdict(side.summary), "busy_shares": side.busy_shares}
            for name, side in (("before", result.before), ("after", result.after))
        }
        print(
            json.dumps(
                {"format": JSON_FORMAT, "latency_change": result.latency_change, **sides, "ops": records_of(result.ops)}
            )
        )
    else:
        print_diff(make_console(), result, names)
    if html:
        write_text(html, render_diff(result, names))
        say(f"Saved {html}")
        if open_report:
            open_in_browser(html)
    if limit is not None and result.latency_change > limit:
        say(f"Failed: latency rose by {result.latency_change:.2%}, and the limit is {limit * 100:g}%.", "red")
        raise typer.Exit(1)
