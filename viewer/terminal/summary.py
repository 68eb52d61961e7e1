"""A run's summary in the terminal."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from neuronscope.profiler.analysis.comparisons import findings_in_reading_order
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.records import records_of
from neuronscope.profiler.analysis.tables import Analysis, totals_of
from neuronscope.traces.schema import OVERHEAD_ROW, Finding, Precision
from neuronscope.traces.units import format_bytes, format_flops, format_seconds, format_share
from neuronscope.traces.vocabulary import vocabulary_of
from neuronscope.viewer.terminal.blocks import (
    DIRECTION_STYLES,
    INDENT,
    RemarkedTable,
    bullets,
    figure_grid,
    fitted_table,
    make_table,
    number_column,
    plain,
    section,
    shorten,
)
from neuronscope.viewer.terminal.breakdowns import breakdown_sections
from neuronscope.viewer.terminal.debugging import render_debugging
from neuronscope.viewer.terminal.generation import render_generation
from neuronscope.viewer.terminal.images import render_image
from neuronscope.viewer.terminal.job import job_lead_in, render_job, render_job_parts
from neuronscope.viewer.wording import advice as advice_wording
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording import precision as precision_wording
from neuronscope.viewer.wording import summary as summary_wording
from neuronscope.viewer.wording.operators import describe_fusion, describe_recorded, explain_intensity
from neuronscope.viewer.wording.recorded import describe_straggler
from neuronscope.viewer.wording.settings import describe_hardware, describe_workload

TOP_OPERATORS = 10
TOP_PROGRAMS = 8
WIDE = 96
"""From this width on, the table of operators has room for the limiter and for whole words."""
_OPERATOR_WIDTH = 22
_REMARK_INDENT = 18


def print_summary(console: Console, analysis: Analysis) -> None:
    lacks_colour = console.color_system is None or console.no_color
    console.print(render_summary(analysis, analysis.main, console.width, textured=lacks_colour))


def render_summary(analysis: Analysis, program: ProgramTables, width: int, *, textured: bool) -> Group:
    """Render the summary of one program of a run. `textured` tells the parts of a bar apart without colour."""
    manifest, record = analysis.trace.manifest, program.record
    if manifest.debugging:
        return render_debugging(manifest.debugging, program, width)

    parts: list[RenderableType] = []
    if analysis.leads_with_job and program is analysis.main:
        parts += _job_sections(analysis, width)
    if analysis.image and program is analysis.main:
        parts.append(render_image(analysis.image))
    parts += _heading(program, width)
    parts.append(figure_grid(summary_wording.figure_rows(program)))
    if record.precision:
        parts.append(_precision_section(record.precision, program))
    parts += breakdown_sections(program, width - INDENT, textured=textured)
    parts.append(_operators_section(program, width - INDENT))
    if record.findings and not _has_job_findings(analysis):
        parts.append(_findings_section(program, analysis))
    if analysis.job.calls > 1 and not analysis.image and not analysis.leads_with_job:
        parts.append(_programs_section(analysis, program))
    parts.append(_notes_section(analysis, program))
    return Group(*parts)


def _job_sections(analysis: Analysis, width: int) -> list[RenderableType]:
    """Return all that is said of the whole job, and then the line that introduces one call."""
    job, generation = analysis.job, analysis.trace.manifest.generation
    parts: list[RenderableType] = [
        render_generation(generation, job.main.record.hardware) if generation else render_job(job, width),
        render_job_parts(job),
    ]
    if job.main.record.findings and _has_job_findings(analysis):
        parts.append(_findings_section(job.main, analysis))
    return [*parts, job_lead_in(job)]


def _has_job_findings(analysis: Analysis) -> bool:
    return analysis.leads_with_job and len(analysis.programs) > 1


def _heading(program: ProgramTables, width: int) -> list[Text]:
    verdict = summary_wording.verdict(program)
    origin = f"({labels.describe_origin(program.origin)})"
    gap = "  " if len(f"{verdict}  {origin}") <= width else "\n"
    lines = [
        Text.assemble(plain(program.record.name, "bold"), " on ", plain(describe_hardware(program.record))),
        Text(describe_workload(program), "dim"),
        Text.assemble("\n", (verdict, "bold"), gap, (origin, "dim")),
    ]
    bounds = summary_wording.describe_bounds(program)
    if bounds:
        lines.append(Text(bounds))
    straggler = describe_straggler(program.record)
    if straggler:
        lines.append(Text(straggler))
    target = advice_wording.describe_target(program)
    if target:
        lines.append(Text(target, "green" if program.record.meets_target else "red"))
    return [*lines, Text()]


def _precision_section(precision: Precision, program: ProgramTables) -> Group:
    grid = Table.grid(Column(), Column(justify="right", style="dim"), Column(), Column(style="bold"), padding=(0, 2))
    for row in precision_wording.figure_rows(precision, program):
        grid.add_row(row.name, f"{row.before}  →", row.after, Text(row.change, DIRECTION_STYLES[row.direction]))
    return section("Against full precision", grid, Text(precision_wording.describe_output_error(precision.error)))


def _operators_section(program: ProgramTables, width: int) -> Group:
    slowest = records_of(program.groups[program.groups["op"] != OVERHEAD_ROW].head(TOP_OPERATORS))
    words = vocabulary_of(program.record)
    is_wide = width >= WIDE
    shows_limiter = is_wide and program.ops["limiter"].notna().all()
    rows = []
    remarks = []
    for group in slowest:
        cells = _operator_cells(group, program, is_wide=is_wide)
        if shows_limiter:
            cells["Limiter"] = Text(
                labels.describe_limiter(group["limiter"], words), labels.limiter_colour(group["limiter"])
            )
        rows.append(cells)
        remarks.append(_operator_remark(group))
    table = RemarkedTable(fitted_table(rows, width, shrink="Module"), remarks)
    legend = f"{summary_wording.explain_shares(program)} {explain_intensity(words)}"
    return section("Top operators", table, Text(legend, "dim"))


def _operator_cells(group: dict[str, Any], program: ProgramTables, *, is_wide: bool) -> dict[str, str | Text]:
    bound = labels.describe_bound(group["bound"], group["limiter"])
    shown_bound = "comms" if bound == "communication" and not is_wide else bound
    return {
        "Time": format_seconds(group["total_s"]),
        "Share": format_share(program.share_of_rows(group["total_s"])),
        "Operator": _operator_name(group, program),
        "Module": plain(labels.describe_module(group["module"])),
        "Bound": Text(shown_bound, labels.BOUND_COLOURS.get(bound, "yellow")),
        "Intensity": labels.describe_intensity(group["intensity"], group["ridge"], bound),
        "Ridge": labels.describe_ridge(group["ridge"]),
    }


def _operator_name(group: dict[str, Any], program: ProgramTables) -> Text:
    """A measured kernel's name says most at its start."""
    name = plain(labels.counted_op(group["op"], group["count"]))
    if not program.record.measured or len(name) <= _OPERATOR_WIDTH:
        return shorten(name, _OPERATOR_WIDTH)
    count = labels.counted_op("", group["count"])
    return name[: _OPERATOR_WIDTH - len(count) - 1] + Text("…", "dim") + count


def _operator_remark(group: dict[str, Any]) -> Text | None:
    """Give the two figures that the intensity divides, and the kernel that the operator rides in."""
    remarks = describe_recorded(group)
    if group["ridge"] is not None:
        each = " each" if group["count"] > 1 else ""
        traffic = f"over {format_bytes(group['roof_bytes'])}" if group["roof_bytes"] != 0 else "and no traffic"
        remarks.append(f"{format_flops(group['roof_flops'])} {traffic}{each}")
    fusion = describe_fusion(group)
    if fusion:
        remarks.append(fusion)
    return plain(" " * _REMARK_INDENT + "; ".join(remarks), "dim") if remarks else None


def _findings_section(program: ProgramTables, analysis: Analysis) -> Group:
    def outcome(finding: Finding) -> str:
        return advice_wording.describe_outcome(finding, program, analysis.job) if finding.change else ""

    return findings_section([(finding, outcome(finding)) for finding in findings_in_reading_order(program)])


def findings_section(findings: Sequence[tuple[Finding, str]]) -> Group:
    """List some findings, each with the words for what its change gives."""
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    for rank, (finding, outcome) in enumerate(findings, 1):
        lines = [plain(finding.title, "bold"), plain(finding.evidence, "dim")]
        if finding.change:
            lines.append(plain(finding.change, "cyan") + Text(f" gives {outcome}."))
        if finding.caveat:
            lines[-1] += plain(f" {finding.caveat}", "italic")
        grid.add_row(f"{rank}.", Text("\n").join(lines))
    return section("What to change", grid)


def _programs_section(analysis: Analysis, shown: ProgramTables) -> Group:
    table = make_table(
        Column("Program", overflow="fold"), number_column("Calls"), number_column("Latency"), number_column("In all")
    )
    for program in analysis.by_time[:TOP_PROGRAMS]:
        name = plain(program.record.name)
        if program is shown:
            name += Text(" (shown above)", "dim")
        table.add_row(name, f"{program.calls:,}", format_seconds(program.whole_s), format_seconds(program.total_s))
    rest = totals_of(analysis.by_time[TOP_PROGRAMS:])
    if rest.programs:
        table.add_row(f"{rest.programs} more", f"{rest.calls:,}", "", format_seconds(rest.time_s), style="dim")
    return section("Programs", table)


def _notes_section(analysis: Analysis, program: ProgramTables) -> Group:
    lines = []
    if analysis.unmodelled_ops:
        lines.append(plain(labels.describe_unmodelled(analysis.unmodelled_ops, program.origin), "yellow"))
    unclassified = summary_wording.describe_unclassified(program)
    if unclassified:
        lines.append(plain(unclassified, "yellow"))
    for note in program.record.notes:
        lines.append(plain(note, "yellow" if note.is_warning else "dim"))
    lines.append(plain(summary_wording.explain_band(program.record), "dim"))
    return section("Notes", bullets(lines))
