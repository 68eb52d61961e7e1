"""What must hold in a stored trace, beyond its types. A file that breaks it is damaged."""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from neuronscope.traces.errors import DamageError
from neuronscope.traces.notes import encode_note
from neuronscope.traces.schema import (
    COUNT_COLUMNS,
    ENGINES,
    INFERRED_COLUMNS,
    LANES,
    OPTIONAL_TEXT_COLUMNS,
    STEP_PARTS,
    ProgramRecord,
    Trace,
)

MAX_FIGURE = 2**62
_MAY_BE_NULL = {*COUNT_COLUMNS, *OPTIONAL_TEXT_COLUMNS, *INFERRED_COLUMNS}
_CHOICES = {
    "lane": LANES,
    "limiter": (*LANES, "overhead"),
    "engine": ENGINES,
    "space": ("hbm", "sbuf"),
    "step_part": STEP_PARTS,
    "inferred_bound": ("memory", "compute"),
}
_UNBOUNDED_FIELDS = ("debugging", "error")
"""In these fields, a tensor's values and a cosine may be negative, and a type's limit or an error may be huge."""


def check_trace(trace: Trace) -> None:
    """Raise `DamageError` if a trace holds something that no run or measurement could have written."""
    manifest = trace.manifest
    _check_figures(msgspec.to_builtins(manifest, enc_hook=encode_note), "manifest")
    for name, table in trace.tables.items():
        _check_table(name, table, len(manifest.programs))
    _require(manifest.programs, "it has no program")

    ops = trace.tables["ops"].select(["row", "stage", "time_ns", "limiter"])
    op_rows = trace.rows_by_program["ops"]
    for record, rows in zip(manifest.programs, op_rows, strict=True):
        is_emulated = record.measured is None
        _require(is_emulated == (manifest.origin == "emulated"), "its origin contradicts its content")
        _check_record(record, ops.take(rows))

    intervals = trace.tables["intervals"]
    op_counts = np.array([len(rows) for rows in op_rows], dtype=int)
    has_operator = intervals["row"].to_numpy() < op_counts[intervals["program"].to_numpy()]
    _require(has_operator.all(), "an interval has no operator")
    _check_loops(trace)


def _check_loops(trace: Trace) -> None:
    calls = len(trace.tables["executions"])
    for loop in trace.manifest.loops:
        _require(trace.manifest.origin == "emulated", "a measurement has a loop")
        _require(loop.to_first_token and max(loop.to_first_token + loop.later) < calls, "a loop lacks its calls")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise DamageError(problem)


def _check_figures(value: Any, name: str) -> None:
    """Check that every number within a field of the manifest is zero, or positive and of a plausible size."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in _UNBOUNDED_FIELDS:
                _check_figures(item, key)
    elif isinstance(value, list | tuple):
        for item in value:
            _check_figures(item, name)
    elif isinstance(value, int | float):
        _require(value == 0 or 1e-30 < value < 1e30, f"its {name} is {value}")


def _check_table(name: str, table: pa.Table, programs: int) -> None:
    for column, values in zip(table.column_names, table.columns, strict=True):
        is_optional = column in _MAY_BE_NULL or (name, column) == ("intervals", "size_bytes")
        _require(is_optional or not values.null_count, f"the column {column} of {name} has gaps")
        if column in _CHOICES:
            found = set(values.unique().to_pylist())
            _require(found <= {*_CHOICES[column], None}, f"it has an unknown {column}")
        elif values.type == pa.int64() and len(values) > values.null_count:
            extremes = pc.min_max(values).as_py()
            limit = programs if column == "program" else MAX_FIGURE
            _require(extremes["min"] >= 0 and extremes["max"] < limit, f"the column {column} of {name} is out of range")
    if "end_ns" in table.column_names:
        starts_first = pc.less(table["start_ns"], table["end_ns"])
        _require(pc.all(starts_first, min_count=0).as_py(), f"one of its {name} ends before it starts")


def _check_record(record: ProgramRecord, ops: pa.Table) -> None:
    is_numbered = len(ops) > 0 and np.array_equal(ops["row"], np.arange(len(ops)))
    _require(is_numbered, "its operators are not numbered in order")
    _require(pc.max(ops["stage"]).as_py() < record.stages, "an operator has no stage")
    # A pipeline's stages work at once, so only each stage's own time is within the device's.
    stage_times_ns = ops.group_by("stage").aggregate([("time_ns", "sum")])["time_ns_sum"].to_pylist()
    _require(max(stage_times_ns) <= record.device_ns <= sum(stage_times_ns), "its operators' times do not add up")
    _require(record.form is None or 0 <= record.form.shared_weights <= 1, "a program shares more weights than it has")
    has_cores = min(record.ranks, record.stages, record.replicas) > 0
    _require(has_cores and record.latency_ns < MAX_FIGURE, "a count is out of range")
    if record.measured is None:
        _check_emulated_record(record, ops)
    for finding in record.findings or ():
        if finding.change:
            _require(finding.latency_s, "a finding has no latency")
        if finding.job:
            _require(finding.job.time_s and finding.job.replicas, "a finding has no time for the job")
    for peaks in record.hardware.peak_flops_per_s.values():
        _require(all(peaks.values()), "a peak is 0")


def _check_emulated_record(record: ProgramRecord, ops: pa.Table) -> None:
    """Check the figures that a measurement may leave unknown, but the emulator always gives."""
    hardware = record.hardware
    workload = record.workload
    if record.options is None or workload is None:
        raise DamageError("its settings are missing")
    figures = (
        hardware.bandwidth_bytes_per_s,
        hardware.chip_bandwidth_bytes_per_s,
        hardware.memory_bytes,
        hardware.memory_stacks,
        hardware.lnc,
        hardware.peak_flops_per_s.get("tensor"),
    )
    _require(all(figures), "its hardware is incomplete")
    _require(not ops["limiter"].null_count, "an operator has no limiter")
    if workload.phase == "decode":
        _require(workload.context, "its context is missing")
