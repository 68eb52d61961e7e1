"""The hardware, workload and options that a program ran with, in words."""

from typing import Any

from msgspec.structs import asdict

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.schema import ProgramRecord
from neuronscope.traces.settings.options import Options
from neuronscope.traces.settings.workload import Workload
from neuronscope.traces.units import (
    UNKNOWN,
    describe_nodes,
    format_bandwidth,
    format_bytes,
    format_count,
    format_flops,
    plural,
)
from neuronscope.traces.vocabulary import vocabulary_of

# The report shows the hardware in a list of its own.
_HARDWARE_OPTIONS = ("instance", "device_text")
_NEURON_CONSTANTS = ("engine_overlap", "weight_overlap", "tile_stall_cycles", "collective_dma_share")
_GPU_CONSTANTS = ("matmul_efficiency", "attention_efficiency", "memory_overlap")


def describe_cores(record: ProgramRecord, stage: int) -> str:
    """Name the cores that run a stage, such as "NeuronCores 2-3"."""
    if record.measured:
        return record.hardware.instance
    noun = vocabulary_of(record).core_title
    first = stage * record.ranks
    if record.ranks == 1:
        return f"{noun} {first}"
    return f"{noun}s {first}-{first + record.ranks - 1}"


def describe_hardware(record: ProgramRecord) -> str:
    hardware = record.hardware
    rented = describe_nodes(hardware.instance, record.options.nodes if record.options else 1)
    if hardware.cores is None or hardware.core_kind == "roofline":
        return rented
    noun = "logical core" if hardware.lnc > 1 else vocabulary_of(record).core
    return f"{rented} ({hardware.chip}, {record.used_cores:,} of {plural(hardware.cores, noun)})"


def describe_workload(program: ProgramTables) -> str:
    """Describe what one call does, such as "prefill · batch 1 · 128 tokens · 1.24 B parameters · bf16 matmuls"."""
    record = program.record
    if record.measured:
        tool = "PyTorch's profiler" if record.measured.tool == "pytorch" else "AWS's profiler"
        return " · ".join([f"recorded by {tool}", *_matmul_parts(program)])
    assert record.workload is not None
    assert record.options is not None
    parts = [
        *_workload_parts(record.workload),
        _describe_parameters(record),
        *_matmul_parts(program),
        *_option_parts(record.options, record.workload),
    ]
    return " · ".join(parts)


def _describe_parameters(record: ProgramRecord) -> str:
    text = f"{format_count(record.parameters)} parameters"
    if record.trained_parameters in (None, record.parameters):
        return text
    return f"{text}, {format_count(record.trained_parameters)} trained"


def _workload_parts(workload: Workload) -> list[str]:
    parts = []
    if workload.phase != "forward":
        parts.append(workload.phase)
    parts.append(f"batch {workload.batch}")
    if workload.seq:
        parts.append(plural(workload.seq, "token"))
    if workload.phase == "decode":
        parts.append(f"context {workload.context:,}")
    return parts


def _matmul_parts(program: ProgramTables) -> list[str]:
    if not program.matmul_dtypes:
        return []
    return [f"{program.matmul_dtypes[0]} matmuls"]


def _option_parts(options: Options, workload: Workload) -> list[str]:
    parts = []
    if workload.phase == "train":
        parts.append(f"optimizer {options.optimizer or 'adamw'}")
    if options.grad_accum > 1:
        parts.append(f"{options.grad_accum} accumulation steps")
    if options.quantize != "none":
        parts.append(f"{options.quantize} weights")
    if options.kv_dtype:
        parts.append(f"{options.kv_dtype} cache")
    for name, degree in ("TP", options.tp), ("EP", options.ep), ("PP", options.pp), ("DP", options.dp):
        if degree > 1:
            parts.append(f"{name} {degree}")
    if options.zero:
        parts.append(f"ZeRO-{options.zero}")
    if options.sequence_parallel:
        parts.append("sequence parallel")
    if options.recompute in ("selective", "full"):
        parts.append(f"{options.recompute} recomputation")
    if options.master_weights:
        parts.append("master weights")
    return parts


def setting_rows(record: ProgramRecord) -> dict[str, str]:
    """Return each value of the workload and the options that is set, by its flag's name. A measurement has none."""
    if record.workload is None or record.options is None:
        return {}
    settings = asdict(record.workload) | asdict(record.options)
    return {
        name.replace("_", "-"): _describe_setting(value)
        for name, value in settings.items()
        if value is not None and name not in _HARDWARE_OPTIONS
    }


def hardware_rows(program: ProgramTables) -> dict[str, str]:
    """Return the figures of the hardware that a program's times rest on, by name."""
    hardware = program.record.hardware
    core = vocabulary_of(program.record).core
    rows = {"instance": hardware.instance}
    if hardware.cores:
        rows[f"{core}s"] = f"{hardware.cores} × {hardware.core}{', in pairs' if hardware.lnc > 1 else ''}"
    if hardware.link and hardware.cores and hardware.cores > 1:
        rows["links"] = hardware.link
    for dtype, peak in hardware.peak_flops_per_s.get("tensor", {}).items():
        if dtype in program.matmul_dtypes:
            rows[f"{dtype} peak"] = f"{format_flops(peak)}/s a {core}"
    rows["bandwidth"] = rows["memory"] = UNKNOWN
    if hardware.bandwidth_bytes_per_s:
        rows["bandwidth"] = f"{format_bandwidth(hardware.bandwidth_bytes_per_s)} a {core}"
    if hardware.memory_bytes:
        rows["memory"] = f"{format_bytes(hardware.memory_bytes)} a {core}"
    if hardware.sbuf_bytes:
        rows["SBUF"] = f"{format_bytes(hardware.sbuf_bytes)} a {core}"
    return rows


def constant_rows(record: ProgramRecord) -> dict[str, str]:
    """Return the timing constants, by name. Those of another kind of core are left out."""
    hardware = record.hardware
    constants = {name: value for name, value in hardware.constants.items() if value is not None}
    if hardware.core_kind == "neuron":
        return {name: f"{value:g}" for name, value in constants.items() if name not in _GPU_CONSTANTS}
    return {
        name.replace("dma_", "memory_"): f"{value:g}"
        for name, value in constants.items()
        if name not in _NEURON_CONSTANTS
    }


def describe_space(space: str, record: ProgramRecord) -> str:
    """Name the device's memory ("hbm") or a NeuronCore's buffer ("sbuf"), at the start of a title."""
    name = vocabulary_of(record).memory if space == "hbm" else "SBUF"
    return name[0].upper() + name[1:]


def _describe_setting(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value)
