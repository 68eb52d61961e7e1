"""Load a MODEL with its options and inputs, as `run`, `compile`, `capture` and `debug` do first."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from neuronscope.profiler.running.fit import check_fits
from neuronscope.profiler.running.graph_loader import check_suits_stored_program
from neuronscope.profiler.running.huge_batch import check_batch
from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.runtime.frontends.models.loader import Progress, capture_source, find_source, load_model
from neuronscope.runtime.frontends.models.reference import StoredProgram
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.pytorch.call import Captured
from neuronscope.runtime.frontends.stored.program_file import read_program
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import check_device, parse_options
from neuronscope.traces.errors import FileError, InputError, describe, unknown_name
from neuronscope.traces.settings.options import Options

Recapture = Callable[[int, int], Graph]
"""Such a function captures the same model at another batch size and number of microbatches."""


@dataclass(frozen=True, slots=True)
class Job:
    """A captured model, with the options to compile it with."""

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
    """Load and capture the request's MODEL. `changes` holds the compiler's options that the user gave.

    `for_reference` keeps every weight as it was before `--dtype`, and not only those of `--keep`.
    """
    reference = request.reference
    if isinstance(reference, StoredProgram):
        check_suits_stored_program(request)
        return open_program(reference.path, changes, shape_only=bool(request.shape_only))
    options = parse_options(changes)
    check_device(options)
    progress(f"Reading {request.model or 'the demo model'}")
    source = find_source(request)
    check_batch(source, request, options)

    def recapture(batch: int, microbatches: int) -> Graph:
        return capture_source(source, shape_only=True, microbatches=microbatches, batch=batch).graph

    captured, reason = load_model(
        source,
        request,
        progress,
        microbatches=options.microbatches,
        must_be_quick=must_be_quick,
        check=lambda graph: check_fits(graph, options),
        unrounded="*" if for_reference else options.keep,
    )
    return Job(captured, options, reason, recapture if source.takes_batch else None)


def open_program(path: Path, changes: Mapping[str, Any], *, shape_only: bool) -> Job:
    """Read a `.nsprog`, and apply `changes` to the options that it was compiled with."""
    captured, stored = read_program(path, shape_only=shape_only)
    reason = "it was compiled without weights" if captured.values is None and not shape_only else None
    return Job(captured, parse_options(changes, stored), reason)


def with_input_files(job: Job, files: Mapping[str, Path]) -> Job:
    """Replace example inputs, by name, with arrays from `.npy` files."""
    graph = job.captured.graph
    example = list(job.captured.example)
    names = list(graph.input_tree.tensor_paths())
    for name, path in files.items():
        if name not in names:
            raise unknown_name("input", name, names)
        index = names.index(name)
        view = graph.inputs[index]
        shape = graph.call_shapes[index]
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
        example[index] = tensor.to(TORCH_DTYPES[view.dtype])
    return Job(replace(job.captured, example=example), job.options, job.why_shape_only)
