"""`--zero 3`: each replica stores its own share of a weight, and gathers a layer's weights just before it uses them."""

from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.compiler.training.layers import layer_of
from neuronscope.runtime.ir.graph import (
    FIXED_KINDS,
    Argument,
    Buffer,
    Graph,
    Node,
    View,
    dense_strides,
    flat_view,
    mutated_buffers,
    new_view,
    origin_of,
)
from neuronscope.runtime.ops.work import ceil_div


class ShardedWeights(NamedTuple):
    graph: Graph
    shares: dict[int, View]
    """This maps each sharded weight to the buffer in which the first replica stores its share."""


def own_share(whole: View, replicas: int) -> View:
    """Return the first replica's share of a vector. It is the largest, so its core is the one that is emulated."""
    shape = (ceil_div(whole.elements, replicas),)
    return replace(whole, shape=shape, strides=dense_strides(shape))


def other_shares(whole: View, replicas: int) -> View:
    """Return the rest of a vector, which only the executor works on."""
    first = own_share(whole, replicas).elements
    shape = (whole.elements - first,)
    return replace(whole, shape=shape, strides=dense_strides(shape), offset=first)


def shard_weights(graph: Graph, replicas: int) -> ShardedWeights:
    """Shard the weights of a differentiated graph. Vectors, such as biases, are too small to gain, and stay whole."""
    buffers = list(graph.buffers)
    prelude = list(graph.prelude)
    shares = {}
    for weight in _matrices(graph):
        share = own_share(flat_view(buffers, weight), replicas)
        origin = origin_of(buffers, weight)
        buffers.append(Buffer("constant", share.elements, share.dtype, buffers[weight].name, origin))
        shares[weight] = replace(share, buffer=len(buffers) - 1)
        prelude.append(Node("aten.clone", {"self": share}, (shares[weight],)))

    nodes: list[Node] = []
    for _, in_pass in groupby(graph.nodes, key=lambda node: (node.stage, "backward" in node.traits)):
        previous_start = len(nodes)
        for _, in_layer in groupby(in_pass, key=lambda node: layer_of(node.module)):
            layer = list(in_layer)
            read = dict.fromkeys(view.buffer for node in layer for view in node.operands if view.buffer in shares)
            if read:
                # The weights arrive while the layer before this one computes.
                gather = _gather(layer[0], {weight: shares[weight] for weight in read}, buffers)
                nodes.insert(previous_start, gather)
                previous_start = len(nodes)
                gathered = {weight: view.buffer for weight, view in zip(read, gather.written, strict=True)}
                layer = [node.with_buffers(gathered) for node in layer]
            nodes += layer
    return ShardedWeights(replace(graph, buffers=tuple(buffers), prelude=tuple(prelude), nodes=tuple(nodes)), shares)


def _matrices(graph: Graph) -> list[int]:
    """Return the weights that some node reads as more than a vector, and that none writes."""
    mutated = mutated_buffers(graph.nodes)
    found: dict[int, None] = {}
    for node in graph.nodes:
        for view in node.operands:
            buffer = graph.buffers[view.buffer]
            is_weight = buffer.kind in FIXED_KINDS and origin_of(graph.buffers, view.buffer) is not None
            if is_weight and not buffer.stored_as and sum(stride > 0 for stride in view.strides) > 1:
                found[view.buffer] = None
    return [weight for weight in found if weight not in mutated]


def _gather(reader: Node, shares: dict[int, View], buffers: list[Buffer]) -> Node:
    wholes = tuple(flat_view(buffers, weight) for weight in shares)
    outputs = tuple(new_view(buffers, whole.shape, whole.dtype, name=buffers[whole.buffer].name) for whole in wholes)
    arguments: dict[str, Argument] = {"tensors": tuple(shares.values()), "elsewhere": wholes}
    return Node(
        "neuronscope.gather_weights",
        arguments,
        outputs,
        module=layer_of(reader.module) or reader.module,
        traits=("backward",) if "backward" in reader.traits else (),
        stage=reader.stage,
    )
