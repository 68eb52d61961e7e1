"""What `run`, `compile` and `capture` do: load a MODEL, compile it, and execute it once."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from neuronscope.profiler.advice.trials import Recapture, with_findings
from neuronscope.profiler.compiled import CompiledPath
from neuronscope.profiler.fit import estimate_fitting
from neuronscope.profiler.graphs import is_program
from neuronscope.profiler.precision import is_finite, output_error, precision_of
from neuronscope.runtime.capture.arguments import TORCH_DTYPES
from neuronscope.runtime.capture.call import Captured
from neuronscope.runtime.compiler.pipeline import compile_graph
from neuronscope.runtime.graph import Graph
from neuronscope.runtime.models.loader import Progress, capture_source, find_source, load_model
from neuronscope.runtime.models.request import Request
from neuronscope.runtime.options import Options
from neuronscope.runtime.program_file import read_program
from neuronscope.traces.debugging import OutputError
from neuronscope.traces.errors import FileError, GuardError, InputError, describe, unknown_name
from neuronscope.traces.schema import Trace


@dataclass(frozen=True, slots=True)
class Job:
    captured: Captured
    options: Options
    why_shape_only: str | None = None
    recapture: Recapture | None = None


def prepare(
    request: Request,
    changes: Mapping[str, Any],
    progress: Progress,
    *,
    must_be_quick: bool = True,
    for_reference: bool = False,
) -> Job:
    """`for_reference` keeps every weight as it was before `--dtype`, and not only those of `--keep`."""
    if is_program(request):
        return open_program(Path(request.model or ""), changes, shape_only=bool(request.shape_only))
    options = Options().updated(changes)
    options.device()
    progress(f"Reading {request.model or 'the demo model'}")
    source = find_source(request)

    def check(graph: Graph) -> None:
        if not compile_graph(graph, options, options.device()).fits:
            estimate_fitting(graph, options)

    def recapture(batch: int, microbatches: int) -> Graph:
        return capture_source(source, shape_only=True, microbatches=microbatches, batch=batch).graph

    microbatches = options.microbatches
    captured, reason = load_model(
        source,
        request,
        progress,
        microbatches=microbatches,
        must_be_quick=must_be_quick,
        check=check,
        unrounded="*" if for_reference else options.keep,
    )
    return Job(captured, options, reason, recapture if source.takes_batch else None)


def open_program(path: Path, changes: Mapping[str, Any], *, shape_only: bool) -> Job:
    captured, stored = read_program(path, shape_only=shape_only)
    reason = "it was compiled without weights" if captured.values is None and not shape_only else None
    return Job(captured, stored.updated(changes), reason)


def with_input_files(job: Job, files: Mapping[str, Path]) -> Job:
    """Replace example inputs, by name, with arrays from `.npy` files."""
    graph, example = job.captured.graph, list(job.captured.example)
    names = list(graph.input_tree.tensor_paths())
    for name, path in files.items():
        if name not in names:
            raise unknown_name("input", name, names)
        view, shape = graph.inputs[names.index(name)], graph.call_shapes[names.index(name)]
        try:
            tensor = torch.from_numpy(np.load(path))
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise FileError(f"Cannot read {path} ({describe(error)}). Write one array with numpy.save.") from error
        if tensor.shape != shape:
            raise InputError(
                f"The program was compiled for '{name}' of shape {list(shape)}, but {path} has shape "
                f"{list(tensor.shape)}. Pad the input, or compile again for it."
            )
        if not torch.can_cast(tensor.dtype, TORCH_DTYPES[view.dtype]):
            raise InputError(
                f"'{name}' must be {view.dtype}, but {path} holds {tensor.dtype}. Save it as {view.dtype}."
            )
        example[names.index(name)] = tensor.to(TORCH_DTYPES[view.dtype])
    return Job(replace(job.captured, example=example), job.options, job.why_shape_only)


def execute(job: Job, progress: Progress, *, advice: bool) -> tuple[Trace, list[torch.Tensor]]:
    progress("Compiling and emulating")
    path = CompiledPath(job.captured, job.options)
    outputs: list[torch.Tensor] = []
    error = None
    if job.captured.values is None:
        because = f", because {job.why_shape_only}" if job.why_shape_only else ""
        note = f"Shape-only{because}: no outputs were computed. The timing is the same as with weights."
    else:
        progress("Executing the compiled program")
        try:
            outputs = path.run([tensor.clone() for tensor in job.captured.example])
            if job.captured.eager_outputs is not None:
                error = output_error(path.graph, outputs, job.captured.eager_outputs)
            note = _describe_outputs(outputs, error)
        except GuardError as failure:
            if job.captured.eager_outputs is None:
                raise GuardError(f"{failure} Compile the model again with inputs like these.") from None
            note = f"The outputs were not checked. {failure} Rounding or randomness has changed it."
    trace = path.trace
    if advice:
        progress("Trying changes that might help")
        trace = with_findings(path.graph, path.program, trace, job.recapture)
    notes = (*trace.manifest.programs[0].notes, note)
    return trace.with_program(notes=notes, precision=precision_of(path.graph, job.options, error)), outputs


def _describe_outputs(outputs: list[torch.Tensor], error: OutputError | None) -> str:
    if not all(map(is_finite, outputs)):
        return "Warning: the outputs hold NaN or Inf. `neuron-profile debug` finds the operator that caused it."
    if error is None or error.relative_error is None:
        return "Executed with real weights."
    if error.relative_error == 0:
        return "Executed: the outputs equal eager PyTorch's."
    return f"Executed: the outputs differ from eager PyTorch's by a relative {error.relative_error:.1e}."
