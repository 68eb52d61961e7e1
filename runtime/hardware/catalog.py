"""The built-in instances."""

import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from neuronscope.runtime.hardware.device import ARRAY_SIZE, Constants, Device
from neuronscope.traces.errors import InputError, unknown_name
from neuronscope.traces.units import GIB, MIB


@cache
def read_data(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(name).read_text(encoding="utf-8"))


def instance_names() -> list[str]:
    return list(read_data("instances.toml")["instances"])


def gpu_file(name: str) -> str | None:
    """The text of a built-in device file, such as that of `a100`."""
    found = (item for item in files(__package__).joinpath("gpus").iterdir() if item.name == f"{name.lower()}.toml")
    return next((item.read_text(encoding="utf-8") for item in found), None)


def constants_from(fitted: Mapping[str, Mapping[str, float]], generation: str, chip: str) -> Constants:
    """Other generations start from NeuronCore-v2, which has most of the measurements."""
    published = read_data("chips.toml")["constants"]
    return Constants(**{**published, **fitted["v2"], **fitted.get(generation, {}), **fitted.get(chip, {})})


def find_device(instance: str, lnc: int | None = None) -> Device:
    name, catalog = instance.lower(), read_data("instances.toml")
    if name not in catalog["instances"]:
        raise unknown_name("instance", instance, instance_names())
    entry = catalog["instances"][name]
    chip = read_data("chips.toml")["chips"][entry["chip"]]
    core = read_data("chips.toml")["cores"][chip["core"]]
    largest_lnc = chip.get("default_lnc", 1)
    lnc = lnc or largest_lnc
    if lnc > largest_lnc:
        allowed = "1 or 2" if largest_lnc == 2 else "1: only Trn2 and Trn3 pair their cores"
        raise InputError(f"--lnc {lnc} is not possible on {name}. It must be {allowed}.")
    per_chip = chip["cores"] // lnc
    peak = 2 * ARRAY_SIZE**2 * core["tensor_hz"] * lnc
    engines = ("vector", "scalar", "gpsimd")
    return Device(
        name=name,
        chip=entry["chip"],
        core=core["name"],
        core_kind="neuron",
        generation=chip["core"],
        cores=entry["chips"] * per_chip,
        cores_per_chip=per_chip,
        lnc=lnc,
        matmul_flops_per_s={dtype: peak * speed for dtype, speed in core["matmul_speed"].items()},
        multiplies_bytes_as_floats=False,
        fallback_dtype="bf16",
        elements_per_s={engine: ARRAY_SIZE * core[f"{engine}_hz"] * lnc for engine in engines if core[f"{engine}_hz"]},
        speed_16_bit=core.get("speed_16_bit", {}),
        cast_speed_8_bit=core.get("cast_speed_8_bit", {}),
        fp8_e4m3_largest=core.get("fp8_e4m3_largest"),
        bandwidth_bytes_per_s=core["dma_gb_per_s"] * 1e9 * lnc,
        chip_bandwidth_bytes_per_s=chip["memory_gb_per_s"] * 1e9,
        memory_stacks=chip["memory_stacks"],
        memory_bytes=chip["memory_gib"] * GIB // per_chip,
        sbuf_bytes=core["sbuf_mib"] * MIB * lnc,
        pins_pipeline_weights=chip.get("pins_pipeline_weights", False),
        topology=entry.get("topology", "ring"),
        link_bytes_per_s=chip["link_gb_per_s"] * 1e9,
        server_chips=entry.get("server_chips"),
        server_link_bytes_per_s=entry["server_link_gb_per_s"] * 1e9 if "server_chips" in entry else None,
        host_memory_bytes=entry["host_gib"] * GIB,
        usd_per_hour=entry.get("usd_per_hour"),
        price_date=catalog["price_date"] if "usd_per_hour" in entry else None,
        unsupported_ops=tuple(read_data("chips.toml")["unsupported_ops"]),
        constants=constants_from(read_data("calibrated.toml")["constants"], chip["core"], entry["chip"]),
    )
