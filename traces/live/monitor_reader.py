"""Read one report of AWS's `neuron-monitor`. Whatever is missing, malformed or marked as failed becomes unknown."""

from typing import Any

from neuronscope.traces.live.reading import (
    HARDWARE_GROUP,
    PERCENTILES,
    WHOLE_PROCESS,
    CoreUse,
    Instance,
    LoadedModel,
    Process,
    Reading,
    added,
)

MAX_CORES = 4096
_MACHINE_GROUPS = (HARDWARE_GROUP, "instance_info")


def is_report(document: Any) -> bool:
    keys = ("neuron_runtime_data", "system_data", *_MACHINE_GROUPS)
    return isinstance(document, dict) and any(key in document for key in keys)


def parse_report(report: dict[str, Any]) -> Reading:
    """Turn one of `neuron-monitor`'s reports into a reading."""
    entries = _at(report, "neuron_runtime_data", list)
    processes = [_process(entry) for entry in entries or () if isinstance(entry, dict)]
    machine_groups = {name: report.get(name) for name in _MACHINE_GROUPS}
    groups, failures = _split_off_failures(machine_groups | (_at(report, "system_data") or {}))
    host_bytes = _numbers(groups, "memory_info") or {}
    host_bytes.pop("period", None)
    cpus = _at(groups, "vcpu_usage.usage_data")
    problem = None
    if entries is None:
        problem = "The report does not list its processes."
    elif HARDWARE_GROUP in failures and not processes:
        problem = "The monitor cannot reach the Neuron devices. Check the driver with neuron-ls."
    return Reading(
        origin="emulated" if report.get("origin") == "emulated" else "measured",
        period_s=_at(groups, "neuron_hw_counters.period", float),
        instances=[_instance(groups, processes)],
        processes=processes,
        cpu_shares=_numbers(groups, "vcpu_usage.average_usage", float, scale=0.01),
        cpu_count=len(cpus) if cpus else None,
        host_bytes=host_bytes or None,
        ecc_events=_ecc_events(_at(groups, "neuron_hw_counters.neuron_devices", list) or []),
        failures=failures,
        problem=problem,
    )


def _split_off_failures(groups: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the sound groups of metrics, and the errors of the others. A failed group is filled with zeros."""
    failures = {name: error for name, group in groups.items() if (error := _at(group, "error", str))}
    return {name: group for name, group in groups.items() if name not in failures}, failures


def _ecc_events(devices: list[Any]) -> dict[int, dict[str, int]]:
    events_by_chip = {}
    for device in devices:
        events = _numbers(device) or {}
        chip = events.pop("neuron_device_index", None)
        if chip is not None and events:
            events_by_chip[chip] = events
    return events_by_chip


def _instance(groups: dict[str, Any], processes: list[Process]) -> Instance:
    hardware = _at(groups, HARDWARE_GROUP)
    chips = _at(hardware, "neuron_device_count", int)
    cores_per_chip = _at(hardware, "neuroncore_per_device_count", int)
    chip_memory_bytes = _at(hardware, "neuron_device_memory_size", int)
    declared_cores = (chips or 0) * (cores_per_chip or 0)
    seen_cores = max((core + 1 for process in processes for core in process.cores), default=0)
    return Instance(
        name=_at(groups, "instance_info.instance_type", str),
        chip=_at(hardware, "neuron_device_type", str),
        generation=_at(hardware, "neuroncore_version", str),
        lnc=_at(hardware, "logical_neuroncore_config", int),
        cores=min(max(declared_cores, seen_cores), MAX_CORES),
        cores_per_chip=cores_per_chip or None,
        core_memory_bytes=chip_memory_bytes // cores_per_chip if chip_memory_bytes and cores_per_chip else None,
    )


def _process(entry: dict[str, Any]) -> Process:
    pid = _at(entry, "pid", int)
    report, failures = _split_off_failures(_at(entry, "report") or {})
    if error := _at(entry, "error", str):
        report, failures = {}, {WHOLE_PROCESS: error}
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
        failures=failures,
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
