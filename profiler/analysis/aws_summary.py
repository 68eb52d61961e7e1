"""The summary under the key names and formulas of AWS's profiler, for what the emulator models.

Source: tools/neuron-explorer/profile-schema-reference.rst in the Neuron documentation. As in AWS's own output, it
describes one core, each `_percent` is a fraction, MFU is against the BF16 peak whatever the type, and MBU is against
a whole HBM stack.
"""

import hashlib
from typing import Any

import numpy as np

from neuronscope.profiler.analysis.tables import Analysis, ProgramTables
from neuronscope.profiler.analysis.utilization import busy_until_ns
from neuronscope.traces.schema import ENGINES
from neuronscope.traces.units import NS_PER_S


def aws_summary(analysis: Analysis) -> dict[str, dict[str, Any]]:
    """One entry for each program, the one with the most time first."""
    return {
        f"n_{hashlib.sha1(program.record.name.encode()).hexdigest()}": dict(
            sorted((_metrics(program) | {"origin": analysis.trace.manifest.origin}).items())
        )
        for program in analysis.by_time
    }


def _metrics(program: ProgramTables) -> dict[str, Any]:
    record, hardware = program.record, program.record.hardware
    if record.measured:
        known = {
            "instance_type": hardware.instance,
            "total_time": record.device_ns / NS_PER_S,
            "model_flops": record.model_flops,
        }
        return record.measured.metrics or {name: value for name, value in known.items() if value is not None}
    stage = int(program.ops.groupby("stage")["time_ns"].sum().idxmax())
    ops, intervals = (table[table["stage"] == stage] for table in (program.ops, program.intervals))
    total_s = record.device_ns / NS_PER_S
    peaks = hardware.peak_flops_per_s["tensor"]
    peak = peaks.get("bf16", max(peaks.values()))
    stack_bytes_per_s = (hardware.chip_bandwidth_bytes_per_s or 0) / hardware.memory_stacks
    model_flops, hardware_flops, traffic_bytes = (
        int(ops[name].sum()) for name in ("model_flops", "tensor_flops", "hbm_bytes")
    )
    written_bytes = int(ops["written_bytes"].sum())
    ratio = peak / hardware.lnc / stack_bytes_per_s

    def moved_bytes(*activities: str) -> int:
        return int(intervals.loc[intervals["activity"].isin(activities), "size_bytes"].sum())

    metrics: dict[str, Any] = {
        "instance_type": hardware.instance,
        "total_time": total_s,
        "model_flops": model_flops,
        "hbm_read_bytes": traffic_bytes - written_bytes,
        "hbm_write_bytes": written_bytes,
        "spill_save_bytes": moved_bytes("store activations"),
        "spill_reload_bytes": moved_bytes("load activations"),
        "weight_queue_bytes": int(ops["weight_bytes"].sum()),
        "weight_size_bytes": int(
            program.buffers.query("stage == @stage and space == 'hbm' and kind == 'weights'")["size_bytes"].sum()
        ),
        "peak_flops_bandwidth_ratio": ratio,
    }
    if traffic_bytes:
        metrics["mm_arithmetic_intensity"] = hardware_flops / traffic_bytes
        metrics["mfu_max_achievable_estimated_percent"] = min(
            model_flops / traffic_bytes / (peak / stack_bytes_per_s), 1.0
        )
    if total_s:
        metrics["mfu_estimated_percent"] = model_flops / (peak * total_s)
        metrics["mfu_inst_estimated_percent"] = hardware_flops / (peak * total_s)
        metrics["mbu_estimated_percent"] = traffic_bytes / (stack_bytes_per_s * total_s)
        lanes = {f"{engine}_engine": [engine] for engine in ENGINES} | {
            "dma": ["dma"],
            "total": [*ENGINES, "dma", "link"],
        }
        if record.ranks * record.stages > 1:
            lanes["cc_op"] = ["link"]
            metrics["cc_op_count"] = int((intervals["lane"] == "link").sum())
        for name, members in lanes.items():
            busy_s = (
                float(busy_until_ns(intervals[intervals["lane"].isin(members)], np.array([record.device_ns]))[0])
                / NS_PER_S
            )
            metrics |= {f"{name}_active_time": busy_s, f"{name}_active_time_percent": busy_s / total_s}
    if program.summary.unmodelled_ops:
        metrics["unmodelled_ops"] = program.summary.unmodelled_ops
    return metrics
