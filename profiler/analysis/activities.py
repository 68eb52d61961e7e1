"""An emulated program's latency, split into activities that do not overlap. The headline and the advice quote these."""

from enum import Enum

import pandas as pd

from neuronscope.runtime.ops import names_where
from neuronscope.traces.schema import ProgramRecord
from neuronscope.traces.units import NS_PER_S


class Activity(Enum):
    """What time is spent on. Each value completes the sentence "Half of the latency goes to …"."""

    MATMUL = "matrix multiplication"
    ATTENTION = "attention"
    ELEMENTWISE = "element-wise work"
    REARRANGING = "rearranging data"
    OPTIMIZER = "the optimizer"
    WEIGHTS = "streaming weights"
    CACHE = "streaming the cache"
    SPILLS = "spilling activations"
    OTHER_TRAFFIC = "other memory traffic"
    COLLECTIVES = "communication between cores"
    HOST_FALLBACK = "falling back to the host"
    BUBBLES = "pipeline bubbles"
    LAUNCH = "launch and synchronisation"
    HOST_COPIES = "copying inputs and outputs"


_TRAFFIC_COLUMNS = {Activity.WEIGHTS: "weight_bytes", Activity.CACHE: "cache_bytes", Activity.SPILLS: "spill_bytes"}


def activity_times_by_row(ops: pd.DataFrame) -> dict[Activity, pd.Series]:
    """Divide each row's seconds among the activities.

    A row that waits for DMA is divided among the kinds of traffic, in proportion to its kernel's bytes. The
    optimizer keeps all its time, and attention all but its wait for weights and the cache.
    """
    own_activity = _own_activities(ops)
    waits_for_dma = (ops["limiter"] == "dma") & (own_activity != Activity.OPTIMIZER)
    is_attention = own_activity == Activity.ATTENTION
    own_activity = own_activity.mask(waits_for_dma & ~is_attention, Activity.OTHER_TRAFFIC)

    times_s = {activity: pd.Series(0.0, index=ops.index) for activity in Activity}
    kernel_bytes = _kernel_total(ops, "hbm_bytes")
    remaining_share = pd.Series(1.0, index=ops.index)
    for activity, column in _TRAFFIC_COLUMNS.items():
        applies = waits_for_dma & ~is_attention if activity is Activity.SPILLS else waits_for_dma
        share = (_kernel_total(ops, column) / kernel_bytes).where(applies).fillna(0)
        times_s[activity] += ops["time_s"] * share
        remaining_share -= share
    # Rounding removes the residue of the subtractions, which would pass for a tiny amount of other traffic.
    remaining_s = ops["time_s"] * remaining_share.round(12)
    for activity in own_activity.unique():
        times_s[activity] += remaining_s.where(own_activity == activity, 0)
    return times_s


def split_latency(record: ProgramRecord, by_row: dict[Activity, pd.Series], bubble_s: float) -> dict[Activity, float]:
    """Return the seconds of each activity that has any, largest first. They add up to the latency."""
    times_s = {activity: float(rows_s.sum()) / record.concurrent_stages for activity, rows_s in by_row.items()}
    times_s[Activity.BUBBLES] += bubble_s
    times_s[Activity.LAUNCH] += record.launch_ns / NS_PER_S
    times_s[Activity.HOST_COPIES] += (record.input_copy_ns + record.output_copy_ns) / NS_PER_S
    largest_first = sorted(times_s.items(), key=lambda item: -item[1])
    return {activity: time_s for activity, time_s in largest_first if time_s > 0}


def materialized_attention_rows(ops: pd.DataFrame) -> pd.Series:
    """Mark the kernels of attention that stores its scores: a softmax, and the batched matmuls in its module."""
    names = _forward_names(ops)
    is_softmax = names.isin(names_where(lambda entry: entry.gives_probabilities))
    is_batched = names.isin(names_where(lambda entry: entry.multiplies_batches))
    is_matmul = is_batched & (ops["weight_bytes"].fillna(0) == 0) & ops["module"].isin(ops.loc[is_softmax, "module"])
    is_softmax &= ops["module"].isin(ops.loc[is_matmul, "module"])
    # A softmax may ride in the kernel of a layer with weights, and that layer is not attention.
    return is_softmax | ops["kernel"].isin(ops.loc[is_matmul, "kernel"])


def skipped_attention_flops(ops: pd.DataFrame) -> float:
    """Return the model FLOPs in the tiles that fused attention skips, on all the cores of a replica."""
    rows = ops[_is_fused_attention(ops)]
    return float(((rows["model_flops"] - rows["tensor_flops"]).clip(lower=0) * rows["ranks"]).sum())


def _is_fused_attention(ops: pd.DataFrame) -> pd.Series:
    return _forward_names(ops).isin(names_where(lambda entry: entry.family == "attention"))


def _own_activities(ops: pd.DataFrame) -> pd.Series:
    """Say what each row does, apart from waiting for memory. A later rule overrides an earlier one."""
    rules = {
        Activity.ELEMENTWISE: ops["engine"].notna(),
        Activity.MATMUL: ops["tensor_flops"].fillna(0) > 0,
        Activity.ATTENTION: _is_fused_attention(ops) | materialized_attention_rows(ops),
        Activity.OPTIMIZER: ops["step_part"] == "optimizer",
        Activity.COLLECTIVES: ops["limiter"] == "link",
        Activity.HOST_FALLBACK: ops["limiter"] == "host",
        Activity.LAUNCH: ops["limiter"] == "overhead",
    }
    activities = pd.Series(Activity.REARRANGING, index=ops.index, dtype=object)
    for activity, applies in rules.items():
        activities = activities.mask(applies, activity)
    return activities


def _forward_names(ops: pd.DataFrame) -> pd.Series:
    return ops["op"].str.removesuffix("_backward")


def _kernel_total(ops: pd.DataFrame, column: str) -> pd.Series:
    return ops[column].astype(float).groupby(ops["kernel"]).transform("sum")
