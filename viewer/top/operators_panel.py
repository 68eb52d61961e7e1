"""The rows of the live view's table of operators."""

from collections.abc import Sequence

from msgspec.structs import asdict

from neuronscope.traces.live.reading import LiveOperator, Process
from neuronscope.traces.live.snapshots import NOT_LISTED
from neuronscope.traces.units import UNKNOWN, format_seconds, format_share
from neuronscope.viewer.terminal.blocks import plain, shorten
from neuronscope.viewer.top.rows import Cell, Row, bound_cell, operator_cell, roofline_cells, work_cells


def operator_rows(processes: Sequence[Process]) -> list[Row]:
    """Return a row for each recent operator of these processes, with the highest load first."""
    rows = [_row(process, operator) for process in processes for operator in process.operators or ()]
    return sorted(rows, key=lambda row: -row.cells["Load"].value)


def _row(process: Process, operator: LiveOperator) -> Row:
    group = operator.group
    if group.bound:
        bound = group.bound
    elif group.op.startswith("(") and group.op != NOT_LISTED:  # This is time outside the model's operators.
        bound = "overhead"
    else:
        bound = UNKNOWN
    fields = asdict(group)
    cells = {
        "Load": Cell(operator.load, format_share(operator.load)),
        "A call": Cell(group.time_s, format_seconds(group.time_s)),
        "Operator": operator_cell(fields),
        "Module": Cell(group.module, plain(group.module or operator.model)),
        "Bound": bound_cell(bound),
        **roofline_cells(fields),
        "Process": Cell(process.tag, shorten(plain(process.tag), 14)),
        **work_cells(fields),
    }
    return Row(key=(process.pid, operator.model, group.op, group.module, group.fused_into), cells=cells)
