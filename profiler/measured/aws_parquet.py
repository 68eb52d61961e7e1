"""Read the folder of Parquet tables that AWS's Neuron Explorer exports (profile schema 7)."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from neuronscope.profiler.analysis.records import records_of
from neuronscope.profiler.measured.aws_summary import aws_record, number_in
from neuronscope.profiler.measured.timeline import measured_trace
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.errors import DamageError, FileError
from neuronscope.traces.files import as_damage
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import ENGINES, LANES, Trace
from neuronscope.traces.store import MAX_ROWS, PARQUET_ERRORS, read_parquet
from neuronscope.traces.units import NS_PER_S

SCHEMA_VERSION = 7
_LANE_BY_ENGINE = {
    "pe": "tensor",
    "tensormatrix": "tensor",
    "act": "scalar",
    "dve": "vector",
    "pool": "gpsimd",
    "dma": "dma",
    **{engine: engine for engine in ENGINES},
}
_TIME_COLUMNS = ["start_ts", "end_ts"]
_COUNT_COLUMNS = ["raw_flops", "adjusted_flops", "flops_transpose", "hbm_read_bytes", "hbm_write_bytes"]
_MAX_NUMBER = 2**62
_MAX_SUM = 2**63
"""A trace keeps its counts in 64-bit columns."""
_NO_LAYER = "(no layer)"


def table_files(folder: Path, table: str) -> list[Path]:
    """Return the files of a table, which may be split as in `Instruction_0.parquet`."""
    return sorted(path for path in folder.glob(f"{table}*.parquet") if re.fullmatch(rf"{table}(_\d+)?", path.stem))


def read_aws_parquet(folder: Path, device: Device | None) -> Trace:
    """Return a trace with a row for each layer on each engine, or with one row if the export has no timeline."""
    metrics = _read_metrics(folder)
    _check_schema_version(folder, metrics)
    work = _read_work(folder)
    spanned_ns = 0 if work.empty else int(work["end_ts"].max() - work["start_ts"].min())
    metrics["total_time"] = max(number_in(metrics, "total_time") or 0, spanned_ns / NS_PER_S)
    record, whole_graph_row = aws_record(metrics, folder.resolve().name, device)
    if work.empty:
        return measured_trace(record, [whole_graph_row], None)
    rows, spans = _rows_and_spans(work)
    note = Note("A row is one layer on one engine. Shared time goes to Tensor first, and to DMA and links last.")
    return measured_trace(replace(record, notes=(*record.notes, note)), rows, spans, LANES[:-1])


def _read_table(folder: Path, table: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """Read a table. The export leaves out a table without data, and optional columns, so those come back empty."""
    paths = table_files(folder, table)
    with as_damage(*PARQUET_ERRORS):
        row_count = sum(pq.read_metadata(path).num_rows for path in paths)
    if row_count > MAX_ROWS:
        raise FileError(
            f"{folder} has over {MAX_ROWS:,} rows in {table}. Profile a shorter run, or export summary-json."
        )
    parts = [_read_part(path, columns) for path in paths]
    whole = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
    return whole.reindex(columns=list(columns)) if columns else whole


def _read_part(path: Path, columns: Sequence[str] | None) -> pd.DataFrame:
    """Read one file of a table, and check that its columns hold what their names promise."""
    with as_damage(*PARQUET_ERRORS):
        table = read_parquet(path, str(path), columns).replace_schema_metadata()
        table.validate(full=True)  # Reading alone does not check that text is UTF-8.
    for field in table.schema if columns else ():
        if pa.types.is_nested(field.type):
            raise DamageError(f"{field.name} in {path.name} holds lists or records")
    with as_damage(*PARQUET_ERRORS):
        part = table.to_pandas()
    for name in (*_TIME_COLUMNS, *_COUNT_COLUMNS):
        if columns and name in part:
            part[name] = _checked_numbers(part[name], f"{name} in {path.name}")
    return part


def _checked_numbers(column: pd.Series, name: str) -> pd.Series:
    """Return a column of times or counts as numbers. It may have gaps."""
    with as_damage(ValueError, TypeError):
        numbers = pd.to_numeric(column)
    if (numbers.astype(float).abs() >= _MAX_NUMBER).any():
        raise DamageError(f"{name} holds a number that is out of range")
    return numbers


def _read_metrics(folder: Path) -> dict[str, Any]:
    metrics = {}
    for table in ("Metadata", "Summary"):
        first_rows = records_of(_read_table(folder, table).head(1))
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


def _read_work(folder: Path) -> pd.DataFrame:
    """Return every span of the engines, of DMA and of collectives, each with its `layer`, `lane` and counts."""
    active = _read_table(folder, "ActiveTime", [*_TIME_COLUMNS, "engine"])
    active = active.assign(lane=_lanes_of(active["engine"]))
    engine_work = _read_engine_work(folder, active)
    parts = [part for part in (engine_work, _read_transfers(folder, active), _read_collectives(folder)) if len(part)]
    work = pd.concat(parts or [engine_work], ignore_index=True)
    work = work.reindex(columns=[*_TIME_COLUMNS, "lane", "layer", *_COUNT_COLUMNS])
    work = work.dropna(subset=["lane", *_TIME_COLUMNS])
    work = work.assign(layer=work["layer"].astype(object).fillna("").replace("", _NO_LAYER))
    work[_TIME_COLUMNS] = work[_TIME_COLUMNS].astype(np.int64)
    return work[work["end_ts"] >= work["start_ts"]]


def _read_engine_work(folder: Path, active: pd.DataFrame) -> pd.DataFrame:
    """Return the engines' spans from the finest table that the export has: instructions, layers or active times."""
    layers = _read_table(
        folder, "FrameworkInstruction", [*_TIME_COLUMNS, "raw_framework_id", "framework_name", *_COUNT_COLUMNS]
    )
    instructions = _read_table(
        folder, "Instruction", [*_TIME_COLUMNS, "engine", "layer", "raw_framework_id", *_COUNT_COLUMNS]
    )
    if len(instructions):
        return instructions.assign(lane=_lanes_of(instructions["engine"]), layer=_layer_names(instructions, layers))
    if len(layers):
        return layers.assign(lane="kernels", layer=layers["framework_name"])
    return active[active["lane"] != "dma"]


def _layer_names(instructions: pd.DataFrame, layers: pd.DataFrame) -> pd.Series:
    """Return the framework's name for each instruction's layer, or the instruction's own where there is none."""
    distinct_layers = layers.dropna(subset="raw_framework_id").drop_duplicates("raw_framework_id")
    names_by_id = distinct_layers.set_index("raw_framework_id")["framework_name"].to_dict()
    framework_names = instructions["raw_framework_id"].map(names_by_id).astype(object)
    return framework_names.fillna(instructions["layer"].astype(object))


def _read_transfers(folder: Path, active: pd.DataFrame) -> pd.DataFrame:
    transfers = _read_table(folder, "DmaPacketAggregated", _TIME_COLUMNS)
    if transfers.empty:
        transfers = active[active["lane"] == "dma"]
    return transfers.assign(lane="dma", layer="(DMA)")


def _read_collectives(folder: Path) -> pd.DataFrame:
    collectives = _read_table(folder, "CcOp", [*_TIME_COLUMNS, "operation"])
    return collectives.rename(columns={"operation": "layer"}).assign(lane="link")


def _lanes_of(engines: pd.Series) -> pd.Series:
    lanes = {}
    for engine in engines.unique():
        bare_name = str(engine).lower().removesuffix("engine").strip(" _")
        lanes[engine] = _LANE_BY_ENGINE.get(bare_name)
    return engines.map(lanes)


def _rows_and_spans(work: pd.DataFrame) -> tuple[list[Row], pd.DataFrame]:
    """Return a row for each layer on each lane, and their spans. Each layer is a kernel, numbered in order of start."""
    work = work.sort_values("start_ts", kind="stable")
    work = work.assign(kernel=work.groupby("layer", sort=False).ngroup())
    work = work.sort_values("kernel", kind="stable")
    groups = work.astype(dict.fromkeys(_COUNT_COLUMNS, float)).groupby(["layer", "lane", "kernel"], sort=False)
    totals = groups[_COUNT_COLUMNS].sum(min_count=1)
    if totals.abs().sum(axis="columns").max() >= _MAX_SUM:
        raise DamageError("a layer's counts are out of range")
    rows = [
        _row(str(layer), lane, int(kernel), counts)
        for (layer, lane, kernel), counts in zip(totals.index, records_of(totals), strict=True)
    ]
    first_ns = work["start_ts"].min()
    spans = pd.DataFrame(
        {
            "row": groups.ngroup(),
            "lane": work["lane"],
            "start_ns": work["start_ts"] - first_ns,
            "end_ns": work["end_ts"] - first_ns,
        }
    )
    return rows, _merge_touching_spans(spans)


def _merge_touching_spans(spans: pd.DataFrame) -> pd.DataFrame:
    """Join the spans of a row that overlap or follow one another, as a layer's instructions on one engine do."""
    spans = spans.sort_values(["row", "start_ns"], kind="stable")
    # A row's first span has no earlier end, so it never continues another.
    earlier_end_ns = spans.groupby("row")["end_ns"].cummax().groupby(spans["row"]).shift()
    continues_earlier = spans["start_ns"] <= earlier_end_ns
    runs = spans.groupby((~continues_earlier).cumsum())
    return runs.agg({"row": "first", "lane": "first", "start_ns": "min", "end_ns": "max"}).reset_index(drop=True)


def _row(layer: str, lane: str, kernel: int, counts: dict[str, Any]) -> Row:
    module, op = _module_and_op(layer)
    known = {name: int(value) for name, value in counts.items() if value is not None}
    flops = known["raw_flops"] - known.get("flops_transpose", 0) if "raw_flops" in known else None
    traffic_bytes = [known[name] for name in ("hbm_read_bytes", "hbm_write_bytes") if name in known]
    row: Row = {
        "op": op,
        "module": module,
        "kernel": kernel,
        "limiter": None if lane == "kernels" else lane,
        "flops": flops,
        "hbm_bytes": sum(traffic_bytes) if traffic_bytes else None,
    }
    if lane == "tensor":
        # The adjusted count is in BF16 equivalents, so the BF16 roof fits it whatever the dtype.
        engine_flops = known.get("adjusted_flops", flops)
        row.update(engine="tensor", engine_dtype="bf16", tensor_flops=flops, engine_flops=engine_flops)
    elif lane in ("dma", "link"):
        row.update(tensor_flops=None, engine_flops=0)
    else:
        row.update(engine=lane, tensor_flops=None, engine_flops=None)
    return row


def _module_and_op(layer: str) -> tuple[str, str]:
    """Split a layer's name, such as `Layer[1]/function[2]/aten.add`, into `Layer.1.function.2` and `aten.add`."""
    *path, last = re.sub(r"\[(\d+)\]", r".\1", layer).split("/")
    if path and not last.startswith(("aten", "xla")):
        return ".".join([*path, last]), "(layer)"
    return ".".join(path), re.sub(r"^aten(::|__|\.)(\w+).*", r"aten.\2", last)
