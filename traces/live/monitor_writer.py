"""Write a reading in the documented JSON of AWS's `neuron-monitor`.

The format is from tools/neuron-sys-tools/neuron-monitor-user-guide.rst in the Neuron documentation. Whatever is
unknown is written as null.
"""

import hashlib
from collections.abc import Mapping
from math import ceil
from typing import Any

from neuronscope.traces.live.reading import (
    HARDWARE_GROUP,
    WHOLE_PROCESS,
    CoreUse,
    Instance,
    LoadedModel,
    Process,
    Reading,
    added,
)

_DEVICE_KINDS = ("constants", "model_code", "model_shared_scratchpad", "runtime_memory", "tensors")
_HOST_KINDS = ("application_memory", "constants", "dma_buffers", "tensors")
_AWS_KINDS = {
    "weights": "constants",
    "activations": "model_shared_scratchpad",
    "cache": "tensors",
    "inputs": "tensors",
    "outputs": "tensors",
}
_CLOUD_KEYS = (
    "instance_name",
    "instance_id",
    "instance_availability_zone",
    "instance_availability_zone_id",
    "instance_region",
    "ami_id",
    "subnet_id",
)


def device_memory(memory_bytes: Mapping[str, int] | None) -> dict[str, int | None]:
    """Regroup sizes under AWS's kinds of memory. The emulator leaves those of the code and the runtime unknown."""
    if memory_bytes is None:
        return dict.fromkeys(_DEVICE_KINDS)
    regrouped = dict.fromkeys(_AWS_KINDS.values(), 0)
    for kind, size_bytes in memory_bytes.items():
        aws_kind = _AWS_KINDS.get(kind, kind)
        regrouped[aws_kind] = regrouped.get(aws_kind, 0) + size_bytes
    return {kind: regrouped.get(kind) for kind in _DEVICE_KINDS}


def _total(memory_bytes: Mapping[str, int] | None) -> int | None:
    return None if memory_bytes is None else sum(memory_bytes.values())


def _percent(shares: Mapping[str, float] | None) -> dict[str, float] | None:
    return None if shares is None else {name: round(100 * share, 2) for name, share in shares.items()}


def _model(model: LoadedModel, process: Process, cores_per_chip: int | None) -> dict[str, Any]:
    subgraphs = {
        f"sg_{number:02}": {
            "neuroncore_index": core,
            "neuron_device_index": core // cores_per_chip if cores_per_chip else None,
            "memory_used_bytes": {
                "host": None,
                "neuron_device": _total(memory),
                "usage_breakdown": {"host": None, "neuron_device": device_memory(memory)},
            },
        }
        for number, (core, memory) in enumerate(model.memory_bytes.items())
    }
    uuid = hashlib.sha256(f"{process.pid} {model.model_id}".encode()).hexdigest()[:32]
    return {
        "name": model.name,
        "uuid": uuid,
        "model_id": model.model_id,
        "is_running": model.is_running,
        "subgraphs": subgraphs,
    }


def _counters(use: CoreUse) -> dict[str, float | None]:
    flops_per_s = None if use.flops_per_s is None else round(use.flops_per_s)
    return {
        "neuroncore_utilization": None if use.utilization is None else 100 * use.utilization,
        # The documentation has the first of these names, and real output has the second.
        "flops": flops_per_s,
        "effective_flops": flops_per_s,
    }


def _percentiles(latency_s: Mapping[int, float] | None) -> dict[str, float] | None:
    if not latency_s:
        return None
    return {f"p{percentile}": time_s for percentile, time_s in latency_s.items()}


def _process(process: Process, cores_per_chip: int | None) -> dict[str, Any]:
    cores = {str(core): use for core, use in process.cores.items()}
    counters = {core: _counters(use) for core, use in cores.items()}
    latencies = {
        "total_latency": _percentiles(process.latency_s),
        "device_latency": _percentiles(process.device_latency_s),
    }
    used = {
        "host": _total(process.host_bytes),
        "neuron_device": _total(added(use.memory_bytes for use in cores.values())),
        "usage_breakdown": {
            "host": {kind: (process.host_bytes or {}).get(kind) for kind in _HOST_KINDS},
            "neuroncore_memory_usage": {core: device_memory(use.memory_bytes) for core, use in cores.items()},
        },
    }
    groups: dict[str, dict[str, Any]] = {
        "neuroncore_counters": {"neuroncores_in_use": counters},
        "execution_stats": {
            "error_summary": process.errors,
            "execution_summary": process.outcomes,
            "latency_stats": latencies,
        },
        "memory_used": {
            "neuron_runtime_used_bytes": used,
            "loaded_models": [_model(model, process, cores_per_chip) for model in process.models],
        },
        "neuron_runtime_vcpu_usage": {"vcpu_usage": _percent(process.cpu_shares)},
    }
    return {
        "pid": process.pid,
        "neuron_runtime_tag": process.tag,
        "error": process.failures.get(WHOLE_PROCESS, ""),
        "report": _with_period_and_error(groups, process.period_s, process.failures),
    }


def _with_period_and_error(
    groups: Mapping[str, Mapping[str, Any]], period_s: float | None, failures: Mapping[str, str]
) -> dict[str, Any]:
    return {name: {"period": period_s, **group, "error": failures.get(name, "")} for name, group in groups.items()}


def _system_data(reading: Reading) -> dict[str, Any]:
    groups: dict[str, Mapping[str, Any]] = {
        "vcpu_usage": {"average_usage": _percent(reading.cpu_shares)},
        "memory_info": reading.host_bytes or {},
    }
    if reading.ecc_events or "neuron_hw_counters" in reading.failures:
        devices = [{"neuron_device_index": chip, **events} for chip, events in reading.ecc_events.items()]
        groups["neuron_hw_counters"] = {"neuron_devices": devices or None}
    return _with_period_and_error(groups, reading.period_s, reading.failures)


def _hardware(reading: Reading, first: Instance) -> dict[str, Any]:
    """Describe the hardware. The format knows one instance, so further ones appear as more chips of the first."""
    chips = chip_memory_bytes = None
    if first.cores_per_chip:
        cores = sum(instance.cores for instance in reading.instances)
        chips = ceil(cores / first.cores_per_chip)
        if first.core_memory_bytes:
            chip_memory_bytes = first.core_memory_bytes * first.cores_per_chip
    return {
        "neuron_device_type": None if first.chip is None else first.chip.lower(),
        "neuroncore_version": first.generation,
        "neuron_device_count": chips,
        "neuron_device_memory_size": chip_memory_bytes,
        "neuroncore_per_device_count": first.cores_per_chip,
        "logical_neuroncore_config": first.lnc,
        "error": reading.failures.get(HARDWARE_GROUP, reading.problem or ""),
    }


def monitor_report(reading: Reading) -> dict[str, Any]:
    """Return a reading as one of `neuron-monitor`'s reports."""
    first = reading.instances[0] if reading.instances else Instance()
    processes = None
    if not reading.problem:
        processes = [_process(process, first.cores_per_chip) for process in reading.processes]
    instance = {"instance_type": first.name or "", "error": reading.failures.get("instance_info", "")}
    return {
        "origin": reading.origin,
        "neuron_runtime_data": processes,
        "system_data": _system_data(reading),
        "instance_info": dict.fromkeys(_CLOUD_KEYS, "") | instance,
        HARDWARE_GROUP: _hardware(reading, first),
    }
