"""How long collectives and transfers between cores take on an instance's topology.

Time is latency plus bytes over bandwidth (neuron-runtime/explore/intranode-collective-comm.rst in the Neuron
documentation). Among n members, a gather has each send (n - 1) / n of the buffer, and an all-reduce twice that.
"""

from math import ceil, isqrt, log2

from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ops.work import ceil_div
from neuronscope.traces.errors import InputError
from neuronscope.traces.units import MIB, NS_PER_S

MAX_MESH_BYTES = MIB
ON_CHIP_SHARE = 56.7 / 272
"""Cores on one chip exchange data at this share of their DMA rate: AWS's nccom-test sample has 56.7 GB/s for two."""


def _steps(chips: int, device: Device) -> int:
    """Hops in turn for one pass over `chips` neighbouring chips."""
    if chips == 1:
        return 0
    if device.topology == "switch":
        return 1
    return ceil(log2(chips)) if device.topology == "torus" else chips - 1


def _link_share(chips: int, device: Device) -> float:
    """The share of a chip's ports that lead to others of the group. A line or an open patch has edges."""
    all_chips = min(device.cores // device.cores_per_chip, device.server_chips or device.cores)
    if device.topology == "switch" or (chips >= all_chips and device.topology != "chain"):
        return 1.0
    if device.topology != "torus":
        return 0.5
    side = isqrt(all_chips)
    return 0.25 if chips < side else 0.5 if chips == side else 0.75


def link_ns(op: str, size_bytes: int, ranks: int, device: Device, apart: int = 1) -> float:
    """`size_bytes` is the whole buffer. A `send` goes to one neighbour, from `ranks` cores at once.

    With `apart`, the members lie that many cores from one another, and the cores between them do the same at once.
    """
    constants = device.constants
    if device.link_bytes_per_s is None:
        raise InputError(f"{device.name} has no link between its cores. Add link_gb_per_s to its device file.")
    link_bytes_per_s = device.link_bytes_per_s * constants.link_efficiency
    fixed_ns, hop_ns = constants.collective_us * 1000, constants.hop_us * 1000
    if op == "neuronscope.send":
        sharing = min(ranks, device.cores_per_chip)
        return fixed_ns + hop_ns + size_bytes * sharing / (link_bytes_per_s * _link_share(2, device)) * NS_PER_S
    passes = 2 if op == "neuronscope.all_reduce" else 1
    on_a_chip = ceil_div(device.cores_per_chip, apart)
    chips = ceil_div(ranks, on_a_chip)
    link_bytes_per_s /= apart if device.topology in ("ring", "chain") else min(apart, device.cores_per_chip)
    near = min(chips, device.server_chips or chips)
    servers = ceil_div(chips, near)
    # Within each chip, then among the chips of a server, then among servers.
    levels = [
        (min(ranks, on_a_chip), device.bandwidth_bytes_per_s * ON_CHIP_SHARE),
        (near, link_bytes_per_s * _link_share(near, device)),
        (servers, (device.server_link_bytes_per_s or 1) * constants.link_efficiency * near),
    ]
    moving_s = sum(size_bytes * (members - 1) / members / rate for members, rate in levels)
    in_steps_ns = passes * ((_steps(near, device) + servers - 1) * hop_ns + moving_s * NS_PER_S)
    if size_bytes > MAX_MESH_BYTES:
        return fixed_ns + in_steps_ns
    # For small buffers, a mesh is quicker: in one step, each rank sends all that it has to every other.
    own_bytes = size_bytes if op == "neuronscope.all_reduce" else size_bytes / ranks
    slowest = min(rate for members, rate in (levels[:1] if chips == 1 else levels[1:]) if members > 1)
    at_once_ns = own_bytes * (ranks - 1) / slowest * NS_PER_S
    return fixed_ns + min(in_steps_ns, at_once_ns)
