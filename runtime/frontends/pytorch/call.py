"""Capture one call of a model as a graph, leaving the model and the example inputs as they were.

The model is called on copies of the inputs while its operators are recorded. Afterwards its attributes, and any
weights that it wrote to, are put back.
"""

import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from neuronscope.runtime.fences.pytorch import OpInfo, ShapeOnlyTensor
from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.frontends.pytorch.attributes import borrowed, changed_number_notes, record_reassigned_state
from neuronscope.runtime.frontends.pytorch.batches import batch_of, check_divisible, leading_lengths
from neuronscope.runtime.frontends.pytorch.builder import GraphBuilder
from neuronscope.runtime.frontends.pytorch.flex_attention import block_mask_notes
from neuronscope.runtime.frontends.pytorch.locations import describe_line, is_model_code
from neuronscope.runtime.frontends.pytorch.recorder import not_recording, recording_to
from neuronscope.runtime.frontends.pytorch.recording import Recording
from neuronscope.runtime.frontends.pytorch.results import finish_call
from neuronscope.runtime.frontends.pytorch.shape_only import ShapeRunner, UnknownValueError
from neuronscope.runtime.ir.graph import Graph, Tree
from neuronscope.traces.errors import CaptureError, InputError, NeuronscopeError, describe
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.workload import Workload

Model = Callable[..., Any]


class Captured(Struct, frozen=True):
    """A graph, with the values that are needed to execute it and to check its results."""

    graph: Graph
    values: dict[int, torch.Tensor] | None
    """The weights, constants and state are keyed by their buffers. A shape-only capture has none."""
    example: list[torch.Tensor]
    eager_outputs: list[torch.Tensor] | None = None
    """PyTorch itself gave these outputs for the example."""
    live: trees.Live = {}
    unrounded_example: list[torch.Tensor] | None = None
    """This is the example as it was before `--dtype` cast it."""


def split_example(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or list is positional arguments, a mapping is keyword arguments, and anything else is one argument."""
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    return (example_inputs,), {}


def positional_names(model: Model, at_least: int) -> tuple[str, ...]:
    """Return the names of the model's positional parameters, with made-up ones where it has too few."""
    try:
        parameters = list(inspect.signature(getattr(model, "forward", model)).parameters.values())
    except (ValueError, TypeError):  # Built-in and scripted functions have no signature.
        parameters = []
    names = [item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
    made_up = [f"input{index}" for index in range(len(names), at_least)]
    return (*names, *made_up)


def name_of(model: Model) -> str:
    if isinstance(model, torch.jit.ScriptModule):
        return str(getattr(model, "original_name", type(model).__name__))
    return str(getattr(model, "__name__", type(model).__name__))


def owner_of(model: Model) -> torch.nn.Module | None:
    """Return the module that the model is, or is a method of. A plain function has no owner."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, torch.nn.Module) else None


def has_meta_weights(model: Model) -> bool:
    owner = owner_of(model)
    return owner is not None and any(tensor.is_meta for tensor in (*owner.parameters(), *owner.buffers()))


@dataclass(frozen=True, kw_only=True)
class _Example:
    """The arguments of the call to capture, both as they were given and taken apart into tensors."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    positional: tuple[str, ...]
    tensors: list[torch.Tensor]
    tree: Tree
    live: trees.Live
    has_meta_tensors: bool
    leading_lengths: tuple[int, ...]
    microbatches: int
    batched_inputs: tuple[int, ...]
    """The tensors at these positions are divided into microbatches. With one microbatch, none are."""

    @property
    def microbatch_size(self) -> int:
        return self.leading_lengths[0] // self.microbatches

    def copy_last_microbatch(self) -> list[torch.Tensor]:
        """Give each input dense memory of its own, even if the example passes one tensor twice."""
        copies: list[torch.Tensor] = []
        for index, tensor in enumerate(self.tensors):
            part = tensor[-self.microbatch_size :] if index in self.batched_inputs else tensor
            copies.append(ShapeOnlyTensor.of(_as_meta(part)) if part.is_meta else part.detach().clone())
        return copies

    def arguments_with(self, tensors: list[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and keyword arguments, with `tensors` in place of the example's own."""
        kwargs = trees.rebuild(self.tree, iter(tensors), self.live)
        args = [kwargs.pop(name) for name in self.positional[: len(self.args)]]
        return args, kwargs


def _read_example(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], microbatches: int) -> _Example:
    live: trees.Live = {}
    positional = positional_names(model, len(args))
    tensors, tree = trees.flatten(dict(zip(positional, args, strict=False)) | kwargs, live)
    lengths = leading_lengths(tensors, tree)
    batch = lengths[0]
    if batch % microbatches:
        raise InputError(f"A batch of {batch} cannot be divided into {microbatches} microbatches. Make it a multiple.")
    batched_inputs: tuple[int, ...] = ()
    if microbatches > 1:
        batched_inputs = tuple(index for index, tensor in enumerate(tensors) if tensor.shape[:1] == (batch,))
    return _Example(
        args=args,
        kwargs=kwargs,
        positional=positional,
        tensors=[_as_meta(tensor) if isinstance(tensor, ShapeOnlyTensor) else tensor for tensor in tensors],
        tree=tree,
        live=live,
        has_meta_tensors=any(tensor.is_meta for tensor in tensors),
        leading_lengths=lengths,
        microbatches=microbatches,
        batched_inputs=batched_inputs,
    )


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)


def capture(
    model: Model,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    shape_only: bool = False,
    microbatches: int = 1,
    trains: bool = False,
) -> Captured:
    """Record one call of the model. With `trains`, the graph also says what is trainable, and where gradients stop."""
    if not callable(model):
        raise InputError(f"The model must be a torch.nn.Module or a function, not a {type(model).__name__}.")

    def attempt(shapes: ShapeRunner) -> Captured:
        example = _read_example(model, args, kwargs, microbatches)
        lacks_values = shape_only or has_meta_weights(model) or example.has_meta_tensors
        return _capture(model, example, shapes if lacks_values else None, trains=trains)

    try:
        return attempt(ShapeRunner())
    except CaptureError as error:
        if not isinstance(error.__cause__, UnknownValueError):
            raise
    # The value that the model asked for may come from a large mask, which the first attempt did not compute.
    try:
        return attempt(ShapeRunner(keeps_large_floats=True))
    except CaptureError as error:
        if isinstance(error.__cause__, UnknownValueError):
            # The model may only be reading its result, after all of its work. If not, the error stands.
            with suppress(CaptureError):
                return attempt(ShapeRunner(keeps_large_floats=True, allows_stand_ins=True))
        raise


def _capture(model: Model, example: _Example, shapes: ShapeRunner | None, *, trains: bool) -> Captured:
    builder = GraphBuilder(keep_values=True)
    recording = Recording(builder, shapes=shapes, trains=trains)
    graph, eager_outputs, attribute_notes = _record_and_restore(recording, model, example)

    if trains:
        graph = builder.with_trainable(graph)
        graph = graph.noting(*recording.checkpoints.notes_on({node.checkpoint for node in graph.nodes}))
    lengths = example.leading_lengths
    graph = replace(
        graph,
        input_tree=example.tree,
        positional=example.positional or tuple(example.kwargs),
        workload=Workload(batch=lengths[0] if example.batched_inputs else batch_of(lengths, graph)),
        microbatches=example.microbatches,
        batched_inputs=example.batched_inputs,
    )
    graph = graph.noting(
        *_graph_notes(graph, owner_of(model), trains=trains), *attribute_notes, *block_mask_notes(graph)
    )

    if example.batched_inputs and eager_outputs is not None:
        whole_outputs = capture(model, example.args, example.kwargs).eager_outputs or []
        check_divisible(graph, eager_outputs, whole_outputs, example.microbatch_size)
        eager_outputs = whole_outputs
    values = builder.values if shapes is None else None
    return Captured(graph, values, example.tensors, eager_outputs, example.live)


def _record_and_restore(
    recording: Recording, model: Model, example: _Example
) -> tuple[Graph, list[torch.Tensor] | None, list[Note]]:
    """Call the model on its last microbatch. Return the graph, the outputs, and notes on the model's attributes."""
    builder = recording.builder
    owner = owner_of(model)
    with not_recording(), torch.set_grad_enabled(recording.trains), ExitStack() as stack:
        if owner is not None and any(map(torch.nn.parameter.is_lazy, owner.parameters())):
            model(*example.args, **example.kwargs)  # Lazy layers make their weights in their first call.
        attributes = stack.enter_context(borrowed(owner))
        stack.callback(builder.undo_writes)
        if owner is not None:
            _declare_model(recording, owner)

        tensors = example.copy_last_microbatch()
        inputs = builder.declare_inputs(tensors, example.tree)
        for view, tensor in zip(inputs, example.tensors, strict=True):
            if tensor.requires_grad:
                builder.trainable.add(view.buffer)

        args, kwargs = example.arguments_with(tensors)
        result = _call_recorded(recording, model, args, kwargs)
        record_reassigned_state(recording, attributes)
        notes = changed_number_notes(attributes)

        graph, outputs, kept_in = finish_call(recording, name_of(model), inputs, result, owner, example.live)
        if recording.has_stand_ins:
            text = (
                "The model ends by reading values that a shape-only run lacks, and was given zeros. Any further work "
                "that other values would lead to is not timed."
            )
            notes.append(Note(text))
        if kept_in:
            text = (
                f"The model leaves a result in its attribute {', '.join(kept_in)}. That is timed as an output, but a "
                "compiled program sets no attributes. Return it to get its values."
            )
            notes.append(Note(text))
        if recording.shapes is not None:
            return graph, None, notes
        # An output may share memory with a weight that is about to be restored.
        return graph, [tensor.detach().clone() for tensor in outputs], notes


def _declare_model(recording: Recording, module: torch.nn.Module) -> None:
    recording.locations.adopt(module, "")
    if recording.shapes is not None:
        for parameter in module.parameters():
            recording.shapes.forget_values(parameter)


def _graph_notes(graph: Graph, owner: torch.nn.Module | None, *, trains: bool) -> list[Note]:
    notes = []
    is_left_in_training_mode = not trains and owner is not None and owner.training
    if is_left_in_training_mode and any("random" in node.traits or node.get("training") for node in graph.nodes):
        text = "The model is in training mode, so dropout and batch statistics are part of the time. Call eval() first."
        notes.append(Note(text))
    return notes


class _DiscardedRecording(Recording):
    """A recording that runs each operator, on shapes alone if need be, but makes no node of it."""

    def record_operator(self, info: OpInfo, named: dict[str, Any], result: Any) -> None:
        pass


def warm_up(model: torch.nn.Module, kwargs: dict[str, Any]) -> None:
    """Call a model, which may have no weights, for what the call does to its arguments."""
    shapes = ShapeRunner() if has_meta_weights(model) else None
    recording = _DiscardedRecording(GraphBuilder(keep_values=False), shapes=shapes)
    with torch.no_grad(), borrowed(model):
        _call_recorded(recording, model, [], kwargs)


def _call_recorded(recording: Recording, model: Model, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call the model with its operators going to `recording`, and report a failure with the model's own line."""
    recording.locations.boundary = sys._getframe()
    try:
        with torch.compiler.set_stance("force_eager"), recording_to(recording), warnings.catch_warnings():
            # A reentrant checkpoint warns that autograd is not following its inputs, as is intended here.
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            return model(*args, **kwargs)
    except Exception as error:
        frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_model_code(frame)]
        where = f" at {describe_line(*frames[-1])}" if frames else ""
        if isinstance(error, NeuronscopeError):
            raise CaptureError(f"Cannot capture {name_of(model)}{where}. {error}") from error
        ending = "; if it does, it needs real weights." if recording.shapes else "."
        raise CaptureError(
            f"{name_of(model)} failed on its example inputs{where}: {describe(error)}. "
            f"Check that the model runs on them in plain PyTorch{ending}"
        ) from error
