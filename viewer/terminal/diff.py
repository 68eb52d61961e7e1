"""A comparison in the terminal."""

from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from neuronscope.profiler.analysis.diff import Diff
from neuronscope.profiler.analysis.tables import records_of
from neuronscope.traces.units import format_seconds
from neuronscope.viewer.terminal.blocks import fitted_table, make_table, number_column, plain, section, shorten
from neuronscope.viewer.wording import diff as diff_wording
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording import summary as wording

ROWS_IN_A_SECTION = 8
_TONES = {1: "green", 0: "dim", -1: "red"}


def print_diff(console: Console, diff: Diff, names: tuple[str, str]) -> None:
    for side, name, program in zip("AB", names, (diff.before, diff.after), strict=True):
        console.print(
            Text(f"{side}: ", "dim")
            + plain(name, "bold")
            + plain(f", {program.record.name} on {program.record.hardware.instance}")
        )
        console.print(plain(f"   {wording.describe_workload(program)}", "dim"))
    console.print(
        Text.assemble(
            "\n", (diff_wording.diff_verdict(diff), "bold"), (f"  ({diff_wording.describe_origins(diff)})\n", "dim")
        )
    )
    figures = make_table(Column(), *map(number_column, ("A", "B", "Change")))
    for name, before, after, change, better in diff_wording.diff_figures(diff):
        figures.add_row(name, before, after, Text(change, _TONES[better]))
    console.print(Padding(figures, (0, 0, 0, 2), expand=False))
    ops = diff.ops
    for title, rows in (
        ("Slower", ops[ops["change_s"] > 0]),
        ("Faster", ops[ops["change_s"] < 0]),
        ("Changed bound", ops[ops["bound_changed"]]),
    ):
        if len(rows):
            more = [Text(f"and {len(rows) - ROWS_IN_A_SECTION} more; --html lists all", "dim")] * (
                len(rows) > ROWS_IN_A_SECTION
            )
            console.print(section(title, _rows(records_of(rows.head(ROWS_IN_A_SECTION)), console.width), *more))
    if remark := diff_wording.describe_matching(diff):
        console.print(Text(f"\n{remark}"))
    if diff.unmodelled_ops:
        console.print(
            Text("\n") + plain(labels.describe_unmodelled(diff.unmodelled_ops, diff.unmodelled_origin), "yellow")
        )


def _rows(rows: list[dict[str, Any]], width: int) -> Table:
    cells: list[dict[str, str | Text]] = []
    for row in rows:
        bounds = dict.fromkeys(filter(None, (row["bound_before"], row["bound_after"])))
        before, after = ("-" if row[side] is None else format_seconds(row[side]) for side in ("before_s", "after_s"))
        cells.append(
            {
                "Change": diff_wording.signed_seconds(row["change_s"]),
                "A": before,
                "B": after,
                "Operator": shorten(plain(labels.counted_op(row["op"], row["count"])), 22),
                "Module": plain(row["module"] or "(top level)"),
                "Bound": Text(" → ").join(Text(bound, labels.CAUSE_COLOURS[bound]) for bound in bounds),
            }
        )
    return fitted_table(cells, width - 2, shrink="Module")
