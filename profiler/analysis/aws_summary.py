"""The summary under the key names and formulas of AWS's profiler, for what the emulator models.

Source: tools/neuron-explorer/profile-schema-reference.rst in the Neuron documentation. As in AWS's own output, it
describes one core, each `_percent` is a fraction, MFU is against the BF16 peak whatever the type, and MBU is against
a whole HBM stack.
"""

import hashlib
from typing import Any

import numpy as np
import pandas as pd

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.profiler.analysis.utilization import busy_until_ns
from neuronscope.traces.schema import ENGINES, Hardware, ProgramRecord
from neuronscope.traces.units import NS_PER_S

Metrics = dict[str, Any]
METRIC_PREFIX_BY_LANE = {engine: f"{engine}_engine" for engine in ENGINES} | {"dma": "dma", "link": "cc_op"}


def aws_summary(analysis: Analysis) -> dict[str, Metrics]:
    """Return an entry for each program. The program with the most time comes first."""
    entries: dict[str, Metrics] = {}
    for program in analysis.by_time:
        record = program.record
        metrics = _measured_metrics(record) if record.measured else emulated_metrics(program)
        metrics["origin"] = program.origin
        digest = hashlib.sha1(record.name.encode()).hexdigest()
        while f"n_{digest}" in entries:  # The programs of one model's shapes share its name.
            digest = hashlib.sha1(digest.encode()).hexdigest()
        entries[f"n_{digest}"] = dict(sorted(metrics.items()))
    return entries


def _measured_metrics(record: ProgramRecord) -> Metrics:
    """Return AWS's own summary as it was read, or else the few metrics that any measurement gives."""
    if record.measured and record.measured.metrics:
        return dict(record.measured.metrics)
    metrics: Metrics = {"instance_type": record.hardware.instance, "total_time": record.device_ns / NS_PER_S}
    if record.model_flops is not None:
        metrics["model_flops"] = record.model_flops
    return metrics


def emulated_metrics(program: ProgramTables) -> Metrics:
    """Return the metrics of one core of the slowest stage."""
    record = program.record
    stage = int(program.ops.groupby("stage")["time_ns"].sum().idxmax())
    ops = program.ops[program.ops["stage"] == stage]
    intervals = program.intervals[program.intervals["stage"] == stage]
    buffers = program.buffers[program.buffers["stage"] == stage]

    metrics: Metrics = {"instance_type": record.hardware.instance, "total_time": record.device_ns / NS_PER_S}
    metrics |= _memory_metrics(program, ops, intervals, buffers)
    metrics |= _roofline_metrics(record, ops)
    if record.device_ns:
        metrics |= _activity_metrics(program, intervals)
    if program.summary.unmodelled_ops:
        metrics["unmodelled_ops"] = program.summary.unmodelled_ops
    return metrics


def stack_bytes_per_s(hardware: Hardware) -> float:
    """Return the bandwidth of one HBM stack, or 0 if it is unknown."""
    return (hardware.chip_bandwidth_bytes_per_s or 0) / hardware.memory_stacks


def _memory_metrics(
    program: ProgramTables, ops: pd.DataFrame, intervals: pd.DataFrame, buffers: pd.DataFrame
) -> Metrics:
    def moved_bytes(activity: str) -> int:
        sizes_bytes = intervals.loc[intervals["activity"] == activity, "size_bytes"]
        return int(program.over_all_batches(sizes_bytes).sum())

    written_bytes = int(ops["written_bytes"].sum())
    weights = buffers[(buffers["space"] == "hbm") & (buffers["kind"] == "weights")]
    return {
        "hbm_read_bytes": int(ops["hbm_bytes"].sum()) - written_bytes,
        "hbm_write_bytes": written_bytes,
        "spill_save_bytes": moved_bytes("store activations"),
        "spill_reload_bytes": moved_bytes("load activations"),
        "weight_queue_bytes": int(ops["weight_bytes"].sum()),
        "weight_size_bytes": int(weights["size_bytes"].sum()),
    }


def _roofline_metrics(record: ProgramRecord, ops: pd.DataFrame) -> Metrics:
    hardware = record.hardware
    peaks = hardware.peak_flops_per_s["tensor"]
    peak_flops_per_s = max(peaks.get("bf16", 0), peaks.get("fp16", 0)) or max(peaks.values())  # A T4 has only FP16.
    bandwidth_bytes_per_s = stack_bytes_per_s(hardware)
    model_flops = int(ops["model_flops"].sum())
    hardware_flops = int(ops["tensor_flops"].sum())
    traffic_bytes = int(ops["hbm_bytes"].sum())
    total_s = record.device_ns / NS_PER_S

    metrics: Metrics = {
        "model_flops": model_flops,
        "peak_flops_bandwidth_ratio": peak_flops_per_s / hardware.lnc / bandwidth_bytes_per_s,
    }
    if traffic_bytes:
        ridge = peak_flops_per_s / bandwidth_bytes_per_s
        metrics["mm_arithmetic_intensity"] = hardware_flops / traffic_bytes
        metrics["mfu_max_achievable_estimated_percent"] = min(model_flops / traffic_bytes / ridge, 1.0)
    if total_s:
        metrics["mfu_estimated_percent"] = model_flops / (peak_flops_per_s * total_s)
        metrics["mfu_inst_estimated_percent"] = hardware_flops / (peak_flops_per_s * total_s)
        metrics["mbu_estimated_percent"] = traffic_bytes / (bandwidth_bytes_per_s * total_s)
    return metrics


def _activity_metrics(program: ProgramTables, intervals: pd.DataFrame) -> Metrics:
    """Return how long each engine, DMA and the collectives were active. The device must have taken some time."""
    record = program.record
    metrics: Metrics = {}
    lanes_by_name = {prefix: [lane] for lane, prefix in METRIC_PREFIX_BY_LANE.items()}
    lanes_by_name["total"] = list(METRIC_PREFIX_BY_LANE)
    collectives = round(program.over_all_batches(intervals["lane"] == "link").sum())
    if collectives or record.ranks * record.stages > 1:
        metrics["cc_op_count"] = collectives
    else:
        del lanes_by_name["cc_op"]

    total_s = record.device_ns / NS_PER_S
    for name, lanes in lanes_by_name.items():
        (busy_ns,) = busy_until_ns(intervals[intervals["lane"].isin(lanes)], np.array([record.device_ns]))
        busy_s = float(busy_ns) / NS_PER_S
        metrics[f"{name}_active_time"] = busy_s
        metrics[f"{name}_active_time_percent"] = busy_s / total_s
    return metrics
