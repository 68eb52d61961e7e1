"""Join the recordings that led to a loss into the forward graph of one training step.

In a watched training loop the model, the criterion and the code between them are each recorded on their own. Only
the backward pass shows that they belong together. They are found through autograd's graph, and their buffers are
matched by the memory that they occupied.
"""

from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.training.update import OPTIMIZER_STATES
from neuronscope.runtime.frontends.pytorch.builder import GraphBuilder
from neuronscope.runtime.frontends.pytorch.function_mode import RECORDING_KEY
from neuronscope.runtime.frontends.pytorch.recording import Recording
from neuronscope.runtime.ir.graph import Buffer, Graph, Node, View
from neuronscope.runtime.ops import model_flops
from neuronscope.traces.settings.dtypes import SIZE_BYTES


class Forward(NamedTuple):
    """The forward pass of a training step."""

    graph: Graph
    weights: dict[int, object]
    """Each trainable buffer maps to its storage key, which shows what optimizer updates it."""


def recordings_behind(losses: list[torch.Tensor], *, retains_graph: bool) -> list[Recording]:
    """Return the recordings that the losses were computed in, in the order in which they ran.

    Unless autograd's graph is retained for another backward pass, its nodes let go of their recordings.
    """
    waiting: list[Any] = [loss.grad_fn for loss in losses if loss.grad_fn]
    seen = set(waiting)
    found: set[Recording] = set()
    while waiting:
        node = waiting.pop()
        recording = node.metadata.get(RECORDING_KEY)
        if recording is not None:
            found.add(recording)
            if not retains_graph:
                del node.metadata[RECORDING_KEY]
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    companions = {companion for recording in found for companion in recording.companions}
    return sorted(found | companions, key=lambda recording: recording.number)


class _JoinedGraph:
    """The nodes of several recordings, over one list of buffers in which shared memory appears once."""

    def __init__(self, losses: list[torch.Tensor]) -> None:
        self.buffers: list[Buffer] = []
        self.storages: list[object] = []
        """Each buffer lies in the storage with this key."""
        self.nodes: list[Node] = []
        self.loss_views: dict[int, View] = {}
        """Each loss that has been found is keyed by its position among the losses."""
        self._losses = losses
        self._newest_in_storage: dict[object, tuple[int, int]] = {}
        """Each storage key maps to its newest buffer, and to the byte at which that starts."""

    def add(self, builder: GraphBuilder) -> None:
        places = [self._place(builder, index) for index in range(len(builder.buffers))]

        def move(view: View) -> View:
            buffer, offset = places[view.buffer]
            return replace(view, buffer=buffer, offset=view.offset + offset)

        self.nodes += [node.with_views(move) for node in builder.nodes if not node.is_executor_only]
        found = {}
        for position, loss in enumerate(self._losses):
            view = builder.find(loss)
            if view is not None:
                found[position] = move(view)
        self.loss_views = found | self.loss_views  # The earliest recording that has a loss is the one that made it.

    def _place(self, builder: GraphBuilder, index: int) -> tuple[int, int]:
        """Return the joined buffer that holds one of a builder's buffers, and the offset there in elements."""
        buffer = builder.buffers[index]
        storage, start_byte = builder.addresses[index]
        if storage in self._newest_in_storage:
            # A later recording may see only a part of what an earlier one made.
            known, known_start_byte = self._newest_in_storage[storage]
            offset = (start_byte - known_start_byte) // SIZE_BYTES[buffer.dtype]
            if 0 <= offset <= self.buffers[known].elements - buffer.elements:
                return known, offset
        added = len(self.buffers)
        self.buffers.append(replace(buffer, is_trainable=index in builder.trainable))
        self.storages.append(storage)
        self._newest_in_storage[storage] = (added, start_byte)
        return added, 0


def join_recordings(recordings: list[Recording], losses: list[torch.Tensor]) -> Forward | None:
    """Return the forward pass that computed the losses, or None if any of it was not recorded."""
    if any(recording.failure for recording in recordings):
        return None
    joined = _JoinedGraph(losses)
    for recording in recordings:
        joined.add(recording.builder)
    graphs = [recording.graph for recording in recordings if recording.graph]
    if len(joined.loss_views) < len(losses) or not graphs:
        return None

    largest = max(graphs, key=model_flops)
    graph = Graph(
        name=largest.name,
        buffers=tuple(joined.buffers),
        nodes=tuple(node for node in joined.nodes if not _is_optimizer_write(node)),
        inputs=(),
        outputs=tuple(joined.loss_views.values()),
        workload=replace(largest.workload, phase="train"),
    )
    graph = graph.noting(*recordings[0].checkpoints.notes_on({node.checkpoint for node in graph.nodes}))
    graph, old_numbers = _drop_unused_buffers(drop_dead_code(graph))
    weights = {new: joined.storages[old] for new, old in enumerate(old_numbers) if graph.buffers[new].is_trainable}
    return Forward(graph, weights)


def _is_optimizer_write(node: Node) -> bool:
    """Return whether a node writes in place with gradients off.

    An optimizer's writes outlive a call, as a norm's do, so neither is dead code. Only the norm's belong to the
    forward pass.
    """
    return bool(node.frozen and node.mutates) and len(node.frozen) == len(node.operands)


def _drop_unused_buffers(graph: Graph) -> tuple[Graph, list[int]]:
    """Keep the parameters and the buffers in use. Return the graph, and the earlier number of each of its buffers.

    The code between calls also prepares the next batch and logs the last one, which leaves stray buffers. The rest are
    numbered in the order of their first use, so that steps that do the same work get the same graph.
    """
    used = [view.buffer for node in graph.nodes for view in (*node.operands, *node.written)]
    parameters = [index for index, buffer in enumerate(graph.buffers) if buffer.is_parameter]
    old_numbers = list(dict.fromkeys(used + parameters))
    new_numbers = {old: new for new, old in enumerate(old_numbers)}

    def move(view: View) -> View:
        return replace(view, buffer=new_numbers[view.buffer])

    renumbered = replace(
        graph,
        buffers=tuple(graph.buffers[old] for old in old_numbers),
        nodes=tuple(node.with_views(move) for node in graph.nodes),
        outputs=tuple(move(view) for view in graph.outputs),
    )
    return renumbered, old_numbers


def optimizer_name(optimizer: torch.optim.Optimizer) -> str:
    """Return the modelled optimizer that comes closest to keeping as much state for each weight, without more."""
    state_count = 0
    if optimizer.state:
        weight = max(optimizer.state, key=lambda tensor: tensor.numel())
        tensors = [item for item in optimizer.state[weight].values() if isinstance(item, torch.Tensor)]
        state_count = len([tensor for tensor in tensors if tensor.shape == weight.shape])
    candidates = [name for name, count in OPTIMIZER_STATES.items() if count <= state_count]
    return max(candidates, key=lambda name: OPTIMIZER_STATES[name])
