"""How far to trust an estimate, from the errors that calibration found on models that it had left out."""

from typing import Any

from neuronscope.runtime.hardware.catalog import read_data
from neuronscope.runtime.hardware.device import Device
from neuronscope.traces.settings.options import Options
from neuronscope.traces.settings.workload import Workload
from neuronscope.traces.units import plural

MIN_MODELS = 3
"""A band is given only if at least this many models were measured."""


def _bands_by_phase(device: Device) -> dict[str, dict[str, Any]]:
    bands: dict[str, dict[str, Any]] = read_data("calibrated.toml").get("bands", {}).get(device.generation, {})
    return bands


def validated_phases(device: Device) -> list[str]:
    """List the phases for which enough models were measured on the device's generation of core."""
    return [phase for phase, entry in _bands_by_phase(device).items() if entry["models"] >= MIN_MODELS]


def error_band(device: Device, workload: Workload, options: Options) -> tuple[float | None, str]:
    """Return the relative error to expect and what it rests on, or else None and the reason that there is none."""
    phase = workload.phase
    if device.core_kind == "roofline":
        return None, "a device file gives a plain roofline, which real hardware does not reach"
    if phase == "train":
        return None, "only two training steps were compared with hardware, and both took longer there (see `validate`)"
    entry = _bands_by_phase(device).get(phase)
    if entry is None:
        return None, f"no {phase} measurements on {device.core} stand behind it"
    if entry["models"] < MIN_MODELS:
        models = plural(entry["models"], "model")
        return None, f"only {models} with {phase} measurements on {device.core} stands behind it"
    for name, degree in (("tp", options.tp), ("pp", options.pp)):
        low, high = entry[name]
        if not low <= degree <= high:
            measured = low if low == high else f"{low} to {high}"
            return None, f"{phase} on {device.core} was measured at --{name} {measured}, and this is --{name} {degree}"
    if not (options.fusion and options.overlap) or options.microbatches > 1:
        return None, "nothing was measured without fusion or overlap, or in microbatches"
    if options.quantize not in ("none", "int8") or options.kv_dtype:
        return None, "the only quantization that was measured is int8 weights"
    if phase == "decode" and workload.seq:
        return None, "no pass that checks several tokens at once was measured"
    models = f"{entry['models']} models on {device.core}, each left out of the fit"
    return entry["band"], f"four in five {phase} measurements fell within it, for {models}"
