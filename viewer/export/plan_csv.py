"""A plan's rows as CSV."""

from typing import Any

import msgspec
import pandas as pd

from neuronscope.profiler.analysis.plan import MEASURES, PlanRow, ServicePlan
from neuronscope.viewer.export.spreadsheet import to_csv
from neuronscope.viewer.wording.plan import describe_obstacle


def as_csv(plan: ServicePlan) -> str:
    """Write a line for each set-up, with a column for each figure, such as `ttft_p99_s`, and for each option."""
    table = pd.DataFrame([_cells(row) for row in plan.rows], dtype=object)
    return to_csv(table.assign(origin="emulated"), flags_column="args")


def _cells(row: PlanRow) -> dict[str, Any]:
    cells = msgspec.structs.asdict(row)
    for measure in MEASURES:
        for statistic, time_s in msgspec.structs.asdict(cells.pop(measure)).items():
            cells[f"{measure.removesuffix('_s')}_{statistic}_s"] = time_s
    del cells["miss"], cells["options"]
    cells |= {"reason": describe_obstacle(row), "warnings": " ".join(row.warnings)}
    return cells | {"is_roofline_bound": row.is_roofline_bound} | row.options
