"""A user's own device, from a short TOML file. It is timed as a plain roofline for each kernel."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from neuronscope.runtime.hardware.device import Constants, Device
from neuronscope.traces.errors import FileError, InputError
from neuronscope.traces.settings.dtypes import SIZE_BYTES, parse_dtype
from neuronscope.traces.units import GIB, KIB

MAX_FILE_BYTES = 64 * KIB
_Positive = Annotated[float, Meta(ge=1e-9, le=1e9)]
_NotNegative = Annotated[float, Meta(ge=0, le=1e9)]


class _DeviceFile(Struct, kw_only=True):
    """The keys of a device file. docs/hardware.md describes each."""

    name: str | None = None
    peak_tflops: Annotated[dict[str, _Positive], Meta(min_length=1)]
    bandwidth_gb_per_s: _Positive
    memory_gib: _Positive
    launch_us: _NotNegative = 0
    kernel_gap_us: _NotNegative = 0
    elementwise_tflops: _Positive | None = None
    host_copy_gb_per_s: _Positive | None = None
    count: Annotated[int, Meta(ge=1, le=4096)] = 1
    link_gb_per_s: _Positive | None = None
    collective_us: _NotNegative = 0
    network_gb_per_s: _Positive | None = None
    network_hop_us: _NotNegative = 0
    usd_per_hour: _NotNegative | None = None
    unsupported_ops: tuple[str, ...] = ()
    host_gflops: _Positive = Constants().host_gflops
    host_memory_gb_per_s: _Positive = Constants().host_memory_gb_per_s


def read_device_text(path: Path) -> str:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FileError(f"Cannot read the device file {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise FileError(f"The device file {path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    if len(text) > MAX_FILE_BYTES:
        raise FileError(f"{path} is over {MAX_FILE_BYTES // KIB} KiB, so it is not a device file. Check the path.")
    return text


def parse_device(text: str, path: str) -> Device:
    """Describe the device in the text of a device file. `path` names that file in errors."""
    try:
        fields = tomllib.loads(text)
        _check_keys(fields)
        entry = msgspec.convert(fields, _DeviceFile)
        peaks = {parse_dtype(name, tuple(SIZE_BYTES)): tflops * 1e12 for name, tflops in entry.peak_tflops.items()}
    except ValueError as error:
        cause = str(error).replace("$.", "").rstrip(".")
        if isinstance(error, tomllib.TOMLDecodeError) and "\N{NO-BREAK SPACE}" in text:
            cause += ". It holds a no-break space, as text copied from a web page may; type a plain one"
        raise InputError(
            f"The device file {path} cannot be used: {cause}. docs/hardware.md shows the format."
        ) from error
    bandwidth_bytes_per_s = entry.bandwidth_gb_per_s * 1e9
    name = entry.name or Path(path).stem
    if entry.elementwise_tflops:
        elementwise_flops_per_s = entry.elementwise_tflops * 1e12
    else:
        elementwise_flops_per_s = peaks.get("fp32", min(peaks.values()))
    return Device(
        name=name,
        chip=name,
        core=name,
        cores=entry.count,
        matmul_flops_per_s=peaks,
        elements_per_s={"vector": elementwise_flops_per_s},
        bandwidth_bytes_per_s=bandwidth_bytes_per_s,
        chip_bandwidth_bytes_per_s=bandwidth_bytes_per_s,
        memory_bytes=round(entry.memory_gib * GIB),
        topology="switch",
        link_bytes_per_s=entry.link_gb_per_s * 1e9 if entry.link_gb_per_s else None,
        network_bytes_per_s=entry.network_gb_per_s * 1e9 if entry.network_gb_per_s else None,
        usd_per_hour=entry.usd_per_hour,
        unsupported_ops=tuple(map(_qualified_name, entry.unsupported_ops)),
        constants=Constants(
            host_gflops=entry.host_gflops,
            host_memory_gb_per_s=entry.host_memory_gb_per_s,
            launch_us=entry.launch_us,
            host_copy_gb_per_s=entry.host_copy_gb_per_s,
            kernel_gap_us=entry.kernel_gap_us,
            collective_us=entry.collective_us,
            network_hop_us=entry.network_hop_us,
        ),
    )


def _qualified_name(spelling: str) -> str:
    """Return an operator's name as graphs spell it.

    `softmax`, `aten::softmax` and `torch.ops.aten.softmax.int` all become `aten.softmax`.
    """
    dotted = spelling.strip().lower().replace("::", ".")
    parts = re.sub(r"^(torch\.)?(ops\.|(nn\.)?functional\.)?", "", dotted).split(".")
    if len(parts) == 1:
        return f"aten.{parts[0]}"
    return f"{parts[0]}.{parts[1]}"


def _check_keys(fields: dict[str, object]) -> None:
    """Raise for a misspelled key, or for one that TOML took as part of the table of peaks."""
    known = _DeviceFile.__struct_fields__
    unknown = [key for key in fields if key not in known]
    if unknown:
        nearest = difflib.get_close_matches(unknown[0].lower(), known, n=1, cutoff=0.5)
        hint = f"; did you mean {nearest[0]}" if nearest else ""
        raise ValueError(f"it has no key '{unknown[0]}'{hint}")
    peaks = fields.get("peak_tflops")
    if isinstance(peaks, dict):
        misplaced = [key for key in peaks if key in known]
        if misplaced:
            raise ValueError(f"'{misplaced[0]}' stands under [peak_tflops]; move it above that line")
