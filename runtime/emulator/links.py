"""How long collectives and transfers between cores take on an instance's topology.

Time is latency plus bytes over bandwidth (neuron-runtime/explore/intranode-collective-comm.rst in the Neuron
documentation). Among n members, a gather has each send (n - 1) / n of the buffer, and an all-reduce twice that.
"""

from math import ceil, isqrt, log2
from typing import NamedTuple

from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ops.work import ceil_div
from neuronscope.traces.errors import InputError
from neuronscope.traces.units import MIB, NS_PER_S, NS_PER_US

MAX_MESH_BYTES = MIB
"""A buffer of up to this size may be exchanged in one step, with each rank sending to every other."""
ON_CHIP_SHARE = 56.7 / 272
"""Cores on one chip exchange data at this share of their DMA rate: AWS's nccom-test sample has 56.7 GB/s for two."""


class _Level(NamedTuple):
    """One level of a collective: how many members exchange data there, and at what rate."""

    members: int
    bytes_per_s: float


class _Levels(NamedTuple):
    """A collective runs among the cores of each chip, then the chips of each server, and then the servers."""

    cores: _Level
    chips: _Level
    servers: _Level


def link_ns(kind: str, size_bytes: int, ranks: int, device: Device, cores_apart: int = 1) -> float:
    """Return the time of a collective among `ranks` cores, on a buffer whose whole size is `size_bytes`.

    A `send` goes to one neighbour, from `ranks` cores at once. If the members lie several cores apart, the cores
    between them run the same collective at the same time, and so share the links.
    """
    constants = device.constants
    fixed_ns = constants.collective_us * NS_PER_US
    hop_ns = constants.hop_us * NS_PER_US
    if kind == "send":
        senders_per_chip = min(ranks, device.cores_per_chip)
        bytes_per_s = _chip_link_bytes_per_s(device) * _port_share(2, device)
        return fixed_ns + hop_ns + size_bytes * senders_per_chip / bytes_per_s * NS_PER_S

    is_all_reduce = kind == "all_reduce"
    levels = _levels_of(ranks, cores_apart, device)
    passes = 2 if is_all_reduce else 1
    hops = _hops(levels.chips.members, device) + levels.servers.members - 1
    moving_s = sum(size_bytes * (level.members - 1) / level.members / level.bytes_per_s for level in levels)
    stepwise_ns = passes * (hops * hop_ns + moving_s * NS_PER_S)
    if size_bytes > MAX_MESH_BYTES:
        return fixed_ns + stepwise_ns

    # For small buffers, a mesh is quicker: in one step, each rank sends all that it has to every other.
    own_bytes = size_bytes if is_all_reduce else size_bytes / ranks
    mesh_ns = own_bytes * (ranks - 1) / _mesh_bytes_per_s(levels) * NS_PER_S
    return fixed_ns + min(stepwise_ns, mesh_ns)


def _chip_link_bytes_per_s(device: Device) -> float:
    """Return the rate that a chip reaches over all its ports together."""
    if device.link_bytes_per_s is None:
        raise InputError(f"{device.name} has no link between its cores. Add link_gb_per_s to its device file.")
    return device.link_bytes_per_s * device.constants.link_efficiency


def _levels_of(ranks: int, cores_apart: int, device: Device) -> _Levels:
    ranks_per_chip = ceil_div(device.cores_per_chip, cores_apart)
    chips = ceil_div(ranks, ranks_per_chip)
    chips_per_server = min(chips, device.server_chips or chips)
    servers = ceil_div(chips, chips_per_server)

    # On a line of chips, every group passes over the same links. Otherwise only the groups of one chip share them.
    is_line = device.topology in ("ring", "chain")
    groups_per_link = cores_apart if is_line else min(cores_apart, device.cores_per_chip)
    chip_bytes_per_s = _chip_link_bytes_per_s(device) / groups_per_link * _port_share(chips_per_server, device)
    server_bytes_per_s = (device.server_link_bytes_per_s or 1) * device.constants.link_efficiency * chips_per_server
    return _Levels(
        cores=_Level(min(ranks, ranks_per_chip), device.bandwidth_bytes_per_s * ON_CHIP_SHARE),
        chips=_Level(chips_per_server, chip_bytes_per_s),
        servers=_Level(servers, server_bytes_per_s),
    )


def _mesh_bytes_per_s(levels: _Levels) -> float:
    """Return the rate of the slowest link between chips that a group uses, or the rate on chip if it uses none."""
    rates = [level.bytes_per_s for level in (levels.chips, levels.servers) if level.members > 1]
    return min(rates, default=levels.cores.bytes_per_s)


def _hops(chips: int, device: Device) -> int:
    """Count the hops, one after another, of one pass over `chips` neighbouring chips."""
    if chips == 1:
        return 0
    if device.topology == "switch":
        return 1
    if device.topology == "torus":
        return ceil(log2(chips))
    return chips - 1


def _port_share(chips: int, device: Device) -> float:
    """Return the share of a chip's ports that lead to other chips in a group of `chips`.

    A group that fills a ring or a torus uses every port. A smaller one has edges, where ports lead out of it.
    """
    server_chips = min(device.cores // device.cores_per_chip, device.server_chips or device.cores)
    is_closed = chips >= server_chips and device.topology != "chain"
    if device.topology == "switch" or is_closed:
        return 1.0
    if device.topology != "torus":
        return 0.5
    side = isqrt(server_chips)
    if chips < side:
        return 0.25  # The group is part of one row.
    if chips == side:
        return 0.5  # The group is a whole row, which closes on itself.
    return 0.75
