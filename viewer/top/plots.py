"""The roofline, the timeline and the memory curve, in characters."""

from math import ceil, floor, log10
from typing import Any

import numpy as np
from rich.text import Text

from neuronscope.profiler.analysis.memory import memory_curve
from neuronscope.profiler.analysis.roofline import roofline_points, roofs
from neuronscope.profiler.analysis.tables import ProgramTables, records_of
from neuronscope.profiler.analysis.utilization import busy_until_ns
from neuronscope.traces.schema import LANES
from neuronscope.traces.units import (
    format_bandwidth,
    format_bytes,
    format_flops,
    format_number,
    format_seconds,
    format_share,
)
from neuronscope.viewer.terminal.blocks import plain, shorten
from neuronscope.viewer.top.panels import LEVELS
from neuronscope.viewer.wording.labels import (
    CAUSE_COLOURS,
    LANE_CAUSES,
    LANE_NAMES,
    MEMORY_COLOURS,
    counted_op,
    short_op,
)

MARGIN = 10
NUMBERED_POINTS = 5
_TEXTURES = "█▓▒░▚▞"


class _Canvas:
    """Rows count upwards."""

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = max(width, 10), max(height, 3)
        self._cells = [[(" ", "")] * self.width for _ in range(self.height)]

    def put(self, column: int, row: int, text: str, style: str = "") -> None:
        for at, character in enumerate(text, column):
            if 0 <= at < self.width and 0 <= row < self.height:
                self._cells[row][at] = character, style

    def lines(self, labels: dict[int, str]) -> list[Text]:
        return [
            Text.assemble((f"{labels.get(row, ''):>{MARGIN - 1}}│", "dim"), *self._cells[row])
            for row in reversed(range(self.height))
        ]


def _axis(width: int, ticks: dict[int, str]) -> Text:
    line = " " * MARGIN
    for column, label in sorted(ticks.items()):
        start = MARGIN + max(min(column - len(label) // 2, width - len(label)), 0)
        line += " " * (start - len(line)) + label if start >= len(line) + (len(line) > MARGIN) else ""
    return Text(line, "dim")


def _time_axis(width: int, start_ns: float, end_ns: float) -> Text:
    steps = max(width // 20, 1)
    span_ns = end_ns - start_ns
    # Close up, the ticks would all round alike, so they count from the first.
    origin_ns = start_ns if span_ns < start_ns / 10 else 0
    ticks = {
        step * width // steps: "+" * bool(origin_ns)
        + format_seconds((start_ns - origin_ns + span_ns * step / steps) / 1e9)
        for step in range(1, steps + 1)
    }
    return _axis(width, {0: format_seconds(start_ns / 1e9)} | ticks)


def roofline(program: ProgramTables, width: int, height: int) -> list[Text]:
    table = roofline_points(program)
    if table.empty:
        return [Text("No operator's arithmetic and roof are both known, so there is no roofline.")]
    points, tops = records_of(table), records_of(roofs(program, table))
    bandwidth = program.record.hardware.bandwidth_bytes_per_s or 1
    notable = [point for point in points if point["total_s"] >= points[0]["total_s"] / 25]
    spread = [*filter(None, (point["intensity"] for point in notable)), *(top["ridge"] for top in tops)]
    left, right = log10(min(spread)) - 0.4, max(log10(max(spread)) + 0.6, log10(tops[0]["ridge"]) + 1.2)
    low, high = (
        log10(min(10**left * bandwidth, *(point["flops_per_s"] for point in notable))),
        log10(tops[0]["flops_per_s"]),
    )
    numbered = points[: NUMBERED_POINTS if height > 18 else 3]
    canvas = _Canvas(width - MARGIN, height - 2 - len(numbered))

    def column(intensity: float | None) -> int:
        return (
            canvas.width - 1
            if intensity is None
            else round((log10(intensity) - left) / (right - left) * (canvas.width - 3))
        )

    def row(flops_per_s: float) -> int:
        return round((log10(flops_per_s) - low) / (high - low) * (canvas.height - 2))

    for at in range(column(tops[0]["ridge"])):
        canvas.put(at, row(10 ** (left + at / (canvas.width - 3) * (right - left)) * bandwidth), "·", "dim")
    for top in tops:
        at, level = column(top["ridge"]), row(top["flops_per_s"])
        canvas.put(at, level, "◆" + "─" * canvas.width, "dim")
    for number, top in enumerate(tops):
        label = f" {LANE_NAMES[top['engine']]} {top['engine_dtype'][:9]}, ridge {format_number(top['ridge'])}"
        is_crowded = number > 0 and row(tops[number - 1]["flops_per_s"]) - row(top["flops_per_s"]) < 2
        canvas.put(canvas.width - len(label) - 2, row(top["flops_per_s"]) + (-1 if is_crowded else 1), label, "dim")
    for number, point in reversed(list(enumerate(points, 1))):
        mark = str(number) if number <= len(numbered) else "■" if point["bound"] == "compute" else "●"
        canvas.put(column(point["intensity"]), row(point["flops_per_s"]), mark, f"bold {CAUSE_COLOURS[point['bound']]}")

    ticks = {column(10.0**power): f"{10.0**power:,g}" for power in range(ceil(left), floor(right - 0.3) + 1)}
    rates = {
        row(10.0**power): format_flops(10.0**power).removesuffix("FLOP").replace(".00", "").replace(".0", "")
        for power in range(ceil(low), floor(high) + 1)
    }
    key = Text.assemble(
        ("● memory-bound ", CAUSE_COLOURS["memory"]),
        ("■ compute-bound ", CAUSE_COLOURS["compute"]),
        (f"FLOP/s against FLOP/byte; slope {format_bandwidth(bandwidth)}", "dim"),
    )
    legend = [
        Text(f"{number} {point['bound']:8}", f"bold {CAUSE_COLOURS[point['bound']]}")
        + f"{format_seconds(point['total_s']):>8}  "
        + plain(f"{counted_op(point['op'], point['count']):16} ")
        + shorten(plain(point["module"], "dim"), max(width - 38, 8))
        for number, point in enumerate(numbered, 1)
    ]
    on_chip = {canvas.width: "on-chip"} if any(point["intensity"] is None for point in points) else {}
    return [*canvas.lines(rates), _axis(canvas.width, ticks | on_chip), key, *legend]


def timeline(program: ProgramTables, start_ns: float, end_ns: float, width: int, height: int) -> list[Text]:
    if program.intervals.empty:
        return [Text("The file has no timeline.")]
    width = max(width - MARGIN - 5, 10)
    edges_ns = np.linspace(start_ns, max(end_ns, start_ns + 1), width + 1)
    groups = program.intervals.groupby(["stage", "lane"])
    keys = sorted(groups.groups, key=lambda key: (key[0], LANES.index(key[1])))
    tall = max(min((height - 6) // max(len(keys), 1), 3), 1)
    drawn = []
    for stage, lane in keys:
        shares = np.diff(busy_until_ns(groups.get_group((stage, lane)), edges_ns)) / np.diff(edges_ns)
        eighths = np.ceil(shares * 8 * tall - 1e-6).astype(int)
        name = f"{stage} " * (program.record.stages > 1) + LANE_NAMES[lane]
        for row in reversed(range(tall)):
            marks = "".join((" " + LEVELS)[count] for count in np.clip(eighths - 8 * row, 0, 8))
            colour = CAUSE_COLOURS[LANE_CAUSES[lane]]
            drawn.append(
                Text.assemble(
                    (f"{'' if row else name:>{MARGIN - 1}}│", "dim"),
                    (marks, colour),
                    "" if row else f"{format_share(shares.mean()):>5}",
                )
            )
    middle_ns, ops = (start_ns + end_ns) / 2, program.ops.iloc[:-1]
    running: list[dict[str, Any]] = records_of(
        ops[(ops["start_ns"] <= middle_ns) & (middle_ns < ops["start_ns"] + ops["duration_ns"])]
    )
    names = ", ".join(dict.fromkeys(short_op(op["op"]) for op in running))
    centre = (
        plain(f"At ▲: {names}", "bold") + plain(f"  {running[0]['module']}")
        if running
        else Text("At ▲: no kernel", "dim")
    )
    return [centre, *drawn, Text(" " * (MARGIN + width // 2) + "▲", "bold"), _time_axis(width, start_ns, end_ns)]


def memory(program: ProgramTables, space: str, width: int, height: int) -> list[Text]:
    """Each column shows the fullest moment within it."""
    curve = memory_curve(program.buffers, space, program.peak.stage)
    if curve.empty:
        return []
    kinds = [kind for kind in MEMORY_COLOURS if kind in curve]
    stacked, times_ns = curve[kinds].cumsum(axis=1).to_numpy(), curve.index.to_numpy()
    hardware, canvas = program.record.hardware, _Canvas(width - MARGIN, height - 2)
    peak_bytes, room_bytes = (
        stacked[:, -1].max(),
        (hardware.memory_bytes if space == "hbm" else hardware.sbuf_bytes) or 0,
    )
    top_bytes = peak_bytes if space == "hbm" else room_bytes
    firsts = np.searchsorted(times_ns, np.linspace(0, program.record.device_ns, canvas.width + 1), side="right") - 1
    for column in range(canvas.width):
        within = stacked[max(firsts[column], 0) : firsts[column + 1] + 1]
        tops = within[within[:, -1].argmax()] if len(within) else []
        for row in range(canvas.height):
            if (index := int(np.searchsorted(tops, (row + 0.5) / canvas.height * top_bytes))) < len(tops):
                canvas.put(column, row, _TEXTURES[index], MEMORY_COLOURS[kinds[index]])
    title = Text(f"{space.upper()}: {format_bytes(peak_bytes)} of {format_bytes(room_bytes)}", "bold")
    key = Text().join(
        Text(f" {_TEXTURES[index]}", MEMORY_COLOURS[kind]) + Text(f" {kind}", "not bold")
        for index, kind in enumerate(kinds)
    )
    return [
        title + key,
        *canvas.lines({0: "0", canvas.height - 1: format_bytes(top_bytes)}),
        _time_axis(canvas.width, 0, program.record.device_ns),
    ]
