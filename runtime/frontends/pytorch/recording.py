"""One graph in the making, and what each operator adds to it.

The operator mode calls `prepare_writes`, `run_operator` and `record_operator` in turn. Throughout, `named` holds the
operator's arguments by their names in its schema.

A recording either belongs to a capture, which may change how operators run and stops at the first failure, or is
`watching` the user's own program.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from neuronscope.runtime.executor.kernels import digest, run_as_eager
from neuronscope.runtime.executor.tensors import tensors_in
from neuronscope.runtime.fences.pytorch import (
    OpInfo,
    ShapeOnlyTensor,
    in_autograd_function,
    in_gradient_clipping,
    storage_key,
)
from neuronscope.runtime.frontends.pytorch.builder import GraphBuilder
from neuronscope.runtime.frontends.pytorch.checkpoints import CheckpointCalls
from neuronscope.runtime.frontends.pytorch.declared import declared_for
from neuronscope.runtime.frontends.pytorch.locations import Locations
from neuronscope.runtime.frontends.pytorch.shape_inference import attention_strides
from neuronscope.runtime.frontends.pytorch.shape_only import ShapeRunner, UnknownValueError
from neuronscope.runtime.ir.graph import Graph, Node, Trait, View
from neuronscope.traces.errors import CaptureError

_TRAIT_OF_TAG: dict[str, Trait] = {
    "pointwise": "pointwise",
    "nondeterministic_seeded": "random",
    "dynamic_output_shape": "dynamic",
}
_detached = WeakIdKeyDictionary()
"""No gradient flows through these tensors. They share their sources' memory, so only identity tells them apart."""


class Recording:
    """Runs operators, and adds a node to its builder for each one that does any work."""

    def __init__(
        self, builder: GraphBuilder, *, watching: bool = False, shapes: ShapeRunner | None = None, trains: bool = False
    ) -> None:
        self.builder = builder
        self.locations = Locations(builder)
        self.shapes = shapes
        """In a shape-only capture, this runs the operators."""
        self.trains = trains
        """The capture is for a training step, so it notes where gradients stop."""
        self.watching = watching
        """The user's own program is running: its results must not change, and a failure to record must not stop it."""
        self.checkpoints = CheckpointCalls()
        """The recordings of one watcher share this, since a checkpointed call may span several."""
        self.text_reads: list[int] = []
        """The nodes at these positions are guards on tensors that Python turned into text."""
        self.has_stand_ins = False
        """Python has been given zeros in place of values that a shape-only run lacks."""
        self._has_read_values = False
        self._shared_with_numpy: dict[object, dict[View, tuple[torch.Tensor, str]]] = {}
        """NumPy can change these tensors unseen. Each is kept under its storage's key, with its last known digest."""

        # The remaining attributes are used only while watching.
        self.failure: Exception | None = None
        self.number = 0
        """The recordings of a profile are numbered in the order in which they ran."""
        self.graph: Graph | None = None
        """The graph is set once the recording has ended."""
        self.clips_gradients = False
        self.companions: list[Recording] = []
        """These earlier recordings ran inside an `autograd.Function`, where autograd leaves no trail to them."""
        self.on_backward: Callable[[list[torch.Tensor], bool], None] | None = None
        """A backward pass first calls this with its losses, and with whether it retains autograd's graph."""
        self.retract: Callable[[], None] | None = None
        """Calling this takes the graph out of the profile again, when it turns out to be part of a training step."""

    def fail(self, error: Exception) -> None:
        """Raise the error in a capture. While watching, keep it and let the user's program go on."""
        if not self.watching:
            raise error
        self.failure = error

    @staticmethod
    def stop_gradient(tensor: torch.Tensor) -> None:
        _detached[tensor] = True

    def prepare_writes(self, info: OpInfo, named: dict[str, Any]) -> None:
        """Let the builder save any weights that the operator is about to overwrite."""
        for tensor in tensors_in(named.get(name) for name in _mutated_arguments(info, named)):
            self.builder.before_write(tensor)

    def run_operator(self, func: Any, info: OpInfo, named: dict[str, Any]) -> Any:
        if self.shapes is not None:
            result = self.shapes.run(func, info, named)
        elif self.watching:
            result = func(**named)
        else:
            result = run_as_eager(func, info.name, named)
        if info.name == "aten.scaled_dot_product_attention" and not isinstance(result, ShapeOnlyTensor):
            strides = attention_strides(named["query"], tuple(result.shape))
            result = result.new_empty_strided(result.shape, strides).copy_(result)
        return result

    def record_operator(self, info: OpInfo, named: dict[str, Any], result: Any) -> None:
        """Add the node of an operator that has just run. One that only returns its operands, or views, needs none."""
        builder = self.builder
        results = list(result) if isinstance(result, list | tuple) else [result]
        if info.name == "aten.resize_":
            self._record_resize(named["self"])
            return
        if "out" in info.mutates:
            self._record_resize(named["out"])
        if info.is_view:
            self._track_view(tensors_in(named.values()), results)
            return
        if self.has_stand_ins:
            raise UnknownValueError("goes on after reading the value of a tensor")

        arguments = {name: builder.encode(value) for name, value in named.items()}
        # Results may share one new storage, so all are tested before any is allocated.
        are_new = [isinstance(item, torch.Tensor) and not builder.knows_storage(item) for item in results]
        outputs = tuple(
            builder.allocate(item) if is_new else None for item, is_new in zip(results, are_new, strict=True)
        )
        python_numbers = [item for item in results if isinstance(item, bool | int | float | complex)]
        mutates = _mutated_arguments(info, named)
        if not (any(are_new) or mutates or python_numbers or result is None):
            return

        is_assertion = result is None and not mutates
        self.add_node(
            info.name,
            arguments,
            outputs,
            overload=info.overload,
            mutates=mutates,
            traits=("executor",) if is_assertion else _traits(info, named),
            result=repr(python_numbers) if python_numbers else None,
            declared=declared_for(info, named),
            frozen=self._frozen_operands(named),
        )
        if python_numbers:
            self._has_read_values = True
        if self._shared_with_numpy:  # An array that Python already holds now shows the new values.
            for shared, _ in self._shared_among(named[name] for name in mutates):
                self.add_guard(shared, shares_memory=True)

    def record_literal(self, tensor: torch.Tensor) -> None:
        """Record the result of `torch.tensor(...)` as a copy of a constant, since the model may go on to update it."""
        if not self.watching:
            constant = self.builder.view(tensor.clone())
        elif self._has_read_values and self.locations.boundary is not None and not self.builder.knows_storage(tensor):
            constant = self.builder.allocate(tensor, "constant")
        else:
            self.builder.view(tensor)
            return
        self.add_node("aten.clone", {"self": constant}, (self.builder.allocate(tensor),))

    def add_guard(self, tensor: torch.Tensor, *, shares_memory: bool = False) -> None:
        """Record that Python has read a tensor's values, so that the graph holds only while they stay the same."""
        if self.watching:
            self._add_unchecked_read(tensor)
            return
        if self.shapes is not None and self.shapes.is_unknown(tensor):
            raise UnknownValueError("reads the value of a tensor")
        view = self.builder.view(tensor)
        values = digest(tensor)
        self.add_node("neuronscope.digest", {"self": view}, result=repr([values]))
        if shares_memory:
            self._shared_with_numpy.setdefault(storage_key(tensor), {})[view] = (tensor, values)

    def add_text_read(self, tensor: torch.Tensor) -> None:
        """Record that Python has turned a tensor into text, which a shape-only run can do too."""
        if self.watching or self.shapes is not None:
            self._add_unchecked_read(tensor)
        else:
            self.text_reads.append(len(self.builder.nodes))
            self.add_guard(tensor)

    def stand_in_for(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Record a read of a tensor without values, and return zeros to be read, if this run allows that."""
        if self.shapes is None or not self.shapes.may_stand_in_for(tensor):
            return None
        self._add_unchecked_read(tensor)
        self.has_stand_ins = True
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def record_numpy_writes(self, arguments: Iterable[Any]) -> None:
        """Record what NumPy has written into the memory of these arguments, as a copy from a new tensor."""
        if not self._shared_with_numpy:
            return
        for tensor, known_values in self._shared_among(arguments):
            values = digest(tensor)
            if values != known_values:
                source = tensor.detach().clone()
                self.record_literal(source)
                view = self.builder.view(tensor)
                self.add_node("aten.copy_", {"self": view, "src": self.builder.view(source)}, mutates=("self",))
                self._shared_with_numpy[storage_key(tensor)][view] = (tensor, values)

    def _shared_among(self, arguments: Iterable[Any]) -> list[tuple[torch.Tensor, str]]:
        storages = dict.fromkeys(storage_key(tensor) for tensor in tensors_in(arguments))
        return [shared for storage in storages for shared in self._shared_with_numpy.get(storage, {}).values()]

    def _add_unchecked_read(self, tensor: torch.Tensor) -> None:
        """Record a read without its values. A tensor that the recording has not seen is the host's own."""
        try:
            view = self.builder.find(tensor)
        except (CaptureError, NotImplementedError):  # Sparse tensors, and those that torch.func wraps, are in no graph.
            return
        if view is not None:
            self._has_read_values = True
            self.add_node("neuronscope.digest", {"self": view}, traits=("executor",))

    def add_node(
        self, op: str, arguments: dict[str, Any], outputs: tuple[View | None, ...] = (), **fields: Any
    ) -> None:
        """Add a node, at the current module path and source line."""
        if self.trains or self.watching:
            fields["checkpoint"] = self.checkpoints.current()
        if self.watching and not torch.is_grad_enabled() and self.locations.boundary is None:
            self.clips_gradients = self.clips_gradients or in_gradient_clipping()
        node = Node(op, arguments, outputs, module=self.locations.module, source=self.locations.source, **fields)
        self.builder.nodes.append(node)

    def _record_resize(self, tensor: Any) -> None:
        """Give a new buffer to a tensor that has outgrown its own."""
        if isinstance(tensor, torch.Tensor) and self.builder.find(tensor) is None:
            view = self.builder.allocate(tensor)
            self.add_node("aten.empty", {"size": view.shape}, (view,), overload="memory_format")

    def _track_view(self, operands: list[torch.Tensor], results: list[Any]) -> None:
        """Make sure that the whole source of a view has a buffer. A view of a detached tensor is detached too."""
        for tensor in operands:
            if isinstance(tensor, torch.nn.Parameter) or not self.builder.knows_storage(tensor):
                self.builder.view(tensor)
        if _detached and any(tensor in _detached for tensor in operands):
            for tensor in tensors_in(results):
                self.stop_gradient(tensor)

    def _frozen_operands(self, named: dict[str, Any]) -> tuple[int, ...]:
        """Return the positions of the operands that get no gradient."""
        if not (self.trains or self.watching):
            return ()
        operands = tensors_in(named.values())
        if not torch.is_grad_enabled() and not in_autograd_function():
            return tuple(range(len(operands)))
        if not _detached:
            return ()
        return tuple(position for position, tensor in enumerate(operands) if tensor in _detached)


def unchecked_read(node: Node) -> Node:
    """Return a read of a node's arguments, at the node's place in the model, that holds whatever their values are."""
    return Node("neuronscope.digest", node.arguments, module=node.module, source=node.source, traits=("executor",))


def _traits(info: OpInfo, named: dict[str, Any]) -> tuple[Trait, ...]:
    return tuple(trait for tag, trait in _TRAIT_OF_TAG.items() if tag in info.tags and _tag_applies(tag, info, named))


def _tag_applies(tag: str, info: OpInfo, named: dict[str, Any]) -> bool:
    """Return whether an operator's tag holds for this call. Attention, for example, is random only with dropout."""
    if tag == "nondeterministic_seeded" and ("dropout_p" in info.argument_names or "dropout" in named):
        return bool(named.get("dropout_p") or (named.get("dropout") and named.get("train")))
    if tag == "pointwise":
        return info.name != "aten.equal"  # It has this tag, but returns one bool.
    if tag == "dynamic_output_shape" and info.name in ("aten.one_hot", "aten.repeat_interleave"):
        return named.get("num_classes", -1) == -1 and named.get("output_size") is None
    if tag == "dynamic_output_shape" and info.name == "aten.index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(named["indices"]))
    return True


def _mutated_arguments(info: OpInfo, named: dict[str, Any]) -> tuple[str, ...]:
    """Return the names of the arguments whose values this call changes."""
    if info.is_view:
        return ()
    # The schemas of the norms do not say that they update their running statistics.
    if named.get("running_mean") is not None and (named.get("training") or named.get("use_input_stats")):
        return "running_mean", "running_var"
    return tuple(name for name in info.mutates if named.get(name) is not None)
