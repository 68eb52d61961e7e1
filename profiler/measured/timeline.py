"""Build a trace's tables from measured operators and the spans in which they ran."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec.structs import replace

from neuronscope.profiler.analysis.utilization import busy_until_ns
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.runtime.emulator.record import describe_hardware
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.schema import OVERHEAD_ROW, TABLES, Hardware, Manifest, ProgramRecord, Trace, make_table
from neuronscope.traces.settings.dtypes import SIZE_BYTES

_ROW_DEFAULTS = {"program": 0, "stage": 0, "ranks": 1, "module": "", "modelled": True}
_ACTIVITY_BY_LANE = {"dma": "copy", "link": "transfer"}


def measured_trace(
    record: ProgramRecord,
    rows: list[Row],
    spans: pd.DataFrame | None,
    priority: Sequence[str] = (),
    *,
    repeats: np.ndarray | None = None,
) -> Trace:
    """Return the trace of one measured execution.

    `spans` has the columns `row`, `lane`, `start_ns` and `end_ns`. Without it, `rows` holds one row, which gets all
    the time. Where spans overlap, the time goes to the lane that comes first in `priority`. With `repeats`, `rows`
    lists like rows once, `repeats` gives each row's position in that list, and each row is a kernel of its own.
    """
    ops = make_table("ops", [_ROW_DEFAULTS | row for row in rows])
    if repeats is not None:
        ops = _with_columns(ops.take(repeats), kernel=np.arange(len(repeats)))
    whole = {"start_ns": 0, "duration_ns": record.device_ns}
    if spans is None:
        ops = make_table("ops", [_ROW_DEFAULTS | rows[0] | whole | {"time_ns": record.device_ns}])
        intervals = make_table("intervals", [])
    else:
        times = _times_of_rows(spans, len(ops), priority)
        # A last row takes the gaps, in which no lane was busy.
        gaps = {"op": OVERHEAD_ROW, "limiter": "overhead", "kernel": int(ops["kernel"].to_numpy().max()) + 1}
        gaps["time_ns"] = record.device_ns - int(times["time_ns"].sum())
        ops = pa.concat_tables([_with_columns(ops, **times), make_table("ops", [_ROW_DEFAULTS | gaps | whole])])
        intervals = _intervals_table(spans)
    tables = {
        "ops": _with_columns(ops, row=np.arange(len(ops))),
        "intervals": intervals,
        "buffers": make_table("buffers", []),
        "executions": make_table("executions", [{"program": 0}]),
    }
    return Trace(Manifest(origin="measured", programs=(record,)), tables)


def _with_columns(table: pa.Table, **columns: np.ndarray) -> pa.Table:
    for name, values in columns.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(values, pa.int64()))
    return table


def _times_of_rows(spans: pd.DataFrame, row_count: int, priority: Sequence[str]) -> dict[str, np.ndarray]:
    """Return each row's own time, its start, and its duration up to its last end. A row with no span gets zeros."""
    spans_by_row = spans.groupby("row")
    starts_ns = spans_by_row["start_ns"].min()
    ends_ns = spans_by_row["end_ns"].max()
    columns = {"time_ns": _exclusive_ns(spans, priority), "start_ns": starts_ns, "duration_ns": ends_ns - starts_ns}
    return {name: column.reindex(range(row_count), fill_value=0).to_numpy() for name, column in columns.items()}


def _exclusive_ns(spans: pd.DataFrame, priority: Sequence[str]) -> pd.Series:
    """Return each row's own time, so that no instant is counted twice.

    Each instant goes to the first lane in `priority` that is busy, and there to the span that started first.
    """
    parts = []
    for position, lane in enumerate(priority):
        lane_spans = spans[spans["lane"] == lane].sort_values("start_ns", kind="stable")
        # Each span is trimmed to the part that no earlier span of its lane covers.
        ends_ns = np.maximum.accumulate(lane_spans["end_ns"].to_numpy())
        previous_ends_ns = np.concatenate(([0], ends_ns))[:-1]
        starts_ns = np.maximum(lane_spans["start_ns"].to_numpy(), previous_ends_ns)

        preferred_spans = spans[spans["lane"].isin(priority[:position])]
        hidden_ns = busy_until_ns(preferred_spans, ends_ns) - busy_until_ns(preferred_spans, starts_ns)
        own_ns = ends_ns - starts_ns - hidden_ns.round().astype(np.int64)
        parts.append(pd.Series(own_ns, index=lane_spans["row"], dtype=np.int64))
    return pd.concat(parts).groupby(level=0).sum()


def _intervals_table(spans: pd.DataFrame) -> pa.Table:
    busy = spans[spans["end_ns"] > spans["start_ns"]]
    activity = busy["lane"].map(_ACTIVITY_BY_LANE).fillna("compute")
    busy = busy.assign(program=0, stage=0, microbatch=0, activity=activity, size_bytes=None)
    return pa.Table.from_pandas(busy, TABLES["intervals"], preserve_index=False).replace_schema_metadata()


def measured_hardware(device: Device | None, name: str) -> Hardware:
    """Describe the device's peaks, if they are known, without the price and constants that only an estimate uses."""
    if device is None:
        return Hardware(instance=name)
    return replace(
        describe_hardware(device, set(SIZE_BYTES)),
        instance=name,
        cores=None,
        usd_per_hour=None,
        price_date=None,
        price_kind=None,
        constants={},
    )
