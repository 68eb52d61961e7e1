"""How busy each engine, DMA and link was."""

import numpy as np
import pandas as pd

from neuronscope.traces.schema import LANES


def busy_until_ns(intervals: pd.DataFrame, instants_ns: np.ndarray) -> np.ndarray:
    """For each instant, the time before it that lies in at least one interval."""
    if intervals.empty:
        return np.zeros(len(instants_ns))
    ordered = intervals.sort_values("start_ns")
    ends = np.maximum.accumulate(ordered["end_ns"].to_numpy(dtype=np.int64))
    starts = np.maximum(ordered["start_ns"].to_numpy(dtype=np.int64), np.concatenate(([0], ends[:-1])))
    totals = np.cumsum(ends - starts)
    edges, busy = np.column_stack((starts, ends)).ravel(), np.column_stack((totals - (ends - starts), totals)).ravel()
    return np.asarray(np.interp(instants_ns, edges, busy))


def utilization(intervals: pd.DataFrame, device_ns: int, periods: int = 1) -> pd.DataFrame:
    """The busy share of each lane of each stage, in equal periods of the device's time."""
    edges_ns = np.linspace(0, max(device_ns, 1), periods + 1)
    rows = [
        (stage, lane, int(start_ns), float(share))
        for stage, own in intervals.groupby("stage")
        for lane in LANES
        if (chosen := own[own["lane"] == lane]).size
        for start_ns, share in zip(edges_ns, np.diff(busy_until_ns(chosen, edges_ns)) / np.diff(edges_ns), strict=False)
    ]
    return pd.DataFrame(rows, columns=["stage", "lane", "start_ns", "utilization"])
