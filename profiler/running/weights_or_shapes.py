"""Capture a model with real weights where that is possible and quick, and otherwise by its shapes alone."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import psutil

from neuronscope.profiler.running.lazy_model import LazyModel, Progress
from neuronscope.runtime.compiler.fuse import count_work
from neuronscope.runtime.compiler.memory import plan_memory
from neuronscope.runtime.frontends.models.reference import Demo, PythonFunction
from neuronscope.runtime.frontends.models.request import NoWeightsError, Request
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.ops import model_flops
from neuronscope.traces.errors import InputError, NeuronscopeError
from neuronscope.traces.units import GIB, format_bytes, format_flops

if TYPE_CHECKING:
    from neuronscope.runtime.frontends.pytorch.call import Captured

MAX_HOST_FLOPS = 10**12
"""Past this, running the model and then its compiled form would keep a laptop busy for more than a few seconds."""
QUICK_BYTES = GIB
"""A model whose tensors add up to less than this is loaded and run about as quickly as it is checked."""


class Loaded(NamedTuple):
    graph: Graph
    with_values: "Captured | None" = None
    why_shape_only: str | None = None
    """This is the reason, if the weights were left out although the user did not ask for that."""


def load_model(
    model: LazyModel,
    request: Request,
    progress: Progress,
    *,
    microbatches: int,
    needs_values: bool = True,
    must_be_quick: bool = True,
    check: Callable[[Graph], object] = lambda _: None,
    batch: int | None = None,
    unrounded: str | None = None,
) -> Loaded:
    """Capture a model's shapes, and then capture it with its weights if those are wanted and can be had.

    `check` sees the graph of a training step or of a large model, to refuse it before any weights are loaded.
    """
    shapes = None
    try:
        shapes = model.shapes(microbatches, batch, step=request)
    except NeuronscopeError as error:
        # Some models need values. Any other fault will show again with real weights, if there are any.
        is_bad_input = isinstance(error, InputError) and not isinstance(request.reference, Demo | PythonFunction)
        if request.shape_only or is_bad_input or not model.has_loader:
            raise
        shapes_failure = error
    if shapes is not None:
        if request.shape_only or not needs_values:
            return Loaded(shapes)
        if request.shape_only is None:
            reason = model.why_no_weights() or _why_too_big(shapes, must_be_quick=must_be_quick)
            if reason:
                return Loaded(shapes, why_shape_only=reason)
        if shapes.workload.phase == "train" or sum(buffer.size_bytes for buffer in shapes.buffers) > QUICK_BYTES:
            check(shapes)
    source = model.source_at(request)
    from neuronscope.runtime.frontends.models.loader import capture_source

    try:
        progress("Loading its weights and running it")
        captured = capture_source(source, shape_only=False, microbatches=microbatches, batch=batch, unrounded=unrounded)
    except NoWeightsError as absent:
        if shapes is None:
            raise shapes_failure from absent
        if request.shape_only is False:
            raise InputError(f"{source.name} cannot really run: {absent}. Leave out --no-shape-only.") from absent
        return Loaded(shapes, why_shape_only=str(absent))
    return Loaded(captured.graph, captured)


def _host_bytes_needed(graph: Graph) -> int:
    """Estimate how much of this machine's memory it takes to execute a graph with real values."""
    kernels = [[operator] for operator in count_work(graph.nodes, graph.buffers)]
    plan = plan_memory(graph, kernels, None, leaving=set())
    activation_bytes = [item.size_bytes for item in plan.placements.values() if item.kind == "activations"]
    held_bytes = sum(buffer.size_bytes for buffer in graph.buffers if buffer.kind != "activation")
    if graph.workload.phase == "train":
        # Training also holds gradients, optimizer state and saved activations.
        held_bytes = 3 * held_bytes + sum(activation_bytes) // 2
    # The compiled program may hold a cast copy of each weight, and an operator holds a few tensors at once.
    return 2 * held_bytes + 4 * max(activation_bytes, default=0)


def _why_too_big(graph: Graph, *, must_be_quick: bool) -> str | None:
    """Return the reason that this machine should not execute a graph, or None if it can."""
    needed_bytes = _host_bytes_needed(graph)
    if needed_bytes > psutil.virtual_memory().available:
        return f"running it takes about {format_bytes(needed_bytes)}, more than this machine has free"
    if must_be_quick:
        flops = model_flops(graph)
        if graph.workload.phase == "train":
            flops *= 3  # The backward pass costs twice what the forward pass does.
        if flops > MAX_HOST_FLOPS:
            limit = format_flops(MAX_HOST_FLOPS)
            return f"more than {limit} would be slow on this machine (--no-shape-only runs it all the same)"
    return None
