"""The operator table, with each operator's place on the roofline."""

import re

import numpy as np
import pandas as pd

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
    bound[~is_known] = None
    return ops.assign(
        program=program.name,
        intensity=intensity,
        ridge=ridge,
        bound=bound,
        cause=ops["limiter"].map(lambda limiter: _CAUSE_OF_LIMITER.get(limiter, "compute")),
        **{f"{name}_s": ops[f"{name}_ns"].astype(float) / NS_PER_S for name in ("start", "duration", "time")},
    )


def fold_layers(module: str) -> str:
    """`layer.3.attention` as `layer.*.attention`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module)


def operator_groups(ops: pd.DataFrame) -> pd.DataFrame:
    """Like operators in repeated layers as one row, slowest first, with the figures of its slowest member."""
    ops = ops.assign(folded=ops["module"].map(fold_layers))
    groups = ops.groupby(["op", "folded", "shapes", "bound"], dropna=False, sort=False)
    ops = ops.assign(
        group=groups.ngroup(), count=groups["time_s"].transform("size"), total_s=groups["time_s"].transform("sum")
    )
    slowest = ops.loc[ops.groupby("group")["time_s"].idxmax()]
    slowest = slowest.assign(module=slowest["folded"].where(slowest["count"] > 1, slowest["module"]))
    return slowest.sort_values("total_s", ascending=False, kind="stable").reset_index(drop=True)
