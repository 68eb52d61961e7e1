"""The summary that AWS's profiler gives for one core."""

from collections.abc import Mapping
from typing import Any

from neuronscope.profiler.measured.timeline import measured_hardware, measured_trace
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.runtime.hardware.catalog import find_device, instance_names
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.combine import combine
from neuronscope.traces.errors import FileError
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import ENGINES, WHOLE_GRAPH_ROW, Measured, ProgramRecord, Trace
from neuronscope.traces.units import NS_PER_S

Metrics = dict[str, float | int | str]
_V2_RATIO = 223.78
"""The `peak_flops_bandwidth_ratio` of Inf2 and Trn1, which tells them where a summary names no instance."""


def number_in(metrics: Mapping[str, Any], name: str) -> float | None:
    value = metrics.get(name)
    return value if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**62 else None


def _device(metrics: Metrics) -> Device | None:
    """All sizes of a family have the same cores."""
    family = str(metrics.get("instance_type", "")).partition(".")[0].lower()
    if not family and abs((number_in(metrics, "peak_flops_bandwidth_ratio") or 0) - _V2_RATIO) < 0.1:
        family = "inf2"
    name = next((name for name in instance_names() if name.startswith(f"{family}.")), None)
    return None if name is None else find_device(name, 1 if number_in(metrics, "num_physical_cores") == 1 else None)


def aws_record(given: Mapping[str, Any], name: str, device: Device | None) -> tuple[ProgramRecord, Row]:
    """With the one row that stands for the whole graph."""
    metrics = {
        key: value for key, value in given.items() if isinstance(value, str) or number_in(given, key) is not None
    }
    total_s = number_in(metrics, "total_time")
    if not total_s or total_s > 86_400:
        raise FileError(f"{name} has no usable total_time, so it is no device profile. Export the summary of an NTFF.")
    device, (read_bytes, written_bytes) = (
        device or _device(metrics),
        (number_in(metrics, f"hbm_{way}_bytes") for way in ("read", "write")),
    )
    hbm_bytes = None if read_bytes is None or written_bytes is None else int(read_bytes + written_bytes)
    keys = {engine: f"{engine}_engine" for engine in ENGINES} | {"dma": "dma", "link": "cc_op"}
    shares = {}
    for lane, key in keys.items():
        active_s, share = number_in(metrics, f"{key}_active_time"), number_in(metrics, f"{key}_active_time_percent")
        if active_s is not None or share is not None:
            shares[lane] = share or (active_s or 0) / total_s
    # The profiler writes 0 where the graph has no HLO statistics, as with hand-written kernels.
    model_flops, hardware_flops = (
        int(number_in(metrics, "model_flops") or 0) or None,
        number_in(metrics, "hardware_flops"),
    )
    multiplied = (
        None if hardware_flops is None else max(int(hardware_flops - (number_in(metrics, "transpose_flops") or 0)), 0)
    )
    notes = [Note("A device profile covers one core, and leaves out the host. Its MFU is against the BF16 peak.")]
    notes += [Note("The file has no model FLOPs, so its MFU counts the Tensor engine's instructions.")] * (
        model_flops is None
    )
    notes += [Note.warning("the file names no known instance, so there is no roofline. Give --instance.")] * (
        device is None
    )
    weight_bytes = number_in(metrics, "weight_size_bytes")
    record = ProgramRecord(
        name=name,
        hardware=measured_hardware(
            device, str(metrics.get("instance_type") or (device.core if device else "an unknown NeuronCore"))
        ),
        model_flops=model_flops,
        weight_bytes=int(weight_bytes) if weight_bytes else None,
        device_ns=max(round(total_s * NS_PER_S), 1),
        notes=tuple(notes),
        measured=Measured(
            tool="aws",
            mfu=number_in(metrics, "mfu_estimated_percent"),
            hbm_bytes=hbm_bytes,
            busy_shares=shares,
            metrics=metrics,
        ),
    )
    row = {
        "op": WHOLE_GRAPH_ROW,
        "kernel": 0,
        "model_flops": model_flops,
        "hbm_bytes": hbm_bytes,
        "engine": "tensor",
        "engine_dtype": "bf16",
    }
    return record, row | dict.fromkeys(("flops", "engine_flops", "tensor_flops"), multiplied)


def read_aws_summary(document: dict[str, Any], name: str, device: Device | None) -> Trace:
    cores = [value for key, value in document.items() if key.startswith("n_") and isinstance(value, dict)] or [document]
    if any(key.startswith("s_") for key in document) and "total_time" not in cores[0]:
        raise FileError(
            f"{name} is the summary of a system profile, which has no device metrics. Export that of a device profile: "
            "`neuron-explorer view -n model.neff -s profile.ntff --output-format summary-json`."
        )
    if any(metrics.get("origin") == "emulated" for metrics in cores):
        raise FileError(f"{name} is an export of an emulated run, not a measurement. Open its .nstrace.")
    traces = [measured_trace(record, [row], None) for record, row in (aws_record(item, name, device) for item in cores)]
    return combine(traces, range(len(traces)))
