"""Recognise the device of a PyTorch profiler trace, among the GPUs whose peaks are built in."""

import re
from typing import Any, NamedTuple

from msgspec.structs import replace

from neuronscope.profiler.measured.kineto import Gpu
from neuronscope.runtime.hardware.catalog import instance_names, read_data
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.options import device_for, parse_options
from neuronscope.traces.notes import Note
from neuronscope.traces.units import format_bytes

_VENDOR = re.compile(r"^(nvidia |tesla |amd |instinct )+")
_NO_NAMES = ("", "radeon graphics")
"""ROCm reports these where it lacks its list of products."""
_MEMORY_TOLERANCE = 0.1
"""A driver keeps some of a card's memory for itself."""


class Recognised(NamedTuple):
    device: Device | None
    note: Note | None = None


def properties_of(device_id: int | str, listed: list[Gpu]) -> Gpu | None:
    """Find a device among those that the file lists. ROCm's ids do not match, which is harmless if all are alike."""
    if len({(gpu.name, gpu.num_sms) for gpu in listed}) == 1:
        return next((gpu for gpu in listed if gpu.id == device_id), listed[0])
    return next((gpu for gpu in listed if gpu.id == device_id), None)


def recognise(gpu: Gpu) -> Recognised:
    """Match a GPU by its whole name, or by its figures if it has no name. A part of a card matches nothing."""
    name = _VENDOR.sub("", " ".join(gpu.name.lower().split()))
    for instance, entry in read_data("gpu_names.toml").items():
        if name in _NO_NAMES and _has_figures(gpu, instance, entry):
            device = _device(instance)
            figures = f"{gpu.num_sms} compute units and {format_bytes(gpu.total_global_mem)}"
            return Recognised(
                device, Note(f"The file does not name the GPU. Its {figures} are those of the {device.name}.")
            )
        if name in map(str.lower, entry["names"]):
            if gpu.num_sms in (0, entry["multiprocessors"]):
                return Recognised(_device(instance))
            whole = f"the built-in {_device(instance).name} has {entry['multiprocessors']}"
            return Recognised(None, Note(f"This GPU has {gpu.num_sms} multiprocessors, and {whole}."))
    return Recognised(None)


def _has_figures(gpu: Gpu, instance: str, entry: dict[str, Any]) -> bool:
    if [gpu.compute_major, gpu.compute_minor] != entry.get("architecture") or gpu.num_sms != entry["multiprocessors"]:
        return False
    return abs(gpu.total_global_mem / _device(instance).memory_bytes - 1) < _MEMORY_TOLERANCE


def _device(instance: str) -> Device:
    """An instance of EC2 only lends its GPU's peaks, since the trace may come from anywhere."""
    device = device_for(parse_options({"instance": instance}))
    return replace(device, name=device.chip, core_kind="roofline") if instance in instance_names() else device
