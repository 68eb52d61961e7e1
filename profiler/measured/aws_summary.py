"""Read the summary that AWS's profiler gives for one core."""

import math
from collections.abc import Iterator
from typing import Any

from neuronscope.profiler.measured import aws_metrics
from neuronscope.profiler.measured.aws_metrics import Metrics, number_in
from neuronscope.profiler.measured.timeline import measured_hardware, measured_trace
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.combine import combine
from neuronscope.traces.errors import FileError
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import WHOLE_GRAPH_ROW, Measured, ProgramRecord, Trace
from neuronscope.traces.units import NS_PER_S, format_bandwidth, format_number, format_share

_MAX_TOTAL_S = 86_400
_NOTABLE_SHARE = 0.1
"""AWS's Neuron Explorer points out transposes from this share of the FLOPs on. The same serves for throttling."""


def read_aws_summary(document: dict[str, Any], name: str, device: Device | None) -> Trace:
    """Return a trace with one program for each core in a summary-json export."""
    # A core's metrics are under a key that starts with "n_", or else they are the whole document.
    cores = [value for key, value in document.items() if key.startswith("n_") and isinstance(value, dict)] or [document]
    if any(key.startswith("s_") for key in document) and "total_time" not in cores[0]:
        raise FileError(
            f"{name} is the summary of a system profile, which has no device metrics. Export that of a device profile: "
            "`neuron-explorer view -n model.neff -s profile.ntff --output-format summary-json`."
        )
    traces = []
    for number, metrics in enumerate(cores, 1):
        record, row = aws_record(metrics, name if len(cores) == 1 else _entry_name(name, number, metrics), device)
        traces.append(measured_trace(record, [row], None))
    return combine(traces, range(len(traces)))


def _entry_name(file_name: str, number: int, metrics: Metrics) -> str:
    chip, core = number_in(metrics, "nd_idx"), number_in(metrics, "nc_idx")
    place = "" if chip is None or core is None else f" (ND {chip:g}, NC {core:g})"
    return f"{file_name}, profile {number}{place}"


def aws_record(given: Metrics, name: str, chosen: Device | None) -> tuple[ProgramRecord, Row]:
    """Return the record of one core's metrics, and the single row that stands for its whole graph.

    `chosen` is the device that the user named, which wins over the file's.
    """
    metrics = {
        key: value for key, value in given.items() if isinstance(value, str) or number_in(given, key) is not None
    }
    total_s = number_in(metrics, "total_time")
    if not total_s or not 1 / NS_PER_S <= total_s <= _MAX_TOTAL_S:
        raise FileError(f"{name} has no usable total_time, so it is no device profile. Export the summary of an NTFF.")
    profiled = aws_metrics.profiled_device(metrics)
    device = chosen or profiled
    if device:
        device = aws_metrics.with_profiled_lnc(device, metrics)
    hbm_bytes = aws_metrics.hbm_bytes(metrics)
    # The profiler writes 0 where the graph has no HLO statistics, as with hand-written kernels.
    model_flops = int(number_in(metrics, "model_flops") or 0) or None
    weight_bytes = number_in(metrics, "weight_size_bytes")
    record = ProgramRecord(
        name=name,
        hardware=measured_hardware(device, _hardware_name(metrics, device)),
        model_flops=model_flops,
        weight_bytes=int(weight_bytes) if weight_bytes else None,
        device_ns=round(total_s * NS_PER_S),
        notes=(*_device_notes(device, profiled), *_flop_notes(metrics), *_ridge_notes(metrics, device)),
        measured=Measured(
            tool="aws",
            mfu=aws_metrics.mfu(metrics, device),
            hbm_bytes=hbm_bytes,
            busy_shares=aws_metrics.busy_shares(metrics),
            metrics=metrics,
        ),
    )
    matmul_flops = aws_metrics.matmul_flops(metrics)
    bf16_flops = aws_metrics.bf16_matmul_flops(metrics)
    row = {
        "op": WHOLE_GRAPH_ROW,
        "kernel": 0,
        "model_flops": model_flops,
        "hbm_bytes": hbm_bytes,
        "engine": "tensor",
        "engine_dtype": "bf16",
        "flops": matmul_flops,
        "engine_flops": matmul_flops if bf16_flops is None else bf16_flops,
        "tensor_flops": matmul_flops,
    }
    return record, row


def _hardware_name(metrics: Metrics, device: Device | None) -> str:
    if metrics.get("instance_type"):
        return str(metrics["instance_type"])
    return str(device.core) if device else "an unknown NeuronCore"


def _device_notes(device: Device | None, profiled: Device | None) -> Iterator[Note]:
    yield Note("A device profile covers one core, and leaves out the host. Its MFU is against the BF16 peak.")
    if device is None:
        yield Note.warning("the file names no known instance, so there is no roofline. Give --instance.")
    elif profiled and profiled.core != device.core:
        yield Note.warning(
            f"the file was recorded on {profiled.core}, but the roofline is {device.name}'s. Leave out --instance."
        )


def _flop_notes(metrics: Metrics) -> Iterator[Note]:
    flops = aws_metrics.matmul_flops(metrics)
    bf16_flops = aws_metrics.bf16_matmul_flops(metrics)
    if not number_in(metrics, "model_flops") and (flops or number_in(metrics, "mfu_inst_estimated_percent")):
        yield Note("The file has no model FLOPs, so its MFU counts the Tensor engine's instructions.")
    if flops and bf16_flops is None:
        yield Note("The file does not tell the matmuls' type, so the ridge is that of BF16. FP32's is a quarter of it.")
    elif flops and bf16_flops and not math.isclose(flops, bf16_flops, rel_tol=0.01):
        yield Note(
            "The roofline counts BF16 equivalents. In their own types, these matmuls take "
            f"{format_number(bf16_flops / flops)} times as long as they would in BF16."
        )
    transpose_share = aws_metrics.transpose_share(metrics)
    if transpose_share >= _NOTABLE_SHARE:
        yield Note(f"Transposes are {format_share(transpose_share)} of the Tensor engine's FLOPs, and are not counted.")
    time_share, limit = aws_metrics.worst_throttling(metrics) or (0, 1)
    if time_share >= _NOTABLE_SHARE:
        yield Note(
            f"The Tensor engine was throttled to {format_share(limit)} of its rate for {format_share(time_share)} of "
            "the time. The roofline does not allow for that."
        )


def _ridge_notes(metrics: Metrics, device: Device | None) -> Iterator[Note]:
    """Give AWS's own ridge and verdict, unless the ridge on show is the same."""
    aws_ridge = number_in(metrics, "peak_flops_bandwidth_ratio")
    if not aws_ridge:
        return
    text = f"AWS's own ridge is {format_number(aws_ridge)} FLOP/byte"
    intensity = number_in(metrics, "mm_arithmetic_intensity")
    if intensity is not None:
        bound = "memory" if intensity < aws_ridge else "compute"
        text += f", which makes its intensity of {format_number(intensity)} {bound}-bound"
    text += ". It sets one physical core's BF16 peak against a whole HBM stack."
    if device and "bf16" in device.matmul_flops_per_s:
        ridge = device.matmul_flops_per_s["bf16"] / device.bandwidth_bytes_per_s
        if math.isclose(ridge, aws_ridge, rel_tol=0.005):
            return
        core = "a core" if device.lnc == 1 else "a pair of cores"
        text += (
            f" The ridge here, {format_number(ridge)}, sets the peak of {core} against the "
            f"{format_bandwidth(device.bandwidth_bytes_per_s)} that it can move, as an estimate does."
        )
    yield Note(text)
