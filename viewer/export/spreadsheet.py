"""Tables as CSV that a spreadsheet can open safely."""

import re

import pandas as pd

_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


def to_csv(table: pd.DataFrame) -> str:
    """Write a table as CSV. Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    return str(table.astype(object).map(_escape_formula).to_csv(index=False, lineterminator="\n"))


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA_START.match(cell):
        return f"'{cell}"
    return cell
