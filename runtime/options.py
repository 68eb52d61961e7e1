"""How to compile, and for what. The command line and the Python API take the same options."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from neuronscope.runtime.dtypes import parse_dtype
from neuronscope.runtime.hardware.catalog import find_device, instance_names
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.hardware.device_file import parse_device, read_device_text
from neuronscope.traces.errors import InputError, unknown_name

CAST_TYPES = ("bf16", "fp16", "tf32", "fp8_e4m3")
_CHOICES = {
    "auto_cast": ("none", "matmult", "all"),
    "attention": ("flash", "materialized"),
    "quantize": ("none", "int8"),
}


class Options(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    instance: str = "inf2.xlarge"
    auto_cast: str = "none"
    auto_cast_type: str = "bf16"
    quantize: str = "none"
    attention: str = "flash"
    fusion: bool = True
    overlap: bool = True
    tp: int = 1
    pp: int = 1
    dp: int = 1
    microbatches: int = 1
    lnc: int | None = None
    device_text: str | None = None
    """Where `instance` is a file, its content, so that a stored program does not depend on that file."""

    def updated(self, changes: Mapping[str, Any]) -> "Options":
        """A copy with options as a user spelled them. None leaves an option as it is."""
        parsed = {name: _parse(name, value) for name, value in changes.items() if value is not None}
        if "instance" in parsed and "device_text" not in parsed:
            path = Path(parsed["instance"])
            is_file = path.suffix.lower() == ".toml" or len(path.parts) > 1
            parsed["device_text"] = read_device_text(path) if is_file else None
        return replace(self, **parsed)

    def device(self) -> Device:
        """The hardware, which must have the cores that these options use."""
        device = (
            find_device(self.instance, self.lnc)
            if self.device_text is None
            else parse_device(self.device_text, self.instance)
        )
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
    def cores(self) -> int:
        return self.tp * self.pp * self.dp


def _parse(name: str, value: Any) -> Any:
    if name not in Options.__struct_fields__:
        raise unknown_name("option", name, Options.__struct_fields__)
    if name in ("instance", "device_text"):
        return str(value).strip()
    if name == "auto_cast_type":
        return parse_dtype(value, CAST_TYPES, "auto-cast type")
    if name in _CHOICES:
        return parse_choice(name, value, _CHOICES[name])
    if name in ("fusion", "overlap"):
        return bool(value)
    return parse_count(name, value)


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
