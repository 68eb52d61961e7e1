"""The sentences that the terminal, the report and the exports share."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import asdict

from neuronscope.profiler.analysis.operators import UNCLASSIFIED
from neuronscope.profiler.analysis.tables import ProgramTables
from neuronscope.traces.debugging import OutputError
from neuronscope.traces.schema import OVERHEAD_ROW, WHOLE_GRAPH_ROW, Finding, ProgramRecord
from neuronscope.traces.units import (
    UNKNOWN,
    format_bytes,
    format_count,
    format_number,
    format_seconds,
    format_share,
    format_usd,
    plural,
)
from neuronscope.viewer.wording.labels import LANE_NAMES


def core_label(record: ProgramRecord, stage: int) -> str:
    if record.measured:
        return record.hardware.instance
    first, noun = stage * record.ranks, "Core" if record.hardware.sbuf_bytes is None else "NeuronCore"
    return f"{noun} {first}" if record.ranks == 1 else f"{noun}s {first}-{first + record.ranks - 1}"


def describe_hardware(record: ProgramRecord) -> str:
    hardware = record.hardware
    if hardware.cores is None or hardware.sbuf_bytes is None:
        return hardware.instance
    used = record.ranks * record.stages * record.replicas
    cores = f"{used} of {plural(hardware.cores, 'logical core' if hardware.lnc > 1 else 'core')}"
    return f"{hardware.instance} ({hardware.chip}, {cores})"


def describe_workload(program: ProgramTables) -> str:
    record = program.record
    if record.measured:
        tool = "PyTorch's profiler" if record.measured.tool == "pytorch" else "AWS's profiler"
        return " · ".join((f"recorded by {tool}", *(f"{dtype} matmuls" for dtype in program.matmul_dtypes[:1])))
    workload, options = record.workload, record.options
    assert workload is not None
    assert options is not None
    parts = [
        workload.phase != "forward" and workload.phase,
        f"batch {workload.batch}",
        workload.seq and plural(workload.seq, "token"),
        workload.phase == "decode" and f"context {workload.context:,}",
        f"{format_count(record.parameters)} parameters",
        program.matmul_dtypes and f"{program.matmul_dtypes[0]} matmuls",
        workload.phase == "train" and f"optimizer {options.optimizer or 'adamw'}",
        options.grad_accum > 1 and f"{options.grad_accum} accumulation steps",
        options.quantize != "none" and f"{options.quantize} weights",
        options.kv_dtype and f"{options.kv_dtype} cache",
        *(getattr(options, name) > 1 and f"{name.upper()} {getattr(options, name)}" for name in ("tp", "pp", "dp")),
    ]
    return " · ".join(part for part in parts if isinstance(part, str))


def settings_of(record: ProgramRecord) -> dict[str, Any]:
    """Return the workload and the options by name. A measurement has none."""
    if record.workload is None or record.options is None:
        return {}
    return asdict(record.workload) | asdict(record.options)


def _main_cause(program: ProgramTables) -> tuple[str, float]:
    return max(
        ((cause, time_s or 0) for cause, time_s in program.summary.time_by_cause_s.items()), key=lambda item: item[1]
    )


def _measured_verdict(program: ProgramTables) -> str:
    whole = f"{format_seconds(program.whole_s)} {'recorded' if program.record.knows_host else 'on the device'}"
    if (program.ops["op"] == WHOLE_GRAPH_ROW).any():
        busiest = sorted(program.busy_shares.items(), key=lambda item: -item[1])[:1]
        return (
            whole
            + "".join(f"; {LANE_NAMES[lane]} is busy for {format_share(share)} of it" for lane, share in busiest)
            + "."
        )
    cause, time_s = _main_cause(program)
    bounds = (
        {"compute": "compute-bound", "memory": "memory-bound"} if program.record.knows_host else {"memory": "DMA alone"}
    )
    activity = (bounds | {"overhead": "idle or overhead"}).get(cause, cause)
    return f"{whole}; {format_share(time_s / program.whole_s)} of it is {activity}."


def describe_unclassified(program: ProgramTables) -> str | None:
    time_s = program.summary.time_by_cause_s.get(UNCLASSIFIED)
    if not time_s or (program.ops["op"] == WHOLE_GRAPH_ROW).any():
        return None
    busy_s = program.ops.loc[program.ops["op"] != OVERHEAD_ROW, "time_s"].sum()
    return (
        f"{format_share(time_s / busy_s)} of the operators' time could not be classified, and its FLOPs may be missing."
    )


def verdict(program: ProgramTables) -> str:
    """Such as "4.1 ms a token; 71% of it is streaming weights"."""
    workload = program.record.workload
    if workload is None:
        return _measured_verdict(program)
    ops = program.ops
    phase, seq = workload.phase, workload.seq
    per = {
        "decode": f"to check {seq} tokens" if seq else "a token",
        "prefill": "to the first token",
        "train": "a step",
    }.get(phase, "a call")
    if not program.whole_s:
        return "The program does no work."
    cause, time_s = _main_cause(program)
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
    return f"{format_seconds(program.whole_s)} {per}; {format_share(time_s / program.whole_s)} of it is {activity}."


def describe_busy(program: ProgramTables) -> str:
    return (
        " · ".join(f"{LANE_NAMES[lane]} {format_share(share)}" for lane, share in program.busy_shares.items())
        or UNKNOWN
    )


def describe_band(record: ProgramRecord) -> str:
    if record.measured:
        return "the whole recording" if record.knows_host else "the host was not recorded"
    return "not validated" if record.error_band is None else f"±{record.error_band:.0%}"


def explain_band(record: ProgramRecord) -> str:
    if record.measured:
        return "These times were measured, not emulated."
    if record.error_band is None:
        return f"Not validated: {record.error_band_basis}."
    return f"The error band is {describe_band(record)}: {record.error_band_basis}."


def describe_throughput(program: ProgramTables) -> str:
    if program.summary.throughput_per_s is None:
        return UNKNOWN
    return f"{format_number(program.summary.throughput_per_s)} {program.summary.throughput_unit}/s"


def describe_queueing(record: ProgramRecord) -> str:
    if record.measured:
        return "the file counts no samples"
    pace = "one step at a time" if record.queued_ns is None else "with requests queued"
    return pace if record.replicas == 1 else f"{record.replicas} replicas, {pace}"


def describe_cost(program: ProgramTables) -> tuple[str, str]:
    """The figure, and what it rests on."""
    hardware = program.record.hardware
    if program.record.measured:
        return UNKNOWN, ""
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
    slower, more = latency / program.whole_s, throughput / (summary.throughput_per_s or 1)
    return [
        ("Latency", format_seconds(latency), describe_ratio(slower), 1 / slower),
        ("Throughput", f"{format_number(throughput)} {summary.throughput_unit}/s", describe_ratio(more), more),
    ]


def precision_savings(program: ProgramTables) -> list[tuple[str, str, str, str, float]]:
    """Name, the figure at full precision, this run's, the change, and its ratio."""
    summary, full = program.summary, program.record.precision
    assert full is not None
    figures: list[tuple[str, float, float, Callable[[float], str]]] = [
        ("Latency", full.full_latency_s, program.whole_s, format_seconds),
        ("Weights", full.full_weight_bytes, summary.weight_bytes or 0, format_bytes),
        ("Memory", full.full_peak_memory_bytes, summary.peak_memory_bytes or 0, format_bytes),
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


def explain_bound(op: Mapping[str, Any], *, is_fused: bool, is_measured: bool) -> str:
    """Why an operator has its bound, in its own numbers."""
    intensity, ridge, limiter = op["intensity"], op["ridge"], op["limiter"]
    if op["op"] == OVERHEAD_ROW:
        return (
            "Time in which no operator ran."
            if is_measured
            else "The device's start and finish, and the gaps between kernels."
        )
    if op["bound"] is None and is_measured:
        return "Its bound is unknown: that needs its FLOPs, its bytes and the device's peaks."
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
    if is_measured:
        return reason
    if not op["time_s"]:
        return f"{reason} It adds no time, because it is free in its kernel or hides behind DMA."
    if op["bound"] == "memory" and limiter != "dma":
        causes = "padding, prefetched weights or slower instructions"
        return f"{reason} Yet the {LANE_NAMES[limiter]} engine set its time, through {causes}."
    if op["bound"] == "compute" and limiter == "dma":
        return f"{reason} Yet DMA set its time, through small transfers or a queue of weights."
    return reason
