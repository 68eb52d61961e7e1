"""`--pp` in training: give each stage a run of whole layers, and have the stages send each other what they need.

As in published recipes, the layers are divided evenly. What comes before them joins the first stage, and the head and
the loss join the last. A backward node runs on the stage of its forward node.
"""

from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.compiler.fuse import Kernel
from neuronscope.runtime.compiler.partition import send_kernel
from neuronscope.runtime.compiler.training.layers import layer_of
from neuronscope.runtime.ir.graph import FIXED_KINDS, Graph, Node, View, flat_view, origin_of
from neuronscope.runtime.ops import work_of
from neuronscope.traces.errors import InputError


class Staged(NamedTuple):
    graph: Graph
    tied: list[list[int]]
    """Each list has the copies of one weight that several stages use, such as an embedding and its head."""


class Passes(NamedTuple):
    """The kernels of one stage."""

    forward: list[Kernel]
    backward: list[Kernel]
    update: list[Kernel]


def assign_stages(graph: Graph, stages: int) -> Staged:
    """Set the `stage` of each node of a forward graph."""
    if stages == 1:
        return Staged(graph, [])
    starts, flops = _layers(graph)
    if len(starts) < stages:
        raise InputError(
            f"{graph.name} has {len(starts)} numbered layers with matmuls, too few for --pp {stages}. Use fewer "
            "stages, or keep the layers in a ModuleList or a Sequential."
        )
    boundaries = {starts[layer] for layer in _first_layers(flops, stages)}
    nodes = []
    stage = 0
    for position, node in enumerate(graph.nodes):
        if position in boundaries:
            stage += 1
        nodes.append(replace(node, stage=stage))
    return _untie(replace(graph, nodes=tuple(nodes)))


def _layers(graph: Graph) -> tuple[list[int], list[int]]:
    """Return the position of the first node of each layer that has matmuls, and the layer's FLOPs."""
    starts: dict[str, int] = {}
    flops: dict[str, int] = defaultdict(int)
    for position, node in enumerate(graph.nodes):
        if layer := layer_of(node.module):
            starts.setdefault(layer, position)
            flops[layer] += work_of(node).model_flops
    layers = [layer for layer in starts if flops[layer]]
    return [starts[layer] for layer in layers], [flops[layer] for layer in layers]


def _first_layers(flops: list[int], stages: int) -> list[int]:
    """Return the first layer of each stage after the first, so that the stages' FLOPs are as equal as can be."""
    before = list(accumulate(flops, initial=0))
    firsts = [0]
    for stage in range(1, stages):
        candidates = range(firsts[-1] + 1, len(flops) - (stages - stage) + 1)
        misses = {layer: abs(before[layer] * stages - before[-1] * stage) for layer in candidates}
        firsts.append(min(misses, key=misses.__getitem__))
    return firsts[1:]


def _untie(graph: Graph) -> Staged:
    """Give each later stage that uses a trained weight a copy of its own."""
    buffers = list(graph.buffers)
    prelude = list(graph.prelude)
    copies: dict[int, dict[int, int]] = defaultdict(dict)
    nodes = []
    for node in graph.nodes:
        renamed = {}
        for view in node.operands:
            weight = buffers[view.buffer]
            if not weight.is_trainable or weight.kind not in FIXED_KINDS:
                continue
            by_stage = copies[view.buffer]
            if by_stage and node.stage not in by_stage:
                buffers.append(replace(weight, kind="constant", origin=origin_of(buffers, view.buffer)))
                by_stage[node.stage] = len(buffers) - 1
                copy = flat_view(buffers, len(buffers) - 1)
                prelude.append(Node("aten.clone", {"self": flat_view(buffers, view.buffer)}, (copy,)))
            if by_stage.setdefault(node.stage, view.buffer) != view.buffer:
                renamed[view.buffer] = by_stage[node.stage]
        nodes.append(node.with_buffers(renamed))
    tied = [list(by_stage.values()) for by_stage in copies.values() if len(by_stage) > 1]
    return Staged(replace(graph, buffers=tuple(buffers), prelude=tuple(prelude), nodes=tuple(nodes)), tied)


def divide_kernels(graph: Graph, kernels: list[Kernel], stages: int) -> list[Passes]:
    """Sort a step's kernels by stage and pass. A pass ends by sending what the next stage's pass needs."""
    divided = [Passes([], [], []) for _ in range(stages)]
    sends: list[tuple[list[Kernel], int]] = []
    holders: dict[int, set[int]] = {}
    """This maps an activation to the stages that have its latest value."""
    for kernel in kernels:
        first = kernel[0].node
        _pass_of(first, divided[first.stage]).append(kernel)
        for counted in kernel:
            for read in counted.reads:
                for sender in _senders(read.view, first.stage, holders):
                    passes = divided[sender]
                    sends.append((passes.forward if sender < first.stage else passes.backward, read.view.buffer))
            for write in counted.writes:
                if graph.buffers[write.view.buffer].kind == "activation":
                    holders[write.view.buffer] = {first.stage}
    for own_kernels, buffer in sends:
        if own_kernels:
            own_kernels.append(send_kernel(graph, buffer, own_kernels[-1][-1].node))
    return divided


def _pass_of(node: Node, passes: Passes) -> list[Kernel]:
    if "optimizer" in node.traits:
        return passes.update
    return passes.backward if "backward" in node.traits else passes.forward


def _senders(view: View, reader: int, holders: dict[int, set[int]]) -> range:
    """Return the stages that must pass a buffer on for it to reach `reader`, and note that it has."""
    stages = holders.get(view.buffer)
    if stages is None or reader in stages:
        return range(0)
    nearest = min(stages, key=lambda stage: abs(stage - reader))
    senders = range(nearest, reader, 1 if nearest < reader else -1)
    stages.update(senders, [reader])
    return senders
