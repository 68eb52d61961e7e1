"""The operator table, with each operator's place on the roofline."""

import numpy as np
import pandas as pd

from neuronscope.profiler.analysis.modules import fold_modules
from neuronscope.profiler.analysis.recorded_modules import fold_recorded_modules
from neuronscope.traces.schema import ENGINES, OVERHEAD_ROW, WHOLE_GRAPH_ROW, Hardware, ProgramRecord
from neuronscope.traces.units import NS_PER_S

PUBLIC_COLUMNS = [
    "program",
    "op",
    "module",
    "source",
    "kernel",
    "stage",
    "ranks",
    "shapes",
    "dtype",
    "model_flops",
    "flops",
    "min_bytes",
    "hbm_bytes",
    "intensity",
    "ridge",
    "bound",
    "limiter",
    "start_s",
    "duration_s",
    "time_s",
    "roof_flops",
    "fused_into",
    "step_part",
    "inferred_kind",
]
CAUSES = ("compute", "memory", "communication", "overhead")
UNCLASSIFIED = "unclassified"
"""Measured time has this cause where the file says too little about it."""
_CAUSE_OF_LIMITER = dict.fromkeys(ENGINES, "compute") | {
    "dma": "memory",
    "link": "communication",
    "host": "overhead",
    "overhead": "overhead",
}


def is_whole_graph(ops: pd.DataFrame) -> bool:
    """Say whether one row stands for the whole graph, as it does in a summary from AWS's profiler."""
    return bool((ops["op"] == WHOLE_GRAPH_ROW).any())


def with_bounds(ops: pd.DataFrame, program: ProgramRecord) -> pd.DataFrame:
    """Add to one program's stored rows their places on the roofline, their causes, and their times in seconds."""
    is_counted = ops["engine_flops"].notna() & ops["modelled"] & (ops["op"] != OVERHEAD_ROW)
    # PyTorch's profiler counts no traffic, so there the least that an operator must move stands in.
    roof_bytes = ops["min_bytes"] if program.is_from_pytorch else ops["hbm_bytes"]
    roof_flops = ops["engine_flops"].astype("Int64").where(ops["modelled"] & (ops["limiter"] != "host"))
    intensity = (roof_flops.astype(float) / roof_bytes.astype(float)).where(is_counted & (roof_bytes.astype(float) > 0))
    ridge = _ridge(ops, program.hardware)

    has_bound = is_counted
    if program.measured:  # An operator that does arithmetic needs both figures, and a measurement may lack either.
        has_bound = is_counted & (ops["engine"].isna() | (ridge.notna() & intensity.notna()))
    bound = _bound(ops, intensity, ridge, has_bound)

    return ops.assign(
        program=program.name,
        roof_flops=roof_flops,
        roof_bytes=roof_bytes,
        intensity=intensity,
        ridge=ridge,
        bound=bound,
        cause=_cause(ops, bound),
        start_s=ops["start_ns"].astype(float) / NS_PER_S,
        duration_s=ops["duration_ns"].astype(float) / NS_PER_S,
        time_s=ops["time_ns"].astype(float) / NS_PER_S,
    )


def with_groups(ops: pd.DataFrame, program: ProgramRecord) -> pd.DataFrame:
    """Add to rows that have their bounds the leader of each one's kernel, and its group of like operators."""
    fold = fold_recorded_modules if program.is_from_pytorch else fold_modules
    ops = ops.assign(folded=fold(ops), fused_into=None if program.measured else _fused_into(ops))
    like_operators = ops.groupby(
        ["op", "folded", "shapes", "bound", "fused_into", "step_part", "inferred_kind"], dropna=False, sort=False
    )
    return ops.assign(group=like_operators.ngroup())


def _fused_into(ops: pd.DataFrame) -> pd.Series:
    """Name the leader of each operator's kernel, except for that leader: its first matmul, or its first operator."""
    is_matmul = ops["engine"] == "tensor"
    leaders = is_matmul.groupby(ops["kernel"]).transform("idxmax")
    return leaders.map(ops["op"]).where(leaders != ops.index)


def _ridge(ops: pd.DataFrame, hardware: Hardware) -> pd.Series:
    """Return the FLOP/byte at which each operator's engine, in its type, would just keep up with memory."""
    peaks = {}
    for engine, peak_by_dtype in hardware.peak_flops_per_s.items():
        for dtype, peak in peak_by_dtype.items():
            peaks[f"{engine} {dtype}"] = peak
    peak_flops_per_s = (ops["engine"] + " " + ops["engine_dtype"]).map(peaks).astype(float)
    return peak_flops_per_s / (hardware.bandwidth_bytes_per_s or np.nan)


def _bound(ops: pd.DataFrame, intensity: pd.Series, ridge: pd.Series, has_bound: pd.Series) -> pd.Series:
    # An operator without a ridge only moves data.
    is_memory_bound = ridge.isna() | (intensity < ridge)
    bound = pd.Series(np.where(is_memory_bound, "memory", "compute"), index=ops.index, dtype=object)
    bound[~has_bound | (ops["limiter"] == "host")] = None
    is_inferred = ops["inferred_bound"].notna()
    bound[is_inferred] = ops.loc[is_inferred, "inferred_bound"]
    bound[ops["limiter"] == "link"] = "communication"
    return bound


def _cause(ops: pd.DataFrame, bound: pd.Series) -> pd.Series:
    """Return what each operator's time is put down to: its limiter, or its bound where the limiter is unknown."""
    by_limiter = ops["limiter"].map(_CAUSE_OF_LIMITER).astype(object)
    by_bound = bound.where(ops["op"] != WHOLE_GRAPH_ROW)
    return by_limiter.fillna(by_bound).fillna(UNCLASSIFIED)


def operator_groups(ops: pd.DataFrame) -> pd.DataFrame:
    """Merge like operators of repeated layers into one row, slowest first, with the figures of its slowest member."""
    times_s = ops.groupby("group")["time_s"]
    with_totals = ops.assign(count=times_s.transform("size"), total_s=times_s.transform("sum"))
    slowest = with_totals.loc[times_s.idxmax()]
    slowest = slowest.assign(module=slowest["folded"].where(slowest["count"] > 1, slowest["module"]))
    return slowest.sort_values("total_s", ascending=False, kind="stable").reset_index(drop=True)
