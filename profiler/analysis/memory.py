"""Memory over time, and what is alive at its peak."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True, slots=True)
class Peak:
    stage: int
    time_ns: int
    alive: pd.DataFrame
    """The buffers held at that moment, largest first."""

    @property
    def size_bytes(self) -> int:
        return int(self.alive["size_bytes"].sum())

    @property
    def bytes_by_kind(self) -> dict[str, int]:
        return {str(kind): int(size) for kind, size in self.alive.groupby("kind")["size_bytes"].sum().items()}


def memory_curve(buffers: pd.DataFrame, space: str, stage: int) -> pd.DataFrame:
    """Bytes held of each kind, from each instant in the index until the next."""
    own = buffers[(buffers["space"] == space) & (buffers["stage"] == stage)]
    changes = pd.concat(
        pd.DataFrame({"time_ns": own[edge], "kind": own["kind"], "change": sign * own["size_bytes"]})
        for edge, sign in (("start_ns", 1), ("end_ns", -1))
    )
    return changes.groupby(["time_ns", "kind"])["change"].sum().unstack(fill_value=0).cumsum()


def peak_memory(buffers: pd.DataFrame, space: str = "hbm") -> Peak:
    """On the fullest core."""
    own = buffers[buffers["space"] == space]
    peaks = [Peak(0, 0, own.iloc[:0])]
    for stage, held in own.groupby("stage"):
        time_ns = int(memory_curve(held, space, stage).sum(axis=1).idxmax())
        alive = held[(held["start_ns"] <= time_ns) & (time_ns < held["end_ns"])]
        peaks.append(Peak(int(stage), time_ns, alive.sort_values("size_bytes", ascending=False, kind="stable")))
    return max(peaks, key=lambda peak: peak.size_bytes)
