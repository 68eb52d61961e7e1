"""How busy each engine, DMA and link was."""

import numpy as np
import pandas as pd

from neuronscope.traces.schema import BACKGROUND_WAIT, LANES


def busy_until_ns(intervals: pd.DataFrame, instants_ns: np.ndarray) -> np.ndarray:
    """Return, for each instant, how much of the time before it lies in at least one interval."""
    if intervals.empty:
        return np.zeros(len(instants_ns))
    # Each interval is trimmed to start where all the earlier ones have ended, so that no time counts twice.
    ordered = intervals.sort_values("start_ns")
    ends_ns = np.maximum.accumulate(ordered["end_ns"].to_numpy(dtype=np.int64))
    earlier_ends_ns = np.concatenate(([0], ends_ns[:-1]))
    starts_ns = np.maximum(ordered["start_ns"].to_numpy(dtype=np.int64), earlier_ends_ns)

    # The busy time grows during an interval and is flat between two, so it is linear between their edges.
    lengths_ns = ends_ns - starts_ns
    busy_at_ends_ns = np.cumsum(lengths_ns)
    busy_at_starts_ns = busy_at_ends_ns - lengths_ns
    edges_ns = np.column_stack((starts_ns, ends_ns)).ravel()
    busy_at_edges_ns = np.column_stack((busy_at_starts_ns, busy_at_ends_ns)).ravel()
    return np.asarray(np.interp(instants_ns, edges_ns, busy_at_edges_ns))


def utilization(intervals: pd.DataFrame, device_ns: int, periods: int = 1) -> pd.DataFrame:
    """Return the busy share of each lane of each stage, in equal periods of the device's time."""
    edges_ns = np.linspace(0, max(device_ns, 1), periods + 1)
    rows = []
    for stage, in_stage in intervals[intervals["activity"] != BACKGROUND_WAIT].groupby("stage"):
        for lane in LANES:
            in_lane = in_stage[in_stage["lane"] == lane]
            if in_lane.empty:
                continue
            shares = np.diff(busy_until_ns(in_lane, edges_ns)) / np.diff(edges_ns)
            for start_ns, share in zip(edges_ns[:-1], shares, strict=True):
                rows.append((stage, lane, int(start_ns), float(share)))
    return pd.DataFrame(rows, columns=["stage", "lane", "start_ns", "utilization"])
