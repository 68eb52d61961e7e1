"""A run's summary in the terminal."""

from rich.console import Console, Group
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from neuronscope.profiler.analysis.tables import Analysis, ProgramTables, records_of
from neuronscope.runtime.ops.work import split
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import OVERHEAD_ROW, Precision
from neuronscope.traces.units import (
    UNKNOWN,
    format_bandwidth,
    format_bytes,
    format_flops,
    format_number,
    format_seconds,
    format_share,
)
from neuronscope.viewer.terminal import debugging, generation
from neuronscope.viewer.terminal.blocks import (
    bullets,
    figure_grid,
    fitted_table,
    make_table,
    number_column,
    plain,
    section,
    shorten,
)
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording import summary as wording
from neuronscope.viewer.wording.labels import CAUSE_COLOURS

TOP_OPERATORS = 10
TOP_PROGRAMS = 8
WIDE = 96
_TEXTURES = {"compute": "█", "memory": "▓", "communication": "▒", "overhead": "░", "unclassified": "·"}


def print_summary(console: Console, analysis: Analysis) -> None:
    console.print(
        summary_of(analysis, analysis.main, console.width, textured=console.color_system is None or console.no_color)
    )


def summary_of(analysis: Analysis, program: ProgramTables, width: int, *, textured: bool) -> Group:
    """`textured` tells the causes apart without colour."""
    if found := analysis.trace.manifest.debugging:
        return debugging.in_terminal(found, program, width)
    record = program.record
    legend = Text(
        "Intensity and ridge are FLOP/byte. Under the ridge is memory-bound; on-chip is no HBM traffic.", "dim"
    )
    notes = (
        [plain(labels.describe_unmodelled(analysis.unmodelled_ops, program.origin), "yellow")]
        if analysis.unmodelled_ops
        else []
    )
    notes += [plain(remark, "yellow")] if (remark := wording.describe_unclassified(program)) else []
    notes += [
        plain(note, "yellow" if note.is_warning else "dim")
        for note in (*record.notes, Note(wording.explain_band(record)))
    ]
    generated = analysis.trace.manifest.generation if program is analysis.main else None
    return Group(
        *([generation.in_terminal(generated, record.hardware)] if generated else []),
        Text.assemble(plain(record.name, "bold"), " on ", plain(wording.describe_hardware(record))),
        Text(wording.describe_workload(program), "dim"),
        Text.assemble(
            "\n", (wording.verdict(program), "bold"), (f"  ({labels.describe_origin(program.origin)})\n", "dim")
        ),
        _figures(program),
        *([section("Against full precision", *_precision(program, record.precision))] if record.precision else []),
        section("Time by cause", *_causes(program, width - 4, textured=textured)),
        section("Top operators", _operators(program, width - 2), legend),
        *([section("What to change", _findings(program))] if record.findings else []),
        *([section("Programs", _programs(analysis, program))] if len(analysis.executions) > 1 else []),
        section("Notes", bullets(notes)),
    )


def _figures(program: ProgramTables) -> Padding:
    summary, record = program.summary, program.record
    hardware = record.hardware
    kinds = ", ".join(
        f"{format_bytes(size)} {kind}"
        for kind, size in sorted(program.peak.bytes_by_kind.items(), key=lambda item: -item[1])[
            : 5 if record.workload and record.workload.phase == "train" else 2
        ]
    )
    fullness = (summary.peak_memory_bytes or 0) / (summary.memory_capacity_bytes or 1)
    rows = [
        (
            "Latency",
            format_seconds(summary.latency_s),
            f"{wording.describe_band(record)}; {format_seconds(summary.device_time_s)} on the device",
        ),
        (
            "Throughput",
            wording.describe_throughput(program),
            wording.describe_queueing(record),
        ),
        ("Cost", *wording.describe_cost(program)),
        (
            "MFU",
            format_share(summary.mfu),
            f"{format_flops(summary.model_flops)} of model arithmetic" * (summary.model_flops is not None),
        ),
        (
            "MBU",
            format_share(summary.mbu),
            f"{format_bytes(summary.hbm_bytes)} moved; a core can reach "
            f"{format_bandwidth(hardware.bandwidth_bytes_per_s)}" * (summary.hbm_bytes is not None),
        ),
        (
            "Memory",
            UNKNOWN
            if record.measured
            else f"{format_bytes(summary.peak_memory_bytes)} of {format_bytes(summary.memory_capacity_bytes)}",
            "DOES NOT FIT; " * (fullness > 1) + kinds,
        ),
    ]
    return figure_grid(rows)


def _precision(program: ProgramTables, precision: Precision) -> list[Table | Text]:
    grid = Table.grid(Column(), Column(justify="right", style="dim"), Column(), Column(style="bold"), padding=(0, 2))
    for name, full, now, change, ratio in wording.precision_savings(program):
        grid.add_row(name, f"{full}  →", now, Text(change, "green" if ratio < 1 else "red" if ratio > 1 else "dim"))
    return [grid, Text(wording.describe_output_error(precision.error))]


def _causes(program: ProgramTables, width: int, *, textured: bool) -> list[Text]:
    summary = program.summary
    times_s = {cause: time_s for cause, time_s in summary.time_by_cause_s.items() if time_s}
    blocks = {cause: Text(_TEXTURES[cause] if textured else "█", CAUSE_COLOURS[cause]) for cause in times_s}
    widths = split(min(width, 76), [round(time_s * 1e9) for time_s in times_s.values()])
    bar = Text().join(
        Text(blocks[cause].plain * cells, blocks[cause].style) for cause, cells in zip(times_s, widths, strict=True)
    )
    legend = Text("   ").join(
        blocks[cause] + f"\N{NO-BREAK SPACE}{cause} {format_share(time_s / program.whole_s)}"
        for cause, time_s in times_s.items()
    )
    return [bar, legend, Text(f"Busy on the device: {wording.describe_busy(program)}", "dim")]


def _operators(program: ProgramTables, width: int) -> Table:
    rows = []
    for group in records_of(program.groups[program.groups["op"] != OVERHEAD_ROW].head(TOP_OPERATORS)):
        bound = labels.describe_bound(group["bound"], group["limiter"])
        cells = {
            "Time": format_seconds(group["total_s"]),
            "Share": format_share(group["total_s"] / program.summary.device_time_s),
            "Operator": shorten(plain(labels.counted_op(group["op"], group["count"])), 22),
            "Module": plain(group["module"] or "(top level)"),
            "Bound": Text(
                "comms" if bound == "communication" and width < WIDE else bound, CAUSE_COLOURS.get(bound, "yellow")
            ),
            "Intensity": labels.describe_intensity(group["intensity"], group["ridge"], bound),
            "Ridge": "-" if group["ridge"] is None else format_number(group["ridge"]),
        }
        limiter = Text(labels.describe_limiter(group["limiter"]), CAUSE_COLOURS[group["cause"]])
        rows.append(cells | ({"Limiter": limiter} if width >= WIDE and program.ops["limiter"].notna().all() else {}))
    return fitted_table(rows, width, shrink="Module")


def _findings(program: ProgramTables) -> Table:
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    for rank, finding in enumerate(program.record.findings or (), 1):
        lines = [plain(finding.title, "bold"), plain(finding.evidence, "dim")]
        if finding.change:
            outcomes = (f"{value} ({ratio})" for _, value, ratio, _ in wording.outcomes(finding, program))
            lines.append(plain(finding.change, "cyan") + Text(f" gives {' and '.join(outcomes)}."))
        if finding.caveat:
            lines[-1] += plain(f" {finding.caveat}", "italic")
        grid.add_row(f"{rank}.", Text("\n").join(lines))
    return grid


def _programs(analysis: Analysis, shown: ProgramTables) -> Table:
    table = make_table(Column("Program", overflow="fold"), *map(number_column, ("Calls", "Latency", "In all")))
    programs = analysis.by_time
    for program in programs[:TOP_PROGRAMS]:
        latency_s = program.record.latency_ns / 1e9
        name = plain(program.record.name) + Text(" (shown above)" * (program is shown), "dim")
        table.add_row(name, f"{program.calls:,}", format_seconds(latency_s), format_seconds(latency_s * program.calls))
    if rest := programs[TOP_PROGRAMS:]:
        total_s = sum(program.total_ns for program in rest) / 1e9
        table.add_row(
            f"{len(rest)} more", f"{sum(program.calls for program in rest):,}", "", format_seconds(total_s), style="dim"
        )
    return table
