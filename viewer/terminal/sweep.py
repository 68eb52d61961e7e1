"""A sweep in the terminal."""

from rich.console import Console, Group, RenderableType
from rich.table import Column
from rich.text import Text

from neuronscope.profiler.analysis.sweep import finalists, memory_share, refused_rows
from neuronscope.profiler.sweep.rows import Sweep, SweepRow
from neuronscope.traces.units import format_number, format_seconds, plural
from neuronscope.viewer.terminal.blocks import bullets, indented, make_table, number_column, plain, section
from neuronscope.viewer.wording import sweep as sweep_wording
from neuronscope.viewer.wording.labels import BOUND_COLOURS
from neuronscope.viewer.wording.layouts import describe_too_large
from neuronscope.viewer.wording.sweep import SetupNames

ROWS_IN_A_SECTION = 12
_TEXT_COLUMNS = ("On", "With", "Savings")


def print_sweep(console: Console, sweep: Sweep) -> None:
    names = sweep_wording.names_of(sweep)
    console.print(plain(sweep.name, "bold") + plain(f", {plural(len(sweep.rows), 'set-up')}  {names.common}", "dim"))
    origin = Text(f"  ({sweep_wording.describe_origin(sweep)})", "dim")
    console.print(Text("\n") + plain(sweep_wording.verdict(sweep), "bold") + origin)
    _print_finalists(console, finalists(sweep))
    for title, rows in sweep_wording.rankings_by_title(sweep).items():
        if rows and sweep.global_batch:
            console.print(_layouts_section(title, rows, sweep))
        elif rows:
            console.print(_ranking_section(title, rows, names))
    refused = refused_rows(sweep)
    if sweep.global_batch and sweep.eligible:
        # A search meets many layouts that are too large. With an answer at hand, one line is enough for them.
        too_large = [row for row in refused if memory_share(row) > 1]
        refused = [row for row in refused if memory_share(row) <= 1]
        if too_large:
            console.print(indented(plain(describe_too_large(too_large, sweep), "dim")))
    if refused:
        console.print(_refused_section(refused, names))
    console.print(_notes_section(sweep, names))
    console.print()


def _print_finalists(console: Console, rows: list[SweepRow]) -> None:
    for row in rows:
        if len(rows) > 1:
            console.print(Text("\n") + plain(f"  {sweep_wording.describe_finalist(row)}"))
        console.print(plain(f"  {row.args}", "cyan"), soft_wrap=True)


def _ranking_section(title: str, rows: list[SweepRow], names: SetupNames) -> Group:
    shown = rows[:ROWS_IN_A_SECTION]
    units = {row.work_unit or "" for row in shown}
    unit = units.pop() if len(units) == 1 else "items"
    table = make_table(
        Column("Set-up", overflow="fold"),
        number_column("Replicas"),
        number_column("Latency"),
        number_column("Band"),
        number_column(f"{unit.capitalize()}/s"),
        number_column("$/million"),
        Column("Bound", no_wrap=True),
    )
    for row in shown:
        table.add_row(
            plain(row.options["instance"]) + plain(f" {names.options(row)}", "dim"),
            str(row.options["dp"]),
            format_seconds(row.latency_s),
            _band_cell(row),
            format_number(row.work_per_s),
            Text(sweep_wording.describe_cost(row), "dim" if row.usd_per_million is None else "bold"),
            Text(row.bound, BOUND_COLOURS[row.bound]) if row.bound else Text("-", "dim"),
        )
    return _shortened_section(title, table, len(rows))


def _layouts_section(title: str, rows: list[SweepRow], sweep: Sweep) -> Group:
    shown = rows[:ROWS_IN_A_SECTION]
    cells = sweep_wording.layout_rows(sweep, shown)
    columns = [Column(name, overflow="fold") if name in _TEXT_COLUMNS else number_column(name) for name in cells[0]]
    table = make_table(*columns, number_column("Band"))
    for row, own in zip(shown, cells, strict=True):
        table.add_row(*map(plain, own.values()), _band_cell(row))
    return _shortened_section(title, table, len(rows))


def _band_cell(row: SweepRow) -> Text:
    """Give the band in a word, to leave room for the set-up's name."""
    if row.is_roofline_bound:
        return Text("bound", "yellow")
    return Text("none" if row.error_band is None else sweep_wording.describe_band(row), "dim")


def _refused_section(rows: list[SweepRow], names: SetupNames) -> Group:
    lines = [plain(names.name(row)) + plain(f": {row.reason}", "dim") for row in rows[:ROWS_IN_A_SECTION]]
    return _shortened_section("Not possible", bullets(lines), len(rows))


def _shortened_section(title: str, body: RenderableType, row_count: int) -> Group:
    """Make a section whose body shows only the first of `row_count` rows, and say how many are left out."""
    left_out = row_count - ROWS_IN_A_SECTION
    if left_out > 0:
        return section(title, body, Text(f"and {left_out} more, in the report", "dim"))
    return section(title, body)


def _notes_section(sweep: Sweep, names: SetupNames) -> Group:
    lines = []
    for caveat in sweep_wording.caveats(sweep):
        lines.append(plain(caveat.text, "yellow" if caveat.severity == "warning" else "dim"))
    curves = sweep.batch_curves
    if curves:
        best_curve = curves[0]
        name = names.name(best_curve[0], "batch")
        lines.append(plain(f"{name}: {sweep_wording.describe_crossing(best_curve)}", "dim"))
    lines.append(plain(sweep_wording.describe_prices(sweep), "dim"))
    return section("Notes", bullets(lines))
