"""What `run` does with a diffusion pipeline: emulate each of its programs, and advise on the one with the most time."""

from msgspec.structs import replace

from neuronscope.profiler.advice.trials import with_findings
from neuronscope.profiler.running.chains import chain_trace, check_chain_fits, compile_chain
from neuronscope.profiler.running.lazy_model import Progress
from neuronscope.profiler.running.precision import precision_of
from neuronscope.runtime.emulator.record import emulate
from neuronscope.runtime.ir.chain import Chain
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Trace
from neuronscope.traces.settings.options import Options

_SHAPE_ONLY = Note("Shape-only, as every pipeline is: no image was computed. The timing is the same as with weights.")


def run_chain(
    chain: Chain, options: Options, progress: Progress, command: str, *, advice: bool, max_latency_s: float | None
) -> Trace:
    """Return the trace of all the calls that make one batch of images."""
    progress("Compiling and emulating")
    programs = compile_chain(chain, options)
    check_chain_fits(chain, options, programs)
    traces = [emulate(program) for program in programs]
    totals_ns = [chain.calls.count(at) * trace.manifest.programs[0].latency_ns for at, trace in enumerate(traces)]
    main = totals_ns.index(max(totals_ns))
    link, program, trace = chain.links[main], programs[main], traces[main]
    if advice:
        progress("Trying changes that might help")
        trace = with_findings(link.graph, program, trace)
        if link.copies > 1:  # The program's replicas are then not those of --dp.
            findings = trace.manifest.programs[0].findings or ()
            trace = trace.with_program(findings=tuple(item for item in findings if "--dp" not in (item.change or "")))
    precision = precision_of(link.graph, program.options, None)
    if precision:  # Both sides of the comparison hold the other components as they are now.
        full_bytes = precision.full_peak_memory_bytes + max(program.resident_bytes)
        precision = replace(precision, full_peak_memory_bytes=full_bytes)
    traces[main] = trace.with_program(precision=precision)
    diffusion = replace(chain.diffusion, notes=(*chain.diffusion.notes, _SHAPE_ONLY), max_latency_s=max_latency_s)
    return chain_trace(replace(chain, diffusion=diffusion), traces, command)
