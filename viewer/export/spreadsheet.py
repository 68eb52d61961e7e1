"""Tables as CSV that a spreadsheet can open safely."""

import re

import pandas as pd

from neuronscope.viewer.terminal.blocks import plain

_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


def to_csv(table: pd.DataFrame, *, flags_column: str | None = None) -> str:
    """Write a table as CSV. Text that a spreadsheet would take for a formula gets a leading apostrophe.

    A shell would take that for a quotation, so the command-line flags in `flags_column` get a space instead.
    """
    cells = table.astype(object).map(_escape_formula)
    if flags_column in table:
        cells[flags_column] = " " + table[flags_column]
    return str(cells.to_csv(index=False, lineterminator="\n"))


def for_terminal(text: str) -> str:
    """Spell out the control characters that a terminal would obey, apart from the ends of lines."""
    return "\n".join(plain(line).plain for line in text.split("\n"))


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA_START.match(cell):
        return f"'{cell}"
    return cell
