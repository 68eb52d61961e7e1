"""Read a CSV of measured times, as spreadsheets save it."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from neuronscope.profiler.measured.spreadsheet import bare_number, decimal_mark, find_sheet, number, read_text
from neuronscope.traces.errors import InputError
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


def _records(path: Path) -> dict[int, dict[str, str]]:
    """Return the rows under the header, by line number."""
    sheet = find_sheet(path, read_text(path, MAX_FILE_BYTES), lambda names: {"args", "measured_ms"} <= set(names))
    if sheet is None:
        raise InputError(
            f"{path} has no header row with the columns args and measured_ms. Add one; family and metric are optional."
        )
    if any(sheet.header.count(name) > 1 for name in ("args", "measured_ms", "metric")):
        raise InputError(f"{path} has two columns of one name. Keep one each of args, measured_ms and metric.")
    return dict(sheet.rows)


def _bare_number(cell: str) -> str:
    return bare_number(cell).removesuffix("ms")


def _check_row(row: Measurement, record: dict[str, str]) -> None:
    if not row.args:
        raise InputError(f"{row.place} has no args. Give the model and its options, or remove the row.")
    if not 0 < row.measured_ms < math.inf:
        raise InputError(f"{row.place}: measured_ms is '{record.get('measured_ms', '')}'. Give a time in milliseconds.")
    if row.metric not in METRICS:
        raise InputError(f"{row.place}: the metric is '{record['metric']}'. Choose from: {', '.join(METRICS)}.")


def _counters_of(path: Path, line: int, record: dict[str, str], mark: str) -> dict[str, float]:
    """Read a row's counters. Its traffic is the sum of its reads and writes, if it has no column of its own."""
    counters = {name: number(_bare_number(record[name]), mark) for name in COUNTERS if record.get(name)}
    for name, value in counters.items():
        if not 0 < value < math.inf:
            raise InputError(f"{path}, line {line}: {name} is '{record[name]}'. Give a positive number, or nothing.")
    if "core_read_mb" in counters and "core_write_mb" in counters:
        counters.setdefault("hbm_mb", counters["core_read_mb"] + counters["core_write_mb"])
    return counters


def read_measurements(path: Path) -> list[Measurement]:
    """Read and check every row of a CSV file with the columns args and measured_ms."""
    records = _records(path)
    if not records:
        raise InputError(f"{path} has no rows under its header. Add one for each measurement.")
    times = {line: _bare_number(record.get("measured_ms", "")) for line, record in records.items()}
    mark = decimal_mark(path, times.items())
    rows = []
    for line, record in records.items():
        row = Measurement(
            file=path,
            line=line,
            family=(record.get("family") or "all").lower(),
            args=record.get("args", ""),
            metric=(record.get("metric") or "latency").lower(),
            measured_ms=number(times[line], mark),
            counters=_counters_of(path, line, record, mark),
        )
        _check_row(row, record)
        rows.append(row)
    return rows
