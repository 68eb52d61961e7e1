"""Refuse a program that does not fit in device memory, and find the smallest set-up on which it would."""

from collections.abc import Iterator

from msgspec.structs import replace

from neuronscope.profiler.analysis.memory import peak_memory
from neuronscope.profiler.running.estimate import compile_program, estimate
from neuronscope.profiler.running.least_change import Recapture, least_change
from neuronscope.profiler.running.training_state import STATE_KINDS
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.hardware.catalog import find_device, gpu_instance_names, neuron_instance_names
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.ir.patterns import check_patterns
from neuronscope.runtime.options import device_for
from neuronscope.traces.errors import DoesNotFitError, InputError
from neuronscope.traces.schema import Trace
from neuronscope.traces.settings.declaration import as_flags
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import describe_nodes, format_bytes
from neuronscope.traces.vocabulary import vocabulary_of_kind


def check_keep(graph: Graph, options: Options) -> None:
    """Raise if a pattern of `--keep` matches no module."""
    check_patterns("--keep", options.keep, {node.module for node in graph.nodes})


def estimate_fitting(graph: Graph, options: Options, recapture: Recapture | None = None) -> tuple[Program, Trace]:
    """Compile and emulate a graph, or raise an error that says where it would fit."""
    check_keep(graph, options)
    program, trace = estimate(graph, options)
    if not program.fits:
        raise _does_not_fit(graph, program, trace, recapture)
    return program, trace


def check_fits(graph: Graph, options: Options, recapture: Recapture | None = None) -> None:
    """Raise if a graph does not fit. It is emulated only then, to explain what takes the memory."""
    if not compile_program(graph, options).fits:
        estimate_fitting(graph, options, recapture)


def _does_not_fit(graph: Graph, program: Program, trace: Trace, recapture: Recapture | None) -> DoesNotFitError:
    peak = peak_memory(trace.tables["buffers"].to_pandas())
    always_named = ("weights",) if graph.workload.phase == "train" else ("weights", "cache", "activations")
    bytes_by_label = dict.fromkeys(always_named, 0)
    for kind, size_bytes in peak.bytes_by_kind.items():
        label = "activations" if kind in ("inputs", "outputs") else kind
        bytes_by_label[label] = bytes_by_label.get(label, 0) + size_bytes
    parts = ", ".join(f"{label} {format_bytes(size_bytes)}" for label, size_bytes in bytes_by_label.items())
    if graph.workload.phase == "train":
        state_bytes = sum(bytes_by_label.get(kind, 0) for kind in STATE_KINDS)
        remedy = _training_remedy(graph, program, state_bytes, recapture)
    else:
        remedy = _inference_remedy(graph, program)
    device = program.device
    core = vocabulary_of_kind(device.core_kind).core
    # A doubt about the model, such as a guessed type, may be the real cause, and there will be no result to show it.
    doubts = "".join(f"{note} " for note in graph.notes if note.is_warning)
    return DoesNotFitError(
        f"{graph.name} does not fit on {describe_nodes(device.name, device.nodes)}. Its fullest {core} needs "
        f"{format_bytes(peak.size_bytes)} ({parts}), and has {describe_capacity(program)}. {doubts}{remedy}"
    )


def _training_remedy(graph: Graph, program: Program, state_bytes: int, recapture: Recapture | None) -> str:
    found = least_change(graph, program, state_bytes, recapture)
    if found is None:
        return (
            "No sharding, recomputation or larger replica that was tried makes it fit. Use shorter or smaller inputs, "
            "a narrower type, or a chip with more memory"
        )
    change, needed_bytes = found
    return (
        f"The least change that fits, in {format_bytes(needed_bytes)} and at the same global batch, is "
        f"{as_flags(change)}"
    )


def _inference_remedy(graph: Graph, program: Program) -> str:
    smallest = smallest_fitting(graph, program)
    if smallest is None:
        return f"{describe_no_fit(program)}. Use a smaller batch or sequence, or a narrower type"
    set_up = {"instance": smallest.instance, "tp": smallest.tp}
    if smallest.ep > 1:
        set_up["ep"] = smallest.ep
    return f"The smallest set-up that fits is {as_flags(set_up)}"


def describe_no_fit(program: Program) -> str:
    """Say that none of the set-ups that `set_ups` yields is large enough."""
    instances = "GPU instance" if program.device.core_kind == "gpu" else "instance"
    return f"It fits on no {instances} at any tensor-parallel degree"


def describe_capacity(program: Program) -> str:
    """Give the memory of the fullest core, and say so if a neighbour takes the rest of its bank."""
    capacity = format_bytes(program.memory_capacity_bytes)
    if program.memory_capacity_bytes == program.device.bank_bytes:
        return capacity
    return f"{capacity} of the {format_bytes(program.device.bank_bytes)} that the two cores of a pair share"


def set_ups(program: Program) -> Iterator[Options]:
    """Yield the instances in the order of their device memory, each at the degrees that its runtime supports.

    A program on a GPU instance is offered other GPU instances.
    """
    names = gpu_instance_names() if program.device.core_kind == "gpu" else neuron_instance_names()
    devices = [find_device(name) for name in names]
    for device in sorted(devices, key=lambda device: device.cores * device.memory_bytes):
        if device.host_memory_bytes and program.weight_bytes > device.host_memory_bytes:
            continue  # The weights pass through the host.
        if device.has_older_compiler and not program.device.has_older_compiler:
            continue
        options = replace(program.options, instance=device.name, device_text=None, tp=1, nodes=1, price=None)
        try:
            degrees = device_for(options).recommended_tp()
        except InputError:
            continue  # The instance lacks the cores, or the pairs, that the other options ask for.
        for ranks in degrees:
            if ranks % options.ep == 0:
                yield replace(options, tp=ranks // options.ep)


def smallest_fitting(graph: Graph, program: Program) -> Options | None:
    """Return the options of the smallest set-up on which a graph fits, or None if there is none."""
    cache_bytes = sum(buffer.size_bytes for buffer in graph.buffers if buffer.kind == "cache") * graph.microbatches
    # Another chip changes the need only through what stays in SBUF, so one degree's need rules out smaller chips.
    needed_bytes_by_tp: dict[int, int] = {}
    for options in set_ups(program):
        least_bytes = (program.weight_bytes + cache_bytes) / (options.ranks * options.pp)
        try:
            device = device_for(options)
            # Two ranks of one stage hold the same, so neither can have more than its share of their bank.
            most_bytes = device.bank_bytes if options.ranks == 1 else device.memory_bytes
            if needed_bytes_by_tp.get(options.tp, least_bytes) > most_bytes:
                continue
            candidate = compile_program(graph, options)
        except InputError:
            continue  # The instance lacks the cores or the type that the other options ask for.
        if candidate.fits:
            return options
        needed_bytes_by_tp[options.tp] = candidate.peak_memory_bytes
    return None
