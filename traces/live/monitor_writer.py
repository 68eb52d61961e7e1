"""A reading in the documented JSON of AWS's `neuron-monitor`.

Source: tools/neuron-sys-tools/neuron-monitor-user-guide.rst in the Neuron documentation. What is unknown is null.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

from neuronscope.traces.live.reading import Instance, LoadedModel, Process, Reading, added

_DEVICE_KINDS = ("constants", "model_code", "model_shared_scratchpad", "runtime_memory", "tensors")
_HOST_KINDS = ("application_memory", "constants", "dma_buffers", "tensors")
_AWS_KINDS = {"weights": "constants", "activations": "model_shared_scratchpad"} | dict.fromkeys(
    ("cache", "inputs", "outputs"), "tensors"
)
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
    """Under AWS's kinds. The emulator does not model the code and the runtime."""
    if memory_bytes is None:
        return dict.fromkeys(_DEVICE_KINDS)
    renamed = added(
        [
            dict.fromkeys(_AWS_KINDS.values(), 0),
            *({_AWS_KINDS.get(kind, kind): size} for kind, size in memory_bytes.items()),
        ]
    )
    return {kind: (renamed or {}).get(kind) for kind in _DEVICE_KINDS}


def _total(memory_bytes: Mapping[str, int] | None) -> int | None:
    return None if memory_bytes is None else sum(memory_bytes.values())


def _percent(shares: Mapping[str, float] | None) -> dict[str, float] | None:
    return None if shares is None else {name: round(100 * share, 2) for name, share in shares.items()}


def _model(model: LoadedModel, process: Process, per_chip: int | None) -> dict[str, Any]:
    subgraphs = {
        f"sg_{number:02}": {
            "neuroncore_index": core,
            "neuron_device_index": core // per_chip if per_chip else None,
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


def _process(process: Process, per_chip: int | None) -> dict[str, Any]:
    cores = {str(core): use for core, use in process.cores.items()}
    counters = {
        core: {"neuroncore_utilization": None if use.utilization is None else 100 * use.utilization}
        # The documentation has the first name, and real output the second.
        | dict.fromkeys(("flops", "effective_flops"), None if use.flops_per_s is None else round(use.flops_per_s))
        for core, use in cores.items()
    }
    latencies = {
        name: {f"p{percentile}": time_s for percentile, time_s in values.items()} if values else None
        for name, values in (("total_latency", process.latency_s), ("device_latency", process.device_latency_s))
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
            "loaded_models": [_model(model, process, per_chip) for model in process.models],
        },
        "neuron_runtime_vcpu_usage": {"vcpu_usage": _percent(process.cpu_shares)},
    }
    report = {name: {"period": process.period_s, **group, "error": ""} for name, group in groups.items()}
    return {"pid": process.pid, "neuron_runtime_tag": process.tag, "error": "", "report": report}


def monitor_report(reading: Reading) -> dict[str, Any]:
    """The format knows one instance, so further ones appear as more devices of the first."""
    first = reading.instances[0] if reading.instances else Instance()
    per_chip = first.cores_per_chip
    group: dict[str, Any] = {"period": reading.period_s, "error": ""}
    return {
        "origin": reading.origin,
        "neuron_runtime_data": None
        if reading.problem
        else [_process(process, per_chip) for process in reading.processes],
        "system_data": {
            "vcpu_usage": group | {"average_usage": _percent(reading.cpu_shares)},
            "memory_info": {**group, **(reading.host_bytes or {})},
        },
        "instance_info": dict.fromkeys(_CLOUD_KEYS, "") | {"instance_type": first.name or "", "error": ""},
        "neuron_hardware_info": {
            "neuron_device_type": first.chip and first.chip.lower(),
            "neuroncore_version": first.generation,
            "neuron_device_count": -(-sum(instance.cores for instance in reading.instances) // per_chip)
            if per_chip
            else None,
            "neuron_device_memory_size": first.core_memory_bytes * per_chip
            if first.core_memory_bytes and per_chip
            else None,
            "neuroncore_per_device_count": per_chip,
            "logical_neuroncore_config": first.lnc,
            "error": reading.problem or "",
        },
    }
