"""Read a CSV of measured times, as spreadsheets save it."""

import csv
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

from neuronscope.traces.errors import FileError, InputError
from neuronscope.traces.units import MIB

REFERENCE = Path(__file__).resolve().parent / "reference"
REFERENCE_ROWS = REFERENCE / "silicon.csv"
SINGLE_POINTS = REFERENCE / "single_points.csv"
TRAINING_ROWS = REFERENCE / "training.csv"
CREDIT = "Measured and published by AWS in aws-neuron/aws-neuron-sdk (commit 81ce03a), CC BY-SA 4.0."
MAX_FILE_BYTES = 4 * MIB
METRICS = ("latency", "interval", "device")


@dataclass(frozen=True, slots=True, kw_only=True)
class Measurement:
    file: Path
    line: int
    family: str
    args: str
    metric: str
    measured_ms: float

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def _column_name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


def _records(path: Path, text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows under the header, with their line numbers. The separator is whichever one reveals a header."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        header = next(
            (names for row in reader if {"args", "measured_ms"} <= set(names := [*map(_column_name, row)])), None
        )
        if header is None:
            continue
        if any(header.count(name) > 1 for name in ("args", "measured_ms", "metric")):
            raise InputError(f"{path} has two columns of one name. Keep one each of args, measured_ms and metric.")
        for row in reader:
            if any(map(str.strip, row[len(header) :])):
                raise InputError(
                    f"{path}, line {reader.line_num} has more cells than the header. Quote a cell that holds "
                    f"'{delimiter}'."
                )
            if any(map(str.strip, row)) and [*map(_column_name, row)] != header and not row[0].startswith("#"):
                yield reader.line_num, {name: cell.strip() for name, cell in zip(header, row, strict=False)}
        return
    raise InputError(
        f"{path} has no header row with the columns args and measured_ms. Add one; family and metric are optional."
    )


def _decimal_mark(path: Path, cells: dict[int, str]) -> str:
    """1,234 may be either number. The column's other values must settle it."""
    marks = set()
    for cell in cells.values():
        found = re.findall(r"[.,]", cell)
        if len(set(found)) == 2 or (len(found) == 1 and not re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell)):
            marks.add(found[-1])
    doubtful = next(((line, cell) for line, cell in cells.items() if "," in cell), None)
    if doubtful and len(marks) != 1:
        raise InputError(
            f"{path}, line {doubtful[0]}: it is not clear whether the comma in {doubtful[1]} marks decimals or "
            "thousands. "
            "Write every time with a decimal point and no other separator."
        )
    return marks.pop() if marks else "."


def _milliseconds(cell: str, mark: str) -> float:
    whole, _, fraction = cell.partition(mark)
    if re.fullmatch(r"\d{1,3}([.,]\d{3})+", whole):
        whole = re.sub(r"[.,]", "", whole)
    try:
        return float(f"{whole}.{fraction}" if fraction else whole)
    except ValueError:
        return math.nan


def read_measurements(path: Path) -> list[Measurement]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > MAX_FILE_BYTES:
        raise FileError(f"{path} is over the limit of {MAX_FILE_BYTES // MIB} MiB. Split it.")
    text = charset_normalizer.from_bytes(data).best()
    if text is None or data.startswith(b"PK"):
        raise FileError(f"{path} is not a text file. Save the sheet as CSV.")
    try:
        records = dict(_records(path, str(text)))
    except csv.Error as error:
        raise FileError(f"{path} is not a CSV file ({error}). Save the sheet as CSV.") from error
    if not records:
        raise InputError(f"{path} has no rows under its header. Add one for each measurement.")
    cells = {line: re.sub(r"[\s'\u2019]|ms$", "", record.get("measured_ms", "")) for line, record in records.items()}
    mark = _decimal_mark(path, cells)
    rows = []
    for line, record in records.items():
        row = Measurement(
            file=path,
            line=line,
            family=(record.get("family") or "all").lower(),
            args=record.get("args", ""),
            metric=(record.get("metric") or "latency").lower(),
            measured_ms=_milliseconds(cells[line], mark),
        )
        if not row.args:
            raise InputError(f"{row.place} has no args. Give the model and its options, or remove the row.")
        if not 0 < row.measured_ms < math.inf:
            raise InputError(
                f"{row.place}: measured_ms is '{record.get('measured_ms', '')}'. Give a time in milliseconds."
            )
        if row.metric not in METRICS:
            raise InputError(f"{row.place}: the metric is '{record['metric']}'. Choose from: {', '.join(METRICS)}.")
        rows.append(row)
    return rows
