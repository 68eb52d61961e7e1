"""Read the summary that AWS's profiler gives for one core."""

from collections.abc import Iterator, Mapping
from typing import Any

from neuronscope.profiler.measured.timeline import measured_hardware, measured_trace
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.runtime.hardware.catalog import find_device, neuron_instance_names
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.combine import combine
from neuronscope.traces.errors import FileError
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import ENGINES, WHOLE_GRAPH_ROW, Measured, ProgramRecord, Trace
from neuronscope.traces.units import NS_PER_S

Metrics = dict[str, float | int | str]
_V2_FLOPS_BANDWIDTH_RATIO = 223.78
"""Inf2 and Trn1 have this `peak_flops_bandwidth_ratio`, which identifies them where a summary names no instance."""
_MAX_TOTAL_S = 86_400
_METRIC_PREFIX_BY_LANE = {engine: f"{engine}_engine" for engine in ENGINES} | {"dma": "dma", "link": "cc_op"}


def read_aws_summary(document: dict[str, Any], name: str, device: Device | None) -> Trace:
    """Return a trace with one program for each core in a summary-json export."""
    # A core's metrics are under a key that starts with "n_", or else they are the whole document.
    cores = [value for key, value in document.items() if key.startswith("n_") and isinstance(value, dict)] or [document]
    if any(key.startswith("s_") for key in document) and "total_time" not in cores[0]:
        raise FileError(
            f"{name} is the summary of a system profile, which has no device metrics. Export that of a device profile: "
            "`neuron-explorer view -n model.neff -s profile.ntff --output-format summary-json`."
        )
    if any(metrics.get("origin") == "emulated" for metrics in cores):
        raise FileError(f"{name} is an export of an emulated run, not a measurement. Open its .nstrace.")
    traces = []
    for metrics in cores:
        record, row = aws_record(metrics, name, device)
        traces.append(measured_trace(record, [row], None))
    return combine(traces, range(len(traces)))


def number_in(metrics: Mapping[str, Any], name: str) -> float | None:
    """Return a metric, or None if it is missing or is not a plausible number."""
    value = metrics.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if 0 <= value < 2**62 else None


def aws_record(given: Mapping[str, Any], name: str, device: Device | None) -> tuple[ProgramRecord, Row]:
    """Return the record of one core's metrics, and the single row that stands for its whole graph."""
    metrics = {
        key: value for key, value in given.items() if isinstance(value, str) or number_in(given, key) is not None
    }
    total_s = number_in(metrics, "total_time")
    if not total_s or total_s > _MAX_TOTAL_S:
        raise FileError(f"{name} has no usable total_time, so it is no device profile. Export the summary of an NTFF.")
    device = device or _profiled_device(metrics)
    hbm_bytes = _hbm_bytes(metrics)
    # The profiler writes 0 where the graph has no HLO statistics, as with hand-written kernels.
    model_flops = int(number_in(metrics, "model_flops") or 0) or None
    weight_bytes = number_in(metrics, "weight_size_bytes")
    record = ProgramRecord(
        name=name,
        hardware=measured_hardware(device, _hardware_name(metrics, device)),
        model_flops=model_flops,
        weight_bytes=int(weight_bytes) if weight_bytes else None,
        device_ns=max(round(total_s * NS_PER_S), 1),
        notes=tuple(_notes(model_flops, device)),
        measured=Measured(
            tool="aws",
            mfu=number_in(metrics, "mfu_estimated_percent"),
            hbm_bytes=hbm_bytes,
            busy_shares=_busy_shares(metrics, total_s),
            metrics=metrics,
        ),
    )
    matmul_flops = _matmul_flops(metrics)
    row = {
        "op": WHOLE_GRAPH_ROW,
        "kernel": 0,
        "model_flops": model_flops,
        "hbm_bytes": hbm_bytes,
        "engine": "tensor",
        "engine_dtype": "bf16",
        "flops": matmul_flops,
        "engine_flops": matmul_flops,
        "tensor_flops": matmul_flops,
    }
    return record, row


def _profiled_device(metrics: Metrics) -> Device | None:
    """Return any instance of the family that was profiled, since all sizes of a family have the same cores."""
    family = str(metrics.get("instance_type", "")).partition(".")[0].lower()
    ratio = number_in(metrics, "peak_flops_bandwidth_ratio") or 0
    if not family and abs(ratio - _V2_FLOPS_BANDWIDTH_RATIO) < 0.1:
        family = "inf2"
    lnc = 1 if number_in(metrics, "num_physical_cores") == 1 else None
    for instance in neuron_instance_names():
        if instance.startswith(f"{family}."):
            return find_device(instance, lnc)
    return None


def _hardware_name(metrics: Metrics, device: Device | None) -> str:
    if metrics.get("instance_type"):
        return str(metrics["instance_type"])
    return str(device.core) if device else "an unknown NeuronCore"


def _hbm_bytes(metrics: Metrics) -> int | None:
    read_bytes = number_in(metrics, "hbm_read_bytes")
    written_bytes = number_in(metrics, "hbm_write_bytes")
    if read_bytes is None or written_bytes is None:
        return None
    return int(read_bytes + written_bytes)


def _matmul_flops(metrics: Metrics) -> int | None:
    """Return the Tensor engine's FLOPs without those that it spent on transposes."""
    hardware_flops = number_in(metrics, "hardware_flops")
    if hardware_flops is None:
        return None
    transpose_flops = number_in(metrics, "transpose_flops") or 0
    return max(int(hardware_flops - transpose_flops), 0)


def _busy_shares(metrics: Metrics, total_s: float) -> dict[str, float]:
    shares = {}
    for lane, prefix in _METRIC_PREFIX_BY_LANE.items():
        active_s = number_in(metrics, f"{prefix}_active_time")
        share = number_in(metrics, f"{prefix}_active_time_percent")  # Despite its name, this runs from 0 to 1.
        if share:
            shares[lane] = share
        elif active_s is not None or share is not None:
            shares[lane] = (active_s or 0) / total_s
    return shares


def _notes(model_flops: int | None, device: Device | None) -> Iterator[Note]:
    yield Note("A device profile covers one core, and leaves out the host. Its MFU is against the BF16 peak.")
    if model_flops is None:
        yield Note("The file has no model FLOPs, so its MFU counts the Tensor engine's instructions.")
    if device is None:
        yield Note.warning("the file names no known instance, so there is no roofline. Give --instance.")
