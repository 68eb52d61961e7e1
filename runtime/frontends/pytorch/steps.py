"""Join the recordings that led to a loss, such as a model's, a criterion's and the code's between them."""

from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.training.update import STATES
from neuronscope.runtime.frontends.pytorch.python_calls import RECORDING_KEY
from neuronscope.runtime.frontends.pytorch.recording import Recording
from neuronscope.runtime.ir.graph import Buffer, Graph, Node, View
from neuronscope.runtime.ops import model_flops
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.dtypes import SIZE_BYTES


def recordings_behind(losses: list[torch.Tensor], *, retain: bool) -> list[Recording]:
    waiting: list[Any] = [loss.grad_fn for loss in losses if loss.grad_fn]
    seen, found = set(waiting), set()
    while waiting:
        node = waiting.pop()
        found.add((node.metadata.get if retain else node.metadata.pop)(RECORDING_KEY, None))
        earlier = {item for item, _ in node.next_functions if item is not None} - seen
        seen |= earlier
        waiting += earlier
    found -= {None}
    return sorted(found.union(*(recording.companions for recording in found)), key=lambda recording: recording.number)


class Forward(NamedTuple):
    graph: Graph
    weights: dict[int, object]
    """The storage of each trainable buffer, by which an optimizer's own are told."""


def joined(recordings: list[Recording], losses: list[torch.Tensor]) -> Forward | None:
    """The forward graph of a training step. None if a loss was not recorded."""
    buffers: list[Buffer] = []
    nodes: list[Node] = []
    numbers: dict[object, tuple[int, int | None]] = {}
    outputs: dict[int, View] = {}
    storages: list[object] = []
    for recording in recordings:
        builder, moved = recording.builder, []
        for index, (address, buffer) in enumerate(zip(builder.addresses, builder.buffers, strict=True)):
            # A later recording may see only a part of what an earlier one made.
            start_byte, number = numbers.get(address[0], (0, None))
            offset = (address[1] - start_byte) // SIZE_BYTES[buffer.dtype]
            if number is None or not 0 <= offset <= buffers[number].elements - buffer.elements:
                number, offset = len(buffers), 0
                numbers[address[0]] = address[1], number
                storages.append(address[0])
                buffers.append(replace(buffer, is_trainable=index in builder.trainable))
            moved.append((number, offset))

        def move(view: View, moved: list[tuple[int, int]] = moved) -> View:
            return replace(view, buffer=moved[view.buffer][0], offset=view.offset + moved[view.buffer][1])

        nodes += [node.with_views(move) for node in builder.nodes if not node.is_executor_only]
        outputs = {at: move(view) for at, loss in enumerate(losses) if (view := builder.find(loss))} | outputs
    graphs = [recording.graph for recording in recordings if recording.graph]
    if len(outputs) < len(losses) or not graphs:
        return None
    main = max(graphs, key=model_flops)
    # An optimizer's writes, and a norm's, outlive a call. Only the latter belong to the forward pass.
    nodes = [node for node in nodes if not (node.frozen and node.mutates and len(node.frozen) == len(node.operands))]
    graph = Graph(
        main.name,
        tuple(buffers),
        tuple(nodes),
        (),
        tuple(outputs.values()),
        workload=replace(main.workload, phase="train"),
    )
    if any(recording.is_checkpointed for recording in recordings):
        graph = graph.noting(
            Note.warning("checkpointing is not modelled, so the time is too low, and the memory too high.")
        )
    graph, kept = _without_unused(drop_dead_code(graph))
    return Forward(graph, {at: storages[old] for at, old in enumerate(kept) if graph.buffers[at].is_trainable})


def _without_unused(graph: Graph) -> tuple[Graph, list[int]]:
    """The code between calls also prepares the next batch, and logs the last one. Like steps get like numbers."""
    used = [view.buffer for node in graph.nodes for view in (*node.operands, *node.written)]
    kept = dict.fromkeys([*used, *(at for at, buffer in enumerate(graph.buffers) if buffer.kind == "parameter")])
    numbers = {old: new for new, old in enumerate(kept)}

    def move(view: View) -> View:
        return replace(view, buffer=numbers[view.buffer])

    nodes = tuple(node.with_views(move) for node in graph.nodes)
    return replace(
        graph, buffers=tuple(graph.buffers[at] for at in kept), nodes=nodes, outputs=tuple(map(move, graph.outputs))
    ), list(kept)


def optimizer_name(optimizer: torch.optim.Optimizer) -> str:
    """The modelled optimizer that keeps as much state for each weight."""
    weight, state = max(optimizer.state.items(), key=lambda item: item[0].numel(), default=(torch.empty(0), {}))
    count = sum(isinstance(item, torch.Tensor) and item.shape == weight.shape for item in state.values())
    return max((name for name, states in STATES.items() if states <= count), key=STATES.__getitem__)
