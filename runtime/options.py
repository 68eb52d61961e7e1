"""How to compile, and for what. The command line and the Python API take the same options."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.runtime.dtypes import canonical_dtype, parse_dtype
from neuronscope.runtime.hardware.catalog import find_device, gpu_file, instance_names
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.hardware.device_file import parse_device, read_device_text
from neuronscope.runtime.patterns import split_patterns
from neuronscope.runtime.storage import CACHE_FORMATS, WEIGHT_FORMATS
from neuronscope.traces.errors import InputError, unknown_name

MAX_GRAD_ACCUM = 1024
CAST_TYPES = ("bf16", "fp16", "tf32", "fp8_e4m3")
CHOICES = {
    "auto_cast": ("none", "matmult", "all"),
    "attention": ("flash", "materialized"),
    "quantize": ("none", *WEIGHT_FORMATS),
    "optimizer": ("adamw", "sgd", "momentum", "none"),
    "kv_dtype": ("none", *CACHE_FORMATS),
}


class Options(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    instance: str = "inf2.xlarge"
    auto_cast: str = "none"
    auto_cast_type: str = "bf16"
    quantize: str = "none"
    quantize_activations: bool = False
    kv_dtype: str | None = None
    keep: str | None = None
    """Patterns of the modules that are neither quantized nor cast."""
    attention: str = "flash"
    fusion: bool = True
    overlap: bool = True
    tp: int = 1
    pp: int = 1
    dp: int = 1
    microbatches: int = 1
    optimizer: str | None = None
    grad_accum: int = 1
    lnc: int | None = None
    price: str | None = None
    """Such as `inf2.xlarge=0.76`, in dollars an hour, with commas between. A bare number is for any instance."""
    device_text: str | None = None
    """Where `instance` is a file, its content, so that a stored program does not depend on that file."""

    def updated(self, changes: Mapping[str, Any]) -> "Options":
        """A copy with options as a user spelled them. None leaves an option as it is."""
        parsed = {name: _parse(name, value) for name, value in changes.items() if value is not None}
        if "instance" in parsed and "device_text" not in parsed:
            path = Path(parsed["instance"])
            is_file = path.suffix.lower() == ".toml" or len(path.parts) > 1
            parsed["device_text"] = read_device_text(path) if is_file else gpu_file(parsed["instance"])
        return replace(self, **parsed)

    def device(self) -> Device:
        """The hardware, which must have the cores that these options use."""
        device = (
            find_device(self.instance, self.lnc)
            if self.device_text is None
            else parse_device(self.device_text, self.instance)
        )
        prices = parse_prices(self.price)
        for name in prices.keys() - {*instance_names(), "", device.name.lower(), self.instance.lower()}:
            raise unknown_name("instance for --price:", name, instance_names())
        for name in prices.keys() & {device.name.lower(), self.instance.lower()} or prices.keys() & {""}:
            device = replace(device, usd_per_hour=prices[name], price_date=None)
        if self.cores > device.cores:
            degrees = as_flags({name: getattr(self, name) for name in ("tp", "pp", "dp") if getattr(self, name) > 1})
            larger = next(
                (
                    name
                    for name in instance_names()
                    if name[:4] == device.name[:4] and find_device(name).cores >= self.cores
                ),
                None,
            )
            remedy = f"use --instance {larger}" if larger else "use a larger instance"
            raise InputError(
                f"{degrees} needs {self.cores} cores, and {device.name} has {device.cores}. Lower it, or {remedy}."
            )
        return device

    @property
    def at_full_precision(self) -> "Options":
        return replace(self, quantize="none", quantize_activations=False, kv_dtype=None, auto_cast="none", keep=None)

    @property
    def rounds(self) -> bool:
        """Whether it quantizes or casts the modules, so that `keep` spares them from that."""
        return self.quantize != "none" or self.auto_cast != "none"

    @property
    def cores(self) -> int:
        return self.tp * self.pp * self.dp


def _parse(name: str, value: Any) -> Any:
    if name not in Options.__struct_fields__:
        raise unknown_name("option", name, Options.__struct_fields__)
    if name in ("instance", "device_text"):
        return str(value).strip()
    if name == "auto_cast_type":
        return parse_dtype(value, CAST_TYPES, "auto-cast type")
    if name in ("keep", "price"):
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        if name == "price":
            return ",".join(f"{key}={usd}".lstrip("=") for key, usd in parse_prices(text).items()) or None
        return " ".join(pattern for pattern in split_patterns(text) if pattern != "none") or None
    if name in CHOICES:
        spelled = canonical_dtype(value).removesuffix("_e4m3")
        choice = parse_choice(name, spelled if spelled in CHOICES[name] else value, CHOICES[name])
        return None if (name, choice) == ("kv_dtype", "none") else choice
    if name in ("fusion", "overlap", "quantize_activations"):
        return bool(value)
    if name == "grad_accum" and parse_count(name, value) > MAX_GRAD_ACCUM:
        raise InputError(
            f"--grad-accum may be at most {MAX_GRAD_ACCUM:,}, and not {value:,}. Time grows in proportion."
        )
    return parse_count(name, value)


def parse_prices(text: str | None) -> dict[str, float]:
    """By instance. The last price given for one wins."""
    prices = {}
    # A comma between digits is a decimal mark, since no instance's name starts with a digit.
    for entry in re.split(r",(?!\d)", text) if text else ():
        found = re.fullmatch(r"\s*(?:(.+?)\s*=)?\s*\$?(\d{0,6}[.,]?\d{1,20})\s*(?:/h(?:r|our)?)?\s*", entry.lower())
        if found is None:
            raise InputError(f"--price takes dollars an hour, as in inf2.xlarge=0.76, and not '{entry}'.")
        prices[found[1] or ""] = float(found[2].replace(",", "."))
    return prices


def parse_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise unknown_name(f"{name.replace('_', '-')} value", str(value), choices)
    return choice


def parse_count(name: str, value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return value


def as_flags(values: Mapping[str, Any]) -> str:
    """Options as one shell-quoted string of command-line flags."""
    words: list[str] = []
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", str(value)]
    return shlex.join(words)
