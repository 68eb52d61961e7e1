"""The program that a diagnosis looks at, and the result that it gives."""

from dataclasses import dataclass
from math import ceil
from typing import Any

import pandas as pd

from neuronscope.profiler.analysis.activities import Activity
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.running.training_state import STATE_KINDS
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.settings.options import MAX_GRAD_ACCUM, Options
from neuronscope.traces.settings.workload import Workload
from neuronscope.traces.units import format_seconds, format_share
from neuronscope.traces.vocabulary import Vocabulary, vocabulary_of

NOTABLE_SHARE = 0.1
"""A problem that takes a smaller share of the latency than this is not worth a reader's attention."""
_USABLE_MEMORY_SHARE = 0.9

Change = dict[str, Any]
"""A change maps the names of options, or "batch", to their new values."""


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """A problem, its evidence, and a change that might help but has not been tried yet."""

    title: str
    evidence: str
    activity: Activity | None = None
    """The diagnosis speaks to the time of this activity, if to any one."""
    change: Change | None = None
    costs_accuracy: bool = False
    reported_without_gain: bool = False
    """The problem is worth telling even if the change turns out not to help."""
    must_raise_throughput: bool = False
    """Doing less in a call always lowers latency, so that alone is no gain."""


@dataclass(frozen=True, slots=True)
class Subject:
    """An emulated program that is being diagnosed."""

    tables: ProgramTables
    options: Options
    workload: Workload
    device: Device
    shipped_formats: frozenset[str] = frozenset()
    """The checkpoint's weights came pre-quantized, in these formats."""
    shipped_cache_format: str | None = None
    experts: int | None = None
    """If the model routes to experts, this is the largest number that divides those of every layer."""

    @property
    def batch(self) -> int:
        return self.workload.batch

    @property
    def words(self) -> Vocabulary:
        return vocabulary_of(self.tables.record)

    @property
    def is_on_gpu(self) -> bool:
        return self.device.core_kind == "gpu"

    @property
    def is_training(self) -> bool:
        return self.workload.phase == "train"

    def share(self, activity: Activity, rows: pd.DataFrame | None = None) -> float:
        """Return the share of the latency that an activity takes, in all or in these operators."""
        if rows is None:
            return self.tables.activity_share(activity)
        return self.tables.share_of_rows(float(self.tables.activity_times_by_row[activity][rows.index].sum()))

    def describe_cost(self, activity: Activity) -> str:
        """State an activity's time. Evidence quotes no other share of the latency, so that a page has one of each."""
        time = format_seconds(self.tables.activities.get(activity, 0))
        name = self.words.activity(activity.value)
        whole = "step" if self.is_training else "latency"
        return f"{format_share(self.share(activity))} of the {whole}, or {time}, goes to {name}."

    def describe_part(self, activity: Activity, rows: pd.DataFrame) -> str:
        """Say how much of an activity's time these operators have, as in "40% of that"."""
        return part_of_that(self.share(activity, rows) / self.share(activity))

    def with_batch(self, batch: int) -> Change:
        """Return the change to this batch. In training it keeps the global batch, where accumulation can."""
        return {"batch": batch} | self._same_global_batch(batch, self.options.dp)

    def with_replicas(self, dp: int) -> Change:
        """Return the change to this many replicas, likewise."""
        return {"dp": dp} | self._same_global_batch(self.batch, dp)

    def _same_global_batch(self, batch: int, dp: int) -> Change:
        options = self.options
        accumulated, rest = divmod(self.batch * options.dp * options.grad_accum, batch * dp)
        if not self.is_training or rest or accumulated > MAX_GRAD_ACCUM or accumulated == options.grad_accum:
            return {}
        return {"grad_accum": accumulated}

    def fitting_batch(self, wanted: int) -> int:
        """Return `wanted` in whole microbatches if it seems to fit in memory.

        Otherwise, return the largest power of two times the present batch that does.
        """
        peak = self.tables.peak
        fixed_bytes = sum(peak.bytes_by_kind.get(kind, 0) for kind in STATE_KINDS)
        growing_bytes = max(peak.size_bytes - fixed_bytes, 1)
        available_bytes = (self.tables.summary.memory_capacity_bytes or 0) - fixed_bytes
        most_growth = _USABLE_MEMORY_SHARE * available_bytes / growing_bytes

        microbatches = self.options.microbatches
        wanted = ceil(wanted / microbatches) * microbatches
        if wanted <= self.batch * most_growth:
            return wanted
        return self.batch * power_of_two_at_most(int(most_growth))


def part_of_that(share: float) -> str:
    return "All of that" if share >= 0.995 else f"{format_share(share)} of that"


def layer_name(row: Any) -> str:
    """Return the module of an operator's row, or the operator itself at the top level."""
    if str(row.module).isdigit():  # A child of `nn.Sequential` would read as a figure.
        return f"module {row.module}"
    return str(row.module or row.op)


def power_of_two_at_most(number: int) -> int:
    """Return the largest power of two that is at most `number`, or 1 if there is none."""
    return 1 << (max(number, 1).bit_length() - 1)
