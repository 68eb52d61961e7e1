"""The figures that follow from AWS's summary of one core, and the device that they point to.

Source: tools/neuron-explorer/profile-schema-reference.rst in the Neuron documentation. Every metric is optional, and
each `_percent` is a fraction.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from neuronscope.profiler.analysis.aws_summary import METRIC_PREFIX_BY_LANE
from neuronscope.runtime.hardware.catalog import find_device, neuron_instance_names
from neuronscope.runtime.hardware.device import Device

Metrics = Mapping[str, Any]
_PEAK_TOLERANCE = 0.02
"""The profiler's peaks are this close to the published ones: a stack of Trainium2 has 716 GB/s there, not 725."""


def number_in(metrics: Metrics, name: str) -> float | None:
    """Return a metric, or None if it is missing or is not a plausible number."""
    value = metrics.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if 0 <= value < 2**62 else None


def hbm_bytes(metrics: Metrics) -> int | None:
    read_bytes = number_in(metrics, "hbm_read_bytes")
    written_bytes = number_in(metrics, "hbm_write_bytes")
    if read_bytes is None or written_bytes is None:
        return None
    return int(read_bytes + written_bytes)


def matmul_flops(metrics: Metrics) -> int | None:
    """Return the Tensor engine's FLOPs without those that it spent on transposes."""
    hardware_flops = number_in(metrics, "hardware_flops")
    if hardware_flops is not None:
        return max(int(hardware_flops - (number_in(metrics, "transpose_flops") or 0)), 0)
    intensity = number_in(metrics, "mm_arithmetic_intensity")
    traffic_bytes = hbm_bytes(metrics)
    if intensity is None or traffic_bytes is None or intensity * traffic_bytes >= 2**62:
        return None
    return round(intensity * traffic_bytes)


def bf16_matmul_flops(metrics: Metrics) -> int | None:
    """Return the same FLOPs as BF16 equivalents, in which one of FP32 counts four times."""
    adjusted_flops = number_in(metrics, "adjusted_hardware_flops")
    if not adjusted_flops:
        return None
    transpose_flops = number_in(metrics, "adjusted_transpose_flops")
    if transpose_flops is None:
        transpose_flops = adjusted_flops * transpose_share(metrics)
    return max(round(adjusted_flops - transpose_flops), 0)


def transpose_share(metrics: Metrics) -> float:
    """Return the share of the Tensor engine's FLOPs that only transpose."""
    hardware_flops = number_in(metrics, "hardware_flops")
    if not hardware_flops:
        return 0
    return min((number_in(metrics, "transpose_flops") or 0) / hardware_flops, 1)


def mfu(metrics: Metrics, device: Device | None) -> float | None:
    """Return the profiler's MFU, or the result of its formula where the file gives none.

    The profiler writes 0 where the graph has no HLO statistics, and then the instructions' count stands in.
    """
    stated = number_in(metrics, "mfu_estimated_percent") or number_in(metrics, "mfu_inst_estimated_percent")
    if stated:
        return stated
    flops = number_in(metrics, "model_flops") or matmul_flops(metrics)
    if flops is None or device is None or "bf16" not in device.matmul_flops_per_s:
        return None
    return float(flops / device.matmul_flops_per_s["bf16"] / metrics["total_time"])


def busy_shares(metrics: Metrics) -> dict[str, float]:
    shares = {}
    for lane, prefix in METRIC_PREFIX_BY_LANE.items():
        active_s = number_in(metrics, f"{prefix}_active_time")
        share = number_in(metrics, f"{prefix}_active_time_percent")
        if share:
            shares[lane] = share
        elif active_s is not None or share is not None:
            shares[lane] = (active_s or 0) / metrics["total_time"]
    # Some summaries give DMA's time only in cycles.
    dma_cycles, cycles = number_in(metrics, "dma_active_cycles"), number_in(metrics, "neuroncore_cycle_count")
    if "dma" not in shares and dma_cycles is not None and cycles:
        shares["dma"] = dma_cycles / cycles
    return shares


def worst_throttling(metrics: Metrics) -> tuple[float, float] | None:
    """Return the share of the time that the costliest throttling lasted, and the share of the rate that it left."""
    found = []
    for name in metrics:
        if re.fullmatch(r"throttle_\w+_active_time_nc\d+_percent", name):
            time_share = number_in(metrics, name)
            limit = number_in(metrics, name.replace("active_time", "avg_util_limit"))
            if time_share and limit and limit < 1:
                found.append((time_share, limit))
    return max(found, key=lambda throttling: throttling[0] * (1 - throttling[1]), default=None)


def profiled_device(metrics: Metrics) -> Device | None:
    """Return any instance with the chip that was profiled, going by the file's instance or else by its ridge."""
    generation = _generation(str(metrics.get("instance_type", "")))
    ratio = number_in(metrics, "peak_flops_bandwidth_ratio") or 0
    for name in neuron_instance_names():
        if generation:
            is_match = _generation(name) == generation
        else:
            is_match = math.isclose(_aws_ridge(find_device(name)), ratio, rel_tol=_PEAK_TOLERANCE)
        if is_match:
            return find_device(name)
    return None


def _generation(instance: str) -> str | None:
    """Return `trn2` for `trn2n.48xlarge`. Letters after the number change the network or the host, not the chip."""
    found = re.match(r"(inf|trn)\d+", instance.strip().lower())
    return found[0] if found else None


def _aws_ridge(device: Device) -> float:
    """The profiler divides one physical core's BF16 peak by the bandwidth of a whole stack."""
    stack_bytes_per_s = device.chip_bandwidth_bytes_per_s / device.memory_stacks
    return device.matmul_flops_per_s["bf16"] / device.lnc / stack_bytes_per_s


def with_profiled_lnc(device: Device, metrics: Metrics) -> Device:
    """Return the device with single cores if the profile is of one, and not of the usual pair."""
    if device.lnc == 1:
        return device
    single = find_device(device.name, lnc=1)
    physical_cores = number_in(metrics, "num_physical_cores")
    if physical_cores is not None:
        return single if physical_cores == 1 else device
    peak_flops_per_s = _implied_peak_flops_per_s(metrics)
    is_single = math.isclose(peak_flops_per_s or 0, single.matmul_flops_per_s["bf16"], rel_tol=_PEAK_TOLERANCE)
    return single if is_single else device


def _implied_peak_flops_per_s(metrics: Metrics) -> float | None:
    """Work back from a utilization to the peak that the profiler divided by."""
    pairs = (
        ("model_flops", "mfu_estimated_percent"),
        ("adjusted_hardware_flops", "hfu_estimated_percent"),
        ("hardware_flops", "hfu_estimated_percent"),
    )
    for flops_name, share_name in pairs:
        flops, share = number_in(metrics, flops_name), number_in(metrics, share_name)
        if flops and share:
            return float(flops / share / metrics["total_time"])
    return None
