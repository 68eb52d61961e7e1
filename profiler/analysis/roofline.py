"""Where each kernel lies under its roof."""

import pandas as pd

from neuronscope.profiler.analysis.tables import ProgramTables
from neuronscope.traces.units import NS_PER_S


def roofline_points(program: ProgramTables) -> pd.DataFrame:
    """The groups that do arithmetic, with the rate that their kernel's busiest engine attained.

    A kernel's time here includes its prefetched transfers, or it could seem to beat the memory roof.
    """
    ops, intervals = program.ops, program.intervals
    points = program.groups[program.groups["ridge"].notna() & (program.groups["total_s"] > 0)]
    if program.record.measured:  # A kernel ran for as long as its busiest lane was at work on it.
        busy_ns = (intervals["end_ns"] - intervals["start_ns"]).groupby(intervals["row"]).sum().reindex(ops.index)
        kernel_ns = busy_ns.fillna(ops["time_ns"]).groupby(ops["kernel"]).max()
        rates = ops["engine_flops"].astype(float).groupby(ops["kernel"]).sum() / kernel_ns * NS_PER_S
        points = points.assign(flops_per_s=points["kernel"].map(rates))
        return points[points["bound"].notna() & (points["flops_per_s"] > 0)]
    busy = intervals.assign(kernel=intervals["row"].map(ops["kernel"]), ns=intervals["end_ns"] - intervals["start_ns"])
    dma_ns = busy[busy["lane"] == "dma"].groupby("kernel")["ns"].sum()
    runs = busy[busy["activity"] != "prefetch weights"].groupby(["kernel", "microbatch"])
    span_ns = (runs["end_ns"].max() - runs["start_ns"].min()).groupby("kernel").sum()
    attained = ops.groupby("kernel")["engine_flops"].sum() / pd.concat([dma_ns, span_ns], axis=1).max(axis=1) * NS_PER_S
    return points.assign(flops_per_s=points["kernel"].map(attained)).dropna(subset="flops_per_s")


def roofs(program: ProgramTables, points: pd.DataFrame) -> pd.DataFrame:
    """One for each distinct peak in use, highest first. Types that share an engine's peak share its roof."""
    used = (
        points.groupby(["engine", "ridge"])["engine_dtype"]
        .agg(lambda dtypes: "/".join(sorted(set(dtypes))))
        .reset_index()
    )
    used["flops_per_s"] = used["ridge"] * program.record.hardware.bandwidth_bytes_per_s
    return used.drop_duplicates("ridge").sort_values("ridge", ascending=False)
