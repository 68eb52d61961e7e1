"""The built-in instances."""

import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec
from msgspec.structs import replace

from neuronscope.runtime.hardware.device import ARRAY_FLOPS_PER_CYCLE, ARRAY_SIZE, Constants, Device, Refusal
from neuronscope.traces.errors import InputError, unknown_name
from neuronscope.traces.units import GIB, MIB


@cache
def read_data(name: str) -> dict[str, Any]:
    """Read one of the TOML files in this folder."""
    return tomllib.loads(files(__package__).joinpath(name).read_text(encoding="utf-8"))


def neuron_instance_names() -> list[str]:
    return list(read_data("instances.toml")["instances"])


def gpu_instance_names() -> list[str]:
    return list(read_data("gpus.toml")["instances"])


def instance_names() -> list[str]:
    return neuron_instance_names() + gpu_instance_names()


INSTANCE_GROUPS = {"all": neuron_instance_names, "gpu": gpu_instance_names}
"""In a list of instances, each of these words stands for all those of one kind."""


def gpu_file(name: str) -> str | None:
    """Return the text of a built-in device file, such as that of `a100`, or None if there is no such file."""
    for file in files(__package__).joinpath("gpus").iterdir():
        if file.name == f"{name.lower()}.toml":
            return file.read_text(encoding="utf-8")
    return None


def constants_from(fitted: Mapping[str, Mapping[str, float]], device: Device) -> Constants:
    """Combine a device's published constants with those fitted for its kind, its generation and its chip.

    Every NeuronCore starts from the values of NeuronCore-v2, which has most of the measurements.
    """
    if device.core_kind == "gpu":
        specifications = read_data("gpus.toml")
        pcie_gb_per_s = specifications["gpus"][device.chip]["pcie_gb_per_s"]
        published = {
            "launch_us": specifications["constants"]["launch_us"],
            "host_copy_gb_per_s": pcie_gb_per_s * specifications["constants"]["host_copy_share"],
            "network_hop_us": specifications["constants"]["network_hop_us"],
            "network_efficiency": specifications["constants"]["network_efficiency"],
            "collective_dma_share": 1.0,  # A collective is a kernel in the same stream as the others.
        }
    else:
        published = read_data("chips.toml")["constants"]
    values = dict(published)
    shared_tables = ("gpu",) if device.core_kind == "gpu" else ("v2", "training")
    for table in (*shared_tables, device.generation or "", device.chip):
        values |= fitted.get(table, {})
    return Constants(**values)


def _checked_lnc(lnc: int | None, chip: Mapping[str, Any], instance: str) -> int:
    """Return how many physical cores make a logical one. A chip's default is also the most that it allows."""
    largest: int = chip.get("default_lnc", 1)
    if lnc and lnc > largest:
        allowed = "1 or 2" if largest == 2 else "1: only Trn2 and Trn3 pair their cores"
        raise InputError(f"--lnc {lnc} is not possible on {instance}. It must be {allowed}.")
    return lnc or largest


@cache
def _refusals(generation: str, *, has_older_compiler: bool) -> tuple[Refusal, ...]:
    """Return what a generation of core cannot run. The older compiler is assumed to refuse alike, without the codes."""
    table = msgspec.convert(read_data("refusals.toml")["refusals"], list[Refusal])
    refusals = [refusal for refusal in table if not refusal.cores or generation in refusal.cores]
    if has_older_compiler:
        return tuple(replace(refusal, code=None) for refusal in refusals)
    return tuple(refusals)


def _tp_degrees(chip: Mapping[str, Any], cores_per_bank: int) -> tuple[int, ...] | None:
    """Return the degrees that AWS lists for a chip and, if its pairs are split, those that take the same hardware."""
    if "tp_degrees" not in chip:
        return None
    listed = chip["tp_degrees"]
    return tuple(sorted({*listed, *(tp * cores_per_bank for tp in listed)}))


def _network_bytes_per_s(entry: Mapping[str, Any]) -> float | None:
    return entry["network_gbit_per_s"] * 1e9 / 8 if "network_gbit_per_s" in entry else None


def find_device(instance: str, lnc: int | None = None) -> Device:
    """Describe a built-in instance. On Neuron, each logical core has `lnc` physical ones."""
    name = instance.lower()
    if name not in instance_names():
        raise unknown_name("instance", instance, instance_names())
    device = _gpu_device(name, lnc) if name in gpu_instance_names() else _neuron_device(name, lnc)
    return replace(device, constants=constants_from(read_data("calibrated.toml")["constants"], device))


def _gpu_device(name: str, lnc: int | None) -> Device:
    specifications = read_data("gpus.toml")
    entry = specifications["instances"][name]
    gpu = specifications["gpus"][entry["gpu"]]
    peaks = {dtype: tflops * 1e12 for dtype, tflops in gpu["peak_tflops"].items()}
    return Device(
        name=name,
        chip=entry["gpu"],
        core=entry["gpu"],
        core_kind="gpu",
        generation=gpu["generation"],
        cores=entry["count"],
        lnc=_checked_lnc(lnc, gpu, name),
        multiprocessors=gpu["multiprocessors"],
        matmul_flops_per_s=peaks,
        elements_per_s={"vector": peaks["fp32"]},
        bandwidth_bytes_per_s=gpu["memory_gb_per_s"] * 1e9,
        chip_bandwidth_bytes_per_s=gpu["memory_gb_per_s"] * 1e9,
        memory_bytes=gpu["memory_mib"] * MIB,
        topology="switch" if "nvlink_gb_per_s" in gpu else "pcie",
        link_bytes_per_s=gpu.get("nvlink_gb_per_s", gpu["pcie_gb_per_s"]) * 1e9,
        network_bytes_per_s=_network_bytes_per_s(entry),
        usd_per_hour=entry["usd_per_hour"],
        price_date=read_data("instances.toml")["price_dates"]["on-demand"],
        price_kind="on-demand",
    )


def _neuron_device(name: str, lnc: int | None) -> Device:
    catalog = read_data("instances.toml")
    specifications = read_data("chips.toml")
    entry = catalog["instances"][name]
    chip = specifications["chips"][entry["chip"]]
    core = specifications["cores"][chip["core"]]
    lnc = _checked_lnc(lnc, chip, name)
    cores_per_chip = chip["cores"] // lnc
    cores_per_bank = chip.get("default_lnc", 1) // lnc
    has_older_compiler = core.get("has_older_compiler", False)
    price_kind = entry.get("price_kind", "on-demand") if "usd_per_hour" in entry else None
    bf16_flops_per_s = ARRAY_FLOPS_PER_CYCLE * core["tensor_hz"] * lnc
    engines = [engine for engine in ("vector", "scalar", "gpsimd") if core[f"{engine}_hz"]]
    return Device(
        name=name,
        chip=entry["chip"],
        core=core["name"],
        core_kind="neuron",
        generation=chip["core"],
        cores=entry["chips"] * cores_per_chip,
        cores_per_chip=cores_per_chip,
        lnc=lnc,
        matmul_flops_per_s={dtype: bf16_flops_per_s * speed for dtype, speed in core["matmul_speed"].items()},
        multiplies_bytes_as_floats=False,
        fallback_dtype="bf16",
        elements_per_s={engine: ARRAY_SIZE * core[f"{engine}_hz"] * lnc for engine in engines},
        speed_16_bit=core.get("speed_16_bit", {}),
        cast_speed_8_bit=core.get("cast_speed_8_bit", {}),
        has_transposing_dma=core.get("has_transposing_dma", False),
        fp8_e4m3_largest=core.get("fp8_e4m3_largest"),
        bandwidth_bytes_per_s=core["dma_gb_per_s"] * 1e9 * lnc,
        chip_bandwidth_bytes_per_s=chip["memory_gb_per_s"] * 1e9,
        memory_stacks=chip["memory_stacks"],
        memory_bytes=chip["memory_gib"] * GIB // cores_per_chip,
        cores_per_bank=cores_per_bank,
        sbuf_bytes=core["sbuf_mib"] * MIB * lnc,
        pins_pipeline_weights=chip.get("pins_pipeline_weights", False),
        topology=entry.get("topology", "ring"),
        link_bytes_per_s=chip["link_gb_per_s"] * 1e9,
        server_chips=entry.get("server_chips"),
        server_link_bytes_per_s=entry["server_link_gb_per_s"] * 1e9 if "server_chips" in entry else None,
        network_bytes_per_s=_network_bytes_per_s(entry),
        tp_degrees=_tp_degrees(chip, cores_per_bank),
        host_memory_bytes=entry["host_gib"] * GIB,
        usd_per_hour=entry.get("usd_per_hour"),
        price_date=catalog["price_dates"].get(price_kind),
        price_kind=price_kind,
        refusals=_refusals(chip["core"], has_older_compiler=has_older_compiler),
        has_older_compiler=has_older_compiler,
    )
