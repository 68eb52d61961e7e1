"""From what a user gave to the compiler's options, and from those to the device that they name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from neuronscope.runtime.hardware.catalog import find_device, gpu_file, instance_names
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.hardware.device_file import parse_device, read_device_text
from neuronscope.traces.errors import InputError, unknown_name
from neuronscope.traces.settings.declaration import as_flags, parse_values
from neuronscope.traces.settings.options import Options, parse_prices
from neuronscope.traces.vocabulary import vocabulary_of_kind

_DEFAULTS = Options()


def parse_options(changes: Mapping[str, Any], base: Options = _DEFAULTS) -> Options:
    """Apply options, as a user spelled them, to `base`. A value of None leaves an option as it is."""
    changes = dict(changes)
    device_text = changes.pop("device_text", None)
    options = replace(base, **parse_values(Options, changes))
    if device_text is not None:
        return replace(options, device_text=str(device_text).strip())
    if changes.get("instance") is None:
        return options
    path = device_file_of(options.instance)
    return replace(options, device_text=gpu_file(options.instance) if path is None else read_device_text(path))


def device_file_of(instance: str) -> Path | None:
    """Return the file that a value of `--instance` names, or None if it is the name of built-in hardware."""
    path = Path(instance)
    return path if path.suffix.lower() == ".toml" or len(path.parts) > 1 else None


def device_for(options: Options) -> Device:
    """Find the hardware that the options name, at the user's price. It must have the cores that they use."""
    if options.device_text is None:
        device = find_device(options.instance, options.lnc)
    else:
        device = parse_device(options.device_text, options.instance)
    device = _with_own_price(device, options)
    if options.cores > device.cores:
        raise _too_few_cores(device, options)
    return device


def check_device(options: Options) -> None:
    """Raise now, before any long work, if the options name hardware that is unknown or too small."""
    device_for(options)


def _with_own_price(device: Device, options: Options) -> Device:
    """Apply `--price`. A price for this instance by name wins over one that names no instance."""
    prices = parse_prices(options.price)
    own_names = (options.instance.lower(), device.name.lower(), "")
    for name in prices:
        if name not in own_names and name not in instance_names():
            raise unknown_name("instance for --price:", name, instance_names())
    for name in own_names:
        if name in prices:
            return replace(device, usd_per_hour=prices[name], price_date=None, price_kind=None)
    return device


def _too_few_cores(device: Device, options: Options) -> InputError:
    degrees = {"tp": options.tp, "ep": options.ep, "pp": options.pp, "dp": options.dp}
    flags = as_flags({name: degree for name, degree in degrees.items() if degree > 1})
    same_chip = [name for name in instance_names() if find_device(name).chip == device.chip]
    lnc = device.lnc if device.core_kind == "neuron" else None
    larger = [other for name in same_chip if (other := find_device(name, lnc)).cores >= options.cores]
    remedy = "use a larger instance"
    if larger:
        remedy = f"use --instance {larger[0].name}"
        if not larger[0].supports_tp(options.ranks):
            supported = ", ".join(str(tp) for tp in larger[0].recommended_tp())
            degree = "--tp × --ep" if options.ep > 1 else "--tp"
            remedy += f" with a {degree} that AWS's runtime supports there: {supported}"
    core = vocabulary_of_kind(device.core_kind).core
    return InputError(
        f"{flags} needs {options.cores} {core}s, and {device.name} has {device.cores}. Lower it, or {remedy}."
    )
