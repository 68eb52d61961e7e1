"""How long a collective takes on a device's levels of links.

Time is latency plus bytes over bandwidth (neuron-runtime/explore/intranode-collective-comm.rst in the Neuron
documentation). Among n members, a gather or a reduce-scatter has each send (n - 1) / n of the whole buffer. An
all-reduce is one of each.

A collective is hierarchical (internode-collective-comm.rst). The ranks inside one member of a level divide the buffer
among them, so a chip or a node sends it only once, however many ranks it holds.
"""

from typing import NamedTuple

from neuronscope.runtime.emulator.timing import Collective
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.hardware.link_levels import LinkLevel, link_levels
from neuronscope.runtime.ir.mesh import Group
from neuronscope.runtime.ops.work import ceil_div
from neuronscope.traces.units import NS_PER_S, NS_PER_US

MAX_DIRECT_BYTES = 128 * 1024
"""A buffer of up to this size may be exchanged in one step. It is the largest that AWS's nccom-test sample does so."""


class LinkTime(NamedTuple):
    latency_ns: float
    moving_ns: float

    @property
    def total_ns(self) -> float:
        return self.latency_ns + self.moving_ns


class _Span(NamedTuple):
    """The part of one level of links that a group uses."""

    level: LinkLevel
    members: int
    bytes_per_s: float
    """Each member sends at this rate for the group, after other groups have had their share."""


def link_time(collective: Collective, device: Device) -> LinkTime:
    """Return the time of a collective, by the quicker of two algorithms."""
    spans = _spans_of(collective.group, device)
    latency_ns = device.constants.collective_us * NS_PER_US
    if not spans:
        return LinkTime(latency_ns, 0)
    if collective.kind == "send":
        # The slowest boundary between two stages sets the pace.
        slowest = max((_sent_over(span, collective.size_bytes) for span in spans), key=lambda time: time.total_ns)
        return LinkTime(latency_ns + slowest.latency_ns, slowest.moving_ns)

    latency_ns += sum(span.level.peer_us * (span.members - 1) for span in spans) * NS_PER_US
    in_steps = _in_steps(collective, spans, device.constants.ring_start_us)
    directly = _directly(collective, spans, device.constants.collective_us)
    quickest = min(in_steps, directly, key=lambda time: time.total_ns)
    return LinkTime(latency_ns + quickest.latency_ns, quickest.moving_ns)


def _spans_of(group: Group, device: Device) -> list[_Span]:
    """Lay a group on the levels, from the innermost out. A level on which it has only one member is left out."""
    spans = []
    cores_per_member = 1
    units = group.ranks  # The group is spread over this many of the current level's members.
    for level in link_levels(device):
        members_apart = ceil_div(group.cores_apart, cores_per_member)
        members = min(units, ceil_div(level.members, members_apart))
        if level.topology == "network" and _straddles_nodes(group, device):
            members = 2
        if members > 1:
            # On a line, every group passes over the same links. Otherwise only the groups of one member share them.
            is_line = level.topology in ("ring", "chain")
            sharing_groups = group.cores_apart if is_line else min(group.cores_apart, cores_per_member)
            spans.append(_Span(level, members, level.bytes_per_s * level.port_share(members) / sharing_groups))
        units = ceil_div(units, members)
        cores_per_member *= level.members
    return spans


def _straddles_nodes(group: Group, device: Device) -> bool:
    """Tell whether groups that would fit in a node do not divide it, so that one of them lies on two nodes."""
    extent_cores = group.ranks * group.cores_apart
    return group.ranks > 1 and extent_cores < device.node_cores and device.node_cores % extent_cores != 0


def _sent_over(span: _Span, size_bytes: int) -> LinkTime:
    """Time a message between two neighbours on one level, which only one link joins."""
    level = span.level
    bytes_per_s = span.bytes_per_s * level.port_share(2) / level.port_share(span.members)
    return LinkTime((level.start_us + level.step_us) * NS_PER_US, size_bytes / bytes_per_s * NS_PER_S)


def _in_steps(collective: Collective, spans: list[_Span], start_us: float) -> LinkTime:
    """Time a ring or recursive halving on each level in turn."""
    passes = 2 if collective.kind == "all_reduce" else 1
    steps_us = sum(span.level.start_us + span.level.steps(span.members) * span.level.step_us for span in spans)
    moving_s = sum(collective.size_bytes * (span.members - 1) / span.members / span.bytes_per_s for span in spans)
    return LinkTime((start_us + passes * steps_us) * NS_PER_US, passes * moving_s * NS_PER_S)


def _directly(collective: Collective, spans: list[_Span], fixed_us: float) -> LinkTime:
    """Time an exchange in which each rank sends all that it has to every other.

    A larger buffer goes in pieces, and each further piece pays the collective's fixed cost again.
    """
    further_pieces = max(collective.size_bytes / MAX_DIRECT_BYTES - 1, 0)
    ranks = collective.group.ranks
    own_bytes = collective.size_bytes if collective.kind == "all_reduce" else collective.size_bytes / ranks
    hops_us = sum(span.level.steps(span.members) * span.level.hop_us for span in spans)
    outermost = spans[-1]
    latency_us = outermost.level.start_us + hops_us + further_pieces * (fixed_us + hops_us)
    messages: float = ranks - 1
    if outermost.level.topology == "network":  # All of a node's ranks send through its adapters.
        node_ranks = ranks / outermost.members
        messages = node_ranks * (ranks - node_ranks)
    return LinkTime(latency_us * NS_PER_US, own_bytes * messages / outermost.bytes_per_s * NS_PER_S)
