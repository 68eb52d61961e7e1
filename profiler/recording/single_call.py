"""What `run` and `capture` do with a loaded model: emulate one call, and compute and check its outputs."""

from typing import TYPE_CHECKING

from neuronscope.profiler.advice.trials import with_findings
from neuronscope.profiler.running.fit import estimate_fitting
from neuronscope.profiler.running.lazy_model import Progress
from neuronscope.profiler.running.loading import Job
from neuronscope.profiler.running.precision import precision_of
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Trace

if TYPE_CHECKING:
    import torch


def run_single_call(
    job: Job, progress: Progress, *, advice: bool, max_latency_s: float | None = None
) -> tuple[Trace, list["torch.Tensor"]]:
    """Return the trace of one call, with a note on its outputs, and those outputs if there are weights."""
    progress("Compiling and emulating")
    outputs: list[torch.Tensor] = []
    error = None
    if job.with_values is None:
        program, trace = estimate_fitting(job.graph, job.options, job.recapture)
        because = f", because {job.why_shape_only}" if job.why_shape_only else ""
        note = Note(f"Shape-only{because}: no outputs were computed. The timing is the same as with weights.")
    else:
        # These import PyTorch, which a shape-only run of a cached graph does without.
        from neuronscope.profiler.recording.checked_call import check_call
        from neuronscope.profiler.recording.compiled_model import CompiledPath

        path = CompiledPath(job.with_values, job.options)
        program, trace = path.program, path.trace
        progress("Executing the compiled program")
        outputs, error, note = check_call(path, job.with_values)
    trace = trace.with_program(max_latency_s=max_latency_s)
    if advice:
        progress("Trying changes that might help")
        trace = with_findings(job.graph, program, trace, job.recapture)
    notes = (*trace.manifest.programs[0].notes, note)
    return trace.with_program(notes=notes, precision=precision_of(job.graph, job.options, error)), outputs
