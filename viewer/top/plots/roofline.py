"""The roofline: each operator's FLOP/s against its intensity, on logarithmic axes."""

from dataclasses import dataclass
from math import ceil, floor, log10
from typing import Any

from rich.text import Text

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.records import records_of
from neuronscope.profiler.analysis.roofline import roofline_points, roofs
from neuronscope.traces.units import format_bandwidth, format_flops, format_number, format_seconds
from neuronscope.traces.vocabulary import Vocabulary, vocabulary_of
from neuronscope.viewer.terminal.blocks import plain, shorten
from neuronscope.viewer.top.plots.canvas import MARGIN, Canvas, horizontal_axis
from neuronscope.viewer.wording.labels import BOUND_COLOURS, counted_op

_Point = dict[str, Any]
"""A point is a row of `roofline_points`, which lists the slowest first."""
_Roof = dict[str, Any]
"""A roof is a row of `roofs`, which lists the highest first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class _Axes:
    """A map from intensities and rates to the canvas. The four limits are powers of ten."""

    left: float
    right: float
    bottom: float
    top: float
    width: int
    height: int

    def column(self, intensity: float | None) -> int:
        """An operator with no HBM traffic has no intensity, and goes in the last column, past the scale."""
        if intensity is None:
            return self.width - 1
        return round((log10(intensity) - self.left) / (self.right - self.left) * (self.width - 3))

    def intensity_at(self, column: int) -> float:
        return 10 ** (self.left + column / (self.width - 3) * (self.right - self.left))

    def row(self, flops_per_s: float) -> int:
        """The top row is left free for the label of the highest roof."""
        return round((log10(flops_per_s) - self.bottom) / (self.top - self.bottom) * (self.height - 2))


def draw_roofline(program: ProgramTables, width: int, height: int) -> list[Text]:
    table = roofline_points(program)
    if table.empty:
        return [Text("No operator's arithmetic and roof are both known, so there is no roofline.")]
    points = records_of(table)
    roof_rows = records_of(roofs(program, table))
    bandwidth_bytes_per_s = program.record.hardware.bandwidth_bytes_per_s or 1
    numbered = points[:5] if height > 18 else points[:3]

    # The axis, the key and a line for each numbered point go under the canvas.
    canvas = Canvas(width - MARGIN, height - 2 - len(numbered))
    axes = _fit_axes(canvas, points, roof_rows, bandwidth_bytes_per_s)
    _draw_roofs(canvas, axes, roof_rows, bandwidth_bytes_per_s)
    _label_roofs(canvas, axes, roof_rows, vocabulary_of(program.record))
    _draw_points(canvas, axes, points, len(numbered))
    return [
        *canvas.lines(_rate_labels(axes)),
        horizontal_axis(canvas.width, _intensity_labels(axes, points)),
        _key(bandwidth_bytes_per_s),
        *(_legend_line(number, point, width) for number, point in enumerate(numbered, 1)),
    ]


def _fit_axes(canvas: Canvas, points: list[_Point], roof_rows: list[_Roof], bandwidth_bytes_per_s: float) -> _Axes:
    """Choose limits that hold every ridge, and every point that takes at least 1/25 of the slowest one's time."""
    notable = [point for point in points if point["total_s"] >= points[0]["total_s"] / 25]
    intensities = [point["intensity"] for point in notable if point["intensity"]]
    intensities += [roof["ridge"] for roof in roof_rows]
    highest_roof = roof_rows[0]
    left = log10(min(intensities)) - 0.4
    right = max(log10(max(intensities)) + 0.6, log10(highest_roof["ridge"]) + 1.2)
    lowest_flops_per_s = min(10**left * bandwidth_bytes_per_s, *(point["flops_per_s"] for point in notable))
    return _Axes(
        left=left,
        right=right,
        bottom=log10(lowest_flops_per_s),
        top=log10(highest_roof["flops_per_s"]),
        width=canvas.width,
        height=canvas.height,
    )


def _draw_roofs(canvas: Canvas, axes: _Axes, roof_rows: list[_Roof], bandwidth_bytes_per_s: float) -> None:
    """Draw the slope of the memory's bandwidth, and a flat line from each ridge."""
    for column in range(axes.column(roof_rows[0]["ridge"])):
        canvas.put(column, axes.row(axes.intensity_at(column) * bandwidth_bytes_per_s), "·", "dim")
    for roof in roof_rows:
        canvas.put(axes.column(roof["ridge"]), axes.row(roof["flops_per_s"]), "◆" + "─" * canvas.width, "dim")


def _label_roofs(canvas: Canvas, axes: _Axes, roof_rows: list[_Roof], words: Vocabulary) -> None:
    """Put each label above its roof, or under it where the roof above leaves no room."""
    previous_row = None
    for roof in roof_rows:
        label = f" {words.lanes[roof['engine']]} {roof['engine_dtype'][:9]}, ridge {format_number(roof['ridge'])}"
        row = axes.row(roof["flops_per_s"])
        is_crowded = previous_row is not None and previous_row - row < 2
        canvas.put(canvas.width - len(label) - 2, row - 1 if is_crowded else row + 1, label, "dim")
        previous_row = row


def _draw_points(canvas: Canvas, axes: _Axes, points: list[_Point], numbered_count: int) -> None:
    """The slowest points are drawn last, so that no other hides them."""
    for number, point in reversed(list(enumerate(points, 1))):
        if number <= numbered_count:
            mark = str(number)
        elif point["bound"] == "compute":
            mark = "■"
        else:
            mark = "●"
        canvas.put(axes.column(point["intensity"]), axes.row(point["flops_per_s"]), mark, _style_of(point))


def _style_of(point: _Point) -> str:
    return f"bold {BOUND_COLOURS[point['bound']]}"


def _rate_labels(axes: _Axes) -> dict[int, str]:
    """Label the row of each power of ten, as in `10 T`."""
    labels = {}
    for power in range(ceil(axes.bottom), floor(axes.top) + 1):
        flops_per_s = 10.0**power
        label = format_flops(flops_per_s).removesuffix("FLOP")
        labels[axes.row(flops_per_s)] = label.replace(".00", "").replace(".0", "")
    return labels


def _intensity_labels(axes: _Axes, points: list[_Point]) -> dict[int, str]:
    labels = {}
    for power in range(ceil(axes.left), floor(axes.right - 0.3) + 1):
        intensity = 10.0**power
        labels[axes.column(intensity)] = f"{intensity:,g}"
    if any(point["intensity"] is None for point in points):
        labels[axes.width] = "on-chip"
    return labels


def _key(bandwidth_bytes_per_s: float) -> Text:
    return Text.assemble(
        ("● memory-bound ", BOUND_COLOURS["memory"]),
        ("■ compute-bound ", BOUND_COLOURS["compute"]),
        (f"FLOP/s against FLOP/byte; slope {format_bandwidth(bandwidth_bytes_per_s)}", "dim"),
    )


def _legend_line(number: int, point: _Point, width: int) -> Text:
    return Text.assemble(
        f"{number} {point['bound']:8}{format_seconds(point['total_s']):>8}  ",
        plain(f"{counted_op(point['op'], point['count']):16} "),
        shorten(plain(point["module"], "dim"), max(width - 38, 8)),
        style=_style_of(point),
    )
