"""From what a user gave to the compiler's options, and from those to the device that they name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from neuronscope.runtime.hardware.catalog import find_device, gpu_file, instance_names
from neuronscope.runtime.hardware.degrees import check_degrees
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.hardware.device_file import parse_device, read_device_text
from neuronscope.traces.errors import unknown_name
from neuronscope.traces.settings.declaration import parse_values
from neuronscope.traces.settings.options import Options, parse_prices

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
    """Find the hardware that the options name, at the user's price. Its cores must match their degrees."""
    device = hardware_for(options)
    check_degrees(device, options)
    return device


def hardware_for(options: Options) -> Device:
    """Find all the nodes that the options name, at the user's price, whatever their degrees."""
    if options.device_text is None:
        device = find_device(options.instance, options.lnc)
    else:
        device = parse_device(options.device_text, options.instance)
    return _with_own_price(device, options).on_nodes(options.nodes)


def check_device(options: Options) -> None:
    """Raise now, before any long work, if the options name unknown hardware, or degrees that do not match it."""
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
