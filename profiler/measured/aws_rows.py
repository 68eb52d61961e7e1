"""Turn the instructions and transfers of an AWS export into a row for each layer on each engine."""

import re
from typing import Any

import numpy as np
import pandas as pd

from neuronscope.profiler.analysis.records import records_of
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.traces.errors import DamageError

DMA_LAYER = "(DMA)"
WORK_COUNTS = ["flops", "bf16_flops", "hbm_bytes"]
_MAX_SUM = 2**63
"""A trace keeps its counts in 64-bit columns."""


def rows_and_spans(work: pd.DataFrame, bytes_by_layer: pd.Series) -> tuple[list[Row], pd.DataFrame]:
    """Return a row for each layer on each lane, and their spans. Each layer is a kernel, numbered in order of start.

    One engine fetches what another computes on, so a layer's traffic all goes to the row that leads it: that of the
    Tensor engine, or else its first.
    """
    work = work.sort_values("start_ns", kind="stable")
    work = work.assign(kernel=work.groupby("layer", sort=False).ngroup())
    work = work.sort_values("kernel", kind="stable")
    groups = work.groupby(["layer", "lane", "kernel"], sort=False)
    totals = groups[["flops", "bf16_flops"]].sum(min_count=1).reset_index()
    leaders = (totals["lane"] == "tensor").groupby(totals["kernel"]).transform("idxmax")
    layer_bytes = totals["layer"].map(bytes_by_layer).astype(float)
    totals["hbm_bytes"] = layer_bytes.where(layer_bytes.isna() | (leaders == totals.index), 0)
    if totals[WORK_COUNTS].sum().max() >= _MAX_SUM:
        raise DamageError("a layer's counts are out of range")
    spans = work[["lane", "start_ns", "end_ns"]].assign(row=groups.ngroup())
    return [_row(counts) for counts in records_of(totals)], merge_touching_spans(spans)


def merge_touching_spans(spans: pd.DataFrame) -> pd.DataFrame:
    """Join the spans of a row that overlap or follow one another, as a layer's instructions on one engine do."""
    spans = spans.sort_values(["row", "start_ns"], kind="stable")
    # A row's first span has no earlier end, so it never continues another.
    earlier_end_ns = spans.groupby("row")["end_ns"].cummax().groupby(spans["row"]).shift()
    continues_earlier = spans["start_ns"] <= earlier_end_ns
    runs = spans.groupby((~continues_earlier).cumsum())
    return runs.agg({"row": "first", "lane": "first", "start_ns": "min", "end_ns": "max"}).reset_index(drop=True)


def within_active_times(spans: pd.DataFrame, active: pd.DataFrame) -> pd.DataFrame:
    """Cut each span down to the times at which the profiler calls its lane active, which leave out every wait.

    A lane that has no active times keeps its spans whole.
    """
    parts = [spans[~spans["lane"].isin(active["lane"])]]
    for lane, lane_active in active.groupby("lane"):
        windows = merge_touching_spans(lane_active.assign(row=0))
        starts_ns, ends_ns = windows["start_ns"].to_numpy(), windows["end_ns"].to_numpy()
        own = spans[spans["lane"] == lane]
        # A span is repeated once for each of the windows that it overlaps, which are consecutive.
        first_window = np.searchsorted(ends_ns, own["start_ns"], side="right")
        overlaps = np.maximum(np.searchsorted(starts_ns, own["end_ns"], side="left") - first_window, 0)
        pieces = own.assign(window=first_window).loc[own.index.repeat(overlaps)]
        window = pieces.pop("window").to_numpy() + pieces.groupby(level=0).cumcount().to_numpy()
        pieces["start_ns"] = np.maximum(pieces["start_ns"], starts_ns[window])
        pieces["end_ns"] = np.minimum(pieces["end_ns"], ends_ns[window])
        parts.append(pieces)
    return pd.concat(parts, ignore_index=True).sort_values(["row", "start_ns"], kind="stable", ignore_index=True)


def _row(totals: dict[str, Any]) -> Row:
    module, op = _module_and_op(str(totals["layer"]))
    lane = totals["lane"]
    flops, bf16_flops, hbm_bytes = (None if totals[name] is None else round(totals[name]) for name in WORK_COUNTS)
    row: Row = {
        "op": op,
        "module": module,
        "kernel": totals["kernel"],
        "limiter": None if lane == "kernels" else lane,
        "flops": flops,
        "hbm_bytes": hbm_bytes,
    }
    if lane == "tensor":
        # With BF16 equivalents, the BF16 roof fits whatever the type.
        row.update(engine="tensor", engine_dtype="bf16", tensor_flops=flops, engine_flops=bf16_flops)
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
