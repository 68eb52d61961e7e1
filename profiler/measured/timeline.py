"""From operators and the spans in which they ran, to a trace's tables."""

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


def _exclusive_ns(spans: pd.DataFrame, priority: Sequence[str]) -> pd.Series:
    """Each instant goes to the first lane in `priority` that is busy, and there to the span that started first."""
    parts = []
    for rank, lane in enumerate(priority):
        own = spans[spans["lane"] == lane].sort_values("start_ns", kind="stable")
        ends = np.maximum.accumulate(own["end_ns"].to_numpy())
        starts = np.maximum(own["start_ns"].to_numpy(), np.concatenate(([0], ends))[:-1])
        above = spans[spans["lane"].isin(priority[:rank])]
        hidden = (busy_until_ns(above, ends) - busy_until_ns(above, starts)).round().astype(np.int64)
        parts.append(pd.Series(ends - starts - hidden, index=own["row"], dtype=np.int64))
    return pd.concat(parts).groupby(level=0).sum()


def measured_trace(
    record: ProgramRecord, rows: list[Row], spans: pd.DataFrame | None, priority: Sequence[str] = ()
) -> Trace:
    """`spans` has a `row`, `lane`, `start_ns` and `end_ns`. Without them, the one row has all the time."""
    intervals = make_table("intervals", [])
    times = {"time_ns": [record.device_ns], "start_ns": [0], "duration_ns": [record.device_ns]}
    if spans is not None:
        groups = spans.groupby("row")
        starts_ns, ends_ns = groups["start_ns"].min(), groups["end_ns"].max()
        own = {"time_ns": _exclusive_ns(spans, priority), "start_ns": starts_ns, "duration_ns": ends_ns - starts_ns}
        times = {name: column.reindex(range(len(rows)), fill_value=0).tolist() for name, column in own.items()}
        gaps_ns = record.device_ns - sum(times["time_ns"])
        for name, value in ("time_ns", gaps_ns), ("start_ns", 0), ("duration_ns", record.device_ns):
            times[name].append(value)
        rows = [*rows, {"op": OVERHEAD_ROW, "limiter": "overhead", "kernel": max(row["kernel"] for row in rows) + 1}]
        busy = spans[spans["end_ns"] > spans["start_ns"]]
        activity = busy["lane"].map({"dma": "copy", "link": "transfer"}).fillna("compute")
        busy = busy.assign(program=0, stage=0, microbatch=0, activity=activity, size_bytes=None)
        intervals = pa.Table.from_pandas(busy, TABLES["intervals"], preserve_index=False).replace_schema_metadata()
    shared = {"program": 0, "stage": 0, "ranks": 1, "module": "", "modelled": True}
    ops = make_table(
        "ops", [shared | row | {"row": at} | {name: times[name][at] for name in times} for at, row in enumerate(rows)]
    )
    tables = {
        "ops": ops,
        "intervals": intervals,
        "buffers": make_table("buffers", []),
        "executions": make_table("executions", [{"program": 0}]),
    }
    return Trace(Manifest(origin="measured", programs=(record,)), tables)


def measured_hardware(device: Device | None, name: str) -> Hardware:
    if device is None:
        return Hardware(instance=name)
    return replace(
        describe_hardware(device, set(SIZE_BYTES)),
        instance=name,
        cores=None,
        usd_per_hour=None,
        price_date=None,
        constants={},
    )
