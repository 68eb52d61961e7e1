"""Tables as CSV that a spreadsheet can open safely."""

import re

import pandas as pd


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell

    return str(table.astype(object).map(as_text).to_csv(index=False, lineterminator="\n"))
