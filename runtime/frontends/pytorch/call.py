"""Capture one call of a model as a graph, leaving the model and the example inputs as they were."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from neuronscope.runtime.fences.pytorch import OpInfo, ShapeOnlyTensor
from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.frontends.pytorch.attributes import borrowed, frozen_counters, keep_rebound_state
from neuronscope.runtime.frontends.pytorch.batches import batch_of, check_divisible, leading_lengths
from neuronscope.runtime.frontends.pytorch.builder import GraphBuilder
from neuronscope.runtime.frontends.pytorch.locations import describe_line, is_model_code
from neuronscope.runtime.frontends.pytorch.recorder import not_recording, recording_to
from neuronscope.runtime.frontends.pytorch.recording import Recording
from neuronscope.runtime.frontends.pytorch.shape_only import ShapeRunner, UnknownValueError
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.errors import CaptureError, InputError, NeuronscopeError, describe
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.workload import Workload

Model = Callable[..., Any]


class Captured(Struct, frozen=True):
    graph: Graph
    values: dict[int, torch.Tensor] | None
    """Weights, constants and state by buffer. A shape-only capture has none."""
    example: list[torch.Tensor]
    eager_outputs: list[torch.Tensor] | None = None
    live: trees.Live = {}
    unrounded_example: list[torch.Tensor] | None = None
    """The example before `--dtype` cast it."""


def split_example(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or list is positional arguments, a mapping is keyword arguments, and anything else is one argument."""
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return (tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)), {}


def positional_names(model: Model, at_least: int) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(getattr(model, "forward", model)).parameters.values())
    except (ValueError, TypeError):  # Built-in and scripted functions have no signature.
        parameters = []
    names = [item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
    return (*names, *(f"input{index}" for index in range(len(names), at_least)))


def name_of(model: Model) -> str:
    return str(getattr(model, "__name__", type(model).__name__))


def owner_of(model: Model) -> torch.nn.Module | None:
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, torch.nn.Module) else None


def has_meta_weights(model: Model) -> bool:
    owner = owner_of(model)
    return owner is not None and any(tensor.is_meta for tensor in (*owner.parameters(), *owner.buffers()))


def capture(
    model: Model,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    shape_only: bool = False,
    microbatches: int = 1,
    trains: bool = False,
) -> Captured:
    """With `trains`, it also notes what is trainable, and where gradients stop."""
    try:
        return _capture(model, args, kwargs, ShapeRunner(), shape_only, microbatches, trains)
    except CaptureError as error:
        if not isinstance(error.__cause__, UnknownValueError):
            raise
    return _capture(model, args, kwargs, ShapeRunner(keeps_more=True), shape_only, microbatches, trains)


def _capture(
    model: Model,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    shapes: ShapeRunner,
    shape_only: bool,
    microbatches: int,
    trains: bool,
) -> Captured:
    if not callable(model):
        raise InputError(f"The model must be a torch.nn.Module or a function, not a {type(model).__name__}.")
    live: trees.Live = {}
    positional = positional_names(model, len(args))
    example, input_tree = trees.flatten(dict(zip(positional, args, strict=False)) | kwargs, live)
    shape_only = shape_only or has_meta_weights(model) or any(tensor.is_meta for tensor in example)
    lengths = leading_lengths(example, input_tree)
    batch = lengths[0]
    if batch % microbatches:
        raise InputError(f"A batch of {batch} cannot be divided into {microbatches} microbatches. Make it a multiple.")
    batched = tuple(index for index, tensor in enumerate(example) if microbatches > 1 and tensor.shape[:1] == (batch,))
    example = [_as_meta(tensor) if isinstance(tensor, ShapeOnlyTensor) else tensor for tensor in example]
    owner = owner_of(model)
    builder = GraphBuilder(keep_values=True)
    recording = Recording(builder, shapes=shapes if shape_only else None, trains=trains)

    with not_recording(), torch.set_grad_enabled(trains), ExitStack() as stack:
        if owner is not None and any(map(torch.nn.parameter.is_lazy, owner.parameters())):
            model(*args, **kwargs)
        earlier = stack.enter_context(borrowed(owner))
        stack.callback(builder.undo_writes)
        if owner is not None:
            recording.locations.adopt(owner, "")
            if recording.shapes is not None:
                for parameter in owner.parameters():
                    recording.shapes.forget_values(parameter)
        fresh = [
            _fresh_copy(tensor[-batch // microbatches :] if index in batched else tensor)
            for index, tensor in enumerate(example)
        ]
        inputs = builder.declare_inputs(fresh, input_tree)
        builder.trainable |= {view.buffer for view, tensor in zip(inputs, example, strict=True) if tensor.requires_grad}
        named = trees.rebuild(input_tree, iter(fresh), live)
        result = call_recorded(recording, model, [named.pop(name) for name in positional[: len(args)]], named)
        keep_rebound_state(recording, earlier)
        frozen = frozen_counters(earlier)
        outputs, output_tree = trees.flatten(result, live)
        graph = builder.finish(name_of(model), inputs, outputs, output_tree)
        eager_outputs = None if shape_only else [tensor.detach().clone() for tensor in outputs]

    graph = replace(
        builder.with_trainable(graph) if trains else graph,
        input_tree=input_tree,
        positional=positional or tuple(kwargs),
    )
    graph = replace(
        graph,
        workload=Workload(batch=batch if batched else batch_of(lengths, graph)),
        microbatches=microbatches,
        batched_inputs=batched,
    )
    graph = graph.noting(*_notes(graph, None if trains else owner), *frozen)
    if batched and eager_outputs is not None:
        last, eager_outputs = eager_outputs, capture(model, args, kwargs).eager_outputs or []
        check_divisible(graph, last, eager_outputs, batch // microbatches)
    return Captured(graph, None if shape_only else builder.values, example, eager_outputs, live)


def _notes(graph: Graph, owner: torch.nn.Module | None) -> Iterator[Note]:
    if (
        owner is not None
        and owner.training
        and any("random" in node.traits or node.get("training") for node in graph.nodes)
    ):
        yield Note(
            "The model is in training mode, so dropout and batch statistics are part of the time. Call eval() first."
        )
    if any(node.op == "aten._grouped_mm" for node in graph.nodes):
        yield Note("Tokens are assumed to spread evenly over the experts. Uneven routing reads fewer weights.")


class _Unrecorded(Recording):
    def after(self, info: OpInfo, named: dict[str, Any], result: Any) -> None:
        pass


def warm_up(model: torch.nn.Module, kwargs: dict[str, Any]) -> None:
    """Call a model, which may have no weights, for what the call does to its arguments."""
    shapes = ShapeRunner() if has_meta_weights(model) else None
    with torch.no_grad(), borrowed(model):
        call_recorded(_Unrecorded(GraphBuilder(keep_values=False), shapes=shapes), model, [], kwargs)


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)


def _fresh_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Each input gets dense memory of its own, even if the example passes one tensor twice."""
    return ShapeOnlyTensor.of(_as_meta(tensor)) if tensor.is_meta else tensor.detach().clone()


def call_recorded(recording: Recording, model: Model, args: list[Any], kwargs: dict[str, Any]) -> Any:
    recording.locations.boundary = sys._getframe()
    try:
        with torch.compiler.set_stance("force_eager"), recording_to(recording):
            return model(*args, **kwargs)
    except Exception as error:
        frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_model_code(frame)]
        where = f" at {describe_line(*frames[-1])}" if frames else ""
        if isinstance(error, NeuronscopeError):
            raise CaptureError(f"Cannot capture {name_of(model)}{where}. {error}") from error
        raise CaptureError(
            f"{name_of(model)} failed on its example inputs{where}: {describe(error)}. "
            "Check that the model runs on them in plain PyTorch"
            + ("; if it does, it needs real weights." if recording.shapes else ".")
        ) from error
