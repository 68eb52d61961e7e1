"""Capture one call of a model as a graph, leaving the model and the example inputs as they were."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from neuronscope.runtime.capture import trees
from neuronscope.runtime.capture.builder import GraphBuilder, is_cache_path
from neuronscope.runtime.capture.locations import describe_line, is_model_code
from neuronscope.runtime.capture.recorder import Recording, not_recording, recording_to
from neuronscope.runtime.capture.shape_only import ShapeRunner
from neuronscope.runtime.capture.torch_private import Ghost, OpInfo, tensor_tables
from neuronscope.runtime.graph import Graph, Tree, Workload
from neuronscope.traces.errors import CaptureError, InputError, NeuronscopeError, describe

Model = Callable[..., Any]


class Captured(Struct, frozen=True):
    graph: Graph
    values: dict[int, torch.Tensor] | None
    """Weights, constants and state by buffer. A shape-only capture has none."""
    example: list[torch.Tensor]
    eager_outputs: list[torch.Tensor] | None = None
    live: trees.Live = {}


def split_example(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or list is positional arguments, a mapping is keyword arguments, and anything else is one argument."""
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return (tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)), {}


def positional_names(model: Model, at_least: int) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(getattr(model, "forward", model)).parameters.values())
    except ValueError:  # Built-in and scripted functions have no signature.
        parameters = []
    names = [item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
    return (*names, *(f"input{index}" for index in range(len(names), at_least)))


def batch_of(tensors: list[torch.Tensor], tree: Tree) -> int:
    """The leading length of the first input that has a batch axis. A lone vector is one sample."""
    named = zip(tensors, tree.tensor_paths(), strict=True)
    return next((tensor.shape[0] for tensor, path in named if tensor.dim() > 1 and not is_cache_path(path)), 1)


def name_of(model: Model) -> str:
    return str(getattr(model, "__name__", type(model).__name__))


def owner_of(model: Model) -> torch.nn.Module | None:
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, torch.nn.Module) else None


def has_meta_weights(model: Model) -> bool:
    owner = owner_of(model)
    return owner is not None and any(tensor.is_meta for tensor in (*owner.parameters(), *owner.buffers()))


def capture(
    model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], *, shape_only: bool = False, microbatches: int = 1
) -> Captured:
    if not callable(model):
        raise InputError(f"The model must be a torch.nn.Module or a function, not a {type(model).__name__}.")
    live: trees.Live = {}
    positional = positional_names(model, len(args))
    example, input_tree = trees.flatten(dict(zip(positional, args, strict=False)) | kwargs, live)
    shape_only = shape_only or has_meta_weights(model) or any(tensor.is_meta for tensor in example)
    batch = batch_of(example, input_tree)
    if batch % microbatches:
        raise InputError(f"A batch of {batch} cannot be divided into {microbatches} microbatches. Make it a multiple.")
    batched = tuple(index for index, tensor in enumerate(example) if microbatches > 1 and tensor.shape[:1] == (batch,))
    example = [_as_meta(tensor) if isinstance(tensor, Ghost) else tensor for tensor in example]
    owner = owner_of(model)
    builder = GraphBuilder(keep_values=True)
    recording = Recording(builder, shapes=ShapeRunner() if shape_only else None)

    with not_recording(), torch.no_grad(), ExitStack() as stack:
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
            _fresh_copy(tensor[: batch // microbatches] if index in batched else tensor)
            for index, tensor in enumerate(example)
        ]
        inputs = builder.declare_inputs(fresh, input_tree)
        named = trees.rebuild(input_tree, iter(fresh), live)
        result = call_recorded(recording, model, [named.pop(name) for name in positional[: len(args)]], named)
        _keep_rebound_state(recording, earlier)
        outputs, output_tree = trees.flatten(result, live)
        graph = builder.finish(name_of(model), inputs, outputs, output_tree)
        eager_outputs = None if shape_only or batched else [tensor.clone() for tensor in outputs]

    graph = replace(graph, input_tree=input_tree, positional=positional)
    graph = replace(graph, workload=Workload(batch=batch), microbatches=microbatches, batched_inputs=batched)
    graph = graph.noting(*_notes(graph, owner))
    return Captured(graph, None if shape_only else builder.values, example, eager_outputs, live)


def _notes(graph: Graph, owner: torch.nn.Module | None) -> Iterator[str]:
    if (
        owner is not None
        and owner.training
        and any("random" in node.traits or node.get("training") for node in graph.nodes)
    ):
        yield "The model is in training mode, so dropout and batch statistics are part of the time. Call eval() first."
    if any(node.op == "aten._grouped_mm" for node in graph.nodes):
        yield "Tokens are assumed to spread evenly over the experts. Uneven routing reads fewer weights."


class _Unrecorded(Recording):
    def after(self, info: OpInfo, named: dict[str, Any], result: Any) -> None:
        pass


def warm_up(model: torch.nn.Module, kwargs: dict[str, Any]) -> None:
    """Call a model, which may have no weights, for what the call does to its arguments."""
    shapes = ShapeRunner() if has_meta_weights(model) else None
    with torch.no_grad(), borrowed(model):
        call_recorded(_Unrecorded(GraphBuilder(keep_values=False), shapes=shapes), model, [], kwargs)


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _fresh_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Each input gets dense memory of its own, even if the example passes one tensor twice."""
    return Ghost.of(_as_meta(tensor)) if tensor.is_meta else tensor.detach().clone()


def call_recorded(recording: Recording, model: Model, args: list[Any], kwargs: dict[str, Any]) -> Any:
    recording.locations.boundary = sys._getframe()
    try:
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # Without it nothing is compiled, and importing it takes a second.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(recording_to(recording))
            return model(*args, **kwargs)
    except Exception as error:
        frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_model_code(frame)]
        where = f" at {describe_line(*frames[-1])}" if frames else ""
        if isinstance(error, NeuronscopeError):
            raise CaptureError(f"Cannot capture {name_of(model)}{where}. {error}") from error
        raise CaptureError(
            f"{name_of(model)} failed on its example inputs{where}: {describe(error)}. "
            "Check that the model runs on them in plain PyTorch."
        ) from error


_Tables = list[tuple[dict[str, Any], dict[str, Any]]]


@contextmanager
def borrowed(model: torch.nn.Module | None) -> Iterator[_Tables]:
    """Swap meta tensors for ghosts, and afterwards put back every attribute. Yields each table with its first state."""
    tables = [table for module in (model.modules() if model is not None else ()) for table in tensor_tables(module)]
    originals = [dict(table) for table in tables]
    ghosts: dict[int, Ghost] = {}

    def swap(value: Any) -> Any:
        if type(value) is list and any(isinstance(item, torch.Tensor) and item.is_meta for item in value):
            return [swap(item) for item in value]
        if isinstance(value, torch.Tensor) and value.is_meta:
            return ghosts.setdefault(id(value), Ghost.of(value))
        return value

    try:
        for table in tables:
            table.update({name: swap(value) for name, value in table.items()})
        yield [(table, dict(table)) for table in tables]
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.clear()
            table.update(original)


def _keep_rebound_state(recording: Recording, tables: _Tables) -> None:
    """`self.total = self.total + x` carries a value to the next call, which the program must do too."""
    builder = recording.builder
    read = {view.buffer for node in builder.nodes for view in node.operands}
    updates = []
    for table, earlier in tables:
        for name, old in earlier.items():
            new = table.get(name)
            if new is old or not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
                continue
            target = builder.find(old)
            if target is None or target.buffer not in read or builder.find(new) == target:
                continue
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise CaptureError(
                    f"The model's attribute '{name}' changes from {list(old.shape)} to {list(new.shape)} in one call, "
                    "and a compiled program has fixed shapes. Allocate it at full size and update it in place."
                )
            builder.before_write(old)
            updates.append((target, builder.view(new)))
    for target, source in updates:
        recording.add("aten.copy_", {"self": target, "src": source}, mutates=("self",))
