"""The operator table, with each operator's place on the roofline."""

import numpy as np
import pandas as pd

from neuronscope.profiler.analysis.modules import fold_modules
from neuronscope.traces.schema import OVERHEAD_ROW, ProgramRecord
from neuronscope.traces.units import NS_PER_S

PUBLIC_COLUMNS = [
    *("program", "op", "module", "source", "kernel", "stage", "ranks", "shapes", "dtype"),
    *("model_flops", "flops", "min_bytes", "hbm_bytes", "intensity", "ridge", "bound", "limiter"),
    *("start_s", "duration_s", "time_s"),
]
CAUSES = ("compute", "memory", "communication", "overhead")
_CAUSE_OF_LIMITER = {"dma": "memory", "link": "communication", "host": "overhead", "overhead": "overhead"}


def operator_table(ops: pd.DataFrame, program: ProgramRecord) -> pd.DataFrame:
    """One program's stored rows, with what follows from them."""
    hardware = program.hardware
    kernels = ops.groupby("kernel")
    flops, traffic_bytes = (kernels[column].transform("sum").astype(float) for column in ("engine_flops", "hbm_bytes"))
    peaks = [
        hardware.peak_flops_per_s.get(engine, {}).get(dtype, np.nan)
        for engine, dtype in zip(ops["engine"], ops["engine_dtype"], strict=True)
    ]
    ridge = pd.Series(peaks, index=ops.index, dtype=float) / hardware.bandwidth_bytes_per_s
    is_known = ops["modelled"] & (ops["op"] != OVERHEAD_ROW)
    intensity = (flops / traffic_bytes).where((traffic_bytes > 0) & is_known)
    bound = pd.Series(np.where(ridge.isna() | (intensity < ridge), "memory", "compute"), index=ops.index, dtype=object)
    bound[ops["limiter"] == "link"] = "communication"
    bound[~is_known | (ops["limiter"] == "host")] = None
    ops = ops.assign(
        folded=fold_modules(ops),
        program=program.name,
        intensity=intensity,
        ridge=ridge,
        bound=bound,
        cause=ops["limiter"].map(lambda limiter: _CAUSE_OF_LIMITER.get(limiter, "compute")),
        **{f"{name}_s": ops[f"{name}_ns"].astype(float) / NS_PER_S for name in ("start", "duration", "time")},
    )
    return ops.assign(group=ops.groupby(["op", "folded", "shapes", "bound"], dropna=False, sort=False).ngroup())


def operator_groups(ops: pd.DataFrame) -> pd.DataFrame:
    """Like operators in repeated layers as one row, slowest first, with the figures of its slowest member."""
    groups = ops.groupby("group")["time_s"]
    slowest = ops.assign(count=groups.transform("size"), total_s=groups.transform("sum")).loc[groups.idxmax()]
    slowest = slowest.assign(module=slowest["folded"].where(slowest["count"] > 1, slowest["module"]))
    return slowest.sort_values("total_s", ascending=False, kind="stable").reset_index(drop=True)
