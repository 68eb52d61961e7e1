"""The hardware, workload and options that a program ran with, in words."""

from typing import Any

from msgspec.structs import asdict

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.traces.schema import ProgramRecord
from neuronscope.traces.settings.options import Options
from neuronscope.traces.settings.workload import Workload
from neuronscope.traces.units import format_count, plural

# The report shows the hardware in a list of its own.
_HARDWARE_OPTIONS = ("instance", "device_text")


def describe_cores(record: ProgramRecord, stage: int) -> str:
    """Name the cores that run a stage, such as "NeuronCores 2-3"."""
    if record.measured:
        return record.hardware.instance
    noun = "Core" if record.hardware.sbuf_bytes is None else "NeuronCore"
    first = stage * record.ranks
    if record.ranks == 1:
        return f"{noun} {first}"
    return f"{noun}s {first}-{first + record.ranks - 1}"


def describe_hardware(record: ProgramRecord) -> str:
    hardware = record.hardware
    if hardware.cores is None or hardware.sbuf_bytes is None:
        return hardware.instance
    used = record.ranks * record.stages * record.replicas
    noun = "logical core" if hardware.lnc > 1 else "core"
    return f"{hardware.instance} ({hardware.chip}, {used} of {plural(hardware.cores, noun)})"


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
        f"{format_count(record.parameters)} parameters",
        *_matmul_parts(program),
        *_option_parts(record.options, record.workload),
    ]
    return " · ".join(parts)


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


def _describe_setting(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value)
