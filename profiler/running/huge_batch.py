"""Refuse a batch that cannot fit before making its inputs, since token ids are real even in a shape-only run."""

from dataclasses import replace
from math import ceil

from neuronscope.profiler.running.chains import compile_chain, fullest_of
from neuronscope.profiler.running.estimate import compile_program
from neuronscope.profiler.running.fit import describe_capacity
from neuronscope.profiler.running.lazy_model import LazyModel, Progress, pipeline_chain
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.frontends.models.layout import Layout, layout_of
from neuronscope.runtime.frontends.models.request import DEFAULT_TOKENS, Request
from neuronscope.runtime.hardware.catalog import find_device, instance_names
from neuronscope.traces.errors import CaptureError, DoesNotFitError
from neuronscope.traces.settings.dtypes import FLOATS
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import format_bytes

_HUGE_TOKENS = 2**22
"""The ids of this many tokens take 32 MiB, and a model makes many tensors of their size."""
_TRIAL_TOKENS = 2**19
"""Few tensors of this many tokens stay in SBUF, so from here memory grows in step with the batch."""


def is_huge(request: Request) -> bool:
    return (request.batch or 1) * _sample_tokens(request) > _HUGE_TOKENS


def check_batch(model: LazyModel, request: Request, options: Options | None) -> None:
    """Raise if two smaller batches show that a huge one does not fit. Without `options`, any instance will do."""
    if not is_huge(request) or not model.takes_batch:
        return
    batch = request.batch or 1
    tried = options or Options()
    trial_batch = ceil(_TRIAL_TOKENS / _sample_tokens(request) / tried.microbatches) * tried.microbatches
    if batch <= 2 * trial_batch:
        return
    smaller = _trial(model, request, trial_batch, tried)
    larger = smaller and _trial(model, request, 2 * trial_batch, tried)
    if smaller is None or larger is None:
        return
    _check_growth(model.name, batch, trial_batch, smaller, larger, options)


def check_pipeline_batch(request: Request, options: Options, progress: Progress) -> None:
    """Raise if one image and two show that a batch too large for a diffusers pipeline's own code does not fit."""
    batch = request.batch or 1
    if not 2 <= request.largest_image_batch < batch or layout_of(request) is not Layout.PIPELINE:
        return
    programs = []
    for trial_batch in (1, 2):
        chain = pipeline_chain(replace(request, batch=trial_batch), progress)
        assert chain is not None
        programs.append(fullest_of(compile_chain(chain, options)))
    _check_growth(str(request.model), batch, 1, programs[0], programs[1], options)


def _check_growth(
    name: str, batch: int, trial_batch: int, smaller: Program, larger: Program, options: Options | None
) -> None:
    """Raise if `batch` does not fit, going by the programs for `trial_batch` and for twice that."""
    sample_bytes = (larger.peak_memory_bytes - smaller.peak_memory_bytes) / trial_batch
    needed_bytes = round(smaller.peak_memory_bytes + sample_bytes * (batch - trial_batch))
    if options is None:
        devices = map(find_device, instance_names())
        if needed_bytes > max(device.cores * device.memory_bytes for device in devices):
            raise DoesNotFitError(
                f"{name} needs about {format_bytes(needed_bytes)} at batch {batch:,}, which fits on no "
                "instance. Use a smaller --batch."
            )
    elif needed_bytes > larger.memory_capacity_bytes:
        raise DoesNotFitError(
            f"{name} does not fit on {larger.device.name} at batch {batch:,}. Its fullest core needs about "
            f"{format_bytes(needed_bytes)}, of which each sample takes {format_bytes(sample_bytes)}, and has "
            f"{describe_capacity(larger)}. Use a smaller --batch, or more cores with --tp."
        )


def _sample_tokens(request: Request) -> int:
    return 1 if request.phase == "decode" else request.seq or DEFAULT_TOKENS


def _trial(model: LazyModel, request: Request, batch: int, options: Options) -> Program | None:
    """Compile the model at another batch. Return None if it needs values, or takes no ids and so allocates nothing."""
    try:
        graph = model.shapes(options.microbatches, batch, step=request)
    except CaptureError:
        return None
    if all(view.dtype in FLOATS for view in graph.inputs):
        return None
    return compile_program(graph, options)
