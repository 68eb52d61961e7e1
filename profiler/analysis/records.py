"""Tables as plain Python values."""

from typing import Any

import pandas as pd


def records_of(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a table's rows as dictionaries of plain Python values, with None for whatever is unknown."""
    return list(table.astype(object).where(table.notna(), None).to_dict("records"))
