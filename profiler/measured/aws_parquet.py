"""Read the folder of Parquet tables that AWS's Neuron Explorer exports (profile schema 7)."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec.structs import replace

from neuronscope.profiler.analysis.aws_summary import METRIC_PREFIX_BY_LANE
from neuronscope.profiler.analysis.records import records_of
from neuronscope.profiler.measured import aws_work
from neuronscope.profiler.measured.aws_metrics import hbm_bytes, number_in
from neuronscope.profiler.measured.aws_rows import DMA_LAYER, merge_touching_spans, rows_and_spans, within_active_times
from neuronscope.profiler.measured.aws_summary import aws_record
from neuronscope.profiler.measured.aws_tables import read_table
from neuronscope.profiler.measured.timeline import measured_trace
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.errors import DamageError, FileError
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import LANES, Trace
from neuronscope.traces.units import NS_PER_S, format_share, plural

SCHEMA_VERSION = 7
_NOTABLE_UNTIED_SHARE = 0.1


def read_aws_parquet(folder: Path, device: Device | None) -> Trace:
    """Return a trace with a row for each layer on each engine, or with one row if the export has no timeline."""
    metrics = _read_metrics(folder)
    _check_schema_version(folder, metrics)
    active = aws_work.read_active_times(folder)
    layers = aws_work.read_layers(folder)
    instructions = aws_work.read_instructions(folder, layers)
    transfers = aws_work.read_transfers(folder)
    # The engines' spans come from the finest table that the export has.
    parts = [
        _first_with_rows(instructions, layers, active[active["lane"] != "dma"]),
        _first_with_rows(transfers, active[active["lane"] == "dma"].assign(layer=DMA_LAYER)),
        aws_work.read_collectives(folder),
    ]
    work = pd.concat([aws_work.as_work(part) for part in parts], ignore_index=True)
    metrics = _counted_metrics(instructions, layers, transfers) | metrics
    name = folder.resolve().name
    if work.empty:
        record, whole_graph_row = aws_record(metrics, name, device)
        return measured_trace(record, [whole_graph_row], None)

    first_ns = work["start_ns"].min()
    spanned_s = (int(work["end_ns"].max()) - int(first_ns)) / NS_PER_S
    metrics["total_time"] = max(number_in(metrics, "total_time") or 0, spanned_s)
    bytes_by_layer = _bytes_by_layer(work, aws_work.as_work(layers), hbm_bytes(metrics))
    rows, spans = rows_and_spans(_from_start(_busy_work(work, bytes_by_layer), first_ns), bytes_by_layer)
    active = _from_start(aws_work.as_work(active), first_ns)
    spans = within_active_times(spans, active[active["lane"] != "dma"])

    record, whole_graph_row = aws_record(_active_times(spans, active) | metrics, name, device)
    notes = (*record.notes, *_notes(instructions, bytes_by_layer, unplaced=sum(map(len, parts)) - len(work)))
    if spans.empty:
        return measured_trace(record, [whole_graph_row], None)
    return measured_trace(replace(record, notes=notes), rows, spans, LANES[:-1])


def _read_metrics(folder: Path) -> dict[str, Any]:
    metrics = {}
    for table in ("Metadata", "Summary"):
        first_rows = records_of(read_table(folder, table).head(1))
        if first_rows:
            metrics.update({name: value for name, value in first_rows[0].items() if value is not None})
    return metrics


def _check_schema_version(folder: Path, metrics: dict[str, Any]) -> None:
    version = str(metrics.get("profile_schema_version", SCHEMA_VERSION))
    major_version = re.match(r"\s*v?(\d{1,9})\b", version)
    if major_version is None:
        raise DamageError(f"its schema version is '{version[:40]}'")
    if int(major_version[1]) > SCHEMA_VERSION:
        raise FileError(
            f"{folder} has profile schema {version}, and this reads up to {SCHEMA_VERSION}. Export summary-json "
            "instead."
        )


def _first_with_rows(*tables: pd.DataFrame) -> pd.DataFrame:
    return next((table for table in tables if len(table)), tables[-1])


def _from_start(spans: pd.DataFrame, first_ns: int) -> pd.DataFrame:
    return spans.assign(start_ns=spans["start_ns"] - first_ns, end_ns=spans["end_ns"] - first_ns)


def _counted_metrics(instructions: pd.DataFrame, layers: pd.DataFrame, transfers: pd.DataFrame) -> dict[str, Any]:
    """Add up the metrics that stand in where the Summary table lacks its own."""
    metrics = {}
    # These tables all describe the same traffic, of which each may leave some out.
    for name in ("hbm_read_bytes", "hbm_write_bytes"):
        tables = [
            table for table in (instructions, layers, transfers) if table.filter(like="hbm_").notna().any(axis=None)
        ]
        if tables:
            metrics[name] = round(max(table[name].sum() for table in tables))
    tensor = instructions[instructions["lane"] == "tensor"]
    for prefix, whole, useful in ("", "raw_flops", "flops"), ("adjusted_", "adjusted_flops", "bf16_flops"):
        counted = tensor.dropna(subset=whole)
        if len(counted):
            metrics[f"{prefix}hardware_flops"] = round(counted[whole].sum())
            metrics[f"{prefix}transpose_flops"] = round((counted[whole] - counted[useful]).sum())
    return metrics


def _bytes_by_layer(work: pd.DataFrame, layers: pd.DataFrame, total_bytes: int | None) -> pd.Series:
    """Return each layer's HBM traffic, whichever engine started it. What no layer claims is put down to DMA."""
    of_instructions = work.groupby("layer")["hbm_bytes"].sum(min_count=1)
    of_layers = layers.groupby("layer")["hbm_bytes"].sum(min_count=1)
    by_layer = pd.concat([of_instructions, of_layers], axis="columns").max(axis="columns").dropna()
    if total_bytes is not None:
        by_layer[DMA_LAYER] = max(total_bytes - by_layer.sum(), 0)
    return by_layer


def _busy_work(work: pd.DataFrame, bytes_by_layer: pd.Series) -> pd.DataFrame:
    """Drop the waits, and the engines that have no lane. A layer that only moves data keeps a row without time."""
    busy = work[~work["is_wait"] & work["lane"].isin(LANES)]
    movers = bytes_by_layer.index[bytes_by_layer > 0].difference(busy["layer"].unique(), sort=False)
    starts_ns = work.groupby("layer")["start_ns"].min().reindex(movers, fill_value=work["start_ns"].min()).to_numpy()
    marks = pd.DataFrame({"layer": movers, "lane": "dma", "start_ns": starts_ns, "end_ns": starts_ns})
    return pd.concat([busy, marks], ignore_index=True) if len(marks) else busy


def _active_times(spans: pd.DataFrame, active: pd.DataFrame) -> dict[str, Any]:
    """Return each lane's busy time under AWS's name for it. The profiler's own spans win over the instructions'."""
    metrics = {}
    for table in (spans, active):
        merged = merge_touching_spans(table.assign(row=table["lane"]))
        busy_ns = (merged["end_ns"] - merged["start_ns"]).groupby(merged["lane"]).sum()
        for lane, prefix in METRIC_PREFIX_BY_LANE.items():
            if busy_ns.get(lane):
                metrics[f"{prefix}_active_time"] = int(busy_ns[lane]) / NS_PER_S
    return metrics


def _notes(instructions: pd.DataFrame, bytes_by_layer: pd.Series, *, unplaced: int) -> Iterator[Note]:
    yield Note(
        "A row is one layer on one engine, and the layer's traffic is all on its Tensor row, or its first. Shared time "
        "goes to Tensor first, and to DMA and links last. Waits and the Sync engine's time count as overhead."
    )
    untied_bytes, total_bytes = bytes_by_layer.get(DMA_LAYER, 0), bytes_by_layer.sum()
    if untied_bytes > _NOTABLE_UNTIED_SHARE * total_bytes:
        yield Note.warning(
            f"the file ties {format_share(untied_bytes / total_bytes)} of the traffic to no layer, so it is listed "
            "under (DMA). A layer's intensity may be lower than shown."
        )
    unknown = instructions.loc[instructions["lane"] == aws_work.UNKNOWN_ENGINE, "engine"].astype(object).fillna("none")
    if len(unknown):
        names = ", ".join(sorted(map(str, unknown.unique()))[:5])
        yield Note.warning(
            f"the time of {plural(len(unknown), 'instruction')} on unknown engines is left out: {names}."
        )
    if unplaced:
        yield Note.warning(f"{plural(unplaced, 'row')} without a proper start and end could not be placed in time.")
