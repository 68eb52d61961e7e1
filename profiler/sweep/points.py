"""From lists of options to the set-ups that they stand for."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from msgspec.structs import replace

from neuronscope.profiler.sweep.rows import SweepRow
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.hardware.catalog import INSTANCE_GROUPS, gpu_instance_names, instance_names
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.ir.storage import FORMATS
from neuronscope.runtime.options import check_device, device_for, hardware_for, parse_options
from neuronscope.traces.errors import InputError
from neuronscope.traces.kinds import CoreKind
from neuronscope.traces.settings.declaration import as_flags, declared_options
from neuronscope.traces.settings.options import Options, parse_prices
from neuronscope.traces.units import MIB

MAX_POINTS = 10_000
MAX_SEARCHED_DEGREE = 64
LEAST_GPU_SHARE_BYTES = 256 * MIB
"""A split that leaves each GPU less of the weights than this is assumed to lose more in collectives than it saves."""
_DECLARED = declared_options(Request) | declared_options(Options)
_SHAPE_OPTIONS = (*declared_options(Request), "microbatches")
"""Each value of these options needs its own capture of the model."""

Setting = dict[str, Any]
"""A setting holds options by name, as `run` takes them, and the `device_text` of a stored program's device file."""


def options_for(record: type, setting: Setting) -> Setting:
    """Return the part of a setting that this record declares."""
    names = {*declared_options(record), "device_text"} if record is Options else declared_options(record)
    return {name: value for name, value in setting.items() if name in names}


def given_options(setting: Setting) -> Setting:
    """Return the part of a setting that a user would type to reproduce it."""
    return {name: value for name, value in setting.items() if value is not None and name != "device_text"}


class Grid:
    """Every combination of the lists. A misspelt value fails here, before any work."""

    def __init__(self, lists: Mapping[str, Sequence[Any]], *, searches_degrees: bool = False) -> None:
        """Degrees that are not given are searched for a group of instances, and with `searches_degrees` for any."""
        parsed = {name: distinct_values(name, values) for name, values in lists.items() if name != "price"}
        instances = parsed.get("instance", [])
        groups = [name for name in instances if name in INSTANCE_GROUPS]
        self.group_members = {name for group in groups for name in INSTANCE_GROUPS[group]()} - set(instances)
        """These instances are listed only as part of a group, such as `all`."""
        self._searches_degrees = (searches_degrees or bool(groups)) and "tp" not in parsed and "pp" not in parsed
        if groups:
            members = [name for group in groups for name in INSTANCE_GROUPS[group]()]
            named = [name for name in instances if name not in groups]
            parsed["instance"] = list(dict.fromkeys([*members, *named]))
        count = prod(len(values) for values in parsed.values())
        if count > MAX_POINTS:
            raise InputError(f"These lists make {count:,} set-ups, and the limit is {MAX_POINTS:,}. Shorten them.")
        # Prices multiply nothing: each set-up takes the one for its instance.
        self._prices = parse_prices(",".join(lists.get("price", ())))
        self._check_instances(parsed.get("instance", [None]))
        self.shapes = _combinations({name: values for name, values in parsed.items() if name in _SHAPE_OPTIONS})
        others = _combinations({name: values for name, values in parsed.items() if name not in _SHAPE_OPTIONS})
        self._others = _without_lnc_on_gpus(others)

    def _check_instances(self, instances: list[str | None]) -> None:
        """Raise on an unknown instance, and on a price for one that is neither in the list nor in the catalog."""
        listed = {""}  # The empty name stands for any instance.
        for instance in instances:
            options = parse_options({"instance": instance})
            listed |= {options.instance.lower(), device_for(options).name.lower()}
        unlisted = self._prices.keys() - listed
        check_device(Options(price=",".join(f"{name}=0" for name in unlisted)))

    def settings(self, shape: Setting, graph: Graph | None, stored: Options) -> Iterator[Setting]:
        """Yield the set-ups of one shape, each with the replicas that fill its instance, and with its own price."""
        for other in self._others:
            options = parse_options(other, stored)
            device = _whole_device(options)
            degrees: list[Setting] = [{}]
            if self._searches_degrees and graph is not None:
                degrees = _sensible_degrees(graph, options, device, is_one_replica=other.get("dp") == 1)
            for degree in degrees:
                setting = {"instance": options.instance} | shape | other | degree
                if "instance" not in other and stored.device_text is not None:
                    setting["device_text"] = stored.device_text  # The file that a program names is never opened.
                used = parse_options(degree, options)
                copies = 2 if shape.get("guidance") == "split" else 1
                setting.setdefault("dp", max(device.cores // (used.ranks * used.pp * copies), 1))
                setting["price"] = self._price_of(options, device)
                yield setting

    def _price_of(self, options: Options, device: Device) -> str | None:
        """Return the user's price for one instance, as `--price` takes it."""
        for name in (options.instance.lower(), device.name.lower()):
            if name and name in self._prices:
                return f"{name}={self._prices[name]}"
        return str(self._prices[""]) if "" in self._prices else None


def _whole_device(options: Options) -> Device:
    """Describe the nodes whatever the degrees. An `--lnc` that they lack is left for the row to report."""
    bare = Options(instance=options.instance, device_text=options.device_text, nodes=options.nodes)
    device = hardware_for(bare)
    if options.lnc and options.lnc < device.lnc:
        return hardware_for(replace(bare, lnc=options.lnc))
    return device


def core_kind_of(setting: Setting) -> CoreKind:
    options = parse_options({"instance": setting["instance"], "device_text": setting.get("device_text")})
    return _whole_device(options).core_kind


def blank_row(setting: Setting) -> SweepRow:
    given = given_options(setting)
    return SweepRow(args=as_flags(given), core_kind=core_kind_of(setting), options=given)


def _without_lnc_on_gpus(settings: list[Setting]) -> list[Setting]:
    """Beside Neuron instances, `--lnc` is meant for those. A GPU has no logical cores, so it runs once, without it."""
    gpus = gpu_instance_names()
    if all(setting.get("instance") in gpus for setting in settings):
        return settings
    distinct = {}
    for setting in settings:
        is_gpu = setting.get("instance") in gpus
        kept = {name: value for name, value in setting.items() if not (is_gpu and name == "lnc")}
        distinct[tuple(kept.items())] = kept
    return list(distinct.values())


def _combinations(lists: Mapping[str, Sequence[Any]]) -> list[Setting]:
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def distinct_values(name: str, values: Sequence[Any]) -> list[Any]:
    """Check the values of one option, and drop those that only respell an earlier one."""
    parsed = [_DECLARED[name].parse(name, value) for value in values]
    if name == "instance":
        known = (*INSTANCE_GROUPS, *instance_names())  # Any other value may be a path, whose letter case matters.
        parsed = [value.lower() if value.lower() in known else value for value in parsed]
    return list(dict.fromkeys(parsed))


def _stored_weight_bytes(graph: Graph, options: Options, device: Device) -> float:
    """Estimate the size of the weights on the device, without compiling."""
    weights = [buffer for buffer in graph.buffers if buffer.is_parameter]
    is_narrowed = options.rounds or "fp32" not in device.matmul_flops_per_s
    if not is_narrowed:
        return sum(weight.size_bytes for weight in weights)
    bits = 16 if options.quantize == "none" else FORMATS[options.quantize].value_bits
    return sum(min(weight.elements * bits / 8, weight.size_bytes) for weight in weights)


def _sensible_degrees(graph: Graph, options: Options, device: Device, *, is_one_replica: bool) -> list[Setting]:
    """Return the parallel degrees that are worth trying on an instance.

    They run from the least at which the weights could fit, to the most at which a core's share still exceeds its SBUF,
    or a GPU's share is still large.
    """
    weight_bytes = _stored_weight_bytes(graph, options, device)
    least_share_bytes = LEAST_GPU_SHARE_BYTES if device.core_kind == "gpu" else device.sbuf_bytes
    most = min(MAX_SEARCHED_DEGREE, weight_bytes / (least_share_bytes or device.memory_bytes))
    name = "tp"
    possible = device.recommended_tp()
    if device.pins_pipeline_weights:  # Inf1 gains from a pipeline, which goes on until the weights fit on chip.
        name = "pp"
        possible = device.parallel_degrees()
        most *= 2
    # A core has a whole bank only if it works alone, and replicas fill the instance unless --dp is given.
    fitting = [degree for degree in possible if weight_bytes / degree <= device.memory_bytes] or possible[-1:]
    if is_one_replica and weight_bytes <= device.bank_bytes:
        fitting = possible
    if name == "tp" and options.ep > 1:  # The degrees count all the cores of a layer, of which `--tp` gives a part.
        fitting = [degree for degree in fitting if degree % options.ep == 0] or [options.ep]
        return [{name: degree // options.ep} for degree in fitting if degree <= max(most, fitting[0])]
    return [{name: degree} for degree in fitting if degree <= max(most, fitting[0])]
