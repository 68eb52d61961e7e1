"""A sweep in the terminal, and as JSON, CSV and HTML."""

import json
from typing import Any

import msgspec
import pandas as pd
from rich.console import Console
from rich.table import Column
from rich.text import Text

from neuronscope.profiler.analysis.tables import JSON_FORMAT
from neuronscope.profiler.sweep.rows import Sweep, SweepRow
from neuronscope.traces.units import format_number, format_seconds, format_usd, plural
from neuronscope.viewer import sweep_wording
from neuronscope.viewer.exports import to_csv
from neuronscope.viewer.labels import CAUSE_COLOURS
from neuronscope.viewer.report.page import render_page
from neuronscope.viewer.sweep_wording import Labels
from neuronscope.viewer.terminal import bullets, make_table, number_column, plain, section

ROWS_IN_A_SECTION = 12
MAX_CURVES = 5


def as_json(sweep: Sweep) -> str:
    about = {"format": JSON_FORMAT, "origin": "emulated", "answer": sweep_wording.answer(sweep)}
    return json.dumps(about | msgspec.to_builtins(sweep))


def as_csv(sweep: Sweep) -> str:
    """`args` starts with a dash, so that a spreadsheet gets it with a leading apostrophe."""
    names = dict.fromkeys(name for row in sweep.rows for name in row.options)
    figures = [name for name in SweepRow.__struct_fields__ if name != "options"]
    rows = [msgspec.structs.asdict(row) | row.options | {"warnings": " ".join(row.warnings)} for row in sweep.rows]
    return to_csv(pd.DataFrame(rows, columns=[*figures, *names], dtype=object).assign(origin="emulated"))


def _groups(sweep: Sweep) -> dict[str, list[SweepRow]]:
    if sweep.max_latency_s is None:
        return {"Cheapest first": sweep.eligible}
    target = format_seconds(sweep.max_latency_s)
    slower = [row for row in sweep.rows if row.fits and not row.meets_target]
    return {f"Within {target}, cheapest first": sweep.eligible, f"Slower than {target}": slower}


def print_sweep(console: Console, sweep: Sweep) -> None:
    labels = Labels(sweep.rows)
    console.print(plain(sweep.name, "bold") + plain(f", {plural(len(sweep.rows), 'set-up')}  {labels.common}", "dim"))
    console.print(Text("\n") + plain(sweep_wording.answer(sweep), "bold") + Text("  (emulated estimate)", "dim"))
    for row in sweep.eligible[:1]:
        console.print(plain(f"  {row.args}", "cyan"), soft_wrap=True)
    for title, rows in _groups(sweep).items():
        if rows:
            console.print(section(title, _ranking(rows[:ROWS_IN_A_SECTION], labels), *_more(rows)))
    if refused := [row for row in sweep.rows if not row.fits]:
        lines = [plain(labels.name(row)) + plain(f": {row.reason}", "dim") for row in refused[:ROWS_IN_A_SECTION]]
        console.print(section("Not possible", bullets(lines), *_more(refused)))
    notes = [
        plain(note, "yellow" if note.startswith(("Warning", "Interrupted")) else "dim")
        for note in sweep_wording.caveats(sweep)
    ]
    notes += [
        plain(f"{labels.name(curve[0], 'batch')}: {sweep_wording.describe_crossing(curve)}", "dim")
        for curve in sweep.batch_curves[:1]
    ]
    console.print(section("Notes", bullets([*notes, plain(sweep_wording.price_basis(sweep), "dim")])))
    console.print()


def _more(rows: list[SweepRow]) -> list[Text]:
    rest = len(rows) - ROWS_IN_A_SECTION
    return [Text(f"and {rest} more, in the report", "dim")] if rest > 0 else []


def _ranking(rows: list[SweepRow], labels: Labels) -> Any:
    units = {row.throughput_unit or "" for row in rows}
    headers = ("Replicas", "Latency", f"{units.pop().capitalize() if len(units) == 1 else 'Items'}/s", "$/million")
    table = make_table(Column("Set-up", overflow="fold"), *map(number_column, headers), Column("Bound", no_wrap=True))
    for row in rows:
        table.add_row(
            plain(row.options["instance"]) + plain(f" {labels.options(row)}", "dim"),
            str(row.options["dp"]),
            format_seconds(row.latency_s),
            format_number(row.throughput_per_s),
            Text(format_usd(row.usd_per_million), "dim" if row.usd_per_million is None else "bold"),
            Text(row.bound or "-", CAUSE_COLOURS.get(row.bound or "", "dim")),
        )
    return table


def as_html(sweep: Sweep, command: str) -> str:
    labels = Labels(sweep.rows)

    def point(row: SweepRow) -> dict[str, Any]:
        figures = f"{format_seconds(row.latency_s)}, {format_number(row.throughput_per_s)} {row.throughput_unit}/s"
        return {
            "name": labels.name(row),
            "figures": f"{figures}, {format_usd(row.usd_per_million)} per million",
            "latency_ms": (row.latency_s or 0) * 1000,
            "usd": row.usd_per_million,
            "throughput": row.throughput_per_s,
            "batch": row.options.get("batch"),
            "bound": row.bound or "unknown",
            "meets": row.meets_target is not False,
        }

    curves = sweep.batch_curves[:MAX_CURVES]
    best = [row for row in sweep.eligible[:1] if row.usd_per_million is not None]
    charts = {
        "points": [point(row) for row in sweep.rows if row.usd_per_million],
        "frontier": [*map(point, sweep.frontier)],
        "best": [*map(point, best)],
        "curves": [{"name": labels.name(curve[0], "batch"), "points": [*map(point, curve)]} for curve in curves],
        "target_ms": sweep.max_latency_s and sweep.max_latency_s * 1000,
        "unit": " or ".join(sorted({row.throughput_unit for row in sweep.rows if row.throughput_unit})),
    }
    values = {"names": labels, "says": sweep_wording, "groups": _groups(sweep), "curves": curves}
    return render_page("sweep.html", sweep=sweep, charts=charts, command=command, **values)
