"""Read a CSV of measured times, as spreadsheets save it."""

import math
import unicodedata
from dataclasses import dataclass, field
from functools import partial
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
SERVING_ROWS = REFERENCE / "serving.csv"
CREDIT = (
    "Measured and published by AWS in aws-neuron/aws-neuron-sdk (commit 81ce03a, CC BY-SA 4.0) and "
    "aws-neuron/neuronx-distributed-inference, by the authors of zhang677/AccelOpt, by Hugging Face in "
    "huggingface/optimum-neuron, and by NVIDIA in "
    "ai-dynamo/aiconfigurator and NVIDIA/DeepLearningExamples (all Apache-2.0)."
)
MAX_FILE_BYTES = 4 * MIB
METRICS = ("latency", "interval", "device")
_SERVING_METRICS = {"ttft_ms": "ttft", "tpot_ms": "tpot", "requests_per_s": "interval"}
"""These columns hold a service's means. A rate is compared as the time from one request's end to the next's."""
_FIGURES = ("measured_ms", *_SERVING_METRICS)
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
    """One measured time. A row of a file has one, or for a service, up to three."""

    file: Path
    line: int
    family: str
    args: str
    """These are the arguments of `run`, or of `plan` for a service, that describe what was measured."""
    metric: str
    measured_ms: float
    is_serving: bool = False
    counters: dict[str, float] = field(default_factory=dict)
    """These are the row's values in the columns of `COUNTERS`."""

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def _is_header(names: list[str]) -> bool:
    return "args" in names and any(name in names for name in _FIGURES)


def _records(path: Path) -> dict[int, dict[str, str]]:
    """Return the rows under the header, by line number."""
    sheet = find_sheet(path, read_text(path, MAX_FILE_BYTES), _is_header)
    if sheet is None:
        raise InputError(
            f"{path} has no header row with the columns args and measured_ms, or for a service, args and any of "
            f"{', '.join(_SERVING_METRICS)}. Add one; family and metric are optional."
        )
    for name in ("args", "metric", *_FIGURES):
        if sheet.header.count(name) > 1:
            raise InputError(f"{path} has two columns of one name. Keep one column of {name}.")
    return dict(sheet.rows)


def _bare_number(cell: str) -> str:
    return bare_number(cell).removesuffix("ms")


def _positive(place: str, record: dict[str, str], name: str, mark: str) -> float:
    value = number(_bare_number(record.get(name, "")), mark)
    if not 0 < value < math.inf:
        wanted = "a time in milliseconds" if name.endswith("_ms") else "a positive number, or nothing"
        raise InputError(f"{place}: {name} is '{record.get(name, '')}'. Give {wanted}.")
    return value


def _counters_of(place: str, record: dict[str, str], mark: str) -> dict[str, float]:
    """Read a row's counters. Its traffic is the sum of its reads and writes, if it has no column of its own."""
    counters = {name: _positive(place, record, name, mark) for name in COUNTERS if record.get(name)}
    if "core_read_mb" in counters and "core_write_mb" in counters:
        counters.setdefault("hbm_mb", counters["core_read_mb"] + counters["core_write_mb"])
    return counters


def _measurements_of(path: Path, line: int, record: dict[str, str], mark: str) -> list[Measurement]:
    """Return a measurement for each figure in a row."""
    place = f"{path}, line {line}"
    if not record.get("args"):
        raise InputError(f"{place} has no args. Give the model and its options, or remove the row.")
    family = unicodedata.normalize("NFKC", record.get("family") or "all").lower()
    make = partial(Measurement, file=path, line=line, args=record["args"])

    served = []
    for name, metric in _SERVING_METRICS.items():
        if record.get(name):
            value = _positive(place, record, name, mark)
            time_ms = 1e3 / value if name == "requests_per_s" else value
            served.append(make(family=f"{family} {metric}", metric=metric, measured_ms=time_ms, is_serving=True))
    if served and record.get("measured_ms"):
        raise InputError(f"{place} has both measured_ms and a service's figures. Give each a row of its own.")
    if served:
        return served
    if "measured_ms" not in record:
        raise InputError(f"{place} has no measured figure. Give one, or remove the row.")

    time_ms = _positive(place, record, "measured_ms", mark)
    metric = (record.get("metric") or "latency").lower()
    if metric not in METRICS:
        raise InputError(f"{place}: the metric is '{record['metric']}'. Choose from: {', '.join(METRICS)}.")
    return [make(family=family, metric=metric, measured_ms=time_ms, counters=_counters_of(place, record, mark))]


def read_measurements(path: Path) -> list[Measurement]:
    """Read and check every row of a CSV file with the column args, and measured_ms or a service's figures."""
    records = _records(path)
    if not records:
        raise InputError(f"{path} has no rows under its header. Add one for each measurement.")
    cells = [(line, _bare_number(record.get(name, ""))) for line, record in records.items() for name in _FIGURES]
    mark = decimal_mark(path, cells)
    return [row for line, record in records.items() for row in _measurements_of(path, line, record, mark)]
