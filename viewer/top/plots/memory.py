"""The memory curve: the bytes in use over time, stacked by kind."""

import numpy as np
import pandas as pd
from rich.text import Text

from neuronscope.profiler.analysis.memory import memory_curve
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.units import format_bytes
from neuronscope.viewer.top.plots.canvas import MARGIN, Canvas, time_axis
from neuronscope.viewer.wording.labels import MEMORY_COLOURS
from neuronscope.viewer.wording.settings import describe_space

_TEXTURES = "█▓▒░▚▞"


def draw_memory(program: ProgramTables, space: str, width: int, height: int) -> list[Text]:
    """Draw the curve of "hbm", which is scaled to its peak, or of "sbuf", which is scaled to its capacity."""
    curve = memory_curve(program.buffers, space, program.peak.stage)
    if curve.empty:
        return []
    kinds = [kind for kind in MEMORY_COLOURS if kind in curve]
    stacked_bytes = curve[kinds].cumsum(axis=1)
    peak_bytes = stacked_bytes[kinds[-1]].max()
    record = program.record
    if space == "hbm":
        capacity_bytes = record.hardware.memory_bytes or 0
        top_bytes = peak_bytes
    else:
        capacity_bytes = record.hardware.sbuf_bytes or 0
        top_bytes = capacity_bytes

    canvas = Canvas(width - MARGIN, height - 2)
    _fill(canvas, stacked_bytes, record.device_ns, top_bytes)
    title = Text(
        f"{describe_space(space, record)}: {format_bytes(peak_bytes)} of {format_bytes(capacity_bytes)}", "bold"
    )
    return [
        title + _key(kinds),
        *canvas.lines({0: "0", canvas.height - 1: format_bytes(top_bytes)}),
        time_axis(canvas.width, 0, record.device_ns),
    ]


def _fill(canvas: Canvas, stacked_bytes: pd.DataFrame, device_ns: int, top_bytes: float) -> None:
    """Fill each column with the fullest moment within it.

    `stacked_bytes` has a row for each moment at which memory changes, and holds the upper edge of each kind's band.
    """
    kinds = list(stacked_bytes.columns)
    bands = stacked_bytes.to_numpy()
    edges_ns = np.linspace(0, device_ns, canvas.width + 1)
    moment_at_edge = np.searchsorted(stacked_bytes.index.to_numpy(), edges_ns, side="right") - 1
    for column in range(canvas.width):
        moments = bands[max(moment_at_edge[column], 0) : moment_at_edge[column + 1] + 1]
        if len(moments) == 0:
            continue
        fullest = moments[moments[:, -1].argmax()]
        for row in range(canvas.height):
            middle_bytes = (row + 0.5) / canvas.height * top_bytes
            band = int(np.searchsorted(fullest, middle_bytes))
            if band < len(kinds):
                canvas.put(column, row, _TEXTURES[band], MEMORY_COLOURS[kinds[band]])


def _key(kinds: list[str]) -> Text:
    return Text().join(
        Text(f" {_TEXTURES[index]}", MEMORY_COLOURS[kind]) + Text(f" {kind}", "not bold")
        for index, kind in enumerate(kinds)
    )
