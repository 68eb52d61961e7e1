"""The tables and figures of one program in a trace."""

from functools import cached_property
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from neuronscope.profiler.analysis.activities import Activity, activity_times_by_row, split_latency
from neuronscope.profiler.analysis.debugging import Support, support_of
from neuronscope.profiler.analysis.memory import Peak, group_by_layer, peak_memory
from neuronscope.profiler.analysis.operators import is_whole_graph, operator_groups, with_bounds, with_groups
from neuronscope.profiler.analysis.stages import (
    StageFigures,
    bubble_ns,
    is_condensed,
    pass_spans,
    stage_figures,
    step_part_spans,
    step_part_times_s,
)
from neuronscope.profiler.analysis.summary import Summary, summarize
from neuronscope.profiler.analysis.utilization import utilization
from neuronscope.traces.schema import BACKGROUND_WAIT, LANES, Trace
from neuronscope.traces.units import NS_PER_S


class WeightMatmuls(NamedTuple):
    """Where the matmuls that stream weights lie on the roofline, in FLOP/byte."""

    intensity: float
    """The intensity is that of all those matmuls taken together."""
    ridge: float
    """The ridge is that of the matmul with the most arithmetic."""


class ProgramTables:
    """One program of a trace. Each table and figure is computed on first use."""

    def __init__(self, trace: Trace, number: int, calls: int) -> None:
        self._trace = trace
        self._number = number
        self.record = trace.manifest.programs[number]
        self.origin = trace.manifest.origin
        self.calls = calls
        self.total_ns = calls * self.record.latency_ns
        self.total_s = self.total_ns / NS_PER_S
        self.whole_s = self.record.latency_ns / NS_PER_S
        """Shares are taken of this time. It is the latency, or the device's time where the latency is unknown."""

    def _stored(self, name: str) -> pd.DataFrame:
        """Return this program's rows of one of the trace's tables."""
        positions = self._trace.rows_by_program[name][self._number]
        table = self._trace.tables[name]
        if len(positions) == 0:
            return _to_pandas(table.slice(0, 0))
        # A program's rows are usually adjacent, and then a slice selects them without a copy.
        first, last = positions[0], positions[-1]
        table = table.slice(first, last - first + 1)
        if len(table) != len(positions):
            table = table.take(positions - first)
        return _to_pandas(table)

    @cached_property
    def _ungrouped_ops(self) -> pd.DataFrame:
        """The headline figures need no groups, which take as long again to find."""
        return with_bounds(self._stored("ops"), self.record)

    @cached_property
    def ops(self) -> pd.DataFrame:
        """The table has a row for each operator."""
        return with_groups(self._ungrouped_ops, self.record)

    @cached_property
    def groups(self) -> pd.DataFrame:
        """The table has a row for each group of like operators, slowest first."""
        return operator_groups(self.ops)

    @cached_property
    def intervals(self) -> pd.DataFrame:
        return self._stored("intervals")

    @cached_property
    def buffers(self) -> pd.DataFrame:
        return self._stored("buffers")

    @cached_property
    def has_operators(self) -> bool:
        """A summary from AWS's profiler lists no operators, only one row for the whole graph."""
        return not is_whole_graph(self.ops)

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.record, self._ungrouped_ops, self.peak.size_bytes)

    @cached_property
    def support(self) -> Support:
        return support_of(self.ops, self.record.refusal_codes)

    @cached_property
    def peak(self) -> Peak:
        return peak_memory(self.buffers)

    @cached_property
    def peak_groups(self) -> pd.DataFrame:
        """The table lists what is alive at the peak, largest first, with the tensors of like layers as one row."""
        return group_by_layer(self.peak, self.ops)

    @property
    def memory_share(self) -> float:
        """This is the peak memory as a share of a core's capacity. It is 0 for a measurement."""
        if self.record.measured:
            return 0
        return self.peak.size_bytes / (self.record.hardware.memory_bytes or 1)

    @property
    def exceeds_memory(self) -> bool:
        return self.memory_share > 1

    def share_of_whole(self, time_s: float) -> float:
        return time_s / self.whole_s

    @cached_property
    def work_s(self) -> float:
        """This is the time of all the rows. It exceeds the device's time where a pipeline's stages work at once."""
        return int(self.ops["time_ns"].sum()) / NS_PER_S

    def share_of_rows(self, rows_s: float) -> float:
        """Return the share of the latency that a core spends on some rows, averaged over the stages.

        A recording may be nearly all Python, so a measurement's rows take their share of the device's time.
        """
        if not rows_s:
            return 0
        if self.record.measured:
            return rows_s / self.work_s
        return self.share_of_whole(rows_s / self.record.concurrent_stages)

    @cached_property
    def bubble_s(self) -> float:
        """A pipeline's stage is idle for this long, on average."""
        return bubble_ns(self.record, self.ops) / NS_PER_S

    @cached_property
    def activity_times_by_row(self) -> dict[Activity, pd.Series]:
        return activity_times_by_row(self.ops)

    @cached_property
    def activities(self) -> dict[Activity, float]:
        """Each activity of an emulated program takes this many seconds of its latency. The largest comes first."""
        return split_latency(self.record, self.activity_times_by_row, self.bubble_s)

    @property
    def largest_activity(self) -> Activity:
        """The program must take some time."""
        return next(iter(self.activities))

    def activity_share(self, activity: Activity) -> float:
        return self.share_of_whole(self.activities.get(activity, 0))

    @cached_property
    def stages(self) -> list[StageFigures]:
        return stage_figures(self.record, self.ops, self.buffers)

    @cached_property
    def step_parts(self) -> dict[str, float]:
        """Each part of a training step takes this many seconds."""
        return step_part_times_s(self.record, self.ops)

    @cached_property
    def step_part_spans(self) -> pd.DataFrame:
        return step_part_spans(self.ops, self.intervals)

    @cached_property
    def pass_spans(self) -> pd.DataFrame:
        return pass_spans(self.ops, self.intervals)

    @property
    def repeats_passes(self) -> bool:
        """A training step with several stages or batches is best seen as whole passes."""
        options = self.record.options
        return bool(self.step_parts) and options is not None and options.pp * options.grad_accum > 1

    @cached_property
    def _detailed_intervals(self) -> pd.DataFrame:
        return self.intervals[~is_condensed(self.intervals) & (self.intervals["activity"] != BACKGROUND_WAIT)]

    @cached_property
    def condensed_batches(self) -> int:
        """The trace only sums up this many of a long training step's batches."""
        return int(self.intervals.loc[is_condensed(self.intervals), "microbatch"].nunique())

    def _with_condensed_runs(self, shown_runs: pd.Series) -> pd.Series:
        """What runs for several of the batches that the trace has in full runs for the condensed ones too."""
        return shown_runs.mask(shown_runs > 1, shown_runs + self.condensed_batches)

    def over_all_batches(self, amounts: pd.Series) -> pd.Series:
        """Take an amount for each of some intervals, and let those of the detailed batches stand for the condensed."""
        intervals = self._detailed_intervals
        amounts = amounts[amounts.index.isin(intervals.index)]
        if not self.condensed_batches:
            return amounts
        shown = intervals.groupby("row")["microbatch"].transform("nunique")[amounts.index]
        return amounts * self._with_condensed_runs(shown) / shown

    @cached_property
    def lane_busy_ns(self) -> pd.DataFrame:
        """Each operator keeps each lane busy for this long. The rows are those of `ops`, and the columns are lanes."""
        intervals = self._detailed_intervals
        lengths_ns = self.over_all_batches(intervals["end_ns"] - intervals["start_ns"])
        busy_ns = (
            lengths_ns.groupby([intervals["row"], intervals["lane"]]).sum().round().astype(int).unstack(fill_value=0)
        )
        lanes = [lane for lane in LANES if lane in busy_ns.columns]
        return busy_ns.reindex(index=self.ops.index, columns=lanes, fill_value=0)

    @cached_property
    def first_runs(self) -> pd.DataFrame:
        """The table has the `start_ns` and `end_ns` of each kernel's first run, and its number of `runs`."""
        own = self._detailed_intervals.query("activity != 'prefetch weights'")
        own = own.assign(kernel=own["row"].map(self.ops["kernel"]))
        microbatches = own.groupby("kernel")["microbatch"]
        first = own[own["microbatch"] == microbatches.transform("min")]
        spans = first.groupby("kernel").agg(start_ns=("start_ns", "min"), end_ns=("end_ns", "max"))
        return spans.assign(runs=self._with_condensed_runs(microbatches.nunique()))

    @cached_property
    def matmul_dtypes(self) -> list[str]:
        """The matmuls compute in these types. The type with the most arithmetic comes first."""
        flops = self._ungrouped_ops.groupby("dtype")["model_flops"].sum()
        return list(flops[flops > 0].sort_values(ascending=False).index)

    @cached_property
    def memory_bound_share(self) -> float | None:
        """This is the memory-bound share of the time that is either memory-bound or compute-bound."""
        ops = self._ungrouped_ops
        memory_s = ops.loc[ops["bound"] == "memory", "time_s"].sum()
        compute_s = ops.loc[ops["bound"] == "compute", "time_s"].sum()
        total_s = memory_s + compute_s
        return float(memory_s / total_s) if total_s else None

    @cached_property
    def weight_matmuls(self) -> WeightMatmuls | None:
        """This places the matmuls that stream weights on the roofline. It is None if the program has none."""
        matmuls = self._ungrouped_ops.query("model_flops > 0 and weight_bytes > 0 and engine == 'tensor'")
        if matmuls.empty:
            return None
        largest = matmuls["tensor_flops"].idxmax()
        return WeightMatmuls(
            intensity=float(matmuls["tensor_flops"].sum() / matmuls["hbm_bytes"].sum()),
            ridge=float(matmuls.loc[largest, "ridge"]),
        )

    @cached_property
    def busy_shares(self) -> dict[str, float]:
        """Each lane is busy for this share of the device's time, averaged over the stages."""
        if self.record.measured and self.record.measured.busy_shares:
            return self.record.measured.busy_shares
        shares = utilization(self.intervals, self.record.device_ns).groupby("lane", sort=False)["utilization"].sum()
        return {str(lane): float(share) / self.record.stages for lane, share in shares.items()}


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    """Convert a table. A column of integers with an unknown value stays exact, where pandas would make it floats."""
    nullable = [name for name in table.column_names if table[name].null_count and table[name].type == pa.int64()]
    exact = table.select(nullable).to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    return table.to_pandas().assign(**{name: exact[name] for name in nullable})
