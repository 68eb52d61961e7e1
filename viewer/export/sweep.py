"""A sweep's rows as JSON and CSV."""

import json
from typing import Any

import msgspec
import pandas as pd

from neuronscope.profiler.analysis.document import JSON_FORMAT
from neuronscope.profiler.sweep.rows import Sweep, SweepRow
from neuronscope.viewer.export.spreadsheet import to_csv
from neuronscope.viewer.wording import sweep as sweep_wording


def as_json(sweep: Sweep) -> str:
    header = {"format": JSON_FORMAT, "origin": "emulated", "answer": sweep_wording.verdict(sweep)}
    rows = [msgspec.to_builtins(row) | {"is_roofline_bound": row.is_roofline_bound} for row in sweep.rows]
    return json.dumps(header | msgspec.to_builtins(sweep) | {"rows": rows})


def as_table(sweep: Sweep) -> pd.DataFrame:
    """Make a row for each set-up, with a column for each figure and each option."""
    figure_names = [name for name in SweepRow.__struct_fields__ if name != "options"]
    option_names = dict.fromkeys(name for row in sweep.rows for name in row.options)
    table = pd.DataFrame([_cells(row) for row in sweep.rows], columns=[*figure_names, *option_names], dtype=object)
    return table.assign(origin="emulated", is_roofline_bound=[row.is_roofline_bound for row in sweep.rows])


def as_csv(sweep: Sweep) -> str:
    return to_csv(as_table(sweep), flags_column="args")


def _cells(row: SweepRow) -> dict[str, Any]:
    return {**msgspec.structs.asdict(row), **row.options, "warnings": " ".join(row.warnings)}
