"""What an operator that falls back to the host costs: its own work, the copies both ways, and one more launch."""

from collections.abc import Sequence
from math import ceil

from msgspec import Struct

from neuronscope.runtime.compiler.fuse import Kernel
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph


class HostFallback(Struct, frozen=True, gc=False):
    """One operator's part in a trip to the host. Neighbours on the host share their copies and their launch."""

    flops: int
    size_bytes: int
    to_host_bytes: int
    to_device_bytes: int
    relaunches: bool


def trips_of(kernels: Sequence[Kernel], graph: Graph) -> dict[int, HostFallback]:
    """By kernel. The host has the weights and inputs already, and hands back its results to the caller itself."""
    on_host = [kernel[0].work.role == "host" for kernel in kernels]
    if not any(on_host):
        return {}
    on_device = [index for index, is_host in enumerate(on_host) if not is_host]
    last_read = {read.view.buffer: index for index in on_device for item in kernels[index] for read in item.reads}
    held = {buffer for buffer, entry in enumerate(graph.buffers) if entry.kind in (*FIXED_KINDS, "input")}
    trips = {}
    for index, kernel in enumerate(kernels):
        writes = [access for operator in kernel for access in operator.writes]
        if not on_host[index]:
            held -= {access.view.buffer for access in writes}
            continue
        reads = kernel[0].reads
        trips[index] = HostFallback(
            flops=kernel[0].work.flops,
            size_bytes=sum(access.size_bytes for access in (*reads, *writes)),
            to_host_bytes=sum(access.size_bytes for access in reads if access.view.buffer not in held),
            to_device_bytes=sum(access.size_bytes for access in writes if last_read.get(access.view.buffer, 0) > index),
            relaunches=bool(on_device) and on_device[0] < index < on_device[-1] and not on_host[index + 1],
        )
        held |= {access.view.buffer for access in (*reads, *writes)}
    return trips


def copy_ns(size_bytes: int, device: Device) -> int:
    rate_gb_per_s = device.constants.host_copy_gb_per_s
    return ceil(size_bytes / rate_gb_per_s) if rate_gb_per_s else 0


def trip_ns(trip: HostFallback, device: Device, restart_ns: int) -> list[int]:
    """For each of `HOST_ACTIVITIES`."""
    constants = device.constants
    launch_ns = round(constants.launch_us * 1000) + restart_ns
    return [
        copy_ns(trip.to_host_bytes, device),
        ceil(max(trip.flops / constants.host_gflops, trip.size_bytes / constants.host_memory_gb_per_s, 1)),
        copy_ns(trip.to_device_bytes, device),
        launch_ns * trip.relaunches,
    ]
