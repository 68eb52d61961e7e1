"""The comparison of two programs or jobs, in the terminal."""

from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from neuronscope.profiler.analysis.diff import Diff
from neuronscope.profiler.analysis.records import records_of
from neuronscope.viewer.terminal.blocks import (
    DIRECTION_STYLES,
    INDENT,
    bullets,
    fitted_table,
    indented,
    make_table,
    number_column,
    plain,
    section,
    shorten,
)
from neuronscope.viewer.wording import diff as diff_wording
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording.figures import ComparedFigure

ROWS_IN_A_SECTION = 8
_OPERATOR_WIDTH = 22


def print_diff(console: Console, diff: Diff, names: tuple[str, str]) -> None:
    sides = diff_wording.name_sides(diff, ("A", "B"))
    for side, name, (ran, program, workload) in zip(sides, names, diff_wording.describe_sides(diff), strict=True):
        # A measurement's programs are named after its file, which is on this line already.
        what = ran.removeprefix(Path(name).name) if program.record.measured else ran
        if what == ran:
            what = f", {ran}"
        subject = f"{what} on {program.record.hardware.instance}"
        console.print(Text(f"{side}: ", "dim") + plain(name, "bold") + plain(subject))
        console.print(plain(f"   {workload}", "dim"))
    origins = f"  ({diff_wording.describe_origins(diff)})\n"
    console.print(Text.assemble("\n", plain(diff_wording.verdict(diff), "bold"), (origins, "dim")))
    console.print(indented(_figure_table(diff_wording.figure_rows(diff), sides)))
    modules = diff_wording.module_rows(diff)
    if modules:
        body: list[RenderableType] = [_figure_table(modules[:ROWS_IN_A_SECTION], sides)]
        if len(modules) > ROWS_IN_A_SECTION:
            body.append(Text(f"and {len(modules) - ROWS_IN_A_SECTION} more; --html lists them", "dim"))
        console.print(section("Time by module", *body))
    remarks = diff_wording.compare_devices(diff)
    if remarks:
        console.print(section("The two devices", bullets([plain(remark) for remark in remarks])))

    ops = diff.ops
    ops_by_title = {
        "Slower": ops[ops["change_s"] > 0],
        "Faster": ops[ops["change_s"] < 0],
        "Changed bound": ops[ops["bound_changed"]],
    }
    for title, changed in ops_by_title.items():
        if not changed.empty:
            console.print(_operators_section(title, changed, sides, console.width))

    for remark in (
        diff_wording.explain_terms(diff),
        diff_wording.explain_total(diff),
        diff_wording.explain_matching(diff),
        diff_wording.explain_prices(diff),
    ):
        if remark:
            console.print(Text("\n") + plain(remark))
    if diff.unmodelled_ops:
        warning = labels.describe_unmodelled(diff.unmodelled_ops, diff.unmodelled_origin)
        console.print(Text("\n") + plain(warning, "yellow"))


def _figure_table(rows: list[ComparedFigure], sides: tuple[str, str]) -> Table:
    table = make_table(Column(overflow="fold"), *map(number_column, sides), number_column("Change"))
    for row in rows:
        table.add_row(plain(row.name), row.before, row.after, Text(row.change, DIRECTION_STYLES[row.direction]))
    return table


def _operators_section(title: str, ops: pd.DataFrame, sides: tuple[str, str], width: int) -> Group:
    rows = [_operator_cells(op, sides) for op in records_of(ops.head(ROWS_IN_A_SECTION))]
    body: list[RenderableType] = [fitted_table(rows, width - INDENT, shrink="Module")]
    if len(ops) > ROWS_IN_A_SECTION:
        rest = ops.iloc[ROWS_IN_A_SECTION:]
        change = diff_wording.describe_change(rest["change_s"].sum())
        body.append(Text(f"and {len(rest)} more, {change} in all; --html lists them", "dim"))
    return section(title, *body)


def _operator_cells(op: dict[str, Any], sides: tuple[str, str]) -> dict[str, str | Text]:
    if op["bound_changed"]:
        bounds = [op["bound_before"], op["bound_after"]]
    else:
        bounds = [op["bound_after"] or op["bound_before"]]
    return {
        "Change": diff_wording.describe_change(op["change_s"]),
        sides[0]: diff_wording.describe_time(op["before_s"]),
        sides[1]: diff_wording.describe_time(op["after_s"]),
        "Operator": shorten(plain(labels.counted_op(op["op"], op["count"])), _OPERATOR_WIDTH),
        "Module": plain(labels.describe_module(op["module"])),
        "Bound": Text(" → ").join(Text(bound, labels.BOUND_COLOURS[bound]) for bound in bounds if bound),
    }
