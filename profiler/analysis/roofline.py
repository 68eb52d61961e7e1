"""Where each kernel lies under its roof."""

import pandas as pd

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.units import NS_PER_S


def roofline_points(program: ProgramTables) -> pd.DataFrame:
    """Return the groups that do arithmetic, with the rate that their kernel's busiest engine attained."""
    groups = program.groups
    points = groups[groups["ridge"].notna() & (groups["total_s"] > 0)]
    if program.record.measured:
        points = points.assign(flops_per_s=points["kernel"].map(_measured_rates(program)))
        return points[points["bound"].notna() & (points["flops_per_s"] > 0)]
    points = points.assign(flops_per_s=points["kernel"].map(_emulated_rates(program)))
    return points.dropna(subset="flops_per_s")


def _measured_rates(program: ProgramTables) -> pd.Series:
    """Return each kernel's FLOP/s. A measured kernel ran for as long as its busiest lane was at work on it."""
    ops, intervals = program.ops, program.intervals
    lengths_ns = intervals["end_ns"] - intervals["start_ns"]
    busy_ns = lengths_ns.groupby(intervals["row"]).sum().reindex(ops.index).fillna(ops["time_ns"])
    kernel_ns = busy_ns.groupby(ops["kernel"]).max()
    kernel_flops = ops["engine_flops"].astype(float).groupby(ops["kernel"]).sum()
    return kernel_flops / kernel_ns * NS_PER_S


def _emulated_rates(program: ProgramTables) -> pd.Series:
    """Return each kernel's FLOP/s.

    A kernel's time here includes its prefetched transfers, or it could seem to beat the memory roof.
    """
    ops = program.ops
    intervals = program.intervals.assign(
        kernel=program.intervals["row"].map(ops["kernel"]),
        length_ns=program.intervals["end_ns"] - program.intervals["start_ns"],
    )
    dma_ns = intervals[intervals["lane"] == "dma"].groupby("kernel")["length_ns"].sum()
    runs = intervals[intervals["activity"] != "prefetch weights"].groupby(["kernel", "microbatch"])
    span_ns = (runs["end_ns"].max() - runs["start_ns"].min()).groupby("kernel").sum()
    kernel_ns = pd.concat([dma_ns, span_ns], axis=1).max(axis=1)
    kernel_flops = ops.groupby("kernel")["engine_flops"].sum()
    return kernel_flops / kernel_ns * NS_PER_S


def roofs(program: ProgramTables, points: pd.DataFrame) -> pd.DataFrame:
    """Return a roof for each distinct peak in use, highest first. Types that share an engine's peak share its roof."""
    dtypes_by_roof = points.groupby(["engine", "ridge"])["engine_dtype"]
    used = dtypes_by_roof.agg(lambda dtypes: "/".join(sorted(set(dtypes)))).reset_index()
    used["flops_per_s"] = used["ridge"] * program.record.hardware.bandwidth_bytes_per_s
    return used.drop_duplicates("ridge").sort_values("ridge", ascending=False)
