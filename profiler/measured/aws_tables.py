"""Read and check the tables of a Parquet export from AWS's Neuron Explorer."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from neuronscope.traces.errors import DamageError, FileError
from neuronscope.traces.files import as_damage
from neuronscope.traces.store import MAX_ROWS, PARQUET_ERRORS, read_parquet

_MAX_NUMBER = 2**62
_TIME = re.compile(r"\w+_ts")
_COUNT = re.compile(r"\w*(flops|bytes)\w*")


def table_files(folder: Path, table: str) -> list[Path]:
    """Return the files of a table, which may be split as in `Instruction_0.parquet`."""
    return sorted(path for path in folder.glob(f"{table}*.parquet") if re.fullmatch(rf"{table}(_\d+)?", path.stem))


def read_table(folder: Path, table: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """Read a table. The export leaves out a table without data, and optional columns, so those come back empty."""
    paths = table_files(folder, table)
    with as_damage(*PARQUET_ERRORS):
        row_count = sum(pq.read_metadata(path).num_rows for path in paths)
    if row_count > MAX_ROWS:
        raise FileError(
            f"{folder} has over {MAX_ROWS:,} rows in {table}. Profile a shorter run, or export summary-json."
        )
    parts = [_read_part(path, columns) for path in paths]
    whole = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
    return whole.reindex(columns=list(columns)) if columns else whole


def _read_part(path: Path, columns: Sequence[str] | None) -> pd.DataFrame:
    """Read one file of a table, and check that its columns hold what their names promise."""
    with as_damage(*PARQUET_ERRORS):
        table = read_parquet(path, str(path), columns).replace_schema_metadata()
        table.validate(full=True)  # Reading alone does not check that text is UTF-8.
    for field in table.schema if columns else ():
        if pa.types.is_nested(field.type):
            raise DamageError(f"{field.name} in {path.name} holds lists or records")
    with as_damage(*PARQUET_ERRORS):
        part = table.to_pandas()
    for name in part.columns if columns else ():
        if _TIME.fullmatch(name):
            part[name] = _checked_numbers(part[name], f"{name} in {path.name}")
        elif _COUNT.fullmatch(name):
            counts = _checked_numbers(part[name], f"{name} in {path.name}").astype(float)
            part[name] = counts.where(counts >= 0)
    return part


def _checked_numbers(column: pd.Series, name: str) -> pd.Series:
    """Return a column of times or counts as numbers. It may have gaps."""
    with as_damage(ValueError, TypeError):
        numbers = pd.to_numeric(column)
    if (numbers.astype(float).abs() >= _MAX_NUMBER).any():
        raise DamageError(f"{name} holds a number that is out of range")
    return numbers
