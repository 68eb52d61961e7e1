"""What must hold in a stored trace, beyond its types. A file that breaks it is damaged."""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from neuronscope.traces.notes import encode_note
from neuronscope.traces.schema import COUNT_COLUMNS, ENGINES, LANES, ProgramRecord, Trace

MAX_FIGURE = 2**62
_MAY_BE_NULL = {*COUNT_COLUMNS, "source", "shapes", "dtype", "limiter", "engine", "engine_dtype", "host_reason"}
_CHOICES = {"lane": LANES, "limiter": (*LANES, "overhead"), "engine": ENGINES, "space": ("hbm", "sbuf")}


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _check_figures(value: Any, name: str) -> None:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else ((name, item) for item in value):
            # A tensor's values and a cosine may be negative, and a type's limit or an error may be huge.
            if key not in ("debugging", "error"):
                _check_figures(item, key)
    elif isinstance(value, int | float):
        _require(value == 0 or 1e-30 < value < 1e30, f"its {name} is {value}")


def _check_record(record: ProgramRecord, ops: pa.Table) -> None:
    _require(len(ops) and np.array_equal(ops["row"], np.arange(len(ops))), "its operators are not numbered in order")
    _require(pc.sum(ops["time_ns"]).as_py() == record.device_ns, "its operators' times do not add up")
    _require(
        min(record.ranks, record.stages, record.replicas) > 0 and record.latency_ns < MAX_FIGURE,
        "a count is out of range",
    )
    if record.measured is None:
        hardware = record.hardware
        _require(record.options is not None and record.workload is not None, "its settings are missing")
        rates = hardware.bandwidth_bytes_per_s, hardware.chip_bandwidth_bytes_per_s, hardware.memory_bytes
        _require(
            all((*rates, hardware.memory_stacks, hardware.lnc, hardware.peak_flops_per_s["tensor"])),
            "its hardware is incomplete",
        )
        _require(not ops["limiter"].null_count, "an operator has no limiter")
        _require(
            not record.workload or record.workload.phase != "decode" or record.workload.context,
            "its context is missing",
        )
    _require(all(item.latency_s for item in record.findings or () if item.change), "a finding has no latency")
    _require(all(all(peaks.values()) for peaks in record.hardware.peak_flops_per_s.values()), "a peak is 0")


def check_trace(trace: Trace) -> None:
    manifest = trace.manifest
    _check_figures(msgspec.to_builtins(manifest, enc_hook=encode_note), "manifest")
    for name, table in trace.tables.items():
        for column, values in zip(table.column_names, table.columns, strict=True):
            is_optional = column in _MAY_BE_NULL or (name, column) == ("intervals", "size_bytes")
            _require(is_optional or not values.null_count, f"the column {column} of {name} has gaps")
            if column in _CHOICES:
                _require(set(values.unique().to_pylist()) <= {*_CHOICES[column], None}, f"it has an unknown {column}")
            elif values.type == pa.int64():
                low, high = (edge.as_py() or 0 for edge in pc.min_max(values).values())
                limit = len(manifest.programs) if column == "program" and len(values) else MAX_FIGURE
                _require(low >= 0 and high < limit, f"the column {column} of {name} is out of range")
        if "end_ns" in table.column_names:
            _require(
                pc.all(pc.less(table["start_ns"], table["end_ns"]), min_count=0).as_py(),
                f"one of its {name} ends before it starts",
            )
    ops, intervals = trace.tables["ops"].select(["row", "time_ns", "limiter"]), trace.tables["intervals"]
    for record, rows in zip(manifest.programs, trace.rows_by_program["ops"], strict=True):
        _require((record.measured is None) == (manifest.origin == "emulated"), "its origin contradicts its content")
        _check_record(record, ops.take(rows))
    counts = np.array([len(rows) for rows in trace.rows_by_program["ops"]], dtype=int)
    _require(
        (intervals["row"].to_numpy() < counts[intervals["program"].to_numpy()]).all(), "an interval has no operator"
    )
