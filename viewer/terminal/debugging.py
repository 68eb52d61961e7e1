"""What `debug` found, in the terminal."""

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from neuronscope.profiler.analysis.debugging import SUPPORT_CAVEAT
from neuronscope.profiler.analysis.tables import ProgramTables, records_of
from neuronscope.traces.debugging import Debugging, Site
from neuronscope.traces.units import format_seconds, format_value
from neuronscope.viewer.terminal.blocks import bullets, fitted_table, make_table, number_column, plain, section
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording import summary as wording
from neuronscope.viewer.wording.debugging import (
    DRIFT_LEGEND,
    TOP_ROWS,
    describe_support,
    drift_rows,
    operand_rows,
    place,
    sites,
    trial_rows,
    verdict,
)


def _site(role: str, site: Site) -> Group:
    grid = Table.grid(Column(overflow="fold"), Column(style="dim"), Column(), Column(style="red"), padding=(0, 2))
    for row in operand_rows(site):
        grid.add_row(*map(plain, row))
    where = plain(f"{site.source or 'unknown line'}; the limit of the type is {format_value(site.limit)}", "dim")
    is_brief = role.startswith("First")
    return section(plain(f"{role}: {place(site)}").plain, plain(site.explanation), where, *([] if is_brief else [grid]))


def _unsupported(program: ProgramTables) -> Table:
    grid = Table.grid(Column(style="bold"), Column(), Column(overflow="fold"), Column(justify="right"), padding=(0, 2))
    for row in records_of(program.support.unsupported):
        where = " in ".join(filter(None, (row["source"], row["module"])))
        name = row["op"] + f" ×{row['count']}" * (row["count"] > 1)
        grid.add_row(*map(plain, (name, row["reason"], where, format_seconds(row["time_s"]))))
    return grid


def in_terminal(found: Debugging, program: ProgramTables, width: int) -> Group:
    record = program.record
    parts: list[RenderableType] = [
        Text.assemble(plain(record.name, "bold"), " on ", plain(wording.describe_hardware(record))),
        Text(f"{wording.describe_workload(program)} · {format_seconds(program.whole_s)} emulated", "dim"),
        Text("\n") + plain(verdict(found), "bold red" if found.passed is False else "bold"),
    ]
    if found.drift and not found.cause:
        parts.append(Text(wording.describe_output_error(found.error), "dim"))
    parts += [_site(role, site) for role, site in sites(found)]
    if found.drift and not found.cause:
        rows = [
            row | {name: plain(row[name]) for name in ("Operator", "Module")} for row in drift_rows(found, TOP_ROWS)
        ]
        table = fitted_table(rows, width - 2, shrink="Module")
        parts.append(section("Where the error begins", table, Text(DRIFT_LEGEND, "dim")))
    if found.keep_trials:
        table = make_table(Column("Spared", no_wrap=True), *map(number_column, ("Error", "Latency")))
        for *figures, _ in trial_rows(found, program.whole_s):
            table.add_row(*figures)
        finite = [trial for trial in found.keep_trials if trial.error.relative_error is not None]
        best = min(finite, key=lambda trial: trial.error.relative_error or 0, default=found.keep_trials[-1])
        advice = Text("For the least error, add " if finite else "It is not enough to add ") + plain(
            best.change, "cyan"
        )
        parts.append(section("Tried with --keep", table, advice))
    listed = [] if program.support.unsupported.empty else [_unsupported(program)]
    parts.append(section("Device support", Text(describe_support(program)), *listed, Text(SUPPORT_CAVEAT, "dim")))
    notes = [str(note) for note in (*found.notes, *record.notes)]
    notes += [labels.describe_unmodelled(program.summary.unmodelled_ops)] if program.summary.unmodelled_ops else []
    return Group(*parts, *([section("Notes", bullets([*map(plain, notes)]))] if notes else []))
