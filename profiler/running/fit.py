"""Refuse a program that does not fit in device memory, and find the smallest set-up on which it would."""

from collections.abc import Iterator

from msgspec.structs import replace

from neuronscope.profiler.analysis.memory import peak_memory
from neuronscope.profiler.running.estimate import compile_program, estimate
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.hardware.catalog import find_device, instance_names
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.ir.patterns import check_patterns
from neuronscope.runtime.options import device_for
from neuronscope.traces.errors import DoesNotFitError, InputError
from neuronscope.traces.schema import Trace
from neuronscope.traces.settings.declaration import as_flags
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import format_bytes


def check_keep(graph: Graph, options: Options) -> None:
    check_patterns("--keep", options.keep, {node.module for node in graph.nodes})


def estimate_fitting(graph: Graph, options: Options) -> tuple[Program, Trace]:
    check_keep(graph, options)
    program, trace = estimate(graph, options)
    if program.fits:
        return program, trace
    peak, device = peak_memory(trace.tables["buffers"].to_pandas()), program.device
    parts = dict.fromkeys(("weights", "cache", "activations") if graph.workload.phase != "train" else ("weights",), 0)
    for kind, size_bytes in peak.bytes_by_kind.items():
        label = "activations" if kind in ("inputs", "outputs") else kind
        parts[label] = parts.get(label, 0) + size_bytes
    smallest = smallest_fitting(graph, program)
    remedy = (
        f"The smallest set-up that fits is {as_flags({'instance': smallest.instance, 'tp': smallest.tp})}"
        if smallest
        else "It fits on no instance at any tensor-parallel degree. Use a smaller batch or sequence, or a narrower type"
    )
    raise DoesNotFitError(
        f"{graph.name} does not fit on {device.name}. Its fullest core needs {format_bytes(peak.size_bytes)} "
        f"({', '.join(f'{kind} {format_bytes(size)}' for kind, size in parts.items())}), and has "
        f"{format_bytes(device.memory_bytes)}. {remedy}"
    )


def _set_ups(program: Program) -> Iterator[Options]:
    """Instances by their device memory, then each at the degrees that divide its cores."""
    devices = [find_device(name) for name in instance_names()]
    for device in sorted(devices, key=lambda device: device.cores * device.memory_bytes):
        # The weights pass through the host, and Inf1 needs another compiler than the rest.
        if program.weight_bytes > (device.host_memory_bytes or 0) or (
            device.generation == "v1" != program.device.generation
        ):
            continue
        for tp in device.parallel_degrees():
            yield replace(program.options, instance=device.name, device_text=None, tp=tp, price=None)


def smallest_fitting(graph: Graph, program: Program) -> Options | None:
    cache_bytes = sum(buffer.size_bytes for buffer in graph.buffers if buffer.kind == "cache") * graph.microbatches
    needed_bytes: dict[int, int] = {}  # By degree. Another chip changes it only through what stays in SBUF.
    for options in _set_ups(program):
        try:
            least_bytes = (program.weight_bytes + cache_bytes) / (options.tp * options.pp)
            if needed_bytes.get(options.tp, least_bytes) <= device_for(options).memory_bytes:
                needed_bytes[options.tp] = compile_program(graph, options).peak_memory_bytes
                if needed_bytes[options.tp] <= device_for(options).memory_bytes:
                    return options
        except InputError:
            continue  # It lacks the cores or the type that the other options ask for.
    return None
