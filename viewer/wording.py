"""The sentences that the terminal, the report and the exports share."""

from collections.abc import Callable, Mapping
from typing import Any

from neuronscope.profiler.analysis.diff import Diff
from neuronscope.profiler.analysis.tables import ProgramTables
from neuronscope.traces.debugging import OutputError
from neuronscope.traces.schema import OVERHEAD_ROW, Finding, ProgramRecord
from neuronscope.traces.units import (
    format_bytes,
    format_count,
    format_number,
    format_seconds,
    format_share,
    format_usd,
    plural,
)
from neuronscope.viewer.labels import LANE_NAMES


def core_label(record: ProgramRecord, stage: int) -> str:
    first, noun = stage * record.ranks, "Core" if record.hardware.sbuf_bytes is None else "NeuronCore"
    return f"{noun} {first}" if record.ranks == 1 else f"{noun}s {first}-{first + record.ranks - 1}"


def describe_hardware(record: ProgramRecord) -> str:
    hardware = record.hardware
    used = record.ranks * record.stages * record.replicas
    cores = f"{used} of {plural(hardware.cores, 'logical core' if hardware.lnc > 1 else 'core')}"
    return hardware.instance if hardware.sbuf_bytes is None else f"{hardware.instance} ({hardware.chip}, {cores})"


def describe_workload(program: ProgramTables) -> str:
    record = program.record
    workload, options = record.workload, record.options
    parts = [
        workload["phase"] != "forward" and workload["phase"],
        f"batch {workload['batch']}",
        workload["seq"] and plural(workload["seq"], "token"),
        workload["phase"] == "decode" and f"context {workload['context']:,}",
        f"{format_count(record.parameters)} parameters",
        program.matmul_dtypes and f"{program.matmul_dtypes[0]} matmuls",
        workload["phase"] == "train" and f"optimizer {options['optimizer'] or 'adamw'}",
        options["grad_accum"] > 1 and f"{options['grad_accum']} accumulation steps",
        options["quantize"] != "none" and f"{options['quantize']} weights",
        options.get("kv_dtype") and f"{options['kv_dtype']} cache",
        *(options[name] > 1 and f"{name.upper()} {options[name]}" for name in ("tp", "pp", "dp")),
    ]
    return " · ".join(part for part in parts if isinstance(part, str))


def verdict(program: ProgramTables) -> str:
    """Such as "4.1 ms a token; 71% of it is streaming weights"."""
    summary, ops = program.summary, program.ops
    phase, seq = (program.record.workload[name] for name in ("phase", "seq"))
    per = {
        "decode": f"to check {seq} tokens" if seq else "a token",
        "prefill": "to the first token",
        "train": "a step",
    }.get(phase, "a call")
    if not summary.latency_s:
        return "The program does no work."
    cause, time_s = max(summary.time_by_cause_s.items(), key=lambda item: item[1])
    own = ops[ops["cause"] == cause]
    activity = {
        "communication": "communication between cores",
        "overhead": "launch, host copies and other overhead",
    }.get(cause)
    if cause == "memory":
        kinds = {"streaming weights": own["weight_bytes"].sum(), "spilling activations": own["spill_bytes"].sum()}
        activity = next(
            (name for name, size in kinds.items() if size >= 0.8 * own["hbm_bytes"].sum()),
            "moving data to and from memory",
        )
    elif (host_s := own.loc[own["limiter"] == "host", "time_s"].sum()) > time_s / 2:
        activity, time_s = "falling back to the host", host_s
    elif cause == "compute":
        tensor_share = own.loc[own["model_flops"].fillna(0) > 0, "time_s"].sum() / time_s
        activity = (
            "matrix multiplication"
            if tensor_share >= 0.8
            else "element-wise work"
            if tensor_share <= 0.2
            else "compute"
        )
    return f"{format_seconds(summary.latency_s)} {per}; {format_share(time_s / summary.latency_s)} of it is {activity}."


def describe_band(record: ProgramRecord) -> str:
    return "not validated" if record.error_band is None else f"±{record.error_band:.0%}"


def explain_band(record: ProgramRecord) -> str:
    if record.error_band is None:
        return f"Not validated: {record.error_band_basis}."
    return f"The error band is {describe_band(record)}: {record.error_band_basis}."


def describe_throughput(program: ProgramTables) -> str:
    return f"{format_number(program.summary.throughput_per_s)} {program.summary.throughput_unit}/s"


def describe_queueing(record: ProgramRecord) -> str:
    pace = "one step at a time" if record.queued_ns is None else "with requests queued"
    return pace if record.replicas == 1 else f"{record.replicas} replicas, {pace}"


def describe_cost(program: ProgramTables) -> tuple[str, str]:
    """The figure, and what it rests on."""
    hardware = program.record.hardware
    if hardware.usd_per_hour is None:
        return "unknown", f"{hardware.instance} has no known price"
    date = f" ({hardware.price_date} price)" if hardware.price_date else " (your price)"
    return format_usd(
        program.summary.usd_per_million
    ), f"per million {program.record.unit}, at ${hardware.usd_per_hour:g}/h{date}"


def describe_ratio(ratio: float) -> str:
    if ratio >= 2:
        return f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.3g}×"
    return "same" if abs(ratio - 1) < 0.0005 else ("+" if ratio > 1 else "-") + format_share(abs(ratio - 1))


def outcomes(finding: Finding, program: ProgramTables) -> list[tuple[str, str, str, float]]:
    """For latency and throughput with a finding's change: name, figure, change, and how many times better it is."""
    summary = program.summary
    latency, throughput = finding.latency_s or 0, finding.throughput_per_s or 0
    slower, more = latency / summary.latency_s, throughput / (summary.throughput_per_s or 1)
    return [
        ("Latency", format_seconds(latency), describe_ratio(slower), 1 / slower),
        ("Throughput", f"{format_number(throughput)} {summary.throughput_unit}/s", describe_ratio(more), more),
    ]


def precision_savings(program: ProgramTables) -> list[tuple[str, str, str, str, float]]:
    """Name, the figure at full precision, this run's, the change, and its ratio."""
    summary, full = program.summary, program.record.precision
    assert full is not None
    figures: list[tuple[str, float, float, Callable[[float], str]]] = [
        ("Latency", full.full_latency_s, summary.latency_s, format_seconds),
        ("Weights", full.full_weight_bytes, summary.weight_bytes, format_bytes),
        ("Memory", full.full_peak_memory_bytes, summary.peak_memory_bytes, format_bytes),
    ]
    return [
        (name, show(old), show(new), describe_ratio(new / old), new / old) for name, old, new, show in figures if old
    ]


def describe_output_error(error: OutputError | None) -> str:
    if error is None:
        return "The outputs' error is unknown: it needs real weights, and the model itself to compare with."
    if error.relative_error is None:
        return "The outputs hold NaN or Inf."
    agreement = "" if error.top1_agreement is None else f", top-1 agreement {format_share(error.top1_agreement)}"
    return f"Outputs: relative error {error.relative_error:.3g}, cosine {error.cosine:.5f}{agreement}."


def explain_bound(op: Mapping[str, Any], *, is_fused: bool) -> str:
    """Why an operator has its bound, in its own numbers."""
    intensity, ridge, limiter = op["intensity"], op["ridge"], op["limiter"]
    if op["op"] == OVERHEAD_ROW:
        return "The device's start and finish, and the gaps between kernels."
    if limiter == "host":
        return f"It falls back to the host ({op['host_reason']}). Its time includes its copies and the next launch."
    if op["bound"] is None:
        return "It has no cost rule, so its arithmetic and its bound are unknown, and its time is too low."
    if op["bound"] == "communication":
        return "It passes data between cores: communication-bound."
    if ridge is None:
        reason = "It only moves data: memory-bound."
    elif intensity is None:
        reason = "All its data stays on chip, so it moves no bytes: compute-bound."
    else:
        side = "under" if op["bound"] == "memory" else "over"
        reason = (
            f"{format_number(intensity)} FLOP/byte is {side} the ridge of {format_number(ridge)}: {op['bound']}-bound."
        )
        whose = "These are its kernel's figures, for" if is_fused else "That is for"
        reason += f" {whose} the {LANE_NAMES[op['engine']]} engine in {op['engine_dtype']}."
    if not op["time_s"]:
        return f"{reason} It adds no time, because it is free in its kernel or hides behind DMA."
    if op["bound"] == "memory" and limiter != "dma":
        causes = "padding, prefetched weights or slower instructions"
        return f"{reason} Yet the {LANE_NAMES[limiter]} engine set its time, through {causes}."
    if op["bound"] == "compute" and limiter == "dma":
        return f"{reason} Yet DMA set its time, through small transfers or a queue of weights."
    return reason


def signed_seconds(change_s: float) -> str:
    return ("+" if change_s > 0 else "-" if change_s < 0 else "") + format_seconds(abs(change_s))


def describe_origins(diff: Diff) -> str:
    first, second = diff.before.origin, diff.after.origin
    return f"both {first}" if first == second else f"{first} against {second}"


def diff_verdict(diff: Diff) -> str:
    before, after = diff.before.summary, diff.after.summary
    if not diff.latency_change:
        return f"Latency is the same: {format_seconds(after.latency_s)}."
    changes_s = {cause: after.time_by_cause_s[cause] - time_s for cause, time_s in before.time_by_cause_s.items()}
    cause = max(changes_s, key=lambda cause: changes_s[cause] * diff.latency_change)
    return (
        f"Latency is {format_share(abs(diff.latency_change))} {'higher' if diff.latency_change > 0 else 'lower'}, "
        f"{format_seconds(before.latency_s)} to {format_seconds(after.latency_s)}, mostly in {cause}."
    )


def diff_figures(diff: Diff) -> list[tuple[str, str, str, str, int]]:
    """Name, before, after, the change, and whether that is better (1), worse (-1) or neither."""
    before, after = diff.before.summary, diff.after.summary
    unit = after.throughput_unit if after.throughput_unit == before.throughput_unit else None
    rows = []
    for name, field, show, sign in (
        ("Latency", "latency_s", format_seconds, -1),
        (f"{(unit or 'items').capitalize()} a second", "throughput_per_s", format_number, 1),
        ("Cost per million", "usd_per_million", format_usd, -1),
        ("MFU", "mfu", format_share, 0),
        ("MBU", "mbu", format_share, 0),
        ("Memory", "peak_memory_bytes", format_bytes, -1),
    ):
        old, new = getattr(before, field), getattr(after, field)
        is_comparable = old and new is not None and (unit or field not in ("throughput_per_s", "usd_per_million"))
        better = sign * ((new > old) - (new < old)) if is_comparable else 0
        rows.append((name, show(old), show(new), describe_ratio(new / old) if is_comparable else "", better))
    return rows
