"""What `run` and `capture` do with a loaded model: emulate one call, and compute and check its outputs."""

import torch

from neuronscope.profiler.advice.trials import with_findings
from neuronscope.profiler.recording.compiled_model import CompiledPath
from neuronscope.profiler.running.loading import Job
from neuronscope.profiler.running.precision import output_error, precision_of
from neuronscope.runtime.compiler.sampling import logits_position
from neuronscope.runtime.executor.tensors import all_finite
from neuronscope.runtime.frontends.models.loader import Progress
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.debugging import OutputError
from neuronscope.traces.errors import GuardError
from neuronscope.traces.notes import Note
from neuronscope.traces.schema import Trace


def run_single_call(
    job: Job, progress: Progress, *, advice: bool, max_latency_s: float | None = None
) -> tuple[Trace, list[torch.Tensor]]:
    """Return the trace of one call, with a note on its outputs, and those outputs if there are weights."""
    progress("Compiling and emulating")
    path = CompiledPath(job.captured, job.options)
    outputs: list[torch.Tensor] = []
    error = None
    if job.captured.values is None:
        because = f", because {job.why_shape_only}" if job.why_shape_only else ""
        note = Note(f"Shape-only{because}: no outputs were computed. The timing is the same as with weights.")
    else:
        progress("Executing the compiled program")
        try:
            outputs = path.run([tensor.clone() for tensor in job.captured.example])
            eager_outputs = job.captured.eager_outputs
            if eager_outputs and path.chooses_tokens:
                note = _describe_tokens(path, outputs, eager_outputs)
            else:
                if eager_outputs:
                    error = output_error(path.graph, outputs, eager_outputs)
                note = _describe_outputs(path.program.graph, outputs, error)
        except GuardError as failure:
            if job.captured.eager_outputs is None:
                raise GuardError(f"{failure} Compile the model again with inputs like these.") from None
            cause = (
                "Each microbatch has its own."
                if path.graph.microbatches > 1
                else "Rounding or randomness has changed it."
            )
            note = Note(f"The outputs were not checked. {failure} {cause}")
    trace = path.trace.with_program(max_latency_s=max_latency_s)
    if advice:
        progress("Trying changes that might help")
        trace = with_findings(path.graph, path.program, trace, job.recapture)
    notes = (*trace.manifest.programs[0].notes, note)
    return trace.with_program(notes=notes, precision=precision_of(path.graph, job.options, error)), outputs


def _describe_tokens(path: CompiledPath, outputs: list[torch.Tensor], eager_outputs: list[torch.Tensor]) -> Note:
    """Ids have no relative error, so they are counted."""
    position = logits_position(path.graph)
    is_same = outputs[position] == path.with_tokens_chosen(eager_outputs)[position]
    return Note(f"Executed: the chosen token is eager PyTorch's in {int(is_same.sum()):,} of {is_same.numel():,}.")


def _describe_outputs(graph: Graph, outputs: list[torch.Tensor], error: OutputError | None) -> Note:
    if not any(tensor.numel() for tensor in outputs):
        if any("output" in node.traits and node.result is not None for node in graph.nodes):
            return Note("Executed: the model returns no tensor, but the values that it reads equal eager PyTorch's.")
        return Note("Executed, but the model returns no tensor, so there was nothing to compare.")
    if not graph.nodes and not graph.prelude:
        return Note("The program is empty, so there was nothing to compare.")
    if not all_finite(outputs):
        return Note.warning("the outputs hold NaN or Inf. `neuron-profile debug` finds the operator that caused it.")
    if error is None or error.relative_error is None:
        return Note("Executed with real weights.")
    if error.relative_error == 0:
        return Note("Executed: the outputs equal eager PyTorch's.")
    return Note(f"Executed: the outputs differ from eager PyTorch's by a relative {error.relative_error:.1e}.")
