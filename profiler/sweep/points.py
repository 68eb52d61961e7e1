"""From lists of options to the set-ups that they stand for."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.hardware.catalog import instance_names
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.ir.storage import FORMATS
from neuronscope.runtime.options import check_device, device_for, parse_options
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.options import Options, parse_prices

MAX_POINTS = 10_000
MAX_SEARCHED_DEGREE = 64
ALL = "all"
_SHAPE_OPTIONS = (*(field.name for field in dataclasses.fields(Request)), "microbatches")

Setting = dict[str, Any]
"""Options by name, as `run` takes them."""


def _combinations(lists: Mapping[str, Sequence[Any]]) -> list[Setting]:
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


class Grid:
    """Every combination of the lists. A misspelt value fails here, before any work."""

    def __init__(self, lists: Mapping[str, Sequence[Any]], price: str | None = None) -> None:
        parsed = {name: list(dict.fromkeys(_parsed(name, value) for value in values)) for name, values in lists.items()}
        instances = parsed.get("instance", [])
        self._searches = ALL in instances and parsed.keys().isdisjoint(("tp", "pp"))
        if ALL in instances:
            parsed["instance"] = list(dict.fromkeys((*instance_names(), *(name for name in instances if name != ALL))))
        if (count := prod(map(len, parsed.values()))) > MAX_POINTS:
            raise InputError(f"These lists make {count:,} set-ups, and the limit is {MAX_POINTS:,}. Shorten them.")
        self._prices = parse_prices(price)
        devices = [parse_options({"instance": name}) for name in parsed.get("instance", [None])]
        own = {name.lower() for options in devices for name in (options.instance, device_for(options).name)}
        check_device(Options(price=",".join(f"{name}=0" for name in self._prices.keys() - own - {""})))
        self.shapes = _combinations({name: values for name, values in parsed.items() if name in _SHAPE_OPTIONS})
        self._others = _combinations({name: values for name, values in parsed.items() if name not in _SHAPE_OPTIONS})

    def settings(self, shape: Setting, graph: Graph | None, stored: Options) -> Iterator[Setting]:
        """Those of one shape, each with the replicas that fill its instance, and with its own price."""
        for other in self._others:
            options = parse_options(other, stored)
            device = device_for(Options(instance=options.instance, device_text=options.device_text))
            cores = device.cores * device.lnc // min(options.lnc or device.lnc, device.lnc)
            names = (options.instance.lower(), device.name.lower(), "")
            price = next((f"{name}={self._prices[name]}".lstrip("=") for name in names if name in self._prices), None)
            for degree in _degrees(graph, options, device, cores) if self._searches and graph else [{}]:
                used = parse_options(degree, options)
                filled = {"dp": max(cores // (used.tp * used.pp), 1)}
                yield {"instance": options.instance} | shape | other | degree | (filled | other) | {"price": price}


def _parsed(name: str, value: Any) -> Any:
    if name == "instance":
        return value.lower() if value.lower() in (ALL, *instance_names()) else value
    if name in Options.__struct_fields__:
        return getattr(parse_options({name: value}), name)
    fields: Setting = {"phase": "decode", name: value}
    return getattr(Request(**fields), name)


def _degrees(graph: Graph, options: Options, device: Device, cores: int) -> list[Setting]:
    """From the least at which the weights could fit, to the most at which a core's share still exceeds its SBUF."""
    bits = FORMATS[options.quantize].value_bits if options.quantize != "none" else 16
    is_narrowed = options.rounds or "fp32" not in device.matmul_flops_per_s
    weights = [buffer for buffer in graph.buffers if buffer.kind == "parameter"]
    size_bytes = sum(item.elements * bits / 8 if is_narrowed else item.size_bytes for item in weights)
    memory_bytes = device.memory_bytes * device.cores / cores
    possible = device.parallel_degrees(cores)
    degrees = [degree for degree in possible if size_bytes / degree <= memory_bytes] or possible[-1:]
    most = min(MAX_SEARCHED_DEGREE, size_bytes / (device.sbuf_bytes or memory_bytes))
    # Inf1 gains from a pipeline, which goes on until the weights fit on chip.
    name, most = ("pp", 2 * most) if device.pins_pipeline_weights else ("tp", most)
    return [{name: degree} for degree in degrees if degree <= max(most, degrees[0])]
