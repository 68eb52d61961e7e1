"""Emulate a program, and write what happened as a trace."""

import pyarrow as pa
from msgspec.structs import asdict, replace

from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.buffer_rows import buffer_rows
from neuronscope.runtime.emulator.cores.kinds import core_of
from neuronscope.runtime.emulator.execution import Execution, program_work, schedule_execution
from neuronscope.runtime.emulator.interval_rows import interval_tables
from neuronscope.runtime.emulator.operator_rows import Row, operator_rows, overhead_row
from neuronscope.runtime.emulator.program_band import program_band
from neuronscope.runtime.emulator.timing import KernelWork
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Hardware, Manifest, ProgramRecord, Trace, make_table
from neuronscope.traces.settings.dtypes import SIZE_BYTES
from neuronscope.traces.units import format_bytes


def emulate(program: Program, *, operators_only: bool = False) -> Trace:
    """Return the trace of one execution of a program. `operators_only` leaves its intervals and buffers empty."""
    works = program_work(program)
    execution = schedule_execution(program, works, program.device)

    ops: list[Row] = []
    buffers: list[Row] = []
    intervals = [make_table("intervals", [])]
    operator_count = sum(len(kernel) for stage in program.stages for kernel in stage.kernels)
    for stage, stage_works in enumerate(works):
        if not operators_only:
            intervals.extend(interval_tables(program, stage, stage_works, execution, len(ops), operator_count + stage))
            buffers.extend(buffer_rows(program, stage, stage_works, execution))
        ops.extend(operator_rows(program, stage, stage_works, execution))
    kernel_count = sum(len(stage.kernels) for stage in program.stages)
    for stage in range(len(works)):
        ops.append(overhead_row(ops, stage, execution, program.options.ranks) | {"kernel": kernel_count + stage})
    for number, row in enumerate(ops):
        row["row"] = number
    for row in ops + buffers:
        row["program"] = 0

    tables = {
        "ops": make_table("ops", ops),
        "intervals": pa.concat_tables(intervals),
        "buffers": make_table("buffers", buffers),
        "executions": make_table("executions", [{"program": 0}]),
    }
    dtypes = {row[column] for row in ops for column in ("dtype", "engine_dtype") if row.get(column)}
    return Trace(Manifest(programs=(program_record(program, works, execution, dtypes),)), tables)


def describe_hardware(device: Device, dtypes: set[str]) -> Hardware:
    """Describe a device for the trace, with its peaks for its own matmul types and for `dtypes`."""
    listed = [dtype for dtype in SIZE_BYTES if dtype in dtypes or dtype in device.matmul_flops_per_s]
    multiplied = [dtype for dtype in listed if device.matmul_dtype(dtype)]
    peaks = {"tensor": {dtype: device.peak_flops_per_s("tensor", dtype) for dtype in multiplied}}
    for engine in device.elements_per_s:
        peaks[engine] = {dtype: device.peak_flops_per_s(engine, dtype) for dtype in listed}
    return Hardware(
        instance=device.name,
        core_kind=device.core_kind,
        chip=device.chip,
        core=device.core,
        cores=device.cores,
        lnc=device.lnc,
        peak_flops_per_s=peaks,
        bandwidth_bytes_per_s=device.bandwidth_bytes_per_s,
        chip_bandwidth_bytes_per_s=device.chip_bandwidth_bytes_per_s,
        memory_stacks=device.memory_stacks,
        memory_bytes=device.memory_bytes,
        sbuf_bytes=device.sbuf_bytes,
        link=_link_name(device),
        host_memory_bytes=device.host_memory_bytes,
        usd_per_hour=device.usd_per_hour,
        price_date=device.price_date,
        price_kind=device.price_kind,
        constants=asdict(device.constants),
    )


def _link_name(device: Device) -> str | None:
    if device.core_kind != "gpu":
        return None
    return "PCIe" if device.topology == "pcie" else "NVLink"


def program_record(
    program: Program, works: list[list[KernelWork]], execution: Execution, dtypes: set[str]
) -> ProgramRecord:
    """Sum up an execution for the trace's manifest. `dtypes` are the types that its operators compute in."""
    graph = program.graph
    options = program.options
    matmul_dtypes = {
        step.dtype for stage in works for work in set(stage) for step in work.steps if step.engine == "tensor"
    }
    band, basis = program_band(program, works, execution)
    return ProgramRecord(
        name=graph.name,
        hardware=replace(describe_hardware(program.device, dtypes), memory_bytes=program.memory_capacity_bytes),
        options=options,
        workload=graph.workload,
        items=graph.workload.items * options.grad_accum,
        unit=graph.workload.unit,
        ranks=options.ranks,
        stages=options.pp,
        replicas=options.dp,
        parameters=program.parameters,
        trained_parameters=program.trainable_parameters if graph.workload.phase == "train" else None,
        weight_bytes=program.weight_bytes,
        model_flops=program.model_flops * options.microbatches * options.grad_accum,
        launch_ns=execution.launch_ns,
        input_copy_ns=execution.input_copy_ns,
        output_copy_ns=execution.output_copy_ns,
        device_ns=execution.device_ns,
        queued_ns=execution.queued_ns,
        error_band=band,
        error_band_basis=basis,
        refusal_codes=_refusal_codes(program),
        notes=graph.notes + core_of(program.device).notes(graph, matmul_dtypes) + _host_memory_notes(program),
    )


def _refusal_codes(program: Program) -> dict[str, str]:
    reasons = {node.host_reason for node in program.graph.nodes}
    return {
        refusal.reason: refusal.code
        for refusal in program.device.refusals
        if refusal.code and refusal.reason in reasons
    }


def _host_memory_notes(program: Program) -> tuple[Note, ...]:
    """Warn if the weights do not fit in the host's memory, through which they are loaded."""
    host_bytes = program.device.host_memory_bytes
    if host_bytes is None or program.weight_bytes <= host_bytes:
        return ()
    warning = Note.warning(
        f"the weights ({format_bytes(program.weight_bytes)}) exceed the host memory of "
        f"{program.device.name} ({format_bytes(host_bytes)}), so loading them may fail. Use a size with more."
    )
    return (warning,)
