"""Give a stored program other inputs than its example."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from neuronscope.profiler.running.loading import Job
from neuronscope.runtime.executor.arguments import TORCH_DTYPES
from neuronscope.traces.errors import FileError, InputError, describe, unknown_name


def with_input_files(job: Job, files: Mapping[str, Path]) -> Job:
    """Replace example inputs, by name, with arrays from `.npy` files."""
    if not files:
        return job
    graph = job.graph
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
    return Job(graph, job.options, replace(job.captured, example=example), job.why_shape_only)
