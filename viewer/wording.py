"""The words and colours that the terminal, the report and the exports share."""

from neuronscope.profiler.analysis.tables import ProgramTables
from neuronscope.traces.schema import ProgramRecord
from neuronscope.traces.units import format_count, format_number, format_seconds, format_share, format_usd, plural

# From Okabe and Ito's palette for colour-blind readers. Each is legible on white and on black.
CAUSE_COLOURS = {"compute": "#E69F00", "memory": "#2B8FD0", "communication": "#CC79A7", "overhead": "#8C8C8C"}
LANE_NAMES = {
    "tensor": "Tensor",
    "vector": "Vector",
    "scalar": "Scalar",
    "gpsimd": "GpSimd",
    "dma": "DMA",
    "link": "Link",
}


def short_op(op: str) -> str:
    name = op.removeprefix("aten.").removeprefix("neuronscope.")
    return "attention" if "scaled_dot_product" in name else name.strip("_")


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
    by_dtype = program.ops.groupby("dtype")["model_flops"].sum()
    parts = [
        workload["phase"] != "forward" and workload["phase"],
        f"batch {workload['batch']}",
        workload["seq"] and plural(workload["seq"], "token"),
        workload["phase"] == "decode" and f"context {workload['context']:,}",
        f"{format_count(record.parameters)} parameters",
        by_dtype.any() and f"{by_dtype.idxmax()} matmuls",
        options["quantize"] != "none" and f"{options['quantize']} weights",
        *(options[name] > 1 and f"{name.upper()} {options[name]}" for name in ("tp", "pp", "dp")),
    ]
    return " · ".join(part for part in parts if isinstance(part, str))


def verdict(program: ProgramTables) -> str:
    """Such as "4.1 ms a token; 71% of it is streaming weights"."""
    summary, ops = program.summary, program.ops
    per = {"decode": "a token", "prefill": "to the first token"}.get(program.record.workload["phase"], "a call")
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
    elif cause == "compute":
        tensor_share = own.loc[own["limiter"] == "tensor", "time_s"].sum() / time_s
        activity = (
            "matrix multiplication"
            if tensor_share >= 0.8
            else "element-wise work"
            if tensor_share <= 0.2
            else "compute"
        )
    return f"{format_seconds(summary.latency_s)} {per}; {format_share(time_s / summary.latency_s)} of it is {activity}."


def describe_band(record: ProgramRecord) -> str:
    return "not validated" if record.error_band is None else f"± {record.error_band:.0%}"


def explain_band(record: ProgramRecord) -> str:
    if record.error_band is None:
        return f"Not validated: {record.error_band_basis}."
    return f"The error band is {describe_band(record)}: {record.error_band_basis}."


def describe_throughput(program: ProgramTables) -> str:
    return f"{format_number(program.summary.throughput_per_s)} {program.summary.throughput_unit}/s"


def describe_cost(program: ProgramTables) -> tuple[str, str]:
    """The figure, and what it rests on."""
    hardware = program.record.hardware
    if hardware.usd_per_hour is None:
        return "unknown", f"{hardware.instance} has no known price"
    date = f" ({hardware.price_date} price)" if hardware.price_date else ""
    return format_usd(
        program.summary.usd_per_million
    ), f"per million {program.record.unit}, at ${hardware.usd_per_hour:g}/h{date}"


def describe_unmodelled(names: list[str]) -> str:
    return f"Unmodelled operators, charged for their bytes alone, so the time is too low: {', '.join(names)}."
