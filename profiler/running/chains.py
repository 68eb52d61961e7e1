"""Compile the programs of a chain for the same cores, each with the others' weights beside its own."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from neuronscope.profiler.running.estimate import compile_program
from neuronscope.profiler.running.fit import describe_capacity, describe_no_fit, set_ups
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.ir.chain import Chain
from neuronscope.runtime.ir.patterns import check_patterns
from neuronscope.runtime.options import device_for
from neuronscope.traces.combine import combine
from neuronscope.traces.errors import DoesNotFitError, InputError
from neuronscope.traces.schema import Trace
from neuronscope.traces.settings.declaration import as_flags
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import format_bytes
from neuronscope.traces.vocabulary import vocabulary_of_kind


def compile_chain(chain: Chain, options: Options) -> list[Program]:
    """Return the program of each link. All stay loaded, since loading one takes longer than making an image."""
    if options.microbatches > 1:
        raise InputError("A diffusion pipeline takes whole batches. Leave out --microbatches.")
    if options.nodes > 1:
        raise InputError("A diffusion pipeline runs on one instance. Leave out --nodes.")
    device = device_for(options)
    if options.cores * chain.copies > device.cores:
        needed = f"{options.cores * chain.copies} {vocabulary_of_kind(device.core_kind).core}s"
        raise InputError(
            f"--guidance split needs {needed} here, and {options.instance} has {device.cores}. "
            "Lower --tp or --dp, or use a larger instance."
        )
    check_patterns("--keep", options.keep, {node.module for link in chain.links for node in link.graph.nodes})
    programs = [compile_program(link.graph, replace(options, dp=options.dp * link.copies)) for link in chain.links]
    held = _weight_bytes_by_component(chain, programs)
    total_bytes = sum(held.values())
    return [
        replace(program, resident_bytes=tuple(map(int, total_bytes - held[link.component])))
        for link, program in zip(chain.links, programs, strict=True)
    ]


def _weight_bytes_by_component(chain: Chain, programs: Sequence[Program]) -> dict[str, np.ndarray]:
    """Return what a core of each stage holds of each component."""
    held: dict[str, np.ndarray] = {}
    for link, program in zip(chain.links, programs, strict=True):
        held[link.component] = np.maximum(held.get(link.component, 0), program.stage_weight_bytes)
    return held


def fullest_of(programs: Sequence[Program]) -> Program:
    """Return the program during which the cores have the least memory to spare."""
    return max(programs, key=lambda program: program.peak_memory_bytes / program.memory_capacity_bytes)


def check_chain_fits(chain: Chain, options: Options, programs: Sequence[Program]) -> None:
    """Raise an error that says what takes the memory, and where the chain would fit."""
    fullest = fullest_of(programs)
    if fullest.fits:
        return
    held = _weight_bytes_by_component(chain, programs)
    parts = ", ".join(f"{name} {format_bytes(int(sizes.max()))}" for name, sizes in held.items())
    smallest = _smallest_fitting(chain, options, programs)
    remedy = f"{describe_no_fit(fullest)}. Use a smaller batch or image, or a narrower type"
    if smallest:
        remedy = f"The smallest set-up that fits is {as_flags({'instance': smallest.instance, 'tp': smallest.tp})}"
    raise DoesNotFitError(
        f"{chain.diffusion.model} does not fit on {fullest.device.name}. While {fullest.graph.name} runs, its fullest "
        f"core needs {format_bytes(fullest.peak_memory_bytes)} (with the weights of {parts}), and has "
        f"{describe_capacity(fullest)}. {remedy}"
    )


def _smallest_fitting(chain: Chain, options: Options, programs: Sequence[Program]) -> Options | None:
    by_component = {link.component: program for link, program in zip(chain.links, programs, strict=True)}
    weight_bytes = sum(program.weight_bytes for program in by_component.values())
    # Another chip barely changes the need, so one degree's need rules out the chips that have less.
    needed_bytes_by_tp = {options.tp: fullest_of(programs).peak_memory_bytes}
    for candidate in set_ups(replace(programs[0], options=options, weight_bytes=weight_bytes)):
        try:
            device = device_for(candidate)
            least_bytes = needed_bytes_by_tp.get(candidate.tp, weight_bytes / (candidate.tp * candidate.pp))
            if least_bytes > (device.bank_bytes if candidate.tp == 1 else device.memory_bytes):
                continue
            fullest = fullest_of(compile_chain(chain, candidate))
        except InputError:
            continue  # The instance lacks the cores or the type that the other options ask for.
        if fullest.fits:
            return candidate
        needed_bytes_by_tp[candidate.tp] = fullest.peak_memory_bytes
    return None


def chain_trace(chain: Chain, traces: Sequence[Trace], command: str | None = None) -> Trace:
    """Join the traces of a chain's programs, in the order of its calls."""
    trace = combine(traces, chain.calls, command)
    return Trace(replace(trace.manifest, diffusion=chain.diffusion), trace.tables)
