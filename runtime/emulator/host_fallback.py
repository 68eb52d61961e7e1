"""What an operator that falls back to the host costs: its own work, the copies both ways, and one more launch."""

from collections.abc import Sequence
from math import ceil

from msgspec import Struct

from neuronscope.runtime.compiler.fuse import Kernel
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph
from neuronscope.traces.units import NS_PER_US


class HostFallback(Struct, frozen=True, gc=False):
    """The work of one operator on the host. Consecutive operators there share their copies and their launch."""

    flops: int
    size_bytes: int
    """The operator reads and writes this much of the host's memory."""
    to_host_bytes: int
    to_device_bytes: int
    relaunches: bool
    """The device stopped for the host's operators, and must be started again after this one."""


def find_fallbacks(kernels: Sequence[Kernel], graph: Graph) -> dict[int, HostFallback]:
    """Return the work of each kernel that runs on the host, by the kernel's index.

    The host has the weights and the inputs already. It copies a result to the device only if a later kernel there
    reads it, since it hands the program's outputs to the caller itself.
    """
    is_on_host = [kernel[0].work.role == "host" for kernel in kernels]
    if not any(is_on_host):
        return {}
    on_device = [index for index in range(len(kernels)) if not is_on_host[index]]
    last_device_reader = {}
    for index in on_device:
        for operator in kernels[index]:
            for access in operator.reads:
                last_device_reader[access.view.buffer] = index

    held_by_host = {number for number, buffer in enumerate(graph.buffers) if buffer.kind in (*FIXED_KINDS, "input")}
    fallbacks = {}
    for index, kernel in enumerate(kernels):
        writes = [access for operator in kernel for access in operator.writes]
        if not is_on_host[index]:
            held_by_host -= {access.view.buffer for access in writes}
            continue
        reads = kernel[0].reads
        copied_to_host = [access for access in reads if access.view.buffer not in held_by_host]
        copied_to_device = [access for access in writes if last_device_reader.get(access.view.buffer, 0) > index]
        interrupts_device = bool(on_device) and on_device[0] < index < on_device[-1]
        fallbacks[index] = HostFallback(
            flops=kernel[0].work.flops,
            size_bytes=sum(access.size_bytes for access in (*reads, *writes)),
            to_host_bytes=sum(access.size_bytes for access in copied_to_host),
            to_device_bytes=sum(access.size_bytes for access in copied_to_device),
            relaunches=interrupts_device and not is_on_host[index + 1],
        )
        held_by_host |= {access.view.buffer for access in (*reads, *writes)}
    return fallbacks


def copy_ns(size_bytes: int, device: Device) -> int:
    """Return the time of a copy between host and device. It takes none if they share their memory."""
    bytes_per_ns = device.constants.host_copy_gb_per_s  # One GB a second is one byte a nanosecond.
    return ceil(size_bytes / bytes_per_ns) if bytes_per_ns else 0


def activity_durations_ns(fallback: HostFallback, device: Device, restart_ns: int) -> list[int]:
    """Return the time of each of `HOST_ACTIVITIES`. The device takes `restart_ns` to finish and to start again."""
    constants = device.constants
    arithmetic_ns = fallback.flops / constants.host_gflops
    memory_ns = fallback.size_bytes / constants.host_memory_gb_per_s
    launch_ns = round(constants.launch_us * NS_PER_US) + restart_ns
    return [
        copy_ns(fallback.to_host_bytes, device),
        ceil(max(arithmetic_ns, memory_ns, 1)),
        copy_ns(fallback.to_device_bytes, device),
        launch_ns if fallback.relaunches else 0,
    ]
