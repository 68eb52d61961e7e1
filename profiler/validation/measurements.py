"""Read a CSV of measured times, as spreadsheets save it."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import charset_normalizer

from neuronscope.traces.errors import FileError, InputError
from neuronscope.traces.units import MIB

REFERENCE = Path(__file__).resolve().parent / "reference"
FITTED_ROWS = (REFERENCE / "silicon.csv", REFERENCE / "few-cores.csv", REFERENCE / "kernels.csv")
GPU_ROWS = REFERENCE / "gpus.csv"
GPU_COLLECTIVES = REFERENCE / "gpu_collectives.csv"
SINGLE_POINTS = REFERENCE / "single_points.csv"
TRAINING_ROWS = REFERENCE / "training.csv"
CREDIT = (
    "Measured and published by AWS in aws-neuron/aws-neuron-sdk (commit 81ce03a, CC BY-SA 4.0) and "
    "aws-neuron/neuronx-distributed-inference, by the authors of zhang677/AccelOpt, and by NVIDIA in "
    "ai-dynamo/aiconfigurator and NVIDIA/DeepLearningExamples (all Apache-2.0)."
)
MAX_FILE_BYTES = 4 * MIB
METRICS = ("latency", "interval", "device")
COUNTERS = {
    "hbm_mb": "HBM traffic",
    "core_read_mb": "HBM reads",
    "core_write_mb": "HBM writes",
    "vector_ms": "Vector busy time",
    "scalar_ms": "Scalar busy time",
}
"""These optional columns hold what a profiler counted on one core. A megabyte is a million bytes."""
_ENCODINGS = ("utf_8", "utf_16", "cp1252")
"""Excel writes these for "CSV UTF-8", for "Unicode text", and for plain "CSV" on a Western system."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Measurement:
    """One row of a file of measured times."""

    file: Path
    line: int
    family: str
    args: str
    """These are the arguments of `run` that describe what was measured."""
    metric: str
    measured_ms: float
    counters: dict[str, float] = field(default_factory=dict)
    """These are the row's values in the columns of `COUNTERS`."""

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def _column_name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


def _column_names(row: list[str]) -> list[str]:
    return [_column_name(cell) for cell in row]


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _is_comment(cells: list[str]) -> bool:
    """A spreadsheet's error, such as #N/A or #DIV/0!, starts as a comment does, but its row must not be dropped."""
    return cells[0].startswith("#") and not re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", cells[0].strip())


def _read_to_header(rows: Iterator[list[str]]) -> list[str] | None:
    """Skip any title rows, and return the header's column names, or None if no row is a header."""
    for row in rows:
        names = _column_names(row)
        if "args" in names and "measured_ms" in names:
            return names
    return None


def _records(path: Path, text: str) -> dict[int, dict[str, str]]:
    """Return the rows under the header, by line number. The separator is whichever one reveals a header."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        header = _read_to_header(reader)
        if header is not None:
            break
    else:
        raise InputError(
            f"{path} has no header row with the columns args and measured_ms. Add one; family and metric are optional."
        )
    if any(header.count(name) > 1 for name in ("args", "measured_ms", "metric")):
        raise InputError(f"{path} has two columns of one name. Keep one each of args, measured_ms and metric.")
    records = {}
    for row in reader:
        if not _is_blank(row[len(header) :]):
            raise InputError(
                f"{path}, line {reader.line_num} has more cells than the header. Quote a cell that holds '{delimiter}'."
            )
        if _is_blank(row) or _is_comment(row) or _column_names(row) == header:
            continue
        records[reader.line_num] = {name: cell.strip() for name, cell in zip(header, row, strict=False)}
    return records


def _evident_decimal_mark(cell: str) -> str | None:
    """Return the decimal mark of one number, or None if it has none or, like 1,234, may be read in two ways."""
    marks: list[str] = re.findall(r"[.,]", cell)
    has_both_kinds = len(set(marks)) == 2
    may_mark_thousands = re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell) is not None
    if has_both_kinds or (len(marks) == 1 and not may_mark_thousands):
        return marks[-1]
    return None


def _decimal_mark(path: Path, cells: dict[int, str]) -> str:
    """Return the decimal mark of a column. If any value has a comma, the values together must settle its meaning."""
    marks = {mark for mark in map(_evident_decimal_mark, cells.values()) if mark is not None}
    if len(marks) == 1:
        return marks.pop()
    lines_with_commas = [line for line, cell in cells.items() if "," in cell]
    if lines_with_commas:
        line = lines_with_commas[0]
        raise InputError(
            f"{path}, line {line}: it is not clear whether the comma in {cells[line]} marks decimals or thousands. "
            "Write every time with a decimal point and no other separator."
        )
    return "."


def _number(cell: str, decimal_mark: str) -> float:
    """Return the number in a cell, or NaN if it holds none."""
    whole, _, fraction = cell.partition(decimal_mark)
    if re.fullmatch(r"\d{1,3}([.,]\d{3})+", whole):
        whole = re.sub(r"[.,]", "", whole)
    try:
        return float(f"{whole}.{fraction}" if fraction else whole)
    except ValueError:
        return math.nan


def _bare_number(cell: str) -> str:
    """Remove the unit, and the spaces or apostrophes that group thousands. Full-width digits become plain ones."""
    return re.sub(r"[\s'\u2019]|ms$", "", unicodedata.normalize("NFKC", cell))


def _read_text(path: Path) -> str:
    """Read a file in one of the encodings that spreadsheets write."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > MAX_FILE_BYTES:
        raise FileError(f"{path} is over the limit of {MAX_FILE_BYTES // MIB} MiB. Split it.")
    # With no threshold, any encoding that decodes the file is a match. Valid UTF-8 is never anything else.
    matches = charset_normalizer.from_bytes(data, cp_isolation=list(_ENCODINGS), threshold=math.inf)
    if not matches or data.startswith(b"PK"):  # A workbook is a ZIP file, which starts with these bytes.
        raise FileError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save the sheet as CSV UTF-8.")
    return str(min(matches, key=lambda match: _ENCODINGS.index(match.encoding)))


def _check_row(row: Measurement, record: dict[str, str]) -> None:
    if not row.args:
        raise InputError(f"{row.place} has no args. Give the model and its options, or remove the row.")
    if not 0 < row.measured_ms < math.inf:
        raise InputError(f"{row.place}: measured_ms is '{record.get('measured_ms', '')}'. Give a time in milliseconds.")
    if row.metric not in METRICS:
        raise InputError(f"{row.place}: the metric is '{record['metric']}'. Choose from: {', '.join(METRICS)}.")


def _counters_of(path: Path, line: int, record: dict[str, str], decimal_mark: str) -> dict[str, float]:
    """Read a row's counters. Its traffic is the sum of its reads and writes, if it has no column of its own."""
    counters = {name: _number(_bare_number(record[name]), decimal_mark) for name in COUNTERS if record.get(name)}
    for name, value in counters.items():
        if not 0 < value < math.inf:
            raise InputError(f"{path}, line {line}: {name} is '{record[name]}'. Give a positive number, or nothing.")
    if "core_read_mb" in counters and "core_write_mb" in counters:
        counters.setdefault("hbm_mb", counters["core_read_mb"] + counters["core_write_mb"])
    return counters


def read_measurements(path: Path) -> list[Measurement]:
    """Read and check every row of a CSV file with the columns args and measured_ms."""
    try:
        records = _records(path, _read_text(path))
    except csv.Error as error:
        raise FileError(f"{path} is not a CSV file ({error}). Save the sheet as CSV.") from error
    if not records:
        raise InputError(f"{path} has no rows under its header. Add one for each measurement.")
    times = {line: _bare_number(record.get("measured_ms", "")) for line, record in records.items()}
    decimal_mark = _decimal_mark(path, times)
    rows = []
    for line, record in records.items():
        row = Measurement(
            file=path,
            line=line,
            family=(record.get("family") or "all").lower(),
            args=record.get("args", ""),
            metric=(record.get("metric") or "latency").lower(),
            measured_ms=_number(times[line], decimal_mark),
            counters=_counters_of(path, line, record, decimal_mark),
        )
        _check_row(row, record)
        rows.append(row)
    return rows
