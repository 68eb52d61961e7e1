"""Read recorded requests: a CSV file with a time and two lengths, or Mooncake's JSON lines."""

import io
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from neuronscope.profiler.measured.spreadsheet import (
    bare_number,
    column_name,
    decimal_mark,
    evident_decimal_marks,
    find_sheet,
    number,
    read_text,
    unclear_mark,
)
from neuronscope.profiler.planning.clock_times import DAY_S, clock_times_s
from neuronscope.profiler.planning.load import Load
from neuronscope.profiler.planning.request_columns import Columns, find_columns, names_requests
from neuronscope.traces.errors import InputError
from neuronscope.traces.units import MIB

MAX_FILE_BYTES = 32 * MIB
MAX_TOKENS = 10**9
MAX_SPAN_DAYS = 366
_MOONCAKE = Columns("timestamp", "input_length", "output_length", unit_s=None)
_USUAL_NAMES = "a time and two lengths, such as time_s, prompt_tokens and output_tokens"
_UNIX_TIMES_S = (1e9, 4e9)
"""These are the years 2001 to 2096, so the size of such a time tells its unit."""
_SPREADSHEET_DAYS = (40_000, 55_000)
"""A spreadsheet stores the dates of the years 2009 to 2050 as these numbers."""


@dataclass
class _Cells:
    """The text of each request's cells, by line."""

    columns: Columns
    marks_in_doubt: str
    """In a time such as 1,234 these may mark either decimals or thousands."""
    times: dict[int, str] = field(default_factory=dict)
    prompts: dict[int, str] = field(default_factory=dict)
    outputs: dict[int, str] = field(default_factory=dict)
    blocks: list[tuple[int, ...]] = field(default_factory=list)

    def fill(self, path: Path, rows: Iterable[tuple[int, dict[str, str]]]) -> "_Cells":
        for line, row in rows:
            for name in (self.columns.time, self.columns.prompt, self.columns.output):
                if not row.get(name):
                    raise InputError(f"{path}, line {line} has no {name}. Fill it in, or remove the row.")
            time = row[self.columns.time]
            if self.columns.time != "date" and row.get("date") and re.match(r"\d\d?:", time):
                time = f"{row['date']} {time}"
            self.times[line] = time
            self.prompts[line] = bare_number(row[self.columns.prompt])
            self.outputs[line] = bare_number(row[self.columns.output])
            self.blocks.append(_block_ids(path, line, row.get("hash_ids")))
        return self


def _block_ids(path: Path, line: int, cell: str | None) -> tuple[int, ...]:
    if not cell:
        return ()
    try:
        return msgspec.json.decode(cell.replace("'", '"'), type=tuple[int, ...], strict=False)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}, line {line}: hash_ids must be a list of whole numbers, such as [0, 1].") from error


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each line's values as text, like the cells of a CSV file."""
    for line, content in enumerate(io.StringIO(text, newline=None), start=1):
        if not content.strip() or content.startswith(("#", "//")):
            continue
        try:
            row = msgspec.json.decode(content, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: {error}. Write one JSON object on each line.") from error
        yield line, {column_name(name): "" if value is None else str(value) for name, value in row.items()}


def _json_cells(path: Path, text: str) -> _Cells:
    line, first = next(_json_rows(path, text), (1, dict[str, str]()))
    if not names_requests(list(first)):
        raise InputError(f"{path}, line {line} is not a request. Give it {_USUAL_NAMES}.")
    columns = find_columns(path, list(first))
    if columns == _MOONCAKE:
        columns = columns._replace(unit_s=1e-3)
    return _Cells(columns, marks_in_doubt=",").fill(path, _json_rows(path, text))


def _csv_cells(path: Path, text: str) -> _Cells:
    sheet = find_sheet(path, text, names_requests)
    if sheet is None:
        raise InputError(f"{path} has no header row that names {_USUAL_NAMES}. Add one, or rename the columns.")
    columns = find_columns(path, sheet.header)
    if columns == _MOONCAKE and "hash_ids" in sheet.header:
        columns = columns._replace(unit_s=1e-3)
    # Where semicolons separate the cells, a point often groups thousands.
    return _Cells(columns, marks_in_doubt=",." if sheet.delimiter == ";" else ",").fill(path, sheet.rows)


def _lengths(path: Path, name: str, cells: dict[int, str]) -> np.ndarray:
    """Read a column of lengths. They are whole, so 1,234 and 1.234 are thousands unless the column has decimals."""
    marks = evident_decimal_marks(cells.values())
    if not marks and all(cell.endswith(".000") for cell in cells.values()):
        raise unclear_mark(path, *next(iter(cells.items())))
    mark = min(marks, default="no mark")
    lengths = []
    for line, cell in cells.items():
        length = number(cell, mark)
        if not (0 <= length <= MAX_TOKENS and length.is_integer()):
            raise InputError(
                f"{path}, line {line}: {name} is '{cell[:40]}'. Give a whole number of tokens, from 0 to a billion."
            )
        lengths.append(int(length))
    return np.array(lengths)


def _unit_s(path: Path, cells: _Cells, times: np.ndarray) -> float:
    """Return the unit of a column of numbers. If its name gives none, it is seconds unless there is cause for doubt."""
    name = cells.columns.time
    if cells.columns.unit_s and name != "timestamp":
        return cells.columns.unit_s
    for unit_s in (1.0, 1e-3, 1e-6, 1e-9):
        if _UNIX_TIMES_S[0] <= times[0] * unit_s <= _UNIX_TIMES_S[1]:
            return unit_s
    if cells.columns.unit_s:
        return cells.columns.unit_s
    are_whole = bool((times % 1 == 0).all())
    if cells.columns == _MOONCAKE and are_whole:
        raise InputError(
            f"{path} has Mooncake's columns, whose times are in milliseconds, but may hold seconds. "
            "Rename timestamp to timestamp_ms or timestamp_s."
        )
    if not are_whole and _SPREADSHEET_DAYS[0] < times.min() and times.max() < _SPREADSHEET_DAYS[1]:
        line, cell = next(iter(cells.times.items()))
        raise InputError(
            f"{path}, line {line}: {cell} may be seconds, or a spreadsheet's number for a date. "
            f"Rename {name} to time_s or time_days."
        )
    return 1.0


def _times_s(path: Path, cells: _Cells) -> np.ndarray:
    if ":" in next(iter(cells.times.values())):
        return clock_times_s(path, cells.times)
    texts = {line: bare_number(cell) for line, cell in cells.times.items()}
    # A length such as 1,234 shows what groups thousands. Doubling its last group makes that evident.
    lengths = [item for column in (cells.prompts, cells.outputs) for item in column.items()]
    grouped = [(line, cell + cell[-4:]) for line, cell in lengths if re.fullmatch(r"[1-9]\d*[.,](?!000)\d{3}", cell)]
    evidence = [] if evident_decimal_marks(texts.values()) else grouped[:1]
    mark = decimal_mark(path, [*texts.items(), *evidence], cells.marks_in_doubt)
    times = []
    for line, text in texts.items():
        time = number(text, mark)
        if not (math.isfinite(time) and abs(time) < 1e20):
            raise InputError(
                f"{path}, line {line}: {cells.columns.time} is '{cells.times[line][:40]}'. Give every time as a "
                "number, or every one as a date and a clock time."
            )
        if re.fullmatch(r"\d[.,]?\d{0,6}E\+(09|1\d)", text):
            raise InputError(
                f"{path}, line {line}: a spreadsheet has rounded the time to {text}. Format the column as a number "
                "with all its digits, and save it again."
            )
        times.append(time)
    values = np.array(times)
    times_s: np.ndarray = (values - values.min()) * _unit_s(path, cells, values)
    return times_s


def read_requests(path: Path) -> Load:
    """Read a file of requests, and put them in order of arrival, with the first at time zero.

    No row is dropped. A length of zero counts as one token, since a server reads and gives at least that. If every
    output is zero, the requests are for a model that does not generate.
    """
    text = read_text(path, MAX_FILE_BYTES)
    is_json = re.search(r'^[ \[]*\{\s*"', text[:4096], flags=re.MULTILINE)
    cells = _json_cells(path, text) if is_json else _csv_cells(path, text)
    if not cells.times:
        raise InputError(f"{path} has no rows under its header. Add one for each request.")
    prompts = np.maximum(_lengths(path, cells.columns.prompt, cells.prompts), 1)
    outputs = _lengths(path, cells.columns.output, cells.outputs)
    if outputs.any():
        outputs = np.maximum(outputs, 1)
    times_s = _times_s(path, cells)
    if np.ptp(times_s) > MAX_SPAN_DAYS * DAY_S:
        line = list(cells.times)[np.abs(times_s - np.median(times_s)).argmax()]
        raise InputError(
            f"{path}, line {line}: the time '{cells.times[line]}' is over a year from another. Correct it, or put the "
            "unit in the column's name, as in time_ms."
        )
    load = Load(
        prompt_tokens=prompts,
        output_tokens=outputs,
        arrival_s=times_s - times_s.min(),
        prefix_blocks=cells.blocks if any(cells.blocks) else None,
    )
    return load.select(np.argsort(times_s, kind="stable"))
