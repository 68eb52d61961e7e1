"""Memory over time, and what is alive at its peak."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True, slots=True)
class Peak:
    """The moment at which a stage holds the most memory."""

    stage: int
    time_ns: int
    alive: pd.DataFrame
    """These buffers are held at that moment. The largest comes first."""

    @property
    def size_bytes(self) -> int:
        return int(self.alive["size_bytes"].sum())

    @property
    def bytes_by_kind(self) -> dict[str, int]:
        sizes = self.alive.groupby("kind")["size_bytes"].sum()
        return {str(kind): int(size_bytes) for kind, size_bytes in sizes.items()}

    def largest_kinds(self, limit: int) -> dict[str, int]:
        """Return the bytes of the kinds of buffer that hold the most, largest first."""
        largest_first = sorted(self.bytes_by_kind.items(), key=lambda item: -item[1])
        return dict(largest_first[:limit])


def memory_curve(buffers: pd.DataFrame, space: str, stage: int) -> pd.DataFrame:
    """Return the bytes held of each kind, from each instant in the index until the next."""
    held = buffers[(buffers["space"] == space) & (buffers["stage"] == stage)]
    allocations = pd.DataFrame({"time_ns": held["start_ns"], "kind": held["kind"], "change": held["size_bytes"]})
    releases = pd.DataFrame({"time_ns": held["end_ns"], "kind": held["kind"], "change": -held["size_bytes"]})
    changes = pd.concat([allocations, releases]).groupby(["time_ns", "kind"])["change"].sum()
    return changes.unstack(fill_value=0).cumsum()


def peak_memory(buffers: pd.DataFrame, space: str = "hbm") -> Peak:
    """Return the peak of the fullest core. Without any buffers, the peak is empty."""
    peaks = [stage_peak(buffers, space, int(stage)) for stage in sorted({0, *buffers["stage"].unique()})]
    return max(peaks, key=lambda peak: peak.size_bytes)


def stage_peak(buffers: pd.DataFrame, space: str, stage: int) -> Peak:
    held = buffers[(buffers["space"] == space) & (buffers["stage"] == stage)]
    if held.empty:
        return Peak(stage, time_ns=0, alive=held)
    sizes = held["size_bytes"].to_numpy()
    times_ns = np.concatenate([held["end_ns"], held["start_ns"]])
    order = np.argsort(times_ns, kind="stable")  # At one instant, releases come before allocations.
    time_ns = int(times_ns[order[np.concatenate([-sizes, sizes])[order].cumsum().argmax()]])
    alive = held[(held["start_ns"] <= time_ns) & (time_ns < held["end_ns"])]
    return Peak(stage, time_ns, alive.sort_values("size_bytes", ascending=False, kind="stable"))


def group_by_layer(peak: Peak, ops: pd.DataFrame) -> pd.DataFrame:
    """List what is alive at a peak, largest first, with the tensors of like layers as one row."""
    alive = peak.alive
    folded_by_module = dict(zip(ops["module"], ops["folded"], strict=True))
    folded = alive["owner"].map(folded_by_module).fillna(alive["owner"]).rename("folded")
    groups = alive.groupby([alive["kind"], folded], sort=False)
    rows = groups.agg(
        size_bytes=("size_bytes", "sum"),
        tensors=("name", "size"),
        name=("name", "first"),
        owner=("owner", "first"),
        owners=("owner", "nunique"),
    ).reset_index()
    rows["owner"] = rows["folded"].where(rows["owners"] > 1, rows["owner"])
    rows["share"] = rows["size_bytes"] / peak.size_bytes
    return rows.sort_values("size_bytes", ascending=False)
