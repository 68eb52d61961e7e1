"""Emulate a program, and write what happened as a trace."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict

from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.emulator.buffer_rows import buffer_rows
from neuronscope.runtime.emulator.critical_path import blame_kernels
from neuronscope.runtime.emulator.execution import Execution, program_work, schedule_execution
from neuronscope.runtime.emulator.operator_rows import Row, kernel_intervals, kernel_rows
from neuronscope.runtime.emulator.timing import KernelWork
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.hardware.error_band import error_band
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import (
    COUNT_COLUMNS,
    OVERHEAD_ROW,
    TABLES,
    Hardware,
    Manifest,
    ProgramRecord,
    Trace,
    make_table,
)
from neuronscope.traces.settings.dtypes import SIZE_BYTES
from neuronscope.traces.units import format_bytes


def emulate(program: Program) -> Trace:
    """A trace of one execution."""
    demands = program_work(program)
    execution = schedule_execution(program, demands, program.device)
    rows: dict[str, list[Row]] = {"ops": [], "buffers": [], "executions": [{}]}
    intervals = [make_table("intervals", [])]
    for index, stage_demands in enumerate(demands):
        intervals += _record_stage(program, index, stage_demands, execution, rows["ops"])
        rows["buffers"] += buffer_rows(program, index, stage_demands, execution)
    rows["ops"].append(_overhead_row(rows["ops"], execution.device_ns, program.options.tp))
    for table in rows.values():
        for row in table:
            row["program"] = 0
    dtypes = {row[column] for row in rows["ops"] for column in ("dtype", "engine_dtype") if row.get(column)}
    tables = {name: make_table(name, rows[name]) if name in rows else pa.concat_tables(intervals) for name in TABLES}
    return Trace(Manifest(programs=(program_record(program, execution, dtypes),)), tables)


def _record_stage(
    program: Program, index: int, demands: list[KernelWork], execution: Execution, ops: list[Row]
) -> list[pa.Table]:
    """Adds to `ops`, and gives the intervals."""
    schedule, kernels = execution.schedules[index], program.stages[index].kernels
    durations_ns = [each.duration_ns for each in execution.schedules]
    is_slowest = index == durations_ns.index(max(durations_ns))
    first_kernel = sum(len(stage.kernels) for stage in program.stages[:index])
    blames = blame_kernels(schedule)
    first_rows: list[int] = []
    spans: dict[int, list[tuple[Any, ...]]] = defaultdict(list)  # By how often they occur.
    for number, (kernel, demand, slot) in enumerate(zip(kernels, demands, schedule.slots, strict=True)):
        first_rows.append(len(ops))
        starts_ns = execution.starts_of(index, number)
        place = {
            "kernel": first_kernel + number,
            "stage": index,
            "ranks": program.options.tp,
            "start_ns": starts_ns[0] + slot.start_ns,
            "duration_ns": starts_ns[-1] - starts_ns[0] + slot.end_ns - slot.start_ns,
        }
        # The critical path runs through every stage once, and through the slowest for every microbatch.
        for row in kernel_rows(
            kernel, demand, slot, blames[number], len(starts_ns), len(starts_ns) if is_slowest else 1
        ):
            ops.append(row | place | {"row": len(ops)})
        spans[len(starts_ns)] += [(first_rows[-1] + at, *rest) for at, *rest in kernel_intervals(demand, slot)]
    for prefetch in schedule.prefetches:
        consumer = max(demands[prefetch.kernel].transfers, key=lambda transfer: transfer.early_bytes).position
        spans[len(execution.starts_of(index, prefetch.kernel))].append(
            (
                first_rows[prefetch.kernel] + consumer,
                "dma",
                "prefetch weights",
                prefetch.start_ns,
                prefetch.end_ns,
                prefetch.size_bytes,
            )
        )
    starts = list(enumerate(execution.starts_ns[index]))
    return [table for count, own in spans.items() for table in _intervals(own, index, starts[-count:])]


def _intervals(spans: list[tuple[Any, ...]], stage: int, starts: list[tuple[int, int]]) -> Iterator[pa.Table]:
    """The same spans for each microbatch, from its start."""
    schema, spans = TABLES["intervals"], [span for span in spans if span[4] > span[3]]
    names = "row", "lane", "activity", "start_ns", "end_ns", "size_bytes"
    columns = {name: pa.array([span[at] for span in spans], schema.field(name).type) for at, name in enumerate(names)}
    for microbatch, offset_ns in starts:
        same = {
            name: np.full(len(spans), value)
            for name, value in (("program", 0), ("stage", stage), ("microbatch", microbatch))
        }
        shifted = {name: columns[name].to_numpy() + offset_ns for name in ("start_ns", "end_ns")}
        yield pa.table(columns | same | shifted, schema=schema)


def _overhead_row(ops: list[Row], device_ns: int, ranks: int) -> Row:
    """The device's start and finish, and the gaps between kernels."""
    return dict.fromkeys(COUNT_COLUMNS, 0) | {
        "row": len(ops),
        "op": OVERHEAD_ROW,
        "module": "",
        "kernel": ops[-1]["kernel"] + 1 if ops else 0,
        "stage": 0,
        "ranks": ranks,
        "limiter": "overhead",
        "start_ns": 0,
        "duration_ns": device_ns,
        "time_ns": device_ns - sum(row["time_ns"] for row in ops),
        "modelled": True,
    }


def describe_hardware(device: Device, dtypes: set[str]) -> Hardware:
    """Peaks are given for the device's own matmul types, and for `dtypes`."""
    names = [dtype for dtype in SIZE_BYTES if dtype in dtypes or dtype in device.matmul_flops_per_s]
    peaks = {
        engine: {dtype: device.peak_flops_per_s(engine, dtype) for dtype in names} for engine in device.elements_per_s
    }
    tensor = {dtype: device.peak_flops_per_s("tensor", dtype) for dtype in names if device.matmul_dtype(dtype)}
    return Hardware(
        instance=device.name,
        chip=device.chip,
        core=device.core,
        cores=device.cores,
        lnc=device.lnc,
        peak_flops_per_s={"tensor": tensor} | peaks,
        bandwidth_bytes_per_s=device.bandwidth_bytes_per_s,
        chip_bandwidth_bytes_per_s=device.chip_bandwidth_bytes_per_s,
        memory_stacks=device.memory_stacks,
        memory_bytes=device.memory_bytes,
        sbuf_bytes=device.sbuf_bytes,
        host_memory_bytes=device.host_memory_bytes,
        usd_per_hour=device.usd_per_hour,
        price_date=device.price_date,
        constants=asdict(device.constants),
    )


def program_record(program: Program, execution: Execution, dtypes: set[str]) -> ProgramRecord:
    graph, options = program.graph, program.options
    band, basis = error_band(program.device, graph.workload, options)
    if any(node.host_reason or node.declared for node in graph.nodes):
        band, basis = None, "no measured model had custom operators, or operators on the host"
    notes, host_bytes = graph.notes, program.device.host_memory_bytes
    if host_bytes is not None and program.weight_bytes > host_bytes:
        notes += (
            Note.warning(
                f"the weights ({format_bytes(program.weight_bytes)}) exceed the host memory of "
                f"{program.device.name} ({format_bytes(host_bytes)}), so loading them may fail. Use a size with more."
            ),
        )
    return ProgramRecord(
        name=graph.name,
        hardware=describe_hardware(program.device, dtypes),
        options=options,
        workload=graph.workload,
        items=graph.workload.items * options.grad_accum,
        unit=graph.workload.unit,
        ranks=options.tp,
        stages=options.pp,
        replicas=options.dp,
        parameters=program.parameters,
        weight_bytes=program.weight_bytes,
        model_flops=program.model_flops * options.microbatches * options.grad_accum,
        launch_ns=execution.launch_ns,
        input_copy_ns=execution.input_copy_ns,
        output_copy_ns=execution.output_copy_ns,
        device_ns=execution.device_ns,
        queued_ns=execution.queued_ns,
        error_band=band,
        error_band_basis=basis,
        notes=notes,
    )
