"""Read the JSON stream of AWS's `neuron-monitor`. Whatever is missing or malformed becomes unknown."""

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

from msgspec.structs import replace

from neuronscope.traces.live.reading import PERCENTILES, CoreUse, Instance, LoadedModel, Process, Reading, added
from neuronscope.traces.units import MIB

MAX_REPORT_BYTES = 16 * MIB
MAX_CORES = 4096


def read_stream(stream: BinaryIO) -> Iterator[Reading]:
    """Yield a reading for each report of a stream, with each process's outcomes added up since it first appeared."""
    latest = Reading(origin="measured")
    totals: dict[int | None, dict[str, int] | None] = {}
    for document in _documents(stream):
        if not isinstance(document, dict):
            problem = "The last line was not a whole report."
            yield Reading(origin=latest.origin, instances=latest.instances, problem=problem)
            continue
        latest = parse_report(document)
        if not latest.problem:
            totals = {process.pid: added([totals.get(process.pid), process.outcomes]) for process in latest.processes}
        processes = [replace(process, totals=totals.get(process.pid)) for process in latest.processes]
        yield replace(latest, processes=processes)


def _documents(stream: BinaryIO) -> Iterator[Any]:
    """Yield each JSON document of a stream, or None for one that is broken.

    A document is either one line, as `neuron-monitor` writes it, or indented over many, as `jq` does.
    """
    pending = bytearray()
    while line := stream.readline(MAX_REPORT_BYTES):
        if line.startswith(b"{") and pending:
            # A new document starts before the last one has ended.
            pending.clear()
            yield None
        pending += line
        is_indented = pending.startswith((b"{\n", b"{\r\n"))
        if is_indented and not line.startswith(b"}") and len(pending) < MAX_REPORT_BYTES:
            continue
        if pending.strip():
            yield _parse_json(pending)
        pending.clear()


def _parse_json(text: bytearray) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def parse_report(report: dict[str, Any]) -> Reading:
    """Turn one of `neuron-monitor`'s reports into a reading."""
    entries = _at(report, "neuron_runtime_data", list)
    processes = [_process(entry) for entry in entries or () if isinstance(entry, dict)]
    host_bytes = _numbers(report, "system_data.memory_info") or {}
    host_bytes.pop("period", None)
    cpus = _at(report, "system_data.vcpu_usage.usage_data")
    return Reading(
        origin="emulated" if report.get("origin") == "emulated" else "measured",
        instances=[_instance(report, processes)],
        processes=processes,
        cpu_shares=_numbers(report, "system_data.vcpu_usage.average_usage", float, scale=0.01),
        cpu_count=len(cpus) if cpus else None,
        host_bytes=host_bytes or None,
        problem="The report does not list its processes." if entries is None else None,
    )


def _instance(report: dict[str, Any], processes: list[Process]) -> Instance:
    hardware = _at(report, "neuron_hardware_info")
    chips = _at(hardware, "neuron_device_count", int)
    cores_per_chip = _at(hardware, "neuroncore_per_device_count", int)
    chip_memory_bytes = _at(hardware, "neuron_device_memory_size", int)
    declared_cores = (chips or 0) * (cores_per_chip or 0)
    seen_cores = max((core + 1 for process in processes for core in process.cores), default=0)
    return Instance(
        name=_at(report, "instance_info.instance_type", str),
        chip=_at(hardware, "neuron_device_type", str),
        generation=_at(hardware, "neuroncore_version", str),
        lnc=_at(hardware, "logical_neuroncore_config", int),
        cores=min(max(declared_cores, seen_cores), MAX_CORES),
        cores_per_chip=cores_per_chip or None,
        core_memory_bytes=chip_memory_bytes // cores_per_chip if chip_memory_bytes and cores_per_chip else None,
    )


def _process(entry: dict[str, Any]) -> Process:
    pid = _at(entry, "pid", int)
    report = _at(entry, "report")
    breakdown = _at(report, "memory_used.neuron_runtime_used_bytes.usage_breakdown")
    stats = _at(report, "execution_stats")
    period_s = _at(stats, "period", float)
    outcomes = _numbers(stats, "execution_summary")
    executions_per_s = None
    if outcomes and period_s:
        completed = sum(count for name, count in outcomes.items() if name.startswith("completed"))
        executions_per_s = completed / period_s
    return Process(
        pid=pid,
        tag=_at(entry, "neuron_runtime_tag", str) or str(pid or "unknown"),
        cores=_core_uses(report, breakdown),
        models=[_model(model) for model in _at(report, "memory_used.loaded_models", list) or ()],
        host_bytes=_numbers(breakdown, "host"),
        cpu_shares=_numbers(report, "neuron_runtime_vcpu_usage.vcpu_usage", float, scale=0.01),
        period_s=period_s,
        outcomes=outcomes,
        errors=_numbers(stats, "error_summary"),
        executions_per_s=executions_per_s,
        latency_s=_percentiles(stats, "latency_stats.total_latency"),
        device_latency_s=_percentiles(stats, "latency_stats.device_latency"),
    )


def _core_uses(report: Any, breakdown: Any) -> dict[int, CoreUse]:
    counters_by_core = _by_core(report, "neuroncore_counters.neuroncores_in_use")
    memory_by_core = _by_core(breakdown, "neuroncore_memory_usage")
    uses = {}
    for core in sorted(counters_by_core.keys() | memory_by_core.keys()):
        counters = _numbers(counters_by_core.get(core), kind=float) or {}
        percent = counters.get("neuroncore_utilization")
        memory_bytes = _numbers(memory_by_core.get(core))
        if memory_bytes is None and memory_by_core:
            memory_bytes = {}  # The report does list memory, so the process holds none on this core.
        uses[core] = CoreUse(
            utilization=None if percent is None else percent / 100,
            flops_per_s=counters.get("effective_flops", counters.get("flops")),
            memory_bytes=memory_bytes,
        )
    return uses


def _model(entry: Any) -> LoadedModel:
    memory_bytes: dict[int, dict[str, int]] = {}
    subgraphs = _at(entry, "subgraphs") or {}
    for subgraph in subgraphs.values():
        core = _at(subgraph, "neuroncore_index", int)
        if core is not None:
            own_bytes = _numbers(subgraph, "memory_used_bytes.usage_breakdown.neuron_device")
            memory_bytes[core] = added([memory_bytes.get(core), own_bytes]) or {}
    return LoadedModel(
        name=_at(entry, "name", str) or "model",
        model_id=_at(entry, "model_id", int),
        is_running=bool(_at(entry, "is_running", bool)),
        memory_bytes=memory_bytes,
    )


def _at(value: Any, path: str, kind: type = dict) -> Any:
    """Follow a dotted path through nested objects. Return what is there if it is a usable `kind`, and else None."""
    if path:
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
    if kind in (int, float):
        return kind(value) if _is_plausible_number(value) else None
    return value if isinstance(value, kind) and value != "" else None


def _is_plausible_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e30


def _numbers(value: Any, path: str = "", kind: type = int, scale: float = 1) -> dict[str, Any] | None:
    """Return the numbers in the object at a path, each multiplied by `scale`, or None if it has none."""
    group = _at(value, path) or {}
    numbers = {key: kind(item) * scale for key, item in group.items() if _is_plausible_number(item)}
    return numbers or None


def _by_core(value: Any, path: str) -> dict[int, Any]:
    """Return those entries of the object at a path whose keys are the numbers of cores."""
    group = _at(value, path) or {}
    return {int(key): item for key, item in group.items() if key.isdecimal() and len(key) < 5 and int(key) < MAX_CORES}


def _percentiles(value: Any, path: str) -> dict[int, float] | None:
    numbers = _numbers(value, path, float) or {}
    found = {percentile: numbers[f"p{percentile}"] for percentile in PERCENTILES if f"p{percentile}" in numbers}
    return found or None
