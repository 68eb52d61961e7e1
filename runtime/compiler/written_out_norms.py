"""Find batch norms that a model writes as `(x - mean) * scale + offset`, as Keras, Flax and frozen backbones do."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.ir.graph import FIXED_KINDS, Argument, Graph, Node, View, dense_strides, plain_name
from neuronscope.runtime.ops import operator_of
from neuronscope.traces.settings.dtypes import FLOATS

_STEPS = {"aten.add": "+", "aten.sub": "-", "aten.mul": "*", "aten.to_copy": "c"}
_NORM = re.compile(r"(?P<layer_bias>\+)?(c)?(?P<running_mean>-)?(?P<weight>\*)(?P<bias>\+)(?(2)c)")
"""These are the steps after a layer, each named for the vector that it applies. The norm may cast to FP32 and back."""
_MOST_STEPS = 6


class WrittenOutNorm(NamedTuple):
    positions: list[int]
    """The layer is at the first position among the graph's nodes, and the norm's steps are at the others."""
    layer: Node
    """This is the layer as a convolution or a linear layer, with any bias that was added after it."""
    norm: Node
    """This is the norm as `aten.batch_norm`. It lacks a variance, which its weight already includes."""


class _Step(NamedTuple):
    position: int
    sign: str
    vector: View | None


def written_out_norms(graph: Graph) -> Iterator[WrittenOutNorm]:
    readers: dict[int, list[int]] = defaultdict(list)
    for position, node in enumerate(graph.nodes):
        for view in node.operands:
            readers[view.buffer].append(position)
    for view in graph.outputs:
        readers[view.buffer].append(len(graph.nodes))

    for position, node in enumerate(graph.nodes):
        layer = _as_layer(node)
        if layer is None:
            continue
        steps = _steps_after(layer, position, graph, readers)
        match = _NORM.match("".join(step.sign for step in steps))
        if match is None or (match["layer_bias"] and layer.get("bias")):
            continue
        steps = steps[: match.end()]
        last = graph.nodes[steps[-1].position]
        if last.output.dtype != layer.output.dtype:
            continue
        vectors: dict[str, Argument] = {
            name: steps[match.start(name)].vector for name, sign in match.groupdict().items() if sign
        }
        if "layer_bias" in vectors:
            layer = replace(layer, arguments=layer.arguments | {"bias": vectors.pop("layer_bias")})
        result = replace(layer.output, buffer=last.output.buffer)
        arguments: dict[str, Argument] = vectors | {"input": layer.output, "eps": 0.0}
        norm = Node("aten.batch_norm", arguments, (result,), module=last.module, source=last.source)
        yield WrittenOutNorm([position, *(step.position for step in steps)], layer, norm)


def _as_layer(node: Node) -> Node | None:
    """Return the node in a form that takes a bias, and whose weight has its channels first."""
    entry = operator_of(node)
    if entry.absorbs_norm:
        return node if entry.takes_weight or entry.absorbs_norm(node) else None
    if not entry.takes_weight or node.arguments.keys() != set(entry.factors) or entry.routes_to_experts:
        return None
    source, weight = (node[name] for name in entry.factors)
    if len(weight.shape) != 2:
        return None
    arguments = {"input": source, "weight": weight.permuted((1, 0))}
    return replace(node, op="aten.linear", overload="default", arguments=arguments)


def _steps_after(layer: Node, position: int, graph: Graph, readers: dict[int, list[int]]) -> list[_Step]:
    """Return the steps that apply a fixed number to each channel of a layer's result, unseen by any other node."""
    steps: list[_Step] = []
    buffer = layer.output.buffer
    while len(steps) < _MOST_STEPS:
        later = [reader for reader in readers[buffer] if reader > position]
        if not later or later[0] == len(graph.nodes):
            break
        position = later[0]
        node = graph.nodes[position]
        sign = _STEPS.get(plain_name(node.op))
        if sign is None or (len(later) > 1 and not node.mutates):
            break
        vector = None if sign == "c" else _channel_vector(node, layer, graph)
        if not _maps_all_of(node, buffer, graph) or (vector is None and sign != "c"):
            break
        steps.append(_Step(position, sign, vector))
        buffer = node.output.buffer
    return steps


def _maps_all_of(step: Node, buffer: int, graph: Graph) -> bool:
    """Whether a step's result has one float for each of a buffer's, in the same order."""
    source, result = step["self"], step.output
    if source != replace(result, buffer=buffer, dtype=graph.buffers[buffer].dtype) or result.dtype not in FLOATS:
        return False
    is_dense = source.strides == dense_strides(source.shape, source.strides)
    return is_dense and result.elements == graph.buffers[buffer].elements


def _channel_vector(step: Node, layer: Node, graph: Graph) -> View | None:
    """Return a step's other operand as a vector, if it has a fixed number for each of the layer's channels."""
    if len(step.operands) != 2 or step.get("alpha", 1) != 1 or len(layer["weight"].shape) < 2:
        return None
    other: View = step["other"]
    if graph.buffers[other.buffer].kind not in FIXED_KINDS:
        return None
    axis = -1 if operator_of(layer).takes_weight else 1
    channels, stride = layer.output.shape[axis], layer.output.strides[axis]
    # The step may see the layer's result in another shape or order, so the channels are told by their stride.
    varying = [at for at in range(-len(other.shape), 0) if other.strides[at]]
    if [(step.output.shape[at], step.output.strides[at]) for at in varying] != [(channels, stride)]:
        return None
    return replace(other, shape=(channels,), strides=(other.strides[varying[0]],))
