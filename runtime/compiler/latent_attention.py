"""Attend to a compressed cache directly, where that takes fewer FLOPs than expanding it into keys and values.

With a cache C, keys C·Uᵀ and values C·Vᵀ, the scores are (Q·U)·Cᵀ and the result is (P·C)·Vᵀ. So the projections can be
applied to the few queries and their results, and not to every cached position (DeepSeek-V2, arXiv 2405.04434, 2.1.2).
A part of the key that all heads share, such as its rotary part, gives scores of its own, which are added as a bias.
"""

from typing import Any, NamedTuple

from msgspec.structs import replace

from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.compiler.shard.cut import resized
from neuronscope.runtime.ir.graph import (
    FIXED_KINDS,
    PERSISTENT_KINDS,
    Argument,
    Buffer,
    Graph,
    Node,
    Shape,
    Symbol,
    View,
    new_view,
)
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.matmul import addend_name

# Attention's operands have these four axes.
BATCH, HEADS, TOKENS, DEPTH = range(4)
_HEADS_FIRST = (HEADS, BATCH, TOKENS, DEPTH)


class _Expansion(NamedTuple):
    """Keys or values, as the product of a cache and a weight."""

    latent: View
    """Its shape is [batch, 1, positions, rank]."""
    weight: View
    """Its shape is [heads, depth, rank]."""
    layer: Node


class _Keys(NamedTuple):
    """The parts of a key, each with the place along the depth at which it starts."""

    expansion: _Expansion
    start: int
    shared: list[tuple[int, View]]


def absorb_projections(graph: Graph) -> Graph:
    """Rewrite each attention over an expanded cache, if that is cheaper. It is in decode, and not in a long prefill."""
    if graph.workload.phase == "train":
        return graph
    finder = _Finder(graph)
    buffers = list(graph.buffers)
    nodes: list[Node] = []
    for node in graph.nodes:
        found = finder.expansions_of(node)
        if found and _is_cheaper_absorbed(node, *found):
            nodes += _Absorbed(node, buffers).nodes_for(*found)
        else:
            nodes.append(node)
    if len(buffers) == len(graph.buffers):
        return graph
    return drop_dead_code(replace(graph, buffers=tuple(buffers), nodes=tuple(nodes)))


class _Finder:
    """Follows attention's keys and values back to the cache that they were expanded from."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._last_write = {view.buffer: at for at, node in enumerate(graph.nodes) for view in node.written}

    def expansions_of(self, node: Node) -> tuple[_Keys, _Expansion] | None:
        entry = operator_of(node)
        if entry.family != "attention" or entry.modifies_scores or "random" in node.traits or node.get("is_causal"):
            return None
        query, key, value = node["query"], node["key"], node["value"]
        if len(query.shape) != 4 or not query.shape[:TOKENS] == key.shape[:TOKENS] == value.shape[:TOKENS]:
            return None
        values = self._expansion(value)
        keys = values and self._keys(key)
        return (keys, values) if keys and values else None

    def _maker(self, view: View) -> Node | None:
        """Return the node that made a view's buffer, if neither that nor the node's operands change afterwards."""
        position = self._last_write.get(view.buffer)
        if position is None:
            return None
        node = self._graph.nodes[position]
        if node.mutates or any(self._last_write.get(operand.buffer, -1) > position for operand in node.operands):
            return None
        return node

    def _keys(self, key: View) -> _Keys | None:
        maker = self._maker(key)
        parts = (key,)
        if maker and maker.op == "aten.cat" and maker.output == key and maker.get("dim", 0) % 4 == DEPTH:
            parts = maker["tensors"]
        expanded, shared = [], []
        start = 0
        for part in parts:
            if len(part.shape) != 4 or part.dtype != key.dtype:
                return None
            if expansion := self._expansion(part):
                expanded.append((expansion, start))
            elif part.strides[HEADS] == 0:
                shared.append((start, resized(part, HEADS, 1)))
            else:
                return None
            start += part.shape[DEPTH]
        return _Keys(*expanded[0], shared) if len(expanded) == 1 else None

    def _expansion(self, view: View) -> _Expansion | None:
        """Describe a view as some columns, for each head, of a layer that is applied to a cache."""
        layer = self._maker(view)
        if layer is None:
            return None
        entry = operator_of(layer)
        if not entry.takes_weight or addend_name(layer) or layer.get("alpha", 1) != 1:
            return None
        cache, weight = (layer[name] for name in entry.factors)
        buffers = self._graph.buffers
        if buffers[cache.buffer].kind not in PERSISTENT_KINDS or buffers[weight.buffer].kind not in FIXED_KINDS:
            return None
        if len(weight.shape) != 2 or _rows(layer.output) != _rows(view.permuted(_HEADS_FIRST), first_axis=1):
            return None
        batch, heads, positions, depth = view.shape
        head_step, columns = view.strides[HEADS], layer.output.shape[-1]
        is_within_row = view.offset + (heads - 1) * head_step + depth <= columns
        if view.strides[DEPTH] != 1 or layer.output.strides[-1] != 1 or not is_within_row:
            return None

        row_strides = [stride for _, stride in _rows(cache)]
        batch_stride = row_strides[0] if batch > 1 else 0
        position_stride = row_strides[-1] if positions > 1 else 0
        rank = cache.shape[-1]
        latent = replace(
            cache, shape=(batch, 1, positions, rank), strides=(batch_stride, 0, position_stride, cache.strides[-1])
        )
        column_stride, inner_stride = weight.strides[entry.weight_axes.columns], weight.strides[entry.weight_axes.inner]
        by_head = replace(
            weight,
            shape=(heads, depth, rank),
            strides=(head_step * column_stride, column_stride, inner_stride),
            offset=weight.offset + view.offset * column_stride,
        )
        return _Expansion(latent, by_head, layer)


def _rows(view: View, first_axis: int = 0) -> list[tuple[int, int]]:
    """List the length and the stride of each axis before the last, leaving out those of length one."""
    axes = zip(view.shape[first_axis:-1], view.strides[first_axis:-1], strict=True)
    return [(length, stride) for length, stride in axes if length != 1]


def _is_cheaper_absorbed(node: Node, keys: _Keys, values: _Expansion) -> bool:
    """Compare the multiply-adds of one head of one sample. The shared parts of the key cost the same either way."""
    queries, positions = node["query"].shape[TOKENS], node["key"].shape[TOKENS]
    expanded = absorbed = 0
    for expansion in (keys.expansion, values):
        _, depth, rank = expansion.weight.shape
        expanded += positions * rank * depth + queries * positions * depth
        absorbed += queries * rank * depth + queries * positions * rank
    return absorbed < expanded


def _merged(view: View, axis: int) -> View | None:
    """View an axis and the next as one, or return None if their strides do not allow that."""
    (outer, inner), (outer_stride, inner_stride) = view.shape[axis : axis + 2], view.strides[axis : axis + 2]
    if outer > 1 and inner > 1 and outer_stride != inner * inner_stride:
        return None
    shape = (*view.shape[:axis], outer * inner, *view.shape[axis + 2 :])
    strides = (*view.strides[:axis], inner_stride if inner > 1 else outer_stride, *view.strides[axis + 2 :])
    return replace(view, shape=shape, strides=strides)


def _split(view: View, axis: int, outer: int) -> View:
    """View an axis as two, of which the first has the length `outer`."""
    inner, stride = view.shape[axis] // outer, view.strides[axis]
    shape = (*view.shape[:axis], outer, inner, *view.shape[axis + 1 :])
    pair = (stride * inner if outer > 1 else 0, stride if inner > 1 else 0)
    return replace(view, shape=shape, strides=(*view.strides[:axis], *pair, *view.strides[axis + 1 :]))


class _Absorbed:
    """Builds the nodes that replace one attention."""

    def __init__(self, attention: Node, buffers: list[Buffer]) -> None:
        self._attention = attention
        self._buffers = buffers
        self._nodes: list[Node] = []

    def nodes_for(self, keys: _Keys, values: _Expansion) -> list[Node]:
        attention = self._attention
        query = attention["query"]
        scale = attention.get("scale", query.shape[DEPTH] ** -0.5)
        own_part = resized(query, DEPTH, keys.expansion.weight.shape[1], keys.start)
        arguments: dict[str, Argument] = {
            "query": self._for_each_head(own_part, keys.expansion.weight, keys.expansion.layer),
            "key": keys.expansion.latent,
            "value": values.latent,
            "attn_mask": self._bias(keys.shared, scale),
            "scale": scale,
            "enable_gqa": True,
        }
        shape = (*query.shape[:DEPTH], values.latent.shape[DEPTH])
        mixed = self._add("aten.scaled_dot_product_attention", arguments, shape)
        result = self._for_each_head(mixed, values.weight.permuted((0, 2, 1)), values.layer)
        copy = Node("aten.clone", {"self": result}, (attention.output,))
        return [*self._nodes, replace(copy, module=attention.module, source=attention.source)]

    def _for_each_head(self, view: View, weight: View, layer: Node) -> View:
        """Multiply each head by its own matrix. All samples and tokens are rows of one matmul, so it is loaded once."""
        rows = self._as_rows(view.permuted(_HEADS_FIRST))
        shape = (*rows.shape[:-1], weight.shape[-1])
        product = self._add("aten.matmul", {"self": rows, "other": weight}, shape, owner=layer)
        return _split(product, 1, view.shape[BATCH]).permuted(_HEADS_FIRST)

    def _bias(self, shared: list[tuple[int, View]], scale: float) -> View | None:
        """Return attention's mask, with the scores of the key's shared parts added."""
        query = self._attention["query"]
        bias: View | None = self._attention.get("attn_mask")
        for start, part in shared:
            rows = self._as_rows(resized(query, DEPTH, part.shape[DEPTH], start))
            rows = self._add_pointwise("aten.mul", "Scalar", {"self": rows, "other": scale})
            columns = _merged(part, BATCH)
            assert columns is not None  # It has one head.
            arguments: dict[str, Argument] = {"self": rows, "other": columns.permuted((0, 2, 1))}
            product = self._add("aten.matmul", arguments, (*rows.shape[:-1], part.shape[TOKENS]))
            scores = _split(product, 1, query.shape[HEADS])
            if bias is None:
                bias = scores
            elif bias.dtype == "bool":
                masking = {"condition": bias, "self": scores, "other": Symbol("float", "-inf")}
                bias = self._add_pointwise("aten.where", "ScalarOther", masking)
            else:
                bias = self._add_pointwise("aten.add", "Tensor", {"self": scores, "other": bias})
        return bias

    def _as_rows(self, view: View) -> View:
        """Merge the two middle axes, copying the tensor first if its layout needs that."""
        rows = _merged(view, 1) or _merged(self._add("aten.clone", {"self": view}, view.shape), 1)
        assert rows is not None
        return rows

    def _add_pointwise(self, op: str, overload: str, arguments: dict[str, Any]) -> View:
        result = self._add(op, arguments, arguments["self"].shape)
        self._nodes[-1] = replace(self._nodes[-1], overload=overload, traits=("pointwise",))
        return result

    def _add(self, op: str, arguments: dict[str, Argument], shape: Shape, owner: Node | None = None) -> View:
        """Add a node, which is reported under the module of `owner` or else of the attention, and return its result."""
        owner = owner or self._attention
        result = new_view(self._buffers, shape, self._attention["query"].dtype)
        self._nodes.append(Node(op, arguments, (result,), module=owner.module, source=owner.source))
        return result
