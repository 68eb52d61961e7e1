"""Check that the parallel degrees match the cores. Each error's remedy is enough on its own."""

from math import ceil

from neuronscope.runtime.hardware.catalog import find_device, gpu_instance_names, neuron_instance_names
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.declaration import as_flags
from neuronscope.traces.settings.options import MAX_NODES, Options
from neuronscope.traces.units import plural
from neuronscope.traces.vocabulary import vocabulary_of_kind


def check_network(device: Device, options: Options) -> None:
    """Raise unless the nodes can be joined."""
    if device.nodes > 1 and device.network_bytes_per_s is None:
        raise InputError(
            f"--nodes {device.nodes} needs a network for collectives, and none is known for {device.name}. "
            f"{_sentence(_other_nodes(device, options))}"
        )


def check_degrees(device: Device, options: Options) -> None:
    """Raise unless the nodes can be joined, have the cores that the degrees need, and are all used."""
    check_network(device, options)
    if nodes_needed(device, options) == device.nodes:
        return
    degrees = {"tp": options.tp, "ep": options.ep, "pp": options.pp, "dp": options.dp}
    flags = (
        as_flags({name: degree for name, degree in degrees.items() if degree > 1})
        or "Without --tp, --pp or --dp, the model"
    )
    cores = plural(options.cores, vocabulary_of_kind(device.core_kind).core)
    if device.nodes == 1:
        available = f"{device.name} has {device.cores:,}"
    else:
        available = f"{device.nodes:,} nodes of {device.name} have {device.cores:,}"
    remedies = _sentence([*_other_nodes(device, options), *_other_dp(device, options)])
    if options.cores > device.cores:
        raise InputError(f"{flags} needs {cores}, and {available}. {remedies}")
    idle_nodes = plural(device.nodes - nodes_needed(device, options), "node")
    raise InputError(f"{flags} uses {cores}, and {available}, so {idle_nodes} would be paid for and idle. {remedies}")


def nodes_needed(device: Device, options: Options) -> int:
    return ceil(options.cores / device.node_cores)


def _sentence(remedies: list[str]) -> str:
    return f"Use {', or '.join(remedies or ['lower degrees'])}."


def _other_dp(device: Device, options: Options) -> list[str]:
    """Name the number of replicas that fills the nodes, if there is one."""
    replica_cores = options.ranks * options.pp
    dp = device.cores // replica_cores
    if dp * replica_cores <= device.cores - device.node_cores:
        return []
    return [f"--dp {dp}"]


def _other_nodes(device: Device, options: Options) -> list[str]:
    """Name the hardware that has the cores for these degrees."""
    nodes = nodes_needed(device, options)
    if nodes == 1 or (device.network_bytes_per_s is not None and nodes <= MAX_NODES):
        return [f"--nodes {nodes}"]
    if device.core_kind == "roofline":
        return [f"--nodes {nodes} with network_gb_per_s in the device file"]
    other = _instance_for(device, options)
    if other is None:
        return []
    set_up: dict[str, str | int] = {"instance": other.name}
    if nodes_needed(other, options) > 1 or device.nodes > 1:
        set_up["nodes"] = nodes_needed(other, options)
    if other.supports_tp(options.ranks) or other.tp_degrees is None:
        return [as_flags(set_up)]
    supported = ", ".join(str(tp) for tp in other.recommended_tp())
    degree = "--tp × --ep" if options.ep > 1 else "--tp"
    return [f"{as_flags(set_up)} (where AWS's runtime supports a {degree} of {supported})"]


def _instance_for(device: Device, options: Options) -> Device | None:
    """Find a larger instance with the same chip, or else one of the same kind of which enough can be joined."""
    is_gpu = device.core_kind == "gpu"
    same_kind = [find_device(name) for name in (gpu_instance_names() if is_gpu else neuron_instance_names())]
    same_chip = [find_device(other.name, device.lnc) for other in same_kind if other.chip == device.chip]
    large_enough = [other for other in same_chip if other.cores >= options.cores]
    if large_enough:
        return large_enough[0]
    for other in [*reversed(same_chip), *(other for other in same_kind if not other.has_older_compiler)]:
        has_many_chips = other.cores > other.cores_per_chip
        if other.network_bytes_per_s is not None and has_many_chips and nodes_needed(other, options) <= MAX_NODES:
            return other
    return None
