"""A sweep in the terminal."""

from typing import Any

from rich.console import Console
from rich.table import Column
from rich.text import Text

from neuronscope.profiler.sweep.rows import Sweep, SweepRow
from neuronscope.traces.units import format_number, format_seconds, format_usd, plural
from neuronscope.viewer.terminal.blocks import bullets, make_table, number_column, plain, section
from neuronscope.viewer.wording import sweep as sweep_wording
from neuronscope.viewer.wording.labels import CAUSE_COLOURS
from neuronscope.viewer.wording.sweep import Labels, ranked_groups

ROWS_IN_A_SECTION = 12


def print_sweep(console: Console, sweep: Sweep) -> None:
    labels = Labels(sweep.rows)
    console.print(plain(sweep.name, "bold") + plain(f", {plural(len(sweep.rows), 'set-up')}  {labels.common}", "dim"))
    console.print(Text("\n") + plain(sweep_wording.answer(sweep), "bold") + Text("  (emulated estimate)", "dim"))
    for row in sweep.eligible[:1]:
        console.print(plain(f"  {row.args}", "cyan"), soft_wrap=True)
    for title, rows in ranked_groups(sweep).items():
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
