"""Where each operator lies under its roof."""

import pandas as pd

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.units import NS_PER_S


def roofline_points(program: ProgramTables) -> pd.DataFrame:
    """Return the groups that do arithmetic, with the rate that each attained on its own engine."""
    groups = program.groups
    points = groups[groups["ridge"].notna() & groups["bound"].notna() & (groups["total_s"] > 0)]
    rates = program.ops["roof_flops"].astype(float) / _running_ns(program).where(lambda ns: ns > 0) * NS_PER_S
    points = points.assign(flops_per_s=points["row"].map(rates))
    return points[points["flops_per_s"] > 0]


def _running_ns(program: ProgramTables) -> pd.Series:
    """Return how long each operator ran.

    That is more than its `time_ns` where its work hid behind another's, as prefetched weights do. Without the hidden
    part, it could seem to beat its roof.
    """
    ops = program.ops
    times_ns = [ops["time_ns"], program.lane_busy_ns]
    bandwidth_bytes_per_s = program.record.hardware.bandwidth_bytes_per_s
    if bandwidth_bytes_per_s and not program.record.measured:
        # A prefetch is listed under one operator of its kernel, although it may carry the weights of several.
        times_ns.append(ops["hbm_bytes"] / bandwidth_bytes_per_s * NS_PER_S)
    return pd.concat(times_ns, axis=1).max(axis=1).astype(float)


def roofs(program: ProgramTables, points: pd.DataFrame) -> pd.DataFrame:
    """Return a roof for each distinct peak in use, highest first. Types that share an engine's peak share its roof."""
    dtypes_by_roof = points.groupby(["engine", "ridge"])["engine_dtype"]
    used = dtypes_by_roof.agg(lambda dtypes: "/".join(sorted(set(dtypes)))).reset_index()
    used["flops_per_s"] = used["ridge"] * program.record.hardware.bandwidth_bytes_per_s
    return used.drop_duplicates("ridge").sort_values("ridge", ascending=False)
