"""`trace` and `load_program`, the two ways in which the Python API makes a compiled model."""

import warnings
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from neuronscope.profiler.recording.compiled_model import CompiledModel
from neuronscope.runtime.frontends.models.frameworks import as_pytorch
from neuronscope.runtime.frontends.pytorch.call import capture, split_example
from neuronscope.runtime.frontends.pytorch.recorder import not_recording
from neuronscope.runtime.frontends.stored.program_file import read_program
from neuronscope.runtime.options import check_device, parse_options
from neuronscope.traces.files import PathLike
from neuronscope.traces.settings.declaration import parse_count


def trace(
    model: Callable[..., Any],
    example_inputs: Any,
    *,
    batch: int | None = None,
    shape_only: bool = False,
    **options: Any,
) -> CompiledModel:
    """Compile a PyTorch module or function, or a JAX function, for the shapes of `example_inputs`.

    `example_inputs` is a tensor, a tuple of positional arguments, or a dict of keyword arguments. `options` are those
    of the command line, such as `instance="trn1.2xlarge"` or `auto_cast="matmult"`. `batch` is the number of samples
    in a call, where that is not the first input's leading length. With `shape_only`, or with weights on the meta
    device, calls are timed but return meta tensors.
    """
    parsed = parse_options(options)
    check_device(parsed)
    pytorch_model, example_inputs, notes = as_pytorch(model, example_inputs)
    args, kwargs = split_example(example_inputs)
    captured = capture(pytorch_model, args, kwargs, shape_only=shape_only, microbatches=parsed.microbatches)
    captured = replace(captured, graph=captured.graph.noting(*notes))
    for note in captured.graph.notes:
        if note.is_warning:
            warnings.warn(note.text, stacklevel=2)
    if batch is not None:
        workload = replace(captured.graph.workload, batch=parse_count("batch", batch))
        captured = replace(captured, graph=replace(captured.graph, workload=workload))
    if pytorch_model is model:
        return CompiledModel(captured, parsed, model)
    from neuronscope.profiler.recording.compiled_jax import CompiledJax  # It imports JAX.

    return CompiledJax(captured, parsed, pytorch_model)


def load_program(path: PathLike, **options: Any) -> CompiledModel:
    """Open a `.nsprog`. `options` replace those that it was compiled with."""
    with not_recording():
        captured, stored = read_program(path)
    return CompiledModel(captured, parse_options(options, stored))
