"""A plan's rows as a table, and as CSV."""

from typing import Any

import msgspec
import pandas as pd

from neuronscope.profiler.analysis.plan import MEASURES, PlanRow, ServicePlan
from neuronscope.viewer.export.spreadsheet import to_csv
from neuronscope.viewer.wording.plan import describe_obstacle


def as_table(plan: ServicePlan) -> pd.DataFrame:
    """Make a row for each set-up, with a column for each figure, such as `ttft_p99_s`, and for each option."""
    return pd.DataFrame([_cells(row) for row in plan.rows], dtype=object).assign(origin="emulated")


def as_csv(plan: ServicePlan) -> str:
    return to_csv(as_table(plan), flags_column="args")


def _cells(row: PlanRow) -> dict[str, Any]:
    cells = msgspec.structs.asdict(row)
    for measure in MEASURES:
        for statistic, time_s in msgspec.structs.asdict(cells.pop(measure)).items():
            cells[f"{measure.removesuffix('_s')}_{statistic}_s"] = time_s
    del cells["miss"], cells["options"]
    cells |= {"reason": describe_obstacle(row), "warnings": " ".join(row.warnings)}
    return cells | {"is_roofline_bound": row.is_roofline_bound} | row.options
