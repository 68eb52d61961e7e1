"""The levels of links that join a device's cores: within a chip, among a server's chips, among servers, among nodes."""

from math import ceil, isqrt, log2
from typing import NamedTuple

from neuronscope.runtime.hardware.device import Device, Topology
from neuronscope.traces.errors import InputError

ON_CHIP_SHARE = 56.7 / 272
"""Cores on one chip exchange data at this share of their DMA rate: AWS's nccom-test sample has 56.7 GB/s for two."""


class LinkLevel(NamedTuple):
    """One level of links. Its members are the cores of a chip, or the units of the level below."""

    members: int
    """One unit of this level has this many members."""
    bytes_per_s: float
    """A member sends at this rate over all its ports together."""
    topology: Topology
    hop_us: float = 0.0
    """A message takes this long from a member to its neighbour."""
    step_us: float = 0.0
    """A step of a ring takes this long, as each member waits for its neighbour's chunk and adds its own."""
    peer_us: float = 0.0
    """Synchronising with each other member adds this much to a collective."""
    start_us: float = 0.0
    """Each pass over this level takes this long to start."""

    def steps(self, members: int) -> int:
        """Count the hops, one after another, of one pass over this many neighbouring members."""
        if self.topology in ("switch", "pcie"):
            return min(members - 1, 1)
        if self.topology in ("torus", "network"):
            return ceil(log2(members))
        return members - 1

    def port_share(self, members: int) -> float:
        """Return the share of a member's ports that lead to other members of its group.

        A group that fills a ring or a torus uses every port. A smaller one has edges, where ports lead out of it.
        """
        if self.topology == "pcie":
            # Every transfer goes through the host. On the one server that was measured, with eight L40S, each doubling
            # of the group left each member a quarter of its rate.
            return (2 / members) ** 2
        is_closed = members >= self.members and self.topology != "chain"
        if self.topology in ("switch", "network") or is_closed:
            return 1.0
        if self.topology != "torus":
            return 0.5
        side = isqrt(self.members)
        if members < side:
            return 0.25  # The group is part of one row.
        if members == side:
            return 0.5  # The group is a whole row, which closes on itself.
        return 0.75


def link_levels(device: Device) -> list[LinkLevel]:
    """List a device's levels, from the innermost out."""
    levels = _levels_in_node(device)
    if device.nodes == 1:
        return levels
    assert device.network_bytes_per_s is not None
    constants = device.constants
    among_nodes = LinkLevel(
        members=device.nodes,
        bytes_per_s=device.network_bytes_per_s * constants.network_efficiency,
        topology="network",
        hop_us=constants.network_hop_us,
        step_us=constants.network_hop_us,
        start_us=constants.network_start_us,
    )
    return [*levels, among_nodes]


def _levels_in_node(device: Device) -> list[LinkLevel]:
    if device.node_cores == 1:
        return []
    if device.link_bytes_per_s is None:
        raise InputError(f"{device.name} has no link between its cores. Add link_gb_per_s to its device file.")
    constants = device.constants
    chips = device.node_cores // device.cores_per_chip
    server_chips = device.server_chips or chips
    on_chip = LinkLevel(device.cores_per_chip, device.bandwidth_bytes_per_s * ON_CHIP_SHARE, "switch")
    in_server = LinkLevel(
        members=server_chips,
        bytes_per_s=device.link_bytes_per_s * constants.link_efficiency,
        topology=device.topology,
        hop_us=constants.hop_us,
        step_us=constants.ring_step_us,
        peer_us=constants.peer_us,
    )
    if device.server_link_bytes_per_s is None:
        return [on_chip, in_server]
    # Each chip is linked to the matching chips of the other servers, in a ring.
    bytes_per_s = device.server_link_bytes_per_s * constants.link_efficiency * server_chips
    among_servers = in_server._replace(members=chips // server_chips, bytes_per_s=bytes_per_s, topology="ring")
    return [on_chip, in_server, among_servers]
