"""The timeline: how busy each lane is, within a window of time."""

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.recorded import steps_with_work
from neuronscope.profiler.analysis.records import records_of
from neuronscope.profiler.analysis.stages import in_foreground
from neuronscope.profiler.analysis.utilization import busy_until_ns
from neuronscope.traces.recordings import Step
from neuronscope.traces.schema import LANES, OVERHEAD_ROW, STEP_PARTS
from neuronscope.traces.units import format_share
from neuronscope.traces.vocabulary import vocabulary_of
from neuronscope.viewer.terminal.blocks import plain
from neuronscope.viewer.top.plots.canvas import MARGIN, margin, time_axis
from neuronscope.viewer.top.text import LEVELS
from neuronscope.viewer.wording.labels import LIMITER_COLOURS, STEP_PART_COLOURS, short_op

_SHARE_WIDTH = 5
_MAX_LANE_HEIGHT = 3
_MARKS_BY_EIGHTHS = " " + LEVELS


def draw_timeline(program: ProgramTables, start_ns: float, end_ns: float, width: int, height: int) -> list[Text]:
    if program.intervals.empty:
        return [Text("The file has no timeline.")]
    columns = max(width - MARGIN - _SHARE_WIDTH, 10)
    edges_ns = np.linspace(start_ns, max(end_ns, start_ns + 1), columns + 1)
    intervals = program.intervals.groupby(["stage", "lane"])
    stages_and_lanes = sorted(intervals.groups, key=lambda key: (key[0], LANES.index(key[1])))
    lane_height = max(min((height - 6) // max(len(stages_and_lanes), 1), _MAX_LANE_HEIGHT), 1)

    lines = [_describe_kernel_at(program, (start_ns + end_ns) / 2)]
    if steps := steps_with_work(program.record):
        lines.append(_step_line(steps, edges_ns))
    if program.step_parts:
        lines.extend(_step_part_lines(program, edges_ns))
    for stage, lane in stages_and_lanes:
        busy_ns = np.diff(busy_until_ns(intervals.get_group((stage, lane)), edges_ns))
        label = vocabulary_of(program.record).short_lane(lane)
        name = f"{stage} {label}" if program.record.stages > 1 else label
        lines.extend(_lane_lines(name, LIMITER_COLOURS[lane], busy_ns / np.diff(edges_ns), lane_height))
    lines.append(Text(" " * (MARGIN + columns // 2) + "▲", "bold"))
    lines.append(time_axis(columns, start_ns, end_ns))
    return lines


def _step_line(steps: list[Step], edges_ns: NDArray[np.float64]) -> Text:
    """Mark where each step of a recording starts, with as much of its number as has room."""
    columns = len(edges_ns) - 1
    marks = ""
    for step in sorted(steps, key=lambda step: step.start_ns):
        column = int(np.searchsorted(edges_ns, step.start_ns, side="right")) - 1
        if 0 <= column < columns:
            marks = f"{marks[:column]:{column}}│{step.name.removeprefix('ProfilerStep')}"
    return Text.assemble(margin("Steps"), plain(marks[:columns], "dim"))


def _step_part_lines(program: ProgramTables, edges_ns: NDArray[np.float64]) -> list[Text]:
    """Mark each column with the initial of the part of the training step that has most of it, under a key."""
    spans = program.step_part_spans
    parts = [part for part in STEP_PARTS if (spans["part"] == part).any()]
    if not parts:
        return []
    marks = [Text(part[0].upper(), STEP_PART_COLOURS[part]) for part in parts]
    key = Text("  ").join(mark + Text(f" {part}", "dim") for mark, part in zip(marks, parts, strict=True))
    lines = [Text.assemble(margin(""), key)]
    for stage, own in spans.groupby("stage"):
        times_ns = np.array([np.diff(busy_until_ns(own[own["part"] == part], edges_ns)) for part in parts])
        columns = [marks[column_ns.argmax()] if column_ns.any() else Text(" ") for column_ns in times_ns.T]
        lines.append(Text.assemble(margin(f"{stage} Step" if program.record.stages > 1 else "Step"), *columns))
    return lines


def _lane_lines(name: str, colour: str, busy_shares: NDArray[np.float64], height: int) -> list[Text]:
    """Draw a bar for each column. The bottom line also has the lane's name and its mean."""
    # A character shows eighths of a line. The small allowance keeps a rounding error from adding an eighth.
    bar_eighths = np.ceil(busy_shares * 8 * height - 1e-6).astype(int)
    lines = []
    for row in reversed(range(height)):
        marks = "".join(_MARKS_BY_EIGHTHS[eighths] for eighths in np.clip(bar_eighths - 8 * row, 0, 8))
        if row == 0:
            mean = format_share(busy_shares.mean()).rjust(_SHARE_WIDTH)
            lines.append(Text.assemble(margin(name), (marks, colour), mean))
        else:
            lines.append(Text.assemble(margin(""), (marks, colour)))
    return lines


def _describe_kernel_at(program: ProgramTables, time_ns: float) -> Text:
    # A row's own span covers all its microbatches, so each run of a kernel is found from its intervals.
    ops = program.ops
    own = in_foreground(program.intervals)
    runs = own.groupby([own["row"].map(ops["kernel"]).rename("kernel"), "microbatch"], dropna=False)
    is_running = (runs["start_ns"].min() <= time_ns) & (time_ns < runs["end_ns"].max())
    kernels = is_running[is_running].index.get_level_values("kernel")
    running = records_of(ops[ops["kernel"].isin(kernels) & (ops["op"] != OVERHEAD_ROW)])
    if not running:
        return Text("At ▲: no kernel", "dim")
    names = ", ".join(dict.fromkeys(short_op(op["op"]) for op in running))
    return plain(f"At ▲: {names}", "bold") + plain(f"  {running[0]['module']}")
