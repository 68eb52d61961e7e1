"""Read the JSON stream of AWS's `neuron-monitor`. Whatever is missing or malformed becomes unknown."""

import json
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

from msgspec.structs import replace

from neuronscope.traces.live.reading import PERCENTILES, CoreUse, Instance, LoadedModel, Process, Reading, added
from neuronscope.traces.units import MIB

MAX_REPORT_BYTES = 16 * MIB
MAX_CORES = 4096


def _at(value: Any, path: str, kind: Any = dict) -> Any:
    for key in path.split():
        value = value.get(key) if isinstance(value, dict) else None
    if kind in (int, float):
        is_number = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e30
        return kind(value) if is_number and math.isfinite(value) else None
    return value if isinstance(value, kind) and value != "" else None


def _numbers(value: Any, path: str, kind: Any = int, scale: float = 1) -> Any:
    group = _at(value, path) or {}
    found = {key: _at({"it": item}, "it", kind) for key, item in group.items()}
    return {key: number * scale for key, number in found.items() if number is not None} or None


def _by_core(value: Any, path: str) -> dict[int, Any]:
    return {
        int(key): item
        for key, item in (_at(value, path) or {}).items()
        if key.isdecimal() and len(key) < 5 and int(key) < MAX_CORES
    }


def _percentiles(value: Any, path: str) -> dict[int, float] | None:
    found = _numbers(value, path, float) or {}
    return {percentile: found[f"p{percentile}"] for percentile in PERCENTILES if f"p{percentile}" in found} or None


def _model(entry: Any) -> LoadedModel:
    memory: dict[int, dict[str, int]] = {}
    for subgraph in (_at(entry, "subgraphs") or {}).values():
        if (core := _at(subgraph, "neuroncore_index", int)) is not None:
            memory[core] = (
                added([memory.get(core), _numbers(subgraph, "memory_used_bytes usage_breakdown neuron_device")]) or {}
            )
    name, is_running = _at(entry, "name", str) or "model", bool(_at(entry, "is_running", bool))
    return LoadedModel(name=name, model_id=_at(entry, "model_id", int), is_running=is_running, memory_bytes=memory)


def _process(entry: Any) -> Process:
    pid, report = _at(entry, "pid", int), _at(entry, "report")
    breakdown = _at(report, "memory_used neuron_runtime_used_bytes usage_breakdown")
    counters, memory = (
        _by_core(report, "neuroncore_counters neuroncores_in_use"),
        _by_core(breakdown, "neuroncore_memory_usage"),
    )
    cores = {}
    for core in sorted(counters.keys() | memory.keys()):
        values = _numbers(counters.get(core), "", float) or {}
        cores[core] = CoreUse(
            utilization=values["neuroncore_utilization"] / 100 if "neuroncore_utilization" in values else None,
            flops_per_s=values.get("effective_flops", values.get("flops")),
            memory_bytes=_numbers(memory.get(core), "") or ({} if memory else None),
        )
    stats = _at(report, "execution_stats")
    period_s, outcomes = _at(stats, "period", float), _numbers(stats, "execution_summary")
    finished = sum(count for name, count in (outcomes or {}).items() if name.startswith("completed"))
    return Process(
        pid=pid,
        tag=_at(entry, "neuron_runtime_tag", str) or str(pid or "unknown"),
        cores=cores,
        models=[_model(model) for model in _at(report, "memory_used loaded_models", list) or ()],
        host_bytes=_numbers(breakdown, "host"),
        cpu_shares=_numbers(report, "neuron_runtime_vcpu_usage vcpu_usage", float, 0.01),
        period_s=period_s,
        outcomes=outcomes,
        errors=_numbers(stats, "error_summary"),
        executions_per_s=finished / period_s if outcomes and period_s else None,
        latency_s=_percentiles(stats, "latency_stats total_latency"),
        device_latency_s=_percentiles(stats, "latency_stats device_latency"),
    )


def parse_report(report: dict[str, Any]) -> Reading:
    entries = _at(report, "neuron_runtime_data", list)
    processes = [_process(entry) for entry in entries or () if isinstance(entry, dict)]
    hardware = _at(report, "neuron_hardware_info")
    chips, per_chip, chip_bytes = (
        _at(hardware, key, int)
        for key in ("neuron_device_count", "neuroncore_per_device_count", "neuron_device_memory_size")
    )
    seen = max((core + 1 for process in processes for core in process.cores), default=0)
    instance = Instance(
        name=_at(report, "instance_info instance_type", str),
        chip=_at(hardware, "neuron_device_type", str),
        generation=_at(hardware, "neuroncore_version", str),
        lnc=_at(hardware, "logical_neuroncore_config", int),
        cores=min(max((chips or 0) * (per_chip or 0), seen), MAX_CORES),
        cores_per_chip=per_chip or None,
        core_memory_bytes=chip_bytes // per_chip if chip_bytes and per_chip else None,
    )
    return Reading(
        origin="emulated" if report.get("origin") == "emulated" else "measured",
        instances=[instance],
        processes=processes,
        cpu_shares=_numbers(report, "system_data vcpu_usage average_usage", float, 0.01),
        cpu_count=len(_at(report, "system_data vcpu_usage usage_data") or ()) or None,
        host_bytes={
            key: size for key, size in (_numbers(report, "system_data memory_info") or {}).items() if key != "period"
        }
        or None,
        problem="The report does not list its processes." if entries is None else None,
    )


def _documents(stream: BinaryIO) -> Iterator[Any]:
    """One a line, as `neuron-monitor` writes them, or indented, as `jq` does. None for each that is broken."""
    pending = bytearray()
    while line := stream.readline(MAX_REPORT_BYTES):
        if line.startswith(b"{") and pending:
            pending.clear()
            yield None
        pending += line
        is_open = (
            pending.startswith((b"{\n", b"{\r\n")) and not line.startswith(b"}") and len(pending) < MAX_REPORT_BYTES
        )
        if not is_open:
            try:
                yield from [json.loads(pending)] if pending.strip() else []
            except (ValueError, RecursionError):
                yield None
            pending.clear()


def read_stream(stream: BinaryIO) -> Iterator[Reading]:
    latest = Reading(origin="measured")
    totals: dict[int | None, dict[str, int] | None] = {}
    for document in _documents(stream):
        if isinstance(document, dict):
            latest = parse_report(document)
            if not latest.problem:
                totals = {item.pid: added([totals.get(item.pid), item.outcomes]) for item in latest.processes}
            yield replace(latest, processes=[replace(item, totals=totals.get(item.pid)) for item in latest.processes])
        else:
            yield Reading(
                origin=latest.origin, instances=latest.instances, problem="The last line was not a whole report."
            )
