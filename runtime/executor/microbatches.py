"""Run a graph that was captured for one microbatch on a whole batch."""

from collections.abc import Callable

import torch

from neuronscope.runtime.executor.memory import Tensors
from neuronscope.runtime.ir.graph import PERSISTENT_KINDS, Graph
from neuronscope.traces.errors import InputError


def run_in_microbatches(graph: Graph, run: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
    count = graph.microbatches
    if count == 1:
        return run(inputs)

    def part(index: int, number: int) -> torch.Tensor:
        if index in graph.batched_inputs:
            return inputs[index].chunk(count)[number]
        # What all microbatches share, such as a cache's position, is updated once.
        return inputs[index] if number == count - 1 else inputs[index].clone()

    results = [run([part(index, number) for index in range(len(inputs))]) for number in range(count)]
    size = graph.inputs[graph.batched_inputs[0]].shape[0]
    outputs = []
    for view, parts in zip(graph.outputs, zip(*results, strict=True), strict=True):
        if view.shape[:1] != (size,) and graph.buffers[view.buffer].kind not in PERSISTENT_KINDS:
            raise InputError(
                f"The output {view} of {graph.name} has no leading batch axis, so the results of its microbatches "
                "cannot be joined. Use one microbatch, or --shape-only."
            )
        outputs.append(torch.cat(parts) if view.shape[:1] == (size,) else parts[-1])
    return outputs
