"""Execute a graph that was captured for one microbatch on a whole batch."""

from collections.abc import Callable, Sequence

import torch

from neuronscope.runtime.executor.memory import Tensors
from neuronscope.runtime.ir.graph import PERSISTENT_KINDS, Graph, View
from neuronscope.traces.errors import InputError


def run_in_microbatches(graph: Graph, run: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
    """Call `run` on each microbatch of `inputs`, and join the outputs."""
    if graph.microbatches == 1:
        return run(inputs)
    results = [run(_microbatch(graph, inputs, number)) for number in range(graph.microbatches)]
    parts_by_output = zip(*results, strict=True)
    return [_joined(graph, view, parts) for view, parts in zip(graph.outputs, parts_by_output, strict=True)]


def _microbatch(graph: Graph, inputs: Tensors, number: int) -> Tensors:
    is_last = number == graph.microbatches - 1
    parts = []
    for index, tensor in enumerate(inputs):
        if index in graph.batched_inputs:
            parts.append(tensor.chunk(graph.microbatches)[number])
        else:
            # What all microbatches share, such as a cache's position, is updated only by the last.
            parts.append(tensor if is_last else tensor.clone())
    return parts


def _joined(graph: Graph, view: View, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    microbatch_size = graph.inputs[graph.batched_inputs[0]].shape[0]
    if view.shape[:1] == (microbatch_size,):
        return torch.cat(tuple(parts))
    if graph.buffers[view.buffer].kind in PERSISTENT_KINDS:
        return parts[-1]
    raise InputError(
        f"The output {view} of {graph.name} has no leading batch axis, so the results of its microbatches "
        "cannot be joined. Use one microbatch, or --shape-only."
    )
