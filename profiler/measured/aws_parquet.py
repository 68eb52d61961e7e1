"""The folder of Parquet tables that AWS's Neuron Explorer exports (profile schema 7)."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from msgspec.structs import replace

from neuronscope.profiler.analysis.tables import records_of
from neuronscope.profiler.measured.aws_summary import aws_record, number_in
from neuronscope.profiler.measured.timeline import measured_trace
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.errors import FileError
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import ENGINES, LANES, Trace
from neuronscope.traces.store import MAX_ROWS, read_parquet
from neuronscope.traces.units import NS_PER_S

SCHEMA_VERSION = 7
_ENGINES = {"pe": "tensor", "tensormatrix": "tensor", "act": "scalar", "dve": "vector", "pool": "gpsimd"} | {
    name: name for name in (*ENGINES, "dma")
}
_SPAN = ("start_ts", "end_ts")
_COUNTS = ("raw_flops", "adjusted_flops", "flops_transpose", "hbm_read_bytes", "hbm_write_bytes")
_NO_LAYER = "(no layer)"


def table_files(folder: Path, table: str) -> list[Path]:
    return sorted(path for path in folder.glob(f"{table}*.parquet") if re.fullmatch(rf"{table}(_\d+)?", path.stem))


def _read(folder: Path, table: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """A table without data is absent, and so is an optional column."""
    paths = table_files(folder, table)
    if sum(pq.read_metadata(path).num_rows for path in paths) > MAX_ROWS:
        raise FileError(
            f"{folder} has over {MAX_ROWS:,} rows in {table}. Profile a shorter run, or export summary-json."
        )
    parts = [read_parquet(path, str(path), columns).to_pandas() for path in paths]
    whole = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
    return whole.reindex(columns=list(columns)) if columns else whole


def _lanes(engines: pd.Series) -> pd.Series:
    return engines.map(
        {name: _ENGINES.get(str(name).lower().removesuffix("engine").strip(" _")) for name in engines.unique()}
    )


def _work(folder: Path) -> pd.DataFrame:
    """Spans with their `layer` and `lane`, from the finest table that the export has."""
    layers = _read(folder, "FrameworkInstruction", (*_SPAN, "raw_framework_id", "framework_name", *_COUNTS))
    work = _read(folder, "Instruction", (*_SPAN, "engine", "layer", "raw_framework_id", *_COUNTS))
    active = _read(folder, "ActiveTime", (*_SPAN, "engine")).assign(lane=lambda table: _lanes(table["engine"]))
    if len(work):
        names = (
            layers.dropna(subset="raw_framework_id")
            .drop_duplicates("raw_framework_id")
            .set_index("raw_framework_id")["framework_name"]
        )
        layer = work["raw_framework_id"].map(names.to_dict()).astype(object).fillna(work["layer"].astype(object))
        work = work.assign(lane=_lanes(work["engine"]), layer=layer)
    elif len(layers):
        work = layers.assign(lane="kernels", layer=layers["framework_name"])
    else:
        work = active[active["lane"] != "dma"]
    transfers = _read(folder, "DmaPacketAggregated", _SPAN)
    transfers = (transfers if len(transfers) else active[active["lane"] == "dma"]).assign(lane="dma", layer="(DMA)")
    collectives = (
        _read(folder, "CcOp", (*_SPAN, "operation")).rename(columns={"operation": "layer"}).assign(lane="link")
    )
    spans = pd.concat([part for part in (work, transfers, collectives) if len(part)] or [work], ignore_index=True)
    spans = spans.reindex(columns=[*_SPAN, "lane", "layer", *_COUNTS]).dropna(subset=["lane", *_SPAN])
    return spans.assign(layer=spans["layer"].astype(object).fillna("").replace("", _NO_LAYER))


def _merged(spans: pd.DataFrame) -> pd.DataFrame:
    """A layer's instructions on one engine overlap, or follow one another."""
    spans = spans.sort_values(["row", "start_ns"], kind="stable")
    reached_ns = spans.groupby("row")["end_ns"].cummax().groupby(spans["row"]).shift()
    runs = spans.groupby((~(spans["start_ns"] <= reached_ns)).cumsum())
    return runs.agg({"row": "first", "lane": "first", "start_ns": "min", "end_ns": "max"}).reset_index(drop=True)


def _row(layer: str, lane: str, kernel: int, counts: dict[str, Any]) -> Row:
    """A layer is named as in `Layer[1]/function[2]/aten.add`."""
    *path, op = re.sub(r"\[(\d+)\]", r".\1", layer).split("/")
    if path and not op.startswith(("aten", "xla")):
        path, op = [*path, op], "(layer)"
    known = {name: int(value) for name, value in counts.items() if value is not None}
    flops = known["raw_flops"] - known.get("flops_transpose", 0) if "raw_flops" in known else None
    moved = [known[name] for name in ("hbm_read_bytes", "hbm_write_bytes") if name in known]
    is_movement = lane in ("dma", "link")
    return {
        "op": re.sub(r"^aten(::|__|\.)(\w+).*", r"aten.\2", op),
        "module": ".".join(path),
        "kernel": kernel,
        "limiter": None if lane == "kernels" else lane,
        "flops": flops,
        "tensor_flops": flops if lane == "tensor" else None,
        # The adjusted count is in BF16 equivalents, which one roof fits whatever the type.
        "engine_flops": 0 if is_movement else known.get("adjusted_flops", flops) if lane == "tensor" else None,
        "hbm_bytes": sum(moved) if moved else None,
        **(
            {}
            if is_movement
            else {"engine": "tensor", "engine_dtype": "bf16"}
            if lane == "tensor"
            else {"engine": lane}
        ),
    }


def read_aws_parquet(folder: Path, device: Device | None) -> Trace:
    metrics: dict[str, Any] = {}
    for table in "Metadata", "Summary":
        metrics |= {
            name: value
            for row in records_of(_read(folder, table).head(1))
            for name, value in row.items()
            if value is not None
        }
    version = str(metrics.get("profile_schema_version", SCHEMA_VERSION))
    if int(version.lstrip("v").partition(".")[0]) > SCHEMA_VERSION:
        raise FileError(
            f"{folder} has profile schema {version}, and this reads up to {SCHEMA_VERSION}. Export summary-json "
            f"instead."
        )
    work = _work(folder)
    work[list(_SPAN)] = work[list(_SPAN)].astype(np.int64)
    work = work[work["end_ts"] >= work["start_ts"]]
    spanned_ns = int(work["end_ts"].max() - work["start_ts"].min()) if len(work) else 0
    total_s = max(number_in(metrics, "total_time") or 0, spanned_ns / NS_PER_S)
    record, whole = aws_record(metrics | {"total_time": total_s}, folder.resolve().name, device)
    if work.empty:
        return measured_trace(record, [whole], None)
    work = work.sort_values("start_ts", kind="stable")
    work = work.assign(kernel=work.groupby("layer", sort=False).ngroup()).sort_values("kernel", kind="stable")
    groups = work.astype(dict.fromkeys(_COUNTS, float)).groupby(["layer", "lane", "kernel"], sort=False)
    totals = groups[list(_COUNTS)].sum(min_count=1)
    rows = [
        _row(str(layer), lane, int(kernel), counts)
        for (layer, lane, kernel), counts in zip(totals.index, records_of(totals), strict=True)
    ]
    edges = {f"{edge}_ns": work[f"{edge}_ts"] - work["start_ts"].min() for edge in ("start", "end")}
    spans = _merged(pd.DataFrame({"row": groups.ngroup(), "lane": work["lane"], **edges}))
    note = Note("A row is one layer on one engine. Shared time goes to Tensor first, and to DMA and links last.")
    return measured_trace(replace(record, notes=(*record.notes, note)), rows, spans, LANES[:-1])
