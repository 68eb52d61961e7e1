"""What a diagnosis looks at, and what it gives."""

from dataclasses import dataclass
from math import ceil
from typing import Any

import pandas as pd

from neuronscope.profiler.analysis.tables import ProgramTables
from neuronscope.traces.settings.options import Options
from neuronscope.traces.settings.workload import Workload

Change = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Diagnosis:
    title: str
    evidence: str
    change: Change | None = None
    costs_accuracy: bool = False
    stands_alone: bool = False
    """The problem is worth telling even if the change turns out not to help."""
    must_raise_throughput: bool = False
    """Doing less in a call always lowers latency, so that alone is no gain."""


@dataclass(frozen=True, slots=True)
class Subject:
    tables: ProgramTables
    options: Options
    workload: Workload

    @property
    def batch(self) -> int:
        return self.workload.batch

    @property
    def is_training(self) -> bool:
        return self.workload.phase == "train"

    def share(self, rows: pd.DataFrame, weights: Any = 1) -> float:
        return float((rows["time_s"] * weights).sum() / self.tables.whole_s)

    def waiting_for(self, column: str) -> float:
        """The share of the latency that is DMA time, by the bytes of one kind."""
        waits = self.tables.ops.query("limiter == 'dma'")
        kernels = waits.groupby("kernel")
        return self.share(waits, kernels[column].transform("sum") / kernels["hbm_bytes"].transform("sum"))

    def fitting_batch(self, wanted: int) -> int:
        """`wanted`, or the largest power of two times this batch for which memory seems to suffice."""
        peak, step = self.tables.peak, self.options.microbatches
        weight_bytes = sum(peak.bytes_by_kind.get(kind, 0) for kind in ("weights", "gradients", "optimizer state"))
        growth = (
            0.9
            * ((self.tables.summary.memory_capacity_bytes or 0) - weight_bytes)
            / max(peak.size_bytes - weight_bytes, 1)
        )
        wanted = ceil(wanted / step) * step
        return wanted if wanted <= self.batch * growth else self.batch * 2 ** (max(int(growth), 1).bit_length() - 1)
