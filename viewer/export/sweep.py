"""A sweep's rows as JSON and CSV."""

import json

import msgspec
import pandas as pd

from neuronscope.profiler.analysis.tables import JSON_FORMAT
from neuronscope.profiler.sweep.rows import Sweep, SweepRow
from neuronscope.viewer.export.spreadsheet import to_csv
from neuronscope.viewer.wording import sweep as sweep_wording


def as_json(sweep: Sweep) -> str:
    about = {"format": JSON_FORMAT, "origin": "emulated", "answer": sweep_wording.answer(sweep)}
    return json.dumps(about | msgspec.to_builtins(sweep))


def as_csv(sweep: Sweep) -> str:
    """`args` starts with a dash, so that a spreadsheet gets it with a leading apostrophe."""
    names = dict.fromkeys(name for row in sweep.rows for name in row.options)
    figures = [name for name in SweepRow.__struct_fields__ if name != "options"]
    rows = [msgspec.structs.asdict(row) | row.options | {"warnings": " ".join(row.warnings)} for row in sweep.rows]
    return to_csv(pd.DataFrame(rows, columns=[*figures, *names], dtype=object).assign(origin="emulated"))
