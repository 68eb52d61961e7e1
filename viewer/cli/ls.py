"""`neuron-profile ls`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Column, Table
from rich.text import Text

from neuronscope.runtime.hardware.catalog import INSTANCE_GROUPS, instance_names
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.hardware.error_band import is_validated
from neuronscope.runtime.options import device_for, parse_options
from neuronscope.traces.errors import InputError
from neuronscope.traces.files import write_text
from neuronscope.traces.kinds import CoreKind
from neuronscope.traces.units import GIB, UNKNOWN, format_number
from neuronscope.viewer.cli.messages import say, working
from neuronscope.viewer.cli.outputs import check_outputs, output_path
from neuronscope.viewer.terminal.blocks import make_console, make_table, number_column, plain
from neuronscope.viewer.wording import prices

_LISTED_DTYPES: dict[CoreKind, list[str]] = {"neuron": ["bf16", "fp32"], "gpu": ["fp16", "fp32"], "roofline": ["fp32"]}
"""A table of instances shows these types. The T4 lacks BF16, which the other GPUs multiply as fast as FP16."""
_COUNTED: dict[CoreKind, str] = {"neuron": "Cores", "gpu": "GPUs", "roofline": "Devices"}
_EXPLANATIONS: dict[CoreKind, str] = {
    "neuron": (
        "Memory, bandwidth and peaks are one logical core's; on Trn2 and Trn3 that is two cores, unless --lnc 1. "
        "Validated means checked against measurements of at least three models on that core generation."
    ),
    "gpu": (
        "Memory, bandwidth and peaks are one GPU's, without sparsity. Validated means checked against measurements "
        "on that GPU, which are mostly of single operators."
    ),
    "roofline": "Figures are one device's. A device file gives a roofline bound, which real hardware does not reach.",
}


def _describe(device: Device) -> dict[str, Any]:
    peaks = device.matmul_flops_per_s
    return {
        "instance": device.name,
        "chip": device.chip,
        "core": device.core,
        "cores": device.cores,
        "lnc": device.lnc,
        "memory_bytes": device.memory_bytes,
        "bandwidth_bytes_per_s": device.bandwidth_bytes_per_s,
        "peak_flops_per_s": peaks,
        "ridge": {dtype: peak / device.bandwidth_bytes_per_s for dtype, peak in peaks.items()},
        "network_bytes_per_s": device.network_bytes_per_s,
        "usd_per_hour": device.usd_per_hour,
        "price_date": device.price_date,
        "price_kind": device.price_kind,
        "validated": is_validated(device),
    }


def _measure_host(output: Path, *, prints_json: bool) -> None:
    check_outputs(output, prints_json=prints_json)
    with working() as progress:
        progress("Measuring this machine")
        from neuronscope.profiler.measured.host import host_device_file

        text = host_device_file()
    write_text(output, text)
    say(f"Saved {output}. Give it to `view` as --instance.")


def _for_each_dtype(figures: dict[str, float], dtypes: list[str], unit: float = 1) -> str:
    """Join the figures of some types with slashes. A type that the chip lacks gets a dash."""
    return "/".join(format_number(figures[dtype] / unit) if dtype in figures else "-" for dtype in dtypes)


def _price_cell(row: dict[str, Any]) -> Text:
    if row["usd_per_hour"] is None:
        return Text(UNKNOWN, "dim")
    return Text(f"{row['usd_per_hour']:.3f}{prices.mark_of(row['price_kind'])}")


def _as_table(rows: list[dict[str, Any]], kind: CoreKind) -> Table:
    dtypes = _LISTED_DTYPES[kind]
    types = "/".join(dtypes)
    headers = (f"\n{_COUNTED[kind]}", "\nGiB", "\nGB/s", f"TFLOP/s\n{types}", f"Ridge\n{types}", "\n$/hour")
    table = make_table(Column("\nInstance", no_wrap=True), *map(number_column, headers), Column("Vali-\ndated"))
    for row in rows:
        count = f"{row['cores']} {row['chip'].split()[0]}" if kind == "gpu" else str(row["cores"])
        table.add_row(
            plain(row["instance"]),
            count,
            f"{row['memory_bytes'] / GIB:.3g}",
            format_number(row["bandwidth_bytes_per_s"] / 1e9),
            _for_each_dtype(row["peak_flops_per_s"], dtypes, unit=1e12),
            _for_each_dtype(row["ridge"], dtypes),
            _price_cell(row),
            Text("yes", "green") if row["validated"] else Text("no", "dim"),
        )
    return table


def _table_of_peaks(row: dict[str, Any]) -> Table:
    """Give one device's peak and ridge for each of its types."""
    table = make_table(Column("Type"), number_column("TFLOP/s"), number_column("Ridge"))
    for dtype, peak in row["peak_flops_per_s"].items():
        table.add_row(dtype, format_number(peak / 1e12), format_number(row["ridge"][dtype]))
    return table


def _print_devices(devices: list[Device]) -> None:
    """Print a table for each kind of core, in its own words."""
    console = make_console()
    for kind, explanation in _EXPLANATIONS.items():
        rows = [_describe(device) for device in devices if device.core_kind == kind]
        if not rows:
            continue
        console.print(_as_table(rows, kind))
        if len(devices) == 1:
            console.print("", _table_of_peaks(rows[0]))
        console.print(Text(f"\n{explanation}\n", "dim"))
    console.print(Text(_footer([_describe(device) for device in devices]), "dim"))


def _footer(rows: list[dict[str, Any]]) -> str:
    footer = "The ridge is the FLOP/byte at which a matmul turns compute-bound."
    sources = sorted({(row["price_kind"], row["price_date"]) for row in rows if row["price_kind"]}, reverse=True)
    if sources:
        footer += f" Prices are {' and '.join(prices.describe_rates(sources))}."
    if len(sources) > 1:
        footer += " The two kinds of price are not comparable."
    return footer


def ls(
    *,
    instance: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only this instance or TOML device file; `all` for Neuron, or `gpu`."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", "-j", "--json-output", help="Print JSON.")] = False,
    measure_host: Annotated[
        bool, typer.Option("--measure-host", help="Measure this machine's CPU, and write a device file for it.")
    ] = False,
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="PATH", help="That file. Default: host.toml.")
    ] = None,
) -> None:
    """List the instances, with their peaks, ridge points and prices."""
    if (measure_host and instance) or (output and not measure_host):
        raise InputError("--measure-host writes its device file to -o, and takes no --instance.")
    if measure_host:
        path = output_path(output, "host.toml")
        _measure_host(path, prints_json=as_json)
        instance = str(path.resolve())
    names = [instance] if instance else instance_names()
    if instance and instance.lower() in INSTANCE_GROUPS:
        names = INSTANCE_GROUPS[instance.lower()]()
    devices = [device_for(parse_options({"instance": name})) for name in names]
    if as_json:
        print(json.dumps([_describe(device) for device in devices], indent=2))
    else:
        _print_devices(devices)
