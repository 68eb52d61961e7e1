"""What `debug` found, in the terminal."""

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from neuronscope.profiler.analysis.debugging import support_caveat
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.records import records_of
from neuronscope.traces.debugging import Debugging, Site
from neuronscope.traces.units import format_seconds, format_value
from neuronscope.viewer.terminal.blocks import INDENT, bullets, fitted_table, make_table, number_column, plain, section
from neuronscope.viewer.wording import debugging as debug_wording
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording.precision import describe_output_error
from neuronscope.viewer.wording.settings import describe_hardware, describe_workload

TOP_DRIFT_ROWS = 8


def render_debugging(found: Debugging, program: ProgramTables, width: int) -> Group:
    record = program.record
    shows_drift = bool(found.drift) and not found.cause
    parts: list[RenderableType] = [
        Text.assemble(plain(record.name, "bold"), " on ", plain(describe_hardware(record))),
        Text(f"{describe_workload(program)} · {format_seconds(program.whole_s)} emulated", "dim"),
        Text("\n") + plain(debug_wording.verdict(found), "bold red" if found.passed is False else "bold"),
    ]
    if shows_drift:
        parts.append(Text(describe_output_error(found.error), "dim"))
    parts += [_site_section(row) for row in debug_wording.site_rows(found)]
    if shows_drift:
        parts.append(_drift_section(found, width))
    if found.keep_trials:
        parts.append(_trials_section(found, program))
    parts.append(_support_section(program))

    notes = [plain(note) for note in (*found.notes, *record.notes)]
    if program.summary.unmodelled_ops:
        notes.append(plain(labels.describe_unmodelled(program.summary.unmodelled_ops)))
    if notes:
        parts.append(section("Notes", bullets(notes)))
    return Group(*parts)


def _site_section(row: debug_wording.SiteRow) -> Group:
    site = row.site
    title = plain(f"{row.title}: {debug_wording.describe_site(site)}").plain
    where = f"{site.source or 'unknown line'}; the limit of the type is {format_value(site.limit)}"
    body: list[RenderableType] = [plain(site.explanation), plain(where, "dim")]
    if row.role in ("cause", "symptom"):
        body.append(_operand_grid(site))
    return section(title, *body)


def _operand_grid(site: Site) -> Table:
    grid = Table.grid(Column(overflow="fold"), Column(style="dim"), Column(), Column(style="red"), padding=(0, 2))
    for row in debug_wording.operand_rows(site):
        grid.add_row(plain(row.name), plain(row.dtype_and_shape), plain(row.value_range), plain(row.faults))
    return grid


def _drift_section(found: Debugging, width: int) -> Group:
    rows = [
        {**row, "Operator": plain(row["Operator"]), "Module": plain(row["Module"])}
        for row in debug_wording.drift_rows(found, TOP_DRIFT_ROWS)
    ]
    table = fitted_table(rows, width - INDENT, shrink="Module")
    return section("Where the error begins", table, Text(debug_wording.DRIFT_LEGEND, "dim"))


def _trials_section(found: Debugging, program: ProgramTables) -> Group:
    table = make_table(Column("Spared", no_wrap=True), number_column("Error"), number_column("Latency"))
    for row in debug_wording.trial_rows(found, program):
        table.add_row(row.spared, row.error, row.latency)
    conclusion = debug_wording.conclude_trials(found)
    return section("Tried with --keep", table, Text(f"{conclusion.text} ") + plain(conclusion.change, "cyan"))


def _support_section(program: ProgramTables) -> Group:
    body: list[RenderableType] = [Text(debug_wording.describe_support(program))]
    if not program.support.unsupported.empty:
        body.append(_unsupported_grid(program))
    body.append(Text(support_caveat(program.record.hardware), "dim"))
    return section("Device support", *body)


def _unsupported_grid(program: ProgramTables) -> Table:
    grid = Table.grid(Column(style="bold"), Column(), Column(overflow="fold"), Column(justify="right"), padding=(0, 2))
    for row in records_of(program.support.unsupported):
        name = f"{row['op']} ×{row['count']}" if row["count"] > 1 else row["op"]
        where = " in ".join(part for part in (row["source"], row["module"]) if part)
        reason = debug_wording.describe_refusal(row["reason"], row["code"])
        grid.add_row(plain(name), plain(reason), plain(where), plain(format_seconds(row["time_s"])))
    return grid
