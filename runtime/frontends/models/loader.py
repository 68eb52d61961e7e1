"""From a MODEL argument to a captured graph, with real weights where that is possible and quick."""

from collections.abc import Callable
from pathlib import Path

import psutil
from msgspec.structs import replace

from neuronscope.runtime.compiler.fuse import count_work
from neuronscope.runtime.compiler.memory import plan_memory
from neuronscope.runtime.compiler.training.loss import with_loss
from neuronscope.runtime.frontends.models.demo import demo
from neuronscope.runtime.frontends.models.exported import ExportedSource
from neuronscope.runtime.frontends.models.factory import FactorySource, import_function
from neuronscope.runtime.frontends.models.request import NoWeightsError, Request, Source, Unrounded
from neuronscope.runtime.frontends.pytorch.call import Captured, capture, owner_of
from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph
from neuronscope.runtime.ir.patterns import matcher
from neuronscope.runtime.ops import model_flops
from neuronscope.traces.errors import InputError, NeuronscopeError
from neuronscope.traces.units import format_bytes, format_flops

MAX_HOST_FLOPS = 10**12
"""Past this, running the model and then its compiled form would keep a laptop busy for more than a few seconds."""

Progress = Callable[[str], None]


def find_source(request: Request) -> Source:
    if request.model is None:
        return FactorySource("demo", demo, request)
    path = Path(request.model).expanduser()
    file, _, function = request.model.rpartition(":")
    if file.endswith(".py") or path.suffix == ".py":
        script, name = (Path(file).expanduser(), function) if file.endswith(".py") else (path, "")
        return FactorySource(f"{script.name}:{name}", import_function(script, name), request)
    if path.suffix == ".pt2":
        return ExportedSource(path, request)
    if path.is_file() and path.name != "config.json":
        raise InputError(
            f"{path} is not a kind of file that can be run. MODEL is a Hugging Face id, a folder with a config.json, "
            "file.py:name, a .nsprog or a .pt2; a trace is opened with `neuron-profile view`."
        )
    from neuronscope.runtime.frontends.models.huggingface import (
        HuggingFaceSource,  # transformers takes seconds to import.
    )

    return HuggingFaceSource(str(path.parent if path.is_file() else path) if path.exists() else request.model, request)


def capture_source(
    source: Source, *, shape_only: bool, microbatches: int = 1, batch: int | None = None, unrounded: str | None = None
) -> Captured:
    """The weights of the modules that match `unrounded` keep the values that they had before `--dtype`."""
    built = source.build(shape_only=shape_only, batch=batch)
    trains = source.request.phase == "train"
    if trains and not isinstance(source, ExportedSource) and (owner := owner_of(built.model)) is not None:
        owner.train()
    captured = capture(
        built.model, built.args, built.kwargs, shape_only=shape_only, microbatches=microbatches, trains=trains
    )
    graph = replace(captured.graph, name=source.name, workload=built.workload or captured.graph.workload)
    if trains:
        graph = with_loss(replace(graph, workload=replace(graph.workload, phase="train")))
        captured = replace(captured, eager_outputs=None)
    graph = replace(graph, narrowed_to=source.request.narrow_dtype)
    captured = replace(captured, graph=graph.noting(*built.notes))
    return with_unrounded(captured, built.unrounded, unrounded) if graph.narrowed_to and unrounded else captured


def with_unrounded(captured: Captured, unrounded: Unrounded | None, modules: str) -> Captured:
    """The executor rounds each value to its buffer's type, so these differ only where `--keep` widens that."""
    if unrounded is None or captured.values is None:
        return captured
    graph, values, weights, is_chosen = captured.graph, dict(captured.values), unrounded.weights(), matcher(modules)
    for buffer in {view.buffer for node in graph.nodes if is_chosen(node.module) for view in node.operands}:
        wide = weights.get(graph.buffers[buffer].name) if graph.buffers[buffer].kind in FIXED_KINDS else None
        if wide is not None and (wide.shape, wide.stride()) == (values[buffer].shape, values[buffer].stride()):
            values[buffer] = wide
    return replace(captured, values=values, unrounded_example=unrounded.inputs)


def load_model(
    source: Source,
    request: Request,
    progress: Progress,
    *,
    microbatches: int,
    needs_values: bool = True,
    must_be_quick: bool = True,
    check: Callable[[Graph], object] = lambda _: None,
    batch: int | None = None,
    unrounded: str | None = None,
) -> tuple[Captured, str | None]:
    """Also gives the reason, if it chose to leave the weights out. `check` sees the graph before any are loaded."""
    shapes = None
    try:
        progress("Capturing its shapes")
        shapes = capture_source(source, shape_only=True, microbatches=microbatches, batch=batch)
    except NeuronscopeError as error:
        # Some models need values. Any other fault will show again with real weights, if there are any.
        if request.shape_only or (isinstance(error, InputError) and not isinstance(source, FactorySource)):
            raise
        failure = error
    if shapes is not None:
        if request.shape_only or not needs_values:
            return shapes, None
        if request.shape_only is None and (reason := _why_too_big(shapes.graph, must_be_quick=must_be_quick)):
            return shapes, reason
        check(shapes.graph)
    try:
        progress("Loading its weights and running it")
        return capture_source(
            source, shape_only=False, microbatches=microbatches, batch=batch, unrounded=unrounded
        ), None
    except NoWeightsError as absent:
        if shapes is None:
            raise failure from absent
        if request.shape_only is False:
            raise InputError(f"{source.name} cannot really run: {absent}. Leave out --no-shape-only.") from absent
        return shapes, str(absent)


def _why_too_big(graph: Graph, *, must_be_quick: bool) -> str | None:
    plan = plan_memory(graph, [[operator] for operator in count_work(graph.nodes, graph.buffers)], None, leaving=set())
    largest_bytes = max((item.size_bytes for item in plan.placements.values() if item.kind == "activations"), default=0)
    held_bytes = sum(buffer.size_bytes for buffer in graph.buffers if buffer.kind != "activation")
    # The compiled program may hold a cast copy of each weight, and an operator holds a few tensors at once.
    passes = 3 if graph.workload.phase == "train" else 1
    if passes > 1:  # Gradients, optimizer state and saved activations.
        held_bytes = (
            3 * held_bytes
            + sum(item.size_bytes for item in plan.placements.values() if item.kind == "activations") // 2
        )
    needed_bytes, free_bytes = 2 * held_bytes + 4 * largest_bytes, psutil.virtual_memory().available
    if needed_bytes > free_bytes:
        return f"running it takes about {format_bytes(needed_bytes)}, more than this machine has free"
    if must_be_quick and (flops := passes * model_flops(graph)) > MAX_HOST_FLOPS:
        return f"its {format_flops(flops)} would be slow on this machine (--no-shape-only runs it all the same)"
    return None
