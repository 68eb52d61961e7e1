"""Tables as plain Python values."""

from typing import Any

import numpy as np
import pandas as pd


def records_of(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a table's rows as dictionaries of plain Python values, with None for whatever is unknown."""
    names = list(table.columns)
    columns = [values_of(column) for _, column in table.items()]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def values_of(column: pd.Series) -> list[Any]:
    """Return a column as plain Python values, with None for whatever is unknown."""
    known = column.notna().tolist()
    values = [value if is_known else None for value, is_known in zip(column.tolist(), known, strict=True)]
    if column.dtype != object:
        return values
    return [value.item() if isinstance(value, np.generic) else value for value in values]
