"""The bars that split a program's time, and the table of a pipeline's stages."""

from collections.abc import Iterable

from rich.console import Group
from rich.text import Text

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.runtime.ops.work import split
from neuronscope.traces.units import NS_PER_S, format_seconds, format_share
from neuronscope.viewer.terminal.blocks import INDENT, fitted_table, indented, plain, section
from neuronscope.viewer.wording import breakdowns as wording
from neuronscope.viewer.wording import recorded as recorded_wording
from neuronscope.viewer.wording.summary import describe_busy

_MAX_BAR_WIDTH = 76
_TEXTURES = "█▓▒░#=+:·-"
"""Without colour, a bar's segments take these characters in turn."""
_GAP = "   "


def breakdown_sections(program: ProgramTables, width: int, *, textured: bool) -> list[Group]:
    sections = [_bar_section(bar, width, textured=textured) for bar in wording.breakdowns(program)]
    lines = []
    activities = wording.activity_shares(program)
    if activities:
        lines += _flowed((Text(f"{name} {share}") for name, share in activities), width)
    lines.append(Text(f"Busy on the device, with overlap: {describe_busy(program)}", "dim"))
    sections.append(section("Time by activity" if activities else "Lanes", *lines))
    sections += [_recorded_section(table, width) for table in recorded_wording.tables(program)]
    if program.stages:
        sections.append(_stages_section(program, width))
    return sections


def _bar_section(breakdown: wording.Breakdown, width: int, *, textured: bool) -> Group:
    segments = breakdown.segments
    widths = split(min(width - INDENT, _MAX_BAR_WIDTH), [round(segment.time_s * NS_PER_S) for segment in segments])
    bar = Text()
    legend = []
    for segment, cells, texture in zip(segments, widths, _TEXTURES, strict=False):
        block = texture if textured else "█"
        bar.append(block * cells, segment.colour)
        share = f" {format_share(segment.share)}" if segment.shows_share else ""
        time = f" ({format_seconds(segment.time_s)})"
        legend.append(Text.assemble((block, segment.colour), f" {segment.label}{share}", (time, "dim")))
    title = Text.assemble((breakdown.title, "bold"), (f"  ({breakdown.remark})", "dim"))
    return Group(Text(), title, indented(Group(bar, *_flowed(legend, width))))


def _flowed(items: Iterable[Text], width: int) -> list[Text]:
    """Put as many whole items on each line as fit."""
    lines: list[Text] = []
    for item in items:
        if lines and len(lines[-1]) + len(_GAP) + len(item) <= width:
            lines[-1] += Text(_GAP) + item
        else:
            lines.append(item)
    return lines


def _recorded_section(table: recorded_wording.Listed, width: int) -> Group:
    name = next(iter(table.rows[0]))
    rows = [{**row, name: plain(row[name])} for row in table.rows]
    return section(table.title, fitted_table(rows, width, shrink=name), Text(table.remark, "dim"))


def _stages_section(program: ProgramTables, width: int) -> Group:
    rows = [{**row, "Modules": plain(row["Modules"])} for row in wording.stage_rows(program)]
    return section("Stages", fitted_table(rows, width, shrink="Modules"), Text(wording.explain_stages(program), "dim"))
