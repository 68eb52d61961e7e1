"""The operator table, with each operator's place on the roofline."""

import numpy as np
import pandas as pd

from neuronscope.profiler.analysis.modules import fold_modules
from neuronscope.traces.schema import ENGINES, OVERHEAD_ROW, WHOLE_GRAPH_ROW, ProgramRecord
from neuronscope.traces.units import NS_PER_S

PUBLIC_COLUMNS = [
    *("program", "op", "module", "source", "kernel", "stage", "ranks", "shapes", "dtype"),
    *("model_flops", "flops", "min_bytes", "hbm_bytes", "intensity", "ridge", "bound", "limiter"),
    *("start_s", "duration_s", "time_s"),
]
CAUSES = ("compute", "memory", "communication", "overhead")
UNCLASSIFIED = "unclassified"
"""The cause of measured time about which the file says too little."""
_CAUSE_OF_LIMITER = dict.fromkeys(ENGINES, "compute") | {
    "dma": "memory",
    "link": "communication",
    "host": "overhead",
    "overhead": "overhead",
}


def operator_table(ops: pd.DataFrame, program: ProgramRecord) -> pd.DataFrame:
    """One program's stored rows, with what follows from them."""
    hardware = program.hardware
    # PyTorch's profiler counts no traffic, so there the least that an operator must move stands in.
    traffic = ops["min_bytes" if program.measured and program.measured.tool == "pytorch" else "hbm_bytes"]
    flops, traffic_bytes = (
        column.astype(float).groupby(ops["kernel"]).transform("sum") for column in (ops["engine_flops"], traffic)
    )
    peaks = {
        f"{engine} {dtype}": peak for engine, own in hardware.peak_flops_per_s.items() for dtype, peak in own.items()
    }
    ridge = (ops["engine"] + " " + ops["engine_dtype"]).map(peaks).astype(float) / (
        hardware.bandwidth_bytes_per_s or np.nan
    )
    is_known = ops["engine_flops"].notna() & ops["modelled"] & (ops["op"] != OVERHEAD_ROW)
    intensity = (flops / traffic_bytes).where((traffic_bytes > 0) & is_known)
    if program.measured:
        is_known &= ops["engine"].isna() | (ridge.notna() & intensity.notna())
    bound = pd.Series(np.where(ridge.isna() | (intensity < ridge), "memory", "compute"), index=ops.index, dtype=object)
    bound[~is_known | (ops["limiter"] == "host")] = None
    bound[ops["limiter"] == "link"] = "communication"
    cause = ops["limiter"].map(_CAUSE_OF_LIMITER).astype(object).fillna(bound.where(ops["op"] != WHOLE_GRAPH_ROW))
    ops = ops.assign(
        folded=fold_modules(ops),
        program=program.name,
        intensity=intensity,
        ridge=ridge,
        bound=bound,
        cause=cause.fillna(UNCLASSIFIED),
        **{f"{name}_s": ops[f"{name}_ns"].astype(float) / NS_PER_S for name in ("start", "duration", "time")},
    )
    return ops.assign(group=ops.groupby(["op", "folded", "shapes", "bound"], dropna=False, sort=False).ngroup())


def operator_groups(ops: pd.DataFrame) -> pd.DataFrame:
    """Like operators in repeated layers as one row, slowest first, with the figures of its slowest member."""
    groups = ops.groupby("group")["time_s"]
    slowest = ops.assign(count=groups.transform("size"), total_s=groups.transform("sum")).loc[groups.idxmax()]
    slowest = slowest.assign(module=slowest["folded"].where(slowest["count"] > 1, slowest["module"]))
    return slowest.sort_values("total_s", ascending=False, kind="stable").reset_index(drop=True)
